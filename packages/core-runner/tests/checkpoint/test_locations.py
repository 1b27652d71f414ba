"""How path arguments are resolved, how URLs are printed, and which errors are retried."""

import errno
import traceback
import uuid
import warnings
from types import SimpleNamespace

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from toys import HookCallback, assert_equal, call_at_step, create_batches, fit

from core_runner import CheckpointError, CSVLogger, TensorBoardLogger, read_weights
from core_runner._utils import retry

SECRET = "hunter2" + "x"  # A traceback quotes source lines.


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_tilde_is_expanded_in_every_path_argument(home, tmp_path):
    weights = fit(logdir="~/run").model.state_dict()
    assert_equal(read_weights("~/run"), weights)
    assert fit(resume="~/run", num_epochs=2, loggers=[CSVLogger("~/log.csv")]).step == 8
    warm, cold = fit(warm_start="~/run"), fit()
    assert not torch.equal(warm.model.weight, cold.model.weight)
    assert (home / "run/metrics.csv").exists()
    assert (home / "log.csv").exists()
    assert not list((tmp_path / "cwd").iterdir())
    pytest.importorskip("tensorboard")
    assert TensorBoardLogger("~/board").folder == home / "board"


def test_existing_directory_named_tilde_is_taken_literally(home, tmp_path):
    fit(logdir=tmp_path / "cwd/~/run")
    assert fit(logdir="~/run", resume="auto").resumed_from.is_relative_to(tmp_path / "cwd")
    assert not home.exists()


def test_empty_logdir_is_refused(home):
    with pytest.raises(ValueError, match="logdir is ''"):
        fit(logdir="")


def train(logdir, **options):
    loaders = {"train": create_batches(4, 4), "valid": create_batches(4)}
    worsening = HookCallback(
        loader_end=lambda runner: runner.loader_metrics.update(loss=runner.epoch)
    )
    return fit(loaders, logdir=logdir, verbose=True, **{"callbacks": [worsening]} | options)


def fail_uploads(monkeypatch, error_class):
    def fail(_, source, path):
        try:
            raise error_class(errno.EIO, "failed", path)
        except OSError as error:
            raise error_class(f"cannot write {path}") from error

    monkeypatch.setattr(MemoryFileSystem, "put_file", fail)


def test_credentials_appear_in_no_error_warning_log_or_console_line(monkeypatch, capsys, caplog):
    root = f"memory://user:{SECRET}@{uuid.uuid4().hex}"
    url, texts, file_system = f"{root}/run", [], fsspec.filesystem("memory")

    def record_error(error_class, function, *arguments, **options):
        with pytest.raises(error_class) as raised:
            function(*arguments, **options)
        error = raised.value
        texts.extend(traceback.format_exception(error))
        while error is not None:  # Includes a context that the traceback suppresses.
            texts.append(f"{error} {error!r}")
            error = error.__context__

    path = train(url, num_epochs=2).checkpoint_path
    assert SECRET in path  # It must stay usable.
    train(None, warm_start=url)
    record_error(FileExistsError, train, url)
    record_error(FileNotFoundError, read_weights, f"{root}/absent")
    record_error(FileNotFoundError, train, None, resume=f"{root}/absent")
    record_error(ValueError, train, f"unknown://user:{SECRET}@host/run")
    record_error(CheckpointError, train, url, resume="auto", model=torch.nn.Linear(5, 1))
    take_over = call_at_step(1, lambda _: train(f"{root}/shared", resume="auto"))
    record_error(RuntimeError, train, f"{root}/shared", callbacks=[take_over])
    record_error(FileExistsError, train, url, resume=f"{root}/shared")
    file_system.pipe_file(f"{root}/other/metrics.csv", b"a,b\n")
    record_error(FileExistsError, train, f"{root}/other")

    file_system.pipe_file(f"{root}/copy/checkpoint", file_system.cat_file(path))
    file_system.pipe_file(path, b"damaged")
    record_error(CheckpointError, read_weights, path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(url, resume="auto", num_epochs=2)
        train(f"{root}/fork", resume=f"{root}/copy/checkpoint", num_epochs=3)
    assert len(caught) == 2  # A damaged checkpoint, and a missing best checkpoint.

    monkeypatch.setattr(retry, "RETRY_TIMEOUT_SECONDS", 0.3)
    for error_class in (PermissionError, OSError):
        fail_uploads(monkeypatch, error_class)
        record_error(OSError, train, f"{root}/{error_class.__name__}")
    texts += [caplog.text, *capsys.readouterr(), *(str(warning.message) for warning in caught)]
    assert "resuming from memory://***@" in "".join(texts)
    assert [text for text in texts if SECRET in text] == []


def create_error(message="", error_class=Exception, cause=None, **attributes):
    error = error_class(message)
    error.__cause__ = cause
    vars(error).update(attributes)
    return error


def create_s3_error(status, code, error_class=OSError):
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return create_error(error_class=error_class, cause=create_error(response=response))


@pytest.mark.parametrize(
    ("error", "is_retried"),
    [
        (ConnectionResetError(), True),
        (TimeoutError(), True),
        (create_s3_error(503, "SlowDown"), True),
        (create_s3_error(400, "RequestTimeout"), True),
        (create_s3_error(409, "OperationAborted"), True),
        (create_error(code=429), True),
        (create_error(status=408), True),
        (create_error(response=SimpleNamespace(status_code=502)), True),
        (create_s3_error(400, "EntityTooLarge"), False),
        (create_s3_error(301, "PermanentRedirect"), False),
        (create_s3_error(501, "NotImplemented"), False),
        (OSError("Forbidden: b/bucket/o\nAccess denied"), False),
        (create_error(code=401), False),
        (create_error(status=403), False),
        (create_error(response=SimpleNamespace(status_code=403)), False),
        (type("AuthenticationException", (Exception,), {})(), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
    ],
)
def test_only_temporary_errors_are_retried(error, is_retried, monkeypatch):
    list_directory, errors = MemoryFileSystem.ls, [error]

    def fail_once(*arguments, **options):
        if errors:
            raise errors.pop()
        return list_directory(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", fail_once)
    monkeypatch.setattr(retry, "_FIRST_DELAY_SECONDS", 0)
    logdir = f"memory://{uuid.uuid4().hex}"
    if is_retried:
        assert fit(logdir=logdir).step == 4
    else:
        with pytest.raises(type(error)) as raised:
            fit(logdir=logdir)
        assert raised.value is error
