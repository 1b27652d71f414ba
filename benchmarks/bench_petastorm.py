"""Petastorm datasets and live readers, beside Petastorm's own loaders.

This suite runs in the environment that Petastorm needs, so our side has its old pyarrow too.
"""

import contextlib
import functools
import io
import itertools
import json
import os
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
import petastorm.pytorch
import pyarrow as pa
import pyarrow.parquet as pq
from petastorm import TransformSpec, make_batch_reader, make_reader
from petastorm.codecs import (
    CompressedImageCodec,
    CompressedNdarrayCodec,
    NdarrayCodec,
    ScalarCodec,
)
from petastorm.etl.dataset_metadata import ROW_GROUPS_PER_FILE_KEY, UNISCHEMA_KEY
from petastorm.ngram import NGram
from petastorm.unischema import Unischema, UnischemaField
from pyspark.sql.types import FloatType, LongType

from harness import DATA, OURS, Result, main, time_contenders
from io_petastorm_adaptor import BatchedDataLoader, DataLoader, ParquetLoader, SlidingWindow

UNIT = "rows/s"
DEFAULTS = "Petastorm, default settings"
FILES = 4
GROUPS_A_FILE = 2
QUEUE = 4096
CROP = 64


def generate_noise(rng, shape):
    return rng.standard_normal(shape, np.float32)


def generate_counts(rng, shape):
    return rng.poisson(0.5, shape).astype(np.float32)


def generate_points(rng, shape):
    return generate_noise(rng, (rng.integers(1, 200), shape[1]))


