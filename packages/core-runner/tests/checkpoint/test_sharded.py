"""Checkpoints of a sharded model: exact, portable, verified, and never gathered on one rank."""

import copy
import os
import shutil
import signal
import warnings
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from format_2 import SAMPLES, train_sample
from processes import launch_ranks, run_on_ranks
from sharded import (
    CAN_SHARD,
    Tower,
    gather_full_state,
    get_mesh,
    get_rank_and_size,
    get_training_state,
    needs_sharding,
    shard,
    train,
)
from torch import nn
from torch.utils.data import DataLoader
from toys import (
    HookCallback,
    SampleDataset,
    ShufflingLoader,
    assert_equal,
    call_at_step,
    create_batches,
    stop_at,
)

from core_runner import CheckpointError, EMACallback, Runner, read_weights


class BiasDoublingCallback:
    """Scores other weights than those that are trained, and keeps a sharded tensor as its state."""

    def __init__(self, model):
        self.model, self.total = model, torch.zeros_like(model.last.weight.detach())

    def on_step_end(self, runner):
        self.total += self.model.last.weight.detach()

    def on_loader_start(self, runner):
        self.model.last.bias.data *= 1 if runner.is_train_loader else 2

    def on_loader_end(self, runner):
        self.model.last.bias.data /= 1 if runner.is_train_loader else 2

    def state_dict(self):
        return {"last.weight": self.total}

    def load_state_dict(self, state):
        self.total = state["last.weight"]


def check_resume_from_every_checkpoint(directory):
    def run(logdir, *callbacks, **options):
        model = shard(Tower(dropout=0.3))
        loaders = {
            "train": ShufflingLoader(10 - 4 * get_rank_and_size()[0], 2),
            "valid": DataLoader(SampleDataset(3), 1),
        }
        options |= {"accumulate": 2, "num_epochs": 2, "keep_checkpoints": 99, "divided": "train"}
        runner = train(
            model, loaders, callbacks=[EMACallback(0.5), *callbacks], logdir=logdir, **options
        )
        return get_training_state(runner) | {"metrics": runner.epoch_metrics}

    expected = run(
        directory, HookCallback(batch_end=Runner.request_checkpoint), background_saves=True
    )
    checkpoints = sorted((directory / "checkpoints").glob("*.pt"))
    assert len(checkpoints) >= 10
    for path in checkpoints[:7]:  # Those of the first epoch, and the next.
        assert_equal(run(None, resume=path), expected)


def check_best_holds_scored_weights(directory):
    def run(logdir, **options):
        model, scored = shard(Tower()), []
        doubling = BiasDoublingCallback(model)
        record = HookCallback(
            batch_end=lambda _: scored.append(gather_full_state(model.last.bias.detach()).clone())
        )
        worse = HookCallback(
            loader_end=lambda runner: runner.loader_metrics.update(loss=runner.step)
        )
        loaders = {"train": create_batches(2, 2), "valid": create_batches(2)}
        options |= {"divided": loaders, "load_best_on_end": True, "logdir": logdir}
        train(model, loaders, callbacks=[record, doubling, worse], **options)
        return gather_full_state(dict(model.state_dict())), scored

    best, scored = run(directory / "a", num_epochs=3)
    assert_equal(best["last.bias"], scored[2])
    assert_equal(dict(read_weights(directory / "a/checkpoints/best")), best)
    assert not (directory / "a/checkpoints/model.best.pth").exists()
    assert_equal(run(None, num_epochs=3)[0], best)
    for logdir in (directory / "b", None):
        assert_equal(run(logdir, num_epochs=4, resume=directory / "a")[0], best)
    partial_epoch, scored = run(
        directory / "c", max_steps=1
    )  # It is scored after its last checkpoint.
    assert_equal(partial_epoch["last.bias"], scored[1])
    assert_equal(dict(read_weights(directory / "c/checkpoints/best")), partial_epoch)


