"""Conversions between Arrow, NumPy and torch dtypes, and casts that detect changed values."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from .pinning import allocate_pinned

# Few torch operations support these unsigned dtypes.
_WIDENED_DTYPES = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}
_STORED_DTYPES = {
    pa.from_numpy_dtype(dtype).id: dtype
    for dtype in map(np.dtype, ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
}


def get_stored_dtype(data_type: pa.DataType) -> np.dtype[Any] | None:
    """Return the NumPy dtype with the layout of an Arrow integer or float type, else None."""
    return _STORED_DTYPES.get(data_type.id)


@cache
def to_tensor_dtype(stored: np.dtype[Any]) -> torch.dtype:
    """Return the default tensor dtype for values stored as `stored`."""
    dtype: torch.dtype = getattr(torch, _WIDENED_DTYPES.get(stored.name, stored.name))
    return dtype


@cache
def to_numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """Return the dtype of the arrays that become tensors of `dtype`: float32 for bfloat16."""
    return np.dtype("float32" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch."))


def to_tensor(values: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(values)
    return tensor.to(dtype) if dtype == torch.bfloat16 else tensor


def to_tensors(arrays: Iterable[NDArray[Any]], dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Convert `arrays` to tensors lazily.

    Unlike views of one tensor, each has its own version counter, so modifying one does not break
    another's backward pass, and its own storage, so saving one does not save the others.
    """
    if dtype == torch.bfloat16:
        return (to_tensor(array, dtype) for array in arrays)
    return map(torch.from_numpy, arrays)


def to_bfloat16_tensors(values: NDArray[Any], lengths: Sequence[int]) -> Sequence[torch.Tensor]:
    """Cast `values`, and split its first axis into `lengths`. Each tensor has its own storage.

    This takes two calls. A cast for each tensor would pass the GIL between threads each time.
    """
    cast = to_tensor(values, torch.bfloat16)
    return torch.split_with_sizes_copy(cast, lengths)  # type: ignore[func-returns-value, return-value]


def to_pinned_tensors(
    values: NDArray[Any], dtype: torch.dtype, lengths: Sequence[int]
) -> Sequence[torch.Tensor]:
    """Copy `values` into one pinned allocation, and split its first axis into `lengths`.

    The views share a storage, but each has its own version counter.
    """
    pinned = allocate_pinned(values.shape, dtype)
    if dtype == torch.bfloat16:
        pinned.copy_(torch.from_numpy(values))
    else:
        np.copyto(pinned.numpy(), values)
    return pinned.unsafe_split_with_sizes(lengths)


def cast_checked(
    values: NDArray[Any], dtype: np.dtype[Any], *, exact: bool = False
) -> NDArray[Any]:
    """Cast `values` to `dtype`. Only casts to floats may round, and with `exact` no integer may.

    Raises:
        OverflowError: With the first value that `dtype` cannot represent.
    """
    if values.dtype == dtype:
        return values
    with np.errstate(invalid="ignore", over="ignore"):
        result = values.astype(dtype)
        if not values.size or (values.dtype.kind == "b"):
            return result
        if dtype.kind == "f" and not (exact and values.dtype.kind in "iu"):
            if np.can_cast(values.dtype, dtype) or not np.isinf(result).any():
                return result
            changed = np.isinf(result) & np.isfinite(values)
        elif values.dtype.kind in "iu" and _can_represent(
            dtype, int(values.min()), int(values.max())
        ):
            return result
        else:
            changed = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
            if dtype.kind == "f":  # The inverse cast saturates beyond the integer range.
                changed |= result.astype(np.float64) >= float(np.iinfo(values.dtype).max + 1)
    if changed.any():
        raise OverflowError(f"{values[changed][0].item()!r} does not fit {dtype}")
    return result


def to_numeric_array(value: Any) -> NDArray[Any] | None:
    """Convert `value` to an array that torch supports, in native byte order, else return None."""
    if type(value) is not np.ndarray and isinstance(value, torch.Tensor):  # `isinstance` is slow.
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, tuple) and not all(map(np.isscalar, value)):
        return None  # Stacking a pair such as an image and its mask would force one dtype.
    try:
        array = np.asarray(value)
    except ValueError:  # An inhomogeneous sequence.
        return None
    if not is_numeric_dtype(array.dtype):
        return None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def is_numeric_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.char not in "gG"  # torch has no long double.


def _can_represent(dtype: np.dtype[Any], low: int, high: int) -> bool:
    if dtype.kind == "f":
        return bool(max(-low, high) <= 2 ** (np.finfo(dtype).nmant + 1))
    if dtype.kind == "b":
        return low >= 0 and high <= 1
    return np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max
