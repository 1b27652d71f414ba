"""Measure the stall of a save, and the cost for rank 0 of a save from 1,024 ranks."""

import contextlib
import os
import pickle
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from core_runner import SupervisedRunner
from core_runner._checkpoint.storage import rank_states
from core_runner._checkpoint.storage.local_store import LocalStore
from core_runner._checkpoint.storage.serialization import encode
from core_runner._checkpoint.storage.store import format_shard_name
from core_runner._checkpoint.writer import CheckpointWriter
from core_runner._utils import rng
from harness import DATA, OURS, Result, main

SAVES = 5


def create_temporary_directory():
    DATA.mkdir(
        parents=True, exist_ok=True
    )  # /tmp may be in memory, so use the build directory's disk.
    return tempfile.TemporaryDirectory(dir=DATA)


def build_trained_model(layers, width):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.randn(2, width)).sum().backward()
    optimizer.step()
    return model, optimizer


class StallTimer:
    """Requests a save whenever none is pending, and times the gap before the next batch."""

    def __init__(self):
        self.times, self.asked_at, self.is_saving = [], None, False

    def on_step_end(self, runner):
        if len(self.times) == SAVES + 1:
            runner.request_stop()
        elif not self.is_saving:
            runner.request_checkpoint()
            runner.optimizer.zero_grad()  # Freeing the gradients belongs to the step.
            self.asked_at, self.is_saving = time.perf_counter(), True

    def on_batch_start(self, runner):
        if self.asked_at is not None:
            self.times.append(time.perf_counter() - self.asked_at)
            self.asked_at = None

    def on_checkpoint(self, runner):
        self.is_saving = False


def time_our_stalls(model, optimizer, directory, **options):
    batch, stalls = torch.randn(2, model[0].in_features), StallTimer()
    SupervisedRunner(model, "cpu").train(
        loaders={"train": [(batch, batch)] * 10**5},
        criterion=nn.MSELoss(),
        optimizer=optimizer,
        callbacks=[stalls],
        logdir=directory,
        verbose=False,
        **options,
    )
    return stalls.times


def time_stalls(save, model, optimizer, directory):
    times = []
    for index in range(SAVES + 1):
        start = time.perf_counter()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        future = save(state, Path(directory, str(index)))
        times.append(time.perf_counter() - start)
        if future is not None:
            future.result()
    return times


def save_and_flush(state, path):
    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())


def save_asynchronously(state, path):
    return dcp.async_save(state, checkpoint_id=path)


def measure_stall():
    warnings.filterwarnings("ignore", "torch.distributed is")
    for layers, width in [(21, 1024), (96, 768)]:
        model, optimizer = build_trained_model(layers, width)
        megabytes = 3 * sum(each.nbytes for each in model.parameters()) / 1e6
        times = {}
        for name, save in [
            ("flushed torch.save", save_and_flush),
            ("DCP async_save", save_asynchronously),
        ]:
            with create_temporary_directory() as directory:
                times[name] = time_stalls(save, model, optimizer, directory)
        with create_temporary_directory() as directory:
            times[OURS] = time_our_stalls(model, optimizer, directory, background_saves=True)
        later = {name: 1e3 * statistics.median(each[1:]) for name, each in times.items()}
        bound = min(later["flushed torch.save"] / 4, later["DCP async_save"] / 2)
        title = f"Training's stall for a background save of {megabytes:.0f} MB"
        yield Result(title, "ms", later, bound=bound)
        first = {name: 1e3 * each[0] for name, each in times.items()}
        yield Result(f"{title}, the first time", "ms", first)


RANKS, TENSORS = 1024, 100


class SimulatedRankZero:
    """Simulates the collectives on rank 0, with an equal message from all other ranks."""

    rank, is_rank_zero = 0, True
    propagate_errors = contextlib.nullcontext

    def __init__(self, message):
        self.message = pickle.dumps(message)

    def broadcast_from_rank_zero(self, value):
        return value

    def gather_on_rank_zero(self, _):
        return [pickle.loads(self.message) for _ in range(RANKS)]


def create_rank_state(seed):
    rng.seed_all(seed, torch.device("cpu"))
    return {"generators": rng.get_state(torch.device("cpu")), "position": seed}


def time_our_coordination(state, directory):
    """Time all work of rank 0, including the pruning of an earlier save's files."""
    own, other = create_rank_state(0), encode(create_rank_state(1), "")
    ranks, store = (
        SimulatedRankZero(rank_states.serialize_delta(other, encode(own, ""))),
        LocalStore(Path(directory)),
    )
    store.write("000001-step-0.pt", {"format": 2})
    for rank in range(RANKS):
        store.put(format_shard_name("000001-step-0.pt", "rank", rank), Path.touch)
    saver = CheckpointWriter(
        store, ranks, first_number=2, keep_count=1, mirrors=[], in_background=False
    )
    start = time.perf_counter()
    saver.save({"step": 1, "model": state, "retained_best_files": []}, own, best_name=None)
    return time.perf_counter() - start


def time_dcp_coordination(state):
    """Time only the planning: receiving each rank's plan, and building the global plan."""
    planner, messages = dcp.DefaultSavePlanner(), []
    planner.set_up_planner(state, is_coordinator=True)
    plan = planner.create_local_plan()
    for rank in range(RANKS):
        for item in plan.items:
            item.tensor_data.chunk.offsets = torch.Size([rank, 0])
            object.__setattr__(item.index, "offset", item.tensor_data.chunk.offsets)
        messages.append(pickle.dumps(plan))
    start = time.perf_counter()
    pickle.dumps(planner.create_global_plan(list(map(pickle.loads, messages))))
    return time.perf_counter() - start


def measure_many_ranks():
    """Simulate the ranks in one process, without the network and the other ranks' writes."""
    from torch.distributed import tensor as dtensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    mesh, placements = dist.device_mesh.init_device_mesh("cpu", (RANKS,)), [dtensor.Shard(0)]
    state = {
        f"layer{index}": dtensor.zeros(RANKS, 8, device_mesh=mesh, placements=placements)
        for index in range(TENSORS)
    }
    with create_temporary_directory() as directory:
        times = {OURS: time_our_coordination(state, directory), "DCP": time_dcp_coordination(state)}
    dist.destroy_process_group()
    title = f"Rank 0's own work to save {TENSORS} tensors from {RANKS:,} simulated ranks"
    yield Result(title, "ms", {name: 1e3 * each for name, each in times.items()}, target=2)


if __name__ == "__main__":
    main(measure_stall, measure_many_ranks)
