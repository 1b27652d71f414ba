"""`item_count`, `max_items`, `batches_per_step`, and passes without items."""

import csv
import shutil
from itertools import chain
from pathlib import Path

import pytest
import torch
from processes import run_on_ranks
from torch import nn
from torch.nn.functional import cross_entropy
from toys import (
    HookCallback,
    ShufflingLoader,
    assert_equal,
    create_batches,
    create_linear_model,
    fit,
    stop_at,
)

from core_runner import CheckpointError, Runner, SupervisedRunner, TensorBoardLogger


def create_labelled_batches(*label_counts):
    """Return batches of four rows, of which the first `label_count` have a label."""
    features = torch.arange(16.0).reshape(4, 4) / 16
    return [
        {"features": features, "targets": torch.where(torch.arange(4) < count, 1, -100)}
        for count in label_counts
    ]


def fit_classifier(batches, **options):
    torch.manual_seed(0)
    return fit(batches, model=nn.Linear(4, 2), criterion=nn.CrossEntropyLoss(), **options)


def read_logged_values(logdir, name):
    with Path(logdir, "metrics.csv").open() as file:
        return [float(row["value"]) for row in csv.DictReader(file) if row["metric"] == name]


class CustomStep(Runner):
    def handle_batch(self, batch):
        return cross_entropy(self.model(batch["features"]), batch["targets"])


class ClampedMean(Runner):
    def handle_batch(self, batch):
        total = cross_entropy(self.model(batch["features"]), batch["targets"], reduction="sum")
        return total / (batch["targets"] != -100).sum().clamp(min=1)


class ManualStep(CustomStep):
    def handle_batch(self, batch):
        self.optimizer.step()

    def count_items(self, batch):
        return (batch["targets"] != -100).sum()


class TwoTerms(CustomStep):
    def __init__(self, **options):
        super().__init__(loss_key=["penalty", "classes"], **options)

    def handle_batch(self, batch):
        return {"classes": super().handle_batch(batch), "penalty": self.model.weight.mean()}

    def count_items(self, batch):
        return {"classes": (batch["targets"] != -100).sum(), "penalty": 100}


class OverriddenSupervisedStep(SupervisedRunner):
    def handle_batch(self, batch):
        return super().handle_batch(batch)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("runner_class", "expected"),
    [(SupervisedRunner, 6), (TwoTerms, 6), (CustomStep, 12), (OverriddenSupervisedStep, 12)],
)
def test_item_count_is_declared_count_or_rows(runner_class, expected, accumulate):
    batches = create_labelled_batches(3, 1, 2)
    runner = fit_classifier(
        {"train": batches, "valid": batches},
        runner=runner_class(device="cpu"),
        accumulate=accumulate,
    )
    assert runner.item_count == expected
    assert type(runner.item_count) is int


def test_item_count_follows_labels_masked_by_hook():
    def mask_first_label(runner):
        targets = runner.batch["targets"].index_fill(0, torch.tensor(0), -100)
        runner.batch = runner.batch | {"targets": targets}

    callbacks = [HookCallback(batch_start=mask_first_label)]
    assert fit_classifier(create_labelled_batches(3, 2), callbacks=callbacks).item_count == 3


@pytest.mark.parametrize("stop_step", [1, 3, 4])
def test_max_items_ends_run_at_same_step_after_resume(tmp_path, stop_step):
    def train(name, **options):
        batches = create_labelled_batches(3, 1, 2)
        loaders = {"train": batches, "valid": batches}
        return fit_classifier(
            loaders, max_items=10, log_steps=1, logdir=tmp_path / name, resume="auto", **options
        )

    expected = train("uninterrupted")
    assert (expected.epoch, expected.step, expected.item_count) == (2, 5, 10)
    assert "valid" in expected.epoch_metrics
    logged_counts = read_logged_values(tmp_path / "uninterrupted", "item_count")
    assert logged_counts == [3, 4, 6, 6, 9, 10, 10]

    train("resumed", callbacks=[stop_at(stop_step)])
    for _ in range(2):  # The second call finds the run finished.
        actual = train("resumed")
        assert (actual.step, actual.item_count) == (5, 10)
        assert_equal(actual.model.state_dict(), expected.model.state_dict())
        assert read_logged_values(tmp_path / "resumed", "item_count") == logged_counts


