"""collation-facade beside torch's own tools, Lightning and Accelerate."""

import time
from collections import deque, namedtuple
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import ChainedScheduler, ExponentialLR
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset, default_collate

from collation_facade import (
    CollateBatchesAndSamples,
    Collator,
    LoaderAndCollation,
    ModelAndLoss,
    ParameterSchedulerContainer,
    TensorLoader,
    collate,
    to_device,
)
from harness import OURS, Result, main, time_contenders, time_import_milliseconds

BATCH_SIZES = (1, 32, 256, 8192)
# The 5x and 25x targets are set at this size. At the others, the target is to beat the peer.
TARGET_BATCH_SIZE = 256
Point = namedtuple("Point", "features label")
Ragged = namedtuple("Ragged", "values offsets")
rng = np.random.default_rng(0)


def time_microseconds(contenders, *, calls=1):
    """Return each contender's best time per call, over many short interleaved runs."""
    repeats, best = {}, {}
    for name, run in contenders.items():
        run()
        best[name] = time_seconds(run, 1)
        repeats[name] = max(1, int(0.001 / best[name]))
    # `time_contenders` collects garbage before each run, which takes longer than these calls.
    for _ in range(max(2, min(20, int(0.1 / max(best.values()))))):
        for name, run in contenders.items():
            best[name] = min(best[name], time_seconds(run, repeats[name]))
    return {name: 1e6 * figure / calls for name, figure in best.items()}


