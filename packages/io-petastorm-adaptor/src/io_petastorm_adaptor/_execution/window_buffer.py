"""Collects the rows of one window from several threads, and puts them in the window's order."""

from collections.abc import Iterator
from itertools import pairwise
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._columns.base import Column, TensorColumn
from .._order.plan import RowGroupSlice, Window
from .._parquet.record_batches import filter_batch
from .._utils.buffers import (
    WIDE_ROW_BYTES,
    ColumnAssembler,
    ColumnBuffer,
    Selection,
    allocate_array,
    gather_rows,
)
from .._utils.dtypes import to_numpy_dtype
from .._utils.threads import ThreadPool
from .chunk_converter import ChunkConverter
from .chunks import Chunk

# If a window delivers less of its rows, dropping the others first is faster than converting them.
_MAX_SPARSE_FRACTION = 0.25


class Subwindow(NamedTuple):
    """Consecutive rows of an oversized window: `slices`, or a `selection` of their rows."""

    slices: list[RowGroupSlice]
    selection: Selection | None

    def compute_selection(self) -> Selection | None:
        return self.selection


class WindowBuffer:
    """Converts and orders the rows of `window`. Beyond `max_bytes`, it only measures them.

    The order is planned from estimates that may be far too low, and must not change. So an
    oversized window is read again in subwindows, each of which materializes only its own rows.

    Args:
        selection: The result of `window.compute_selection`.
        uses_cache: Whether some rows come from a cache, which owns their buffers and may have
            narrowed their integers.
    """

    def __init__(
        self,
        window: Window | Subwindow,
        selection: Selection | None,
        converter: ChunkConverter,
        max_bytes: int,
        uses_cache: bool,
    ) -> None:
        self._slices, self._converter, self._max_bytes = window.slices, converter, max_bytes
        self._selection = selection
        self.row_count = (
            len(selection.indices) if selection else sum(one.row_count for one in window.slices)
        )
        self._byte_count, self._lock = 0, Lock()
        self._batch_bytes: dict[int, int] = {}  # Keyed by the offset after the batch.
        self._selected_rows: NDArray[np.int64] | None = None
        if selection and (
            isinstance(window, Subwindow)
            or self.row_count < _MAX_SPARSE_FRACTION * selection.total_count
        ):
            self._selected_rows, selection = _compact_selection(selection)
        columns = [entry.column for entry in converter.schema.entries]
        scatters = [_should_scatter(column, uses_cache) for column in columns]
        destinations = selection.compute_destinations() if selection and any(scatters) else None
        self._assemblers = [
            ColumnAssembler(
                selection,
                destinations if should_scatter else None,
                owns_buffers=converter.owns_buffers and not uses_cache,
                dtype=_get_buffer_dtype(column),
            )
            for column, should_scatter in zip(columns, scatters, strict=True)
        ]

    @property
    def is_oversized(self) -> bool:
        """Whether the rows exceed `max_bytes`, and subwindows would hold fewer of them."""
        holds_unselected_rows = self._selection is not None and self._selected_rows is None
        return self._byte_count > self._max_bytes and (self.row_count > 1 or holds_unselected_rows)

    def add_batch(self, offset: int, file_index: int, batch: pa.RecordBatch) -> None:
        """Add the rows that start at `offset` of the concatenated slices."""
        if self._selected_rows is not None:
            offset, indices = _select_rows(self._selected_rows, offset, batch.num_rows)
            if not len(indices):
                return
            mask = np.zeros(batch.num_rows, np.bool_)
            mask[indices] = True
            batch = filter_batch(batch, mask)
        byte_count = self._converter.measure_variable_bytes(file_index, batch)
        if self._record_bytes(offset + batch.num_rows, byte_count):
            self._assemble(offset, self._converter.convert(file_index, batch))

    def add_chunk(self, offset: int, chunk: Chunk) -> None:
        """Like `add_batch`, for rows that are already converted."""
        if self._selected_rows is not None:
            offset, indices = _select_rows(self._selected_rows, offset, chunk.row_count)
            if not len(indices):
                return
            selection = Selection(indices, chunk.row_count)
            chunk = Chunk([gather_rows([one], selection) for one in chunk.buffers], len(indices))
        byte_count = sum(map(_count_variable_bytes, chunk.buffers))
        if self._record_bytes(offset + chunk.row_count, byte_count):
            self._assemble(offset, chunk)

    def _record_bytes(self, end_offset: int, byte_count: int) -> bool:
        """Return whether the rows still fit. If not, drop those that were added before."""
        with self._lock:
            self._byte_count += byte_count
            self._batch_bytes[end_offset] = byte_count
        if is_oversized := self.is_oversized:
            self._assemblers = []
        return not is_oversized

    def _assemble(self, offset: int, chunk: Chunk) -> None:
        for assembler, buffer in zip(self._assemblers, chunk.buffers, strict=False):
            assembler.add(offset, buffer)

    def finish(self, entries: slice, pool: ThreadPool | None) -> list[ColumnBuffer]:
        """Return the ordered buffers of some entries, after all rows have been added."""
        return [assembler.finish(pool) for assembler in self._assemblers[entries]]

    def compute_row_indices(self) -> NDArray[np.int64]:
        """Return the dataset's index of each row, in the window's order."""
        offsets = self._converter.dataset.row_offsets
        indices = [offsets[x.row_group_index] + np.arange(x.start, x.stop) for x in self._slices]
        return np.asarray(gather_rows(indices, self._selection))

    def iter_subwindows(self) -> Iterator[Subwindow]:
        """Split an oversized window into about equal sizes. A subwindow may be oversized again."""
        count = min(self.row_count, -(-2 * self._byte_count // self._max_bytes))
        if self._selection is not None:
            slices = [one._replace(read_limit=one.stop) for one in self._slices]
            for indices in np.array_split(self._selection.indices, count):
                yield Subwindow(slices, Selection(indices, self._selection.total_count))
            return
        ends, sizes = np.array([(0, 0), *sorted(self._batch_bytes.items())]).T
        offsets = np.interp(np.arange(1, count) * self._byte_count / count, sizes.cumsum(), ends)
        offsets = offsets.astype(int).clip(1, self.row_count - 1)
        for row_group_index, start, stop, _ in self._slices:
            edges = (start + offsets).clip(start, stop).tolist()
            for low, high in pairwise(sorted({start, *edges, stop})):
                yield Subwindow([RowGroupSlice(row_group_index, low, high, stop)], None)
            offsets -= stop - start


def _should_scatter(column: Column, uses_cache: bool) -> bool:
    """Return whether the rows are wide. Cached integers are shuffled before they are widened."""
    if not isinstance(column, TensorColumn) or column.row_bytes < WIDE_ROW_BYTES:
        return False
    return not (uses_cache and to_numpy_dtype(column.dtype).kind == "i")


def _compact_selection(selection: Selection) -> tuple[NDArray[np.int64], Selection]:
    """Return the selected rows in ascending order, and the same order as a selection of those."""
    is_selected = np.zeros(selection.total_count, np.bool_)
    is_selected[selection.indices] = True
    selected_rows = np.flatnonzero(is_selected)
    ranks = allocate_array((selection.total_count,), selected_rows.dtype)
    ranks[selected_rows] = np.arange(len(selected_rows))
    return selected_rows, Selection(ranks[selection.indices], len(selected_rows))


def _get_buffer_dtype(column: Column) -> np.dtype[Any] | None:
    return to_numpy_dtype(column.dtype) if isinstance(column, TensorColumn) else None


def _select_rows(
    selected_rows: NDArray[np.int64], offset: int, row_count: int
) -> tuple[int, NDArray[np.int64]]:
    """Return the number of selected rows before `offset`, and their indices in the next rows."""
    first, end = np.searchsorted(selected_rows, [offset, offset + row_count]).tolist()
    return first, selected_rows[first:end] - offset


def _count_variable_bytes(buffer: ColumnBuffer) -> int:
    """Count Arrow arrays. NumPy arrays have planned sizes, or refer to images in the cache."""
    if isinstance(buffer, dict):
        return sum(map(_count_variable_bytes, buffer.values()))
    return buffer.nbytes if isinstance(buffer, pa.Array) else 0
