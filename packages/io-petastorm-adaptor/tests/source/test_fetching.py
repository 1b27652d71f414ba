"""A pass over a bucket: its rows, its requests, and its end."""

import gc
import os
import threading
import time
import weakref
from contextlib import closing, suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from bucket_server import wait_until
from budgets import with_min_bytes
from parquet_files import collect_ids, write_columns, write_ids

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._dataset.versions import checksums
from io_petastorm_adaptor._execution.window_buffer import WindowBuffer
from io_petastorm_adaptor._parquet import decoding, reading
from io_petastorm_adaptor._parquet.files import ParquetFiles
from io_petastorm_adaptor._parquet.page_ranges import RowGroupPages
from io_petastorm_adaptor._storage.base import Storage
from io_petastorm_adaptor._storage.byte_ranges import RemoteRangeReader
from io_petastorm_adaptor._storage.range_fetcher import (
    MAX_CONCURRENT_REQUESTS,
    Download,
    RangeFetcher,
)
from io_petastorm_adaptor._utils.threads import ThreadPool

ROW_COUNT = 40_000


def write_wide(path, group_rows, first=0, **options):
    """About 3 MB, nearly all of it in the lists."""
    noise = np.random.default_rng(first).integers(0, 2**62, (2, 4 * ROW_COUNT))
    offsets = np.arange(ROW_COUNT + 1, dtype="i4") * 4
    lists = {f"x{n}": pa.ListArray.from_arrays(offsets, items) for n, items in enumerate(noise)}
    columns = {"id": np.arange(ROW_COUNT) + first, **lists}
    return write_columns(
        path, columns, group_rows, use_dictionary=False, data_page_size=30_000, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("filters", [None, [("id", "not in", range(0, ROW_COUNT, 999))]])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("group_rows", "index"), [(2_000, False), (ROW_COUNT, False), (ROW_COUNT, True)]
)
def test_remote_order_and_states_equal_local_ones(
    tmp_path, server, group_rows, index, shuffle, filters
):
    path = write_wide(tmp_path / "bucket" / "a", group_rows, write_page_index=index)
    options = {"shuffle": shuffle, "shuffle_bytes": 1 << 20, "filters": filters}
    local = ParquetLoader(path, 9_000, **options)
    remote = ParquetLoader("bucket/a", 9_000, filesystem=server.s3(), **options)
    batches = iter(local)
    next(batches)
    remote.load_state_dict(local.state_dict())
    for actual, expected in zip(remote, batches, strict=True):
        assert all(actual[key].equal(expected[key]) for key in expected)
    assert remote.state_dict() == local.state_dict()


def test_small_files_take_one_listing_and_one_read_each(tmp_path, server):
    write_ids(tmp_path / "bucket" / "ids", [[10]] * 30)
    loader = ParquetLoader("bucket/ids", 64, shuffle=True, filesystem=server.s3())
    assert sorted(collect_ids(loader)) == list(range(300))
    assert sorted(method for method, _ in server.requests) == ["GET"] * 31 + ["HEAD"] * 30
    server.requests.clear()
    assert sorted(collect_ids(loader)) == list(range(300))
    assert [method for method, _ in server.requests] == ["GET"] * 30


