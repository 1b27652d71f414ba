"""One shuffled epoch from Parquet files to a trained small network, beside whole peer stacks.

The time runs from opening the files to the last step. Petastorm needs an environment of its own,
so its stacks are timed by this script in the interpreter that PETASTORM_PYTHON names.
"""

import contextlib
import functools
import json
import logging
import os
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator

import lightning
import torch
from ignite.engine import Engine
from torch import nn

from core_runner import SupervisedRunner
from harness import OURS, Result, main, time_contenders
from io_petastorm_adaptor import ParquetLoader
from parquet_data import CLICK_COLUMNS, prepare_dataset
from parquet_peers import Task, load_with_daft, load_with_datasets

CRITERION = nn.CrossEntropyLoss()
PEER_TIMEOUT_SECONDS = 4.0  # A slower peer's rate is measured on this many seconds of its epoch.


class ClickNetwork(nn.Sequential):
    inputs = ("dense", "ids")
    task = Task(stack=CLICK_COLUMNS)

    def __init__(self):
        super().__init__(nn.Linear(39, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, dense, ids):
        return super().forward(torch.cat([dense, ids.float()], 1).log1p())


class EmbeddingNetwork(nn.Sequential):
    inputs = ("x",)
    task = Task(dense=["x"])

    def __init__(self):
        super().__init__(nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 2))

    def forward(self, x):
        return super().forward(x)


NETWORKS = defaultdict(lambda: ClickNetwork, embeddings=EmbeddingNetwork)


def create_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def compute_loss(model, batch):
    return CRITERION(model(*[batch[key] for key in model.inputs]), batch["label"])


def create_our_loader(name, batch_size):
    network = NETWORKS[name]
    columns = {key: network.task.stack.get(key, key) for key in (*network.inputs, "label")}
    return ParquetLoader(prepare_dataset(name), batch_size, columns=columns, shuffle=True)


def train_ours(model, batches):
    SupervisedRunner(model, "cpu", input_key=model.inputs, input_target_key="label").train(
        loaders={"train": batches},
        criterion=CRITERION,
        optimizer=create_optimizer(model),
        verbose=False,
    )


def run_our_epoch(name, batch_size):
    loader = create_our_loader(name, batch_size)
    train_ours(NETWORKS[name](), loader)
    return loader.num_rows


def time_without_loading(name, batch_size):
    """Time training on batches in memory: the upper bound for any loader."""
    loader = create_our_loader(name, batch_size)
    steps = functools.partial(train_ours, NETWORKS[name](), list(loader))
    return loader.num_rows / time_contenders({OURS: steps})[OURS]


def train_ignite(model, batches):
    optimizer = create_optimizer(model)

    def step(_, batch):
        optimizer.zero_grad()
        compute_loss(model, batch).backward()
        optimizer.step()

    Engine(step).run(batches)


def train_lightning(model, batches):
    class Module(lightning.LightningModule):
        def training_step(self, batch, _):
            return compute_loss(self.model, batch)

        def configure_optimizers(self):
            return create_optimizer(self)

    module = Module()
    module.model = model
    lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(module, batches)


def load_with_petastorm(directory, batch_size, task):
    from petastorm import make_batch_reader
    from petastorm.pytorch import BatchedDataLoader

    reader = make_batch_reader(directory.as_uri(), shuffle_rows=True, workers_count=os.cpu_count())
    with BatchedDataLoader(reader, batch_size) as loader:
        for batch in loader:
            stacked = task.stack.items()
            yield batch | {key: torch.stack([batch[x] for x in names], 1) for key, names in stacked}


def run_peer_epoch(load, train, name, batch_size):
    model, rows = NETWORKS[name](), 0

    def iterate_batches():
        nonlocal rows
        deadline = time.perf_counter() + PEER_TIMEOUT_SECONDS
        for batch in load(prepare_dataset(name), batch_size, model.task):
            rows += batch["label"].shape[0]
            yield batch
            if time.perf_counter() > deadline:
                return

    with contextlib.closing(iterate_batches()) as opened:
        train(model, opened)
    return rows


def create_stacks(loaders):
    return {
        f"{source} + {trainer}": functools.partial(run_peer_epoch, load, train)
        for source, load in loaders.items()
        for trainer, train in [("Ignite", train_ignite), ("Lightning", train_lightning)]
    }


def time_rates(epochs, name, batch_size):
    """Return each contender's rows per second, from three consecutive epochs."""

    def time_rate(epoch):
        start = time.perf_counter()
        return epoch(name, batch_size) / (time.perf_counter() - start)

    for epoch in epochs.values():
        epoch("small", batch_size)  # Exclude lazy imports from the timing.
    return {label: [time_rate(epoch) for _ in range(3)] for label, epoch in epochs.items()}


def compare_with_stacks(name, batch_size, title) -> Iterator[Result]:
    prepare_dataset(name)
    command = [os.environ["PETASTORM_PYTHON"], __file__, "--petastorm", name, str(batch_size)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    epochs = {OURS: run_our_epoch} | create_stacks(
        {"Daft": load_with_daft, "Hugging Face": load_with_datasets}
    )
    measured = time_rates(epochs, name, batch_size) | json.loads(printed.splitlines()[-1])
    title = f"{title}, batch {batch_size:,}"
    best = {label: max(three) for label, three in measured.items()}
    yield Result(f"{title}, best of three epochs", "rows/s", best, target=2)
    first = {label: three[0] for label, three in measured.items()}
    yield Result(f"{title}, first epoch", "rows/s", first)
    limit = {OURS: time_without_loading(name, batch_size)}
    yield Result(f"{title}, the steps alone over batches in memory", "rows/s", limit)


def measure_usual() -> Iterator[Result]:
    yield from compare_with_stacks("clicks", 256, "clicks")
    yield from compare_with_stacks("embeddings", 256, "embeddings")


def measure_other_sizes() -> Iterator[Result]:
    yield from compare_with_stacks("medium", 32, "40,000 clicks")
    yield from compare_with_stacks("clicks", 8192, "clicks")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if sys.argv[1:2] == ["--petastorm"]:
        petastorm = create_stacks({"Petastorm": load_with_petastorm})
        print(json.dumps(time_rates(petastorm, sys.argv[2], int(sys.argv[3]))))
    else:
        main(measure_usual, measure_other_sizes)
