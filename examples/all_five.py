"""All five packages in one run: all_five.py LOGDIR [DEVICE].

A Petastorm dataset and a Parquet one are mixed by weight, collated, trained through `ModelAndLoss`
and validated every 50 steps. Kill it at any moment and run it again: it ends with the same weights.
"""

import hashlib
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from callbacks_periodic import Every, PeriodicCallback, PeriodicLoaderCallback
from collation_facade import LoaderAndCollation, ModelAndLoss
from core_runner import Runner
from io_petastorm_adaptor import ParquetLoader
from loaders_combined import CombinedLoader

# Written by Petastorm: four floats under NdarrayCodec and one of three labels a row.
PETASTORM = (
    Path(__file__).parents[1]
    / "packages/io-petastorm-adaptor/tests/data/petastorm/summary_metadata"
)
COLUMNS = ["features", "label"]


class Classifier(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))

    def forward(self, example):
        return {"logits": super().forward(example["features"])}


def compute_loss(outputs, example):
    return {"loss": nn.functional.cross_entropy(outputs["logits"], example["label"].long())}


def add_noise(example):
    return example | {"features": example["features"] + 0.1 * torch.randn_like(example["features"])}


def write_parquet(path, rows):
    features = torch.randn(rows, 4)
    table = {"features": list(features.numpy()), "label": features[:, :3].argmax(1).numpy()}
    pq.write_table(pa.table(table), path, row_group_size=500)
    return path


def train(logdir, device=None, callbacks=()):
    torch.manual_seed(0)
    logdir.mkdir(parents=True, exist_ok=True)
    sources = {"petastorm": PETASTORM, "parquet": write_parquet(logdir / "train.parquet", 3000)}
    mixed = CombinedLoader(
        {
            name: ParquetLoader(at, 16, columns=COLUMNS, shuffle=True)
            for name, at in sources.items()
        },
        "weighted",
        weights={"petastorm": 1, "parquet": 9},
        num_batches=120,
    )
    valid = ParquetLoader(write_parquet(logdir / "valid.parquet", 500), 128, columns=COLUMNS)

    model = ModelAndLoss(Classifier(), compute_loss)
    Runner(model, device).train(
        loaders={"train": LoaderAndCollation(mixed, add_noise), "valid": valid},
        optimizer=torch.optim.Adam(model.parameters(), lr=1e-2),
        callbacks=[
            PeriodicLoaderCallback("valid", "loss", valid=Every(steps=50, at_end=True)),
            PeriodicCallback(lambda runner: runner.request_checkpoint(), Every(steps=25)),
            *callbacks,
        ],
        num_epochs=3,
        logdir=logdir,
        resume="auto",
    )
    return model


if __name__ == "__main__":
    trained = train(Path(sys.argv[1]), *sys.argv[2:])
    weights = nn.utils.parameters_to_vector(trained.parameters()).detach().cpu().numpy()
    print("SHA-256 of the weights:", hashlib.sha256(weights).hexdigest())
