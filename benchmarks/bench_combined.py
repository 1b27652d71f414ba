"""`CombinedLoader` beside Lightning's, and what the periodic callbacks cost."""

import gc
import warnings
from collections import deque
from functools import partial
from itertools import islice
from types import SimpleNamespace

import torch
from lightning.pytorch.utilities import CombinedLoader as LightningLoader
from torch.utils.data import DataLoader, TensorDataset

from callbacks_periodic import Every, PeriodicCallback, PeriodicLoaderCallback
from harness import OURS, Result, main, time_contenders, time_import_milliseconds
from loaders_combined import CombinedLoader

SIDE_BY_SIDE = ("min_size", "max_size_cycle", "max_size")
SHARED = (*SIDE_BY_SIDE, "sequential")
NEGLIGIBLE = (
    50  # The tolerated extra microseconds per batch, which are negligible in a training step.
)

warnings.filterwarnings("ignore", message=".*LeafSpec")


class Stream:
    """An iterable that is not a list and has negligible cost."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class GeneratorSource(Stream):
    """May draw random numbers, so each batch is generated under an isolated RNG state."""

    def __iter__(self):
        yield from range(self.length)


def drain(loader, passes=1):
    for _ in range(passes):
        for _batch, _batch_idx, _dataloader_idx in loader:
            pass


def compare_with_lightning(name, iterables, mode, *, passes=1):
    loaders = {OURS: CombinedLoader(iterables, mode), "Lightning": LightningLoader(iterables, mode)}
    batches = sum(1 for _ in loaders[OURS]) * passes
    seconds = time_contenders(
        {who: partial(drain, x, passes) for who, x in loaders.items()}, rounds=5
    )
    figures = {who: time / batches * 1e6 for who, time in seconds.items()}
    return Result(f"{mode}, {name}", "µs a batch", figures, bound=figures["Lightning"] + NEGLIGIBLE)


def create_three_children(make, length):
    return {"a": make(length), "b": make(length // 2), "c": make(length * 3 // 4)}


def as_list(length):
    return list(range(length))


def measure_side_by_side():
    deep = {
        f"task{i}": {"views": [range(500 + i), range(900)], "pair": (range(700), range(800))}
        for i in range(25)
    }
    for mode in SIDE_BY_SIDE:
        compare = partial(compare_with_lightning, mode=mode)
        yield compare("a dict of 3 lists", create_three_children(as_list, 20_000))
        yield compare("a dict of 3 streams", create_three_children(Stream, 20_000))
        yield compare("a dict of 3 generators", create_three_children(GeneratorSource, 1_000))
        yield compare("100 children, 3 levels deep", deep)
    short = {"short": [1, 2], "long": range(20_000)}
    yield compare_with_lightning("a child of 2 batches", short, "max_size_cycle")


def measure_one_at_a_time():
    wide = [range(100)] * 1000
    for name, iterables in [
        ("3 lists", create_three_children(as_list, 50_000)),
        ("1,000 children", wide),
    ]:
        yield compare_with_lightning(name, iterables, "sequential")

    children = create_three_children(as_list, 50_000)
    for name, loader in [
        ("3 lists", CombinedLoader(children, "weighted")),
        ("3 lists, num_batches", CombinedLoader(children, "weighted", num_batches=100_000)),
        ("1,000 children", CombinedLoader(wide, "weighted")),
    ]:
        seconds = time_contenders({OURS: partial(drain, loader)})
        yield Result(f"weighted, {name}", "µs a batch", {OURS: seconds[OURS] / len(loader) * 1e6})


def measure_short_passes():
    for mode in SHARED:
        yield compare_with_lightning(
            "passes over 3 lists of 8 to 16", create_three_children(as_list, 16), mode, passes=500
        )


def measure_reopening():
    """Time a short non-list child, which is reopened reproducibly in each cycle."""
    for name, child in [
        ("a stream", Stream(10)),
        ("a shuffled DataLoader", DataLoader(range(320), 32, shuffle=True)),
    ]:
        name = f"reopening {name} every 10 batches"
        yield compare_with_lightning(name, [child, range(3000)], "max_size_cycle")


def measure_data_loaders():
    """Time `DataLoader` children. They dominate the time, so the target is a tie."""
    for batch_size, length in [(1, 400), (32, 120), (8192, 2)]:

        def create_shuffled_loader(batches, batch_size=batch_size):
            rows = TensorDataset(torch.zeros(batches * batch_size, 16))
            return DataLoader(rows, batch_size, shuffle=True)

        for mode in ("max_size_cycle", "sequential"):
            name = f"3 shuffled DataLoaders, batch {batch_size:,}"
            yield compare_with_lightning(
                name, create_three_children(create_shuffled_loader, length), mode
            )


def measure_state():
    for name, children in [
        ("3", create_three_children(as_list, 10**6)),
        ("1,000", [range(10**6)] * 1000),
    ]:
        loader = CombinedLoader(children, "max_size_cycle")
        next(iter(loader))

        def save_and_resume(loader=loader):
            loader.load_state_dict(loader.state_dict())
            next(iter(loader))

        seconds = time_contenders({OURS: save_and_resume})
        yield Result(f"save and resume, {name} lists", "ms", {OURS: seconds[OURS] * 1e3})


class Augmented(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.rand(16)


def measure_late_resume():
    """Time a resume that skips indices of a map-style child, as torchdata's loader does."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows = Augmented(torch.zeros(200_000, 16))
    makers = {
        OURS: lambda: CombinedLoader(DataLoader(rows, 64, shuffle=True)),
        "StatefulDataLoader": lambda: StatefulDataLoader(rows, 64, shuffle=True),
    }

    def resume(make, state):
        loader = make()
        loader.load_state_dict(state)
        next(iter(loader))

    for done in (10, 3000):
        contenders = {}
        for who, make in makers.items():
            loader = make()
            deque(islice(loader, done), maxlen=0)
            contenders[who] = partial(resume, make, loader.state_dict())
        figures = {who: time * 1e3 for who, time in time_contenders(contenders).items()}
        yield Result(f"resume a DataLoader at batch {done:,} of 3,125", "ms", figures, bound=50)


