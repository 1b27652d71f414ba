"""core-runner beside a bare loop, Ignite, Lightning and Accelerate, on one thread.

The network is tiny (16-32-4), so that what is measured is the frameworks' own cost. Ours
averages the loss over the pass in every row; the peers are not asked to.
"""

import functools
import logging
import os
import tempfile
import time
import warnings
import zipfile
from pathlib import Path

import lightning
import torch
from accelerate import Accelerator
from ignite.engine import Engine, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver
from ignite.metrics import Accuracy, Loss
from torch import nn

from core_runner import SupervisedRunner
from harness import DATA, OURS, Result, main, time_contenders, time_import_milliseconds

BARE = "bare loop"
CRITERION = nn.CrossEntropyLoss()


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def create_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def create_batches(count, rows):
    distinct = [(torch.randn(rows, 16), torch.randint(4, (rows,))) for _ in range(50)]
    return [distinct[index % 50] for index in range(count)]


def create_temporary_directory():
    DATA.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=DATA)


class Lit(lightning.LightningModule):
    def __init__(self, model, make_optimizer=create_optimizer):
        super().__init__()
        self.model, self.make_optimizer = model, make_optimizer

    def training_step(self, batch, _):
        return CRITERION(self.model(batch[0]), batch[1])

    def validation_step(self, batch, _):
        output = self.model(batch[0])
        metrics = {
            "loss": CRITERION(output, batch[1]),
            "accuracy": (output.argmax(1) == batch[1]).float().mean(),
        }
        self.log_dict(metrics, batch_size=len(output))

    def predict_step(self, batch, _):
        return self.model(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self)


