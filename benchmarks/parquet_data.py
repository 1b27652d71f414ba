"""The Parquet datasets that the benchmarks read. Each is written on first use, from seed 0."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from harness import DATA

CLICK_COLUMNS = {"dense": [f"d{i}" for i in range(13)], "ids": [f"c{i}" for i in range(26)]}


def generate_clicks(rng: np.random.Generator, rows: int) -> dict:
    """A click log: 13 dense floats and 26 skewed ids."""
    columns = {f"d{i}": rng.lognormal(size=rows).astype("f4") for i in range(13)}
    for i in range(26):
        columns[f"c{i}"] = rng.zipf(1.2, rows) % 10 ** (1 + i % 6)
    return columns


def generate_embeddings(rng: np.random.Generator, rows: int) -> dict:
    """128 floats a row, in a plain list, as Spark stores them."""
    offsets = np.arange(0, (rows + 1) * 128, 128, dtype="i4")
    return {"x": pa.ListArray.from_arrays(offsets, rng.standard_normal(rows * 128, dtype="f4"))}


def generate_tokens(rng: np.random.Generator, rows: int) -> dict:
    """16 to 256 token ids a row."""
    offsets = np.cumsum([0, *rng.integers(16, 257, rows)], dtype="i4")
    ids = rng.zipf(1.1, offsets[-1]) % 50_000
    return {"x": pa.ListArray.from_arrays(offsets, ids.astype("i4"))}


def generate_histories(rng: np.random.Generator, rows: int) -> dict:
    """A user's id, and up to 60 items seen with their ratings. A tenth of the users have none."""
    offsets = np.cumsum([0, *rng.integers(1, 61, rows) * (rng.random(rows) > 0.1)], dtype="i4")
    items, ratings = rng.zipf(1.1, offsets[-1]) % 10**7, rng.integers(1, 6, offsets[-1], "i1")
    lists = {"items": items, "ratings": ratings}
    users = {"user": rng.integers(0, 10**9, rows)}
    return users | {name: pa.ListArray.from_arrays(offsets, x) for name, x in lists.items()}


def generate_wide_rows(rng: np.random.Generator, rows: int) -> dict:
    return {f"f{i}": rng.standard_normal(rows, dtype="f4") for i in range(999)}


def generate_strings(rng: np.random.Generator, rows: int) -> dict:
    """A sentence of 12 words, and a category."""
    words = np.array([f"w{i}" for i in range(20_000)], object)
    sentences = words[rng.zipf(1.3, (rows, 12)) % len(words)]
    return {"text": list(map(" ".join, sentences)), "kind": words[rng.integers(0, 50, rows)]}


def generate_nulls(rng: np.random.Generator, rows: int) -> dict:
    """The click log, with a fifth of each column null."""
    return {
        k: pa.array(v, mask=rng.random(rows) < 0.2) for k, v in generate_clicks(rng, rows).items()
    }


@dataclass(frozen=True)
class DatasetSpec:
    columns: Callable[[np.random.Generator, int], dict]
    rows: int
    group_rows: int
    files: int = 8
    compression: str = "snappy"


RECIPES = {
    "clicks": DatasetSpec(generate_clicks, 2_000_000, 62_500),
    "embeddings": DatasetSpec(generate_embeddings, 400_000, 12_500),
    "tokens": DatasetSpec(generate_tokens, 400_000, 12_500),
    "histories": DatasetSpec(generate_histories, 1_000_000, 62_500, compression="zstd"),
    "huge-embeddings": DatasetSpec(generate_embeddings, 1_000_000, 250_000, files=4),
    "small": DatasetSpec(generate_clicks, 1_000, 1_000, files=1),
    "medium": DatasetSpec(generate_clicks, 40_000, 10_000, files=2),
    "wide": DatasetSpec(generate_wide_rows, 80_000, 10_000, files=4),
    "strings": DatasetSpec(generate_strings, 1_000_000, 62_500),
    "nulls": DatasetSpec(generate_nulls, 1_000_000, 62_500),
    "zstd": DatasetSpec(generate_clicks, 1_000_000, 62_500, compression="zstd"),
    "tiny-groups": DatasetSpec(generate_clicks, 400_000, 100),
    "huge-group": DatasetSpec(generate_clicks, 2_000_000, 2_000_000, files=1),
    "spark-sized": DatasetSpec(generate_clicks, 8_000_000, 1_000_000),
    "many-files": DatasetSpec(generate_embeddings, 100_000, 10, files=10_000),
}


def _generate_sorted_labels(rows: int) -> np.ndarray:
    return np.arange(rows) * 10 // rows


