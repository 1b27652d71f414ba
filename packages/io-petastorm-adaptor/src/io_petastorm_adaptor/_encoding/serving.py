"""Encodes an array in memory to the values and the type that the loader gives for its column."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from .._columns.arrays import compute_offsets, get_list_lengths, get_list_levels, view_values
from .._columns.base import Ragged
from .._utils.arrow_types import get_storage
from .fitted import ColumnEncoding
from .rows import check_ids_unrounded


def encode_array(array: pa.Array, encoding: ColumnEncoding) -> torch.Tensor | Ragged:
    """Return a tensor if the type of `array` or the fitted rows fix its shape, else a `Ragged`."""
    if encoding.fitted.is_categorical:
        check_ids_unrounded(array)
    array = _restore_list_levels(array, len(encoding.list_shape))
    shape = tuple(get_list_levels(array.type)[0])
    if None in shape and len(shape) == len(encoding.list_shape):
        shape = encoding.list_shape
    if not shape or shape[0] is not None:
        return torch.from_numpy(
            _apply_tensor_shape(_encode_dense(array, shape, encoding), array.type)
        )
    lists = get_storage(array)
    items = _encode_dense(lists.flatten(), shape[1:], encoding)
    offsets = compute_offsets(get_list_lengths(lists))
    return Ragged(torch.from_numpy(items), torch.from_numpy(offsets))


def _restore_list_levels(array: pa.Array, depth: int) -> pa.Array:
    """Return `array` with `depth` levels of lists, if nulls or empty lists hide its type."""
    lengths, item_type = get_list_levels(array.type)
    is_all_null = array.null_count == len(array)
    if len(lengths) >= depth or not (is_all_null or pa.types.is_null(item_type)):
        return array
    data_type = pa.null()
    for _ in range(depth):
        data_type = pa.list_(data_type)
    return (
        pa.nulls(len(array), data_type) if is_all_null else pa.array(array.to_pylist(), data_type)
    )


def _encode_dense(
    array: pa.Array, shape: tuple[int | None, ...], encoding: ColumnEncoding
) -> NDArray[Any]:
    """Return the encoded `[rows, *shape]` array, with zeros for a null list."""
    if not shape:
        return encoding(array)
    if shape[0] is None:
        raise ValueError("it holds lists of lists whose lengths vary, which make no tensor")
    lists = get_storage(array).drop_null()
    lengths = get_list_lengths(lists)
    if len(other_lengths := lengths[lengths != shape[0]]):
        raise ValueError(
            f"it has a list of {other_lengths[0]} items, but every fitted list had {shape[0]}; to "
            "serve a loader that has ragged or pad, use its create_preprocessor()"
        )
    items = _encode_dense(lists.flatten(), shape[1:], encoding)
    dense = np.zeros((len(array), shape[0], *items.shape[1:]), items.dtype)
    dense[view_values(array.is_valid())] = items.reshape(len(lists), *dense.shape[1:])
    return dense


def _apply_tensor_shape(dense: NDArray[Any], data_type: pa.DataType) -> NDArray[Any]:
    """Give `dense` the shape and axis order of `data_type`, if that is a fixed-shape tensor."""
    if not isinstance(data_type, pa.FixedShapeTensorType):
        return dense
    axes = data_type.permutation or range(len(data_type.shape))
    return dense.reshape(-1, *data_type.shape).transpose(0, *(axis + 1 for axis in axes)).copy()
