"""Validation of the loader's arguments that determine the entries of a batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from .._order.sampling import Downsampler
from .._transforms.image_transform import ImageTransform
from .._utils.checks import check_callable, validate_integer
from .._utils.dtypes import to_numpy_dtype
from .._utils.limits import MAX_CELL_BYTES
from .base import Encoding
from .fields import get_top_level_names

Columns = Sequence[str] | Mapping[str, str | Sequence[str]]
TimeUnit = Literal["s", "ms", "us", "ns"]


@dataclass
class ColumnOptions:
    """The `ParquetLoader` arguments of the same names, normalized to dicts and lists."""

    columns: Any = None
    fill_nulls: Any = None
    dtypes: Any = None
    ragged: Any = ()
    pad: Any = None
    time_unit: TimeUnit = "us"
    images: Any = ()
    map_cells: Any = None
    max_cell_bytes: int = MAX_CELL_BYTES
    encodings: Mapping[str, Encoding] = field(default_factory=dict)
    row_sampler: Downsampler | None = None
    map_rows: Callable[..., Any] | None = None
    max_skipped_rows: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.columns, Mapping):
            _validate_names("the keys of columns", list(self.columns))
            self.columns = {
                key: value
                if isinstance(value, str)
                else _validate_names(f"columns[{key!r}]", value)
                for key, value in self.columns.items()
            }
        elif self.columns is not None:
            self.columns = {name: name for name in _validate_names("columns", self.columns)}
        if self.columns is not None and (not self.columns or [] in self.columns.values()):
            raise ValueError("columns has an empty list; name columns, or pass None for all")
        self.ragged = _validate_names("ragged", self.ragged)
        self.images = _validate_images(self.images)
        self.fill_nulls = _validate_mapping("fill_nulls", self.fill_nulls)
        self.pad = _validate_mapping("pad", self.pad)
        self.map_cells = _validate_mapping("map_cells", self.map_cells)
        self.dtypes = {
            k: _validate_dtype(k, v) for k, v in _validate_mapping("dtypes", self.dtypes).items()
        }
        for name, function in self.map_cells.items():
            check_callable(f"map_cells[{name!r}]", function)
        if self.map_rows is not None:
            check_callable("map_rows", self.map_rows)
        self.max_skipped_rows = validate_integer("max_skipped_rows", self.max_skipped_rows, 0)
        if self.time_unit not in ("s", "ms", "us", "ns"):
            raise ValueError(f"time_unit is {self.time_unit!r}; use 's', 'ms', 'us' or 'ns'")
        self.max_cell_bytes = validate_integer("max_cell_bytes", self.max_cell_bytes, 1)

    def get_weight_entry(self) -> dict[str, str]:
        """Map the `weight_key` of `row_sampler`, if there is one, to the column that it reads."""
        sampler = self.row_sampler
        return {sampler.weight_key: sampler.column} if sampler and sampler.weight_key else {}

    def get_requested_columns(self) -> set[str] | None:
        """Return the top-level columns that `columns` may refer to, or None for all."""
        if self.columns is None:
            return None
        entries = map(to_name_list, (self.columns | self.get_weight_entry()).values())
        return get_top_level_names([name for names in entries for name in names])


def to_name_list(entry: str | list[str]) -> list[str]:
    """Return the column names in one value of `columns`."""
    return [entry] if isinstance(entry, str) else entry


def _validate_names(option: str, names: Any) -> list[str]:
    if isinstance(names, str):
        return [names]
    if isinstance(names, Iterable):
        # A set's order differs between processes.
        names = sorted(names) if isinstance(names, set | frozenset) else list(names)
        if all(isinstance(name, str) for name in names):
            return list(names)
    raise TypeError(f"{option} must be a list of column names, not {names!r}")


def _validate_images(images: Any) -> dict[str, ImageTransform | None]:
    if not isinstance(images, Mapping):
        return dict.fromkeys(_validate_names("images", images))
    for name in _validate_names("the keys of images", list(images)):
        if not isinstance(images[name], ImageTransform):
            raise TypeError(
                f"images[{name!r}] must be an ImageTransform, not {images[name]!r}; pass any "
                "other function in map_cells"
            )
    return dict(images)


def _validate_mapping(option: str, values: Any) -> dict[str, Any]:
    if values is not None and not isinstance(values, Mapping):
        raise TypeError(f"{option} must map names to values, as in {option}={{'name': {values!r}}}")
    return dict(values or {})


def _validate_dtype(name: str, value: Any) -> torch.dtype | type[object]:
    try:
        dtype = value
        if value is not None and not isinstance(value, torch.dtype):  # np.dtype(None) is float64.
            if value != "bfloat16" and np.dtype(value).kind == "O":
                return object
            dtype = getattr(torch, value if value == "bfloat16" else np.dtype(value).name)
        if isinstance(dtype, torch.dtype) and to_numpy_dtype(dtype).kind in "biuf":
            return dtype
    except (TypeError, AttributeError):
        pass
    raise TypeError(f"dtypes has {value!r} for {name!r}; use a number type, bool or object")
