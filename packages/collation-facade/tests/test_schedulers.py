import io
import json
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, MultiStepLR, ReduceLROnPlateau

from collation_facade import ParameterSchedulerContainer


def create_optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)


class Recorder:
    def __init__(self):
        self.calls = []

    def step(self, *args):
        self.calls.append(args)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Stateless:
    def step(self):
        pass


def test_step_without_metric_skips_plateau_scheduler():
    first, second = create_optimizer(), create_optimizer()
    plateau = ReduceLROnPlateau(second, factor=0.5, patience=0)
    nested = ParameterSchedulerContainer({"plateau": plateau})
    schedulers = ParameterSchedulerContainer([ExponentialLR(first, 0.5), nested])
    rates = []
    for metric in (0.0, None, None, 1.0):
        first.step()
        schedulers.step(metric=metric)
        rates.append((first.param_groups[0]["lr"], second.param_groups[0]["lr"]))
    assert rates == [(0.5, 1), (0.25, 1), (0.125, 1), (0.0625, 0.5)]


def test_step_forwards_epoch_only_if_given():
    recorder = Recorder()
    schedulers = ParameterSchedulerContainer(member for member in [recorder])
    schedulers.step()
    schedulers.step(0, metric=1.0)
    assert recorder.calls == [(), (0,)]


def test_resume_from_every_step_is_exact():
    def create_container():
        optimizer = create_optimizer()
        members = [
            MultiStepLR(optimizer, [4]),
            ReduceLROnPlateau(optimizer, patience=1),
            Stateless(),
        ]
        return optimizer, ParameterSchedulerContainer(members)

    def run(cut):
        optimizer, schedulers = create_container()
        rates = []
        for step in range(6):
            if step == cut:
                file = io.BytesIO()
                torch.save([optimizer.state_dict(), schedulers.state_dict()], file)
                file.seek(0)
                optimizer, schedulers = parts = create_container()
                for part, state in zip(parts, torch.load(file, weights_only=True), strict=True):
                    part.load_state_dict(state)
            optimizer.step()
            schedulers.step(metric=1.0)
            rates.append(optimizer.param_groups[0]["lr"])
        return rates

    whole = run(None)
    assert len(set(whole)) == 4
    assert all(run(cut) == whole for cut in range(6))


def test_format_1_state_loads():
    state = json.loads((Path(__file__).parent / "data" / "schedulers-format-1.json").read_text())
    recorder = Recorder()
    ParameterSchedulerContainer([Stateless(), recorder]).load_state_dict(state)
    assert recorder.calls == [[3]]


def test_state_of_other_schedulers_raises_without_side_effects():
    recorder = Recorder()
    state = ParameterSchedulerContainer([recorder, Stateless()]).state_dict()
    recorder.step()
    other = ParameterSchedulerContainer([Recorder()])
    with pytest.raises(ValueError, match=r"\['Recorder', 'Stateless'\], not \['Recorder'\]"):
        other.load_state_dict(state)
    with pytest.raises(ValueError, match="format 2"):
        other.load_state_dict({**state, "version": 2})
    assert other.schedulers[0].calls == []


def test_invalid_schedulers_raise():
    with pytest.raises(TypeError, match="one Recorder"):
        ParameterSchedulerContainer(Recorder())
    with pytest.raises(TypeError, match="scheduler 1 is None"):
        ParameterSchedulerContainer([Recorder(), None])
    with pytest.raises(ValueError, match="scheduler 1 is listed twice"):
        ParameterSchedulerContainer([Recorder()] * 2)
