"""Resuming loaders without `state_dict`: skipping, verification, replay and errors."""

import functools
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from toys import HookCallback, SampleDataset, assert_equal, create_network, fit

from core_runner import CheckpointError

pytestmark = pytest.mark.filterwarnings(
    "ignore:This (process .* multi-threaded|DataLoader will create)",
)
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT_WORKERS = WORKERS | {"persistent_workers": True}


class LoadCounter(SampleDataset):
    def __init__(self, count):
        super().__init__(count, augment=True)
        self.loads = multiprocessing.Value("i")

    def __getitem__(self, index):
        with self.loads.get_lock():
            self.loads.value += 1
        return super().__getitem__(index)


class RandomScalingWrapper:
    """A wrapper that draws for each batch."""

    def __init__(self, loader):
        self.flattened = [loader]

    def __len__(self):
        return len(self.flattened[0])

    def __iter__(self):
        for batch in self.flattened[0]:
            yield batch | {"features": batch["features"] * torch.randint(1, 3, ()) / 2}


def train_weights(loader, **options):
    return fit(loader, model=create_network(), **options).model.state_dict()


@pytest.mark.parametrize(
    ("options", "wrap"), [({}, None), (WORKERS, None), ({}, RandomScalingWrapper)]
)
def test_late_resume_reloads_only_two_batches(options, wrap, tmp_path):
    def create_loader(samples):
        loader = data.DataLoader(samples, 8, shuffle=True, **options)
        return loader if wrap is None else wrap(loader)

    samples = LoadCounter(160)
    train_weights(create_loader(LoadCounter(160)), logdir=tmp_path, max_steps=18)
    assert_equal(
        train_weights(create_loader(samples), logdir=tmp_path, resume="auto"),
        train_weights(create_loader(LoadCounter(160))),
    )
    assert samples.loads.value <= 8 * (2 + 2)  # Two batches remain, and two are reloaded.


class BatchedSamples(SampleDataset):
    """Loads a list of indices, from a batching sampler or through `__getitems__`."""

    def __getitem__(self, indices):
        return data.default_collate(self.__getitems__(indices))

    def __getitems__(self, indices):
        return [SampleDataset.__getitem__(self, index) for index in indices]


class RandomBatchSampler:
    """A batch sampler with no length, which draws for every batch."""

    def __iter__(self):
        remaining = list(range(32))
        while remaining:
            yield [remaining.pop(random.randrange(len(remaining))) for _ in range(4)]


class OwnGeneratorSamples(SampleDataset):
    def __init__(self, count):
        super().__init__(count)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        return super().__getitem__(index) | {"targets": torch.tensor([self.rng.random()]).float()}


def create_batch_sampler(count):
    return data.BatchSampler(data.RandomSampler(range(count)), 4, drop_last=False)


LOADER_OPTIONS = {
    "__getitems__": lambda: {
        "dataset": BatchedSamples(32, augment=True),
        "batch_sampler": create_batch_sampler(32),
    },
    "batch_size=None": lambda: {
        "dataset": BatchedSamples(32),
        "batch_size": None,
        "sampler": create_batch_sampler(32),
    },
    "own batch sampler": lambda: {
        "dataset": SampleDataset(32, augment=True),
        "batch_sampler": RandomBatchSampler(),
    },
    "a subset of many datasets": lambda: {
        "dataset": data.Subset(
            data.ConcatDataset(OwnGeneratorSamples(1) for _ in range(101)), range(69, 101)
        ),
        "batch_sampler": create_batch_sampler(32),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, WORKERS], ids=["", "workers"])
@pytest.mark.parametrize("kind", LOADER_OPTIONS)
def test_skipping_indices_is_exact(kind, options, tmp_path):
    def run(**run_options):
        return train_weights(
            data.DataLoader(**LOADER_OPTIONS[kind](), **options), num_epochs=2, **run_options
        )

    run(logdir=tmp_path, max_steps=14)
    assert_equal(run(logdir=tmp_path, resume="auto"), run())


