"""When checkpoints are written, how they are verified, and which resumes are refused."""

import collections
import errno
import io
import math
import os
import resource
import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from format_1 import train_sample
from processes import run_on_ranks
from torch import nn
from torch.utils.data import DataLoader
from toys import (
    HookCallback,
    SampleDataset,
    ShufflingLoader,
    Trace,
    assert_equal,
    call_at_step,
    create_batches,
    create_linear_model,
    fit,
)

from core_runner import CheckpointError, EMACallback, Runner


def list_saved_steps(logdir):
    files = sorted((logdir / "checkpoints").glob("*.pt"))
    return [torch.load(file, weights_only=True)["step"] for file in files]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"num_epochs": 2}, [4, 8]),
        ({"max_steps": 6}, [4, 6]),
        ({"callbacks": [call_at_step(3, Runner.request_checkpoint)]}, [3, 4]),
        ({"callbacks": [call_at_step(3, Runner.request_stop)]}, [3]),
    ],
)
def test_checkpoints_are_written_at_epoch_ends_limits_and_requests(options, steps, tmp_path):
    fit(logdir=tmp_path, keep_checkpoints=9, **options)
    assert list_saved_steps(tmp_path) == steps


def test_checkpoint_seconds_triggers_a_save(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    slow = HookCallback(batch_end=lambda _: now.append(now.pop() + 4))
    options = {"checkpoint_seconds": 10, "keep_checkpoints": 9}
    fit(create_batches(*[2] * 8), callbacks=[slow], logdir=tmp_path, **options)
    assert list_saved_steps(tmp_path) == [3, 6, 8]


INCREASING_LOSS = HookCallback(
    loader_end=lambda runner: runner.loader_metrics.update(loss=runner.epoch)
)
LOADERS = {"train": create_batches(4), "valid": create_batches(4)}


def test_pruning_keeps_the_best_checkpoint(tmp_path):
    fit(LOADERS, callbacks=[INCREASING_LOSS], num_epochs=6, logdir=tmp_path)
    assert list_saved_steps(tmp_path) == [1, 5, 6]


def test_resume_into_another_logdir_keeps_the_best_weights(tmp_path):
    fit(LOADERS, callbacks=[INCREASING_LOSS], num_epochs=3, logdir=tmp_path / "a")
    for logdir in (tmp_path / "b", None):
        options = {"resume": tmp_path / "a/checkpoints/last", "load_best_on_end": True}
        runner = fit(LOADERS, callbacks=[INCREASING_LOSS], num_epochs=5, logdir=logdir, **options)
        assert_equal(runner.model.state_dict(), fit(LOADERS).model.state_dict())


def test_resume_from_later_save_of_best_step_warns_that_averaged_weights_are_missing(tmp_path):
    loaders = LOADERS | {"test": create_batches(4)}
    fit(loaders, callbacks=[EMACallback(0.5)], logdir=tmp_path / "a")
    alone = shutil.copy(tmp_path / "a/checkpoints/last", tmp_path)
    with pytest.warns(UserWarning, match="no longer beside"):
        fit(loaders, callbacks=[EMACallback(0.5)], logdir=tmp_path / "b", resume=alone)


def test_resume_recreates_missing_links(tmp_path):
    weights = fit(LOADERS, logdir=tmp_path).model.state_dict()
    for name in ("last", "best", "model.best.pth"):
        (tmp_path / "checkpoints" / name).rename(tmp_path / "checkpoints" / f".{name}.partial")
    fit(LOADERS, logdir=tmp_path, resume="auto")
    names = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert names == ["000001-step-1.pt", "best", "last", "model.best.pth"]
    assert_equal(torch.load(tmp_path / "checkpoints/model.best.pth", weights_only=True), weights)


def test_existing_checkpoints_without_resume_raise(tmp_path):
    fit(logdir=tmp_path)
    log = (tmp_path / "metrics.csv").read_text()
    with pytest.raises(FileExistsError, match='resume="auto"'):
        fit(logdir=tmp_path)
    assert (list_saved_steps(tmp_path), (tmp_path / "metrics.csv").read_text()) == ([4], log)


def expect_locked_logdir(logdir):
    with pytest.raises(RuntimeError, match="another run is using"):
        fit(logdir=logdir, resume="auto")


@pytest.mark.slow
def test_second_run_in_the_same_logdir_raises(tmp_path):
    here = call_at_step(1, lambda _: expect_locked_logdir(tmp_path))
    elsewhere = call_at_step(2, lambda _: run_on_ranks(0, expect_locked_logdir, tmp_path))
    assert fit(logdir=tmp_path, callbacks=[here, elsewhere]).step == 4


def train_until_disk_is_full(logdir):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    full = call_at_step(5, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)))
    with pytest.raises(OSError, match=r"failed to write checkpoint .* File too large"):
        fit(num_epochs=2, logdir=logdir, callbacks=[full])


