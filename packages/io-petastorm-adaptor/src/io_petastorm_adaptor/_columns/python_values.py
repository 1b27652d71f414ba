"""Conversion of Python values to Arrow arrays."""

from typing import Any

import pyarrow as pa


def from_python(values: Any, *, nan_is_null: bool = False) -> pa.Array:
    """Like `pa.array`, but preserve integers above the int64 range, and nanoseconds."""
    try:
        array = pa.array(values, from_pandas=nan_is_null)
    except OverflowError:  # Arrow infers int64 for every Python integer.
        data_type = _to_unsigned_type(pa.infer_type(values, from_pandas=nan_is_null))
        return pa.array(values, data_type, from_pandas=nan_is_null)
    # Arrow truncates pandas timestamps to microseconds.
    has_timestamps = pa.types.is_timestamp(array.type) and isinstance(values, list | tuple)
    if has_timestamps and any(getattr(value, "nanosecond", 0) > 0 for value in values):
        return pa.array(values, pa.timestamp("ns", array.type.tz), from_pandas=nan_is_null)
    return array


def _to_unsigned_type(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_list(data_type):
        return pa.list_(_to_unsigned_type(data_type.value_type))
    return pa.uint64() if data_type == pa.int64() else data_type
