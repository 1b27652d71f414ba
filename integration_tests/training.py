"""A run that uses everything a resume must restore: training.py DATA LOGDIR DEVICE [KILL_STEP]."""

import csv
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from callbacks_periodic import Every, PeriodicCallback, PeriodicLoaderCallback
from collation_facade import LoaderAndCollation, TensorLoader
from core_runner import SupervisedRunner, init_distributed, read_weights
from io_petastorm_adaptor import Downsampler, ImageTransform, ParquetLoader, SlidingWindow
from loaders_combined import CombinedLoader
from support import assert_bit_equal

ROWS, BATCH = 203, 8
CORRUPT_IMAGE_IDS = (0, 60, 61, 150, 202)


def create_table():
    features = np.random.default_rng(0).standard_normal((ROWS, 4), "f4")
    return {"id": np.arange(ROWS), "features": features, "targets": features.argmax(1)}


def write_parquet(directory):
    directory.mkdir(exist_ok=True)
    rows = pa.table({name: list(column) for name, column in create_table().items()})
    pq.write_table(rows[:120], directory / "0.parquet", row_group_size=25)
    pq.write_table(rows[120:], directory / "1.parquet", row_group_size=30)
    return directory


class Augmented(Dataset):
    def __init__(self):
        self.columns = create_table()

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        row = {name: column[index] for name, column in self.columns.items()}
        noise = random.random() + np.random.rand() + torch.rand(()).item()  # noqa: NPY002
        return row | {"features": row["features"] + np.float32(noise / 10)}


def add_jitter(features, rng):
    return features + np.float32(rng.random() / 10)


def add_noise(batch):
    return batch | {"features": batch["features"] + torch.rand_like(batch["features"]) / 10}


def create_shuffled_loader(data, **options):
    defaults = {"shuffle": True, "shuffle_bytes": 2000, "drop_last": True}
    return ParquetLoader(data, BATCH, **defaults | options)


def create_parquet_loader(data):
    return create_shuffled_loader(data, drop_last=False, map_cells={"features": add_jitter})


def average_windows(batch):
    return {"features": batch["features"].mean(1), "targets": batch["targets"][:, -1]}


def create_window_loader(data):
    """Yield windows of series that span row groups and files."""
    return create_shuffled_loader(
        data,
        group_by="series",
        sliding_window=SlidingWindow(3, time_column="id", max_gap=1),
        transform=average_windows,
    )


def average_groups(batch):
    features = batch["features"].sum(1) / batch["features_lengths"][:, None]
    return {"features": features, "targets": batch["targets"][:, 0]}


def create_group_loader(data):
    """Yield padded groups of varying length, some of which span row groups and files."""
    return create_shuffled_loader(
        data,
        group_by="query",
        pad={"features": 0, "targets": 0},
        transform=average_groups,
    )


def create_sampled_loader(data, cache_directory=None):
    sampler = Downsampler("targets", {0: 0.5})
    return create_shuffled_loader(data, row_sampler=sampler, cache_directory=cache_directory)


def flatten_photos(batch):
    return {"features": batch["photo"].flatten(1) / 255, "targets": batch["targets"]}


def create_image_loader(data, cache_directory=None):
    """Yield random crops. The limit is exact, so counting a skipped row twice raises an error."""
    return create_shuffled_loader(
        data,
        shuffle_bytes=20_000,
        images={"photo": ImageTransform(2, mode="L", crop="random", horizontal_flip=True)},
        max_skipped_rows=len(CORRUPT_IMAGE_IDS),
        cache_directory=cache_directory,
        transform=flatten_photos,
    )


def create_tensor_loader(data):
    return LoaderAndCollation(TensorLoader(create_table(), BATCH, shuffle=True), add_noise)


def create_worker_loader(data):
    return DataLoader(Augmented(), BATCH, shuffle=True, num_workers=2)


def create_mixed_loader(data):
    plain = DataLoader(Augmented(), 4 * BATCH, shuffle=True)
    children = {
        "parquet": create_parquet_loader(data),
        "tensors": create_tensor_loader(data),
        "plain": plain,
    }
    return CombinedLoader(children, "weighted", weights=dict.fromkeys(children, 1), num_batches=27)


def train(make_loader, data, directory, device, callbacks=(), *, sharded=False, **options):
    """Train or resume, and save each rank's final state in `directory`, the default `logdir`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 4))
    if sharded:
        from torch.distributed.fsdp import fully_shard

        init_distributed(device)
        mesh = torch.distributed.init_device_mesh(device, (torch.distributed.get_world_size(),))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    runner = SupervisedRunner(model, device)
    runner.train(
        loaders={"train": make_loader(data), "valid": ParquetLoader(data, 50)},
        criterion=nn.CrossEntropyLoss(),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99),
        scheduler_interval="step",
        metrics={"accuracy": lambda logits, targets: logits.argmax(1) == targets},
        callbacks=[
            PeriodicLoaderCallback("valid", "loss", valid=Every(steps=5, at_end=True)),
            PeriodicCallback(lambda runner: runner.request_checkpoint(), Every(steps=2)),
            *callbacks,
        ],
        accumulate=2,
        num_epochs=3,
        resume="auto",
        verbose=False,
        **{"logdir": directory} | options,
    )
    ending = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
    ending = on_cpu(ending) | {"metrics": runner.epoch_metrics}
    directory.mkdir(exist_ok=True)
    torch.save(ending, directory / f"ending-{runner.rank}.pt")


def on_cpu(state):
    """Gather shards and move them to the CPU, so that states can be compared."""
    if isinstance(state, dict):
        return {key: on_cpu(each) for key, each in state.items()}
    return (state.full_tensor() if hasattr(state, "full_tensor") else state).cpu()


def load_outcome(directory, logdir=None):
    """Load the ranks' final states, the best weights, and the log."""
    states = {file.name: torch.load(file) for file in directory.glob("ending-*.pt")}
    states["best"] = read_weights(f"{logdir or directory}/checkpoints/best")
    if (directory / "checkpoints/model.best.pth").exists():
        assert_bit_equal(torch.load(directory / "checkpoints/model.best.pth"), states["best"])
    if logdir is None:
        log = (directory / "metrics.csv").read_text()
    else:
        import fsspec

        with fsspec.open(f"{logdir}/metrics.csv", "r") as file:
            log = file.read()
    return states, list(csv.reader(log.splitlines()))


class KillLastRank:
    """Sends SIGKILL to its own process after a given step, once per run."""

    def __init__(self, step, marker):
        self.step, self.marker = step, marker

    def on_step_end(self, runner):
        here = runner.step == self.step and runner.rank == runner.world_size - 1
        if here and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    data, logdir, device, *kill_steps = sys.argv[1:]
    killers = [KillLastRank(int(step), Path(logdir, "killed")) for step in kill_steps]
    if device == "cuda":
        torch.use_deterministic_algorithms(True)
    train(create_mixed_loader, Path(data), Path(logdir), device, killers)
