"""Verifies INT96 timestamps, whose range and precision exceed those of any Arrow unit.

Arrow drops their last digits when it reads microseconds, and wraps outside the years 1677 to 2262
when it reads nanoseconds, both silently. Decoding in both units reveals either loss.
"""

import numpy as np
import pyarrow as pa

from .._utils.errors import ColumnError

_NANOSECOND_RANGE = 2**63 // 1000
# Older pyarrow writes a negative time of day before 1970, and Spark a negative day too where its
# sum overflows, near the end of its range. Arrow reads both as unsigned, which adds this much.
_NEGATIVE_TIME_MICROS, _NEGATIVE_TIME_NANOS = divmod(2**64, 1000)
_NEGATIVE_DAY_MICROS = 2**32 * 86_400 * 10**6 % 2**64


def verify_timestamps(name: str, requested: pa.Array, other: pa.Array) -> pa.Array:
    """Return `requested`, or raise if `other`, the same column in the other unit, shows a loss."""
    data_type = requested.type
    if data_type == other.type:
        return requested
    if pa.types.is_timestamp(data_type):
        return _verify_leaf(name, requested, other)
    # Copies start at their first row, so that their children line up.
    requested, other = pa.concat_arrays([requested]), pa.concat_arrays([other])
    pairs = zip(_get_children(requested), _get_children(other), strict=True)
    children = [verify_timestamps(name, *pair) for pair in pairs]
    buffers = requested.buffers()[: data_type.num_buffers]
    return pa.Array.from_buffers(data_type, len(requested), buffers, children=children)


def _get_children(array: pa.Array) -> list[pa.Array]:
    if pa.types.is_struct(array.type):
        return [array.field(index) for index in range(array.type.num_fields)]
    return [array.values]


def _verify_leaf(name: str, requested: pa.Array, other: pa.Array) -> pa.Array:
    is_nanoseconds = requested.type.unit == "ns"
    micros, nanos = (
        array.view(pa.int64()).fill_null(0).to_numpy()
        for array in ((other, requested) if is_nanoseconds else (requested, other))
    )
    remainder = nanos - micros * 1000
    is_out_of_range = np.abs(micros) > _NANOSECOND_RANGE
    negative_time = is_out_of_range & (remainder != 0)
    if negative_time.any():
        micros = micros - negative_time * np.int64(_NEGATIVE_TIME_MICROS)
        is_out_of_range = np.abs(micros) > _NANOSECOND_RANGE
        micros -= (negative_time & (micros < -(2**62))) * np.int64(_NEGATIVE_DAY_MICROS)
    if is_nanoseconds and is_out_of_range.any():
        raise ColumnError(
            f"column {name!r} has a time outside the years 1677 to 2262, which nanoseconds "
            "cannot hold; pass time_unit='us'"
        )
    if is_nanoseconds or not remainder.any():
        return requested
    if (remainder != negative_time * _NEGATIVE_TIME_NANOS).any():
        raise ColumnError(f"column {name!r} would lose its nanoseconds; pass time_unit='ns'")
    return pa.array(micros, requested.type, mask=requested.is_null().to_numpy(zero_copy_only=False))
