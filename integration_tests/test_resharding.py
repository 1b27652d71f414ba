"""An epoch that is continued on other numbers of ranks holds each row exactly once."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from collation_facade import LoaderAndCollation
from core_runner import SupervisedRunner
from io_petastorm_adaptor import ParquetLoader
from loaders_combined import CombinedLoader
from support import run_ranks
from training import ROWS, Augmented, add_noise, create_parquet_loader, create_tensor_loader

pytestmark = pytest.mark.slow

# Each loader's factory, and the number of copies of the rows that it holds.
LOADERS = {
    "parquet": (create_parquet_loader, 1),
    "tensors": (create_tensor_loader, 1),
    "collated parquet": (
        lambda data: LoaderAndCollation(create_parquet_loader(data), add_noise),
        1,
    ),
    "sequential": (
        lambda data: CombinedLoader(
            [create_tensor_loader(data), create_parquet_loader(data)], "sequential"
        ),
        2,
    ),
    "weighted": (
        lambda data: CombinedLoader(
            [create_tensor_loader(data), create_parquet_loader(data)], "weighted"
        ),
        2,
    ),
}


class SeenIds:
    def __init__(self):
        self.seen = Counter()

    def on_batch_end(self, runner):
        key = (runner.epoch, runner.loader_key)
        self.seen.update((*key, row) for row in runner.batch["id"].tolist())


def train(loaders, logdir, device, **options):
    torch.manual_seed(0)
    model, ids = nn.Linear(4, 4), SeenIds()
    SupervisedRunner(model, device).train(
        loaders=loaders,
        criterion=nn.CrossEntropyLoss(),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        callbacks=[ids],
        num_epochs=2,
        logdir=logdir,
        resume="auto",
        verbose=False,
        **options,
    )
    return ids.seen


def train_each(data, directory, device, max_steps):
    return {
        name: train(
            {"train": make(data), "valid": ParquetLoader(data, 64)},
            directory / name,
            device,
            max_steps=max_steps,
        )
        for name, (make, _) in LOADERS.items()
    }


@pytest.mark.parametrize("stages", [[(2, 3), (3, 5), (1, None)], [(1, 7), (4, None)]], ids=str)
def test_every_row_comes_once_an_epoch_as_the_ranks_change(stages, data, tmp_path, ranks_device):
    seen = {name: Counter() for name in LOADERS}
    for world_size, max_steps in stages:
        for rank in run_ranks(world_size, train_each, data, tmp_path, ranks_device, max_steps):
            for name, rows in rank.items():
                assert rows, f"a rank of {world_size} got no row of {name}"
                seen[name] += rows

    # Every stage validates once in epoch 1: at `max_steps`, or at that epoch's end.
    validations = {(1, "valid"): len(stages), (2, "valid"): 1}
    for name, (_, copies) in LOADERS.items():
        passes = validations | {(1, "train"): copies, (2, "train"): copies}
        expected = {(*key, row): count for key, count in passes.items() for row in range(ROWS)}
        assert seen[name] == expected, name


def train_plain(logdir, device, options):
    try:
        return train({"train": DataLoader(Augmented(), 8, shuffle=True)}, logdir, device, **options)
    except ValueError as error:
        return str(error)


def test_plain_loader_names_restart_loaders_which_then_works(tmp_path, ranks_device):
    run_ranks(2, train_plain, tmp_path, ranks_device, {"max_steps": 3})
    assert "restart_loaders" in train_plain(tmp_path, ranks_device, {})
    seen = train_plain(tmp_path, ranks_device, {"restart_loaders": True})
    assert seen == {(2, "train", row): 1 for row in range(ROWS)}
