"""Converts a batch of rows to a batch of groups or of sliding windows."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._dataset.dataset import Dataset
from .._utils.arrow_types import get_storage_type, is_list
from .arrays import compute_offsets
from .base import Ragged
from .fields import find_path, get_field_type
from .options import ColumnOptions
from .scalars import validate_fill_value

_SIGNED_DTYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Grouping:
    """The layout of each entry under `group_by`.

    Args:
        has_windows: Whether the loader has a `sliding_window`, whose entries need no padding.

    Attributes:
        pads_groups: Whether an entry is padded to the longest group of its batch.
        row_options: `options`, less the `pad` values that apply only to the axis of the groups.
    """

    def __init__(
        self, dataset: Dataset, options: ColumnOptions, group_by: str, *, has_windows: bool
    ) -> None:
        columns = options.columns or {name: name for name in dataset.names}
        self._group_keys = {
            key
            for key, source in columns.items()
            if source == group_by and not {key, source} & options.map_cells.keys()
        }
        self._pad_values: dict[str, Any] = {}
        row_pad = dict(options.pad)
        for key, source in () if has_windows else columns.items():
            names = {key} if isinstance(source, list) else {key, source}
            if key in self._group_keys or not names & options.pad.keys():
                continue
            if f"{key}_lengths" in columns:
                raise ValueError(
                    f"pad would add '{key}_lengths', which exists; rename one of them in columns"
                )
            self._pad_values[key] = options.pad[key if key in options.pad else source]
            if isinstance(source, list) or not _has_inner_axis(dataset, options, source, names):
                row_pad = {name: value for name, value in row_pad.items() if name not in names}
        self.pads_groups = bool(self._pad_values)
        self.row_options = replace(options, pad=row_pad)

    def stack_windows(self, rows: Mapping[str, Any], length: int) -> dict[str, Any]:
        """Reshape the entries of `rows`, which holds consecutive windows of `length` rows."""
        return {
            key: _select_window_starts(value, length)
            if key in self._group_keys
            else _map_leaves(_to_windows, key, value, length)
            for key, value in rows.items()
        }

    def nest_groups(self, rows: Mapping[str, Any], lengths: NDArray[np.int64]) -> dict[str, Any]:
        """Nest the entries of `rows`, which holds consecutive groups with these `lengths`."""
        offsets = compute_offsets(lengths)
        batch: dict[str, Any] = {}
        for key, value in rows.items():
            if key in self._group_keys:
                batch[key] = _select_rows(value, offsets[:-1])
            elif key in self._pad_values:
                batch[key] = _map_leaves(_pad_groups, key, value, lengths, self._pad_values[key])
                batch[f"{key}_lengths"] = torch.from_numpy(lengths.copy())
            elif key not in batch:  # The lengths of the groups replace those of padded lists.
                batch[key] = _map_leaves(_to_ragged, key, value, offsets)
        return batch


def _has_inner_axis(
    dataset: Dataset, options: ColumnOptions, source: str, names: Collection[str]
) -> bool:
    """Return whether the values of one row of the column `source` can be padded."""
    is_decoded = any(name in options.map_cells or name in options.images for name in names)
    if is_decoded or (
        source in dataset.petastorm_fields and dataset.petastorm_fields[source].shape
    ):
        return True
    path = find_path("columns", source, dict.fromkeys(dataset.names), dataset.get_type)
    return is_list(get_storage_type(get_field_type(dataset.get_type(path[0]), path[1:])))


def _map_leaves(function: Callable[..., Any], key: str, value: Any, *arguments: Any) -> Any:
    """Apply `function(key, leaf, *arguments)` to each tensor or list in the entry `value`."""
    if isinstance(value, dict):
        return {
            name: _map_leaves(function, f"{key}.{name}", field, *arguments)
            for name, field in value.items()
        }
    if isinstance(value, Ragged):
        raise ValueError(
            f"with group_by, the lists of varying length in {key!r} need one shape; "
            f"pass pad={{{key!r}: VALUE}}, or dtypes={{{key!r}: object}}"
        )
    return function(key, value, *arguments)


def _select_rows(value: Any, indices: NDArray[np.int64]) -> Any:
    if isinstance(value, torch.Tensor):
        return _view_as_signed(value)[torch.from_numpy(indices)].view(value.dtype)
    return [value[index] for index in indices.tolist()]


def _select_window_starts(value: Any, length: int) -> Any:
    starts = value[::length]
    return starts.contiguous() if isinstance(starts, torch.Tensor) else starts


def _to_windows(key: str, value: Any, length: int) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.unflatten(value, 0, (value.shape[0] // length, length))
    return [value[start : start + length] for start in range(0, len(value), length)]


def _to_ragged(key: str, value: Any, offsets: NDArray[np.int64]) -> Any:
    if isinstance(value, torch.Tensor):
        return Ragged(value, torch.from_numpy(offsets.copy()))
    return [value[start:stop] for start, stop in pairwise(offsets.tolist())]


def _pad_groups(key: str, value: Any, lengths: NDArray[np.int64], pad_value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"pad needs numbers, but {key!r} holds Python values")
    is_row = np.arange(lengths.max()) < lengths[:, None]
    padded = value.new_full(
        (*is_row.shape, *value.shape[1:]), _validate_pad(key, pad_value, value.dtype)
    )
    indices = torch.from_numpy(np.flatnonzero(is_row))
    _view_as_signed(padded).flatten(0, 1).index_copy_(0, indices, _view_as_signed(value))
    return padded


def _view_as_signed(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` with a dtype that torch can index, which its wide unsigned types are not."""
    return tensor.view(_SIGNED_DTYPES[tensor.dtype]) if tensor.dtype in _SIGNED_DTYPES else tensor


@lru_cache
def _validate_pad(key: str, pad_value: Any, dtype: torch.dtype) -> Any:
    validate_fill_value(f"pad for {key!r}", pad_value, dtype)
    return pad_value
