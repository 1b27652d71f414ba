"""pyarrow's GCS client against a mock on loopback, and Azure's URLs and errors."""

import os
import pickle
from pathlib import Path

import pytest
from bucket_server import serve_buckets_in_fork
from forking import ignore_fork_warning
from parquet_files import collect_ids, write_columns
from pyarrow import fs

from io_petastorm_adaptor import ParquetLoader
from io_petastorm_adaptor._storage.base import Storage
from io_petastorm_adaptor._storage.gcs import GcsStorage
from io_petastorm_adaptor._storage.retry import RetryPolicy

pytestmark = ignore_fork_warning


class MockGcs:
    """Passes the failures to inject to the server's process, as one file each."""

    def __init__(self, root):
        self.root, self.address = root, None

    def refuse(self, status, part="", count=99):
        for index in range(count):
            (self.root / f"refusal-{index}").write_text(f"{status} {part}")

    def get_failure_status(self, method, path):
        for refusal in self.root.glob("refusal-*"):
            status, part = refusal.read_text().split(" ")
            if part in path:
                refusal.unlink()
                return int(status)
        return None

    def create_loader(self, path):
        url = f"gs://anonymous@bucket/{path}?scheme=http&endpoint_override={self.address}"
        return ParquetLoader(url, 100, columns=["id"])


@pytest.fixture
def gcs(tmp_path, set_retry_policy):
    set_retry_policy(client_timeout_seconds=0.01)
    for index, name in enumerate(["a", "day=1/a", "day=2 %2F/a"]):
        write_columns(tmp_path / "bucket" / "t" / name, {"id": [index]})
    gcs = MockGcs(tmp_path)
    with serve_buckets_in_fork(tmp_path, refuse=gcs.get_failure_status) as server:
        gcs.address = server.address
        yield gcs


def test_gcs_directories_need_no_marker_objects(gcs):
    assert collect_ids(pickle.loads(pickle.dumps(gcs.create_loader("t")))) == [0, 1, 2]
    assert collect_ids(gcs.create_loader("t/day=*/a")) == [1, 2]
    with pytest.raises(FileNotFoundError, match="bucket/typo"):
        gcs.create_loader("typo")


def test_gcs_named_object_needs_no_list_permission(gcs):
    gcs.refuse(403, "/o?")
    assert collect_ids(gcs.create_loader("t/a")) == [0]
    with pytest.raises(PermissionError):
        gcs.create_loader("t")


def test_gcs_failed_listing_is_not_reported_as_missing(gcs):
    gcs.refuse(409, "/o?", count=3)
    assert collect_ids(gcs.create_loader("t")) == [0, 1, 2]


def test_gcs_download_that_fails_to_start_is_retried(gcs):
    gcs.refuse(409, "alt=media", count=2)  # After a 503, Arrow would pause for a second itself.
    assert collect_ids(gcs.create_loader("t/a")) == [0]
    assert not list(gcs.root.glob("refusal-*"))


def test_gcs_client_retries_are_limited(gcs, set_retry_policy):
    set_retry_policy(timeout_seconds=0)
    gcs.refuse(503)
    with pytest.raises(OSError, match="UNAVAILABLE"):
        gcs.create_loader("t/*")


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it counts open files on Linux")
def test_gcs_open_connections_are_limited(gcs, monkeypatch):
    monkeypatch.setattr(GcsStorage, "_max_handle_count", 2)
    monkeypatch.setattr(Storage, "map", lambda _, request, items: list(map(request, items)))
    for index in range(40):
        write_columns(gcs.root / "bucket" / "many" / str(index), {"id": [index]})
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    loader = gcs.create_loader("many")
    assert len(os.listdir("/proc/self/fd")) - before < 30  # noqa: PTH208
    assert loader.num_rows == 40


def test_gcs_missing_credentials_raise_with_hint(gcs, monkeypatch):
    def fail(*_):
        raise OSError("Could not create a OAuth2 access token [...] Couldn't resolve host name")

    monkeypatch.setattr(Storage, "_stat", fail)
    with pytest.raises(PermissionError, match=r"gcloud auth.*anonymous@"):
        gcs.create_loader("t/*")


@pytest.mark.parametrize(
    "url",
    [
        "abfs://account.blob.core.windows.net/container/t",
        "abfss://container@account.dfs.core.windows.net/t",
        "abfss://container@account.dfs.core.chinacloudapi.cn/t",
        "wasbs://container@account.blob.core.windows.net/t",
        "abfs://account@127.0.0.1:10000/container/t",
        "abfs://account@container/t",
        "abfs://container/t",
    ],
)
def test_azure_url_forms_resolve_to_same_container(tmp_path, url):
    write_columns(tmp_path / "container" / "t" / "a", {"id": [0]})
    account = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    assert collect_ids(ParquetLoader(url, filesystem=account)) == [0]


def test_mixed_azure_accounts_are_refused():
    sources = [f"abfs://{name}@127.0.0.1:1/box/t?credential_kind=anonymous" for name in "ab"]
    with pytest.raises(ValueError, match="mixes Azure accounts"):
        ParquetLoader(sources)


def test_sas_token_is_redacted_in_errors():
    def deny_request():
        raise OSError("GetProperties failed for 'https://a/b?sp=r&sig=c%2Fd&sv=1'. [Denied] 403 No")

    with pytest.raises(OSError, match=r"'https://a/b\?\*\*\*'\. \[Denied\]"):
        RetryPolicy().call(deny_request)
