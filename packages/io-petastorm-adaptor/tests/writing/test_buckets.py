"""`write_parquet` on S3, with a server on loopback that injects failures."""

import io
import types
import weakref
from collections import Counter

import pyarrow as pa
import pytest
import torch
from moto_s3 import serve_s3
from parquet_files import collect_ids, collect_rows
from pyarrow import fs

from io_petastorm_adaptor import ParquetLoader, write_parquet
from io_petastorm_adaptor._storage.base import Storage
from io_petastorm_adaptor._writing import staged_file


class FailingS3:
    """moto behind `get_failure(method, path, query)`, which returns a status or None."""

    def __init__(self, backend):
        self.backend, self.get_failure = backend, lambda *_: None
        self.applies_failed_requests = False

    def __call__(self, environ, start_response):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"]
        if not (status := self.get_failure(*request)):
            return self.backend(environ, start_response)
        if self.applies_failed_requests:
            list(self.backend(environ, lambda *_: None))
        else:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(status, [("Content-Length", "0")])
        return []

    def list_names(self, directory):
        infos = self.filesystem.get_file_info(fs.FileSelector(directory, recursive=True))
        return sorted(info.base_name for info in infos)


@pytest.fixture
def s3(monkeypatch, set_retry_policy):
    set_retry_policy(initial_delay_seconds=0.001)
    monkeypatch.setattr(staged_file, "ROW_GROUP_BYTES", 1)
    with serve_s3(FailingS3, "results") as s3:
        yield s3


def test_write_and_overwrite_at_url(s3):
    url = f"s3://dummy:dummy@results/a?scheme=http&region=us-east-1&endpoint_override={s3.endpoint}"
    write_parquet([{"id": [None]}, {"id": [1]}], url)
    assert collect_rows(ParquetLoader(url, dtypes={"id": object})) == [{"id": None}, {"id": 1}]
    with pytest.raises(FileExistsError):
        write_parquet([{"id": [3]}], url)
    write_parquet([{"id": [3, 4]}], url, overwrite=True)
    assert collect_ids(ParquetLoader(url)) == [3, 4]
    assert s3.list_names("results/a") == ["_SUCCESS", "part-00000.parquet"]


@pytest.mark.parametrize("response_is_lost", [False, True])
def test_every_modifying_request_is_retried(s3, monkeypatch, response_is_lost):
    monkeypatch.setattr(staged_file, "TARGET_FILE_BYTES", 1)
    directory, attempts = f"results/retried-{response_is_lost}", Counter()

    def fail_first_attempt(method, path, query):
        if pa.cpp_version_info.major == 14 and method == "POST" and "uploadId" in query:
            return None  # The stream's destructor would call this server while it holds the GIL.
        attempts[key := (method, path, query.partition("=")[0])] += 1
        return method not in ("GET", "HEAD") and attempts[key] == 1 and "503 Slow Down"

    write_parquet([{"id": [9]}], directory, filesystem=s3.filesystem)
    s3.get_failure, s3.applies_failed_requests = fail_first_attempt, response_is_lost
    batches = [{"id": torch.tensor([0], dtype=torch.int8)}, {"id": torch.tensor([1])}]
    assert write_parquet(batches, directory, overwrite=True, filesystem=s3.filesystem) == 2
    assert collect_ids(ParquetLoader(directory, filesystem=s3.filesystem)) == [0, 1]
    assert s3.list_names(directory) == [
        "_SUCCESS",
        "part-00000.parquet",
        "part-00000_00001.parquet",
    ]


def test_failed_stream_is_destroyed_before_the_next_attempt(set_retry_policy):
    set_retry_policy(initial_delay_seconds=0)

    class FailingStream(io.BytesIO):
        @staticmethod
        def write(data):
            raise ConnectionResetError

    def open_output_stream(path, compression):
        live_counts.append(len(streams))
        streams.add(stream := FailingStream() if len(live_counts) < 3 else io.BytesIO())
        return stream

    streams, live_counts = weakref.WeakSet(), []
    filesystem = types.SimpleNamespace(type_name="s3", open_output_stream=open_output_stream)
    Storage(filesystem).write("bucket/a", b"data")
    assert live_counts == [0, 0, 0]


def test_upload_timeout_keeps_the_earlier_result(s3, set_retry_policy):
    set_retry_policy(timeout_seconds=0)
    options = {"folder": "results/timeout", "overwrite": True, "filesystem": s3.filesystem}
    write_parquet([{"id": [1]}], **options)
    s3.get_failure = lambda _, path, query: "/_staging" in path and "/part-" in path and "503 Busy"
    with pytest.raises(OSError, match="503"):
        write_parquet([{"id": [2]}], **options)
    s3.get_failure = lambda *_: None
    assert collect_ids(ParquetLoader("results/timeout", filesystem=s3.filesystem)) == [1]
    write_parquet([{"id": [3]}], **options)
    assert s3.list_names("results/timeout") == ["_SUCCESS", "part-00000.parquet"]
