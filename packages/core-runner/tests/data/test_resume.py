"""A resumed run equals an uninterrupted one, from any checkpoint."""

import itertools
import random
import shutil

import numpy as np
import pytest
import torch
import torchmetrics
from processes import run_on_ranks
from torch.optim import lr_scheduler
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import (
    HookCallback,
    SampleDataset,
    ShufflingLoader,
    Trace,
    assert_equal,
    call_at_step,
    create_batches,
    create_network,
    fit,
    stop_at,
)

from core_runner import CheckpointError, Runner

pytestmark = pytest.mark.filterwarnings(
    "ignore:This (process .* multi-threaded|DataLoader will create)",
    "ignore:'set_vital' is deprecated",
)
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


class Stream(data.IterableDataset):
    """Its order depends on global draws between batches, as a shuffle buffer's does."""

    def __iter__(self):
        samples, worker = SampleDataset(12, augment=True), data.get_worker_info()
        remaining = list(range(worker.id, 12, 2) if worker else range(12))
        while remaining:
            draw = random.randrange(99) + np.random.randint(99) + torch.randint(99, ())  # noqa: NPY002
            yield samples[remaining.pop(draw % len(remaining))]


class EagerStream(Stream):
    """It also draws, and reads its epoch, as soon as `iter` is called."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        shift = random.random() + self.epoch
        return (x | {"targets": x["targets"] + shift} for x in super().__iter__())


class OwnGeneratorSamples(SampleDataset):
    """It also draws from a generator of its own, and depends on the epoch."""

    def __init__(self, count):
        super().__init__(count, augment=True)
        self.transforms, self.epoch = [np.random.default_rng(3)], 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"targets": sample["targets"] + self.transforms[0].random() * self.epoch}


class LateShuffler:
    """Draws random numbers only after its first batch."""

    def __iter__(self):
        first, *remaining = create_batches(*[3] * 5)
        yield first
        while remaining:
            yield remaining.pop((random.randrange(99) + np.random.randint(99)) % len(remaining))  # noqa: NPY002


class Median(torchmetrics.CatMetric):
    def update(self, output, target):
        super().update(output.flatten())

    def compute(self):
        return super().compute().median()


def create_generator():
    return torch.Generator().manual_seed(5)


def create_shuffled_loader(kind=data.DataLoader, *, augment=True, **options):
    return kind(SampleDataset(14, augment=augment), 4, shuffle=True, **options)


LOADER_FACTORIES = {
    "list": lambda: list(data.DataLoader(SampleDataset(14), 4)),
    "shuffled": create_shuffled_loader,
    "own generator": lambda: create_shuffled_loader(generator=create_generator()),
    "sampler's generator": lambda: data.DataLoader(
        SampleDataset(14),
        4,
        sampler=data.WeightedRandomSampler([1] * 14, 14, generator=create_generator()),
    ),
    "workers": lambda: create_shuffled_loader(**WORKERS),
    "iterable": lambda: data.DataLoader(Stream(), 3),
    "iterable that draws late": LateShuffler,
    "iterable with workers": lambda: data.DataLoader(Stream(), 3, **WORKERS),
    "torchdata": lambda: create_shuffled_loader(StatefulDataLoader),
    "torchdata with a generator": lambda: create_shuffled_loader(
        StatefulDataLoader, generator=create_generator()
    ),
    "stateful": lambda: ShufflingLoader(14, 4),
    "the global generator": lambda: data.DataLoader(
        SampleDataset(14), 20, sampler=data.RandomSampler(range(14), True, 80, torch.manual_seed(0))
    ),
    "dataset's generator": lambda: data.DataLoader(OwnGeneratorSamples(14), 4, shuffle=True),
    "persistent workers": lambda: data.DataLoader(
        OwnGeneratorSamples(14), 4, shuffle=True, persistent_workers=True, **WORKERS
    ),
    "iterable with persistent workers": lambda: data.DataLoader(
        EagerStream(), 3, persistent_workers=True, **WORKERS
    ),
    "torchdata with workers": lambda: create_shuffled_loader(StatefulDataLoader, **WORKERS),
}


def create_saving_callback():
    return HookCallback(batch_end=Runner.request_checkpoint, loader_end=Runner.request_checkpoint)


def run_training(make_loader, logdir, *callbacks, valid=None, **options):
    """Train with every kind of state, and return the results that a resume must reproduce."""
    model, trace = create_network(), Trace()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    runner = fit(
        {"train": make_loader(), "valid": (valid or make_loader)()},
        model=model,
        optimizer=optimizer,
        scheduler=[
            lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 20)),
            lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
        ],
        scheduler_interval="step",
        metrics={"error": torch.sub, "median": Median()},
        callbacks=[trace, HookCallback(batch_end=draw), *callbacks],
        logdir=logdir,
        **{"num_epochs": 2, "keep_checkpoints": 99, "log_steps": 3, **options},
    )
    tensors = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict()["state"],
        "best": torch.load(logdir / "checkpoints/model.best.pth", weights_only=True),
    }
    return tensors, (trace.events, runner.epoch_metrics, (logdir / "metrics.csv").read_text())


def draw(runner):
    runner.batch_metrics["draw"] = random.gauss(0, 1) + np.random.randn()  # noqa: NPY002


def assert_same(actual, expected):
    assert actual[1] == expected[1]
    assert_equal(actual[0], expected[0])


def check_every_checkpoint(make_loader, directory, *callbacks, **options):
    expected = run_training(make_loader, directory / "unbroken", *callbacks, **options)
    saving = run_training(
        make_loader, directory / "saving", *callbacks, create_saving_callback(), **options
    )
    assert_same(saving, expected)
    checkpoints = sorted((directory / "saving/checkpoints").glob("*.pt"))
    assert len(checkpoints) >= 10
    for path in checkpoints:
        logdir = directory / path.stem
        logdir.mkdir()
        shutil.copy(directory / "saving/metrics.csv", logdir)  # It has later rows, as after a kill.
        assert_same(run_training(make_loader, logdir, *callbacks, resume=path, **options), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOADER_FACTORIES)
def test_resume_from_every_batch_is_exact(kind, tmp_path):
    valid = (lambda: create_batches(4)) if "workers" in kind else None
    check_every_checkpoint(LOADER_FACTORIES[kind], tmp_path, valid=valid)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["own generator", "torchdata", "stateful"])
def test_resume_with_accumulation_and_requested_evaluations_is_exact(kind, tmp_path):
    schedule = HookCallback(
        epoch_start=lambda runner: runner.skip_loader("valid"),
        step_end=lambda runner: runner.step != 2 and runner.request_evaluation("valid"),
    )
    check_every_checkpoint(LOADER_FACTORIES[kind], tmp_path, schedule, accumulate=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [data.DataLoader, StatefulDataLoader])
def test_resume_with_shared_generator_is_exact(kind, tmp_path):
    def make_loader():
        """Each run creates its training loader first."""
        generators.append(create_generator())
        return create_shuffled_loader(kind, generator=generators[-1])

    def valid():
        return create_shuffled_loader(kind, generator=generators[-1])

    generators = []
    requester = HookCallback(
        step_end=lambda runner: runner.step == 2 and runner.request_evaluation("valid")
    )
    check_every_checkpoint(make_loader, tmp_path, requester, valid=valid)
    without_requests, with_requests = (
        fit({"train": make_loader(), "valid": valid()}, callbacks=callbacks, num_epochs=2).model
        for callbacks in ([], [requester])
    )
    assert_equal(without_requests.state_dict(), with_requests.state_dict())


@pytest.mark.parametrize("loads", [9, 14, 23])
@pytest.mark.parametrize(
    "kind",
    ["own generator", "dataset's generator", "iterable", "torchdata", "the global generator"],
)
def test_resume_after_loader_error_is_exact(kind, loads, tmp_path, monkeypatch):
    def load(samples, index, original=SampleDataset.__getitem__):
        sample = original(samples, index)
        if next(count) == loads * (6 if "global" in kind else 1):
            raise ConnectionError
        return sample

    def run(*callbacks, **options):
        model, loader = create_network(), LOADER_FACTORIES[kind]()
        fit(loader, model=model, callbacks=callbacks, num_epochs=2, accumulate=2, **options)
        return model.state_dict()

    expected, count = run(), itertools.count()
    monkeypatch.setattr(SampleDataset, "__getitem__", load)
    with pytest.raises(ConnectionError):
        run(call_at_step(3, Runner.request_checkpoint), logdir=tmp_path)
    assert (tmp_path / "checkpoints/last").exists()
    assert_equal(run(logdir=tmp_path, resume="auto"), expected)


def test_step_draws_are_independent_of_loader():
    """Python and NumPy generate Gaussians in pairs, and cache the second for the next call."""

    def collect_draws(loader):
        def record_draws(runner):
            drawn.append((random.gauss(0, 1), np.random.randn(), torch.rand(()).item()))  # noqa: NPY002

        drawn = []
        fit(loader, callbacks=[HookCallback(batch_end=record_draws)], num_epochs=2)
        return drawn

    assert collect_draws(LateShuffler()) == collect_draws(create_batches(*[3] * 5))


@pytest.mark.slow
def test_resume_with_loss_scale_is_exact(tmp_path):
    check_every_checkpoint(LOADER_FACTORIES["list"], tmp_path, precision="fp16", num_epochs=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shuffled", "iterable", "torchdata", "stateful"])
def test_repeated_resumes_are_exact(kind, tmp_path):
    for step in range(1, 9):
        if step % 2:
            run_training(LOADER_FACTORIES[kind], tmp_path / "a", resume="auto", max_steps=step)
        else:
            run_training(LOADER_FACTORIES[kind], tmp_path / "a", stop_at(step), resume="auto")
    actual = run_training(LOADER_FACTORIES[kind], tmp_path / "a", resume="auto")
    assert_same(actual, run_training(LOADER_FACTORIES[kind], tmp_path / "b"))


def train_two_epochs(logdir, stop):
    steps = []
    callbacks = [stop_at(stop), HookCallback(step_end=lambda runner: steps.append(runner.step))]
    loader = data.DataLoader(SampleDataset(20, augment=True), 2, shuffle=True)
    options = {"logdir": logdir, "resume": "auto", "num_epochs": 2}
    return fit(
        loader, model=create_network(), callbacks=callbacks, **options
    ).model.state_dict(), steps


@pytest.mark.slow
def test_resume_in_new_process_is_exact(tmp_path):
    train_two_epochs(tmp_path / "a", 3)
    [(weights, steps)] = run_on_ranks(0, train_two_epochs, tmp_path / "a", None)
    assert len(steps) == 17
    assert_equal(weights, train_two_epochs(tmp_path / "b", None)[0])


def test_num_epochs_includes_completed_epochs(tmp_path):
    fit(num_epochs=3, logdir=tmp_path)
    for expected in ([4, 5], []):
        epochs = []
        recorder = HookCallback(
            epoch_start=lambda runner, epochs=epochs: epochs.append(runner.epoch)
        )
        fit(num_epochs=5, logdir=tmp_path, resume="auto", callbacks=[recorder])
        assert epochs == expected


def test_resume_after_stop_continues_epoch(tmp_path):
    options = {"num_epochs": 2, "logdir": tmp_path, "resume": "auto"}
    first, trace = fit(create_batches(*[2] * 8), callbacks=[stop_at(4)], **options), Trace()
    second = fit(create_batches(*[2] * 8), callbacks=[trace], **options)
    assert (trace.events[0], second.step) == (("step_end", 1, 5, "train"), 16)
    assert second.elapsed > first.elapsed


def test_stateful_loader_is_not_replayed(tmp_path):
    fit(ShufflingLoader(40, 4), max_steps=8, logdir=tmp_path)
    loader = ShufflingLoader(40, 4)
    fit(loader, logdir=tmp_path, resume="auto")
    assert loader.delivered == 2


def test_resume_restores_module_modes_set_by_hook(tmp_path):
    freeze = HookCallback(loader_start=lambda runner: runner.model[1].eval())
    fit(model=create_network(), callbacks=[freeze], max_steps=2, logdir=tmp_path)
    runner = fit(model=create_network(), callbacks=[freeze], logdir=tmp_path, resume="auto")
    assert runner.model[1].num_batches_tracked == 0


def test_resume_restores_parameters_unfrozen_by_hook(tmp_path):
    def run(**options):
        model = create_network()
        model[0].requires_grad_(False)
        unfreeze = HookCallback(
            epoch_start=lambda runner: runner.epoch == 2 and model.requires_grad_()
        )
        return fit(model=model, callbacks=[unfreeze], num_epochs=3, **options).model.state_dict()

    run(logdir=tmp_path, max_steps=6)
    assert_equal(run(logdir=tmp_path, resume="auto"), run())


def test_resume_restores_parameter_groups_added_by_hook(tmp_path):
    def run(**options):
        def add(runner):
            if runner.epoch == 2:
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})

        model = create_network()
        optimizer = torch.optim.Adam(model[3].parameters())
        callbacks = [HookCallback(epoch_start=add)]
        fit(model=model, optimizer=optimizer, callbacks=callbacks, num_epochs=3, **options)
        return model.state_dict()

    for step in (6, 9):
        run(logdir=tmp_path, resume="auto", max_steps=step)
    assert_equal(run(logdir=tmp_path, resume="auto"), run())


def test_resume_restores_parameters_outside_model(tmp_path):
    def run(size=1, **options):
        def criterion(output, target):
            return (output * scale - target).square().mean()

        model, scale = create_network(), torch.ones(size, requires_grad=True)
        optimizer = torch.optim.Adam([*model.parameters(), scale])
        fit(model=model, criterion=criterion, optimizer=optimizer, **options)
        return model.state_dict(), scale

    run(logdir=tmp_path, max_steps=2)
    assert_equal(run(logdir=tmp_path, resume="auto"), run())
    with pytest.raises(CheckpointError, match=r"shapes \[\(1,\)\] and now have \[\(2,\)\]"):
        run(2, logdir=tmp_path, resume="auto")


def test_stream_with_unsaved_randomness_raises(tmp_path):
    class Unseeded:
        def __iter__(self):
            return iter(create_batches(4, 4, seed=next(seeds)))

    seeds = iter([1, 2])
    fit(Unseeded(), max_steps=1, logdir=tmp_path)
    with pytest.raises(CheckpointError, match=r"another batch.*set_epoch.*restart_loaders"):
        fit(Unseeded(), logdir=tmp_path, resume="auto")