@pytest.mark.slow
def test_failed_write_keeps_the_previous_checkpoint(tmp_path):
    run_on_ranks(0, train_until_disk_is_full, tmp_path)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2
    resumed = fit(num_epochs=2, logdir=tmp_path, resume="auto")
    assert_equal(resumed.model.state_dict(), fit(num_epochs=2).model.state_dict())


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped"])
def test_corrupt_checkpoint_raises_by_name_and_auto_uses_the_previous(damage, tmp_path):
    weight = fit(num_epochs=2, logdir=tmp_path).model.weight.detach().numpy().tobytes()
    last = tmp_path / "checkpoints/last"
    original = last.read_bytes()
    flipped = original.replace(weight, bytes([weight[0] ^ 1]) + weight[1:])
    last.write_bytes({"empty": b"", "cut": original[:-100], "flipped": flipped}[damage])
    with pytest.raises(CheckpointError, match=r"(?s)last is damaged.*000001-step-4"):
        fit(num_epochs=3, resume=last)
    with pytest.warns(UserWarning, match=r"(?s)000002-step-8.pt is damaged.*from 000001-step-4"):
        resumed = fit(num_epochs=3, logdir=tmp_path, resume="auto")
    uninterrupted = fit(num_epochs=3, logdir=tmp_path / "uninterrupted")
    assert_equal(resumed.model.state_dict(), uninterrupted.model.state_dict())
    assert list_saved_steps(tmp_path) == [8, 12]
    assert (tmp_path / "metrics.csv").read_text() == (
        tmp_path / "uninterrupted/metrics.csv"
    ).read_text()


def test_resume_with_only_corrupt_checkpoints_raises(tmp_path):
    fit(num_epochs=2, logdir=tmp_path)
    for file in (tmp_path / "checkpoints").iterdir():
        file.write_bytes(b"\0" * 1000)
    with pytest.raises(CheckpointError, match=r"step-8.pt is damaged.*step-4.pt is damaged"):
        fit(num_epochs=3, logdir=tmp_path, resume="auto")


def test_read_error_is_not_reported_as_corruption(tmp_path, monkeypatch):
    fit(num_epochs=2, logdir=tmp_path)
    monkeypatch.setattr(zipfile.ZipFile, "testzip", create_failing_function(errno.EIO))
    with pytest.raises(OSError, match="Input/output error"):
        fit(num_epochs=3, logdir=tmp_path, resume="auto")


class UnreadableFile(io.FileIO):
    def read(self, *_):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))


def test_error_on_first_read_is_not_reported_as_corruption(tmp_path, monkeypatch):
    fit(num_epochs=2, logdir=tmp_path)
    archive = zipfile.ZipFile
    with UnreadableFile(tmp_path / "checkpoints/last") as file:
        monkeypatch.setattr(zipfile, "ZipFile", lambda _: archive(file))
        with pytest.raises(OSError, match="Stale"):
            fit(num_epochs=3, logdir=tmp_path, resume="auto")


def test_allocation_failure_is_not_reported_as_corruption(tmp_path, monkeypatch):
    fit(num_epochs=2, logdir=tmp_path)
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(2**62, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match="allocate") as raised:
        fit(num_epochs=3, logdir=tmp_path, resume="auto")
    assert not isinstance(raised.value, CheckpointError)