def test_ranks_with_equal_seeds_draw_differently_for_other_rows():
    class RandomSamples(SampleDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"draw": random.random()}

    def collect_draws(rank):
        seen, sampler = set(), data.DistributedSampler(range(8), 2, rank)
        loader = data.DataLoader(
            RandomSamples(8),
            2,
            sampler=sampler,
            generator=torch.Generator().manual_seed(0),
            **WORKERS,
        )
        recorder = HookCallback(batch_end=lambda runner: seen.update(runner.batch["draw"].tolist()))
        fit(loader, callbacks=[recorder])
        return seen

    assert len(collect_draws(0) | collect_draws(1)) == 8


def test_persistent_workers_are_reseeded_for_each_batch_and_epoch():
    class RandomSamples(SampleDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"draw": random.random(), "pid": os.getpid()}

    seen = []
    loader = data.DataLoader(RandomSamples(8), 2, persistent_workers=True, **WORKERS)
    fit(
        loader,
        callbacks=[HookCallback(batch_end=lambda runner: seen.append(runner.batch))],
        num_epochs=3,
    )
    collect_draws, pids = (
        torch.cat([batch[key] for batch in seen]).unique() for key in ("draw", "pid")
    )
    assert (len(collect_draws), len(pids)) == (24, 2)
    assert not {child.pid for child in multiprocessing.active_children()} & set(pids.tolist())


class CallCounter(SampleDataset):
    """Its rows depend on the number of earlier loads, which it does not declare as state."""

    def __init__(self, count):
        super().__init__(count, augment=True)
        self.calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index) | {"targets": torch.tensor([self.calls / 99])}


class StatefulCallCounter(CallCounter):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def create_two_epoch_run(create_dataset, **loader_options):
    def run(**options):
        loader = data.DataLoader(create_dataset(16), 2, shuffle=True, **loader_options)
        return train_weights(loader, num_epochs=2, clip_grad_norm=1, **options)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "step"),
    [({}, 2), ({}, 4), ({}, 7), (WORKERS, 5), (WORKERS, 14), (PERSISTENT_WORKERS, 5)],
)
def test_undeclared_counter_is_rebuilt_by_replay(options, step, tmp_path):
    run = create_two_epoch_run(CallCounter, **options)
    run(logdir=tmp_path, max_steps=step)
    assert_equal(run(logdir=tmp_path, resume="auto"), run())


@pytest.mark.parametrize("options", [{}, PERSISTENT_WORKERS])
@pytest.mark.parametrize("step", [9, 14])
def test_undeclared_counter_from_earlier_epoch_raises(options, step, tmp_path):
    run = create_two_epoch_run(CallCounter, **options)
    run(logdir=tmp_path, max_steps=step)
    with pytest.raises(CheckpointError, match=r"other values.*load_state_dict.*restart_loaders"):
        run(logdir=tmp_path, resume="auto")


