"""The callback protocol, the best weights and early stopping."""

import copy
import math
import time

import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader
from toys import (
    HookCallback,
    SampleDataset,
    Trace,
    assert_equal,
    call_at_step,
    create_batches,
    create_linear_model,
    create_network,
    fit,
)

from core_runner import EarlyStoppingCallback, SupervisedRunner

LOADERS = {"train": create_batches(4, 4), "valid": create_batches(4, seed=1)}


def create_scripted_losses(*scores):
    """Return a callback that replaces the validation losses by the given values."""
    scores = iter(scores)
    return HookCallback(
        loader_end=lambda x: x.loader_key == "valid" and x.loader_metrics.update(loss=next(scores))
    )


def test_hooks_fire_in_order():
    fired = []
    scopes = ["experiment", "epoch", "loader", "batch"]
    names = [f"{scope}_{edge}" for scope in scopes for edge in ("start", "end")] + ["step_end"]
    fit(
        LOADERS,
        accumulate=2,
        callbacks=[
            HookCallback(**{name: lambda _, name=name: fired.append(name) for name in names})
        ],
    )
    batch = ["batch_start", "batch_end"]
    assert fired == [
        *["experiment_start", "epoch_start"],
        *["loader_start", *batch, *batch, "step_end", "loader_end"],
        *["loader_start", *batch, "loader_end"],
        *["epoch_end", "experiment_end"],
    ]


@pytest.mark.parametrize(
    ("callback", "error", "message"),
    [
        (HookCallback(epoch_ends=print), ValueError, "did you mean 'on_epoch_end'"),
        (Trace, TypeError, "instance"),
        (print, TypeError, "none of the methods"),
        (HookCallback(step_end=lambda x: x.skip_loader("valid")), RuntimeError, "on_epoch_start"),
        (
            HookCallback(step_end=lambda x: x.request_evaluation("train")),
            ValueError,
            r"\['valid'\]",
        ),
        (HookCallback(step_end=lambda x: x.request_checkpoint()), ValueError, "logdir"),
        (EarlyStoppingCallback(1, "vaild", "loss", True), ValueError, "did you mean 'valid'"),
        (EarlyStoppingCallback(1, "valid", "los", True), ValueError, "did you mean 'loss'"),
    ],
)
def test_invalid_callback_raises(callback, error, message):
    with pytest.raises(error, match=message):
        fit(LOADERS, callbacks=[callback])


def test_callback_may_replace_batch_and_add_metrics():
    def zero(runner):
        runner.batch = {name: 0 * value for name, value in runner.batch.items()}

    def measure(runner):
        runner.batch_metrics["rows"] = len(runner.batch["targets"])

    runner = fit(
        create_batches(3, 1), callbacks=[HookCallback(batch_start=zero, batch_end=measure)]
    )
    assert_equal(runner.model.weight, create_linear_model().weight)
    assert runner.epoch_metrics["train"]["rows"] == 2.5


def test_skipped_loader_has_no_metrics():
    seen = []
    callback = HookCallback(
        epoch_start=lambda runner: runner.epoch == 2 and runner.skip_loader("valid"),
        epoch_end=lambda runner: seen.append(list(runner.epoch_metrics)),
    )
    fit(LOADERS, callbacks=[callback], num_epochs=3)
    assert seen == [["train", "valid"], ["train"], ["train", "valid"]]


@pytest.mark.parametrize(
    "evaluate",
    [
        lambda runner: runner.request_evaluation("valid"),
        lambda runner: runner.evaluate_loader(runner.loaders["valid"]),
    ],
)
def test_requested_evaluation_does_not_change_training(evaluate):
    def run(*callbacks):
        loader = DataLoader(SampleDataset(16, augment=True), 4, shuffle=True)
        return fit(
            {"train": loader, "valid": loader},
            model=create_network(),
            metrics={"mae": torchmetrics.MeanAbsoluteError()},
            callbacks=callbacks,
            num_epochs=2,
        )

    actual, expected = run(HookCallback(step_end=evaluate)), run()
    assert_equal(actual.model.state_dict(), expected.model.state_dict())
    assert actual.epoch_metrics == expected.epoch_metrics


def test_requests_run_as_evaluation_checkpoint_stop(tmp_path):
    def ask(runner):
        runner.request_stop()
        runner.request_checkpoint()
        runner.request_evaluation("valid")

    loaders = {"train": create_batches(4, 4), "valid": create_batches(2, 2, 2)}
    runner = fit(loaders, callbacks=[call_at_step(1, ask)], logdir=tmp_path)
    saved = torch.load(tmp_path / "checkpoints/last", weights_only=True)
    assert (runner.step, saved["step"]) == (1, 1)
    assert saved["epoch_metrics"]["valid"] == runner.evaluate_loader(loaders["valid"])


def test_evaluation_requested_at_end_counts_for_best():
    last = HookCallback(experiment_end=lambda runner: runner.request_evaluation("valid"))
    runner = fit(
        LOADERS, callbacks=[last, create_scripted_losses(2, 1)], max_steps=3, load_best_on_end=True
    )
    assert_equal(runner.model.state_dict(), fit(LOADERS, max_steps=3).model.state_dict())