def create_failing_function(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_run_without_file_locks_trains_until_taken_over(code, tmp_path, monkeypatch):
    for function in ("fcntl.fcntl", "fcntl.flock"):
        monkeypatch.setattr(function, create_failing_function(code))
    assert fit(logdir=tmp_path).step == 4
    later = call_at_step(5, lambda _: (tmp_path / ".lock").write_text("0" * 32))
    with pytest.raises(RuntimeError, match="taken over"):
        fit(logdir=tmp_path, resume="auto", num_epochs=2, callbacks=[later])
    assert list_saved_steps(tmp_path) == [4]
    # The run that it takes over from may be writing number 2.
    assert fit(logdir=tmp_path, resume="auto", num_epochs=2).checkpoint_path.name[:6] == "000003"


def test_read_only_logdir_raises_before_the_first_step(tmp_path, monkeypatch):
    (tmp_path / "checkpoints").mkdir(0o555)
    if os.geteuid() == 0:  # Permissions do not apply to root.
        monkeypatch.setattr(Path, "touch", create_failing_function(errno.EROFS))
    with pytest.raises(OSError, match=r"no checkpoint can be written.*another logdir"):
        fit(logdir=tmp_path, callbacks=[trace := Trace()])
    assert not trace.events


def test_pruning_prefers_checkpoints_of_different_steps(tmp_path):
    often = HookCallback(
        batch_end=lambda runner: runner.is_train_loader or runner.request_checkpoint()
    )
    loaders = {"train": create_batches(4, 4), "test": create_batches(4, 4, 4)}
    fit(loaders, callbacks=[often], num_epochs=2, logdir=tmp_path)
    assert list_saved_steps(tmp_path) == [2, 4]


def test_wrong_checksum_of_any_archive_member_raises(tmp_path):
    fit(logdir=tmp_path)
    last = tmp_path / "checkpoints/last"
    original = last.read_bytes()
    with zipfile.ZipFile(last) as archive:
        checksums = [member.CRC.to_bytes(4, "little") for member in archive.infolist()]
    for checksum in checksums:
        last.write_bytes(original.replace(checksum, bytes([checksum[0] ^ 1]) + checksum[1:]))
        with pytest.raises(CheckpointError, match="checksum"):
            fit(logdir=tmp_path, resume="auto")


def test_tensor_marked_as_directory_raises(tmp_path):
    fit(logdir=tmp_path)
    last = tmp_path / "checkpoints/last"
    content = bytearray(last.read_bytes())
    entry = content.rindex(b"PK\x01\x02", 0, content.rindex(b"/data/0"))
    content[entry + 38] ^= 0x10
    last.write_bytes(content)
    with pytest.raises(CheckpointError, match=r"damaged.*data/0"):
        fit(logdir=tmp_path, resume="auto")


def test_compressed_checkpoint_resumes(tmp_path):
    fit(logdir=tmp_path)
    with (
        zipfile.ZipFile(tmp_path / "checkpoints/last") as archive,
        zipfile.ZipFile(tmp_path / "small", "w", zipfile.ZIP_DEFLATED) as compressed,
    ):
        for name in archive.namelist():
            compressed.writestr(name, archive.read(name))
    resumed = fit(num_epochs=2, resume=tmp_path / "small")
    assert_equal(resumed.model.state_dict(), fit(num_epochs=2).model.state_dict())


def test_resume_from_missing_or_foreign_file_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        fit(resume=tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        fit(resume=tmp_path)
    for content, message in [
        (create_linear_model().state_dict(), "load_state_dict"),
        ({"format": 9}, "newer"),
    ]:
        torch.save(content, tmp_path / "file")
        with pytest.raises(CheckpointError, match=message):
            fit(resume=tmp_path / "file")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": nn.Linear(5, 1)}, r"weight had shape \(1, 4\) and now has \(1, 5\)"),
        ({"model": nn.Linear(4, 1, bias=False)}, "no longer has bias"),
        (
            {"optimizer": torch.optim.Adam(create_linear_model().parameters())},
            r"\['SGD'\].*\['Adam'\]",
        ),
    ],
)
def test_resume_with_other_model_or_optimizer_raises(options, message, tmp_path):
    fit(logdir=tmp_path)
    with pytest.raises(CheckpointError, match=message):
        fit(logdir=tmp_path, resume="auto", **options)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (DataLoader(SampleDataset(8), 2), DataLoader(SampleDataset(10), 2), "was 8 and is now 10"),
        (DataLoader(SampleDataset(8), 2), DataLoader(SampleDataset(8), 4), "batch size was 2"),
        (ShufflingLoader(8, 2), ShufflingLoader(10, 2), "there were 8 rows"),
        (create_batches(2, 2, 2), create_batches(2, 2, 2, seed=1), "another batch"),
        (create_batches(2, 2, 2), {"train_b": create_batches(2)}, r"\['train'\].*\['train_b'\]"),
        (iter(create_batches(2, 2, 2)), iter(create_batches(2)), "has only 1"),
    ],
)
def test_resume_with_other_data_requires_restart_loaders(before, after, message, tmp_path):
    fit(before, max_steps=2, logdir=tmp_path)
    options = {"logdir": tmp_path, "resume": "auto", "num_epochs": 2}
    with pytest.raises(CheckpointError, match=f"{message}.*restart_loaders"):
        fit(after, **options)
    trace = Trace()
    fit(ShufflingLoader(6, 2), restart_loaders=True, callbacks=[trace], **options)
    assert trace.events[0] == ("epoch_start", 2, 2, None)
    assert sorted(trace.ids(epoch=2)) == list(range(6))


