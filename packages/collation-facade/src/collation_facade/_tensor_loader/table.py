"""Nested columns of equal length, from which batches are gathered."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from .._utils.columns import (
    ARRAY_TYPES,
    NUMERIC_KINDS,
    Index,
    as_tensor,
    count_rows,
    select_rows,
    take_rows,
)
from .._utils.containers import get_fields, is_container, rebuild_container
from .._utils.device import move_batch
from .._utils.nesting import FieldPath, describe_field, format_path, is_ragged, map_fields
from .._utils.pinning import allocate_pinned, pin_batch
from .fingerprint import Fingerprint, get_sample_index

# One gather serves several batches, as long as each column's rows fit the CPU cache.
_COLUMN_BYTES = 1 << 19
_GATHER_BYTES = 1 << 25
_GATHER_BATCHES = 128


class Table:
    """Holds the columns of `tensors` without copying them, and gathers batches by row index."""

    def __init__(self, tensors: Any) -> None:
        if isinstance(tensors, TensorDataset):
            tensors = tensors.tensors
        if isinstance(tensors, list) and any(map(is_container, tensors)):
            raise TypeError(
                f"tensors is a list of {len(tensors)} entries that may be samples or fields; give "
                "samples as collate(samples), and fields in a tuple or dict"
            )
        self._columns: dict[FieldPath, Any] = {}
        self._offsets_devices: dict[FieldPath, torch.device] = {}
        self._layout = self._collect_columns(tensors, ())
        if not self._columns:
            raise ValueError(f"tensors is {tensors!r}; give at least one tensor or array")
        (first, self.row_count), *others = ((p, count_rows(c)) for p, c in self._columns.items())
        for path, row_count in others:
            if row_count != self.row_count:
                raise ValueError(
                    f"{describe_field(path)} has {row_count} rows, but {describe_field(first)} has "
                    f"{self.row_count}; give every field one entry per row along its first "
                    "dimension"
                )
        self.fingerprint, sample = Fingerprint(), get_sample_index(self.row_count)
        for path, column in self._columns.items():
            self.fingerprint.add(format_path(path), _gather_rows(column, sample))

    def count_batches_per_gather(self, batch_size: int) -> int:
        """Return how many batches of `batch_size` rows to gather in one operation."""
        buffers = [c.values if is_ragged(c) else c for c in self._columns.values()]
        if any(getattr(buffer, "requires_grad", False) for buffer in buffers):
            return 1  # Each batch needs its own autograd graph, from the current values.
        sizes = [getattr(buffer, "nbytes", 8 * self.row_count) for buffer in buffers]
        fraction = min(_COLUMN_BYTES / max(1, *sizes), _GATHER_BYTES / max(1, sum(sizes)))
        return max(1, min(_GATHER_BATCHES, int(fraction * self.row_count / batch_size)))

    def gather_batches(
        self, index: Index, sizes: list[int], *, pin_memory: bool = False
    ) -> Iterator[Any]:
        """Yield the rows at `index` in batches of the given `sizes`."""
        chunks = (
            self._gather_column_batches(path, index, sizes, pin_memory) for path in self._columns
        )
        return _assemble_batches(self._layout, chunks, len(sizes))

    def _gather_column_batches(
        self, path: FieldPath, index: Index, sizes: list[int], pin_memory: bool
    ) -> Any:
        gather = _gather_pinned_rows if pin_memory else _gather_rows
        rows = gather(self._columns[path], index)
        chunks = _split_rows(rows, sizes)
        if pin_memory and is_ragged(rows) and len(sizes) > 1:  # `_split_rows` computed new offsets.
            chunks = [chunk._replace(offsets=pin_batch(chunk.offsets)) for chunk in chunks]
        if device := self._offsets_devices.get(path):
            return [chunk._replace(offsets=move_batch(chunk.offsets, device)) for chunk in chunks]
        return chunks

    def _collect_columns(self, node: Any, path: FieldPath) -> Any:
        """Record the columns under `node`, and return its structure with None for each column."""
        if is_ragged(node) and isinstance(node.offsets, torch.Tensor) and not node.offsets.is_cpu:
            # Splitting reads the offsets, and each read from a device would synchronize with it.
            self._offsets_devices[path] = node.offsets.device
            self._columns[path] = node._replace(offsets=node.offsets.cpu())
        elif is_ragged(node) or (path and isinstance(node, list)):
            self._columns[path] = node
        elif is_container(node):
            return map_fields(self._collect_columns, node, path)
        elif not isinstance(node, ARRAY_TYPES):
            raise TypeError(
                f"{describe_field(path)} is of type {type(node).__name__}; give a tensor or a "
                "NumPy array (from pandas, `.to_numpy()`)"
            )
        elif node.ndim == 0:
            raise ValueError(f"{describe_field(path)} has no dimensions; give it one entry per row")
        elif isinstance(node, torch.Tensor) and (node.layout != torch.strided or node.is_nested):
            raise TypeError(
                f"{describe_field(path)} is a sparse or nested tensor; give a dense one"
            )
        else:
            self._columns[path] = node
        return None


def _gather_rows(column: Any, index: Index) -> Any:
    rows = take_rows(column, index)
    if isinstance(rows, np.ndarray):
        return as_tensor(rows) if rows.dtype.kind in NUMERIC_KINDS else rows.tolist()
    if is_ragged(rows):
        return rows._make(map(torch.as_tensor, rows))
    return rows.contiguous() if isinstance(rows, torch.Tensor) else rows


def _gather_pinned_rows(column: Any, index: Index) -> Any:
    """Gather into pinned memory: directly for dense columns, else with one more copy."""
    if isinstance(column, np.ndarray) and column.flags.carray and column.dtype.isnative:
        column = as_tensor(column) if column.dtype.kind in NUMERIC_KINDS else column
    if type(column) is torch.Tensor and column.is_cpu and not column.requires_grad:
        pinned = allocate_pinned((len(index), *column.shape[1:]), column.dtype)
        select_rows(column, index, pinned)
        return pinned
    return pin_batch(_gather_rows(column, index))


def _split_rows(rows: Any, sizes: list[int]) -> Any:
    if len(sizes) == 1:
        return [rows]
    if isinstance(rows, torch.Tensor):
        # Views from `split` share a version counter, so writing to one would invalidate the
        # backward pass of the others.
        return rows.unsafe_split_with_sizes(sizes)
    row_bounds = [0, *accumulate(sizes)]
    if isinstance(rows, list):
        return [rows[start:stop] for start, stop in pairwise(row_bounds)]
    bounds = rows.offsets[row_bounds].tolist()
    values = _split_rows(rows.values, [stop - start for start, stop in pairwise(bounds)])
    offsets = [rows.offsets[a : b + 1] - rows.offsets[a] for a, b in pairwise(row_bounds)]
    return list(map(rows._make, zip(values, offsets, strict=True)))


def _assemble_batches(layout: Any, chunks: Iterator[Sequence[Any]], count: int) -> Iterator[Any]:
    """Combine the columns' `chunks` into `count` batches with the structure of `layout`.

    For dicts, tuples and lists, no Python code runs per batch.
    """
    if layout is None:
        return iter(next(chunks))
    fields = get_fields(layout)
    children = [_assemble_batches(child, chunks, count) for child in fields.values()]
    batches = zip(*children, strict=True) if children else repeat((), count)
    if type(layout) is tuple:
        return batches
    if type(layout) is list:
        return map(list, batches)
    dicts = map(dict, map(zip, repeat(tuple(fields)), batches))
    return dicts if type(layout) is dict else map(rebuild_container, repeat(layout), dicts)