def check_corrupt_shard_is_detected(directory):
    def run(logdir, **options):
        data = create_batches(2, 2)
        return get_training_state(
            train(shard(Tower()), data, divided="train", logdir=logdir, **options)
        )

    def truncate(path):
        path.write_bytes(path.read_bytes()[:-9])

    expected = run(directory / "whole", num_epochs=3)
    older = directory / "whole/checkpoints/000002-step-4.shards/rank-1.pt"
    for index, damage in enumerate(
        [truncate, lambda x: x.unlink(), lambda x: shutil.copy(older, x)]
    ):
        logdir = directory / str(index)
        if get_rank_and_size()[0] == 0:
            shutil.copytree(directory / "whole", logdir)
            damage(logdir / "checkpoints/000003-step-6.shards/rank-1.pt")
        dist.barrier()
        with pytest.raises(CheckpointError, match=r"rank-1\.pt"):
            run(None, resume=logdir / "checkpoints/last")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert_equal(run(logdir, num_epochs=3, resume="auto"), expected)
        assert len(caught) == (get_rank_and_size()[0] == 0)
        assert len(list((logdir / "checkpoints").glob("*.shards"))) == 2


def check_unshared_logdir_raises(directory):
    with pytest.raises(FileNotFoundError, match="rank 1 does not see"):
        train(
            shard(Tower()),
            create_batches(2),
            divided="train",
            logdir=directory / str(get_rank_and_size()[0]),
        )


def check_frozen_weights_are_omitted(directory):
    def run(change=0.0, **options):
        model = Tower()
        model.first.requires_grad_(False)
        model.first.weight[-1] += change
        options |= {"logdir": directory, "resume": "auto", "save_frozen": False, "divided": "train"}
        return train(shard(model), create_batches(2), **options)

    run()
    assert "first.weight" not in read_weights(directory)
    with pytest.raises(CheckpointError, match=r"first\.weight, which has other values"):
        run(1e-6, num_epochs=2)
    assert run(num_epochs=2).step == 2


def run_two_rank_checks(directory):
    for check in (
        check_resume_from_every_checkpoint,
        check_best_holds_scored_weights,
        check_corrupt_shard_is_detected,
        check_unshared_logdir_raises,
        check_frozen_weights_are_omitted,
    ):
        check(directory / check.__name__)


@pytest.mark.slow
@needs_sharding
def test_two_sharded_ranks_save_verify_and_resume(tmp_path):
    run_on_ranks(2, run_two_rank_checks, tmp_path)


def resume_stored_samples():
    uninterrupted, expected_trace = train_sample(sharded=False)
    for name, sharded in product(("format-2.pt", "format-2-sharded"), sorted({False, CAN_SHARD})):
        resumed, trace = train_sample(sharded=sharded, resume=SAMPLES / name)
        assert resumed.resumed_from is not None
        assert trace.events == expected_trace.events
        # Another processor or torch may round the stored steps differently.
        torch.testing.assert_close(
            get_training_state(resumed), get_training_state(uninterrupted), rtol=1e-4, atol=1e-5
        )


@pytest.mark.slow
def test_stored_format_2_checkpoints_resume():
    run_on_ranks(2, resume_stored_samples)


def test_changed_world_size_is_reported(capsys):
    options = {"restart_loaders": True, "verbose": True}
    train_sample(sharded=False, resume=SAMPLES / "format-2-sharded", **options)
    assert "step 3, saved by 2 rank(s)" in "".join(capsys.readouterr())


def terminate_one_rank(directory):
    first = train(shard(Tower()), create_batches(2), divided="train", logdir=directory / "first")
    expected, callbacks = get_training_state(first), []
    callbacks += [
        HookCallback(
            experiment_start=lambda x: assert_equal(get_training_state(x), expected | {"step": 0})
        )
    ]
    train(
        Tower(),
        create_batches(2),
        divided="train",
        warm_start=directory / "first",
        callbacks=callbacks,
    )
    callbacks += [call_at_step(1, lambda x: x.rank and os.kill(os.getpid(), signal.SIGTERM))]
    options = {"warm_start": directory / "first", "logdir": directory, "background_saves": True}
    train(shard(Tower()), create_batches(2, 2), divided="train", callbacks=callbacks, **options)