def measure_periodic():
    """Time `on_step_end` against Ignite's event filter for a handler with `every`."""
    from ignite.engine import Engine, Events

    steps = 100_000
    engine = Engine(lambda *_: None)
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=1000), lambda: None)
    runner = SimpleNamespace(step=0, elapsed=0.0, request_evaluation=lambda name: None)

    def run_ours(callback):
        hook = callback.on_step_end
        for runner.step in range(1, steps + 1):
            hook(runner)

    def run_ignite():
        for engine.state.iteration in range(1, steps + 1):
            engine.fire_event(Events.ITERATION_COMPLETED)

    callbacks = {
        "PeriodicCallback, steps": PeriodicCallback(id, Every(steps=1000)),
        "PeriodicCallback, seconds": PeriodicCallback(id, Every(seconds=60)),
        "PeriodicLoaderCallback, steps": PeriodicLoaderCallback("v", "loss", v=Every(steps=1000)),
    }
    seconds = time_contenders(
        {name: partial(run_ours, x) for name, x in callbacks.items()} | {"Ignite": run_ignite}
    )
    for name in callbacks:
        figures = {OURS: seconds[name] / steps * 1e6, "Ignite": seconds["Ignite"] / steps * 1e6}
        yield Result(name, "µs a step", figures)


def measure_imports():
    figures = {
        OURS: time_import_milliseconds("loaders_combined"),
        "Lightning": time_import_milliseconds("lightning.pytorch.utilities.combined_loader"),
    }
    yield Result("import loaders_combined, after torch", "ms", figures)
    alone = time_import_milliseconds("callbacks_periodic", after="sys")
    yield Result("import callbacks_periodic", "ms", {OURS: alone})


if __name__ == "__main__":
    gc.freeze()  # Otherwise each garbage collection would traverse the peers' modules.
    main(
        measure_side_by_side,
        measure_one_at_a_time,
        measure_short_passes,
        measure_reopening,
        measure_data_loaders,
        measure_state,
        measure_late_resume,
        measure_periodic,
        measure_imports,
    )
