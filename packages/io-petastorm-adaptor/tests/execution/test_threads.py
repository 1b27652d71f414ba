"""When threads start and end, and the thread pools themselves."""

import concurrent.futures
import gc
import itertools
import threading
import types
import weakref

import numpy as np
import pyarrow as pa
import pytest
import torch
from parquet_files import collect_ids, write_columns, write_ids
from torch.utils._pytree import tree_map

from io_petastorm_adaptor import ParquetLoader, SlidingWindow
from io_petastorm_adaptor._columns.lists import PaddedListColumn
from io_petastorm_adaptor._dataset.reading.reader import RowGroupReader
from io_petastorm_adaptor._execution import blocks, grouped_blocks
from io_petastorm_adaptor._order import plan
from io_petastorm_adaptor._utils import dtypes
from io_petastorm_adaptor._utils.scheduler import TaskScheduler
from io_petastorm_adaptor._utils.threads import ByteSemaphore, MemoryReleasingExecutor, ThreadPool


def test_tiny_dataset_starts_no_threads(tmp_path):
    before = set(threading.enumerate())
    batches = iter(ParquetLoader(write_ids(tmp_path, [[50, 50]]), 10, shuffle=True))
    first = next(batches)
    assert set(threading.enumerate()) <= before
    assert sorted(collect_ids([first, *batches])) == list(range(100))


def test_slice_interrupted_by_close_is_not_delivered(tmp_path, monkeypatch):
    loader = ParquetLoader(write_ids(tmp_path, [[100]]), 10, shard=(1, 2))
    fill_buffer = RowGroupReader.fill_buffer
    monkeypatch.setattr(
        RowGroupReader, "fill_buffer", lambda *args: loader.close() or fill_buffer(*args)
    )
    with pytest.raises(RuntimeError, match="closed"):
        next(iter(loader))


@pytest.mark.parametrize(("thread_count", "band_windows"), [(2, 2), (16, 3)])
def test_next_band_is_decoded_one_window_before_it_is_prefetched(
    tmp_path, monkeypatch, thread_count, band_windows
):
    decoding, fill_buffer = threading.Semaphore(0), RowGroupReader.fill_buffer
    monkeypatch.setattr(
        RowGroupReader, "fill_buffer", lambda *args: decoding.release() or fill_buffer(*args)
    )
    directory = write_ids(tmp_path, [[10_000]] * 24)
    options = {"shuffle_bytes": 640_000 // band_windows, "num_threads": thread_count}
    with ParquetLoader(directory, 100, shuffle=True, **options) as loader:
        batches = iter(loader)
        next(batches)
        assert all(decoding.acquire(timeout=30) for _ in range(16))
        assert not decoding.acquire(timeout=0.1)


def test_idle_threads_read_later_windows_while_one_read_is_blocked(tmp_path, monkeypatch):
    read, read_indices, all_started = RowGroupReader.read, itertools.count(1), threading.Event()

    def block_first_read(*args):
        if (index := next(read_indices)) == 16:
            all_started.set()
        assert index > 1 or all_started.wait(30)
        return read(*args)

    directory = write_ids(tmp_path, [[35_000]] * 16)
    options = {"columns": dict.fromkeys("abcd", "id"), "shuffle_bytes": 9 << 20, "num_threads": 2}
    loader = ParquetLoader(directory, 35_000, shuffle=True, **options)
    monkeypatch.setattr(RowGroupReader, "read", block_first_read)
    assert sum(len(batch["a"]) for batch in loader) == 16 * 35_000


@pytest.mark.parametrize(("name", "row"), [("x", [1, 2]), ("x.y", {"y": [1, 2]})])
def test_lists_are_not_padded_in_the_calling_thread(tmp_path, monkeypatch, name, row):
    split, threads = PaddedListColumn.split, set()
    monkeypatch.setattr(
        PaddedListColumn, "split", lambda *args: threads.add(threading.get_ident()) or split(*args)
    )
    path = write_columns(tmp_path / "lists.parquet", {"x": [row] * 4})
    assert len(list(ParquetLoader(path, 2, pad={name: 0}))) == 2
    assert threads
    assert threading.get_ident() not in threads


@pytest.mark.parametrize(
    ("name", "rows"), [("x", [0.1, 3.0]), ("x", [[0.1], [2.0, 3.0]]), ("x.y", [{"y": 0.1}] * 2)]
)
def test_bfloat16_is_not_cast_in_the_calling_thread(tmp_path, monkeypatch, name, rows):
    to_tensor, threads = dtypes.to_tensor, []
    monkeypatch.setattr(
        dtypes, "to_tensor", lambda *args: threads.append(threading.get_ident()) or to_tensor(*args)
    )
    path = write_columns(tmp_path / "floats.parquet", {"x": rows * 4})
    batches = list(ParquetLoader(path, 2, dtypes={name: torch.bfloat16}))
    expected = list(ParquetLoader(path, 2, dtypes={name: torch.float32}))
    expected = tree_map(lambda x: x.bfloat16() if x.is_floating_point() else x, expected)
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)
    assert len(threads) == 2  # The first block has one batch, and the second has the others.
    assert threading.get_ident() not in threads


