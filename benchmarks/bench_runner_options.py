"""The runner's options, each beside a bare loop that does the same by hand, on one thread."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import BinaryAUROC

from core_runner import EMACallback, Metric, SupervisedRunner
from harness import OURS, Result, main, time_contenders

BY_HAND = "by hand"
CRITERION = nn.CrossEntropyLoss()
# The width of a network of four layers, the rows of a batch, and the batches of a pass.
SIZES = {"small": (32, 32, 400), "large": (1024, 512, 10)}


def build_network(width):
    torch.manual_seed(0)
    hidden = (layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(width, 2))


def create_batch(width, rows):
    batch = {"features": torch.randn(rows, width), "targets": torch.randint(2, (rows,))}
    return batch | {"weight": torch.rand(rows), "id": torch.arange(rows)}


def compare(title, ours, by_hand) -> Iterator[Result]:
    for size, (width, rows, count) in SIZES.items():
        batches = [create_batch(width, rows) for _ in range(count)]
        contenders = {OURS: ours, BY_HAND: by_hand}
        seconds = time_contenders(
            {x: partial(run, build_network(width), batches) for x, run in contenders.items()}
        )
        figures = {name: 1e6 * each / count for name, each in seconds.items()}
        yield Result(f"{title}, {size} network", "µs", figures, target=0)


def train(model, batches, *, weight_key=None, **options):
    SupervisedRunner(model, "cpu", weight_key=weight_key).train(
        loaders={"train": batches},
        criterion=CRITERION,
        optimizer=torch.optim.Adam(model.parameters()),
        verbose=False,
        **options,
    )


def train_by_hand(model, batches, loss_of=None, after_step=lambda: None, accumulate=1):
    optimizer = torch.optim.Adam(model.parameters())
    for number, batch in enumerate(batches, 1):
        logits = model(batch["features"])
        loss = loss_of(logits, batch) if loss_of else CRITERION(logits, batch["targets"])
        (loss / accumulate if accumulate > 1 else loss).backward()
        if number % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
            after_step()


def measure_accumulation() -> Iterator[Result]:
    both = (partial(run, accumulate=2) for run in (train, train_by_hand))
    yield from compare("accumulate=2", *both)


def measure_averaging() -> Iterator[Result]:
    def run_ours(model, batches):
        train(model, batches, callbacks=[EMACallback(0.999)])

    def run_baseline(model, batches):
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
        train_by_hand(model, batches, after_step=partial(average.update_parameters, model))

    yield from compare("EMACallback", run_ours, run_baseline)


def measure_sample_weights() -> Iterator[Result]:
    def compute_loss(logits, batch):
        losses = functional.cross_entropy(logits, batch["targets"], reduction="none")
        return (losses * batch["weight"]).sum() / batch["weight"].sum()

    ours = partial(train, weight_key="weight")
    yield from compare("weight_key", ours, partial(train_by_hand, loss_of=compute_loss))


def measure_exact_metric() -> Iterator[Result]:
    def select_arguments(logits, batch):
        return logits.softmax(1)[:, 1], batch["targets"]

    def run_ours(model, batches):
        metrics = {"auc": Metric(BinaryAUROC(), args=select_arguments)}
        runner = SupervisedRunner(model, "cpu")
        runner.evaluate_loader(batches, criterion=CRITERION, metrics=metrics)

    @torch.no_grad()
    def run_baseline(model, batches):
        auc, loss = BinaryAUROC(), 0
        for batch in batches:
            logits = model(batch["features"])
            loss += CRITERION(logits, batch["targets"])
            auc.update(*select_arguments(logits, batch))
        auc.compute()

    yield from compare("Loss and AUC through Metric", run_ours, run_baseline)


def measure_scoring() -> Iterator[Result]:
    def run_ours(model, batches, **options):
        runner = SupervisedRunner(model, "cpu")
        return list(runner.predict_loader(batches, keep=["id"], **options))

    def run_ours_with_average(model, batches):
        runner = SupervisedRunner(model, "cpu")
        options = {"criterion": CRITERION, "callbacks": [EMACallback(0.9)], "verbose": False}
        optimizer = torch.optim.SGD(model.parameters())
        runner.train(loaders={"train": batches[:1]}, optimizer=optimizer, **options)
        return list(runner.predict_loader(batches, keep=["id"]))

    @torch.no_grad()
    def run_baseline(model, batches):
        return [{"id": batch["id"], "logits": model(batch["features"])} for batch in batches]

    def run_baseline_after_step(model, batches):
        CRITERION(model(batches[0]["features"]), batches[0]["targets"]).backward()
        torch.optim.SGD(model.parameters()).step()
        return run_baseline(model, batches)

    yield from compare("predict_loader(keep=...)", run_ours, run_baseline)
    yield from compare(
        "The same after a step with EMA", run_ours_with_average, run_baseline_after_step
    )


def measure_late_resume() -> Iterator[Result]:
    """Time a resume up to the end of its first step, in a pass of 2,000 batches."""
    rows = TensorDataset(torch.randn(128_000, 32), torch.randint(2, (128_000,)))

    def run(directory, steps, resume):
        loader = DataLoader(rows, 64, shuffle=True)
        train(build_network(32), loader, max_steps=steps, logdir=directory, resume=resume)

    with tempfile.TemporaryDirectory() as root:
        resumes = {}
        for name, steps in {OURS: 1990, "after 10 batches": 10}.items():
            run(first := Path(root, str(steps)), steps, None)
            resumes[name] = partial(run, None, steps + 1, first / "checkpoints" / "last")
        figures = {name: 1e3 * each for name, each in time_contenders(resumes).items()}
    yield Result("Resuming a DataLoader after 1,990 batches", "ms", figures, target=0.9)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(
        measure_accumulation,
        measure_averaging,
        measure_sample_weights,
        measure_exact_metric,
        measure_scoring,
        measure_late_resume,
    )