class Batches:
    """Wraps a list, which Lightning would interpret as a list of loaders."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)

    def __len__(self):
        return len(self.data)


def create_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = options or {"enable_checkpointing": False, **quiet}
    return lightning.Trainer(accelerator="cpu", max_epochs=1, **options)


def train_bare(data):
    model = build_network()
    optimizer = create_optimizer(model)
    for features, targets in data:
        optimizer.zero_grad()
        CRITERION(model(features), targets).backward()
        optimizer.step()


def train_ours(data, **options):
    model = build_network()
    SupervisedRunner(model, "cpu").train(
        loaders={"train": data},
        criterion=CRITERION,
        optimizer=create_optimizer(model),
        verbose=False,
        **options,
    )


def train_ours_with_logdir(data):
    with create_temporary_directory() as logdir:
        train_ours(data, logdir=logdir)


def train_ignite(data):
    model = build_network()
    create_supervised_trainer(model, create_optimizer(model), CRITERION).run(data)


def train_ignite_by_hand(data):
    model = build_network()
    optimizer = create_optimizer(model)

    def step(_, batch):
        optimizer.zero_grad()
        loss = CRITERION(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss.item()

    Engine(step).run(data)


def train_lightning(data):
    create_trainer(barebones=True).fit(Lit(build_network()), Batches(data))


def train_accelerate(data):
    accelerator, model = Accelerator(cpu=True), build_network()
    model, optimizer = accelerator.prepare(model, create_optimizer(model))
    for features, targets in data:
        optimizer.zero_grad()
        accelerator.backward(CRITERION(model(features), targets))
        optimizer.step()


def time_microseconds(contenders, data, rounds):
    runs = {name: functools.partial(run, data) for name, run in contenders.items()}
    return {
        name: best / len(data) * 1e6 for name, best in time_contenders(runs, rounds=rounds).items()
    }


def measure_training():
    peers = {
        "Ignite": train_ignite,
        "Ignite, own step": train_ignite_by_hand,
        "Lightning": train_lightning,
        "Accelerate": train_accelerate,
    }
    ours = {OURS: train_ours, "logdir": train_ours_with_logdir}
    times = time_microseconds(
        {BARE: train_bare, **ours, **peers}, create_batches(3000, 32), rounds=5
    )
    yield Result("Training step, batch 32, bare loop alone", "µs", {OURS: times[BARE]})
    for name, label in [(OURS, ""), ("logdir", ", with a logdir")]:
        figures = {OURS: times[name]} | {peer: times[peer] for peer in peers}
        yield Result(f"Training step, batch 32{label}", "µs", figures)
        yield report_overhead(f"Cost a step over the bare loop{label}", times[name], times)


def report_overhead(title, ours, times):
    """Report the overhead over the bare loop. It can be negative, so no ratio is used."""
    bare = times[BARE]
    return Result(title, "µs", {OURS: ours - bare})


class Stream(Batches):
    """May draw random numbers, unlike a list, so the runner isolates its RNG state."""

    def __iter__(self):
        yield from self.data


def measure_plain_iterable():
    contenders = {BARE: train_bare, OURS: train_ours, "Ignite": train_ignite}
    times = time_microseconds(contenders, Stream(create_batches(3000, 32)), rounds=5)
    figures = {name: times[name] for name in (OURS, "Ignite")}
    yield Result("Training step, batch 32, from a generator", "µs", figures)
    yield report_overhead("Cost a step over the bare loop, from a generator", times[OURS], times)


def measure_batch_sizes():
    contenders = {OURS: train_ours, "Ignite": train_ignite, "Lightning": train_lightning}
    contenders["Accelerate"] = train_accelerate
    for rows, count in [(1, 1500), (8192, 150)]:
        times = time_microseconds(contenders, create_batches(count, rows), rounds=5)
        yield Result(f"Training step, batch {rows:,}", "µs", times)


def measure_evaluation():
    model = build_network()
    contenders = {
        OURS: lambda data: SupervisedRunner(model, "cpu").evaluate_loader(
            data, criterion=CRITERION, metrics={"accuracy": lambda x, y: x.argmax(1) == y}
        ),
        "Ignite": lambda data: create_supervised_evaluator(
            model, {"loss": Loss(CRITERION), "accuracy": Accuracy()}
        ).run(data),
        "Lightning": lambda data: create_trainer().validate(
            Lit(model), Batches(data), verbose=False
        ),
    }
    for rows, count in [(1, 1500), (32, 1500), (8192, 150)]:
        times = time_microseconds(contenders, create_batches(count, rows), rounds=5)
        yield Result(f"Evaluating loss and accuracy, batch {rows:,}", "µs", times)


def measure_prediction():
    model = build_network()

    def predict_with_ours(data):
        for _ in SupervisedRunner(model, "cpu").predict_loader(loader=data):
            pass

    def predict_single_batches(data):
        runner = SupervisedRunner(model, "cpu")
        for batch in data:
            runner.predict_batch(batch)

    def predict_single_batches_with_ignite(data):
        evaluator = create_supervised_evaluator(model)
        for batch in data:
            evaluator.run([batch])

    contenders = {
        OURS: predict_with_ours,
        "Ignite": lambda data: create_supervised_evaluator(model).run(data),
        "Lightning": lambda data: create_trainer(barebones=True).predict(
            Lit(model), Batches(data), return_predictions=False
        ),
    }
    for rows, count in [(1, 2000), (32, 2000), (8192, 200)]:
        times = time_microseconds(contenders, create_batches(count, rows), rounds=5)
        yield Result(f"Predicting over a loader, batch {rows:,}", "µs", times)
    contenders = {OURS: predict_single_batches, "Ignite": predict_single_batches_with_ignite}
    yield Result(
        "Predicting one batch of 32",
        "µs",
        time_microseconds(contenders, create_batches(1000, 32), 3),
    )


class Stopwatch:
    """Times the checkpoint after step 1, and a resume up to its first hook."""

    def __init__(self):
        self.marks = [time.perf_counter()]

    def mark(self, _):
        self.marks.append(time.perf_counter())

    on_experiment_start = on_epoch_end = on_experiment_end = mark


def time_call(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def time_our_checkpoint(model, optimizer, directory):
    def run():
        watch = Stopwatch()
        SupervisedRunner(model, "cpu").train(
            loaders={"train": create_batches(1, 2)},
            criterion=CRITERION,
            optimizer=optimizer,
            callbacks=[watch],
            logdir=directory,
            resume="auto",
            verbose=False,
        )
        return watch.marks

    saving, loading = run(), run()
    return saving[3] - saving[2], loading[1] - loading[0]


def time_ignite_checkpoint(model, optimizer, directory):
    objects = {"model": model, "optimizer": optimizer}
    handler = Checkpoint(objects, DiskSaver(directory))
    saving = time_call(handler, Engine(print))
    return saving, time_call(Checkpoint.load_objects, objects, handler.last_checkpoint)


def time_lightning_checkpoint(model, optimizer, directory):
    module, data, path = (
        Lit(model, lambda _: optimizer),
        Batches(create_batches(1, 2)),
        directory / "last",
    )
    first = create_trainer()
    first.fit(module, data)
    return time_call(first.save_checkpoint, path), time_call(
        create_trainer().fit, module, data, ckpt_path=path
    )


def time_accelerate_checkpoint(model, optimizer, directory):
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(model, optimizer)
    return time_call(accelerator.save_state, directory), time_call(
        accelerator.load_state, directory
    )


def flush(directory):
    for path in [*directory.iterdir(), directory]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def verify(directory):
    """Verify the checksums. Accelerate's weight files have none and are skipped."""
    for path in filter(zipfile.is_zipfile, directory.iterdir()):
        with zipfile.ZipFile(path) as archive:
            archive.testzip()


