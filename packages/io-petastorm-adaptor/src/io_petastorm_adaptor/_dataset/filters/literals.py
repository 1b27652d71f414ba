"""Converts a filter's values and its column to types in which they compare exactly.

Times become ticks, text becomes bytes, and a value that lies between two of a column's possible
values becomes a fraction. Arrow's own implicit casts round, overflow, or differ by release.
"""

import datetime
import math
import uuid
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._utils.arrow_types import get_storage, get_storage_type, is_bytes

_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_DAY_NANOSECONDS = 86_400 * 10**9


def to_comparable(array: pa.Array) -> pa.Array:
    """Convert `array` to integers, floats, decimals or bytes with the same order.

    Raises:
        TypeError: If its values have no order.
    """
    array = get_storage(array)
    data_type = array.type
    if pa.types.is_temporal(data_type):
        return array.view(pa.int64() if data_type.bit_width == 64 else pa.int32())
    if is_bytes(data_type) or pa.types.is_fixed_size_binary(data_type):
        return array.cast(pa.large_binary())
    if pa.types.is_boolean(data_type):
        return array.cast(pa.int8())
    if pa.types.is_float16(data_type):  # pyarrow 14 has no cast for it.
        values = array.view(pa.uint16()).fill_null(0).to_numpy().view(np.float16)
        return pa.array(values.astype(np.float32), mask=np.asarray(array.is_null()))
    if pa.types.is_decimal(data_type):
        decimal, digits = (pa.decimal128, 38) if data_type.precision <= 38 else (pa.decimal256, 76)
        return array.cast(decimal(digits, data_type.scale))
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type):
        return array
    raise TypeError(f"{data_type} has no order")


def convert_literal(value: Any, data_type: pa.DataType) -> bytes | float | int | Fraction:
    """Convert `value` to the scale of `to_comparable`. Decimals count units of their last digit.

    Raises:
        TypeError, ValueError, ArithmeticError: If `value` is incompatible with `data_type`.
    """
    if str(data_type) == "extension<arrow.uuid>" and isinstance(value, str):
        value = uuid.UUID(value)
    data_type = get_storage_type(data_type)
    if pa.types.is_temporal(data_type):
        return _to_ticks(value, data_type)
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if is_bytes(data_type) or pa.types.is_fixed_size_binary(data_type):
        value = value.bytes if isinstance(value, uuid.UUID) else value
        return (
            value.encode()
            if isinstance(value, str)
            else bytes(memoryview(_unwrap_numpy_scalar(value)))
        )
    if isinstance(value, str):
        value = (
            pa.scalar(value).cast(data_type).as_py() if data_type == pa.bool_() else Decimal(value)
        )
    value = _unwrap_numpy_scalar(value)
    if not isinstance(value, int | float | Decimal | Fraction):
        raise TypeError(f"expected a number, got {value!r}")
    if pa.types.is_floating(data_type):
        return _round_to_type(float(value), data_type)
    if isinstance(value, float | Decimal) and not math.isfinite(value):
        return float(value)
    if pa.types.is_decimal(data_type):  # Take 0.1 as written, not as its binary value.
        return Fraction(str(value)) * int(10**data_type.scale)
    return int(value) if isinstance(value, int) else Fraction(value)


def _unwrap_numpy_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _round_to_type(value: float, data_type: pa.DataType) -> float:
    """Round `value` as a column of `data_type` would, so that `= 0.1` finds a float32's 0.1."""
    with np.errstate(over="ignore"):
        narrow = value if data_type == pa.float64() else float(np.float32(value))
    return narrow if math.isfinite(narrow) else value


def _to_ticks(value: Any, data_type: pa.DataType) -> Fraction:
    if isinstance(value, str):
        value = _parse_time(value, data_type)
    elif isinstance(value, np.datetime64) and np.datetime_data(value)[0] not in _NANOSECONDS:
        value = value.astype("M8[s]")
    elif isinstance(value, np.timedelta64) and np.datetime_data(value)[0] not in _NANOSECONDS:
        value = value.astype("m8[s]")
    elif getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):  # pandas
        zone = getattr(value, "tzinfo", None) and "UTC"
        is_instant = isinstance(value, datetime.datetime)
        value = pa.scalar(value, pa.timestamp("ns", zone) if is_instant else pa.duration("ns"))
    scalar = value if isinstance(value, pa.Scalar) else pa.scalar(value)
    if _classify_time_type(scalar.type) != _classify_time_type(data_type):
        raise TypeError(f"expected a value of type {data_type}, got {scalar.type}")
    if getattr(data_type, "tz", None) and not getattr(scalar.type, "tz", None):
        naive = scalar.cast(pa.timestamp("s")) if pa.types.is_date(scalar.type) else scalar
        scalar = pc.assume_timezone(naive, data_type.tz)
    (tick_count,) = to_comparable(pa.repeat(scalar, 1)).to_pylist()
    return Fraction(tick_count * get_tick_nanoseconds(scalar.type), get_tick_nanoseconds(data_type))


def _parse_time(text: str, data_type: pa.DataType) -> pa.Scalar:
    if pa.types.is_time(data_type):
        return pa.scalar(datetime.time.fromisoformat(text))
    for unit in ("us", "ns"):  # Microseconds have more range, nanoseconds more precision.
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return pa.scalar(text).cast(pa.timestamp(unit, zone))
    raise ValueError(f"expected a date or time in ISO 8601, got {text!r}")


def _classify_time_type(data_type: pa.DataType) -> tuple[bool, bool, bool]:
    is_instant = pa.types.is_timestamp(data_type) or pa.types.is_date(data_type)
    return is_instant, pa.types.is_time(data_type), pa.types.is_duration(data_type)


def get_tick_nanoseconds(data_type: pa.DataType) -> int:
    """Return the duration of one tick of the temporal `data_type`, in nanoseconds."""
    return (
        _DAY_NANOSECONDS
        if data_type == pa.date32()
        else _NANOSECONDS[getattr(data_type, "unit", "ms")]
    )
