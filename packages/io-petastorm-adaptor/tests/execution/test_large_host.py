"""The default thread count, and the memory bound with many threads."""

import io
import os
import threading
import weakref
from concurrent.futures import wait

import numpy as np
import pytest
import torch
from parquet_files import write_columns, write_ids
from PIL import Image
from pinned_memory import FakePinnedAllocator
from torch.utils._pytree import tree_map_only

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._columns.cells import collation as cell_collation
from io_petastorm_adaptor._utils import buffers, threads
from io_petastorm_adaptor._utils.cores import count_usable_cores

SHUFFLE_BYTES = 32 << 20
BATCH_BYTES_LIMIT = 4 * SHUFFLE_BYTES
# The caller holds a batch too, and so may a thread that has just finished one.
MAX_LIVE_BYTES = BATCH_BYTES_LIMIT + (48 << 20)
MANY_THREADS = {"num_threads": 128, "shuffle_bytes": SHUFFLE_BYTES}


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        (None, {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "1250000 100000"}, 13),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "800000 100000", "pod/job/cpu.max": "max 100000"}, 8),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "300000"}, 6),
        ("2:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_usable_cores_follow_affinity_and_quota(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = files | {"cpu/cpu.cfs_period_us": "50000"}
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": cgroup} if cgroup else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert count_usable_cores(tmp_path) == expected


@pytest.mark.parametrize(("rank_count", "expected"), [(1, 96), (8, 12), (96, 2)])
def test_default_thread_count_is_the_rank_share(monkeypatch, rank_count, expected):
    monkeypatch.setattr(threads, "count_usable_cores", lambda: 96)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
    assert threads.get_default_thread_count() == expected


def consume_slowly(loader, monkeypatch):
    """Yield each batch only after all blocks that were submitted ahead of it are finished."""
    futures, submit = [], threads.ThreadPool.submit

    def record_future(pool, *args):
        future = submit(pool, *args)
        futures.append(weakref.ref(future))
        return future

    monkeypatch.setattr(threads.ThreadPool, "submit", record_future)
    for batch in loader:
        assert not wait(filter(None, [reference() for reference in futures]), 30).not_done
        yield batch


class LiveArrays:
    """Allocates arrays without touching their memory, and records the peak of their total size."""

    def __init__(self):
        self._arrays, self._lock, self.peak_bytes = [], threading.Lock(), 0

    def allocate(self, shape, dtype):
        array = np.zeros(shape, dtype)
        with self._lock:
            self._arrays.append((weakref.ref(array), array.nbytes))
            live_bytes = sum(size for reference, size in self._arrays if reference() is not None)
            self.peak_bytes = max(self.peak_bytes, live_bytes)
        return array


@pytest.fixture
def image_path(tmp_path):
    """Twenty batches of 16 images, or 12 MiB each once decoded."""
    Image.new("RGB", (512, 512)).save(file := io.BytesIO(), "JPEG")
    return write_columns(tmp_path / "images.parquet", {"image": [file.getvalue()] * 320})


def test_decoded_images_stay_within_the_bound(image_path, monkeypatch):
    arrays = LiveArrays()
    monkeypatch.setattr(cell_collation, "allocate_array", arrays.allocate)
    loader = ParquetLoader(image_path, 16, images=["image"], **MANY_THREADS)
    assert sum(len(batch["image"]) for batch in consume_slowly(loader, monkeypatch)) == 320
    assert 12 << 20 <= arrays.peak_bytes <= MAX_LIVE_BYTES


def test_pinned_images_stay_within_the_bound(image_path, monkeypatch):
    allocator = FakePinnedAllocator(monkeypatch)
    loader = ParquetLoader(image_path, 16, images=["image"], pin_memory=True, **MANY_THREADS)
    assert sum(len(batch["image"]) for batch in consume_slowly(loader, monkeypatch)) == 320
    assert 16 << 20 <= allocator.peak_bytes <= MAX_LIVE_BYTES


def test_results_of_map_batches_stay_within_the_bound(tmp_path, monkeypatch):
    arrays = LiveArrays()

    def expand_batch(batch):
        return arrays.allocate(len(batch["id"]) // 32 * (16 << 20), np.uint8)

    loader = ParquetLoader(
        write_ids(tmp_path, [[960]]), 32, map_batches=expand_batch, **MANY_THREADS
    )
    assert sum(1 for _ in consume_slowly(loader, monkeypatch)) == 30
    assert 16 << 20 <= arrays.peak_bytes <= MAX_LIVE_BYTES


def test_pinned_blocks_are_smaller_than_a_window(tmp_path, monkeypatch):
    allocator = FakePinnedAllocator(monkeypatch)
    directory, columns = write_ids(tmp_path, [[50_000] * 16]), {"wide": ["id"] * 64}
    loader = ParquetLoader(directory, 1_000, columns=columns, pin_memory=True, **MANY_THREADS)
    assert sum(len(batch["wide"]) for batch in consume_slowly(loader, monkeypatch)) == 800_000
    assert max(allocator.sizes) <= 8 << 20
    assert allocator.peak_bytes <= MAX_LIVE_BYTES < sum(allocator.sizes)


def test_cells_of_one_large_batch_are_decoded_in_parallel(tmp_path):
    barrier, cell = threading.Barrier(4, timeout=30), np.zeros(2 << 20, np.uint8)

    def expand_cell(_):
        if threading.current_thread() is not threading.main_thread():
            barrier.wait()
        return cell

    options = {"map_cells": {"id": expand_cell}, "num_threads": 4}
    batches = list(ParquetLoader(write_ids(tmp_path, [[8]]), 4, **options))
    assert [batch["id"].shape for batch in batches] == [(4, 2 << 20)] * 2


def test_entries_gathered_in_parts_give_the_same_batches(tmp_path, monkeypatch):
    ids = np.arange(1_003)
    columns = {
        "id": ids,
        "items": [[index] * (index % 4) for index in ids],
        "padded": [[index] * (index % 3) for index in ids],
        "struct": [{"text": str(index) if index % 5 else None, "id": index} for index in ids],
    }
    path = write_columns(tmp_path / "rows.parquet", columns, 100)
    options = {"shuffle": True, "shuffle_bytes": 30_000, "pad": {"padded": -1}}
    monkeypatch.setattr(buffers, "_MIN_PARALLEL_BYTES", 2_500)
    run_subtasks, calls = threads.ThreadPool.run_subtasks, []
    monkeypatch.setattr(
        threads.ThreadPool, "run_subtasks", lambda *args: calls.append(1) or run_subtasks(*args)
    )

    def load_values(thread_count):
        batches = list(ParquetLoader(path, 7, num_threads=thread_count, **options))
        return tree_map_only(torch.Tensor, torch.Tensor.tolist, batches)

    expected = load_values(2)
    assert not calls
    assert load_values(16) == expected
    assert calls