def test_neighbouring_columns_share_a_request_and_others_are_not_fetched(tmp_path, server):
    size = write_wide(tmp_path / "bucket" / "a", ROW_COUNT // 2).stat().st_size
    loader = ParquetLoader("bucket/a", ROW_COUNT, columns=["id", "x0"], filesystem=server.s3())
    loader.state_dict()  # That reads the checksums' sample, which has its own test.
    server.sent.clear()
    assert collect_ids(loader) == list(range(ROW_COUNT))
    assert len(server.sent) == 2
    assert sum(server.sent) < 0.6 * size


def test_checksums_are_read_once_in_one_round_of_requests(tmp_path, server):
    write_wide(tmp_path / "bucket" / "a", ROW_COUNT // 20)
    loader = ParquetLoader("bucket/a", ROW_COUNT, filesystem=server.s3())
    server.sent.clear()
    state = loader.state_dict()
    assert 0 < len(server.sent) <= MAX_CONCURRENT_REQUESTS
    assert sum(server.sent) <= 300 << 10
    server.requests.clear()
    assert loader.state_dict() == state
    assert not server.requests


def test_batches_do_not_wait_for_checksums(tmp_path, server, monkeypatch):
    started, released = threading.Event(), threading.Event()
    compute_checksums = checksums._Sample.compute_checksums

    def compute_once_released(sample):
        started.set()
        released.wait()
        return compute_checksums(sample)

    path = write_wide(tmp_path / "bucket" / "a", ROW_COUNT // 2)
    expected_version = ParquetLoader(path).state_dict()["version"]
    monkeypatch.setattr(checksums._Sample, "compute_checksums", compute_once_released)
    with ParquetLoader("bucket/a", 100, filesystem=server.s3()) as loader:
        batches = iter(loader)
        next(batches)
        started.wait()
        released.set()
        assert loader.state_dict()["version"] == expected_version


class FixedDownload(Download):
    def find_ranges(self):
        return [(0, self.file.size - 1)]


@pytest.mark.parametrize("is_planned_last", [False, True])
def test_first_download_has_short_requests_and_later_ones_are_whole(
    tmp_path, server, is_planned_last
):
    class FirstDownload(FixedDownload):
        def find_ranges(self):
            if is_planned_last:
                wait_until(lambda: self.is_taken and all(each.ranges for each in downloads[1:]))
            return super().find_ranges()

    (tmp_path / "bucket").mkdir()
    for name in "ab":
        (tmp_path / "bucket" / name).write_bytes(bytes(3 << 20))
    files = ParquetFiles(Storage(server.s3()), "us")
    downloads = [FirstDownload(files.storage.stat("bucket/a"))]
    downloads += [FixedDownload(files.storage.stat("bucket/b")) for _ in range(7)]
    request_counts = []
    with closing(RangeFetcher(files, 64 << 20)) as fetcher:
        for download in downloads:
            fetcher.prefetch(download)
        for download in downloads:
            with fetcher.take(download) as buffers:
                assert sum(map(len, buffers)) == (3 << 20) - 1
                request_counts.append(len(buffers))
    assert (request_counts[0], request_counts[-1]) == (3, 1)


def test_abandoned_download_returns_its_bytes_to_the_limit(tmp_path, server):
    """A reader abandons a download when the disk cache is full, and the pass continues."""
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket" / "a").write_bytes(bytes(1 << 10))
    files = ParquetFiles(Storage(server.s3()), "us")
    abandoned, following = (FixedDownload(files.storage.stat("bucket/a")) for _ in range(2))
    with closing(RangeFetcher(files, 1 << 9)) as fetcher:
        with suppress(GeneratorExit), fetcher.take(abandoned):
            raise GeneratorExit
        fetcher.prefetch(following)
        wait_until(lambda: following.check is not None)  # Its bytes arrived without a `take`.


@pytest.mark.parametrize("index", [False, True])
def test_large_shuffled_row_group_is_fetched_once(tmp_path, server, index):
    size = write_wide(tmp_path / "bucket" / "a", ROW_COUNT, write_page_index=index).stat().st_size
    options = {"shuffle": True, "shuffle_bytes": 1 << 20, "filesystem": server.s3()}
    loader = ParquetLoader("bucket/a", ROW_COUNT, **options)
    server.sent.clear()
    assert sorted(collect_ids(loader)) == list(range(ROW_COUNT))
    assert sum(server.sent) < 1.05 * size


@pytest.mark.parametrize("index", [False, True])
def test_row_group_above_the_budget_is_fetched_by_page(tmp_path, server, monkeypatch, index):
    path = write_wide(tmp_path / "bucket" / "a", ROW_COUNT, write_page_index=index)
    options = {"shuffle": True, "shuffle_bytes": 400_000, "shard": (1, 4)}
    loader = ParquetLoader("bucket/a", ROW_COUNT, filesystem=server.s3(), **options)
    with_min_bytes(loader, 0)
    open_reader = RangeFetcher.open_reader

    def open_bounded_reader(fetcher, file, ranges, lookahead_bytes):
        assert lookahead_bytes is not None
        return open_reader(fetcher, file, ranges, lookahead_bytes)

    monkeypatch.setattr(RangeFetcher, "open_reader", open_bounded_reader)
    assert collect_ids(loader) == collect_ids(ParquetLoader(path, ROW_COUNT, **options))


@pytest.mark.skipif(not decoding._BUFFER_BYTES, reason="pyarrow 17 and 18 read whole column chunks")
def test_stream_switches_to_page_ranges_at_an_oversized_page(tmp_path, server, monkeypatch):
    texts = [f"{n:0{10_000 if n >= 20_000 else 1}}" for n in range(20_150)]
    options = {"data_page_size": 10_000, "write_batch_size": 50, "compression": "none"}
    write_columns(tmp_path / "bucket" / "a", {"x": texts}, use_dictionary=False, **options)
    loader = ParquetLoader("bucket/a", 999, shuffle_bytes=1 << 20, filesystem=server.s3())
    with_min_bytes(loader, 600_000)
    starts, read = [], RowGroupPages.read

    def record_start(pages, spans, *options):
        starts.append(spans[0][0])
        return read(pages, spans, *options)

    monkeypatch.setattr(RowGroupPages, "read", record_start)
    monkeypatch.setattr(WindowBuffer, "is_oversized", False)
    assert [text for batch in loader for text in batch["x"]] == texts
    assert 10_000 < min(starts) <= 20_000


def test_subwindows_share_fetched_bytes(tmp_path, server):
    noise = np.random.default_rng(0).integers(0, 2**62, 2 * ROW_COUNT)
    columns = {"id": noise, "x": [""] * 32 + ["a" * 500] * (len(noise) - 32)}
    path = write_columns(tmp_path / "bucket" / "a", columns, ROW_COUNT // 2)
    options = {"shuffle": True, "shuffle_bytes": 2 << 20}
    loader = ParquetLoader("bucket/a", 1_000, filesystem=server.s3(), **options)
    with_min_bytes(loader, 1 << 20)
    server.sent.clear()
    assert collect_ids(loader) == collect_ids(ParquetLoader(path, 1_000, **options))
    assert path.stat().st_size < sum(server.sent) < 3 * path.stat().st_size


@pytest.fixture
def tasks(monkeypatch):
    """The function and the future of every task that is submitted to a pool."""
    tasks, submit = [], ThreadPool.submit

    def record_task(pool, function, *arguments):
        tasks.append((function, future := submit(pool, function, *arguments)))
        return future

    monkeypatch.setattr(ThreadPool, "submit", record_task)
    return tasks


def wait_for_tasks(tasks, owner_class=object):
    """Wait until the methods of `owner_class` among `tasks` have ended, and submitted no more."""

    def is_idle():
        known_tasks = list(tasks)
        have_ended = all(
            future.done()
            for function, future in known_tasks
            if isinstance(getattr(function, "__self__", None), owner_class)
        )
        return have_ended and len(known_tasks) == len(tasks)

    wait_until(is_idle)


def test_prefetched_bytes_are_bounded(tmp_path, server, tasks):
    paths = [write_wide(tmp_path / "bucket" / "t" / str(n), 4_000, n * ROW_COUNT) for n in range(6)]
    loader = ParquetLoader("bucket/t", 100, shuffle_bytes=1 << 20, filesystem=server.s3())
    with_min_bytes(loader, 1 << 20)
    server.sent.clear()
    batches = iter(loader)
    next(batches)
    wait_for_tasks(tasks)
    assert 2 << 20 < sum(server.sent) < sum(path.stat().st_size for path in paths) / 2
    loader.close()


def test_gaps_between_columns_count_against_the_prefetch_limit(
    tmp_path, server, monkeypatch, tasks
):
    for number in range(12):
        write_wide(tmp_path / "bucket" / f"{number:02}", 1_000, number * ROW_COUNT)
    options = {"columns": ["id"], "shuffle_bytes": 2 << 20, "num_threads": 2}
    loader = ParquetLoader("bucket", ROW_COUNT, filesystem=server.s3(), **options)
    with_min_bytes(loader, 4 << 20)
    may_decode, excerpt, rows = threading.Event(), reading.ChunkLayout.open_buffers, []
    is_decoding = threading.Event()

    def block_decoding(*arguments):
        is_decoding.set()
        may_decode.wait(100)
        return excerpt(*arguments)

    monkeypatch.setattr(reading.ChunkLayout, "open_buffers", block_decoding)
    server.sent.clear()
    training = threading.Thread(target=lambda: rows.extend(collect_ids(loader)))
    training.start()
    assert is_decoding.wait(100)
    wait_for_tasks(tasks, RangeFetcher)
    ahead = sum(server.sent)
    may_decode.set()
    training.join()
    assert rows == list(range(12 * ROW_COUNT))
    assert ahead < 9 << 20 < sum(server.sent) / 3


def test_long_read_requests_the_following_lookahead():
    requested = []

    def fetch(request):
        requested.append(request)
        return ThreadPool(0).submit(pa.allocate_buffer, request[1] - request[0])

    RemoteRangeReader(fetch, [(0, 16 << 20)], 1 << 20).read(0, 3 << 20)
    assert requested[-1][1] == 7 << 19


def test_long_read_releases_its_responses():
    responses = weakref.WeakSet()

    def fetch(request):
        responses.add(response := ThreadPool(0).submit(pa.allocate_buffer, request[1] - request[0]))
        return response

    reader = RemoteRangeReader(fetch, [(0, 16 << 20)], 1 << 20)
    reader.read(0, 8 << 20)
    assert 0 < sum(len(response.result()) for response in responses) <= 1 << 20


def test_footer_has_no_reference_cycle(tmp_path, server):
    write_wide(tmp_path / "bucket" / "a", 20_000)
    loader = ParquetLoader("bucket/a", ROW_COUNT, columns=["id"], filesystem=server.s3())
    files = loader._plan.dataset
    footer = files.parquet_files.get_metadata(files.files[0])
    assert collect_ids(loader) == list(range(ROW_COUNT))
    assert not [one for one in gc.get_referents(footer) if isinstance(one, pq.ParquetSchema)]


@pytest.mark.parametrize("group_rows", [2_000, ROW_COUNT])
def test_large_filter_column_is_read_in_bounded_requests(tmp_path, server, monkeypatch, group_rows):
    monkeypatch.setattr(reading, "MAX_DOWNLOAD_BYTES", 100_000)
    keys = np.random.default_rng(0).integers(0, 2**62, ROW_COUNT)
    write_columns(tmp_path / "bucket" / "a", {"id": range(ROW_COUNT), "key": keys}, group_rows)
    loader = ParquetLoader(
        "bucket/a", ROW_COUNT, filters=[("key", "<", 2**55)], filesystem=server.s3()
    )
    assert max(server.sent) <= 256 << 10
    assert collect_ids(loader) == np.flatnonzero(keys < 2**55).tolist()


def test_close_during_an_outage_ends_the_threads(tmp_path, server):
    write_wide(tmp_path / "bucket" / "a", 2_000)
    loader = ParquetLoader("bucket/a", 100, filesystem=server.s3())
    server.refuse, errors = lambda *_: 503, []

    def train():
        with pytest.raises(RuntimeError, match="closed") as raised:
            list(loader)
        errors.append(raised.value)

    server.requests.clear()
    training = threading.Thread(target=train)
    training.start()
    wait_until(lambda: server.requests)
    loader.close()
    for thread in threading.enumerate():
        if thread is training or thread.name.startswith("ParquetLoader"):
            thread.join(20)
            assert not thread.is_alive()
    assert errors


@pytest.mark.parametrize("cache", [False, True])
def test_rewritten_file_with_a_slow_check_delivers_no_row(tmp_path, server, cache):
    path = write_wide(tmp_path / "bucket" / "a", ROW_COUNT, compression="none")
    loader = ParquetLoader("bucket/a", 10, columns=["id"], filesystem=server.s3(), cache=cache)
    write_wide(path, ROW_COUNT, first=1, compression="none")
    os.utime(path, (2, 2))
    server.refuse = lambda method, _: time.sleep(0.05 * (method == "HEAD"))
    for _ in range(2):
        with pytest.raises(OSError, match="bucket/a has changed"):
            next(iter(loader))


def test_window_waits_for_its_check_when_a_later_window_checks_first(tmp_path, server, monkeypatch):
    path = write_wide(tmp_path / "bucket" / "a", ROW_COUNT // 2, compression="none")
    options = {"columns": ["id"], "shuffle_bytes": 4 * ROW_COUNT, "filesystem": server.s3()}
    loader = ParquetLoader("bucket/a", 10, **options)
    write_wide(path, ROW_COUNT // 2, first=1, compression="none")
    os.utime(path, (2, 2))
    check_began, read = threading.Event(), Storage.read

    def read_first_row_group_last(storage, file, offset, *rest):
        assert offset > 4 or check_began.wait(30)
        return read(storage, file, offset, *rest)

    server.refuse = lambda method, _: check_began.set() if method == "HEAD" else None
    monkeypatch.setattr(Storage, "read", read_first_row_group_last)
    with pytest.raises(OSError, match="bucket/a has changed"):
        next(iter(loader))


@pytest.mark.parametrize("group_rows", [2_000, ROW_COUNT])
def test_rewritten_file_raises_and_identical_upload_does_not(tmp_path, server, group_rows):
    path = write_wide(tmp_path / "bucket" / "a", group_rows, compression="none")
    loader = ParquetLoader("bucket/a", ROW_COUNT, columns=["id"], filesystem=server.s3())
    os.utime(path, (1, 1))
    assert collect_ids(loader) == list(range(ROW_COUNT))
    write_wide(path, group_rows, first=1, compression="none")
    os.utime(path, (2, 2))
    with pytest.raises(OSError, match="bucket/a has changed"):
        list(loader)
