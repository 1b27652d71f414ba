"""Count and select the rows of a column: a tensor, an array, a ragged pair or a list."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .containers import get_fields, is_container
from .device import move_batch
from .nesting import is_ragged

Index = NDArray[np.int64]
ARRAY_TYPES = (torch.Tensor, np.ndarray)
NUMERIC_KINDS = "biufc"
IGNORE_INDEX = -100  # The label that torch's losses and transformers ignore.
# torch cannot index these types on every device, so they are viewed as signed.
_SIGNED_DTYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Convert `array` to a contiguous tensor, without copying where torch allows that."""
    # NumPy considers a reversed axis of length 1 contiguous, but torch rejects its stride.
    if array.flags.carray and array.dtype.isnative and min(array.strides, default=0) >= 0:
        return torch.from_numpy(array)
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def count_rows(column: Any) -> int:
    return len(column.offsets) - 1 if is_ragged(column) else len(column)


def take_rows(column: Any, index: Index) -> Any:
    """Return a copy of the rows at `index`, of the same type as `column`."""
    if isinstance(column, torch.Tensor):
        return select_rows(column, index)
    if isinstance(column, np.ndarray):
        # `take` is faster, but it would first copy the whole of a strided array.
        return column.take(index, axis=0) if column.flags.c_contiguous else column[index]
    if is_ragged(column):
        return _take_ragged(column, index)
    return [column[row] for row in index.tolist()]


def select_rows(
    column: torch.Tensor, index: Index, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Copy the rows of `column` at `index` into `out`, or into a new tensor."""
    if (signed := _SIGNED_DTYPES.get(column.dtype)) is not None:
        signed_out = None if out is None else out.view(signed)
        return select_rows(column.view(signed), index, signed_out).view(column.dtype)
    return torch.index_select(
        column, 0, move_batch(torch.from_numpy(index), column.device), out=out
    )


def _take_ragged(column: Any, index: Index) -> Any:
    source_offsets = torch.as_tensor(column.offsets)
    rows = torch.from_numpy(index).to(source_offsets.device)
    starts, stops = source_offsets[rows].cpu().numpy(), source_offsets[rows + 1].cpu().numpy()
    offsets = np.zeros(len(index) + 1, np.int64)
    np.cumsum(stops - starts, out=offsets[1:])
    item_index = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts)
    return column._make(
        (take_rows(column.values, item_index), torch.from_numpy(offsets).to(source_offsets))
    )


def is_value_list(node: Any) -> bool:
    """Return whether `node` is a list or tuple of scalars, such as names, and not of columns."""
    if type(node) not in (list, tuple):
        return False
    for entry in node:
        if entry is not None:
            return not (isinstance(entry, ARRAY_TYPES) or is_container(entry))
    return True


def is_row_list(node: Any) -> bool:
    """Return whether `node` is a list or tuple that collation left with one entry per row."""
    return type(node) in (list, tuple) and (is_value_list(node) or any(map(_is_unstackable, node)))


def is_column(node: Any) -> bool:
    return isinstance(node, ARRAY_TYPES) or is_ragged(node) or is_row_list(node)


def find_row_count(batch: Any) -> int | None:
    """Return the length of the first column in `batch`, or None if it has no column."""
    if isinstance(batch, ARRAY_TYPES):
        return batch.shape[0] if batch.ndim else None
    if is_column(batch):
        return count_rows(batch)
    children = get_fields(batch).values() if is_container(batch) else ()
    return next((rows for rows in map(find_row_count, children) if rows is not None), None)


def can_be_transposed(entries: list[Any], row_count: int) -> bool:
    """Return whether each of `entries` has `row_count` rows, as in a list that was collated."""
    return not is_row_list(entries) and all(find_row_count(x) == row_count for x in entries)


def _is_unstackable(entry: Any) -> bool:
    return entry is None or (
        isinstance(entry, np.ndarray) and entry.dtype.kind not in NUMERIC_KINDS
    )
