"""Text to ids in the loader, beside a hand-written pyarrow loop and Polars; fitting; writing."""

import functools
import shutil
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from harness import DATA, OURS, Result, main, time_contenders
from io_petastorm_adaptor import (
    Encoder,
    Hashed,
    ParquetLoader,
    Standardized,
    Vocabulary,
    write_parquet,
)
from parquet_data import CLICK_COLUMNS, RECIPES, prepare_dataset

BATCH = 256
FILES = 4

# Rows, rows in a row group, and how many values each column of text draws from.
TABLES = {
    "6 text columns": (2_000_000, 125_000, [16, 100, 1000, 4000, 20_000, 100_000]),
    "26 text columns": (1_000_000, 250_000, [10 ** (1 + n % 5) for n in range(26)]),
    "3 text columns, small": (100_000, 25_000, [10, 100, 1000]),
    "1 column of 2,000,000 users": (4_000_000, 250_000, [2_000_000]),
}


def prepare_table(name: str) -> Path:
    """Write a table with frequent and rare values, as in a click log."""
    rows, group_rows, sizes = TABLES[name]
    directory = DATA / "encoding" / "".join(filter(str.isalnum, name))
    if not (directory / "_SUCCESS").exists():
        directory.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(0)
        words = [pa.array([f"{n:08x}" for n in rng.integers(2**32, size=size)]) for size in sizes]
        for part in range(FILES):
            draws = (rng.random(rows // FILES) ** 2 * size for size in sizes)
            columns = {f"c{n}": words[n].take(one.astype(int)) for n, one in enumerate(draws)}
            pq.write_table(pa.table(columns), directory / f"{part}.parquet", group_rows)
        (directory / "_SUCCESS").touch()
    return directory


def iterate_shuffled_batches(ids: np.ndarray, rng: np.random.Generator) -> Iterable[torch.Tensor]:
    return torch.from_numpy(ids.take(rng.permutation(len(ids)), 0)).split(BATCH)


def load_with_pyarrow(
    files: list[Path], vocabularies: dict[str, pa.Array]
) -> Iterator[torch.Tensor]:
    rng = np.random.default_rng(0)
    for file in rng.permutation(files):
        parquet = pq.ParquetFile(file)
        for group in rng.permutation(parquet.num_row_groups):
            rows = parquet.read_row_group(group)
            found = [pc.index_in(rows[name], values) for name, values in vocabularies.items()]
            ids = np.stack([one.fill_null(-1).to_numpy() for one in found], 1, dtype=np.int64)
            yield from iterate_shuffled_batches(ids + 1, rng)


def load_with_polars(files: list[Path], enums: dict[str, pl.Enum]) -> Iterator[torch.Tensor]:
    """Casting to an `Enum` is twice as fast as `replace_strict`."""
    rng = np.random.default_rng(0)
    codes = [pl.col(n).cast(kind, strict=False).to_physical() for n, kind in enums.items()]
    for file in rng.permutation(files):
        ids = pl.scan_parquet(file).select((c.cast(pl.Int64) + 1).fill_null(0) for c in codes)
        yield from iterate_shuffled_batches(ids.collect().to_numpy(order="c", writable=True), rng)


def fit_with_pyarrow(column: pa.ChunkedArray) -> pa.Array:
    counts = pa.Table.from_struct_array(pc.value_counts(column))
    ordered = counts.sort_by([("counts", "descending"), ("values", "ascending")])
    return ordered["values"].combine_chunks()


def time_pass(*tables: str) -> Iterator[Result]:
    """Time a shuffled pass, including opening the files. Vocabularies are already fitted."""
    for name in tables:
        files = sorted(prepare_table(name).glob("*.parquet"))
        stored = pq.read_table(files)
        names = stored.column_names
        vocabularies = {column: fit_with_pyarrow(stored[column]) for column in names}
        enums = {column: pl.Enum(pl.Series(values)) for column, values in vocabularies.items()}
        encoder = Encoder(dict.fromkeys(names, Vocabulary())).fit(files)
        options = {"columns": {"ids": names}, "encode": encoder, "shuffle": True}
        ours = functools.partial(ParquetLoader, files, BATCH, **options)
        passes = {
            OURS: lambda ours=ours: (batch["ids"] for batch in ours()),
            "pyarrow, index_in": functools.partial(load_with_pyarrow, files, vocabularies),
            "Polars": functools.partial(load_with_polars, files, enums),
        }
        totals = {tuple(torch.cat(list(one())).sum(0).tolist()) for one in passes.values()}
        if len(totals) != 1:
            raise RuntimeError(f"the contenders give different ids for {name}")
        seconds = time_contenders(
            {who: lambda one=one: sum(1 for _ in one()) for who, one in passes.items()}
        )
        figures = {who: len(stored) / time for who, time in seconds.items()}
        yield Result(f"Text to ids, {name}, batch {BATCH}", "rows/s", figures, target=2)


def measure_text_to_ids() -> Iterator[Result]:
    yield from time_pass("6 text columns", "26 text columns", "3 text columns, small")


def measure_users_to_ids() -> Iterator[Result]:
    yield from time_pass("1 column of 2,000,000 users")


def measure_fitting() -> Iterator[Result]:
    """Time `fit`. Unlike `fit`, the peer holds whole columns in memory."""
    for name in ("6 text columns", "1 column of 2,000,000 users"):
        files = sorted(prepare_table(name).glob("*.parquet"))
        encoder = Encoder(dict.fromkeys(pq.read_schema(files[0]).names, Vocabulary()))

        def run_baseline(files: list[Path] = files) -> list[pa.Array]:
            return list(map(fit_with_pyarrow, pq.read_table(files).columns))

        ours = functools.partial(encoder.fit, files)
        seconds = time_contenders({OURS: ours, "pyarrow, value_counts": run_baseline}, rounds=2)
        figures = {who: TABLES[name][0] / time for who, time in seconds.items()}
        yield Result(f"Fitting vocabularies, {name}", "rows/s", figures)


def measure_serving() -> Iterator[Result]:
    """Time the encoding of a dict of Python lists, against lookups in Python dicts."""
    stored = pq.read_table(min(prepare_table("6 text columns").glob("*.parquet")))
    encoder = Encoder(dict.fromkeys(stored.column_names, Vocabulary())).fit(stored)
    ids = {
        name: {x: n for n, x in enumerate(fit_with_pyarrow(stored[name]).to_pylist(), 1)}
        for name in stored.column_names
    }

    def run_baseline(rows: dict[str, list]) -> dict[str, torch.Tensor]:
        return {name: torch.tensor([ids[name].get(x, 0) for x in rows[name]]) for name in ids}

    for size, count in [(1, 200), (256, 50), (100_000, 1)]:
        requests = [stored.slice(n * size, size).to_pydict() for n in range(count)]
        contenders = {OURS: encoder, "Python dicts": run_baseline}
        seconds = time_contenders(
            {x: lambda f=f, r=requests: list(map(f, r)) for x, f in contenders.items()}
        )
        figures = {who: 1e6 * time / count for who, time in seconds.items()}
        yield Result(f"Encoding a request of {size:,} rows", "µs", figures, target=0)


def measure_other_encodings() -> Iterator[Result]:
    """Time hashing and standardizing of the click log, against Polars."""
    directory, (dense, ids) = prepare_dataset("clicks"), CLICK_COLUMNS.values()
    encoder = Encoder(dict.fromkeys(dense, Standardized()) | dict.fromkeys(ids, Hashed(2**20)))
    scan, moments = pl.scan_parquet(directory), {}

    def fit_by_polars() -> None:
        both = pl.struct(pl.col(dense).mean()).alias("mean"), pl.struct(pl.col(dense).std(0))
        moments["mean"], moments["std"] = scan.select(both).collect().row(0)

    def load_by_polars() -> None:
        rng = np.random.default_rng(0)
        scores = [(pl.col(x) - moments["mean"][x]) / moments["std"][x] for x in dense]
        for file in rng.permutation(sorted(directory.glob("*.parquet"))):
            rows = pl.read_parquet(file)
            for entry in (scores, (pl.col(ids).hash() % 2**20).cast(pl.Int64)):
                iterate_shuffled_batches(rows.select(entry).to_numpy(order="c", writable=True), rng)

    def load() -> None:
        deque(
            ParquetLoader(directory, BATCH, columns=CLICK_COLUMNS, encode=encoder, shuffle=True), 0
        )

    for title, ours, peer in [
        (
            "Fitting 13 means and deviations",
            functools.partial(encoder.fit, directory),
            fit_by_polars,
        ),
        ("Loading 13 standardized and 26 hashed columns", load, load_by_polars),
    ]:
        seconds = time_contenders({OURS: ours, "Polars": peer})
        yield Result(title, "rows/s", {x: RECIPES["clicks"].rows / t for x, t in seconds.items()})


def measure_writing() -> Iterator[Result]:
    rows = 1 << 20
    for size in (BATCH, 8192):
        pairs = zip(torch.arange(rows).split(size), torch.rand(rows).split(size), strict=True)
        batches = [{"id": ids, "score": scores} for ids, scores in pairs]
        directory = Path(tempfile.mkdtemp())

        def run_baseline(batches: list[dict] = batches, directory: Path = directory) -> None:
            schema = pa.schema({"id": pa.int64(), "score": pa.float32()})
            with pq.ParquetWriter(directory / "by-hand.parquet", schema) as writer:
                for batch in batches:
                    writer.write_table(pa.table({k: v.numpy() for k, v in batch.items()}))

        ours = functools.partial(write_parquet, batches, directory / "ours", overwrite=True)
        seconds = time_contenders({OURS: ours, "pyarrow, ParquetWriter": run_baseline})
        shutil.rmtree(directory)
        figures = {who: rows / time for who, time in seconds.items()}
        yield Result(f"Writing ids and scores, batch {size:,}", "rows/s", figures)


if __name__ == "__main__":
    main(
        measure_text_to_ids,
        measure_users_to_ids,
        measure_fitting,
        measure_other_encodings,
        measure_serving,
        measure_writing,
    )
