"""Converts a batch to an Arrow table that shares no memory with the batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from .._columns.base import Ragged
from .._columns.python_values import from_python

# NumPy has no bfloat16, and Parquet has float16 only from pyarrow 15 on.
_AS_FLOAT32 = {torch.bfloat16} | ({torch.float16} if pa.cpp_version_info.major < 15 else set())


def to_table(batch: Any) -> pa.Table:
    if isinstance(batch, torch.Tensor | np.ndarray | Ragged):
        batch = {"output": batch}
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"write_parquet takes batches that are dicts or tensors, not {type(batch).__name__}; "
            "name the values, as in ({'score': b[0], 'id': b[1]} for b in batches)"
        )
    return pa.table(_convert_entries(batch, ""))


def _convert_entries(batch: Mapping[Any, Any], parent: str) -> dict[str, pa.Array]:
    columns = {str(key): _convert_entry(value, f"{parent}{key}") for key, value in batch.items()}
    lengths = {f"{parent}{key}": len(column) for key, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise ValueError(f"all entries of a batch must have one row count, got {lengths}")
    return columns


def _convert_entry(value: Any, name: str) -> pa.Array:
    if hasattr(value, "_asdict") and value._fields != Ragged._fields:
        value = value._asdict()
    if isinstance(value, Mapping):
        fields = _convert_entries(value, f"{name}.")
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))
    try:
        return _convert_value(value)
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise ValueError(f"cannot write the batch's entry {name!r}: {error}") from error


def _convert_value(value: Any) -> pa.Array:
    if _is_tensor(value):
        return _from_tensor(value)
    if hasattr(value, "_fields"):  # `Ragged`, from any package
        items, offsets = map(_from_tensor, value)
        if not len(offsets) or (offsets[0].as_py(), offsets[-1].as_py()) != (0, len(items)):
            raise ValueError("Ragged offsets must start at 0 and end at len(values)")
        return pa.ListArray.from_arrays(offsets, items)
    if not isinstance(value, list | tuple):
        raise TypeError(
            f"expected a tensor or a list with one value per row, got {value!r:.40}; "
            "convert or omit the entry"
        )
    if not _is_tensor(next((row for row in value if row is not None), None)):
        return _from_python_rows(value)
    if isinstance(value, tuple):
        raise TypeError("a tuple of tensors may be rows or columns; make it a list or a dict")
    if not all(row is None or _is_tensor(row) for row in value):
        raise TypeError("its rows mix tensors and other values; give all rows one type")
    rows = [None if row is None else _from_tensor(row[None]) for row in value]
    null = pa.nulls(1, next(row.type for row in rows if row is not None))
    return pa.concat_arrays([null if row is None else row for row in rows])


def _from_python_rows(rows: Sequence[Any]) -> pa.Array:
    """Convert Python values. Arrow rejects tensors in dicts and lists, so those are taken apart."""
    try:
        return from_python(rows)
    except pa.ArrowException:
        rows = [row._asdict() if hasattr(row, "_asdict") else row for row in rows]
        is_null = pa.array([row is None for row in rows])
        if all(isinstance(row, Mapping | None) for row in rows):
            keys = dict.fromkeys(key for row in rows for key in row or ())
            fields = [_convert_value([(row or {}).get(key) for row in rows]) for key in keys]
            return pa.StructArray.from_arrays(fields, list(map(str, keys)), mask=is_null)
        if all(isinstance(row, list | None) for row in rows):
            offsets = np.cumsum([0, *(len(row or ()) for row in rows)])
            items = _convert_value([item for row in rows for item in row or ()])
            return pa.ListArray.from_arrays(offsets, items, mask=is_null)
        raise


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _from_tensor(values: Any) -> pa.Array:
    """Copy a tensor. Inner axes become variable-size lists, since padded widths vary by batch."""
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype in _AS_FLOAT32 else values).numpy(force=True)
    if not values.ndim:
        raise ValueError("expected one value per row, got a scalar; omit the entry")
    array = pa.array(values.flatten())  # Copy, since the caller may reuse the tensor.
    for axis in range(values.ndim - 1, 0, -1):
        offsets = np.arange(np.prod(values.shape[:axis]) + 1) * values.shape[axis]
        array = pa.ListArray.from_arrays(offsets, array)
    return array
