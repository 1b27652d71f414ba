"""Cursors read one row group slice by slice. Slices count only the rows that the filters keep."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..._order.plan import RowGroupSlice
from ..._parquet.page_ranges import RowGroupPages
from ..._parquet.record_batches import copy_batch, filter_batch, slice_batches
from ..._storage.byte_ranges import Range

Batches = Generator[pa.RecordBatch, None, None]
RangeBatches = Generator[tuple[Range, pa.RecordBatch], None, None]

_MIN_BUFFERED_WINDOWS = 2


class Cursor(Protocol):
    def read(self, slices: Sequence[RowGroupSlice]) -> Batches:
        """Yield the rows of one window's ascending `slices`."""


class BufferedCursor:
    """Decodes all `batches` of a row group at once, and retains them."""

    def __init__(self, batches: Batches) -> None:
        self._batches = list(batches)

    def read(self, slices: Sequence[RowGroupSlice]) -> Batches:
        for one in slices:
            yield from slice_batches(self._batches, one.start, one.stop)


class StreamingCursor:
    """Decodes a row group sequentially. A slice before the current position restarts it."""

    def __init__(self, decode_row_group: Callable[[], Batches]) -> None:
        self._decode_row_group, self._batches = decode_row_group, decode_row_group()
        self._batch: pa.RecordBatch | None = None
        self._batch_start = 0

    def read(self, slices: Sequence[RowGroupSlice]) -> Batches:
        try:
            for one in slices:
                yield from self._read_rows(one.start, one.stop)
        except BaseException:
            self._batches.close()  # The traceback would otherwise keep the file open.
            raise

    def _read_rows(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        if start < self._batch_start:
            self._batches, self._batch, self._batch_start = self._decode_row_group(), None, 0
        while (offset := self._batch_start) < stop:
            if self._batch is None:
                self._batch = next(self._batches)
            batch_stop = offset + len(self._batch)
            yield from slice_batches([self._batch], start - offset, stop - offset)
            if batch_stop > stop:
                return
            self._batch, self._batch_start = None, batch_stop


class PageRangeCursor:
    """Decodes the pages that hold each slice, and buffers the following rows for later windows.

    Args:
        decode_ranges: Yields the stored rows of some row ranges.
        mask: The stored rows that the filters keep, or None for all rows.
        buffer_bytes: The approximate limit on the rows that are decoded at once.
    """

    def __init__(
        self,
        pages: RowGroupPages,
        decode_ranges: Callable[[list[Range]], RangeBatches],
        mask: NDArray[np.bool_] | None,
        buffer_bytes: int,
    ) -> None:
        self._pages, self._decode_ranges = pages, decode_ranges
        self._mask, self._buffer_bytes = mask, buffer_bytes
        self._row_count = pages.row_count if mask is None else int(np.count_nonzero(mask))
        self._buffers: dict[int, list[pa.RecordBatch]] = {}  # Keyed by their first row.

    def read(self, slices: Sequence[RowGroupSlice]) -> Batches:
        buffers, self._buffers = [self._buffers.get(one.start, []) for one in slices], {}
        row_ranges = self._plan_ranges(slices, [sum(map(len, batches)) for batches in buffers])
        # Without a copy, these few rows would retain the whole previous read during the next.
        buffers = [
            list(map(copy_batch, batches)) if one in row_ranges else batches
            for one, batches in zip(slices, buffers, strict=True)
        ]
        with closing(self._decode_ranges(list(row_ranges.values()))) as decoded:
            for one in slices:
                new = self._filter_until(decoded, row_ranges[one][1]) if one in row_ranges else ()
                remaining_count, surplus = one.row_count, self._buffers.setdefault(one.stop, [])
                for batch in chain(buffers.pop(0), new):
                    yield from slice_batches([batch], 0, remaining_count)
                    surplus += slice_batches([batch], remaining_count, len(batch))
                    remaining_count -= len(batch)
                    del batch

    def _plan_ranges(
        self, slices: Sequence[RowGroupSlice], buffered_counts: list[int]
    ) -> dict[RowGroupSlice, Range]:
        """Return the stored rows to decode for each slice whose buffer is refilled.

        A read costs calls for each leaf. So when one slice needs it, all slices with low buffers
        share it.
        """
        if all(count >= one.row_count for one, count in zip(slices, buffered_counts, strict=True)):
            return {}
        refills, ends = {}, [*(one.start for one in slices[1:]), self._row_count]
        for one, count, end in zip(slices, buffered_counts, ends, strict=True):
            start, limit = one.start + count, min(one.read_limit, end)
            if start < limit and count < _MIN_BUFFERED_WINDOWS * one.row_count:
                refills[one] = start, max(one.stop, start + 1), limit
        rows = np.array(list(refills.values()))
        if self._mask is not None:
            stored_rows = np.append(np.flatnonzero(self._mask), len(self._mask))
            rows = stored_rows[np.minimum(rows, len(stored_rows) - 1)]
        starts, stops, limits = rows.T.tolist()
        max_bytes = self._buffer_bytes * len(refills) // len(slices)
        ranges = self._pages.extend_ranges(list(zip(starts, stops, strict=True)), limits, max_bytes)
        return dict(zip(refills, ranges, strict=True))

    def _filter_until(self, decoded: RangeBatches, end: int) -> Batches:
        """Yield the kept rows of `decoded`, up to the stored row `end`."""
        for (start, stop), batch in decoded:
            yield batch if self._mask is None else filter_batch(batch, self._mask[start:stop])
            if stop == end:
                return
            del batch


class OverlapCursor:
    """Retains the last rows of each slice, for a next slice that starts among them.

    Sliding windows make slices overlap, which would otherwise force `cursor` to seek backwards.
    """

    def __init__(self, cursor: Cursor, overlap_row_count: int) -> None:
        self._cursor, self._overlap_row_count = cursor, overlap_row_count
        self._tails: dict[range, list[pa.RecordBatch]] = {}

    def read(self, slices: Sequence[RowGroupSlice]) -> Batches:
        heads = [self._get_retained_rows(one) for one in slices]
        unread = [
            one._replace(start=one.start + sum(map(len, head)))
            for one, head in zip(slices, heads, strict=True)
        ]
        self._tails = {}
        with closing(self._cursor.read([one for one in unread if one.row_count])) as decoded:
            for one, head in zip(slices, heads, strict=True):
                tail_start = max(one.start, one.stop - self._overlap_row_count)
                tail = self._tails[range(tail_start, one.stop)] = []
                offset = one.start
                while offset < one.stop:
                    batch = head.pop(0) if head else next(decoded)
                    tail += map(copy_batch, slice_batches([batch], tail_start - offset, len(batch)))
                    offset += len(batch)
                    yield batch
                    del batch
            next(decoded, None)  # Lets `cursor` buffer the rows after the last slice.

    def _get_retained_rows(self, one: RowGroupSlice) -> list[pa.RecordBatch]:
        for rows, batches in self._tails.items():
            if one.start in rows:
                return list(slice_batches(batches, one.start - rows.start, one.stop - rows.start))
        return []
