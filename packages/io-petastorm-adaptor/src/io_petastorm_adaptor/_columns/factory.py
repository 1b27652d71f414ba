"""Selection of the `Column` class for a stored type and the user's options."""

import pyarrow as pa
import torch

from .._petastorm.unischema import SCALAR
from .._utils.arrow_types import is_list
from .arrays import get_list_levels
from .base import Column, ColumnSpec
from .cells.decoded_column import create_decoded_column
from .cells.images import ImageReader
from .cells.readers import ValueReader
from .composite import ObjectColumn
from .lists import (
    DenseListColumn,
    PaddedListColumn,
    RaggedListColumn,
    infer_dense_shape,
    infer_item_shape,
)
from .petastorm_codecs import apply_petastorm_dtype, create_codec_column, get_petastorm_field
from .scalars import ScalarColumn, choose_dtype
from .spark_vectors import DenseVectorColumn, SparseVectorColumn, is_spark_vector


def create_column(spec: ColumnSpec) -> Column:
    """Create the column for `spec`. `EntryBuilder` handles structs that become dicts."""
    field = get_petastorm_field(spec)
    has_codec = field is not None and field.codec != SCALAR
    if spec.encoding:
        if has_codec or spec.is_image or spec.function or spec.fill_value is not None:
            raise ValueError(
                f"{spec.name!r} is encoded from its stored values, with 0 for null, so it cannot "
                "also be in fill_nulls, map_cells or images, or have a Petastorm codec"
            )
        is_flat_input = spec.is_row_input and len(get_list_levels(spec.type)[0]) < 2
        return _create_value_column(_to_input_spec(spec) if is_flat_input else spec)
    if field is not None and has_codec:
        return create_codec_column(spec, field)
    if spec.is_image:
        return create_decoded_column(spec, ImageReader(spec))
    if spec.function:
        # The fill value is an input of the function. The other options describe its results.
        inputs = _create_value_column(_to_input_spec(apply_petastorm_dtype(spec, field)))
        nullable = (
            isinstance(inputs, ObjectColumn) and spec.fill_value is None and spec.may_have_nulls
        )
        reader = ValueReader(inputs, nullable=nullable, fills_nulls=spec.fill_value is not None)
        return create_decoded_column(spec._replace(fill_value=None), reader)
    spec = apply_petastorm_dtype(spec, field)
    return _create_value_column(_to_input_spec(spec) if spec.is_row_input else spec)


def _to_input_spec(spec: ColumnSpec) -> ColumnSpec:
    """Return the spec of a function's input: the stored dtype, and lists of any length."""
    levels, item = get_list_levels(spec.type)
    spec = spec._replace(
        dtype=object if spec.dtype is object else None, pad_value=None, is_exact=False
    )
    if not is_list(spec.type) or levels[0] is not None:
        return spec._replace(is_ragged=False)
    ragged = len(levels) == 1 and choose_dtype(spec, item) is not None
    return spec._replace(is_ragged=ragged, dtype=None if ragged else object)


def _create_value_column(spec: ColumnSpec) -> Column:
    levels, item = get_list_levels(spec.type)
    is_vector_column = is_spark_vector(spec.type)
    dtype = choose_dtype(spec, pa.float64() if is_vector_column else item)
    if spec.pad_value is not None and (dtype is None or not levels):
        raise _make_list_option_error("pad", spec)
    if spec.is_ragged and (dtype is None or not (levels or is_vector_column)):
        raise _make_list_option_error("ragged", spec)
    if dtype is None:
        return ObjectColumn(spec)
    if is_vector_column:
        return SparseVectorColumn(spec, dtype) if spec.is_ragged else DenseVectorColumn(spec, dtype)
    return (
        _create_list_column(spec, dtype, nested=len(levels) > 1)
        if levels
        else ScalarColumn(spec, dtype)
    )


def _create_list_column(spec: ColumnSpec, dtype: torch.dtype, *, nested: bool) -> Column:
    if spec.pad_value is not None:
        return PaddedListColumn(spec, dtype)
    if not spec.is_ragged and (shape := infer_dense_shape(spec)) is not None:
        return DenseListColumn(spec, dtype, shape)
    if not nested:
        return RaggedListColumn(spec, dtype)
    if not (spec.is_ragged or spec.encoding or isinstance(spec.dtype, torch.dtype)):
        return ObjectColumn(spec)
    if not spec.is_ragged or (inner_shape := infer_item_shape(spec)) is None:
        raise ValueError(
            f"{spec.name!r} holds lists of lists whose lengths vary, which make neither one tensor "
            f"nor a Ragged; pass pad={{{spec.name!r}: VALUE}}, or dtypes={{{spec.name!r}: object}}"
        )
    return RaggedListColumn(spec, dtype, inner_shape)


def _make_list_option_error(option: str, spec: ColumnSpec) -> ValueError:
    actual = "loaded as Python values" if spec.dtype is object else spec.type
    return ValueError(
        f"{option} needs lists of numbers, but {spec.name!r} is {actual}; remove it from "
        f"{option}, or turn lists of text into ids with encode"
    )
