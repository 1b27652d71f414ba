"""S3 and HTTP servers on loopback, and fsspec file systems."""

import collections
import pickle
import threading
import traceback
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from bucket_server import serve_buckets
from moto_s3 import serve_s3
from parquet_files import collect_ids, collect_rows, write_columns, write_ids

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._sources.opening import open_source
from io_petastorm_adaptor._storage.retry import RetryPolicy
from io_petastorm_adaptor._utils.threads import ThreadPool, map_in_threads, sleep_unless_cancelled

fsspec = pytest.importorskip("fsspec")
local = pytest.importorskip("fsspec.implementations.local")


@pytest.fixture(autouse=True)
def short_retry_delays(set_retry_policy):
    set_retry_policy(initial_delay_seconds=0.001)


class FaultyS3:
    """A moto middleware that counts requests and response bytes, and injects failures."""

    def __init__(self, app):
        self.app = app
        self.reset()

    def reset(self):
        self.sent_bytes, self.should_fail = 0, lambda request, attempt: False
        self.failure_status = "503 Slow Down"
        self.attempts = collections.Counter()

    def __call__(self, environ, respond):
        request = environ["REQUEST_METHOD"], environ["REQUEST_URI"], environ.get("HTTP_RANGE")
        self.attempts[request] += 1
        if self.should_fail(request, self.attempts[request]):
            respond(self.failure_status, [("Content-Length", "0")])
            return []
        body = b"".join(self.app(environ, respond))
        self.sent_bytes += len(body)
        return [body]


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with serve_s3(FaultyS3, "bucket") as server:
        directory, noise = (
            tmp_path_factory.mktemp("bucket"),
            np.random.default_rng(0).bytes(200_000),
        )
        for day in range(4):
            columns = {"id": np.arange(10) + 10 * day, "blob": [noise[i:] for i in range(10)]}
            path = write_columns(directory / "part", columns, 5)
            with server.filesystem.open_output_stream(f"bucket/table/day={day}/part") as stream:
                stream.write(path.read_bytes())
        yield server


@pytest.fixture
def s3(bucket):
    bucket.reset()
    return bucket


