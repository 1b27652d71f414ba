"""Divides chunks into blocks of consecutive batches, and splits a block into its batches.

A batch run is a pair of a batch size and the number of consecutive batches with that size.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._columns.base import SERIAL_DECODING, CellColumn, DecodeOptions, RowIds
from .._columns.composite import zip_dicts
from .._columns.entries import BatchEntry
from .._order.rank_assignment import Range
from .chunks import Chunk, concatenate_chunks

Batch = dict[str, Any]

_LARGE_CHUNK_BATCH_COUNT = 16
MAX_PADDED_BYTES = 16 << 20


class Block(NamedTuple):
    """The rows of consecutive batches that each have `batch_size` rows."""

    chunk: Chunk
    batch_size: int


def iter_blocks(
    chunks: Iterator[Chunk],
    batch_runs: Sequence[tuple[int, int]],
    get_max_batch_count: Callable[[], int],
) -> Iterator[Block]:
    """Yield the blocks for `batch_runs`. A block is a view unless its batch spans chunks."""
    chunk, offset = Chunk([], 0), 0
    for batch_size, remaining_count in batch_runs:
        while remaining_count:
            heads, missing_rows = [], batch_size
            while chunk.row_count - offset < missing_rows:
                if offset < chunk.row_count:
                    heads.append(chunk.slice_rows(offset, chunk.row_count))
                    missing_rows -= chunk.row_count - offset
                del chunk
                chunk, offset = next(chunks), 0
            available_count = 1 if heads else (chunk.row_count - offset) // batch_size
            is_large = chunk.row_count > _LARGE_CHUNK_BATCH_COUNT * batch_size
            if not heads and available_count < remaining_count and is_large:
                # The caller holds a chunk's last batch while it waits for the next chunk. That
                # batch is a view of a copy, so that the rest of the chunk can be freed.
                if available_count == 1:
                    chunk = concatenate_chunks([chunk.slice_rows(offset, chunk.row_count)])
                    offset = 0
                available_count = max(1, available_count - 1)
            batch_count = min(remaining_count, get_max_batch_count(), available_count)
            rows = chunk.slice_rows(offset, offset + missing_rows * batch_count)
            offset, remaining_count = offset + rows.row_count, remaining_count - batch_count
            yield Block(concatenate_chunks([*heads, rows]) if heads else rows, batch_size)


def limit_padded_bytes(entries: Sequence[BatchEntry], blocks: Iterator[Block]) -> Iterator[Block]:
    """Divide `blocks` at the result of `find_block_bounds`."""
    for block in blocks:
        chunk, batch_size = block
        if chunk.row_count == batch_size:
            yield block
            continue
        rows = np.arange(chunk.row_count)
        offsets = np.arange(0, chunk.row_count + 1, batch_size)
        row_bytes = count_padded_row_bytes(entries, chunk, rows, offsets)
        for start, stop in find_block_bounds(row_bytes * batch_size):
            yield Block(chunk.slice_rows(start * batch_size, stop * batch_size), batch_size)


def count_padded_row_bytes(
    entries: Sequence[BatchEntry],
    chunk: Chunk,
    row_indices: NDArray[np.int64],
    batch_offsets: NDArray[np.int64],
) -> NDArray[np.int64]:
    """Return the sum of `Column.count_padded_row_bytes` over `entries`."""
    row_bytes = np.zeros(len(batch_offsets) - 1, np.int64)
    for entry, buffer in zip(entries, chunk.buffers, strict=False):
        row_bytes += entry.column.count_padded_row_bytes(buffer, row_indices, batch_offsets)
    return row_bytes


def find_block_bounds(batch_bytes: NDArray[np.int64]) -> list[Range]:
    """Return ranges of the padded batches that each take at most `MAX_PADDED_BYTES` and one batch.

    One long list or group widens its whole batch, so earlier batches do not predict a block's size.
    """
    block_indices = (batch_bytes.cumsum() - batch_bytes) // MAX_PADDED_BYTES
    starts = np.flatnonzero(np.diff(block_indices, prepend=-1)).tolist()
    return list(pairwise([*starts, len(batch_bytes)]))


def iter_batch_positions(
    ranges: Sequence[Range], batch_runs: Sequence[tuple[int, int]]
) -> Iterator[int]:
    """Yield the position in the epoch's order of each batch's first row."""
    remaining_ranges, position, end = iter(ranges), 0, 0
    for batch_size, batch_count in batch_runs:
        for _ in range(batch_count):
            while position >= end:
                start, stop = next(remaining_ranges)
                position, end = start + position - end, stop
            yield position
            position += batch_size


def split_block(
    entries: Sequence[BatchEntry],
    block: Block,
    row_ids: RowIds | None = None,
    options: DecodeOptions = SERIAL_DECODING,
) -> Iterator[Batch]:
    """Return the batches of `block`. `row_ids` is required if an entry is decoded per cell."""
    values: dict[str, Iterable[Any]] = {}
    for (key, column, _), buffer in zip(entries, block.chunk.buffers, strict=False):
        if not isinstance(column, CellColumn):
            split = column.split_pinned if options.pin_memory else column.split
            values[key] = split(buffer, block.batch_size)
            continue
        assert row_ids is not None
        values[key] = column.decode(buffer, row_ids, block.batch_size, options)
        if column.with_lengths:
            values[key], values[f"{key}_lengths"] = zip(*values[key], strict=True)
    return zip_dicts(list(values), list(values.values()))
