"""Batches reach the device through pinned memory on a side stream, and checkpoints leave it so."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from collation_facade import BucketedLoader, PackedLoader, TensorLoader
from core_runner import Runner, read_weights
from device_jobs import build_loader, train_job
from io_petastorm_adaptor import ParquetLoader, write_parquet
from loaders_combined import CombinedLoader
from support import assert_bit_equal

pytestmark = pytest.mark.usefixtures("accelerator")

ROW_COUNT = 160


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng = np.random.default_rng(0)
    documents = [rng.integers(1, 99, rng.integers(1, 9)) for _ in range(ROW_COUNT)]
    table = pa.table({"id": np.arange(1, ROW_COUNT + 1), "input_ids": documents})
    path = tmp_path_factory.mktemp("documents") / "documents.parquet"
    pq.write_table(table, path, row_group_size=50)
    return path


def open_parquet(path, **options):
    return ParquetLoader(path, 8, shuffle=True, **options)


def open_tensors(path):
    return TensorLoader({"id": torch.arange(1, ROW_COUNT + 1)}, 8)


def add_nested_entry(batch, rng):
    return batch | {"nested": [{"twice": batch["id"] * 2}]}


LOADERS = {
    "ragged": open_parquet,
    "padded": partial(open_parquet, pad={"input_ids": 0}),
    "map_batches": partial(open_parquet, map_batches=add_nested_entry),
    "tensors": open_tensors,
    "packed": lambda path: PackedLoader(open_parquet(path), 16, 3),
    "bucketed": lambda path: BucketedLoader(open_parquet(path), 40),
    "combined": lambda path: CombinedLoader([open_parquet(path), open_tensors(path)], "sequential"),
}


def list_tensors(batch):
    batch = getattr(batch, "batch", batch)  # A combined loader's item.
    return [leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, torch.Tensor)]


class Recorder(nn.Module):
    """Copies each batch on the device, after enough work to keep the host ahead."""

    def __init__(self):
        super().__init__()
        self.weight, self.batches = nn.Parameter(torch.ones(())), []

    def forward(self, batch):
        if self.weight.is_cuda:
            torch.cuda._sleep(10**7)
        self.batches.append([tensor * 1 for tensor in list_tensors(batch)])
        return self.weight.square()


class RecordingRunner(Runner):
    def count_items(self, batch):
        self.pinned_flags += [tensor.is_pinned() for tensor in list_tensors(batch)]
        return 1


def run_pass(mode, loader, device):
    """The batches that the model saw, and whether each tensor had been pinned."""
    runner = RecordingRunner(Recorder(), device)
    runner.pinned_flags = []
    if mode == "train":
        optimizer = torch.optim.SGD(runner.model.parameters(), 0.1)
        runner.train(loaders={"train": loader}, optimizer=optimizer, verbose=False)
    elif mode == "evaluate":
        runner.evaluate_loader(loader)
    else:
        list(runner.predict_loader(loader))
        runner.count_items(next(iter(loader)))
    return pytree.tree_map(torch.Tensor.cpu, runner.model.batches), runner.pinned_flags


def read_epoch(loader, epoch):
    loader.set_epoch(epoch)
    return [list_tensors(batch) for batch in loader]


def assert_delivers_each_batch(mode, open_loader, device):
    batches, pinned_flags = run_pass(mode, open_loader(), device)
    assert_bit_equal(batches, read_epoch(open_loader(), 0 if mode == "predict" else 1))
    return pinned_flags


@pytest.mark.parametrize("mode", ["train", "evaluate", "predict"])
@pytest.mark.parametrize("name", LOADERS)
def test_each_batch_arrives_intact_from_pinned_memory(name, mode, path, device):
    assert set(assert_delivers_each_batch(mode, partial(LOADERS[name], path), device)) == {True}


def test_pageable_batches_arrive_intact(path, device):
    open_loader = partial(open_parquet, path, pin_memory=False)
    assert set(assert_delivers_each_batch("train", open_loader, device)) == {False}


def test_loader_state_names_the_next_batch_to_train_on(path, device):
    loader, states = open_parquet(path), []

    class SaveState:
        def on_step_end(self, runner):
            states.append(loader.state_dict())

    runner = RecordingRunner(Recorder(), device)
    runner.pinned_flags, optimizer = [], torch.optim.SGD(runner.model.parameters(), 0.1)
    runner.train(loaders={"train": loader}, optimizer=optimizer, callbacks=[SaveState()])
    resumed = open_parquet(path)
    resumed.load_state_dict(states[6])
    expected = pytree.tree_map(torch.Tensor.cpu, runner.model.batches[7:])
    assert_bit_equal([list_tensors(batch) for batch in resumed], expected)


def test_copies_overlap_earlier_steps_and_the_host_stays_a_few_batches_ahead(stand_in, path):
    compute_stream, step_ends, lead_counts = torch.standin.current_stream(), [], []

    class Watch:
        def on_batch_start(self, runner):
            assert runner.batch["id"].untyped_storage().lease.recorded_streams == {compute_stream}
            lead_counts.append(sum(not position.is_reached() for position in step_ends))

        def on_step_end(self, runner):
            step_ends.append(compute_stream.get_position())

    runner = RecordingRunner(Recorder(), stand_in.NAME)
    runner.pinned_flags, optimizer = [], torch.optim.SGD(runner.model.parameters(), 0.1)
    runner.train(loaders={"train": open_tensors(path)}, optimizer=optimizer, callbacks=[Watch()])
    assert max(lead_counts) == lead_counts[-1] == 4


class ReusesPinnedBuffer:
    def __init__(self, path):
        self.loader = open_tensors(path)

    def __iter__(self):
        buffer = torch.empty(8, dtype=torch.int64, pin_memory=True)
        return ({"id": buffer.copy_(batch["id"])} for batch in self.loader)


class HidesPinnedAllocation(ReusesPinnedBuffer):
    def __iter__(self):
        return ({"id": torch.from_numpy(x["id"].pin_memory().numpy())} for x in self.loader)


@pytest.mark.parametrize(
    "mistake", ["no wait", "no record_stream", ReusesPinnedBuffer, HidesPinnedAllocation]
)
def test_each_mistake_in_a_transfer_gives_wrong_batches(mistake, stand_in, path, monkeypatch):
    loader = open_tensors(path)
    if mistake == "no wait":
        monkeypatch.setattr(torch.standin.Event, "wait", lambda event, stream: None)
    elif mistake == "no record_stream":
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    else:
        loader = mistake(path)
    batches, _ = run_pass("train", loader, stand_in.NAME)
    with pytest.raises(AssertionError, match="not equal"):
        assert_bit_equal(batches, read_epoch(open_tensors(path), 1))


def save_in_background(device, logdir):
    """The weights at step 4, as a background save has them and as a run that ends there does."""

    class SaveOnce:
        def on_step_end(self, runner):
            if runner.step == 4:
                runner.request_checkpoint()

    options = {"background_saves": True, "keep_checkpoints": 9, "callbacks": [SaveOnce()]}
    train_job(device, logdir=logdir, num_epochs=1, **options)
    (checkpoint,) = (logdir / "checkpoints").glob("*-step-4.pt")
    expected = train_job(device, max_steps=4).model.state_dict()
    return dict(read_weights(checkpoint)), {name: x.cpu() for name, x in expected.items()}


def test_background_save_holds_the_weights_of_its_step(device, tmp_path):
    assert_bit_equal(*save_in_background(device, tmp_path))


def test_background_save_that_does_not_wait_holds_wrong_weights(stand_in, tmp_path, monkeypatch):
    from core_runner._checkpoint.staging import Stager

    def stage_without_waiting(stager, *states, stage=Stager.stage):
        with monkeypatch.context() as patch:
            patch.setattr(torch.standin.Stream, "synchronize", lambda stream: None)
            staged = stage(stager, *states)
        staged.shared = pytree.tree_map_only(torch.Tensor, torch.clone, staged.shared)
        return staged  # As a writer would see it that starts before the copies have ended.

    monkeypatch.setattr(Stager, "stage", stage_without_waiting)
    actual, expected = save_in_background(stand_in.NAME, tmp_path)
    assert not torch.equal(actual["table.weight"], expected["table.weight"])


def test_background_save_waits_once_for_all_its_copies(device, host_syncs):
    from core_runner._checkpoint.staging import Stager

    state = {index: torch.full((100,), index, device=device) for index in range(20)}
    with host_syncs() as syncs:
        staged = Stager(0, always_copy=True).stage(state, {})
    assert len(syncs) == 1
    assert all(tensor.is_pinned() for tensor in staged.shared.values())
    assert_bit_equal(staged.shared, {index: tensor.cpu() for index, tensor in state.items()})


def test_foreground_save_waits_only_in_its_blocking_copies(device, host_syncs):
    from core_runner._checkpoint.staging import Stager

    state = {index: torch.full((100,), index, device=device) for index in range(3)}
    with host_syncs() as syncs:
        Stager(0, always_copy=False).stage(state, {})
    assert len(syncs) == len(state)


def test_kept_entries_of_predictions_hold_no_pinned_memory(path, device):
    runner, loader = Runner(Recorder(), device), open_parquet(path)
    results = list(runner.predict_loader(loader, keep=["id", "input_ids"]))
    kept = [list_tensors([result["id"], result["input_ids"]]) for result in results]
    assert not any(tensor.is_pinned() for tensors in kept for tensor in tensors)
    assert_bit_equal(kept, read_epoch(loader, 0))


def test_bf16_predictions_are_written_to_parquet(device, tmp_path):
    runner, loader = train_job(device, precision="bf16", num_epochs=1), build_loader()
    expected = torch.cat([runner.predict_batch(batch)["logits"] for batch in loader]).float().cpu()
    loader.set_epoch(0)
    write_parquet(runner.predict_loader(loader, keep=["targets"]), tmp_path / "scores")
    assert pq.read_table(tmp_path / "scores")["logits"].to_pylist() == expected.tolist()
