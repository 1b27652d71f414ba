"""Converts Arrow values to canonical forms that do not depend on their storage type."""

from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._columns.arrays import get_null_mask, view_bytes, view_values
from .._utils.arrow_types import is_bytes, normalize_type
from .._utils.buffers import to_arrow_array
from .._utils.dtypes import get_stored_dtype
from .._utils.hashing import hash_strings, mix_bits

ValueKind = Literal["text", "numbers"]

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_HASH_CHUNK_SIZE = 1 << 15  # Keeps the hash's intermediate arrays in the CPU cache.


def is_text(data_type: pa.DataType) -> bool:
    """Return whether `data_type` holds strings or bytes."""
    return (
        is_bytes(data_type)
        or is_bytes(normalize_type(data_type))
        or pa.types.is_fixed_size_binary(data_type)
    )


def to_floats(array: pa.Array) -> NDArray[np.float64]:
    """Return `array` as a new float64 array, with NaN for null and times in seconds."""
    data_type = array.type
    if pa.types.is_date(data_type):
        return to_floats(array.cast(pa.timestamp("s")))
    if pa.types.is_decimal(data_type) or pa.types.is_null(data_type):
        return to_floats(array.cast(pa.float64()))
    if hasattr(data_type, "unit"):
        ticks = view_values(array.view(pa.int64() if data_type.bit_width == 64 else pa.int32()))
        seconds, remainder = np.divmod(ticks.astype(np.int64), _TICKS_PER_SECOND[data_type.unit])
        floats = seconds + remainder / _TICKS_PER_SECOND[data_type.unit]
    elif get_stored_dtype(data_type) is not None or pa.types.is_boolean(data_type):
        floats = view_values(array).astype(np.float64)
    else:
        raise ValueError(
            f"{data_type} cannot be encoded in this way: Standardized takes numbers and times, as "
            "does Bucketized, and Vocabulary and Hashed also take text. "
            "For a struct, name its field: 'NAME.FIELD'"
        )
    if array.null_count:
        floats[get_null_mask(array)] = np.nan
    return np.asarray(floats)


def collect_floats(array: pa.Array) -> NDArray[np.float64]:
    """Like `to_floats`, but leave out null and NaN, and accept a dictionary array."""
    floats = to_floats(array.dictionary_decode() if pa.types.is_dictionary(array.type) else array)
    is_missing = np.isnan(floats)
    return floats[~is_missing] if is_missing.any() else floats


def to_categories(array: pa.Array) -> pa.Array:
    """Return `array` as `large_binary`, int64, uint64 or float64, with null for NaN."""
    data_type = array.type
    if is_bytes(data_type):
        return array.cast(pa.large_binary())
    if is_text(data_type):
        return array.cast(normalize_type(data_type)).cast(pa.large_binary())
    if data_type in (pa.int64(), pa.uint64()):
        return array
    # Data warehouses export integer ids as decimals with scale 0.
    is_integral = pa.types.is_decimal(data_type) and data_type.scale <= 0
    if is_integral or pa.types.is_integer(data_type) or pa.types.is_boolean(data_type):
        return array.cast(pa.int64())
    floats = round_fractions(to_floats(array))
    return pa.array(floats, mask=np.isnan(floats))


def round_fractions(floats: NDArray[np.float64]) -> NDArray[np.float64]:
    """Round fractions to float32, so that a float32 column matches a request's Python floats."""
    floats = floats + 0.0  # This copies, and turns -0.0 into 0.0.
    may_be_fraction = np.abs(floats) < 2**24
    floats[may_be_fraction] = floats[may_be_fraction].astype(np.float32)
    return floats


def concat_categories(arrays: list[pa.Array]) -> pa.Array:
    """Concatenate results of `to_categories`, in a type that preserves every value's key.

    Raises:
        ValueError: If there is no such type.
    """
    arrays = [array for array in arrays if array.null_count < len(array)] or arrays[:1]
    if len({array.type for array in arrays}) == 1:
        return pa.concat_arrays(arrays)
    for data_type in (pa.int64(), pa.uint64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            converted = [array.cast(data_type) for array in arrays]
            if all(map(pa.Array.equals, map(to_keys, converted), map(to_keys, arrays))):
                return pa.concat_arrays(converted)
    raise ValueError(
        f"no number type holds all values of {sorted({str(array.type) for array in arrays})} "
        "exactly; store the columns in one type"
    )


def get_value_kind(data_type: pa.DataType) -> ValueKind | None:
    """Return whether `data_type` holds text or numbers, or None if it holds only nulls."""
    if pa.types.is_null(data_type):
        return None
    return "text" if is_text(data_type) else "numbers"


def to_keys(categories: pa.Array) -> pa.Array:
    """Return strings unchanged, and numbers as uint64. An integral float has its integer's key."""
    if categories.type != pa.float64():
        return categories if is_text(categories.type) else categories.view(pa.uint64())
    floats = view_values(categories)
    is_integral = (np.floor(floats) == floats) & (floats >= -(2.0**63)) & (floats < 2.0**63)
    words = floats.view(np.int64).copy()
    words[is_integral] = floats[is_integral]
    null_mask = get_null_mask(categories) if categories.null_count else None
    return pa.array(words.view(np.uint64), mask=null_mask)


def hash_keys(keys: pa.Array) -> NDArray[np.uint64]:
    """Return the 64-bit hash of each of `keys`. The hash of a null is unspecified."""
    if not is_text(keys.type):
        return mix_bits(view_values(keys))
    starts = range(0, len(keys) or 1, _HASH_CHUNK_SIZE)
    return np.concatenate(
        [hash_strings(*view_bytes(keys.slice(start, _HASH_CHUNK_SIZE))) for start in starts]
    )


def take_values(array: pa.Array, indices: NDArray[np.int64]) -> pa.Array:
    return array.take(to_arrow_array(indices))
