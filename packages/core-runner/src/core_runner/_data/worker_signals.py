"""Make `DataLoader` workers ignore a signal to the whole job, so that the step can finish."""

import copy
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from core_runner._replay.introspection import is_stateful, shut_down_workers

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def shield_workers(loader: DataLoader[Any], cleanup: ExitStack) -> None:
    """Make the workers of `loader` ignore SIGTERM and SIGINT until `cleanup` closes."""
    if loader.persistent_workers and not is_stateful(loader):
        shut_down_workers(loader)  # Workers from before the run have the default handlers.
    for name in ("worker_init_fn", "multiprocessing_context"):
        cleanup.callback(setattr, loader, name, getattr(loader, name))
    # The training process also terminates workers with SIGTERM, and clears this flag first.
    is_shielded = torch.tensor(True, device="cpu").share_memory_()  # type: ignore[no-untyped-call]
    cleanup.callback(is_shielded.fill_, False)
    loader.worker_init_fn = partial(_initialize_worker, is_shielded, loader.worker_init_fn)
    context = loader.multiprocessing_context or multiprocessing.get_context()
    if context.get_start_method() == "forkserver":
        # The signal would kill the server, and with it the workers. It also starts other processes,
        # so it must keep its handlers. "spawn" can start anything that "forkserver" can.
        context = multiprocessing.get_context("spawn")
    context = copy.copy(context)
    vars(context)["Process"] = partial(_create_process, context.Process, is_shielded)
    loader.multiprocessing_context = context


def _create_process(
    process_class: Callable[..., Any], is_shielded: torch.Tensor, **arguments: Any
) -> Any:
    """Create a process that starts with the signals blocked, until `_initialize_worker` runs."""
    process = process_class(**arguments)

    def start() -> None:
        del process.start  # "spawn" pickles the process.
        is_shielded.fill_(True)
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        process.terminate = partial(_terminate_worker, process.pid, is_shielded)

    process.start = start
    return process


def _terminate_worker(pid: int, is_shielded: torch.Tensor) -> None:
    if any(child.pid == pid for child in multiprocessing.active_children()):
        is_shielded.fill_(False)
        os.kill(pid, signal.SIGTERM)


def _initialize_worker(
    is_shielded: torch.Tensor, worker_init_fn: Callable[[int], None] | None, worker_id: int
) -> None:
    # A program that the worker starts would inherit a blocked or ignored signal, but not a handler.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The wakeup pipe notifies a thread even while the worker is blocked in native code.
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    signal.set_wakeup_fd(write_fd)
    threading.Thread(target=_exit_unless_shielded, args=(read_fd, is_shielded), daemon=True).start()
    os.register_at_fork(after_in_child=_restore_default_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def _exit_unless_shielded(read_fd: int, is_shielded: torch.Tensor) -> None:
    while os.read(read_fd, 1)[0] != signal.SIGTERM or is_shielded:
        pass
    os._exit(0)


def _restore_default_handler() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
