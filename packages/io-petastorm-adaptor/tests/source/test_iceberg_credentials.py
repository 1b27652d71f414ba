"""An Iceberg table whose REST catalog vends credentials that expire, all on loopback."""

import json
import pickle
import types
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from bucket_server import Handler, format_element
from parquet_files import collect_ids
from pyarrow import fs

from io_petastorm_adaptor import ParquetLoader

pytest.importorskip("pyarrow", "18")  # pyiceberg needs that to write.
memory = pytest.importorskip("pyiceberg.catalog.memory")
rest = pytest.importorskip("pyiceberg.catalog.rest")
pyarrow_io = pytest.importorskip("pyiceberg.io.pyarrow")

FILE_COUNT, FILE_ROW_COUNT = 4, 30_000
ALL_IDS = list(range(FILE_COUNT * FILE_ROW_COUNT))


class CatalogAndBucketHandler(Handler):
    """Serves the catalog under /v1/, and the bucket only to the current session token."""

    def do_GET(self):
        service = self.server.service
        if self.path.startswith("/v1/config"):
            self.send_text(json.dumps({"defaults": {}, "overrides": {}}))
        elif self.path.startswith("/v1/"):
            self.send_table(service)
        elif self.headers.get("X-Amz-Security-Token") == str(service.valid_token):
            super().do_GET()
        elif self.command == "HEAD":
            self.send_headers(400, 0)
        else:
            self.send_text(format_element("Error", format_element("Code", "ExpiredToken")), 400)

    do_HEAD = do_GET

    def send_table(self, service):
        service.load_count += 1
        if service.catalog_errors:
            self.send_headers(service.catalog_errors.pop(), 0)
            return
        config = {"s3.endpoint": f"http://{self.server.address}", "s3.region": "us-east-1"}
        config |= {"s3.access-key-id": "dummy", "s3.secret-access-key": "dummy"}
        config["s3.session-token"] = str(service.vended_token)
        response = {
            "metadata-location": service.table.metadata_location,
            "metadata": json.loads(service.table.metadata.model_dump_json()),
            "storage-credentials": [{"prefix": "s3://bucket", "config": config}],
        }
        self.send_text(json.dumps(response))


@pytest.fixture
def service(tmp_path, server, monkeypatch, set_retry_policy):
    set_retry_policy(initial_delay_seconds=0.001)
    bucket_root = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    for name in ("data", "metadata"):
        (tmp_path / "bucket" / "db" / "ids" / name).mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr(pyarrow_io.PyArrowFileIO, "_initialize_fs", lambda *_: bucket_root)
        with memory.InMemoryCatalog("writer", warehouse="s3://bucket") as catalog:
            catalog.create_namespace("db")
            table = catalog.create_table("db.ids", pa.schema({"id": pa.int64()}))
            for part in np.split(np.array(ALL_IDS), FILE_COUNT):
                table.append(pa.table({"id": part}))
    server.RequestHandlerClass = CatalogAndBucketHandler
    server.service = types.SimpleNamespace(
        table=table, valid_token=1, vended_token=1, load_count=0, catalog_errors=[]
    )
    with rest.RestCatalog("test", uri=f"http://{server.address}") as catalog:
        server.service.catalog = catalog
        yield server.service


def expire_token(service):
    service.valid_token = service.vended_token = service.valid_token + 1


def test_each_expiry_takes_one_refresh(service):
    table = service.catalog.load_table("db.ids")
    original_io = table.io
    expire_token(service)  # Before the manifests are read.
    loader = ParquetLoader(table, 10_000, shuffle=True)
    for load_count in (3, 4):
        expire_token(service)
        assert sorted(collect_ids(loader)) == ALL_IDS
        assert service.load_count == load_count
    assert table.io is original_io


def test_pickled_loader_continues_its_pass_with_new_credentials(service):
    loader = ParquetLoader(service.catalog.load_table("db.ids").scan(), 10_000)
    first_ids = collect_ids(islice(loader, 3))
    copy = pickle.loads(pickle.dumps(loader))
    copy.load_state_dict(loader.state_dict())
    expire_token(service)
    assert sorted(first_ids + collect_ids(copy)) == ALL_IDS


def test_state_holds_no_credentials(service):
    properties = service.catalog.properties | {"token": "DUMMYSECRET"}
    with rest.RestCatalog("test", **properties) as catalog:
        service.valid_token = service.vended_token = "DUMMYSECRET"
        loader = ParquetLoader(catalog.load_table("db.ids"), 10_000)
        first_ids = collect_ids(islice(loader, 1))  # File names, and so their order, are random.
        assert len(set(first_ids) & set(ALL_IDS)) == 10_000
        assert b"DUMMYSECRET" not in pickle.dumps([loader.state_dict(), loader.fingerprint()])


def test_refresh_is_retried_during_catalog_outage(service):
    loader = ParquetLoader(service.catalog.load_table("db.ids"), 10_000)
    expire_token(service)
    service.catalog_errors = [503, 500, 429]
    assert sorted(collect_ids(loader)) == ALL_IDS
    assert not service.catalog_errors


def test_rejected_new_credentials_are_an_error(service):
    loader = ParquetLoader(service.catalog.load_table("db.ids"), 10_000)
    service.valid_token = 0
    with pytest.raises(OSError, match=r"ExpiredToken|400"):
        list(loader)
