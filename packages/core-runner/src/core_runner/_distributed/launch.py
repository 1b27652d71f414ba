"""Reading the rank from the launcher, and initializing and destroying the process group."""

import atexit
import os
import sys
import time
import uuid
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

# Launchers that do not set RANK, by the environment variable that holds their process count.
_OTHER_LAUNCHERS = {
    "SLURM_STEP_NUM_TASKS": "srun",
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "PMI_SIZE": "mpiexec",
}
_TIMEOUT = timedelta(minutes=30)
_EXIT_TIMEOUT_SECONDS = 5


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_launched() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def get_rank_and_world_size() -> tuple[int, int]:
    """Return the rank and the world size, also before the process group is initialized."""
    if _has_group():
        return dist.get_rank(), dist.get_world_size()
    if _is_launched():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def choose_device(device: str | torch.device | None) -> torch.device:
    """Resolve the `device` argument. A CUDA device without an index gets `LOCAL_RANK`."""
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if chosen.type == "cuda" and chosen.index is None:
        index = os.environ.get("LOCAL_RANK")
        return torch.device("cuda", torch.cuda.current_device() if index is None else int(index))
    return chosen


def select_cuda_device(device: torch.device) -> AbstractContextManager[Any]:
    """Make a CUDA `device` current for the block, if this process is not distributed.

    Otherwise `init_distributed` selects it permanently, since NCCL uses the current device.
    """
    is_temporary = device.type == "cuda" and not (_has_group() or _is_launched())
    return torch.cuda.device(device) if is_temporary else nullcontext()


def init_distributed(
    device: str | torch.device | None = None, *, timeout: timedelta = _TIMEOUT
) -> bool:
    """Initialize the process group as the runner would, for a script that needs it before `train`.

    Unlike `init_process_group`, this is safe when `torchrun` restarts the job. It does nothing if a
    group exists already, or if no launcher started this process.

    Args:
        device: This rank's device, which determines the backend and becomes the current CUDA
            device. The default is that of `Runner`.
        timeout: The timeout of the rendezvous and of each collective.

    Returns:
        Whether there is a process group.
    """
    device = choose_device(device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if _has_group():
        return True
    if not _is_launched():
        _refuse_other_launchers()
        return False
    rank, world_size = get_rank_and_world_size()
    if world_size == 1 and "MASTER_ADDR" not in os.environ:
        return False
    store, _, _ = next(rendezvous("env://", timeout=timeout))
    prefixed = dist.PrefixStore  # type: ignore[attr-defined]
    store = prefixed(
        _create_attempt_prefix(prefixed("core_runner", store), rank, world_size), store
    )
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    atexit.register(_destroy_group, store)
    return True


def _refuse_other_launchers() -> None:
    for variable, launcher in _OTHER_LAUNCHERS.items():
        count = int(os.environ.get(variable) or 1)
        if count > 1 and os.environ.get("WORLD_SIZE") != "1":
            raise RuntimeError(
                f"{launcher} has started {count} processes without RANK and WORLD_SIZE, so each "
                f"would train alone on all the data. Have {launcher} start one torchrun on each "
                "machine, or set WORLD_SIZE=1 for independent runs"
            )


def create_cpu_group() -> Any:
    """Create a gloo group of all ranks, with the default group's timeout."""
    # `new_group` does not inherit the timeout, and torch has no public way to read it.
    world: Any = dist.group.WORLD
    timeout = world._get_backend(world._device_types[0]).options._timeout
    return dist.new_group(backend="gloo", timeout=timeout)


def _create_attempt_prefix(store: Any, rank: int, world_size: int) -> str:
    """Return a store prefix that all ranks share and no earlier attempt of the job has used.

    torchrun's store outlives a restart and still holds the dead ranks' addresses, and nodes can
    differ in their restart count. So each rank takes a new ticket number, and rank 0 publishes the
    prefix under every ticket.
    """
    if rank:
        name: str = store.get(f"answer/{store.add('tickets', 1)}").decode()
        store.add(name, 1)
        return name
    name, answered_count = uuid.uuid4().hex, 0
    deadline = time.monotonic() + store.timeout.total_seconds()
    while (joined := store.add(name, 0) + 1) < world_size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {joined} of {world_size} ranks have reached the runner")
        ticket_count = store.add("tickets", 0)
        for ticket in range(answered_count, ticket_count):
            store.set(f"answer/{ticket + 1}", name)
        answered_count = ticket_count
        time.sleep(0.005)
    return name


def _destroy_group(store: Any) -> None:
    # After an uncaught exception, destroying the group could deadlock with ranks in a collective.
    if not _has_group() or hasattr(sys, "last_value"):
        return
    # Destroying an NCCL group is a collective, which hangs if only one rank called `sys.exit`.
    if dist.get_backend() == "gloo" or _wait_for_all_ranks_to_exit(store):
        # gloo's threads need the GIL to release their last tensors, and cannot be joined. If they
        # have not finished, torch 2.6 deadlocks here, and later versions can abort at exit.
        time.sleep(0.1)
        dist.destroy_process_group()


def _wait_for_all_ranks_to_exit(store: Any) -> bool:
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    try:
        store.add("leaving", 1)
        while store.add("leaving", 0) < dist.get_world_size():
            if time.monotonic() > deadline:
                store.add("leaving", -1)  # Later ranks must not count this one.
                return False
            time.sleep(0.05)
    except RuntimeError:  # Rank 0, which hosts the store, has exited.
        return False
    return True
