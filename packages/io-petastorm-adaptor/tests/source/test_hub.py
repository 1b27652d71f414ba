"""`HfFileSystem` against a mock of the Hugging Face Hub on loopback."""

import json
import pickle
import socket
from urllib.parse import parse_qs, unquote, urlsplit

import bucket_server
import numpy as np
import pytest
from parquet_files import collect_ids, write_columns

from io_petastorm_adaptor import ParquetLoader

huggingface_hub = pytest.importorskip("huggingface_hub")

URL = "hf://datasets/user/name"


def handle_hub_request(handler):
    """Serve the server's root directory as the repository `user/name`."""
    server, url = handler.server, urlsplit(handler.path)
    server.requests.append(url.path)
    is_download = "/resolve/" in url.path
    path = server.root / unquote(url.path).partition("/main")[2].strip("/")
    if is_download and server.is_gated:
        handler.send_headers(401, 0, [("X-Error-Code", "GatedRepo")])
    elif is_download and path.is_file():
        handler.send_file(path)
    elif "/tree/" in url.path and path.is_dir():
        is_recursive = parse_qs(url.query)["recursive"][0].lower() == "true"
        tree = [
            {
                "type": "file" if child.is_file() else "directory",
                "path": child.relative_to(server.root).as_posix(),
                "size": child.stat().st_size,
                "oid": "0",
            }
            for child in path.glob("**/*" if is_recursive else "*")
        ]
        handler.send_text(json.dumps(tree))
    elif "/main" in url.path:
        handler.send_headers(404, 0, [("X-Error-Code", "EntryNotFound")])
    else:
        handler.send_text('{"id": "user/name"}')


@pytest.fixture
def hub(server, monkeypatch, set_retry_policy):
    set_retry_policy(sleep=pytest.fail)
    create_connection = socket.create_connection

    def connect_to_mock(address, *arguments, **options):
        if address != server.server_address:
            pytest.fail(f"the client tried to connect to {address}")
        return create_connection(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", connect_to_mock)
    monkeypatch.setattr(bucket_server.Handler, "do_GET", handle_hub_request)
    for name, value in [
        ("HF_HUB_DISABLE_TELEMETRY", True),
        ("HF_HUB_ETAG_TIMEOUT", 60),
        ("HF_HUB_DOWNLOAD_TIMEOUT", 60),
    ]:
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    server.is_gated = False
    server.filesystem = huggingface_hub.HfFileSystem(
        endpoint=f"http://{server.address}", token=False, skip_instance_cache=True
    )
    yield server
    huggingface_hub.close_session()


def write_shard(path, index, row_count=10_000):
    """The file is too large to arrive with its footer."""
    return write_columns(path, {"id": np.arange(row_count) + index * row_count}, compression="none")


@pytest.mark.parametrize("layout", ["directory", "subdirectories", "list"])
def test_api_requests_do_not_grow_with_the_number_of_files(tmp_path, hub, layout):
    pattern = "data/{:02}/a.parquet" if layout == "subdirectories" else "data/{:02}.parquet"
    names = [pattern.format(index) for index in range(20)]
    for index, name in enumerate(names):
        write_shard(tmp_path / name, index)
    source = [f"{URL}/{name}" for name in names] if layout == "list" else URL
    loader = ParquetLoader(source, 10_000, filesystem=hub.filesystem)
    assert collect_ids(loader) == collect_ids(loader) == list(range(200_000))
    assert sum(path.startswith("/api/") for path in hub.requests) < 10
    assert pickle.loads(pickle.dumps(loader)).num_rows == 200_000


def test_gated_repository_fails_after_one_request(tmp_path, hub):
    write_shard(tmp_path / "a.parquet", 0)
    hub.is_gated = True
    with pytest.raises(OSError, match=r"(?s)a\.parquet: 401.*gated"):
        ParquetLoader(URL, filesystem=hub.filesystem)
    assert sum("/resolve/" in path for path in hub.requests) == 1


@pytest.mark.parametrize("new_row_count", [10, 10_000, 20_000, None])
def test_changed_file_is_detected_despite_the_cached_listing(tmp_path, hub, new_row_count):
    path = write_shard(tmp_path / "a.parquet", 0)
    loader = ParquetLoader(f"{URL}/a.parquet", 10_000, filesystem=hub.filesystem)
    if new_row_count is None:
        path.unlink()
    else:
        write_shard(path, 1, new_row_count)
    with pytest.raises(OSError, match=r"a\.parquet has (changed|gone)"):
        next(iter(loader))
    if new_row_count is not None:
        new_loader = ParquetLoader(f"{URL}/a.parquet", filesystem=hub.filesystem)
        assert new_loader.num_rows == new_row_count
