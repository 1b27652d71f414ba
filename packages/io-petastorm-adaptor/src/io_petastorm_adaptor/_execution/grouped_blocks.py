"""Divides shuffle windows into blocks of groups or sliding windows, and gathers their rows.

A shuffle window holds each row once, in stored order. Rows are copied only for a block that is
being built, so overlapping sliding windows take no extra memory until then.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, tee
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._columns.arrays import compute_offsets
from .._columns.batch_schema import BatchSchema
from .._columns.grouping import Grouping
from .._order.groups import GroupedWindow, ItemRows
from .._order.plan import Window
from .._utils.buffers import ColumnBuffer, Selection, gather_rows
from .blocks import Batch, Block, count_padded_row_bytes, find_block_bounds
from .chunks import Chunk, concatenate_chunks


class ItemChunk(NamedTuple):
    """Consecutive items of the order, with the rows that they refer to."""

    rows: Chunk
    items: ItemRows

    def slice_items(self, start: int, stop: int) -> "ItemChunk":
        starts, lengths = self.items
        lengths = lengths if isinstance(lengths, int) else lengths[start:stop]
        return ItemChunk(self.rows, ItemRows(starts[start:stop], lengths))

    def count_batch_bytes(
        self, batch_size: int, schema: BatchSchema, pads_groups: bool
    ) -> NDArray[np.int64]:
        """Return an upper bound on the size of each batch of these items, after padding."""
        lengths = np.broadcast_to(self.items.lengths, len(self.items.starts)).reshape(
            -1, batch_size
        )
        row_counts = lengths.sum(axis=1)
        row_bytes = np.full(len(lengths), schema.row_bytes)
        if schema.is_padded:
            row_indices, offsets = self.items.expand(), compute_offsets(row_counts)
            row_bytes += count_padded_row_bytes(schema.entries, self.rows, row_indices, offsets)
        if pads_groups:
            row_counts = lengths.max(axis=1) * batch_size
        return np.asarray(row_bytes * row_counts)

    def gather_rows(self) -> Chunk:
        """Copy the rows of each item, in the order of the items."""
        starts, lengths = self.items
        buffers, selection = [], None
        for buffer in self.rows.buffers:
            if isinstance(lengths, int) and _is_plain_array(buffer):
                buffers.append(_gather_sliding_windows(buffer, starts, lengths))
            else:
                selection = selection or Selection(self.items.expand(), self.rows.row_count)
                buffers.append(gather_rows([buffer], selection))
        row_count = len(starts) * lengths if isinstance(lengths, int) else int(lengths.sum())
        return Chunk(buffers, row_count)

    def compact(self) -> "ItemChunk":
        """Return a copy that retains no other rows."""
        starts, lengths = self.items
        starts = compute_offsets(np.broadcast_to(lengths, len(starts)))[:-1]
        return ItemChunk(self.gather_rows(), ItemRows(starts, lengths))


class GroupedBlock(NamedTuple):
    """The items of consecutive batches that each have `batch_size` items."""

    parts: list[ItemChunk]
    batch_size: int

    def build_batches(
        self, grouping: Grouping, split_rows: Callable[[Block], Sequence[Batch]]
    ) -> list[Batch]:
        """Gather the rows, convert them with `split_rows`, and group each batch's entries."""
        chunks = [part.gather_rows() for part in self.parts]
        rows = concatenate_chunks(chunks) if len(chunks) > 1 else chunks[0]
        if isinstance(length := self.parts[0].items.lengths, int):
            batches = split_rows(Block(rows, self.batch_size * length))
            return [grouping.stack_windows(batch, length) for batch in batches]
        lengths = np.concatenate([part.items.lengths for part in self.parts])
        batch_lengths = lengths.reshape(-1, self.batch_size)
        bounds = pairwise(compute_offsets(batch_lengths.sum(axis=1)).tolist())
        return [
            grouping.nest_groups(
                split_rows(Block(rows.slice_rows(start, stop), stop - start))[0], group_lengths
            )
            for (start, stop), group_lengths in zip(bounds, batch_lengths, strict=True)
        ]


def iter_item_chunks(
    windows: Iterator[GroupedWindow], load_rows: Callable[[Iterator[Window]], Iterator[Chunk]]
) -> Iterator[ItemChunk]:
    """Yield the items of each of `windows`. `load_rows` may give several chunks for a window."""
    windows, windows_to_load = tee(windows)
    chunks = load_rows(window.rows for window in windows_to_load)

    def take_rows(row_count: int) -> Chunk:
        parts = [next(chunks)]
        while sum(part.row_count for part in parts) < row_count:
            parts.append(next(chunks))
        return concatenate_chunks(parts) if len(parts) > 1 else parts[0]

    for window in windows:
        yield ItemChunk(take_rows(window.row_count), window.locate_items())


def iter_grouped_blocks(
    chunks: Iterator[ItemChunk],
    batch_runs: Sequence[tuple[int, int]],
    get_max_batch_count: Callable[[], int],
    schema: BatchSchema,
    pads_groups: bool,
) -> Iterator[GroupedBlock]:
    """Yield the blocks for `batch_runs`. A batch that spans chunks is a block of its own."""
    chunk: ItemChunk | None = None
    offset = item_count = 0
    for batch_size, remaining_count in batch_runs:
        while remaining_count:
            parts, missing_count = [], batch_size
            while chunk is None or item_count - offset < missing_count:
                if chunk is not None and offset < item_count:
                    parts.append(chunk.slice_items(offset, item_count).compact())
                    missing_count -= item_count - offset
                del chunk  # Its rows can be freed while the next chunk is loaded.
                chunk = next(chunks)
                offset, item_count = 0, len(chunk.items.starts)
            available_count = 1 if parts else (item_count - offset) // batch_size
            batch_count = min(remaining_count, get_max_batch_count(), available_count)
            if batch_count > 1 and (pads_groups or schema.is_padded):
                candidates = chunk.slice_items(offset, offset + batch_size * batch_count)
                batch_bytes = candidates.count_batch_bytes(batch_size, schema, pads_groups)
                del candidates  # It refers to the chunk's rows.
                _, batch_count = find_block_bounds(batch_bytes)[0]
            parts.append(chunk.slice_items(offset, offset + missing_count * batch_count))
            offset += missing_count * batch_count
            remaining_count -= batch_count
            yield GroupedBlock(parts, batch_size)


def _is_plain_array(buffer: ColumnBuffer) -> bool:
    is_array = isinstance(buffer, np.ndarray)
    return is_array and buffer.size > 0 and buffer.flags.c_contiguous and not buffer.dtype.hasobject


def _gather_sliding_windows(
    rows: NDArray[Any], starts: NDArray[np.int64], length: int
) -> NDArray[Any]:
    """Concatenate `rows[start : start + length]` for all `starts`, with one copy for each."""
    row_bytes = rows.nbytes // len(rows)
    windows = np.ndarray(len(rows) - length + 1, f"V{length * row_bytes}", rows, 0, (row_bytes,))
    return windows[starts].view(rows.dtype).reshape(-1, *rows.shape[1:])