def generate_sorted_columns(rng: np.random.Generator, columns: int = 64, rows: int = 2**20) -> dict:
    """Ten classes that a linear model can tell apart, though not always."""
    labels, centres = (
        _generate_sorted_labels(rows),
        rng.standard_normal((columns, 10), dtype="f4") * 0.3,
    )
    values = (centre[labels] + rng.standard_normal(rows, dtype="f4") for centre in centres)
    return {f"f{i}": column for i, column in enumerate(values)} | {"label": labels}


def generate_sorted_lists(rng: np.random.Generator, rows: int = 2**20) -> dict:
    return generate_tokens(rng, rows) | {"label": _generate_sorted_labels(rows)}


def generate_sorted_text(rng: np.random.Generator, rows: int = 2**20) -> dict:
    return {"text": _generate_text(rng, np.full(rows, 250)), "label": _generate_sorted_labels(rows)}


def generate_repeated_text(rng: np.random.Generator, rows: int = 200_000) -> dict:
    """Ten strings of 5 kB, after 32 empty ones."""
    choices = rng.integers(1, 11, rows) * (np.arange(rows) >= 32)
    return {"text": _generate_text(rng, [0, *[5_000] * 10]).take(choices)}


def generate_repeated_text_in_lists(rng: np.random.Generator, rows: int = 120_000) -> dict:
    items = _generate_text(rng, [2_500] * 10).take(rng.integers(0, 10, 2 * rows))
    return {"texts": pa.ListArray.from_arrays(np.arange(rows + 1, dtype="i4") * 2, items)}


def generate_short_then_long(rng: np.random.Generator) -> dict:
    return {"text": _generate_text(rng, np.repeat([8, 100_000], [2_000_000, 8_000]))}


def generate_short_then_long_nested(rng: np.random.Generator) -> dict:
    """Each cell in a list, in a struct, in a list."""
    text = generate_short_then_long(rng)["text"]
    in_lists = partial(pa.ListArray.from_arrays, np.arange(len(text) + 1, dtype="i4"))
    return {"turns": in_lists(pa.StructArray.from_arrays([in_lists(text)], ["parts"]))}


def generate_long_cells(rng: np.random.Generator) -> dict:
    return {"text": _generate_text(rng, np.full(8_000, 100_000))}


def _generate_text(rng: np.random.Generator, lengths: Sequence[int]) -> pa.Array:
    offsets = np.cumsum(np.append(0, lengths), dtype="i4")
    letters = rng.integers(ord("a"), ord("z"), offsets[-1], "u1")
    return pa.StringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(letters))


# Single files, with their rows in a row group. pandas writes 2**20.
FILES = {
    "sorted-columns": (generate_sorted_columns, 2**20),
    "sorted-128-columns": (partial(generate_sorted_columns, columns=128), 2**20),
    "sorted-columns-in-large-pages": (generate_sorted_columns, 2**20),
    "sorted-lists": (generate_sorted_lists, 2**20),
    "sorted-text": (generate_sorted_text, 2**20),
    "repeated-text": (generate_repeated_text, 2**20),
    "repeated-text-in-lists": (generate_repeated_text_in_lists, 2**20),
    "short-then-long": (generate_short_then_long, 2**20),
    "short-then-long-nested": (generate_short_then_long_nested, 2**20),
    "long-cells": (generate_long_cells, 500),
}


def prepare_dataset(name: str) -> Path:
    """Return a dataset's directory. "NAME-x10" has ten links to each file of NAME."""
    directory = DATA / "parquet" / name
    if not directory.exists():
        unfinished = directory.with_name(f"_{name}")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        if name in RECIPES:
            _write(RECIPES[name], unfinished)
        elif name in FILES:
            columns, group_rows = FILES[name]
            table = pa.table(columns(np.random.default_rng(0)))
            # Earlier releases of pyarrow ended a page only at 1 MB, and not at 20,000 rows.
            pages = {"max_rows_per_page": group_rows} if name.endswith("large-pages") else {}
            pq.write_table(table, unfinished / "part-0.parquet", group_rows, **pages)
        else:
            for file in list_files(prepare_dataset(name.removesuffix("-x10"))):
                for copy in range(10):
                    (unfinished / f"{copy}-{file.name}").hardlink_to(file)
        unfinished.rename(directory)
    return directory


def list_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("*.parquet"))


def _write(recipe: DatasetSpec, directory: Path) -> None:
    rng = np.random.default_rng(0)
    rows = recipe.rows // recipe.files
    for part in range(recipe.files):
        table = pa.table(recipe.columns(rng, rows) | {"label": rng.integers(0, 2, rows)})
        pq.write_table(
            table,
            directory / f"part-{part}.parquet",
            row_group_size=recipe.group_rows,
            compression=recipe.compression,
        )
