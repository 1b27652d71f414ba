"""Children of every type, and helpers to compare their batches."""

import io
import itertools
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

ZIPPED_MODES = ["min_size", "max_size_cycle", "max_size"]
LIGHTNING_MODES = [*ZIPPED_MODES, "sequential"]
MODES = [*LIGHTNING_MODES, "weighted"]


class SeededLoader:
    """Implements the full loader protocol. Each batch is one id."""

    def __init__(self, size, first=0, shard=None):
        self.ids, self.shard = list(range(first, first + size)), shard
        self.epoch, self.remaining, self.loaded, self.reads, self.closed = 0, None, False, 0, 0

    def _select_shard(self, ids):
        rank, world_size = self.shard or (0, 1)
        return ids[rank::world_size]

    def _compute_order(self, epoch):
        return random.Random(epoch).sample(self.ids, len(self.ids))

    def __len__(self):
        return len(self._select_shard(self.ids))

    def set_epoch(self, epoch):
        if epoch != self.epoch or not self.loaded:
            self.epoch, self.remaining, self.loaded = epoch, None, False

    def __iter__(self):
        if not self.loaded:
            self.epoch += self.remaining is not None
            self.remaining = self._select_shard(self._compute_order(self.epoch))
        self.loaded = False
        return self._read(self.remaining)

    def _read(self, rest):
        while rest:
            self.reads += 1
            yield rest.pop(0)
        if rest is self.remaining:
            self.epoch, self.remaining = self.epoch + 1, None

    def state_dict(self):
        rest = None if self.remaining is None else list(self.remaining)
        return {"ids": self.ids, "epoch": self.epoch, "rest": rest, "shard": self.shard}

    def load_state_dict(self, state):
        if state["ids"] != self.ids:
            raise ValueError("other ids")
        self.epoch, self.loaded = state["epoch"], state["rest"] is not None
        self.remaining = list(state["rest"]) if self.loaded else None

    def load_sharded_state(self, states):
        self.epoch, left = min(state["epoch"] for state in states), []
        for rank, state in enumerate(states):
            if state["epoch"] == self.epoch:
                unstarted = self._compute_order(self.epoch)[rank :: len(states)]
                left += unstarted if state["rest"] is None else state["rest"]
        self.remaining, self.loaded = self._select_shard(left), True

    def close(self):
        self.closed += 1


class ResumableLoader:
    """A minimal stateful loader: `__iter__` is a generator, and there is no epoch."""

    def __init__(self, size):
        self.size, self.position, self.start = size, 0, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < self.size:
            self.position += 1
            yield self.position
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class ResumableLoaderWithEpoch(ResumableLoader):
    """Its `set_epoch` does not drop a loaded position."""

    def set_epoch(self, epoch):
        self.epoch = epoch


class UnsizedRange:
    """A plain iterable without a length."""

    def __init__(self, size):
        self.size, self.opened = size, 0

    def __iter__(self):
        self.opened += 1
        return iter(range(self.size))


class RestartingIterator:
    """An iterator that `iter` restarts."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        self.items = iter(range(self.size))
        return self

    def __next__(self):
        return next(self.items)


class ContinuingIterator:
    """An iterator that `iter` does not restart."""

    count = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        return self.count


class OwnGeneratorDataset(Dataset):
    """Random augmentation from generators of its own."""

    def __init__(self, size):
        self.size = size
        self.draws = [np.random.default_rng(1).random, random.Random(2).random]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + sum(draw() for draw in self.draws) / 2


class DrawingSampler:
    """Draws each index lazily."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(ShuffleBuffer(self.size))


class AugmentedDataset(Dataset):
    """Random augmentation from all three global generators."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index + draw_from_all() / 3


class ShuffleBuffer(IterableDataset):
    """A stream whose order depends on draws throughout the pass."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        items = iter(range(self.size))
        buffer = list(itertools.islice(items, 3))
        while buffer:
            yield buffer.pop(int(draw_from_all() * 1000) % len(buffer))
            buffer.extend(itertools.islice(items, 1))


class SortedAtFirst:
    """A stream that draws nothing in epoch 0."""

    def __init__(self, size):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(ShuffleBuffer(self.size) if self.epoch else range(self.size))


class LateRandomStream(IterableDataset):
    """A stream that is constant for `fixed_count` batches, and random after them."""

    def __init__(self, size, fixed_count, draw):
        self.size, self.fixed_count, self.draw = size, fixed_count, draw

    def __iter__(self):
        yield from range(self.fixed_count)
        for _ in range(self.size - self.fixed_count):
            yield self.draw()


class LateShuffler:
    """Its `__iter__` is no generator, and draws only in epochs that 3 divides."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([0, 1] if self.epoch % 3 else [draw_from_all(), draw_from_all()])


def draw_from_all():
    return torch.rand(()).item() + random.random() + np.random.random()  # noqa: NPY002


def seed_all(seed):
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


def get_global_states():
    return torch.get_rng_state(), random.getstate(), np.random.get_state()  # noqa: NPY002


def restore_global_states(states):
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])  # noqa: NPY002


def create_shuffled_loader(dataset, **options):
    return DataLoader(dataset, shuffle=True, **options)


def to_builtin(value):
    """Convert tensors to lists, and named tuples to tuples."""
    if isinstance(value, dict):
        return {key: to_builtin(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(to_builtin, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value


def collect_batches(loader):
    return [to_builtin(batch) for batch, _, _ in loader]


def save_and_load(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


class CallCounter(Dataset):
    """Its rows depend on the number of earlier loads, which it does not declare as state."""

    def __init__(self, size):
        self.size, self.calls = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.calls += 1
        return index + 100 * self.calls


class StatefulCallCounter(CallCounter):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
