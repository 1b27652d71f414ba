"""NumPy views of the buffers of Arrow arrays, and helpers for nested lists."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .._utils.arrow_types import get_storage, get_storage_type, is_list
from .._utils.dtypes import get_stored_dtype


def view_values(array: pa.Array) -> NDArray[Any]:
    """Return the values of a numeric or boolean array. Those at null indices are undefined.

    Unlike `to_numpy`, this does not release the GIL, which is costly to reacquire.
    """
    stored = get_stored_dtype(array.type)
    if not len(array):
        return np.empty(0, np.bool_ if stored is None else stored)
    if stored is None:
        return _unpack_bits(array, 1)
    return np.frombuffer(array.buffers()[1], stored, len(array), array.offset * stored.itemsize)


def get_null_mask(array: pa.Array) -> NDArray[np.bool_]:
    """Return True for each null in `array`, which must have a validity bitmap."""
    return ~_unpack_bits(array, 0)


def _unpack_bits(array: pa.Array, buffer_index: int) -> NDArray[np.bool_]:
    byte_offset, bit_offset = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer_index], np.uint8, offset=byte_offset)
    return np.unpackbits(packed, count=bit_offset + len(array), bitorder="little")[
        bit_offset:
    ].view("?")


def view_bytes(array: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the concatenated bytes of a `large_binary` array, and offsets that start at 0."""
    if not len(array):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    data, offsets = array.buffers()[2], view_offsets(array)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def view_offsets(array: pa.Array) -> NDArray[np.int64]:
    """Return the offsets of a non-empty `large_binary` array, which need not start at 0."""
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)


def get_list_levels(data_type: pa.DataType) -> tuple[list[int | None], pa.DataType]:
    """Return the fixed size, or None, of each level of nested lists, and the item type."""
    levels = []
    while is_list(data_type := get_storage_type(data_type)):
        levels.append(getattr(data_type, "list_size", None))
        data_type = data_type.value_type
    return levels, data_type


def flatten_lists(array: pa.Array) -> pa.Array:
    """Return the concatenated items of the innermost lists, or `array` if it is not a list."""
    while is_list((array := get_storage(array)).type):
        array = array.flatten()
    return array


def infer_list_shape(array: pa.Array) -> tuple[int | None, ...]:
    """Return, for each level of nested lists, their common length, or None if lengths vary."""
    shape = []
    while is_list((array := get_storage(array)).type):
        lengths = get_list_lengths(array)
        shape.append(int(lengths[0]) if len(lengths) and not np.ptp(lengths) else None)
        array = array.flatten()
    return tuple(shape)


def get_list_lengths(lists: pa.Array) -> NDArray[Any]:
    """Return the length of each list, with 0 for a null list."""
    if lists.null_count or not len(lists):
        return np.asarray(pc.list_value_length(lists).fill_null(0))
    if isinstance(lists, pa.FixedSizeListArray):
        return np.full(len(lists), lists.type.list_size)
    offsets = view_values(lists.offsets)
    return np.asarray(offsets[1:] - offsets[:-1])


def compute_offsets(lengths: NDArray[Any]) -> NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
