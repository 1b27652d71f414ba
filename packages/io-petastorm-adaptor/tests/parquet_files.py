"""Writes small Parquet datasets, and converts batches to Python rows."""

from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from io_petastorm_adaptor import ParquetLoader, Ragged

PAGE_CHECKSUMS = {"write_page_checksum": True} if pa.cpp_version_info.major >= 15 else {}


def write_columns(path, columns, group_rows=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=group_rows, **options)
    return path


def write_ids(directory, files):
    """Write a file for each list of row-group sizes in `files`. `id` numbers the rows from 0."""
    directory.mkdir(parents=True, exist_ok=True)
    first_id = 0
    for file_index, row_counts in enumerate(files):
        schema = pa.schema([("id", pa.int64())])
        with pq.ParquetWriter(directory / f"{file_index:05}.parquet", schema) as writer:
            for row_count in row_counts:
                writer.write_table(pa.table({"id": np.arange(first_id, first_id + row_count)}))
                first_id += row_count
    return directory


def collect_id_batches(batches):
    return [batch["id"].tolist() for batch in batches]


def collect_ids(batches):
    return [row for batch in collect_id_batches(batches) for row in batch]


def to_rows(value):
    """Convert a batch, or one of its entries, to a list with one Python value per row."""
    if isinstance(value, Ragged):
        return [part.tolist() for part in value.values.split(value.offsets.diff().tolist())]
    if isinstance(value, dict):
        columns = map(to_rows, value.values())
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def collect_rows(batches):
    return [row for batch in batches for row in to_rows(batch)]


def read_single_batch(source, **options):
    (batch,) = ParquetLoader(source, 10**6, **options)
    return batch


@contextmanager
def expect_deferred_error(error_class, match):
    """Expect a loader to warn at construction, and to raise the same message on first use."""
    with pytest.warns(UserWarning, match=match), pytest.raises(error_class, match=match):
        yield
