"""Immutable columnar storage for the rows that wait to be batched."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._collation.padding import can_view_as_numpy
from .._utils.columns import Index, take_rows

# Maps a name to `Sequences`, to a tensor or list with one entry per row, or to nested `Rows`.
Rows = dict[str, Any]
ItemMask = NDArray[np.bool_]  # One flag for each item of a `Sequences`.


@dataclass(frozen=True)
class Sequences:
    """A column of variable-length rows, stored as concatenated `values` and their `lengths`."""

    values: torch.Tensor
    lengths: Index

    @cached_property
    def offsets(self) -> Index:
        return np.concatenate([[0], self.lengths.cumsum()])

    def get_slices(self, index: Index) -> list[slice]:
        """Return the slice of `values` for each row in `index`."""
        return list(map(slice, self.offsets[index].tolist(), self.offsets[index + 1].tolist()))

    def create_prefix_mask(self, lengths: Index) -> ItemMask:
        """Return the mask that selects the first `lengths[i]` items of each row `i`."""
        return np.arange(len(self.values)) < np.repeat(self.offsets[:-1] + lengths, self.lengths)

    def filter_items(self, mask: ItemMask) -> "Sequences":
        """Return the same rows with only the items that `mask` selects."""
        kept_counts = np.concatenate([[0], mask.cumsum()])
        values = take_rows(self.values, np.flatnonzero(mask))
        return Sequences(values, np.diff(kept_counts[self.offsets]))


def take_column_rows(column: Any, index: Index) -> Any:
    """Return a copy of the rows of `column` at `index`."""
    if isinstance(column, dict):
        return {name: take_column_rows(child, index) for name, child in column.items()}
    if not isinstance(column, Sequences):
        return take_rows(column, index)
    # Consecutive rows are copied as one slice.
    firsts = index[np.diff(index, prepend=-2) != 1]
    lasts = index[np.diff(index, append=-2) != 1]
    spans = map(slice, column.offsets[firsts].tolist(), column.offsets[lasts + 1].tolist())
    values = _concatenate_tensors([column.values[:0], *(column.values[span] for span in spans)])
    return Sequences(values, column.lengths[index])


def concatenate_columns(parts: Sequence[Any], name: str = "the batch") -> Any:
    """Return a copy of the rows of all `parts`. `name` identifies the column in errors."""
    if any(isinstance(part, list) for part in parts):
        # Lists of text are parsed as sequences of numbers in a batch where all are empty.
        parts = [[[] for _ in part.lengths] if _has_no_items(part) else part for part in parts]
    first = parts[0]
    for part in parts:
        if type(part) is not type(first) or (type(part) is dict and part.keys() != first.keys()):
            raise ValueError(
                f"{name} held {_describe_column(first)} in one batch and {_describe_column(part)} "
                "in another; give all batches the same entries in the same form"
            )
    if isinstance(first, dict):
        return {key: concatenate_columns([part[key] for part in parts], repr(key)) for key in first}
    if isinstance(first, list):
        return list(chain.from_iterable(parts))
    if isinstance(first, Sequences):
        # Parts without items must not affect the dtype.
        values = [part.values for part in parts if not _has_no_items(part)] or [first.values]
        return Sequences(
            _concatenate_checked(values, name, ", with the varying axis first"),
            np.concatenate([part.lengths for part in parts]),
        )
    return _concatenate_checked(parts, name, ", or name it in `pad` if its rows differ in length")


def _has_no_items(column: Any) -> bool:
    return isinstance(column, Sequences) and not len(column.values)


def _concatenate_checked(
    tensors: Sequence[torch.Tensor], name: str, extra_hint: str = ""
) -> torch.Tensor:
    if len(shapes := {tuple(tensor.shape[1:]) for tensor in tensors}) > 1:
        raise ValueError(
            f"{name} has items of the shapes {sorted(shapes)[:2]}; give them one shape{extra_hint}"
        )
    return _concatenate_tensors(tensors)


def _concatenate_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate through NumPy if possible, whose huge pages cause fewer page faults."""
    if len({tensor.dtype for tensor in tensors}) == 1 and can_view_as_numpy(tensors[:1]):
        return torch.from_numpy(np.concatenate([tensor.numpy() for tensor in tensors]))
    return torch.cat(list(tensors))


def _describe_column(column: Any) -> str:
    if isinstance(column, dict):
        return f"the entries {list(column)}"
    return "sequences" if isinstance(column, Sequences) else f"a {type(column).__name__}"


def count_bytes(column: Any) -> int:
    """Return the size in bytes of the tensors, text and bytes in `column`."""
    if isinstance(column, dict):
        return sum(map(count_bytes, column.values()))
    if isinstance(column, list):
        return sum(len(item) for item in column if isinstance(item, str | bytes))
    return int((column.values if isinstance(column, Sequences) else column).nbytes)


def serialize_rows(column: Any) -> Any:
    """Convert `column` to data for a state, without copying it."""
    if isinstance(column, dict):
        return {name: serialize_rows(child) for name, child in column.items()}
    if isinstance(column, Sequences):
        return column.values, torch.from_numpy(column.lengths)
    return column


def deserialize_rows(stored: Any) -> Any:
    """Invert `serialize_rows`."""
    if isinstance(stored, dict):
        return {name: deserialize_rows(child) for name, child in stored.items()}
    if isinstance(stored, tuple):
        return Sequences(stored[0].cpu(), stored[1].cpu().numpy())
    return stored.cpu() if isinstance(stored, torch.Tensor) else stored