def generate_photo(rng, shape):
    """Generate smooth colours with noise, which compress about as a photograph does."""
    height, width = (side or int(rng.integers(96, 257)) for side in shape[:2])
    coarse = rng.integers(0, 240, (height // 8, width // 8, 3), np.uint8)
    return cv2.resize(coarse, (width, height)) + rng.integers(0, 12, (height, width, 3), np.uint8)


JPEG, PNG = CompressedImageCodec("jpeg"), CompressedImageCodec("png")

# A cell's generator, type, shape and codec, and a row count that Petastorm reads in a second.
DATASETS = {
    "NdarrayCodec, 16 x 16": (generate_noise, np.float32, (16, 16), NdarrayCodec(), 80_000),
    "NdarrayCodec, 16 x 16, small dataset": (
        generate_noise,
        np.float32,
        (16, 16),
        NdarrayCodec(),
        1000,
    ),
    "NdarrayCodec, 128 floats": (generate_noise, np.float32, (128,), NdarrayCodec(), 16_000),
    "NdarrayCodec, 128 x 128": (generate_noise, np.float32, (128, 128), NdarrayCodec(), 2400),
    "NdarrayCodec, variable shape": (
        generate_points,
        np.float32,
        (None, 3),
        NdarrayCodec(),
        12_000,
    ),
    "CompressedNdarrayCodec": (
        generate_counts,
        np.float32,
        (16, 16),
        CompressedNdarrayCodec(),
        6000,
    ),
    "JPEG, 96 x 96": (generate_photo, np.uint8, (96, 96, 3), JPEG, 12_000),
    "JPEG, 32 x 32": (generate_photo, np.uint8, (32, 32, 3), JPEG, 6000),
    "JPEG, 480 x 640": (generate_photo, np.uint8, (480, 640, 3), JPEG, 400),
    "JPEG, mixed sizes": (generate_photo, np.uint8, (None, None, 3), JPEG, 4000),
    "PNG, 32 x 32": (generate_photo, np.uint8, (32, 32, 3), PNG, 8000),
    "PNG, 96 x 96": (generate_photo, np.uint8, (96, 96, 3), PNG, 4000),
}


def write_once(name: str, write: Callable[[Path], None]) -> Path:
    directory = DATA / "petastorm" / "".join(filter(str.isalnum, name))
    if not (directory / "_SUCCESS").exists():
        directory.mkdir(parents=True, exist_ok=True)
        write(directory)
        (directory / "_SUCCESS").touch()
    return directory


def write_parts(directory: Path, draw: Callable[[int], dict], rows: int) -> pa.Schema:
    count = rows // FILES
    for part in range(FILES):
        table = pa.table(draw(count) | {"label": np.arange(count) % 2})
        group = count // GROUPS_A_FILE
        pq.write_table(table, directory / f"part-{part}.parquet", row_group_size=group)
    return table.schema


def write_unischema(directory: Path, schema: pa.Schema, fields: list[UnischemaField]) -> None:
    groups = {file.name: GROUPS_A_FILE for file in directory.glob("*.parquet")}
    metadata = {
        UNISCHEMA_KEY: pickle.dumps(Unischema("Benchmark", fields)),
        ROW_GROUPS_PER_FILE_KEY: json.dumps(groups),
    }
    pq.write_metadata(schema.with_metadata(metadata), directory / "_common_metadata")


def prepare_dataset(name: str) -> Path:
    """Write a dataset as `materialize_dataset` does, but without Spark."""
    draw, dtype, shape, codec, rows = DATASETS[name]
    field = UnischemaField("x", dtype, shape, codec, False)
    label = UnischemaField("label", np.int64, (), ScalarCodec(LongType()), False)
    rng = np.random.default_rng(0)

    def generate_cells(count: int) -> dict:
        return {"x": [bytes(codec.encode(field, draw(rng, shape))) for _ in range(count)]}

    def write(directory: Path) -> None:
        write_unischema(directory, write_parts(directory, generate_cells, rows), [field, label])

    return write_once(name, write)


def prepare_numeric_table(rows: int) -> Path:
    """Write 40 columns that resemble a click log."""
    rng = np.random.default_rng(0)

    def generate_columns(count: int) -> dict:
        floats = {f"d{n}": generate_noise(rng, count) for n in range(13)}
        return floats | {f"c{n}": rng.integers(0, 10 ** (1 + n % 6), count) for n in range(26)}

    return write_once(
        f"numbers {rows}", lambda directory: write_parts(directory, generate_columns, rows)
    )


def time_rates(rows: int, contenders: dict[str, Callable[[], Iterable]], rounds: int = 2) -> dict:
    """Time opening the dataset and one whole pass, for each contender."""

    def time_pass(name: str) -> None:
        if sum(len(batch["label"]) for batch in contenders[name]()) != rows:
            short.add(name)

    # Petastorm's pools sometimes end a pass early. Discard such a timing.
    for _ in range(3):
        short: set[str] = set()
        passes = {name: functools.partial(time_pass, name) for name in contenders}
        with contextlib.redirect_stdout(io.StringIO()):  # Petastorm prints as its readers close
            seconds = time_contenders(passes, rounds=rounds)
        if not short:
            return {name: rows / seconds[name] for name in contenders}
        if OURS in short:
            break
    raise RuntimeError(f"{sorted(short)} did not give all {rows} rows")


def wrap_reader(make: Callable, loader_class: type, *arguments, **options) -> Iterator:
    with loader_class(make(), *arguments, **options) as loader:
        yield from loader


def compare_with_petastorm(
    name, batch_size, *, target=None, fn=None, collate=None
) -> Iterator[Result]:
    """Compare with a tuned Petastorm: fewer threads, and only a permutation of each row group.

    A target is set against Petastorm's defaults: ten threads, and a shuffling queue.
    """
    directory = prepare_dataset(name)
    rng = np.random.default_rng(0)
    spec = fn and TransformSpec(lambda row: {**row, "x": fn(row["x"], rng)})

    def load_with_ours() -> Iterable:
        return ParquetLoader(directory, batch_size, shuffle=True, map_cells=fn and {"x": fn})

    def load_with_petastorm(**pool) -> Iterable:
        # Without a seed, its thread pool spins while it waits, and starves its own workers.
        options = {"shuffle_rows": True, "seed": 1, "transform_spec": spec, **pool}
        make = functools.partial(make_reader, directory.as_uri(), **options)
        collate_fn = collate or petastorm.pytorch.decimal_friendly_collate
        return wrap_reader(make, petastorm.pytorch.DataLoader, batch_size, collate_fn)

    def load_with_defaults() -> Iterable:
        make = functools.partial(make_reader, directory.as_uri())
        return wrap_reader(
            make, petastorm.pytorch.DataLoader, batch_size, shuffling_queue_capacity=QUEUE
        )

    contenders = {
        OURS: load_with_ours,
        "Petastorm, a thread a core": lambda: load_with_petastorm(workers_count=os.cpu_count()),
        "Petastorm, no threads": lambda: load_with_petastorm(reader_pool_type="dummy"),
    }
    title = f"{name}{', random crops' if fn else ''}, batch {batch_size:,}"
    if target:
        contenders[DEFAULTS] = load_with_defaults
    figures = time_rates(DATASETS[name][-1], contenders)
    if target:
        pair = {OURS: figures[OURS], DEFAULTS: figures.pop(DEFAULTS)}
        yield Result(f"{title}, beside Petastorm's defaults", UNIT, pair, target)
    yield Result(title, UNIT, figures)


def measure_usual() -> Iterator[Result]:
    yield from compare_with_petastorm("NdarrayCodec, 16 x 16", 256, target=50)
    yield from compare_with_petastorm("JPEG, 96 x 96", 256, target=4)


def measure_arrays() -> Iterator[Result]:
    yield from compare_with_petastorm("NdarrayCodec, 16 x 16, small dataset", 256)
    for batch_size in (1, 32, 8192):
        yield from compare_with_petastorm("NdarrayCodec, 128 floats", batch_size)
    yield from compare_with_petastorm("NdarrayCodec, 128 x 128", 256)
    yield from compare_with_petastorm("CompressedNdarrayCodec", 256)

    def as_lists(rows):
        return {name: [row[name] for row in rows] for name in rows[0]}

    yield from compare_with_petastorm("NdarrayCodec, variable shape", 256, collate=as_lists)


def crop(image, rng):
    top, left = (rng.integers(side - CROP + 1) for side in image.shape[:2])
    return image[top : top + CROP, left : left + CROP]


def measure_images() -> Iterator[Result]:
    for batch_size in (1, 32):
        yield from compare_with_petastorm("JPEG, 32 x 32", batch_size)
    yield from compare_with_petastorm("JPEG, 480 x 640", 32)
    yield from compare_with_petastorm("JPEG, mixed sizes", 256, fn=crop)
    for name in ("PNG, 32 x 32", "PNG, 96 x 96"):
        yield from compare_with_petastorm(name, 256)


def compare_adaptor(ours, kind, make, rows, batch_size, queue, *, target=1.0, rounds=2) -> Result:
    classes = {OURS: ours, "Petastorm": getattr(petastorm.pytorch, ours.__name__)}

    def iterate_batches(loader_class: type) -> Iterator:
        return wrap_reader(make, loader_class, batch_size, shuffling_queue_capacity=queue)

    contenders = {
        name: functools.partial(iterate_batches, loader) for name, loader in classes.items()
    }
    order = "shuffled" if queue else "in order"
    title = f"{ours.__name__} over a {kind} reader, {order}, batch {batch_size:,}"
    return Result(title, UNIT, time_rates(rows, contenders, rounds), target)


def measure_adaptors() -> Iterator[Result]:
    def create_batch_reader(rows: int) -> tuple:
        url = prepare_numeric_table(rows).as_uri()
        return "batch", lambda: make_batch_reader(url, workers_count=os.cpu_count(), seed=1), rows

    yield compare_adaptor(DataLoader, *create_batch_reader(64_000), 256, QUEUE, target=2)
    large = create_batch_reader(1_000_000)
    yield compare_adaptor(BatchedDataLoader, *large, 256, QUEUE, target=2, rounds=3)
    for batch_size, queue in [(256, 0), (8192, QUEUE)]:
        yield compare_adaptor(BatchedDataLoader, *large, batch_size, queue)
    yield compare_adaptor(BatchedDataLoader, *create_batch_reader(64_000), 32, QUEUE)

    name = "NdarrayCodec, 128 floats"
    make = functools.partial(make_reader, prepare_dataset(name).as_uri(), reader_pool_type="dummy")
    for ours in (DataLoader, BatchedDataLoader):
        yield compare_adaptor(ours, "row", make, DATASETS[name][-1], 256, QUEUE)


def measure_ngram() -> Iterator[Result]:
    """Read sliding windows. Each row group is one series, since an `NGram` cannot leave it."""
    row_count, length, batch_size = 4800, 12, 256
    series_count, rng = FILES * GROUPS_A_FILE, np.random.default_rng(0)
    series_ids, times = np.divmod(np.arange(row_count), row_count // series_count)
    fields = [UnischemaField("x", np.float32, (), ScalarCodec(FloatType()), False)] + [
        UnischemaField(name, np.int64, (), ScalarCodec(LongType()), False)
        for name in ("time", "label", "series")
    ]
    parts = zip(np.split(series_ids, FILES), np.split(times, FILES), strict=True)

    def generate_columns(count: int) -> dict:
        return dict(zip(("series", "time"), next(parts), strict=True), x=generate_noise(rng, count))

    def write(directory: Path) -> None:
        write_unischema(directory, write_parts(directory, generate_columns, row_count), fields)

    directory, names = write_once("series", write), ["x", "time", "label"]

    def load_with_ours() -> Iterable:
        window = SlidingWindow(length, time_column="time", max_gap=1)
        options = {"group_by": "series", "sliding_window": window, "shuffle": True}
        return ParquetLoader(directory, batch_size, columns=names, **options)

    def load_with_petastorm(**pool) -> Iterator:
        ngram = NGram(dict.fromkeys(range(length), fields[:3]), 1, fields[1])
        with make_reader(directory.as_uri(), ngram, seed=1, **pool) as reader:
            while windows := list(itertools.islice(reader, batch_size)):
                yield {
                    name: np.array([[getattr(w[i], name) for i in range(length)] for w in windows])
                    for name in names
                }

    contenders = {
        OURS: load_with_ours,
        "Petastorm, a thread a core": lambda: load_with_petastorm(workers_count=os.cpu_count()),
        "Petastorm, no threads": lambda: load_with_petastorm(reader_pool_type="dummy"),
    }
    rates = time_rates(row_count - series_count * (length - 1), contenders)
    yield Result(f"NGram of {length} rows, batch {batch_size}", "windows/s", rates, target=20)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="petastorm")
    main(measure_usual, measure_arrays, measure_images, measure_adaptors, measure_ngram)
