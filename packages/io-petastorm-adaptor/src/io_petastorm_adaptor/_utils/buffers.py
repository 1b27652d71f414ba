"""Concatenates, shuffles and slices rows that are stored in columns."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from threading import Lock
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .threads import ThreadPool

# Rows of one column: a NumPy array of numbers or memoryviews, an Arrow array, or a dict of these.
ColumnBuffer: TypeAlias = Any

WIDE_ROW_BYTES = 32
_MIN_POOLED_BYTES = 1 << 16
_MIN_PARALLEL_BYTES = 16 << 20
_PART_COUNT = 4  # With more, the caller's thread would copy many batches that span two parts.
_UINT8 = pa.uint8()


class Selection:
    """The distinct `indices` of some of `total_count` rows, in output order."""

    def __init__(self, indices: NDArray[np.int64], total_count: int) -> None:
        self.indices = indices
        self.total_count = total_count
        self._arrow_indices: pa.Array | None = None

    @property
    def arrow_indices(self) -> pa.Array:
        """The indices, in 32 bits if they fit, which leaves more of the CPU cache to the rows."""
        if self._arrow_indices is None:  # Threads that race compute equal values.
            dtype = np.int32 if self.total_count <= 2**31 else np.int64
            self._arrow_indices = to_arrow_array(self.indices.astype(dtype))
        return self._arrow_indices

    def compute_destinations(self) -> NDArray[np.int64]:
        """Return each row's index in the output, or the output's length if it is not selected."""
        destinations = np.full(self.total_count, len(self.indices), np.int64)
        destinations[self.indices] = np.arange(len(self.indices))
        return destinations


def slice_rows(buffer: ColumnBuffer, start: int, stop: int) -> ColumnBuffer:
    """Return a view of the rows from `start` to `stop`, in one part of a `ChunkedArray`."""
    if isinstance(buffer, dict):
        return {key: slice_rows(child, start, stop) for key, child in buffer.items()}
    if isinstance(buffer, pa.ChunkedArray):
        (part,) = buffer[start:stop].chunks
        return part
    return buffer[start:stop]


def gather_rows(
    buffers: Sequence[ColumnBuffer],
    selection: Selection | None = None,
    pool: ThreadPool | None = None,
) -> ColumnBuffer:
    """Copy the rows of `buffers`, or a `selection` of them, to contiguous, writable memory.

    With a `pool`, its idle threads gather parts of a large selection. Arrow cannot gather into
    existing memory, so its parts are returned as a `ChunkedArray`.
    """
    first = buffers[0]
    if isinstance(first, dict):
        return {
            key: gather_rows([buffer[key] for buffer in buffers], selection, pool) for key in first
        }
    if selection is None:
        return concatenate(buffers) if isinstance(first, np.ndarray) else pa.concat_arrays(buffers)
    rows, indices = first if len(buffers) == 1 else gather_rows(buffers), selection.indices
    if pool and len(indices) >= _PART_COUNT and rows.nbytes >= _MIN_PARALLEL_BYTES:
        return _take_in_parts(rows, indices, pool)
    if not isinstance(rows, np.ndarray):
        return pc.take(rows, selection.arrow_indices, boundscheck=False)
    if _has_scalar_numbers(rows) and len(indices):
        words = to_arrow_array(rows.view(f"u{rows.itemsize}"))
        taken = pc.take(words, selection.arrow_indices, boundscheck=False)
        return np.ndarray(len(indices), rows.dtype, taken.buffers()[1])
    output = allocate_array((len(indices), *rows.shape[1:]), rows.dtype)
    return rows.take(indices, 0, output, "wrap")  # "raise" would copy the output.


def _take_in_parts(rows: ColumnBuffer, indices: NDArray[np.int64], pool: ThreadPool) -> Any:
    index_parts = np.array_split(indices, _PART_COUNT)
    if isinstance(rows, np.ndarray):
        output = allocate_array((len(indices), *rows.shape[1:]), rows.dtype)
        pairs = list(zip(index_parts, np.array_split(output, _PART_COUNT), strict=True))
        pool.run_subtasks(lambda pair: rows.take(pair[0], 0, pair[1], "wrap"), pairs)
        return output
    parts = {}

    def take_part(index: int) -> None:
        parts[index] = gather_rows([rows], Selection(index_parts[index], len(rows)))

    pool.run_subtasks(take_part, range(_PART_COUNT))
    return pa.chunked_array([parts.pop(index) for index in range(_PART_COUNT)])


def find_part_offsets(buffer: ColumnBuffer) -> set[int]:
    """Return the row offsets at which the parts of a result of `gather_rows` end."""
    if isinstance(buffer, dict):
        return set().union(*map(find_part_offsets, buffer.values()))
    is_chunked = isinstance(buffer, pa.ChunkedArray)
    return set(accumulate(map(len, buffer.chunks))) if is_chunked else set()


class ColumnAssembler:
    """Computes `gather_rows` for buffers that threads add in any order, and frees them early.

    Args:
        destinations: From `selection.compute_destinations`. If given, wide rows are shuffled when
            they are added.
        owns_buffers: Whether nothing else refers to the buffers, so a single one needs no copy.
        dtype: The output's dtype, if the buffers are NumPy arrays. Without `destinations`, they
            may have narrower ones.
    """

    def __init__(
        self,
        selection: Selection | None,
        destinations: NDArray[np.int64] | None,
        *,
        owns_buffers: bool,
        dtype: np.dtype[Any] | None = None,
    ) -> None:
        self._selection, self._destinations = selection, destinations
        self._owns_buffers, self._dtype = owns_buffers, dtype
        self._pending: dict[int, ColumnBuffer] = {}
        self._output: NDArray[Any] | None = None
        self._allocation_lock = Lock()

    def add(self, offset: int, buffer: ColumnBuffer) -> None:
        """Add the rows that start at index `offset` of the input."""
        selection, destinations = self._selection, self._destinations
        if selection is None or destinations is None or not _is_wide(buffer):
            self._pending[offset] = buffer
            return
        # Wide rows are scattered now, while they are in the CPU cache. Unselected rows overwrite
        # one extra row.
        shape = (len(selection.indices) + 1, *buffer.shape[1:])
        with self._allocation_lock:
            if self._output is None:
                self._output = allocate_array(shape, buffer.dtype)
        indices = destinations[offset : offset + len(buffer)]
        output, records = _view_as_records(self._output), _view_as_records(buffer)
        if records.flags.c_contiguous:
            output.put(indices, records, "wrap")
        else:  # `put` is faster, but would copy these records first.
            output[indices] = records

    def finish(self, pool: ThreadPool | None = None) -> ColumnBuffer:
        """Return the output, after all rows have been added."""
        if self._output is not None:
            return self._output[:-1]
        buffers = [self._pending.pop(offset) for offset in sorted(self._pending)]
        if self._dtype is None:
            return self._gather(buffers, pool)
        common_dtype = np.result_type(*{buffer.dtype for buffer in buffers})
        buffers = [_cast_array(buffer, common_dtype) for buffer in buffers]
        return _cast_array(self._gather(buffers, pool), self._dtype)

    def _gather(self, buffers: list[ColumnBuffer], pool: ThreadPool | None) -> ColumnBuffer:
        if self._selection is None:
            is_ready = self._owns_buffers and len(buffers) == 1 and _is_deliverable(buffers[0])
            return buffers[0] if is_ready else gather_rows(buffers)
        if len(buffers) > 1:  # Concatenating first frees the inputs before the shuffle.
            buffers[:] = [gather_rows(buffers)]
        return gather_rows(buffers, self._selection, pool)


def _is_deliverable(buffer: ColumnBuffer) -> bool:
    # Scalars are cheap to copy, and a partition's values may be shared with other windows.
    return isinstance(buffer, pa.Array) or (_is_wide(buffer) and buffer.flags.carray)


def _has_scalar_numbers(rows: NDArray[Any]) -> bool:
    is_number = rows.dtype.kind in "biuf" and rows.itemsize <= 8
    return is_number and rows.ndim == 1 and rows.flags.c_contiguous and rows.flags.aligned


def _is_wide(buffer: ColumnBuffer) -> bool:
    return isinstance(buffer, np.ndarray) and buffer.nbytes >= WIDE_ROW_BYTES * len(buffer)


def _cast_array(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if values.dtype == dtype:
        return values
    output = allocate_array(values.shape, dtype)
    np.copyto(output, values)
    return output


def _view_as_records(rows: NDArray[Any]) -> NDArray[np.void]:
    """Return each row as one element, which NumPy moves with a single copy."""
    if not rows[0].flags.c_contiguous:
        rows = np.ascontiguousarray(rows)
    return rows.reshape(len(rows), -1).view(f"V{rows[0].nbytes}")[:, 0]


def concatenate(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Concatenate arrays of one dtype along their first axis, into new memory."""
    first = arrays[0]
    shape = (sum(map(len, arrays)), *first.shape[1:])
    is_contiguous = all(array.size and array.flags.c_contiguous for array in arrays)
    if len(arrays) == 1 or first.dtype.hasobject or not is_contiguous:
        return np.concatenate(arrays, out=allocate_array(shape, first.dtype))
    # NumPy would release the GIL for each array, and stall the training loop to reacquire it.
    views = [pa.Array.from_buffers(_UINT8, x.nbytes, [None, pa.py_buffer(x)]) for x in arrays]
    return np.ndarray(shape, first.dtype, pa.concat_arrays(views).buffers()[1])


def join_bytes(buffers: Iterable[Any]) -> NDArray[np.uint8]:
    """Concatenate bytes-like objects into new memory."""
    arrays = [np.frombuffer(buffer, np.uint8) for buffer in buffers if len(buffer)]
    return concatenate(arrays) if arrays else np.empty(0, np.uint8)


def allocate_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return an uninitialized array from Arrow's pool, whose reuse of memory saves page faults."""
    byte_count = dtype.itemsize * math.prod(shape)
    if byte_count < _MIN_POOLED_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, pa.allocate_buffer(byte_count))


def to_arrow_array(values: NDArray[Any]) -> pa.Array:
    """Return an Arrow view of a one-dimensional, contiguous numeric array."""
    # `pa.array` would import pandas, which takes longer than most first batches.
    data_type = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(data_type, len(values), [None, pa.py_buffer(values)])
