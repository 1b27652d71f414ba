"""Merges small record batches, because converting one takes several calls for each column."""

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from .._dataset.reading.reader import ScheduledRead
from .chunk_converter import ChunkConverter

_SMALL_COLUMN_BYTES = 64 << 10  # Copying less takes less time than the calls for a column do.
_MAX_MERGED_BYTES = 32 << 20


class ReadBatch(NamedTuple):
    """Rows of `read` that start at `offset` of their window's concatenated slices."""

    read: ScheduledRead
    file_index: int
    offset: int
    rows: pa.RecordBatch


def group_small_batches(
    batches: Iterator[ReadBatch], converter: ChunkConverter
) -> Iterator[list[ReadBatch]]:
    """Yield runs of small, consecutive `batches` that convert alike, and any other batch alone."""
    run: list[ReadBatch] = []
    run_bytes, run_end = 0, None
    for batch in batches:
        byte_count = _estimate_bytes(batch, converter)
        is_small = byte_count < _SMALL_COLUMN_BYTES * batch.rows.num_columns
        key = converter.get_conversion_key(batch.file_index)
        if run and not (
            is_small
            and run_bytes < _MAX_MERGED_BYTES
            and run_end == (key, batch.offset)
            and batch.rows.schema == run[0].rows.schema
        ):
            yield run
            run, run_bytes = [], 0
        run.append(batch)
        run_bytes, run_end = run_bytes + byte_count, (key, batch.offset + len(batch.rows))
        del batch
        if not is_small:
            yield run
            run, run_bytes = [], 0
    if run:
        yield run


def merge_batches(run: list[ReadBatch]) -> pa.RecordBatch:
    (merged,) = pa.Table.from_batches([batch.rows for batch in run]).combine_chunks().to_batches()
    return merged


def _estimate_bytes(batch: ReadBatch, converter: ChunkConverter) -> int:
    if batch.read.slot and len(batch.read.plan.slices) > 1:  # Strata may share large buffers.
        return converter.estimate_bytes(batch.file_index, batch.rows)
    return int(batch.rows.get_total_buffer_size())
