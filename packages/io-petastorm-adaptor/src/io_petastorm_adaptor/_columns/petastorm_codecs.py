"""Columns that a Petastorm schema describes."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from .._codecs.images import ImageDecoder
from .._codecs.npy import decode_npy, decode_npz, view_equal_npy
from .._petastorm.unischema import IMAGE, NDARRAY, Field
from .._utils.dtypes import is_numeric_dtype
from .._utils.limits import check_declared_size
from .base import Column, ColumnSpec, TensorColumn
from .cells.collation import CellShape, DenseCollator, choose_collator, should_keep_nulls
from .cells.decoded_column import DecodedColumn, create_decoded_column
from .cells.images import ImageReader
from .cells.readers import CellReader, FileReader, is_binary
from .errors import StoredCellError


def get_petastorm_field(spec: ColumnSpec) -> Field | None:
    """Return the column's Petastorm field, or None if the user decodes a custom codec's values."""
    field = spec.petastorm_field
    if field is None or not field.unsupported_class:
        return field
    if not (spec.is_image or spec.function):
        raise ValueError(
            f"Petastorm field {field.name!r} needs {field.unsupported_class}, which is not part "
            "of Petastorm and is never loaded; leave the field out of `columns`, or decode its "
            "stored values in `map_cells`"
        )
    return None


def apply_petastorm_dtype(spec: ColumnSpec, field: Field | None) -> ColumnSpec:
    """Return `spec` with the default dtype of a Petastorm scalar, unless `dtypes` sets one."""
    if field is None or field.shape or spec.dtype is not None:
        return spec
    if (spec.may_have_nulls or _may_have_uncounted_nulls(spec, field)) and should_keep_nulls(spec):
        return spec._replace(dtype=object)
    return spec._replace(dtype=torch.float16) if field.scalar_type is np.float16 else spec


def create_codec_column(spec: ColumnSpec, field: Field) -> Column:
    """Create the column for a field with an array or image codec."""
    if spec.is_image and field.codec != IMAGE:
        raise ValueError(f"images names {spec.name!r}, which Petastorm stored as arrays")
    if not is_binary(spec.type):
        raise ValueError(
            f"column {spec.name!r} holds {spec.type}, but `_common_metadata` says that it is "
            f"encoded by {field.codec}; remove that file if it belongs to other data"
        )
    max_bytes = spec.max_cell_bytes
    reader: CellReader
    if field.codec == IMAGE:
        # Petastorm ignores the orientation, and keeps the shape of a grayscale image.
        decoder = ImageDecoder(max_bytes, applies_orientation=False)
        if field.shape is None or len(field.shape) == 2:
            decoder = decoder._replace(channels="rgb_or_gray")
        reader = ImageReader(spec, decoder)
    else:
        reader = FileReader(spec, decode_npy if field.codec == NDARRAY else decode_npz)
    reader.nullable |= _may_have_uncounted_nulls(spec, field)
    if spec.function or spec.image_transform:
        return create_decoded_column(spec, reader)
    collator = choose_collator(
        spec, _get_declared_shape(field, max_bytes), nullable=reader.nullable
    )
    # Rows can be skipped only by a column that decodes after the shuffle.
    if (
        isinstance(reader, FileReader)
        and isinstance(collator, DenseCollator)
        and not spec.may_skip_rows
    ):
        return _FixedShapeArrayColumn(
            collator, reader.decode_file, max_bytes if field.codec == NDARRAY else None
        )
    return DecodedColumn(spec.path, reader, None, collator)


def _may_have_uncounted_nulls(spec: ColumnSpec, field: Field) -> bool:
    """Rely on the schema where footers have no statistics, as Spark's for large cells."""
    return field.nullable and spec.path in spec.statistics.uncounted_paths


def _get_declared_shape(field: Field, max_bytes: int) -> CellShape | None:
    dtype: np.dtype[Any] = np.dtype(field.scalar_type)
    if field.shape is None or not is_numeric_dtype(dtype):
        return None
    axes = tuple(length or None for length in field.shape)  # In Petastorm, 0 is any length.
    size = math.prod(filter(None, axes)) * dtype.itemsize
    check_declared_size(f"Petastorm field {field.name!r}", size, max_bytes)
    return CellShape(dtype, axes)


class _FixedShapeArrayColumn(TensorColumn):
    """Arrays of one shape, decoded before the shuffle, and as one view if their headers match."""

    def __init__(
        self, collator: DenseCollator, decode: Callable[[bytes], Any], max_npy_bytes: int | None
    ) -> None:
        super().__init__(collator.dtype, collator.fixed_shape)
        self._collator, self._decode, self._max_npy_bytes = collator, decode, max_npy_bytes

    def prepare(self, array: pa.Array) -> NDArray[Any]:
        collator, max_bytes = self._collator, self._max_npy_bytes
        with suppress(ValueError):  # The loop below finds the invalid cell.
            if max_bytes and (view := view_equal_npy(array, max_bytes)) is not None:
                collator.convert(view[0])  # Validates the dtype and shape that all cells share.
                return collator.cast(view, self.dtype)
        batch: NDArray[Any] = collator.allocate(len(array))
        cell = None
        try:
            for index, cell in enumerate(array.to_pylist()):
                batch[index] = collator.convert(cell if cell is None else self._decode(cell))
        except ValueError as error:
            cell_error = StoredCellError(f"column {collator.name!r}: {error}")
            cell_error.column, cell_error.cell = collator.name, cell
            raise cell_error from error
        return batch
