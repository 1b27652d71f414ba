"""Consecutive rows in the column buffers from which batches are split."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from .._order.plan import RowGroupSlice
from .._utils.buffers import ColumnBuffer, find_part_offsets, gather_rows, slice_rows


class Chunk(NamedTuple):
    """Consecutive rows, with one buffer for each entry of a batch.

    Where cells are decoded, a window's chunk has the dataset's row indices as an extra buffer.
    """

    buffers: list[ColumnBuffer]
    row_count: int

    def slice_rows(self, start: int, stop: int) -> "Chunk":
        if (start, stop) == (0, self.row_count):
            return self
        return Chunk([slice_rows(buffer, start, stop) for buffer in self.buffers], stop - start)


def split_at_parts(chunk: Chunk) -> list[Chunk]:
    """Return the rows in chunks of contiguous buffers, if some were gathered in parts."""
    offsets = set().union(*map(find_part_offsets, chunk.buffers))
    return [chunk.slice_rows(*bounds) for bounds in pairwise([0, *sorted(offsets)])] or [chunk]


def concatenate_chunks(chunks: Sequence[Chunk]) -> Chunk:
    """Copy the rows of `chunks` into one chunk."""
    columns = zip(*(chunk.buffers for chunk in chunks), strict=True)
    return Chunk(list(map(gather_rows, columns)), sum(chunk.row_count for chunk in chunks))


def find_chunk_ranges(
    row_counts: Sequence[int], slices: Sequence[RowGroupSlice]
) -> Iterator[tuple[int, int, int]]:
    """Locate `slices` in a row group's chunks. Yield a chunk's index, start and stop."""
    offsets = list(accumulate(row_counts, initial=0))
    for one in slices:
        for index in range(bisect_right(offsets, one.start) - 1, bisect_left(offsets, one.stop)):
            offset = offsets[index]
            yield index, max(one.start - offset, 0), min(one.stop - offset, row_counts[index])
