"""The datasets of the GPU jobs. Each is written on first use, one file per process."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import parquet_data
from gpu.timing import IS_SMALL, PROCESSES
from harness import DATA
from photo_data import encode_photo

FILE_COUNT = 2 if IS_SMALL else 16
DISTINCT_PHOTO_COUNT = 32


def generate_photos(rng: np.random.Generator, row_count: int) -> dict:
    photos = [encode_photo(rng) for _ in range(min(row_count, DISTINCT_PHOTO_COUNT))]
    return {"image": [photos[index % len(photos)] for index in range(row_count)]}


# The columns, the rows in a file and the rows in a row group.
DATASETS = {
    "clicks": (parquet_data.generate_clicks, 500_000, 125_000),
    "embeddings": (parquet_data.generate_embeddings, 200_000, 25_000),
    "tokens": (parquet_data.generate_tokens, 100_000, 25_000),
    "photos": (generate_photos, 1600, 160),
}


def _write_file(name: str, directory: Path, file_index: int) -> None:
    generate_columns, row_count, row_group_size = DATASETS[name]
    row_count //= 100 if IS_SMALL else 1
    rng = np.random.default_rng(file_index)
    table = pa.table(generate_columns(rng, row_count) | {"label": rng.integers(0, 2, row_count)})
    options = {"use_dictionary": False, "compression": "none"} if name == "photos" else {}
    path = directory / f"part-{file_index:02}.parquet"
    pq.write_table(table, path, row_group_size=row_group_size, **options)


def prepare_files(name: str) -> list[str]:
    directory = DATA / ("gpu-small" if IS_SMALL else "gpu") / name
    if not directory.exists():
        incomplete = directory.with_suffix(".incomplete")
        shutil.rmtree(incomplete, ignore_errors=True)
        incomplete.mkdir(parents=True)
        with PROCESSES.Pool() as pool:
            pool.starmap(_write_file, [(name, incomplete, index) for index in range(FILE_COUNT)])
        incomplete.rename(directory)
    return sorted(map(str, directory.iterdir()))
