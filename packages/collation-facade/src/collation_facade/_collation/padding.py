"""Pad sequences of different lengths into one tensor."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from .._utils.columns import ARRAY_TYPES
from .stacking import stack_ints, to_tensor

# Longer rows are copied directly into the batch, without being concatenated first.
_LONG_ROW_BYTES = 1 << 13
_NUMPY_TYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.float32, torch.float64}
)


class Padded(NamedTuple):
    """A padded field outside a mapping, where no `NAME_lengths` entry can be added.

    Attributes:
        values: `[batch, longest, ...]`, each row padded at its end.
        lengths: `[batch]`, int64: the rows' lengths before padding.
    """

    values: torch.Tensor
    lengths: torch.Tensor


def pad_rows(rows: Sequence[Any], padding_value: float) -> Padded:
    """Pad tensors, arrays or lists along their first dimension."""
    if len(rows) == 1 and isinstance(rows[0], ARRAY_TYPES):
        row = to_tensor(rows[0])
        _validate_padding_value(padding_value, row.dtype)
        return Padded(torch.stack((row,)), stack_ints((row.shape[0],)))
    tensors = isinstance(rows[0], torch.Tensor)
    lengths = [row.shape[0] for row in rows] if tensors else list(map(len, rows))
    # Empty rows must not affect the dtype: `torch.tensor([])` would turn token ids into floats.
    full = [row for row, n in zip(rows, lengths, strict=True) if n] if 0 in lengths else rows
    if not full and isinstance(rows[0], list | tuple):
        values = torch.from_numpy(np.full((len(rows), 0), padding_value))
    elif not full:
        values = torch.stack(list(map(to_tensor, rows)))
    elif isinstance(full[0], torch.Tensor):
        values = _pad_tensors(full, lengths, padding_value)
    elif isinstance(full[0], np.ndarray):
        values = _pad_arrays(full, lengths, padding_value)
    else:
        values = _scatter_rows(join_lists(full), lengths, padding_value)
    return Padded(values, stack_ints(lengths))


def _pad_tensors(rows: Any, lengths: list[int], padding_value: float) -> torch.Tensor:
    if _has_long_rows(rows[0], lengths) and can_view_as_numpy(rows):
        return _pad_arrays([row.numpy() for row in rows], lengths, padding_value)
    return _scatter_rows(torch.cat(rows), lengths, padding_value)


def _pad_arrays(rows: Sequence[Any], lengths: list[int], padding_value: float) -> torch.Tensor:
    try:
        if len(rows) == len(lengths) and _has_long_rows(rows[0], lengths):
            return _concatenate_with_padding(rows, lengths, padding_value)
        joined = torch.from_numpy(np.concatenate(rows, casting="no"))
    except TypeError:  # Mixed types, which torch and NumPy promote differently, or a byte order.
        joined = torch.cat(list(map(to_tensor, rows)))
    return _scatter_rows(joined, lengths, padding_value)


def _concatenate_with_padding(
    rows: Sequence[Any], lengths: list[int], padding_value: float
) -> torch.Tensor:
    max_length, item_shape = max(lengths), rows[0].shape[1:]
    padding = np.empty((max_length - min(lengths), *item_shape), rows[0].dtype.newbyteorder("="))
    _validate_padding_value(padding_value, torch.from_numpy(padding).dtype)
    padding.fill(padding_value)
    parts = [part for row in rows for part in (row, padding[: max_length - len(row)])]
    batch = np.empty((len(rows), max_length, *item_shape), padding.dtype)
    np.concatenate(parts, out=batch.reshape(len(rows) * max_length, *item_shape), casting="no")
    return torch.from_numpy(batch)


def join_lists(rows: Sequence[Any]) -> torch.Tensor:
    """Concatenate lists of numbers, arrays or tensors into one tensor."""
    if not all(map(isinstance, rows, repeat((list, tuple, np.ndarray)))):
        raise TypeError("some samples hold a list and others do not")
    items = list(chain.from_iterable(rows))
    if isinstance(items[0], torch.Tensor):
        return torch.stack(items)
    if type(items[0]) is int:
        joined = stack_ints(items)
        if joined.dtype == torch.int64:
            return joined
    return torch.from_numpy(np.array(items))


def _scatter_rows(joined: torch.Tensor, lengths: list[int], padding_value: float) -> torch.Tensor:
    """Pad the concatenated rows in `joined` to the shape `[batch, max(lengths), ...]`."""
    _validate_padding_value(padding_value, joined.dtype)
    max_length = max(lengths)
    shape = (len(lengths), max_length, *joined.shape[1:])
    if min(lengths) == max_length:
        return joined.reshape(shape)
    if not can_view_as_numpy([joined]):
        rows = list(joined.split_with_sizes(lengths))
        return pad_sequence(rows, batch_first=True, padding_value=padding_value)
    items = joined.numpy()
    array = np.full(shape, padding_value, items.dtype)
    array[np.arange(max_length) < np.array(lengths)[:, None]] = items
    return torch.from_numpy(array)


def _has_long_rows(first: Any, lengths: list[int]) -> bool:
    return bool(first.nbytes * sum(lengths) >= _LONG_ROW_BYTES * first.shape[0] * len(lengths))


def can_view_as_numpy(tensors: Sequence[Any]) -> bool:
    """Return whether `Tensor.numpy` works on all `tensors`."""
    return all(t.is_cpu and not t.requires_grad and t.dtype in _NUMPY_TYPES for t in tensors)


@lru_cache(maxsize=256)
def _validate_padding_value(padding_value: float, dtype: torch.dtype) -> None:
    if dtype.is_floating_point or dtype.is_complex:
        fits = not math.isfinite(padding_value) or abs(padding_value) <= torch.finfo(dtype).max
    elif dtype == torch.bool:
        fits = padding_value in (0, 1)
    else:
        fits = torch.iinfo(dtype).min <= padding_value <= torch.iinfo(
            dtype
        ).max and padding_value == int(padding_value)
    if not fits:
        raise ValueError(f"{dtype} cannot hold the padding value {padding_value!r}; choose another")