def test_max_items_with_count_that_stays_zero_raises():
    with pytest.raises(ValueError, match="max_items=5 would never be reached"):
        fit_classifier(create_labelled_batches(0), runner=TwoTerms(device="cpu"), max_items=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_items": 0}, "max_items must be an integer"),
        ({"batches_per_step": 0}, "batches_per_step must be an integer"),
        ({"batches_per_step": 2, "accumulate": 2}, "pass only one"),
    ],
)
def test_invalid_budget_raises(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


def train_on_shard(logdir, stop_step):
    runner = SupervisedRunner(device="cpu")
    if runner.world_size > 1:
        with pytest.raises(ValueError, match="multiple of world_size=2, but is 3"):
            fit(batches_per_step=3)
    batches = create_batches(*[2, 3] * 6)
    loader = ShufflingLoader(40, 2, shard=(runner.rank, runner.world_size))
    callbacks = [stop_at(stop_step)]
    options = {"batches_per_step": 4, "logdir": logdir, "resume": "auto", "max_items": 30}
    fit(loader, runner=runner, callbacks=callbacks, **options)
    counts = runner.step, runner.item_count
    shard = batches[runner.rank :: runner.world_size]
    weights = fit(shard, batches_per_step=4, divided=["train"]).model.state_dict()
    return counts, weights


@pytest.mark.slow
def test_batches_per_step_keeps_global_batch_across_world_sizes(tmp_path):
    results = run_on_ranks(2, train_on_shard, tmp_path, 2)
    assert [counts for counts, _ in results] == [(2, 16)] * 2
    counts, weights = train_on_shard(tmp_path, None)
    assert counts == (4, 32)
    torch.testing.assert_close(results[0][1], weights)


def test_resume_with_changed_global_batch_reports_both_sizes(tmp_path, capsys):
    def resume(step, **options):
        options |= {"logdir": tmp_path, "resume": "auto", "max_steps": step, "verbose": True}
        fit(ShufflingLoader(40, 2), **options)
        return capsys.readouterr().out

    resume(1, accumulate=2)
    assert "global batch" not in resume(2, batches_per_step=2)
    expected = "from 2 batch(es) (4 rows of 'train') to 3 batch(es) (6 rows of 'train')"
    assert expected in resume(3, batches_per_step=3)


class TokenBudgetLoader(list):
    def __init__(self, max_tokens):
        super().__init__(create_batches(2, 2))
        self.max_tokens = max_tokens


class ChainedLoader:
    def __init__(self, max_tokens):
        self.flattened = [TokenBudgetLoader(max_tokens), TokenBudgetLoader(max_tokens)]

    def __iter__(self):
        return chain(*self.flattened)

    def reset(self):
        pass


@pytest.mark.parametrize("loader_class", [TokenBudgetLoader, ChainedLoader])
def test_resume_with_changed_max_tokens_reports_both_sizes(tmp_path, capsys, loader_class):
    def resume(num_epochs, max_tokens, accumulate):
        options = {"logdir": tmp_path, "resume": "auto", "verbose": True}
        fit(loader_class(max_tokens), num_epochs=num_epochs, accumulate=accumulate, **options)
        return capsys.readouterr().out

    resume(1, max_tokens=64, accumulate=2)
    assert "global batch" not in resume(2, max_tokens=128, accumulate=1)
    expected = "from 1 batch(es) (128 tokens of 'train') to 1 batch(es) (32 tokens of 'train')"
    assert expected in resume(3, max_tokens=32, accumulate=1)


def test_timings_go_to_tensorboard_but_not_to_csv(tmp_path):
    class RecordingLogger(TensorBoardLogger):
        def log_metrics(self, metrics, *, loader, epoch, step):
            logged[loader] = metrics

    logged, loaders = {}, {"train": create_batches(4, 4), "valid": create_batches(4)}
    runner = fit(loaders, loggers=[RecordingLogger(tmp_path / "events")], log_steps=1)
    assert logged["train"]["items_per_second"] == pytest.approx(8 / runner.elapsed)
    assert 0 < logged["train/recent"]["data_wait_fraction"] <= 1
    assert list(logged["valid"]) == ["loss"]

    fit(loaders, logdir=tmp_path / "run", model=create_linear_model(), log_steps=1)
    assert not read_logged_values(tmp_path / "run", "items_per_second")
    assert not read_logged_values(tmp_path / "run", "data_wait_fraction")


@pytest.mark.parametrize(
    ("runner_class", "options"),
    [
        (SupervisedRunner, {}),
        (SupervisedRunner, {"max_steps": 1}),
        (CustomStep, {}),
        (CustomStep, {"accumulate": 2}),
        (ClampedMean, {}),
        (ClampedMean, {"accumulate": 2}),
        (ManualStep, {}),
    ],
)
def test_training_pass_without_items_raises(runner_class, options):
    with pytest.raises(ValueError, match="'train' had no items to train on in epoch 1"):
        fit_classifier(create_labelled_batches(0, 0), runner=runner_class(device="cpu"), **options)


def test_resumed_pass_remembers_items_of_earlier_batches(tmp_path):
    batches, options = create_labelled_batches(2, 0), {"logdir": tmp_path, "resume": "auto"}
    fit_classifier(batches, callbacks=[stop_at(1)], **options)
    assert fit_classifier(batches, **options).step == 2


def test_released_checkpoint_refuses_max_items_and_reports_global_batch(tmp_path, capsys):
    samples = Path(__file__).parents[1] / "samples"
    logdir = shutil.copytree(samples / "logdir-0.2", tmp_path / "run")
    loaders = {"train": create_batches(4, 4), "valid": create_batches(4, seed=1)}
    options = {"logdir": logdir, "resume": "auto"}
    runner = fit(loaders, num_epochs=3, accumulate=2, verbose=True, **options)
    assert "global batch changes from 1 batch(es) to 2 batch(es)" in capsys.readouterr().out
    assert runner.item_count == 8
    assert not read_logged_values(logdir, "item_count")
    with pytest.raises(CheckpointError, match="max_items=100 needs the item count"):
        fit(loaders, max_items=100, accumulate=2, **options)


class ManualAccumulation(CustomStep):
    """Steps after every third batch, and so holds gradients between the others."""

    def handle_batch(self, batch):
        super().handle_batch(batch).backward()
        if batch["index"] % 3 == 2:
            self.optimizer.step()
            self.optimizer.zero_grad()


def test_max_items_waits_for_step_of_manual_accumulation(tmp_path):
    batches = [
        x | {"index": torch.tensor(i)} for i, x in enumerate(create_labelled_batches(*[4] * 9))
    ]

    def train(max_items, **options):
        runner = ManualAccumulation(device="cpu")
        return fit_classifier(batches, runner=runner, max_items=max_items, **options)

    first = train(16, logdir=tmp_path)
    assert (first.step, first.item_count) == (2, 24)
    resumed = train(36, logdir=tmp_path, resume="auto")
    assert_equal(resumed.model.state_dict(), train(36).model.state_dict())