@pytest.mark.slow
def test_s3_urls_and_globs_are_read(s3):
    options = f"?scheme=http&region=us-east-1&endpoint_override={s3.endpoint}"
    loader = ParquetLoader(f"s3://dummy:dummy@bucket/table{options}", 8, columns=["id", "day"])
    assert collect_rows(loader) == [{"id": row, "day": row // 10} for row in range(40)]
    loader = ParquetLoader("s3://bucket/table/day=[12]/*", columns=["id"], filesystem=s3.filesystem)
    assert collect_ids(loader) == list(range(10, 30))
    with pytest.raises(FileNotFoundError, match="bucket/typo"):
        ParquetLoader("s3://bucket/typo", filesystem=s3.filesystem)


def test_footers_are_fetched_concurrently_and_unselected_columns_never(s3):
    footer_requests = threading.Barrier(4, timeout=60)  # Needs four concurrent requests.
    s3.should_fail = lambda request, _: bool(request[2]) and footer_requests.wait() < 0
    loader = ParquetLoader("bucket/table", 8, columns=["id"], filesystem=s3.filesystem)
    assert not footer_requests.broken
    s3.reset()
    assert collect_ids(loader) == list(range(40))
    assert s3.sent_bytes < 20_000  # One blob is ten times that.


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_bytes": 100}])
def test_temporary_errors_are_retried(s3, options):
    s3.should_fail = lambda request, attempt: (
        attempt == 1 and (request[0] == "GET" or "day=1" in request[1])
    )
    loader = ParquetLoader("bucket/table", 8, columns=["id"], filesystem=s3.filesystem, **options)
    assert sorted(collect_ids(loader)) == list(range(40))
    assert max(s3.attempts.values()) > 1


def test_retry_timeout_names_the_file(s3, set_retry_policy):
    set_retry_policy(timeout_seconds=0.1)
    loader = ParquetLoader("bucket/table", 8, columns=["id"], filesystem=s3.filesystem)
    s3.should_fail = lambda request, attempt: "day%3D2" in request[1] or "day=2" in request[1]
    with pytest.raises(OSError, match=r"^bucket/table/day=2/part: .*503"):
        list(loader)


def test_fsspec_url_is_read(tmp_path):
    memory = fsspec.filesystem("memory")
    memory.put(str(write_ids(tmp_path, [[3], [2]])) + "/", "/ids/", recursive=True)
    try:
        assert collect_ids(ParquetLoader("memory://ids", 2)) == [0, 1, 2, 3, 4]
        assert collect_ids(
            ParquetLoader("memory://ids/*1.parquet", 2, filters=[("id", ">", 3)])
        ) == [4]
    finally:
        memory.rm("/ids", recursive=True)


class FlakyReadFileSystem(local.LocalFileSystem):
    """Raises a connection error once, at read number `failing_read`."""

    cachable = False
    reads, failing_read = 0, None

    def _open(self, *args, **kwargs):
        file = super()._open(*args, **kwargs)
        read = file.read

        def read_or_fail(*args):
            self.reads += 1
            if self.reads == self.failing_read:
                raise ConnectionResetError("connection reset")
            return read(*args)

        file.read = read_or_fail
        return file


def test_retry_within_row_group_repeats_no_row(tmp_path):
    path = write_columns(
        tmp_path / "a", {"id": np.arange(400_000)}, compression="none", use_dictionary=False
    )
    filesystem = FlakyReadFileSystem()
    loader = ParquetLoader(path, 50_000, filesystem=filesystem, shuffle_bytes=1 << 18)
    filesystem.failing_read = filesystem.reads + 2
    assert collect_ids(loader) == list(range(400_000))
    assert filesystem.reads > filesystem.failing_read


def test_mixed_file_systems_are_refused(tmp_path):
    with pytest.raises(ValueError, match="mixes file systems"):
        ParquetLoader([tmp_path, "memory://ids"])


class FlakyListingFileSystem(local.LocalFileSystem):
    """Fails the next `failures` listings of the directory `day=1`."""

    cachable = False
    failures = 0

    def ls(self, path, *args, **kwargs):
        if path.endswith("day=1") and self.failures:
            self.failures -= 1
            raise ConnectionResetError("connection reset")
        return super().ls(path, *args, **kwargs)


def test_directory_whose_listing_fails_is_not_skipped(tmp_path, set_retry_policy):
    for day in range(3):
        write_columns(tmp_path / f"day={day}" / "part", {"id": [day]})
    filesystem = FlakyListingFileSystem()
    filesystem.failures = 1
    assert collect_ids(ParquetLoader(tmp_path, filesystem=filesystem)) == [0, 1, 2]
    filesystem.failures = 99
    set_retry_policy(timeout_seconds=0.05)
    with pytest.raises(ConnectionResetError):
        ParquetLoader(tmp_path, filesystem=filesystem)


class ETagFileSystem(local.LocalFileSystem):
    """Reports an ETag and no mtime, as s3fs does."""

    def info(self, path, **kwargs):
        info = super().info(path, **kwargs)
        tag = info["type"] == "file" and hash(self.cat_file(info["name"]))
        return {"name": info["name"], "type": info["type"], "size": info["size"], "ETag": tag}


def test_rewrite_of_same_size_is_detected_by_etag(tmp_path):
    size = write_columns(tmp_path / "a", {"id": [1]}).stat().st_size
    loader = ParquetLoader(tmp_path, filesystem=ETagFileSystem())
    assert collect_ids(loader) == [1]
    assert write_columns(tmp_path / "a", {"id": [2]}).stat().st_size == size
    with pytest.raises(OSError, match="a has changed"):
        list(loader)


def test_s3a_scheme_is_read(s3):
    options = f"?scheme=http&region=us-east-1&endpoint_override={s3.endpoint}"
    loader = ParquetLoader(f"s3a://dummy:dummy@bucket/table/day=1{options}", 8, columns=["id"])
    assert collect_ids(loader) == list(range(10, 20))


@pytest.mark.parametrize(
    "source", ["bucket/table", [f"bucket/table/day={n}/part" for n in range(4)]]
)
def test_construction_requests_only_size_and_footer(s3, source):
    ParquetLoader(source, columns=["id"], filesystem=s3.filesystem)
    methods = [request[0] for request in s3.attempts.elements() if request[1].endswith("/part")]
    assert sorted(methods) == ["GET"] * 4 + ["HEAD"] * 4


def test_named_object_needs_no_list_permission(s3):
    s3.failure_status, s3.should_fail = (
        "403 Forbidden",
        lambda request, _: not request[1].endswith("/part"),
    )
    loader = ParquetLoader("bucket/table/day=0/part", columns=["id"], filesystem=s3.filesystem)
    assert collect_ids(loader) == list(range(10))


def test_denied_request_is_not_retried(s3):
    s3.failure_status, s3.should_fail = "403 Forbidden", lambda *_: True
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        ParquetLoader("bucket/table", filesystem=s3.filesystem)
    assert set(s3.attempts.values()) == {1}


def refuse_connection():
    raise ConnectionRefusedError("refused")


def test_default_policy_retries_for_five_minutes(caplog):
    delays = []
    policy = RetryPolicy(sleep=delays.append, clock=lambda: sum(delays))
    with pytest.raises(ConnectionRefusedError):
        policy.call(refuse_connection)
    assert 295 <= sum(delays) <= 300
    assert caplog.messages == ["a storage request failed; retrying for up to 300 s: refused"]


def test_closing_outer_pool_cancels_nested_retries():
    pool, tried = ThreadPool(1), threading.Event()
    task = pool.submit(
        map_in_threads, RetryPolicy().call, [lambda: tried.set() or refuse_connection()], 1
    )
    assert tried.wait(30)
    pool.close()
    assert isinstance(task.exception(30), CancelledError)


def test_refused_connection_is_retried(tmp_path, set_retry_policy):
    has_failed = threading.Event()
    set_retry_policy(sleep=lambda seconds: has_failed.set() or sleep_unless_cancelled(seconds))
    write_columns(tmp_path / "bucket" / "a", {"id": range(50_000)})
    with serve_buckets(tmp_path, refuse=lambda _, path: path != "/bucket/a" and 403) as server:
        loader = ParquetLoader("bucket/a", 50_000, filesystem=server.s3())
    with ThreadPoolExecutor(1) as executor:
        rows = executor.submit(collect_ids, loader)
        assert has_failed.wait(60)
        with serve_buckets(tmp_path, server.server_port):
            assert rows.result() == list(range(50_000))


def test_presigned_urls_are_sent_verbatim_and_redacted_in_errors(tmp_path):
    pytest.importorskip("aiohttp")
    write_ids(tmp_path, [[2], [3]])
    signed = [f"/0000{n}.parquet?X-Amz-Credential=a%2Fb&X-Amz-Signature=s%3D{n}" for n in range(2)]

    def refuse(method, path):  # A signature holds for one method.
        return (method != "GET" or path not in signed) and 403

    with serve_buckets(tmp_path, refuse=refuse) as server:
        sources = [f"http://{server.address}{path}" for path in signed]
        loader = ParquetLoader(sources)
        assert collect_ids(loader) == [0, 1, 2, 3, 4]
        loader.load_state_dict(ParquetLoader(tmp_path).state_dict())
        signed.pop()
        with pytest.raises(PermissionError, match=r"00001\.parquet .* 403") as raised:
            ParquetLoader(sources)
        assert "s%3D1" not in "".join(traceback.format_exception(raised.value))
        with pytest.raises(ValueError, match="twice, with different queries"):
            ParquetLoader([sources[0], sources[0] + "0"])


def test_http_is_retried_after_503_but_not_after_404(tmp_path, caplog):
    pytest.importorskip("aiohttp")
    write_columns(tmp_path / "a", {"id": [0, 1]})
    with serve_buckets(tmp_path) as server:
        server.refuse = lambda *_: len(server.requests) <= 4 and 503
        loader = ParquetLoader(f"http://{server.address}/a?sig=dummy-signature")
        assert collect_ids(loader) == [0, 1]
        server.requests.clear()  # The second pass downloads the file again, and fails at first.
        assert collect_ids(loader) == [0, 1]
        assert len(server.requests) > 4
        assert "dummy-signature" not in caplog.text
        server.refuse, server.requests = lambda *_: None, []
        with pytest.raises(FileNotFoundError, match="/typo does not exist"):
            ParquetLoader(f"http://{server.address}/typo")
        assert len(server.requests) == len(set(server.requests))


def test_remote_delta_table_uses_its_own_credentials(s3):
    deltalake = pytest.importorskip("deltalake")
    options = {"endpoint": f"http://{s3.endpoint}", "allow_http": "true", "region": "us-east-1"}
    options |= {"access_key_id": "dummy", "secret_access_key": "dummy"}
    rows = [{"id": 0, "city": "a b/c%"}, {"id": 1, "city": "é"}]
    url, table = "s3://bucket/delta", pa.Table.from_pylist(rows)
    deltalake.write_deltalake(url, table, partition_by=["city"], storage_options=options)
    table = deltalake.DeltaTable(url, storage_options=options)
    for filesystem in (None, s3.filesystem):
        loader = pickle.loads(pickle.dumps(ParquetLoader(table, filesystem=filesystem)))
        assert sorted(collect_rows(loader), key=lambda row: row["id"]) == rows
    with pytest.raises(ValueError, match=r"pass DeltaTable\(url, storage_options"):
        ParquetLoader(url, filesystem=s3.filesystem)


def test_delta_log_reads_are_retried(s3, set_retry_policy):
    deltalake = pytest.importorskip("deltalake")
    options = {"endpoint": f"http://{s3.endpoint}", "allow_http": "true", "region": "us-east-1"}
    options |= {"access_key_id": "dummy", "secret_access_key": "dummy", "max_retries": "0"}
    url, tables = "s3://bucket/retried-delta", []
    for row in range(2):
        table = pa.table({"id": [row]})
        deltalake.write_deltalake(url, table, mode="append", storage_options=options)
        tables.append(deltalake.DeltaTable(url, storage_options=options))
    state = ParquetLoader(tables[0]).state_dict()

    def fail_next_log_request(failure_count=1):
        failures = iter([True] * failure_count)
        s3.should_fail = lambda request, _: request[1].endswith(".json") and next(failures, False)
        return failures

    failures = fail_next_log_request()
    loader = ParquetLoader(tables[1])
    assert not list(failures)
    source = open_source(tables[1], None)
    failures = fail_next_log_request()
    assert source.find_oldest_version()["version"] == 0
    assert not list(failures)
    failures = fail_next_log_request(3)
    with pytest.warns(UserWarning, match="reading version 0"):
        loader.load_state_dict(state)
    assert (collect_ids(loader), list(failures)) == ([0], [])

    set_retry_policy(sleep=pytest.fail)
    loader = ParquetLoader(tables[1])
    s3.failure_status, s3.should_fail = "403 Forbidden", lambda *_: True
    with pytest.raises(OSError, match="403 Forbidden"):
        loader.load_state_dict(state)


def test_remote_iceberg_table_uses_its_own_credentials(s3):
    pytest.importorskip("pyarrow", "18")  # pyiceberg needs that to write.
    memory = pytest.importorskip("pyiceberg.catalog.memory")
    options = {"s3.endpoint": f"http://{s3.endpoint}", "s3.region": "us-east-1"}
    options |= {"s3.access-key-id": "dummy", "s3.secret-access-key": "dummy"}
    with memory.InMemoryCatalog("test", warehouse="s3://bucket/iceberg", **options) as catalog:
        catalog.create_namespace("db")
        table = catalog.create_table("db.ids", pa.schema({"id": pa.int64()}))
        table.append(pa.table({"id": [0, 1]}))
    assert collect_ids(ParquetLoader(table)) == [0, 1]
    assert collect_ids(ParquetLoader(table.metadata_location, filesystem=s3.filesystem)) == [0, 1]


def test_permanent_error_cancels_retries_of_other_files(s3, set_retry_policy):
    set_retry_policy(timeout_seconds=3_600)
    s3.should_fail = lambda request, _: request[1].endswith("/part")
    with pytest.raises(FileNotFoundError, match="typo"):
        ParquetLoader(["bucket/typo", "bucket/table/day=0/part"], filesystem=s3.filesystem)


def test_any_error_from_listing_a_file_is_tolerated(tmp_path):
    class StrictFileSystem(local.LocalFileSystem):
        def ls(self, path, **kwargs):
            raise OSError("cannot use a file as a directory")

    assert collect_ids(
        ParquetLoader(write_columns(tmp_path / "a", {"id": [0]}), filesystem=StrictFileSystem())
    ) == [0]