def time_checkpoints(name, run, model, optimizer):
    with create_temporary_directory() as scratched:
        directory = Path(scratched)
        saving, loading = run(model, optimizer, directory)
        flushing = 0 if name == OURS else time_call(flush, directory)
        verifying = 0 if name == OURS else time_call(verify, directory)
    return saving, loading, saving + flushing, loading + verifying


def measure_checkpoints():
    """Time saves and loads. By default, only ours flushes to disk and verifies checksums."""
    contenders = {
        OURS: time_our_checkpoint,
        "Ignite": time_ignite_checkpoint,
        "Lightning": time_lightning_checkpoint,
        "Accelerate": time_accelerate_checkpoint,
    }
    titles = [
        "Saving a checkpoint of {}",
        "Loading a checkpoint of {}",
        "Saving a checkpoint of {}, with the peers' files flushed to the disk too",
        "Loading a checkpoint of {}, with the peers' checksums verified too",
    ]
    for width in (32, 1024):
        model = nn.Sequential(nn.Linear(16, width), *(nn.Linear(width, width) for _ in range(8)))
        optimizer = torch.optim.Adam(model.parameters())
        megabytes = sum(parameter.nbytes for parameter in model.parameters()) * 3 / 1e6
        times = {name: [] for name in contenders}
        for _ in range(3):
            for name, run in contenders.items():
                times[name].append(time_checkpoints(name, run, model, optimizer))
        for index, title in enumerate(titles):
            figures = {name: min(x[index] for x in each) * 1e3 for name, each in times.items()}
            yield Result(title.format(f"{megabytes:.3g} MB"), "ms", figures)


def measure_import_time():
    modules = {
        OURS: "core_runner",
        "Ignite": "ignite.engine",
        "Lightning": "lightning.pytorch",
        "Accelerate": "accelerate",
    }
    figures = {name: time_import_milliseconds(module) for name, module in modules.items()}
    yield Result("Importing the runner, after torch", "ms", figures)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main(
        measure_training,
        measure_plain_iterable,
        measure_batch_sizes,
        measure_evaluation,
        measure_prediction,
        measure_checkpoints,
        measure_import_time,
    )
