"""A small job whose schedulers are in a `ParameterSchedulerContainer`."""

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, ReduceLROnPlateau

from collation_facade import ParameterSchedulerContainer
from core_runner import SupervisedRunner


class Ramp:
    """Schedules a value other than a learning rate, and has no optimizer."""

    def __init__(self, slope):
        self.slope, self.steps = slope, 0

    def step(self):
        self.steps += 1

    def state_dict(self):
        return {"slope": self.slope, "steps": self.steps}

    def load_state_dict(self, state):
        self.slope, self.steps = state["slope"], state["steps"]


class Recorder:
    def __init__(self, ramp, stop):
        self.ramp, self.stop, self.seen = ramp, stop, []

    def on_batch_start(self, runner):
        if runner.is_train_loader:
            rates = [optimizer.param_groups[0]["lr"] for optimizer in runner.optimizer]
            self.seen.append((*rates, self.ramp.slope * self.ramp.steps))

    def on_step_end(self, runner):
        if runner.step == self.stop:
            runner.request_stop()


def train(*, stop=None, rate=0.1, length=12, power=1, slope=1, factor=0.5, arrange=list, **options):
    """Return both learning rates and the ramp's value at each step, and the final weights."""
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    data = [(torch.randn(4, 2), torch.randn(4, 1)) for _ in range(2)]
    first, second = torch.optim.Adam([model.weight], rate), torch.optim.SGD([model.bias], 0.2)
    ramp = Ramp(slope)
    members = [
        CosineAnnealingLR(first, length),
        LambdaLR(second, lambda step: 1 / (step + 1) ** power),
        ramp,
        # Every result after the first counts as bad.
        ReduceLROnPlateau(first, factor=factor, patience=1, threshold=1e9, threshold_mode="abs"),
    ]
    recorder = Recorder(ramp, stop)
    SupervisedRunner(model, "cpu").train(
        loaders={"train": data, "valid": data[:1]},
        criterion=nn.MSELoss(),
        optimizer=[first, second],
        scheduler=ParameterSchedulerContainer(arrange(members)),
        scheduler_interval="step",
        callbacks=[recorder],
        max_steps=12,
        **options,
    )
    return recorder.seen, [parameter.tolist() for parameter in model.parameters()]
