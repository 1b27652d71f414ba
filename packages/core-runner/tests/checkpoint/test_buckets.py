"""A `logdir` at a URL: on a loopback mock of S3, and on a file system without renames."""

import fnmatch
import logging
import sys
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
import sharded
import torch
from fsspec.implementations.memory import MemoryFileSystem
from processes import run_on_ranks
from toys import HookCallback, assert_equal, call_at_step, create_batches, create_network, fit

from core_runner import CSVLogger, TensorBoardLogger, read_weights
from core_runner._utils import remote, retry


class S3Server:
    """moto's S3, behind a switch that makes it answer the next requests with an error."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        self._s3, self.failures = create_backend_app("s3"), []
        self.http = make_server("127.0.0.1", 0, self._answer, threaded=True)

    def _answer(self, request, respond):
        if not self.failures:
            return self._s3(request, respond)
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        status, code = self.failures.pop()
        respond(status, [])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]


UNAVAILABLE, DENIED = ("503 Unavailable", "ServiceUnavailable"), ("403 Forbidden", "AccessDenied")


@pytest.fixture(scope="module")
def server():
    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = S3Server()
    threading.Thread(target=server.http.serve_forever, args=(0.01,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        options = {
            "key": "test",
            "secret": "test",
            "config_kwargs": {"retries": {"max_attempts": 0}},
        }
        endpoint = f"http://127.0.0.1:{server.http.port}"
        patch.setitem(fsspec.config.conf, "s3", options | {"endpoint_url": endpoint})
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        fsspec.filesystem("s3").mkdir("bucket")
        yield server
        s3fs.S3FileSystem.clear_instance_cache()
    server.http.shutdown()
    server.http.server_close()


class MinimalFileSystem(MemoryFileSystem):
    """It has directories, and can neither rename nor append."""

    protocol = "plain"
    mv = cp_file = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("plain://"))

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb")
        return super()._open(path, mode, **options)


fsspec.register_implementation("plain", MinimalFileSystem, clobber=True)


@pytest.fixture
def plain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield f"plain://{uuid.uuid4().hex}/run"
    assert not list(tmp_path.glob("plain*"))


@pytest.fixture
def s3(server):
    yield f"s3://bucket/{uuid.uuid4().hex}"
    server.failures.clear()


def train(logdir, **options):
    loaders = {"train": create_batches(4, 4), "valid": create_batches(4, seed=1)}
    options = {"num_epochs": 3, "resume": "auto", "log_steps": 1} | options
    return fit(loaders, model=create_network(), logdir=logdir, **options)


def read_bytes(url):
    with fsspec.open(url) as file:
        return file.read()


def list_names(url):
    files, path = fsspec.url_to_fs(url)
    return sorted(each.rpartition("/")[2] for each in files.ls(path, detail=False, refresh=True))


@pytest.mark.parametrize(("kind", "background"), [("s3", True), ("plain", False)])
def test_run_at_url_matches_local_run(kind, background, request, tmp_path):
    url, local = request.getfixturevalue(kind), tmp_path / "local"
    train(url, max_steps=3, background_saves=background)
    with pytest.raises(FileExistsError, match="auto"):
        train(url, resume=None)
    runner = train(url, load_best_on_end=True, background_saves=background)
    assert_equal(runner.model.state_dict(), train(local, load_best_on_end=True).model.state_dict())
    assert read_bytes(f"{url}/metrics.csv") == (local / "metrics.csv").read_bytes()
    for name in ("best", "last"):
        weights = read_weights(f"{url}/checkpoints/{name}")
        assert_equal(weights, read_weights(local / "checkpoints" / name))
    with fsspec.open(runner.checkpoint_path) as file:
        assert torch.load(file, weights_only=True)["step"] == 6
    assert len(list_names(f"{url}/checkpoints")) == len(list((local / "checkpoints").iterdir())) + 1
    for resume in (url, runner.checkpoint_path):
        assert train(None, resume=resume, num_epochs=4).step == 8


def resume_sharded(url, s3_options):
    def run(**options):
        loaders = {"train": create_batches(2, 2), "valid": create_batches(2)}
        options |= {"divided": loaders, "load_best_on_end": True, "background_saves": True}
        return sharded.get_training_state(
            sharded.train(sharded.shard(sharded.Tower()), loaders, **options)
        )

    fsspec.config.conf["s3"] = s3_options
    run(logdir=url)
    resumed = run(logdir=url, resume="auto", num_epochs=3)
    assert_equal(resumed, run(num_epochs=3))
    return resumed["model"]


@pytest.mark.slow
@sharded.needs_sharding
def test_sharded_run_resumes_from_a_bucket(s3):
    best, _ = run_on_ranks(2, resume_sharded, s3, fsspec.config.conf["s3"])
    assert_equal(dict(read_weights(f"{s3}/checkpoints/best")), best)
    assert sum(name.endswith(".shards") for name in list_names(f"{s3}/checkpoints")) == 2


def test_run_resumes_between_disk_and_url(plain, tmp_path):
    worse = HookCallback(loader_end=lambda runner: runner.loader_metrics.update(loss=runner.epoch))
    options = {"callbacks": [worse], "load_best_on_end": True}
    best = train(tmp_path / "a", **options).model.state_dict()
    train(plain, resume=tmp_path / "a", num_epochs=4, **options)
    fsspec.filesystem("plain").get(plain, str(tmp_path / "b"), recursive=True)
    runner = train(tmp_path / "c", resume=tmp_path / "b/checkpoints/last", num_epochs=5, **options)
    assert_equal(runner.model.state_dict(), best)
    assert train(tmp_path / "c", num_epochs=5, **options).resumed_from == runner.checkpoint_path


def test_loggers_write_to_urls(plain):
    pytest.importorskip("tensorboard")

    def loggers():
        return [CSVLogger(f"{plain}/logs/all.csv"), TensorBoardLogger(f"{plain}/logs")]

    train(plain, loggers=loggers(), max_steps=3)
    train(plain, loggers=loggers())
    assert len(list_names(f"{plain}/logs")) == 3
    resumed = read_bytes(f"{plain}/logs/all.csv")
    train(None, resume=None, loggers=loggers())
    (backup,) = fnmatch.filter(list_names(f"{plain}/logs"), "all.*.csv")
    assert (read_bytes(f"{plain}/logs/{backup}"), len(list_names(f"{plain}/logs"))) == (resumed, 5)
    assert read_bytes(f"{plain}/logs/all.csv") == resumed


def test_later_run_takes_over_a_remote_logdir(plain):
    later = []
    start_another = call_at_step(3, lambda _: later.append(train(plain)))
    with pytest.raises(RuntimeError, match="a later run has taken over"):
        train(plain, callbacks=[start_another])
    assert train(plain).resumed_from == later[0].checkpoint_path
    assert read_bytes(f"{plain}/metrics.csv").count(b"valid,loss") == 3


def test_upload_that_ends_after_a_takeover_is_deleted(plain, monkeypatch):
    upload, later = remote.RemoteDirectory.upload, []

    def upload_after_takeover(directory, source, name):
        if name == "000002-step-4.pt":
            later.append(train(plain, num_epochs=2, keep_checkpoints=9))
        upload(directory, source, name)

    monkeypatch.setattr(remote.RemoteDirectory, "upload", upload_after_takeover)
    with pytest.raises(RuntimeError, match="taken over"):
        train(plain)
    assert "000002-step-4.pt" not in list_names(f"{plain}/checkpoints")
    assert train(plain).resumed_from == later[0].checkpoint_path


def test_partial_first_upload_starts_a_new_run(plain, tmp_path):
    start = train(tmp_path / "local", num_epochs=1).checkpoint_path.read_bytes()[:1000]
    fsspec.filesystem("plain").pipe_file(f"{plain}/checkpoints/000001-step-2.pt", start)
    with pytest.warns(UserWarning, match="a new run starts"):
        assert train(plain).resumed_from is None
    assert "000001-step-2.pt" not in list_names(f"{plain}/checkpoints")


@pytest.mark.parametrize("kind", ["s3", "plain"])
def test_delete_takes_brackets_in_a_url_literally(kind, request):
    url = request.getfixturevalue(kind)
    other, directory = (remote.RemoteDirectory(f"{url}/{name}") for name in ("run1", "run[1,2]"))
    for each in (other, directory):
        for name in ("1.pt", "1.shards/rank-0.pt", "last"):
            each.write_line(name, "text")
    directory.delete("1.pt", "1.shards/rank-0.pt", "absent")
    directory.remove_if_empty("1.shards")
    assert (directory.list_names(), sorted(other.list_names())) == (
        ["last"],
        ["1.pt", "1.shards", "last"],
    )


def test_best_link_stays_valid_until_a_new_best_exists(plain):
    best = train(plain, num_epochs=1).model.state_dict()
    no_score = HookCallback(
        loader_end=lambda runner: runner.loader_metrics.update(other=float("nan"))
    )
    train(plain, callbacks=[no_score], valid_metric="other", minimize_valid_metric=True)
    assert_equal(read_weights(f"{plain}/checkpoints/best"), best)


def test_temporary_outage_is_retried(server, s3, caplog):
    outage = call_at_step(1, lambda _: server.failures.extend([UNAVAILABLE] * 2))
    train(s3, callbacks=[outage], num_epochs=1)
    server.failures.append(UNAVAILABLE)  # The error must not be read as an empty logdir.
    assert train(s3, num_epochs=1).resumed_from is not None
    assert "trying again" in caplog.text


@pytest.mark.parametrize(
    ("failure", "error", "message"),
    [(UNAVAILABLE, OSError, "has failed for 0 seconds"), (DENIED, PermissionError, "AccessDenied")],
)
def test_permanent_failure_raises(failure, error, message, server, s3, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_TIMEOUT_SECONDS", 0 if failure is UNAVAILABLE else 300)
    outage = call_at_step(3, lambda _: server.failures.extend([failure] * 99))
    with pytest.raises(error, match=message):
        train(s3, callbacks=[outage])
    server.failures.clear()
    assert train(s3, num_epochs=1).resumed_from.endswith("-step-2.pt")


def test_invalid_url_creates_no_local_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="lost a slash"):
        train(Path("s3://bucket/run"))
    with pytest.raises(ValueError, match="not known: nowhere"):
        train("nowhere://bucket/run")
    monkeypatch.setitem(sys.modules, "fsspec.core", None)
    with pytest.raises(ImportError, match="pip install s3fs"):
        train("s3://bucket/run")
    assert not list(tmp_path.iterdir())
    assert train(f"file://{tmp_path}/run").checkpoint_path.is_file()