class PeriodicCallCounter(CallCounter):
    """Its rows change only after every tenth load."""

    def __getitem__(self, index):
        return super().__getitem__(index) | {"targets": torch.tensor([self.calls // 10 / 9])}


@pytest.mark.parametrize("dataset_class", [CallCounter, PeriodicCallCounter])
@pytest.mark.parametrize("steps", [[8], [5, 8]])
def test_undeclared_counter_between_passes_raises_before_first_step(dataset_class, steps, tmp_path):
    run = functools.partial(create_two_epoch_run(dataset_class), logdir=tmp_path, resume="auto")
    for step in steps:
        run(max_steps=step)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"last delivered.*state_dict.*restart_loaders"):
            run(callbacks=[HookCallback(batch_start=pytest.fail)])
    run(restart_loaders=True)


def test_undeclared_counter_of_validation_loader_raises_before_first_step(tmp_path):
    def run(**options):
        loaders = {"train": SampleDataset(8), "valid": CallCounter(8)}
        loaders = {name: data.DataLoader(dataset, 2) for name, dataset in loaders.items()}
        fit(loaders, logdir=tmp_path, resume="auto", **options)

    run(num_epochs=1)
    with pytest.raises(CheckpointError, match="loader 'valid' reproduces its first batch"):
        run(num_epochs=2, callbacks=[HookCallback(batch_start=pytest.fail)])


@pytest.mark.parametrize("kind", ["same dataset object", "workers"])
def test_undeclared_counter_that_is_not_lost_resumes_exactly_between_passes(kind, tmp_path):
    dataset, options = CallCounter(16), WORKERS if kind == "workers" else {}
    run = create_two_epoch_run(lambda _: dataset, **options)
    run(logdir=tmp_path, max_steps=8)
    assert_equal(
        run(logdir=tmp_path, resume="auto"), create_two_epoch_run(CallCounter, **options)()
    )


class ScaledSamples(SampleDataset):
    def __init__(self, count, scale=1):
        super().__init__(count, augment=True)
        self.scale = scale

    def __getitem__(self, index):
        return super().__getitem__(index) | {"targets": torch.tensor([self.scale / 9])}


class EpochScaledSamples(ScaledSamples):
    def set_epoch(self, epoch):
        self.scale = epoch


@pytest.mark.parametrize("dataset_class", [ScaledSamples, EpochScaledSamples, OwnGeneratorSamples])
def test_resume_between_passes_is_exact_and_reloads_at_most_three_batches(dataset_class, tmp_path):
    def run(dataset, **options):
        callback = HookCallback(epoch_start=lambda runner: setattr(dataset, "scale", runner.epoch))
        loader = data.DataLoader(dataset, 2, shuffle=True)
        options |= {"callbacks": [callback], "clip_grad_norm": 1.0}  # Unclipped, it may diverge.
        return train_weights(loader, num_epochs=3, **options)

    run(dataset_class(16), logdir=tmp_path, max_steps=16)
    dataset = dataset_class(16)
    assert_equal(run(dataset, logdir=tmp_path, resume="auto"), run(dataset_class(16)))
    assert len(dataset.loaded) <= 16 + 3 * 2


@pytest.mark.parametrize("kind", ["edited transform", "unseeded augmentation"])
def test_other_values_in_every_batch_are_accepted_between_passes(kind, tmp_path):
    class Unseeded(ScaledSamples):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"noise": random.SystemRandom().random()}

    for epoch in (1, 2):
        dataset = ScaledSamples(16, epoch) if kind == "edited transform" else Unseeded(16)
        runner = fit(data.DataLoader(dataset, 2), num_epochs=epoch, logdir=tmp_path, resume="auto")
    assert (runner.step, runner.resumed_from is None) == (16, False)


@pytest.mark.parametrize(("options", "step"), [({}, 2), ({}, 8), ({}, 14), (WORKERS, 14)])
def test_dataset_state_dict_resumes_exactly(options, step, tmp_path):
    def create_dataset(count):
        halves = [StatefulCallCounter(count // 2) for _ in range(2)]
        return data.Subset(data.ConcatDataset(halves), range(count))

    run = create_two_epoch_run(create_dataset, **options)
    run(logdir=tmp_path, max_steps=step)
    assert_equal(run(logdir=tmp_path, resume="auto"), run())


def test_dataset_state_dict_of_validation_loader_resumes_exactly(tmp_path):
    def run(logdir, **options):
        loaders = {name: data.DataLoader(StatefulCallCounter(8), 2) for name in ("train", "valid")}
        return fit(loaders, num_epochs=2, logdir=tmp_path / logdir, **options).epoch_metrics

    run("resumed", max_steps=6)
    assert run("resumed", resume="auto") == run("expected")


@pytest.mark.parametrize("step", [5, 8])
def test_dataset_state_dict_in_persistent_workers_raises(step, tmp_path):
    run = create_two_epoch_run(StatefulCallCounter, **PERSISTENT_WORKERS)
    run(logdir=tmp_path, max_steps=step)
    with pytest.raises(CheckpointError, match="persistent_workers=False"):
        run(logdir=tmp_path, resume="auto")


def test_unseeded_augmentation_raises_until_dataset_declares_empty_state(tmp_path):
    class Unseeded(SampleDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"noise": random.SystemRandom().random()}

    class Declared(Unseeded):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    run = create_two_epoch_run(Unseeded)
    run(logdir=tmp_path, max_steps=5)
    with pytest.raises(CheckpointError, match="empty state_dict"):
        run(logdir=tmp_path, resume="auto")
    assert_equal(create_two_epoch_run(Declared)(logdir=tmp_path, resume="auto"), run())


def test_resume_with_statistics_counter_reloads_two_batches_and_never_assigns_it(tmp_path):
    class Statistics(SampleDataset):
        calls = 0

        def __getitem__(self, index):
            assert self.calls == len(self.loaded)
            self.calls += 1
            return super().__getitem__(index)

    fit(data.DataLoader(Statistics(80), 2), logdir=tmp_path, max_steps=39)
    fit(data.DataLoader(samples := Statistics(80), 2), logdir=tmp_path, resume="auto")
    assert samples.loaded[-6:] == [0, 1, 76, 77, 78, 79]
    assert samples.calls <= 6


def test_step_that_modifies_batch_in_place_resumes_exactly(tmp_path):
    callbacks = [HookCallback(batch_end=lambda runner: runner.batch["features"].zero_())]
    run = create_two_epoch_run(SampleDataset)
    run(logdir=tmp_path, max_steps=6, callbacks=callbacks)
    assert_equal(run(logdir=tmp_path, resume="auto", callbacks=callbacks), run())


def test_resume_with_in_order_false_raises_in_mid_pass(tmp_path):
    def run(**options):
        loader = data.DataLoader(SampleDataset(8), 2, in_order=False, **WORKERS)
        return fit(loader, logdir=tmp_path, resume="auto", **options)

    run(max_steps=4)
    run(max_steps=6)  # A resume between passes cannot lose a row.
    with pytest.raises(CheckpointError, match=r"in_order=False.*restart_loaders"):
        run(max_steps=8)


def test_sampler_that_shuffles_in_place_raises(tmp_path):
    class InPlaceShuffler(list):
        def __iter__(self):
            random.shuffle(self)
            return super().__iter__()

    def run(**options):
        loader = data.DataLoader(SampleDataset(40), 4, sampler=InPlaceShuffler(range(40)))
        fit(loader, logdir=tmp_path, resume="auto", num_epochs=2, **options)

    run(max_steps=15)
    with pytest.raises(CheckpointError, match=r"has another order.*shuffle only copies"):
        run()


class RowStream(data.IterableDataset):
    def __init__(self, indices):
        self.indices, self.samples = indices, SampleDataset(16)

    def __iter__(self):
        return (self.samples[index] for index in self.indices)


@pytest.mark.parametrize("count", [4, 16])
def test_unsharded_stream_in_workers_raises(count):
    before = set(multiprocessing.active_children())
    with pytest.raises(
        ValueError, match=r"each of the 2 workers of loader 'train'.*get_worker_info"
    ):
        fit(data.DataLoader(RowStream(range(count)), 2, **WORKERS))
    assert set(multiprocessing.active_children()) <= before


def test_constant_stream_in_workers_is_accepted():
    assert fit(data.DataLoader(RowStream([0] * 8), 2, **WORKERS)).step == 8


def test_persistent_workers_with_equal_seeds_keep_equal_seeds():
    class ShardedStream(RowStream):
        def __iter__(self):
            order = random.sample(self.indices, len(self.indices))
            yield from (self.samples[index] for index in order[data.get_worker_info().id :: 2])

    ids = []
    options = {"persistent_workers": True, "worker_init_fn": lambda _: random.seed(0), **WORKERS}
    recorder = HookCallback(batch_end=lambda runner: ids.extend(runner.batch["id"].tolist()))
    fit(data.DataLoader(ShardedStream(range(16)), 2, **options), callbacks=[recorder], num_epochs=2)
    assert sorted(ids[:16]) == sorted(ids[16:]) == list(range(16))
    assert ids[:16] != ids[16:]


@pytest.mark.parametrize("source", ["attribute", "the loader's generator"])
def test_persistent_streams_keep_order_shared_by_ranks(source):
    class ShardedStream(RowStream):
        def __iter__(self):
            order = (self.rng or random).sample(range(16), 16)
            yield from (self.samples[index] for index in order[self.indices])

    def collect_ids(rank):
        stream, seen = ShardedStream(slice(rank, None, 2)), []
        stream.rng = random.Random(0) if source == "attribute" else None
        generator = None if source == "attribute" else torch.Generator().manual_seed(0)
        options = WORKERS | {"num_workers": 1, "persistent_workers": True, "generator": generator}
        recorder = HookCallback(batch_end=lambda runner: seen.extend(runner.batch["id"].tolist()))
        # Each rank's global generators have a seed of their own.
        fit(data.DataLoader(stream, 2, **options), callbacks=[recorder], num_epochs=2, seed=rank)
        return seen

    first, second = collect_ids(0), collect_ids(1)
    assert sorted(first[:8] + second[:8]) == sorted(first[8:] + second[8:]) == list(range(16))
    assert first[:8] != first[8:]