@pytest.mark.slow
@needs_sharding
def test_sigterm_on_one_rank_after_warm_start_saves(tmp_path):
    assert launch_ranks(2, terminate_one_rank, tmp_path)[1] == [-signal.SIGTERM] * 2
    assert torch.load(tmp_path / "checkpoints/last", weights_only=True)["step"] == 1
    assert list(read_weights(tmp_path)) == list(Tower().state_dict())


def train_segment(logdir, stop, shape):
    """Return the initial and final states of one process's run, and its row ids."""
    model = Tower(recompute=stop in (2, 5))
    model = model if shape == "whole" else shard(model, shape)
    doubling, states, seen = BiasDoublingCallback(model), [], []

    def record(runner):
        states.append(
            copy.deepcopy(get_training_state(runner) | {"total": gather_full_state(doubling.total)})
        )

    watch = HookCallback(
        experiment_start=record, batch_end=lambda x: seen.extend(x.batch["id"].tolist())
    )
    callbacks = [doubling, EMACallback(0.5), watch, stop_at(stop)]
    record(
        train(
            model,
            ShufflingLoader(41, 2, get_rank_and_size()),
            callbacks=callbacks,
            logdir=logdir,
            resume="auto",
        )
    )
    return states, seen


@pytest.mark.slow
@needs_sharding
def test_resume_across_shardings_is_bit_exact(tmp_path):
    segments = [
        (0, 1, None),
        (2, 2, None),
        (3, 3, None),
        (4, 4, (2, 2)),
        (2, 5, "whole"),
        (1, 6, None),
    ]
    ended, rows = None, []
    for size, stop, shape in [*segments, (0, None, None)]:
        results = (
            run_on_ranks(size, train_segment, tmp_path, stop, shape)
            if size
            else [train_segment(tmp_path, stop, shape)]
        )
        for (started, _), seen in results:
            assert_equal(started, ended or started)
            rows += seen
        ended = results[0][0][1]
        assert_equal(dict(read_weights(tmp_path)), ended["model"])
    assert sorted(rows) == list(range(41))


def read_status_megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure_memory_growth(logdir):
    """Return this rank's peak memory growth during a save and during a load."""

    def reset(*_):
        Path("/proc/self/clear_refs").write_text("5")
        marks.append(read_status_megabytes("VmRSS"))

    def record(*_):
        growth.append(read_status_megabytes("VmHWM") - marks[-1])

    def build():
        model = nn.Sequential(nn.Linear(4, 1024), *(nn.Linear(1024, 1024) for _ in range(24)))
        for layer in list(model)[:-1]:
            torch.distributed.fsdp.fully_shard(layer, mesh=get_mesh())
        return shard(model)

    marks, growth = [], []
    options = {"logdir": logdir, "resume": "auto", "divided": "train"}
    options |= {"criterion": lambda output, _: output.sum(), "optimizer": torch.optim.SGD}
    train(shard(Tower()), create_batches(2), **options | {"logdir": logdir / "imports"})
    train(shard(Tower()), create_batches(2), **options | {"logdir": logdir / "imports"})
    model = build()
    train(
        model,
        create_batches(2),
        callbacks=[HookCallback(epoch_end=reset, checkpoint=record)],
        **options,
    )
    reset()
    train(model, create_batches(2), callbacks=[HookCallback(experiment_start=record)], **options)
    return growth


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@needs_sharding
def test_no_rank_gathers_the_model_to_save_or_load(tmp_path):
    for saving, loading in run_on_ranks(2, measure_memory_growth, tmp_path):
        assert saving < 10  # Of the model's 96 MB, each rank has 48.
        assert loading < 30
