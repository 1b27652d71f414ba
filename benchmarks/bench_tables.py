"""Tables beside the same rows as plain Parquet files. Building a loader is timed too."""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import deltalake
import numpy as np
import polars
import pyarrow.parquet as pq
from pyiceberg.catalog.memory import InMemoryCatalog

from harness import DATA, OURS, Result, main, time_contenders
from io_petastorm_adaptor import ParquetLoader
from parquet_data import list_files, prepare_dataset

sys.path.append(str(Path(__file__).parents[1] / "packages/io-petastorm-adaptor/tests/source"))
from deletion_vectors import delete_rows

WORKLOADS = ("clicks", "embeddings", "tokens")


def prepare_delta_table(name):
    """Register the workload's files as a Delta table, and delete a random 1% of the rows."""
    directory, rng = DATA / f"{name}-delta", np.random.default_rng(0)
    if not (directory / "_delta_log" / f"{1:020}.json").exists():
        shutil.rmtree(directory, ignore_errors=True)
        shutil.copytree(prepare_dataset(name), directory)
        deltalake.convert_to_deltalake(directory)
        delete_rows(directory, lambda rows: rng.choice(rows, rows // 100, replace=False).tolist())
    return directory


def time_rates(sources):
    rows = {}

    def drain(name):
        loader = ParquetLoader(sources[name], 256, shuffle=True)
        rows[name] = sum(len(batch["label"]) for batch in loader)

    seconds = time_contenders({name: partial(drain, name) for name in sources}, rounds=4)
    return {name: rows[name] / taken / 1e3 for name, taken in seconds.items()}


def measure_delta():
    for name in WORKLOADS:
        figures = time_rates(
            {OURS: prepare_delta_table(name), "plain Parquet": prepare_dataset(name)}
        )
        yield Result(f"{name} as Delta, 1% deleted", "thousand rows/s", figures, target=0.8)


def measure_iceberg():
    for name in ("small", *WORKLOADS):
        with (
            tempfile.TemporaryDirectory() as warehouse,
            InMemoryCatalog("benchmark", warehouse=Path(warehouse).as_uri()) as catalog,
        ):
            paths = [str(path) for path in list_files(prepare_dataset(name))]
            catalog.create_namespace("db")
            table = catalog.create_table("db.rows", pq.read_schema(paths[0]))
            table.add_files(paths)
            figures = time_rates(
                {OURS: table.metadata_location, "plain Parquet": prepare_dataset(name)}
            )
        yield Result(f"{name} as Iceberg", "thousand rows/s", figures, target=0)


def measure_memory():
    for name in ("small", *WORKLOADS):
        table = pq.read_table(prepare_dataset(name))
        frames = {"Arrow": table, "pandas": table.to_pandas(), "Polars": polars.from_arrow(table)}
        measured = time_rates(frames | {"plain Parquet": prepare_dataset(name)})
        for kind in frames:
            figures = {OURS: measured[kind], "plain Parquet": measured["plain Parquet"]}
            yield Result(f"{name} in memory, from {kind}", "thousand rows/s", figures, target=0)


if __name__ == "__main__":
    main(measure_delta, measure_iceberg, measure_memory)