def time_seconds(run, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def drain(batches, limit=None):
    deque(islice(batches, limit), maxlen=0)


def create_floats(*shape):
    return rng.random(shape, np.float32)


def create_tensor(*shape):
    return torch.from_numpy(create_floats(*shape))


def create_numpy_row(i):
    return {
        "dense": create_floats(13),
        "ids": rng.integers(999, size=26),
        "label": i % 2,
        "weight": 0.5,
    }


# name: (sample, largest batch)
SAMPLES = {
    "dicts of NumPy rows": (create_numpy_row, 8192),
    "dicts of 40 NumPy scalars": (lambda i: dict(enumerate(create_floats(40))), 256),
    "dicts of tensors": (
        lambda i: {"x": create_tensor(64), "mask": create_tensor(64), "y": create_tensor(1)},
        8192,
    ),
    "nested dicts with text": (
        lambda i: {"x": create_floats(8), "meta": {"id": i, "at": str(i)}},
        8192,
    ),
    "(tensor, int) pairs": (lambda i: (create_tensor(16), i), 8192),
    "named tuples": (lambda i: Point(create_floats(16), np.int64(i)), 8192),
    "lists of 32 ints": (lambda i: list(range(i, i + 32)), 8192),
    "(3 x 32 x 32 tensor, int) pairs": (lambda i: (create_tensor(3, 32, 32), i), 8192),
    "(3 x 224 x 224 tensor, int) pairs": (lambda i: (create_tensor(3, 224, 224), i), 256),
    "(3 x 224 x 224 array, int) pairs": (lambda i: (create_floats(3, 224, 224), i), 256),
}


def measure_collating():
    for kind, (make, largest) in SAMPLES.items():
        samples = [make(i) for i in range(largest)]
        for size in (size for size in BATCH_SIZES if size <= largest):
            batch = samples[:size]
            figures = time_microseconds(
                {OURS: partial(collate, batch), "default_collate": partial(default_collate, batch)}
            )
            target = 5 if make is create_numpy_row and size == TARGET_BATCH_SIZE else 1
            yield Result(f"collate {kind}, batch {size:,}", "µs", figures, target)


def measure_collating_with_a_rule():
    collator = Collator(rules={str: list})
    samples = [{**create_numpy_row(i), "name": str(i)} for i in range(8192)]
    for size in BATCH_SIZES:
        batch = samples[:size]
        figures = time_microseconds(
            {OURS: partial(collator, batch), "default_collate": partial(default_collate, batch)}
        )
        name = f"Collator with a rule, dicts of NumPy rows, batch {size:,}"
        yield Result(name, "µs", figures, 5 if size == TARGET_BATCH_SIZE else 1)


def pad_with_torch(samples, convert):
    rows = [convert(sample["x"]) if convert else sample["x"] for sample in samples]
    lengths = torch.tensor([row.shape[0] for row in rows])
    return {"x": pad_sequence(rows, batch_first=True), "x_lengths": lengths}


def measure_padding():
    collator = Collator(pad={"x": 0})
    tokens = [rng.integers(30_000, size=length) for length in rng.integers(8, 128, 8192)]
    kinds = {
        "token tensors": (list(map(torch.from_numpy, tokens)), None),
        "token arrays": (tokens, torch.from_numpy),
        "token lists": ([row.tolist() for row in tokens], torch.tensor),
        "spectrogram tensors": ([create_tensor(n, 80) for n in rng.integers(200, 1000, 256)], None),
        "short spectrogram tensors": (
            [create_tensor(n, 80) for n in rng.integers(30, 100, 256)],
            None,
        ),
    }
    for kind, (rows, convert) in kinds.items():
        for size in (size for size in BATCH_SIZES if size <= len(rows)):
            batch = [{"x": row} for row in rows[:size]]
            peer = partial(pad_with_torch, batch, convert)
            figures = time_microseconds({OURS: partial(collator, batch), "pad_sequence": peer})
            yield Result(f"Collator pads {kind}, batch {size:,}", "µs", figures)


def fetch_by_index(dataset, batch_size):
    """Build a `DataLoader` that fetches each batch with one indexing call."""
    sampler = BatchSampler(RandomSampler(dataset), batch_size, drop_last=False)
    return DataLoader(dataset, batch_size=None, sampler=sampler)


def measure_tensor_loader():
    for rows, sizes in ((1000, (1, 32, 256)), (50_000, (32, 256, 8192))):
        dataset = TensorDataset(create_tensor(rows, 16), torch.arange(rows))
        for size in sizes:
            ours = partial(drain, TensorLoader(dataset.tensors, size, shuffle=True))
            plain = partial(drain, DataLoader(dataset, size, shuffle=True))
            indexed = partial(drain, fetch_by_index(dataset, size))
            figures = time_microseconds(
                {OURS: ours, "DataLoader": plain, "DataLoader with a batch index": indexed},
                calls=-(-rows // size),
            )
            name = f"TensorLoader, {rows:,} shuffled rows, batch {size:,}"
            fastest = figures.pop("DataLoader with a batch index")
            yield Result(name, "µs a batch", figures, 25 if size == TARGET_BATCH_SIZE else 1)
            others = {OURS: figures[OURS], "DataLoader with a batch index": fastest}
            yield Result(f"{name}, beside indexing", "µs a batch", others)


def measure_tensor_loader_at_scale():
    kinds = {
        "2 million rows": ((create_tensor(2_000_000, 16), torch.arange(2_000_000)), 256, True),
        "2 million rows, unshuffled": ((create_tensor(2_000_000, 16),), 256, False),
        "1,000 columns": (tuple(create_tensor(4096) for _ in range(1000)), 256, True),
        "3 x 32 x 32 images": ((create_tensor(10_000, 3, 32, 32), torch.arange(10_000)), 128, True),
    }
    for kind, (tensors, size, shuffle) in kinds.items():
        ours = TensorLoader(tensors, size, shuffle=shuffle)
        peer = fetch_by_index(TensorDataset(*tensors), size)
        if not shuffle:
            order = BatchSampler(range(len(tensors[0])), size, drop_last=False)
            peer = DataLoader(peer.dataset, batch_size=None, sampler=order)
        loaders = {OURS: ours, "DataLoader with a batch index": peer}
        times = time_contenders(
            {name: partial(drain, loader) for name, loader in loaders.items()}, rounds=2
        )
        rates = {name: len(tensors[0]) / spent for name, spent in times.items()}
        yield Result(f"TensorLoader, {kind}, batch {size}", "rows/s", rates)
        if kind == "2 million rows":
            times = time_contenders(
                {name: partial(drain, one, 1) for name, one in loaders.items()}, rounds=2
            )
            figures = {name: 1e3 * spent for name, spent in times.items()}
            yield Result(f"TensorLoader, {kind}, first batch", "ms", figures)


def create_table(size):
    ragged = Ragged(torch.arange(size), torch.arange(size + 1))
    names = [str(i) for i in range(size)]
    return {
        "x": create_tensor(size, 16),
        "user": {"name": names, "id": create_tensor(size)},
        "tokens": ragged,
    }


BATCHES = {
    "a pair of tensors": lambda: (create_tensor(32, 16), create_tensor(32)),
    "1,000 columns": lambda: {f"column {i}": create_tensor(32) for i in range(1000)},
    "a nested batch of 32 with text": lambda: create_table(32),
    "a nested batch of 8,192 with text": lambda: create_table(8192),
}


def measure_moving():
    """Move tensors to their current device, which isolates each library's overhead."""
    from accelerate.data_loader import DataLoaderShard
    from accelerate.utils import send_to_device
    from lightning.fabric.utilities import move_data_to_device

    cpu = torch.device("cpu")
    movers = {OURS: to_device, "Lightning": move_data_to_device, "Accelerate": send_to_device}
    for kind, make in BATCHES.items():
        batch = make()
        figures = time_microseconds(
            {name: partial(move, batch, cpu) for name, move in movers.items()}
        )
        yield Result(f"to_device, {kind}", "µs", figures)

        inner = {"dataset": [batch] * 20, "batch_size": None, "collate_fn": keep_batch}
        loaders = {
            OURS: LoaderAndCollation(DataLoader(**inner), keep_batch, cpu),
            "Accelerate": DataLoaderShard(**inner, device=cpu),
        }
        figures = time_microseconds(
            {n: partial(drain, one) for n, one in loaders.items()}, calls=20
        )
        yield Result(f"LoaderAndCollation over a DataLoader, {kind}", "µs a batch", figures)


def keep_batch(batch):
    return batch


def measure_merging():
    """Time the merging of batches, which has no peer."""
    merge = CollateBatchesAndSamples()
    for size in BATCH_SIZES:
        items = [
            {"crops": create_tensor(5, 8), "names": list("abcde"), "label": i} for i in range(size)
        ]
        figures = time_microseconds({OURS: partial(merge, default_collate(items))})
        name = f"CollateBatchesAndSamples, 5 samples an item, batch {size:,}"
        yield Result(name, "µs", figures)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, example):
        return {"logits": self.layers(example["x"])}


def compute_loss(outputs, example):
    return {"loss": nn.functional.cross_entropy(outputs["logits"], example["y"])}


def measure_wrappers():
    model, example = Network(), {"x": create_tensor(32, 16), "y": torch.arange(32) % 4}
    both = ModelAndLoss(model, compute_loss)
    figures = time_microseconds(
        {
            "bare": lambda: compute_loss(model(example), example),
            "ModelAndLoss": partial(both, example),
            "TracableModelAndLoss": partial(both.as_tracable(), example),
        }
    )
    bare = figures.pop("bare")
    for name, figure in figures.items():
        yield Result(f"{name}, cost over the bare calls", "µs", {OURS: figure - bare}, bound=10)

    def create_schedulers():
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        members = [ExponentialLR(optimizer, 0.99999) for _ in range(3)]
        optimizer.step()
        return members

    ours, peer = (
        ParameterSchedulerContainer(create_schedulers()),
        ChainedScheduler(create_schedulers()),
    )
    figures = time_microseconds({OURS: ours.step, "ChainedScheduler": peer.step})
    yield Result("ParameterSchedulerContainer, a step of 3 schedulers", "µs", figures)


def measure_importing():
    best = time_import_milliseconds("collation_facade", after="numpy, torch", rounds=2)
    yield Result("import collation_facade, after torch", "ms", {OURS: best}, bound=50)


if __name__ == "__main__":
    main(
        measure_collating,
        measure_collating_with_a_rule,
        measure_padding,
        measure_tensor_loader,
        measure_tensor_loader_at_scale,
        measure_moving,
        measure_merging,
        measure_wrappers,
        measure_importing,
    )
