"""Files that change, and outages, during a pass over a bucket."""

import gc
import itertools
import os
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest
from bucket_server import wait_until
from budgets import with_min_bytes
from parquet_files import write_columns

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._dataset.dataset import Dataset
from io_petastorm_adaptor._storage.base import Storage
from io_petastorm_adaptor._storage.range_fetcher import MAX_CONCURRENT_REQUESTS

ROW_COUNT = 40_000


def write_version(path, version, group_rows, rows=ROW_COUNT):
    """Write a file with `version` in every column but `id`. All versions have the same size."""
    columns = {"id": np.arange(rows), **{name: np.full(rows, version) for name in "abc"}}
    options = {"compression": "none", "use_dictionary": False, "data_page_size": 20_000}
    staged_path = write_columns(path.parents[1] / "staged", columns, group_rows, **options)
    os.utime(staged_path, (version, version))
    path.parent.mkdir(exist_ok=True)
    return staged_path.replace(path)


def iterate_and_get_error(loader, versions):
    try:
        versions.update(x for batch in loader for name in "abc" for x in batch[name].tolist())
    except OSError as error:
        return str(error)
    return None


@pytest.mark.slow
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    ("group_rows", "options"),
    [
        (ROW_COUNT, {"shuffle_bytes": 1_400_000}),  # The whole file, in several requests.
        (4_000, {"shuffle_bytes": 200_000, "drop_last": True}),
        (4_000, {"shuffle_bytes": 200_000, "shuffle": True}),
        (ROW_COUNT, {"shuffle_bytes": 200_000}),
        (ROW_COUNT, {"shuffle_bytes": 200_000, "shuffle": True, "filters": [("id", "!=", 5)]}),
    ],
)
def test_rewritten_file_delivers_no_new_row(
    tmp_path, server, monkeypatch, group_rows, options, cache
):
    path, read, lock = (tmp_path / "bucket" / "a", Storage.read, threading.Lock())

    def collect_versions(rewrite_index):
        reads, versions = itertools.count(), set()

        def rewrite_and_read(*arguments):
            with lock:
                if next(reads) == rewrite_index:
                    write_version(path, 2, group_rows)
                return read(*arguments)

        write_version(path, 1, group_rows)
        loader = ParquetLoader("bucket/a", 3_000, filesystem=server.s3(), cache=cache, **options)
        with_min_bytes(loader, 200_000)
        with monkeypatch.context() as patch:
            patch.setattr(Storage, "read", rewrite_and_read)
            errors = [error for _ in range(2) if (error := iterate_and_get_error(loader, versions))]
        assert all("bucket/a has changed" in error for error in errors)
        return versions, errors

    outcomes = [collect_versions(index) for index in (0, 1, 3, 6)]
    assert all(versions <= {1} for versions, _ in outcomes)
    assert all(errors for _, errors in outcomes[:3])


def test_rewrite_after_footer_request_is_detected(tmp_path, server, monkeypatch):
    path = write_version(tmp_path / "bucket" / "a", 1, ROW_COUNT)
    loader = ParquetLoader("bucket/a", filesystem=server.s3())
    rewritten, read = threading.Event(), Storage.read

    def read_second_half_first(storage, file, offset, length):
        assert offset or rewritten.wait(30)
        data = read(storage, file, offset, length)
        if not rewritten.is_set():
            write_version(path, 2, ROW_COUNT)
            rewritten.set()
        return data

    monkeypatch.setattr(Storage, "read", read_second_half_first)
    with pytest.raises(OSError, match="bucket/a has changed"):
        next(iter(loader))