def test_half_of_many_threads_permute_windows_at_once(tmp_path, monkeypatch):
    directory = write_ids(tmp_path, [[10_000]] * 8)
    options = {"shuffle": True, "shuffle_bytes": 640_000 // 8}
    expected = collect_ids(ParquetLoader(directory, 1_000, num_threads=2, **options))
    compute_selection, barrier = plan.Window.compute_selection, threading.Barrier(8, timeout=30)

    def wait_and_permute(window):
        barrier.wait()
        return compute_selection(window)

    monkeypatch.setattr(plan.Window, "compute_selection", wait_and_permute)
    assert collect_ids(ParquetLoader(directory, 1_000, num_threads=16, **options)) == expected


@pytest.mark.parametrize(
    ("name", "create_row"),
    [("x", list), ("x", lambda items: [[], items]), ("x.y", lambda items: {"y": items})],
)
def test_rare_long_lists_do_not_exceed_block_limit(tmp_path, monkeypatch, name, create_row):
    split, block_sizes = PaddedListColumn.split, []

    def split_and_record_sizes(column, buffer, batch_size):
        tensors = list(split(column, buffer, batch_size))
        block_sizes.append(sizes := [tensor.nbytes for tensor in tensors])
        offsets = np.arange(len(tensors) + 1) * batch_size
        row_bytes = column.count_padded_row_bytes(buffer, np.arange(offsets[-1]), offsets)
        assert (row_bytes * batch_size).tolist() == sizes
        return tensors

    monkeypatch.setattr(PaddedListColumn, "split", split_and_record_sizes)
    monkeypatch.setattr(blocks, "MAX_PADDED_BYTES", max_bytes := 100_000)
    rows = [create_row([1] * (500 if index % 50 == 49 else 1)) for index in range(1000)]
    path = write_columns(tmp_path / "lists.parquet", {"id": list(range(1000)), "x": rows})
    assert collect_ids(ParquetLoader(path, 10, pad={name: 0})) == list(range(1000))
    assert max_bytes // 2 < max(sum(sizes[:-1]) for sizes in block_sizes) < max_bytes


@pytest.fixture
def grouped_block_sizes(monkeypatch):
    """Record, for each block of groups, the size of the entry "x" in each of its batches."""
    build_batches, block_sizes = grouped_blocks.GroupedBlock.build_batches, []

    def build_and_record_sizes(*args):
        batches = build_batches(*args)
        block_sizes.append([batch["x"].nbytes for batch in batches])
        return batches

    monkeypatch.setattr(grouped_blocks.GroupedBlock, "build_batches", build_and_record_sizes)
    return block_sizes


def test_rare_long_groups_do_not_exceed_block_limit(tmp_path, monkeypatch, grouped_block_sizes):
    monkeypatch.setattr(blocks, "MAX_PADDED_BYTES", max_bytes := 200_000)
    ids = [index for index in range(1000) for _ in range(500 if index % 50 == 49 else 1)]
    path = write_columns(tmp_path / "groups.parquet", {"id": ids, "x": ids})
    assert collect_ids(ParquetLoader(path, 10, group_by="id", pad={"x": 0})) == list(range(1000))
    assert max_bytes // 4 < max(sum(sizes[:-1]) for sizes in grouped_block_sizes) < max_bytes


@pytest.mark.parametrize("window", [None, SlidingWindow(2)])
@pytest.mark.parametrize("create_row", [list, lambda items: [[], items]])
def test_rare_long_lists_in_groups_do_not_exceed_block_limit(
    tmp_path, monkeypatch, grouped_block_sizes, create_row, window
):
    monkeypatch.setattr(blocks, "MAX_PADDED_BYTES", max_bytes := 400_000)
    rows = [create_row([1] * (500 if index % 100 == 99 else 1)) for index in range(2000)]
    path = write_columns(tmp_path / "groups.parquet", {"id": np.arange(2000) // 2, "x": rows})
    loader = ParquetLoader(path, 10, group_by="id", sliding_window=window, pad={"x": 0})
    assert collect_ids(loader) == list(range(1000))
    assert max_bytes // 2 < max(sum(sizes[:-1]) for sizes in grouped_block_sizes) < max_bytes


def test_scheduler_starts_ready_tasks_in_submission_order():
    pool, started, release = ThreadPool(1), [], threading.Event()
    scheduler, dependency = TaskScheduler(pool), concurrent.futures.Future()
    scheduler.submit(release.wait, 30)
    scheduler.submit(started.append, "never ready", after=[concurrent.futures.Future()])
    scheduler.submit(started.append, "earlier", after=[dependency])
    later = scheduler.submit(started.append, "later")
    dependency.set_exception(ValueError())
    release.set()
    later.result(30)
    assert started == ["earlier", "later"]
    pool.close()


def test_cancelling_the_pool_cancels_queued_tasks_and_their_dependents():
    pool, started, release = ThreadPool(1), threading.Event(), threading.Event()
    scheduler = TaskScheduler(pool)
    running = scheduler.submit(lambda: started.set() or release.wait(30))
    queued = scheduler.submit(int)
    dependents = [scheduler.submit(int, after=[task]) for task in (running, queued)]
    assert started.wait(30)
    pool.cancel()
    release.set()
    assert running.result(30)
    for task in (queued, *dependents):
        with pytest.raises(concurrent.futures.CancelledError):
            task.result(30)


def test_finished_dependency_does_not_retain_its_dependent_task():
    scheduler, dependency = TaskScheduler(ThreadPool(0)), concurrent.futures.Future()
    argument = set()
    references = [weakref.ref(scheduler.submit(len, argument, after=[dependency]))]
    references.append(weakref.ref(argument))
    del argument
    dependency.set_result(None)
    assert [reference() for reference in references] == [None, None]


def test_byte_semaphore_is_released_after_failure_or_cancellation():
    semaphore, pool, release = ByteSemaphore(10), ThreadPool(1), threading.Event()
    with pytest.raises(ZeroDivisionError):
        semaphore.submit(pool, 10, lambda: 1 / 0, print)
    assert semaphore.submit(pool, 10, int, lambda zero: 1 / zero).exception()
    semaphore.submit(pool, 4, int, lambda _: release.wait(30))
    assert semaphore.submit(pool, 6, int, print).cancel()
    release.set()
    assert semaphore.submit(pool, 10, int, str).result() == "0"
    pool.close()


def test_garbage_collection_of_an_iterator_does_not_deadlock(tmp_path):
    """The collector may hold a lock that the threads need. `release` simulates that lock."""
    started, release, released = threading.Event(), threading.Event(), []

    def block_on_cell(value, _):
        if value == 150:
            started.set()
            released.append(release.wait(10))
        return value

    before = set(threading.enumerate())
    directory = write_ids(tmp_path, [[100]] * 4)
    cycle = [
        iter(ParquetLoader(directory, 100, map_cells={"id": block_on_cell}, shuffle_bytes=800))
    ]
    cycle.append(cycle)
    next(cycle[0])
    assert started.wait(30)
    threads = set(threading.enumerate()) - before
    del cycle
    gc.collect()
    release.set()
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()
    assert released == [True]


def test_pool_close_during_submit_does_not_deadlock(monkeypatch):
    """The executor holds its locks while it makes a future, and any allocation may collect."""
    pool, waits = ThreadPool(1), []

    def close_and_make_future():
        closer = threading.Thread(target=pool.close)
        closer.start()  # In this thread, a deadlock would hang the tests.
        closer.join(10)
        waits.append(closer.is_alive())
        return future_class()

    before, future_class = set(threading.enumerate()), concurrent.futures.Future
    monkeypatch.setattr(concurrent.futures._base, "Future", close_and_make_future)
    pool.submit(int)
    assert waits == [False]
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
    with pytest.raises(concurrent.futures.CancelledError):
        pool.submit(int)


def test_executor_releases_memory_only_above_its_threshold(monkeypatch):
    earlier_buffer, releases = pa.allocate_buffer(4 << 20), []
    pool = MemoryReleasingExecutor(0, 2 << 20)
    arrow_pool = types.SimpleNamespace(release_unused=lambda: releases.append(1))
    monkeypatch.setattr(pa, "default_memory_pool", lambda: arrow_pool)
    small = pool.submit(pa.allocate_buffer, 1 << 20).result()
    assert not releases
    large = pool.submit(pa.allocate_buffer, 64 << 20).result()
    assert releases == [1]
    del earlier_buffer, small, large


def test_subtasks_of_a_saturated_pool_run_in_their_caller_and_raise_the_first_error():
    pool, results = ThreadPool(1), []
    pool.submit(pool.run_subtasks, results.append, [1, 2, 3]).result(30)
    assert results == [1, 2, 3]
    with pytest.raises(ValueError, match="'a'"):
        pool.run_subtasks(int, ["1", "a", "b"])
    pool.close()
