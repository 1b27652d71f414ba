"""Slices and filters record batches."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._utils.arrow_types import is_list, normalize_type

_MIN_RUN_BYTES = 4 << 10


class ExtraRowsError(OSError):
    """Corruption that Arrow may not report: its later releases drop the extra rows."""

    def __str__(self) -> str:
        return "corrupt column: more rows than the footer declares"


class RowQueue:
    """Returns the rows of `batches` in tables of any length."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._pending: list[pa.RecordBatch] = []

    def take(self, row_count: int) -> pa.Table:
        while sum(map(len, self._pending)) < row_count:
            if (batch := next(self._batches, None)) is None:
                raise OSError("corrupt column: fewer rows than the footer declares")
            self._pending.append(batch)
        table = pa.Table.from_batches(self._pending)
        self._pending = table[row_count:].to_batches() if row_count < len(table) else []
        return table[:row_count]

    def check_empty(self) -> None:
        if self._pending or any(map(len, self._batches)):
            raise ExtraRowsError


def slice_batches(
    batches: Sequence[pa.RecordBatch], start: int, stop: int
) -> Iterator[pa.RecordBatch]:
    """Yield the rows from `start` to `stop` of the concatenated `batches`."""
    for batch in batches:
        low, high = max(start, 0), min(stop, len(batch))
        if low < high:
            yield batch if high - low == len(batch) else batch[low:high]
        start, stop = start - len(batch), stop - len(batch)


def copy_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return a copy of `batch` that retains no rows outside it."""
    return pa.record_batch(
        [pa.concat_arrays([column]) for column in batch.columns], schema=batch.schema
    )


def filter_batch(batch: pa.RecordBatch, mask: NDArray[np.bool_]) -> pa.RecordBatch:
    if not batch.num_columns:
        return batch[: np.count_nonzero(mask)]
    bits = pa.py_buffer(np.packbits(mask, bitorder="little"))
    arrow_mask = pa.Array.from_buffers(pa.bool_(), len(mask), [None, bits])
    try:
        return _filter_columns(batch, mask, arrow_mask)
    except pa.ArrowNotImplementedError:  # Arrow cannot filter views of text.
        columns = [column.cast(normalize_type(column.type)) for column in batch.columns]
        return _filter_columns(pa.record_batch(columns, batch.schema.names), mask, arrow_mask)


def _filter_columns(
    batch: pa.RecordBatch, mask: NDArray[np.bool_], arrow_mask: pa.Array
) -> pa.RecordBatch:
    """Filter `batch`. For long lists, concatenating runs is far faster than Arrow's filter."""
    if not any(map(is_list, batch.schema.types)):
        return batch.filter(arrow_mask)
    runs = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    columns = [
        pa.concat_arrays([column[start:stop] for start, stop in runs.tolist()])
        if is_list(column.type) and 0 < len(runs) * _MIN_RUN_BYTES < column.nbytes
        else column.filter(arrow_mask)
        for column in batch.columns
    ]
    return pa.record_batch(columns, batch.schema.names)
