"""`map_batches`: a function on whole batches, in the threads."""

import random
import threading
import time
from itertools import chain, islice

import numpy as np
import pytest
import torch
from forking import ignore_fork_warning, run_in_forks
from parquet_files import collect_id_batches, collect_ids, write_columns, write_ids

from io_petastorm_adaptor import ParquetLoader


@pytest.fixture
def directory(tmp_path):
    return write_ids(tmp_path, [[7, 13], [20]])


def add_batch_noise(batch, rng):
    return {"id": batch["id"].tolist(), "numpy": rng.random(), "torch": torch.rand(()).item()}


def create_noisy_loader(directory, **options):
    options = {"shuffle": True, "shuffle_bytes": 100, "map_batches": add_batch_noise} | options
    return ParquetLoader(directory, 3, **options)


def test_map_batches_runs_in_threads_between_map_cells_and_transform(tmp_path):
    threads = []

    def tokenize(batch, _):
        threads.append(threading.current_thread())
        return {"words": [text.split() for text in batch["text"]]}

    path = write_columns(tmp_path / "a", {"text": ["a b", "c", "d e f"]})
    options = {"map_cells": {"text": lambda text, _: text.upper()}, "map_batches": tokenize}
    loader = ParquetLoader(path, 2, transform=lambda batch: batch["words"], **options)
    assert list(loader) == [[["A", "B"], ["C"]], [["D", "E", "F"]]]
    assert threading.main_thread() not in threads[-2:]


def test_rng_depends_on_seed_epoch_and_position_and_order_is_unchanged(directory):
    loader = create_noisy_loader(directory, num_threads=1)
    first, second = list(loader), list(loader)
    assert [batch["id"] for batch in first] == collect_id_batches(
        create_noisy_loader(directory, map_batches=None)
    )
    assert list(create_noisy_loader(directory, num_threads=4)) == first
    others = [*second, *create_noisy_loader(directory, seed=1)]
    for key in ("numpy", "torch"):
        assert len({batch[key] for batch in first + others}) == 3 * len(first)
    ranks = [
        batch["numpy"]
        for rank in range(2)
        for batch in create_noisy_loader(directory, shard=(rank, 2))
    ]
    assert len(set(ranks)) == len(ranks)


def test_resume_at_every_batch_of_a_shard_with_gaps_is_exact(directory):
    former = [create_noisy_loader(directory, shard=(rank, 3)) for rank in range(3)]
    for loader in former:
        list(islice(loader, 2))
    loader = create_noisy_loader(directory)
    loader.load_sharded_state([one.state_dict() for one in former])
    states, whole = [loader.state_dict()], []
    for batch in loader:
        whole.append(batch)
        states.append(loader.state_dict())
    for cut, state in enumerate(states):
        loader.load_state_dict(state)
        assert list(loader) == whole[cut:]


def test_error_is_raised_after_the_preceding_batches(directory):
    loader = ParquetLoader(directory, 4, map_batches=lambda batch, _: 1 / (int(batch["id"][0]) - 8))
    batches = iter(loader)
    assert [next(batches), next(batches)] == [-0.125, -0.25]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert loader.state_dict()["share"][0]["ranges"] == [[8, 40]]


def test_draws_from_a_shared_generator_are_refused(directory):
    shared = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"map_batches.*rng"):
        ParquetLoader(directory, 4, map_batches=lambda batch, _: shared.random())


@ignore_fork_warning
def test_seeding_a_global_generator_is_refused_too(directory):
    with pytest.raises(ValueError, match=r"map_batches seeds Python's random module"):
        ParquetLoader(directory, 4, map_batches=lambda _, rng: random.seed(rng.random()))


@ignore_fork_warning
def test_global_rng_use_in_a_later_batch_is_refused(directory):
    def add_noise(batch):
        rows = batch.pop("id")
        return rows + random.random() if rows[0] >= 20 else rows

    loader = ParquetLoader(directory, 4, map_batches=add_noise)
    loader.set_epoch(57)  # This epoch checks the batch that begins at row 24.
    with pytest.raises(ValueError, match=r"map_batches gave two results.*rng"):
        list(loader)


def test_calls_do_not_overlap_across_loaders_by_default(directory):
    lock, overlaps = threading.Lock(), []

    def detect_overlap(batch):
        if not lock.acquire(blocking=False):
            overlaps.append(batch)
            return batch
        time.sleep(0.002)  # Releases the GIL, as a tokenizer does.
        lock.release()
        return batch

    def create_loader():
        return ParquetLoader(directory, 2, map_batches=detect_overlap, num_threads=8)

    running = iter(create_loader())
    first = next(running)
    batches = list(zip(create_loader(), chain([first], running), strict=True))
    assert (len(batches), overlaps) == (20, [])


def test_concurrency_is_the_number_of_overlapping_calls(tmp_path):
    barrier, running, counts = threading.Barrier(3, timeout=30), set(), []

    def wait_for_other_calls(batch):
        row = int(batch["id"][0])
        if row:  # The first batch runs alone.
            running.add(row)
            barrier.wait()
            counts.append(len(running))
            running.remove(row)
        return batch

    options = {"map_batches": wait_for_other_calls, "map_batches_concurrency": 3, "num_threads": 8}
    assert collect_ids(ParquetLoader(write_ids(tmp_path, [[13]]), 1, **options)) == list(range(13))
    assert max(counts) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"map_batches": add_batch_noise, "map_batches_concurrency": 0}, "map_batches_concurrency"),
        ({"map_batches_concurrency": 2}, "map_batches_concurrency=2 has no effect"),
    ],
)
def test_invalid_concurrency_is_refused(directory, options, message):
    with pytest.raises(ValueError, match=message):
        ParquetLoader(directory, **options)


def test_function_can_iterate_over_another_mapped_loader(directory):
    def count_rows(batch):
        return sum(ParquetLoader(directory, 20, map_batches=lambda inner: len(inner["id"])))

    assert list(ParquetLoader(directory, 20, map_batches=count_rows)) == [40, 40]


@ignore_fork_warning
def test_fork_during_a_call_can_map_batches(directory):
    has_started, may_return = threading.Event(), threading.Event()

    def block_second_batch(batch):
        if batch["id"][0] == 20:
            has_started.set()
            may_return.wait(60)
        return batch

    batches = iter(ParquetLoader(directory, 20, map_batches=block_second_batch))
    next(batches)
    assert has_started.wait(30)
    try:
        assert run_in_forks(1, lambda _: len(list(create_noisy_loader(directory)))) == [14]
    finally:
        may_return.set()
    assert collect_ids(batches) == list(range(20, 40))
