import math
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from minimal_runner import MinimalRunner

from callbacks_periodic import Every, PeriodicCallback, PeriodicLoaderCallback


def create_loader_callback(**periods):
    return PeriodicLoaderCallback("valid", "loss", **periods)


def create_action_callback(every):
    return PeriodicCallback(lambda runner: runner.record("action"), every)


def create_runner(every, steps=10, **limits):
    callbacks = [create_loader_callback(valid=every), create_action_callback(every)]
    return MinimalRunner(callbacks, {"train": steps, "valid": 1}, **limits)


def test_loaders_run_in_multiples_of_their_periods():
    loaders = {"train": 1, "train_rare": 1, "valid": 1, "b": 1, "off": 1}
    run = MinimalRunner(
        [create_loader_callback(valid=3, b=2.0, off=0, train_rare=4)], loaders, 7
    ).run()
    assert {name: run.list_epochs(name) for name in loaders} == {
        "train": [1, 2, 3, 4, 5, 6, 7],
        "train_rare": [4],
        "valid": [3, 6],
        "b": [2, 4, 6],
        "off": [],
    }


@pytest.mark.parametrize(
    ("every", "run", "steps"),
    [
        (Every(steps=4), {"num_epochs": 2}, [4, 8, 12, 16, 20]),
        (Every(steps=4), {"steps": math.inf, "max_steps": 13}, [4, 8, 12]),
        (Every(seconds=10), {"steps": 9, "num_epochs": 1}, [3, 6, 9]),
        (Every(seconds=8), {"steps": 3, "num_epochs": 2}, [2, 4, 6]),
        (Every(seconds=0.5), {"steps": 3, "num_epochs": 1}, [1, 2, 3]),
        (Every(seconds=10, at_end=True), {"max_steps": 7}, [3, 6, 7]),
        (Every(steps=10, at_end=True), {"max_steps": 25}, [10, 20, 25]),
        (Every(steps=10, at_end=True), {"max_steps": 20}, [10, 20]),
        (Every(epochs=2), {"num_epochs": 5}, [20, 40]),
        (Every(epochs=2, at_end=True), {"num_epochs": 5}, [20, 40, 50]),
        (Every(epochs=2, at_end=True), {"num_epochs": 4}, [20, 40]),
        (Every(epochs=2, at_end=True), {"max_steps": 25}, [20, 25]),
    ],
)
def test_periods_fire_at_expected_steps(every, run, steps):
    runner = create_runner(every, **run).run()
    assert runner.list_steps("valid") == runner.list_steps("action") == steps


def test_at_end_runs_training_loader_in_last_epoch():
    callback = create_loader_callback(train_rare=Every(epochs=2, at_end=True))
    run = MinimalRunner([callback], {"train": 1, "train_rare": 1, "valid": 1}, 3).run()
    assert run.list_epochs("train_rare") == [2, 3]


def test_at_end_does_not_repeat_requested_evaluation():
    requester = PeriodicCallback(lambda runner: runner.request_evaluation("valid"), Every(steps=3))
    callbacks = [create_loader_callback(valid=Every(steps=2, at_end=True)), requester]
    assert MinimalRunner(callbacks, {"train": 3, "valid": 1}, 1).run().list_steps("valid") == [2, 3]


periods = st.builds(
    lambda unit, number, at_end: Every(**{unit: number}, at_end=at_end),
    st.sampled_from(["epochs", "steps", "seconds"]),
    st.integers(1, 14),
    st.booleans(),
)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(periods, st.integers(1, 4), st.sampled_from([{"num_epochs": 4}, {"max_steps": 11}]))
def test_resume_neither_repeats_nor_skips_firing(every, steps, limit):
    expected = create_runner(every, steps, **limit).run()
    for checkpoint in expected.checkpoints:
        assert create_runner(every, steps, **limit).run(checkpoint).log == expected.log


def test_extended_run_keeps_phase_of_period():
    every = Every(seconds=10, at_end=True)
    first = create_runner(every, max_steps=4).run()
    extended = create_runner(every, max_steps=9).run(first.checkpoints[-1])
    assert extended.list_steps("valid") == extended.list_steps("action") == [3, 4, 6, 9]


def test_callback_added_on_resume_counts_from_resume():
    first = MinimalRunner([], {"train": 10}, max_steps=4).run()
    resumed = MinimalRunner([create_action_callback(Every(seconds=10))], {"train": 10}, 1)
    assert resumed.run(first.checkpoints[-1]).list_steps("action") == [7, 10]


def test_reused_callback_restarts_its_timer():
    callback = create_action_callback(Every(seconds=10, at_end=True))
    runs = [MinimalRunner([callback], {"train": 4}, 1).run() for _ in range(2)]
    assert [run.list_steps("action") for run in runs] == [[3, 4], [3, 4]]


def test_format_1_state_loads():
    callback = create_loader_callback(valid=Every(seconds=10))
    callback.load_state_dict({"format": 1, "last": {"valid": {"step": 3, "elapsed": 12.0}}})
    runner = MinimalRunner([callback], {"train": 9, "valid": 1}, 1, epoch=1, step=4, elapsed=16.0)
    runner.remaining, runner.position = ["train"], 4
    assert runner.run().list_steps("valid") == [6, 9]
    with pytest.raises(ValueError, match="format 2"):
        callback.load_state_dict({"format": 2})


@pytest.mark.parametrize(
    ("minimize", "given", "expected"),
    [(None, None, None), (False, None, False), (None, True, True), (True, True, True)],
)
def test_callback_sets_validation_settings_of_runner(minimize, given, expected):
    callback = PeriodicLoaderCallback("held_out", "error", minimize)
    run = MinimalRunner([callback], {"held_out": 1}, 1, minimize_valid_metric=given).run()
    assert (run.valid_loader, run.valid_metric) == ("held_out", "error")
    assert run.minimize_valid_metric is expected


def test_describe_lists_periods_and_firings():
    callback = create_loader_callback(
        valid=Every(steps=100, at_end=True), test=9, slow=Every(seconds=1.5)
    )
    assert str(callback).splitlines() == [
        "valid  every 100 steps, and at the end (picks the best checkpoint by loss)",
        "test   every 9 epochs",
        "slow   every 1.5 seconds",
    ]
    loaders = {"train": [], "test": [], "slow": [], "valid": []}
    assert callback.describe(loaders, num_epochs=3, max_steps=10**9 + 5).splitlines() == [
        "train  every epoch",
        "test   every 9 epochs: never",
        "slow   every 1.5 seconds",
        "valid  every 100 steps, and at the end: 100, 200, 300, ..., 1000000000, 1000000005 "
        "(picks the best checkpoint by loss)",
    ]
    assert PeriodicCallback(print, Every(epochs=2)).describe(num_epochs=5) == (
        "print  every 2 epochs: 2, 4"
    )
    assert repr(Every(steps=2.0, at_end=True)) == "Every(steps=2, at_end=True)"


def test_import_does_not_load_torch():
    code = "import sys, callbacks_periodic; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
