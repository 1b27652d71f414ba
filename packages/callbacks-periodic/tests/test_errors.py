import math

import pytest
from minimal_runner import MinimalRunner

from callbacks_periodic import Every, PeriodicCallback, PeriodicLoaderCallback

LOADERS = {"train": 2, "valid": 1}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "given none"),
        ({"epochs": 1, "steps": 2}, ValueError, "given epochs and steps"),
        ({"steps": 0}, ValueError, "steps is 0"),
        ({"epochs": 1.5}, ValueError, "an integer"),
        ({"seconds": -1}, ValueError, "seconds is -1"),
        ({"seconds": math.inf}, ValueError, "finite"),
        ({"seconds": math.nan}, ValueError, "nan"),
        ({"steps": "2"}, TypeError, "'2'"),
        ({"steps": True}, TypeError, "True"),
        ({"steps": 2, "at_end": "no"}, TypeError, "at_end is 'no'"),
    ],
)
def test_every_with_invalid_arguments_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        Every(**arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"test": "2"}, TypeError, "test='2'"),
        ({"test": None}, TypeError, "test=None"),
        ({"test": True}, TypeError, "test=True"),
        ({"test": -1}, ValueError, "test=-1"),
        ({"test": 0.5}, ValueError, "test=0.5"),
        ({"test": math.inf}, ValueError, "test=inf"),
        ({"test": math.nan}, ValueError, "test=nan"),
        ({"valid": 0}, ValueError, "valid=0 turns off"),
        ({"train": Every(steps=2)}, ValueError, "train is a training loader"),
        ({"minimize": "min"}, TypeError, "minimize is 'min'"),
        ({"valid_metric_key": None}, TypeError, "valid_metric_key is None"),
    ],
)
def test_loader_callback_with_invalid_arguments_raises(arguments, error, message):
    keys = {"valid_loader_key": "valid", "valid_metric_key": "loss"}
    with pytest.raises(error, match=message):
        PeriodicLoaderCallback(**keys | arguments)


def test_action_callback_with_invalid_arguments_raises():
    with pytest.raises(TypeError, match="name the unit"):
        PeriodicCallback(print, 3)
    with pytest.raises(TypeError, match="action is None"):
        PeriodicCallback(None, Every(steps=1))


@pytest.mark.parametrize(
    ("periods", "run", "message"),
    [
        ({"vaild": 2}, {}, r"'vaild', but the run has only \['train', 'valid'\]"),
        ({}, {"loaders": {"train": 1}}, "names the loader 'valid'"),
        ({"train": 2, "valid": 3}, {}, "no loader would run in epoch 1"),
        ({"train": 2, "valid": Every(steps=1)}, {}, "no loader would run in epoch 1"),
        ({"train": 0}, {"num_epochs": None, "max_steps": 5}, "no training loader would run"),
        (
            {"train": 0, "valid": Every(steps=1)},
            {"loaders": LOADERS | {"test": 1}},
            "no training loader would run",
        ),
        ({}, {"valid_loader": "train"}, "valid_loader='train'.*given 'valid'"),
        ({}, {"valid_metric": "auc"}, "valid_metric='auc'.*given 'loss'"),
        ({"minimize": True}, {"minimize_valid_metric": False}, "minimize_valid_metric=False"),
    ],
)
def test_incompatible_schedule_raises_before_training(periods, run, message):
    callback = PeriodicLoaderCallback("valid", "loss", **periods)
    runner = MinimalRunner([callback], **{"loaders": LOADERS, "num_epochs": 6} | run)
    with pytest.raises(ValueError, match=message):
        runner.run()
    assert runner.log == []


def test_describe_with_unknown_loader_raises():
    with pytest.raises(ValueError, match="'vaild'"):
        PeriodicLoaderCallback("valid", "loss", vaild=2).describe(LOADERS)


@pytest.mark.parametrize(
    "callback", [PeriodicLoaderCallback("valid", "loss"), PeriodicCallback(print, Every(steps=1))]
)
@pytest.mark.parametrize(
    ("version", "hint"), [(None, "install core-runner 0.1.0"), (2, "newer callbacks-periodic")]
)
def test_other_protocol_version_raises_with_version_to_install(callback, version, hint):
    with pytest.raises(RuntimeError, match=hint):
        MinimalRunner([callback], LOADERS, 1, protocol_version=version).run()
