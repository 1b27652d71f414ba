"""A changed schedule continues as if it had applied from the start."""

import inspect
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim import SGD, Adam
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR
from toys import HookCallback, assert_equal, call_at_step, create_batches, create_linear_model, fit

from core_runner import CheckpointError

LOADERS = {"train": create_batches(4, 4), "valid": create_batches(4)}


def compute_linear_decay(step, length):
    return max(0.0, 1 - step / length)


class LinearDecay:
    def __init__(self, length):
        self.length = length

    def __call__(self, step):
        return compute_linear_decay(step, self.length)


def add_warm_up(optimizer, then, steps=3):
    return lr.SequentialLR(optimizer, [lr.LinearLR(optimizer, 0.1, 1, steps), then], [steps])


# Each gives one schedule for a length of 10, and another for 20.
SCHEDULES = {
    "ChainedScheduler": lambda o, n: lr.ChainedScheduler([lr.StepLR(o, 2), lr.LinearLR(o, 1 / n)]),
    "ConstantLR": lambda o, n: lr.ConstantLR(o, 0.5, n // 2),
    "CosineAnnealingLR": lambda o, n: lr.CosineAnnealingLR(o, n),
    "CosineAnnealingWarmRestarts": lambda o, n: lr.CosineAnnealingWarmRestarts(o, n // 5, 2),
    "CyclicLR": lambda o, n: lr.CyclicLR(o, 0.01, 0.1, n // 2),
    "CyclicLR, function": lambda o, n: lr.CyclicLR(o, 0.01, 0.1, 4, scale_fn=lambda _: 1 / n),
    "ExponentialLR": lambda o, n: lr.ExponentialLR(o, 1 - 1 / n),
    "LambdaLR": lambda o, n: lr.LambdaLR(o, lambda step: compute_linear_decay(step, n)),
    "LambdaLR, object": lambda o, n: lr.LambdaLR(o, LinearDecay(n)),
    "LambdaLR, partial": lambda o, n: lr.LambdaLR(o, partial(compute_linear_decay, length=n)),
    "LinearLR": lambda o, n: lr.LinearLR(o, total_iters=n),
    "MultiStepLR": lambda o, n: lr.MultiStepLR(o, [n // 5, n // 2]),
    "MultiplicativeLR": lambda o, n: lr.MultiplicativeLR(o, lambda _: 1 - 1 / n),
    "OneCycleLR": lambda o, n: lr.OneCycleLR(o, 0.1, n + 2),
    "OneCycleLR, peak": lambda o, n: lr.OneCycleLR(o, 1 / n, 12),
    "PolynomialLR": lambda o, n: lr.PolynomialLR(o, n),
    "SWALR": lambda o, n: SWALR(o, 0.01, n),
    "SequentialLR": lambda o, n: add_warm_up(o, lr.CosineAnnealingLR(o, n)),
    "SequentialLR, function": lambda o, n: add_warm_up(
        o, lr.LambdaLR(o, partial(compute_linear_decay, length=n))
    ),
    "SequentialLR, member": lambda o, n: add_warm_up(
        o, lr.StepLR(o, 2) if n > 10 else lr.LinearLR(o)
    ),
    "StepLR": lambda o, n: lr.StepLR(o, n // 5),
    "another kind": lambda o, n: lr.OneCycleLR(o, 0.1, 12) if n == 10 else lr.StepLR(o, 2),
    "added": lambda o, n: None if n == 10 else lr.OneCycleLR(o, 0.1, 12),
    "removed": lambda o, n: lr.OneCycleLR(o, 0.1, 12) if n == 10 else None,
}


def run(schedule, logdir=None, steps=10, *, rate=0.1, interval="step", callbacks=(), **options):
    """Return the learning rate and momentum of each step, and the final weights."""
    model, seen = create_linear_model(), []
    optimizer = Adam(model.parameters(), lr=rate)

    def record(runner):
        if runner.is_train_loader:
            seen.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]))

    if scheduler := schedule(optimizer):
        options |= {"scheduler": scheduler, "scheduler_interval": interval}
    if logdir:
        options |= {"logdir": logdir, "resume": "auto"}
    callbacks = [HookCallback(batch_start=record), *callbacks]
    fit(LOADERS, model=model, optimizer=optimizer, max_steps=steps, callbacks=callbacks, **options)
    return seen, model.state_dict()


def test_every_scheduler_of_torch_is_covered():
    kinds = inspect.getmembers(lr, inspect.isclass)
    names = {name for name, kind in kinds if issubclass(kind, lr.LRScheduler) and name[0] != "_"}
    assert names - set(SCHEDULES) == {"LRScheduler", "ReduceLROnPlateau"}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_changed_schedule_matches_a_run_that_always_had_it(name, tmp_path, capsys):
    was, now = (partial(SCHEDULES[name], n=n) for n in (10, 20))
    run(was, tmp_path, 5)
    first, _ = run(now, tmp_path, 7, verbose=True)
    assert " and is now " in capsys.readouterr().out
    second, _ = run(now, tmp_path, verbose=True)
    assert " and is now " not in capsys.readouterr().out
    assert first + second == run(now)[0][5:] != run(was)[0][5:]


def reduce_learning_rate(runner):
    runner.optimizer.param_groups[0]["lr"] *= 0.3


def reduce_base_learning_rate(runner):
    if hasattr(runner.scheduler, "base_lrs"):
        runner.scheduler.base_lrs = [0.02]


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_unchanged_script_keeps_learning_rates_set_by_callbacks(name, tmp_path, capsys):
    schedule = partial(SCHEDULES[name], n=10)
    for change in (reduce_learning_rate, reduce_base_learning_rate):
        logdir, callbacks = (
            tmp_path / change.__name__,
            [call_at_step(2, change), call_at_step(5, change)],
        )
        run(schedule, logdir, 5, callbacks=callbacks)
        rates, weights = run(schedule, logdir, callbacks=callbacks, verbose=True)
        expected_rates, expected_weights = run(schedule, callbacks=callbacks)
        assert rates == expected_rates[5:]
        assert_equal(weights, expected_weights)
    assert " and is now " not in capsys.readouterr().out


def test_function_that_reads_callback_state_is_not_a_change(tmp_path):
    class Halving:
        scale = 1.0

        def on_step_end(self, runner):
            self.scale /= 2

        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            self.scale = state["scale"]

    def train(*arguments):
        halving = Halving()
        return run(
            lambda o: lr.LambdaLR(o, lambda _: halving.scale), *arguments, callbacks=[halving]
        )

    train(tmp_path, 5)
    assert train(tmp_path)[0] == train()[0][5:]
    assert train(tmp_path)[0] == []


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_new_learning_rate_or_interval_is_replayed(interval, tmp_path):
    schedule = partial(lr.ExponentialLR, gamma=0.5)
    run(schedule, tmp_path, 5, interval="epoch")
    edited = {"rate": 0.01, "interval": interval}
    assert run(schedule, tmp_path, **edited)[0] == run(schedule, **edited)[0][5:]


def test_changed_warm_up_is_detected_when_both_schedules_end_at_zero(tmp_path):
    def schedule(warm):
        return lambda o: lr.LambdaLR(
            o, lambda step: min(step / warm, 1) * compute_linear_decay(step, 10)
        )

    run(schedule(2), tmp_path)
    with pytest.raises(
        CheckpointError, match=r"the learning rate after step 3 was 0\.0699.* no step"
    ):
        run(schedule(4), tmp_path)


def test_schedule_shorter_than_the_run_raises(tmp_path):
    run(lambda o: lr.OneCycleLR(o, 0.1, 10), tmp_path, 8)
    with pytest.raises(CheckpointError, match="further than the script's schedule"):
        run(lambda o: lr.OneCycleLR(o, 0.1, 5), tmp_path)


def create_plateau_scheduler(optimizer, **settings):
    """Every result after the first counts as bad."""
    defaults = {"patience": 1, "factor": 0.5, "threshold": 1e9, "threshold_mode": "abs"}
    return lr.ReduceLROnPlateau(optimizer, **defaults | settings)


def test_plateau_keeps_its_state_and_takes_new_settings(tmp_path):
    run(
        create_plateau_scheduler, tmp_path, 9
    )  # One reduction is made, and one bad result is counted towards the next.
    rates, _ = run(partial(create_plateau_scheduler, factor=0.1), tmp_path, 12)
    assert [rate for rate, _ in rates] == [0.05, 0.05 * 0.1, 0.05 * 0.1]


def test_plateau_reductions_survive_new_schedule_but_not_new_learning_rate(tmp_path):
    def both(gamma):
        return lambda o: [lr.ExponentialLR(o, gamma), create_plateau_scheduler(o)]

    run(both(0.9), tmp_path, 7)
    assert run(both(0.8), tmp_path, 9)[0] == run(both(0.8), steps=9)[0][7:]
    ((rate, _),), _ = run(both(0.8), tmp_path, 10, rate=1.0)
    assert rate == pytest.approx(0.8**9)


@pytest.mark.parametrize("name", ["LambdaLR", "MultiplicativeLR"])
def test_function_change_after_a_plateau_reduction_is_detected(name, tmp_path, capsys):
    def both(late):
        return lambda o: [
            getattr(lr, name)(o, lambda n: late if n > 6 else 0.9),
            create_plateau_scheduler(o),
        ]

    run(both(0.9), tmp_path, 8)  # The reduction comes after step 6.
    assert run(both(0.9), tmp_path, 9, verbose=True)[0] == run(both(0.9), steps=9)[0][8:]
    assert " and is now " not in capsys.readouterr().out
    for late, start in ((0.5, 9), (0.7, 11)):
        rates, _ = run(both(late), tmp_path, start + 2, verbose=True)
        assert f"the learning rate after step {start} was " in capsys.readouterr().out
        assert rates == run(both(late), steps=start + 2)[0][start:]


def test_callback_update_beside_a_function_is_not_a_change(tmp_path):
    def train(**options):
        model = create_linear_model()
        first, second = (SGD([each], lr=0.1) for each in model.parameters())
        scheduler = lr.LambdaLR(first, partial(compute_linear_decay, length=10))
        change = partial(setattr, scheduler, "last_epoch", 0) if rewinds else lambda: None
        callbacks = [call_at_step(2, lambda _: (second.param_groups[0].update(lr=0.5), change()))]
        options |= {"scheduler": scheduler, "scheduler_interval": "step", "callbacks": callbacks}
        return fit(model=model, optimizer=[first, second], **options).model.state_dict()

    for rewinds in (False, True):
        train(logdir=tmp_path / str(rewinds), max_steps=3)
        assert_equal(train(logdir=tmp_path / str(rewinds), resume="auto"), train())


def test_function_change_is_detected_at_and_after_format_1_checkpoint(tmp_path, capsys):
    def train(length, steps, resume):
        model = create_linear_model()
        optimizer = Adam(model.parameters(), 0.01)
        scheduler = lr.LambdaLR(optimizer, lambda step: compute_linear_decay(step, length))
        options = {"scheduler": scheduler, "scheduler_interval": "step", "max_steps": steps}
        options |= {"logdir": tmp_path / "run", "resume": resume, "verbose": True}
        fit(create_batches(*[4] * 8), model=model, optimizer=optimizer, **options)
        return capsys.readouterr().out

    stored = Path(__file__).parents[1] / "samples" / "format-1-lambda.pt"  # Length 10, at step 3.
    assert " and is now " not in train(10, 5, stored)
    assert "the learning rate after step 5 was 0.005 and is now 0.0075" in train(20, 6, "auto")
    assert "the learning rate after step 3 was 0.00699" in train(20, 4, stored)


def test_changed_schedule_with_added_groups_raises(tmp_path):
    def train(gamma, steps):
        model = create_linear_model()
        optimizer = SGD([model.weight], lr=0.1)
        fit(
            model=model,
            optimizer=optimizer,
            scheduler=lr.ExponentialLR(optimizer, gamma),
            scheduler_interval="step",
            callbacks=[
                call_at_step(2, lambda _: optimizer.add_param_group({"params": [model.bias]}))
            ],
            max_steps=steps,
            logdir=tmp_path,
            resume="auto",
        )
        return [group["lr"] for group in optimizer.param_groups]

    train(0.5, 3)
    with pytest.raises(CheckpointError, match="groups that were added during the run"):
        train(0.9, 4)
    assert train(0.5, 4) == [0.1 / 16, 0.1 / 4]


def test_tensor_learning_rate_is_replayed(tmp_path):
    def train(length, *arguments):
        model = create_linear_model()
        optimizer = SGD(model.parameters(), lr=torch.tensor(0.1))
        options = dict(zip(("max_steps", "logdir", "resume"), arguments, strict=False))
        scheduler = lr.LambdaLR(optimizer, partial(compute_linear_decay, length=length))
        fit(
            model=model,
            optimizer=optimizer,
            scheduler=scheduler,
            scheduler_interval="step",
            **options,
        )
        return float(optimizer.param_groups[0]["lr"])

    train(10, 5, tmp_path)
    assert train(20, 7, tmp_path, "auto") == train(20, 7)
