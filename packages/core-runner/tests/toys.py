"""Small models, data and callbacks that the tests share."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from core_runner import SupervisedRunner


def create_rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 4, generator=generator), torch.randn(count, 1, generator=generator)


def create_batches(*sizes, seed=0):
    features, targets = create_rows(sum(sizes), seed)
    return list(zip(features.split(sizes), targets.split(sizes), strict=True))


def create_linear_model():
    torch.manual_seed(0)
    return nn.Linear(4, 1)


def create_network():
    """Return a model with dropout and buffers."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))


def fit(loaders=None, *, model=None, runner=None, **options):
    """Train with defaults for the arguments that `options` omits."""
    model = create_linear_model() if model is None else model
    runner = runner or SupervisedRunner(device="cpu")
    if "optimizer" not in options:
        options["optimizer"] = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    if not isinstance(loaders, dict):
        loaders = {"train": create_batches(4, 4, 4, 4) if loaders is None else loaders}
    runner.train(
        loaders=loaders, model=model, **{"criterion": nn.MSELoss(), "verbose": False, **options}
    )
    return runner


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class HookCallback:
    """A callback made of functions: `HookCallback(step_end=...)`."""

    def __init__(self, **hooks):
        for name, hook in hooks.items():
            setattr(self, f"on_{name}", hook)


def call_at_step(step, action):
    return HookCallback(step_end=lambda runner: runner.step == step and action(runner))


def stop_at(step):
    return call_at_step(step, lambda runner: runner.request_stop())


class Trace:
    """Records hooks and the ids in batches. Its state makes the record span resumes."""

    def __init__(self):
        self.events = []
        for name in ("epoch_start", "loader_start", "step_end", "loader_end", "epoch_end"):
            setattr(self, f"on_{name}", lambda runner, name=name: self._record(name, runner))

    def _record(self, name, runner):
        loader = runner.loader_key if "epoch" not in name else None
        self.events.append((name, runner.epoch, runner.step, loader))

    def on_batch_end(self, runner):
        if "id" in runner.batch:
            self.events.append(
                ("ids", runner.epoch, runner.batch["id"].tolist(), runner.loader_key)
            )

    def ids(self, loader="train", epoch=1):
        found = [x[2] for x in self.events if (x[0], x[1], x[3]) == ("ids", epoch, loader)]
        return [each for batch in found for each in batch]

    def state_dict(self):
        return {"events": list(self.events)}

    def load_state_dict(self, state):
        self.events = state["events"]


class SampleDataset(Dataset):
    def __init__(self, count, *, augment=False):
        self.features, self.targets = create_rows(count)
        self.augment, self.loaded = augment, []

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = torch.rand(4) + random.random() + np.random.rand() if self.augment else 0  # noqa: NPY002
        return {
            "features": self.features[index] + noise,
            "targets": self.targets[index],
            "id": index,
        }


class ShufflingLoader:
    """A loader with the full protocol: it shards its rows and has a state."""

    def __init__(self, count, batch_size, shard=(0, 1)):
        self.features, self.targets = create_rows(count)
        self.batch_size, self.shard = batch_size, shard
        self.epoch, self.remaining_ids, self.loaded = 0, None, False
        self.delivered = self.closed = 0

    def set_epoch(self, epoch):
        self.loaded = self.loaded and epoch == self.epoch
        self.epoch = epoch

    def _select_shard(self, ids):
        return ids[self.shard[0] :: self.shard[1]]

    def __iter__(self):
        if not self.loaded or self.remaining_ids is None:
            ids = range(len(self.targets))
            self.remaining_ids = self._select_shard(random.Random(self.epoch).sample(ids, len(ids)))
        self.loaded = False
        return self._iterate_batches()

    def _iterate_batches(self):
        while self.remaining_ids:
            ids, self.remaining_ids = (
                self.remaining_ids[: self.batch_size],
                self.remaining_ids[self.batch_size :],
            )
            self.delivered += 1
            yield {
                "features": self.features[ids],
                "targets": self.targets[ids],
                "id": torch.tensor(ids),
            }
        self.epoch, self.remaining_ids = self.epoch + 1, None

    def state_dict(self):
        return {"rows": len(self.targets), "epoch": self.epoch, "left": self.remaining_ids}

    def load_state_dict(self, state):
        if state["rows"] != len(self.targets):
            raise ValueError(f"there were {state['rows']} rows")
        self.epoch, self.remaining_ids, self.loaded = state["epoch"], state["left"], True

    def load_sharded_state(self, states):
        if len({state["epoch"] for state in states}) > 1:
            raise ValueError("the states are of different epochs")
        self.load_state_dict(states[0])
        if self.remaining_ids is not None:
            self.remaining_ids = self._select_shard(
                [each for state in states for each in state["left"]]
            )

    def close(self):
        self.closed += 1
