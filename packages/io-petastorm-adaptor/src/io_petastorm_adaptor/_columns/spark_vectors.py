"""Spark ML vectors: structs in which each row is either sparse or dense."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from .._utils.errors import ColumnError
from .arrays import compute_offsets, get_list_lengths, get_list_levels
from .base import Column, ColumnSpec, TensorColumn, format_dtype
from .composite import zip_dicts
from .errors import make_null_error
from .lists import pack_lists, split_ragged, unpack_lists
from .scalars import NumericConverter, check_no_nulls

_SAMPLE_ROWS = 1024


def is_spark_vector(data_type: pa.DataType) -> bool:
    return (
        pa.types.is_struct(data_type)
        and [field.name for field in data_type] == ["type", "size", "indices", "values"]
        and data_type.field(0).type == pa.int8()
        and get_list_levels(data_type.field(3).type) == ([None], pa.float64())
    )


class _SparseRows(NamedTuple):
    """Vectors in sparse form. A null row has no entries and the size -1."""

    sizes: NDArray[Any]
    counts: NDArray[Any]
    indices: NDArray[Any]
    values: pa.Array


def _to_sparse_rows(name: str, vectors: pa.Array) -> _SparseRows:
    type_codes, sizes, indices, values = vectors.flatten()
    counts = get_list_lengths(values)
    dense = type_codes.fill_null(0).to_numpy() == 1
    sizes = np.where(dense, counts, sizes.fill_null(-1).to_numpy())
    offsets = compute_offsets(counts)
    all_indices = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)
    if (get_list_lengths(indices) != np.where(dense, 0, counts)).any():
        raise ColumnError(f"column {name!r} has a vector whose indices and values differ in length")
    all_indices[np.repeat(~dense, counts)] = indices.flatten().to_numpy()
    if ((all_indices < 0) | (all_indices >= np.repeat(sizes, counts))).any():
        raise ColumnError(f"column {name!r} has a vector with an index outside its size")
    return _SparseRows(sizes, counts, all_indices, values.flatten())


def _create_converter(spec: ColumnSpec, dtype: torch.dtype) -> NumericConverter:
    converter = NumericConverter(spec._replace(is_exact=False), pa.float64(), dtype)
    if converter.fill_value is None:
        check_no_nulls(spec, "type")
    return converter


class DenseVectorColumn(TensorColumn):
    """One tensor `[rows, size]`, with the vector size of the first rows."""

    def __init__(self, spec: ColumnSpec, dtype: torch.dtype) -> None:
        sizes = _to_sparse_rows(spec.name, spec.read_sample(_SAMPLE_ROWS)).sizes
        super().__init__(dtype, (int(sizes.max(initial=0)),))
        self._converter = _create_converter(spec, dtype)

    def prepare(self, array: pa.Array) -> NDArray[Any]:
        name, fill, width = self._converter.name, self._converter.fill_value, self.shape[0]
        sizes, counts, indices, values = _to_sparse_rows(name, array)
        if len(other_sizes := sizes[(sizes != width) & (sizes >= 0)]):
            raise ColumnError(
                f"column {name!r} has a vector of size {other_sizes[0]}, but the first rows have "
                f"{width}; pass ragged=[{name!r}]"
            )
        dense = np.zeros((len(array), width), self._converter.dtype)
        dense[np.repeat(np.arange(len(array)), counts), indices] = self._converter(values)
        if array.null_count:
            if fill is None:
                raise make_null_error(name)
            dense[sizes < 0] = fill
        return dense


class SparseVectorColumn(Column):
    """A dict of `Ragged` indices and values. A dense row lists all of its indices."""

    def __init__(self, spec: ColumnSpec, dtype: torch.dtype) -> None:
        self._converter = _create_converter(spec, dtype)
        self._dtype, self.is_cast = dtype, dtype == torch.bfloat16

    def describe(self) -> str:
        return f"{{indices: Ragged of int64, values: Ragged of {format_dtype(self._dtype)}}}"

    def prepare(self, array: pa.Array) -> dict[str, pa.Array]:
        if array.null_count and self._converter.fill_value is None:
            raise make_null_error(self._converter.name)
        _, counts, indices, values = _to_sparse_rows(self._converter.name, array)
        return {
            "indices": pack_lists(indices, counts),
            "values": pack_lists(self._converter(values), counts),
        }

    def split(self, buffer: dict[str, pa.Array], batch_size: int) -> Iterator[dict[str, Any]]:
        indices = split_ragged(
            *unpack_lists(buffer["indices"], np.dtype(np.int64)), batch_size, torch.int64
        )
        values = split_ragged(
            *unpack_lists(buffer["values"], self._converter.dtype), batch_size, self._dtype
        )
        return zip_dicts(["indices", "values"], [indices, values])
