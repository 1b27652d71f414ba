"""Converts the rows of a serving request to Arrow arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from .._columns.arrays import flatten_lists, get_list_levels, view_values
from .._columns.fields import find_path, get_field
from .._columns.python_values import from_python

# By Arrow type id, the Python types that `pa.array` converts to it without guessing.
_PYTHON_TYPES = {
    data_type.id: {python_type, type(None)}
    for python_type, data_types in {
        str: (pa.string(), pa.large_string()),
        int: (pa.int8(), pa.int16(), pa.int32(), pa.int64()),
        float: (pa.float32(), pa.float64()),
    }.items()
    for data_type in data_types
}


class RawRows:
    """An Arrow table, a data frame, a dict of lists or a list of dicts, converted on demand.

    Attributes:
        names: The top-level columns.
    """

    def __init__(self, rows: Any) -> None:
        if isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
            keys = dict.fromkeys(key for row in rows for key in row)
            rows = {key: [row.get(key) for row in rows] for key in keys}
        names = getattr(rows, "column_names", getattr(rows, "columns", None))
        if names is None and not isinstance(rows, Mapping):
            raise TypeError(
                "rows must be an Arrow table, a data frame, a dict of lists or a list of dicts, "
                f"not {type(rows).__name__}"
            )
        self._rows = rows
        self.names = [name for name in (rows if names is None else names) if isinstance(name, str)]
        self._arrays: dict[str, pa.Array] = {}

    def get_column(
        self, name: str, type_hint: pa.DataType | None = None, *, nan_is_null: bool = True
    ) -> pa.Array:
        """Return the top-level column `name`. In a pandas column, NaN is always null.

        The result has the type `type_hint` if the column is a list of such scalars or maps.
        """
        if name not in self._arrays:
            try:
                array = self._arrays[name] = _to_array(self._rows[name], type_hint, nan_is_null)
            except (TypeError, ValueError, OverflowError) as error:
                raise ValueError(f"column {name!r} must be a list of one type: {error}") from None
            if len(array) != len(next(iter(self._arrays.values()))):
                lengths = {key: len(value) for key, value in self._arrays.items()}
                raise ValueError(f"the columns have different lengths: {lengths}")
        return self._arrays[name]

    def find_field(self, name: str) -> pa.Array:
        """Return the column or struct field with the dotted `name`."""
        try:
            path = find_path("the encoder", name, self.names, lambda top: self.get_column(top).type)
        except ValueError:
            # Structs that are all None, or lists of them that are all empty, have no fields.
            parent = self.find_field(name.rpartition(".")[0]) if "." in name else None
            if parent is None or not pa.types.is_null(get_list_levels(parent.type)[1]):
                raise
            return parent
        return get_field(self.get_column(path[0]), path[1:])


def check_ids_unrounded(array: pa.Array) -> None:
    """Raise `ValueError` if `array` holds floats that are too large to be exact integers."""
    values = flatten_lists(array)
    if values.type != pa.float64():
        return
    floats = view_values(values.drop_null())
    if len(rounded := floats[(np.abs(floats) >= 2.0**53) & (np.abs(floats) <= 2.0**64)]):
        raise ValueError(
            f"it holds the float {rounded[0]}, which is too large to keep an id's last digits. "
            "pandas converts integers with nulls to floats; prevent that with "
            "dtype_backend='pyarrow' or the type 'Int64'"
        )


def _to_array(values: Any, type_hint: pa.DataType | None, nan_is_null: bool) -> pa.Array:
    python_types = _PYTHON_TYPES.get(type_hint.id) if type_hint is not None else None
    if python_types and type(values) is list and python_types.issuperset(map(type, values)):
        return pa.array(values, type_hint)  # This saves both inferring a type and casting it.
    if type_hint is not None and pa.types.is_map(type_hint) and isinstance(values, list):
        return pa.array(values, type_hint)  # Arrow never infers a map.
    if isinstance(values, str | bytes):  # Arrow would make a row of each character.
        raise TypeError(f"received {values!r:.40}")
    if hasattr(values, "to_arrow"):
        values = values.to_arrow()
    elif isinstance(values, torch.Tensor) or getattr(values, "ndim", 1) > 1:
        values = values.tolist()
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = from_python(values, nan_is_null=nan_is_null or hasattr(values, "isna"))
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