@pytest.mark.parametrize("saving", [False, True])
def test_max_steps_in_mid_epoch_still_validates(saving, tmp_path):
    logdir = tmp_path if saving else None
    options = {"max_steps": 3, "load_best_on_end": True, "logdir": logdir}
    runner = fit(LOADERS, callbacks=[create_scripted_losses(2, 1)], **options)
    assert runner.epoch_metrics["valid"] == {"loss": 1}
    assert_equal(runner.model.state_dict(), fit(LOADERS, max_steps=3).model.state_dict())
    assert not saving or torch.load(tmp_path / "checkpoints/best", weights_only=True)["step"] == 3


def test_elapsed_excludes_evaluation(monkeypatch):
    now, seen = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def work(runner):
        now[0] += 4 if runner.is_train_loader else 5

    def step_end(runner):
        seen.append(runner.elapsed)
        runner.request_evaluation("valid")

    fit(LOADERS, callbacks=[HookCallback(batch_end=work, step_end=step_end)], num_epochs=2)
    assert seen == [4, 8, 12, 16]


def test_callback_may_choose_validation_metric():
    def choose(runner):
        assert (runner.valid_loader, runner.valid_metric) == (None, None)
        runner.valid_metric = "r2"

    metrics = {"r2": torchmetrics.R2Score()}
    runner = fit(LOADERS, callbacks=[HookCallback(experiment_start=choose)], metrics=metrics)
    assert (runner.valid_loader, runner.minimize_valid_metric) == ("valid", False)


@pytest.mark.parametrize(
    ("metric", "message"), [("error", "minimize_valid_metric"), ("eror", "did you mean 'error'")]
)
def test_validation_metric_is_checked_before_training(metric, message):
    runner = SupervisedRunner()
    with pytest.raises(ValueError, match=message):
        fit(LOADERS, runner=runner, metrics={"error": torch.sub}, valid_metric=metric)
    assert runner.step == 0


def test_missing_metric_raises_after_first_pass():
    with pytest.raises(ValueError, match=r"'f1'.*\['loss'\]"):
        fit(LOADERS, callbacks=[Trace()], valid_metric="f1", minimize_valid_metric=False)


def test_plateau_scheduler_with_opposite_mode_raises():
    model = create_linear_model()
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")
    with pytest.raises(ValueError, match="mode='max'"):
        fit(LOADERS, model=model, optimizer=optimizer, scheduler=scheduler)


@pytest.mark.parametrize("scores", [(3, 1, 2, 4), (math.nan, 1, math.nan, 1)])
@pytest.mark.parametrize("saving", [False, True])
def test_load_best_on_end_loads_best_scored_weights(scores, saving, tmp_path):
    expected = copy.deepcopy(fit(LOADERS, num_epochs=2).model.state_dict())
    runner = fit(
        LOADERS,
        callbacks=[create_scripted_losses(*scores)],
        num_epochs=4,
        load_best_on_end=True,
        logdir=tmp_path if saving else None,
    )
    assert_equal(runner.model.state_dict(), expected)
    if saving:
        folder = tmp_path / "checkpoints"
        assert_equal(torch.load(folder / "model.best.pth", weights_only=True), expected)
        assert torch.load(folder / "best", weights_only=True)["epoch"] == 2


def test_early_stopping_counts_evaluations():
    every_other = HookCallback(
        epoch_start=lambda runner: runner.epoch % 2 and runner.skip_loader("valid")
    )
    stopping = EarlyStoppingCallback(2, "valid", "loss", minimize=True, min_delta=0.1)
    callbacks = [every_other, create_scripted_losses(2, 1, 0.95, math.nan), stopping]
    assert fit(LOADERS, callbacks=callbacks, num_epochs=20).epoch == 8


def test_early_stopping_acts_in_mid_epoch_and_stays_stopped(tmp_path):
    def run():
        often = HookCallback(step_end=lambda runner: runner.request_evaluation("valid"))
        callbacks = [
            often,
            create_scripted_losses(1, 2, 1),
            EarlyStoppingCallback(1, "valid", "loss", False),
        ]
        loaders = LOADERS | {"train": create_batches(*[4] * 9)}
        return fit(loaders, callbacks=callbacks, logdir=tmp_path, resume="auto")

    assert (run().step, run().step) == (3, 3)


class EndRecorder:
    """Records its first end, as an action that is due `at_end` does."""

    ended = False

    def on_experiment_end(self, runner):
        self.ended = True

    def state_dict(self):
        return {"ended": self.ended}

    def load_state_dict(self, state):
        self.ended = state["ended"]


@pytest.mark.parametrize("ending", ["early", "epochs", "steps", "steps at a pass's end"])
def test_restarting_finished_run_writes_no_checkpoint(ending, tmp_path):
    def run():
        callbacks = [EndRecorder()]
        if ending == "early":
            callbacks += [
                create_scripted_losses(2, 1),
                EarlyStoppingCallback(1, "valid", "loss", False),
            ]
        limit = {"steps": {"max_steps": 3}, "steps at a pass's end": {"max_steps": 2}}.get(ending)
        loaders = {
            "train": create_batches(4, 4),
            "valid": create_batches(4),
            "train_more": create_batches(4, 4, 4),
        }
        limit = limit or {"num_epochs": 3}
        fit(loaders, callbacks=callbacks, logdir=tmp_path, resume="auto", **limit)
        return sorted(path.name for path in (tmp_path / "checkpoints").iterdir())

    assert run() == run()