def test_restart_loaders_repeats_an_unfinished_last_epoch(tmp_path):
    fit(max_steps=2, logdir=tmp_path)
    for expected in (list(range(6)), []):
        trace = Trace()
        watch = HookCallback(batch_end=trace.on_batch_end)
        fit(
            ShufflingLoader(6, 2),
            callbacks=[watch],
            logdir=tmp_path,
            resume="auto",
            restart_loaders=True,
        )
        assert sorted(trace.ids()) == expected


def test_corruption_at_the_end_of_a_large_tensor_raises(tmp_path):
    value = [each.clone() for each in torch.arange(6e6).chunk(4)]
    fit(callbacks=[ValueCallback(value)], logdir=tmp_path)
    fit(callbacks=[holder := ValueCallback(None)], logdir=tmp_path, resume="auto")
    assert_equal(holder.value, value)
    last = tmp_path / "checkpoints/last"
    original = last.read_bytes()
    for each in value:
        last.write_bytes(original.replace(each[-4:].numpy().tobytes(), bytes(16)))
        with pytest.raises(CheckpointError, match="damaged"):
            fit(logdir=tmp_path, resume="auto")


def test_non_finite_loss_replaces_no_checkpoint(tmp_path):
    corrupt_bias = call_at_step(5, lambda runner: runner.model.bias.data.fill_(math.inf))
    with pytest.raises(FloatingPointError, match="steps 5 to 8"):
        fit(num_epochs=3, callbacks=[corrupt_bias], logdir=tmp_path)
    assert list_saved_steps(tmp_path) == [4]


def test_nan_weights_replace_no_checkpoint(tmp_path):
    corrupt_bias = call_at_step(8, lambda runner: runner.model.bias.data.fill_(math.nan))
    with pytest.raises(FloatingPointError, match="bias"):
        fit(num_epochs=3, callbacks=[corrupt_bias], logdir=tmp_path)
    assert list_saved_steps(tmp_path) == [4]


class ValueCallback:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_numpy_state_round_trips(tmp_path):
    value = [np.float32(0.1), np.eye(2)[:, ::-1], np.zeros((0, 3), "u2"), {1, 2}]
    fit(callbacks=[ValueCallback(value)], logdir=tmp_path)
    fit(callbacks=[holder := ValueCallback(None)], logdir=tmp_path, resume="auto")
    assert repr(holder.value) == repr(value)


def test_unserializable_state_raises_before_training(tmp_path):
    trace = Trace()
    with pytest.raises(TypeError, match=r"ValueCallback.*\['value'\] holds a deque"):
        fit(callbacks=[ValueCallback(collections.deque()), trace], logdir=tmp_path)
    assert not trace.events


def test_stored_format_1_checkpoint_resumes(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "samples" / "format-1.pt", tmp_path / "stored")
    runner, trace = train_sample(resume=tmp_path / "stored")
    uninterrupted, expected_trace = train_sample()
    assert (runner.resumed_from.name, trace.events) == ("stored", expected_trace.events)
    # Another processor or torch may round the stored steps differently.
    torch.testing.assert_close(
        runner.model.state_dict(), uninterrupted.model.state_dict(), rtol=1e-4, atol=1e-5
    )
    for name, metrics in uninterrupted.epoch_metrics.items():
        assert runner.epoch_metrics[name] == pytest.approx(metrics, rel=1e-4)