def test_rewritten_file_is_reported_as_changed_not_corrupt(tmp_path, server):
    path = write_version(tmp_path / "bucket" / "a", 1, ROW_COUNT)
    options = {"shuffle": True, "shuffle_bytes": 200_000, "filesystem": server.s3()}
    loader = ParquetLoader("bucket/a", **options)
    write_version(path, 2, ROW_COUNT // 3, rows=ROW_COUNT + 999)
    with pytest.raises(OSError, match="bucket/a has changed"):
        list(loader)


def test_read_past_end_of_truncated_file_is_not_retried(tmp_path, server, set_retry_policy):
    set_retry_policy(sleep=pytest.fail)
    path = write_version(tmp_path / "bucket" / "a", 1, ROW_COUNT)
    storage = Storage(server.s3())
    file = storage.stat("bucket/a")
    write_version(path, 2, ROW_COUNT, rows=100)
    storage.stat("bucket/a")  # Arrow now knows the new size, and refuses without a request.
    with pytest.raises(OSError, match="bucket/a has changed"):
        storage.read(file, file.size - 100, 100)


def test_rewrite_is_detected_without_modification_time(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    name, path = f"/{tmp_path.name}/a", tmp_path / "bucket" / "a"
    memory.pipe(name, write_version(path, 1, ROW_COUNT).read_bytes())
    loader, versions = ParquetLoader(f"memory:/{name}", 3_000, columns=list("abc")), set()
    assert iterate_and_get_error(loader, versions) is None
    memory.pipe(name, write_version(path, 2, ROW_COUNT).read_bytes())
    assert "a has changed" in iterate_and_get_error(loader, versions)
    assert versions == {1}
    memory.rm(name)


@pytest.fixture
def count_timeouts(server, set_retry_policy):
    """Return a function that iterates a loader during an outage, and counts the retry timeouts."""
    failures = []  # The policy reads its clock once per failure, and each failure times out.
    set_retry_policy(timeout_seconds=0, clock=lambda: failures.append(1) or 0)

    def iterate_during_outage(loader):
        server.refuse = lambda *_: 503
        with pytest.raises(OSError, match="503"):
            list(loader)
        return len(failures)

    return iterate_during_outage


def test_outage_times_out_once_per_footer(tmp_path, server, count_timeouts):
    write_version(tmp_path / "bucket" / "a", 1, 5_000)
    loader = ParquetLoader("bucket/a", shuffle_bytes=200_000, filesystem=server.s3())
    loader.close()  # Drops the cached footer.
    assert count_timeouts(loader) == 1


def test_outage_times_out_once_per_decoding_thread(tmp_path, server, count_timeouts):
    for index in range(8):
        write_columns(
            tmp_path / "bucket" / str(index), {"x": [f"{row:050}" for row in range(ROW_COUNT)]}
        )
    options = {"shuffle": True, "shuffle_bytes": 300_000, "num_threads": 2}
    loader = ParquetLoader("bucket", filesystem=server.s3(), **options)
    assert count_timeouts(loader) in (1, 2)


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_outage_timeout_cancels_queued_requests(tmp_path, server, set_retry_policy, method):
    set_retry_policy(timeout_seconds=0)
    for index in range(60):
        write_version(tmp_path / "bucket" / str(index), 1, 20_000, rows=20_000)
    loader = ParquetLoader("bucket", columns=["a"], shuffle=True, filesystem=server.s3())
    server.refuse = lambda request_method, _: 503 if request_method == method else None
    server.requests.clear()
    with pytest.raises(OSError, match="503"):
        list(loader)
    assert (
        sum(request_method == method for request_method, _ in server.requests)
        <= MAX_CONCURRENT_REQUESTS
    )


def test_close_cancels_retries_for_filter_column(tmp_path, server, monkeypatch):
    write_version(tmp_path / "bucket" / "a", 1, ROW_COUNT)
    options = {"shuffle": True, "shuffle_bytes": 200_000, "filters": [("id", "!=", 5)]}
    loader = ParquetLoader("bucket/a", filesystem=server.s3(), **options)
    read_mask = Dataset.read_mask

    def start_outage(dataset, group):
        server.refuse = lambda *_: threading.Thread(target=loader.close).start() or 503
        return read_mask(dataset, group)

    monkeypatch.setattr(Dataset, "read_mask", start_outage)
    with pytest.raises(RuntimeError, match="closed"):
        list(loader)
    for thread in threading.enumerate():
        if thread.name.startswith("ParquetLoader"):
            thread.join(20)
            assert not thread.is_alive()


def test_close_frees_prefetched_bytes(tmp_path, server):
    paths = [write_version(tmp_path / "bucket" / str(n), 1, 20_000) for n in range(12)]
    loader = ParquetLoader("bucket", shuffle_bytes=700_000, filesystem=server.s3())
    gc.collect()
    size, before = sum(path.stat().st_size for path in paths), pa.total_allocated_bytes()
    batches = iter(loader)
    next(batches)
    wait_until(lambda: pa.total_allocated_bytes() - before >= size * 3 / 4)
    loader.close()
    wait_until(lambda: pa.total_allocated_bytes() - before < size / 3)


EXIT_SCRIPT = """
import sys
from pyarrow import fs
from io_petastorm_adaptor import ParquetLoader

once = fs.AwsStandardS3RetryStrategy(max_attempts=1)
options = {"region": "us-east-1", "scheme": "http", "endpoint_override": sys.argv[1]}
s3 = fs.S3FileSystem(anonymous=True, retry_strategy=once, **options)
batches = iter(ParquetLoader("bucket", shuffle_bytes=400_000, filesystem=s3))
next(batches)
sys.stdin.read()
"""


@pytest.mark.slow
def test_interpreter_exits_while_pass_is_retrying(tmp_path, server):
    for index in range(4):
        write_version(tmp_path / "bucket" / str(index), 1, 5_000, rows=10_000)
    request = ("GET", "/bucket/3")  # The first such request is for the footer.
    server.refuse = lambda *one: one == request and server.requests.count(request) > 1 and 503
    command = [sys.executable, "-c", EXIT_SCRIPT, server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        try:
            wait_until(lambda: server.requests.count(request) > 4 or process.poll() is not None)
            assert process.poll() is None
            process.stdin.close()  # The script ends only now, while it is retrying.
            assert process.wait(100) == 0
        finally:
            process.kill()
