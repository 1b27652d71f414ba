"""Finds one type for a column that files store in several types, and casts to it."""

from collections.abc import Sequence

import pyarrow as pa

from .._sources.table_fields import create_default_values
from .._utils.arrow_types import (
    get_storage,
    get_storage_type,
    is_bytes,
    is_list,
    is_list_view,
    normalize_type,
    replace_item_field,
)
from .._utils.dictionary_arrays import decode_dictionary

_ANY_INTEGER = pa.decimal128(20, 0)


def unify_types(name: str, file_types: Sequence[tuple[pa.DataType, str]]) -> pa.DataType:
    """Return the type that holds all values of the column `name`, given `(type, file)` pairs."""
    common, first_file = file_types[0]
    for data_type, file in file_types[1:]:
        try:
            common = _promote_types(common, data_type)
        except pa.ArrowException as error:  # noqa: PERF203
            raise ValueError(
                f"column {name!r} is {common} in {first_file}, but {data_type} in {file}; "
                "leave it out of columns, or rewrite the files with one type"
            ) from error
    return common


def has_same_ordering(first: pa.DataType, second: pa.DataType) -> bool:
    """Return whether equal values sort identically in both types."""
    types = normalize_type(first), normalize_type(second)
    return types[0] == types[1] or all(map(pa.types.is_integer, types)) or all(map(is_bytes, types))


def cast_array(array: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Cast `array` to `data_type`, which is from `unify_types` or a table's schema."""
    if array.type == data_type:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), data_type)
    array = get_storage(array)
    if isinstance(data_type, pa.BaseExtensionType):
        return data_type.wrap_array(cast_array(array, data_type.storage_type))
    if pa.types.is_dictionary(array.type):
        return cast_array(decode_dictionary(array), data_type)
    if pa.types.is_dictionary(data_type):  # pyarrow 14 casts only a dictionary to another.
        return cast_array(array, data_type.value_type).dictionary_encode().cast(data_type)
    if pa.types.is_struct(data_type) and pa.types.is_struct(array.type):
        # Arrow's own cast does not add or reorder fields in every release.
        present = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        children = [
            cast_array(present[f.name], f.type)
            if f.name in present
            else create_default_values(f, len(array))
            for f in data_type
        ]
        return pa.StructArray.from_arrays(children, fields=list(data_type), mask=array.is_null())
    if pa.types.is_map(data_type) and pa.types.is_map(array.type):
        pairs = [
            cast_array(array.values.field(n), data_type.field(0).type[n].type) for n in range(2)
        ]
        return _replace_items(
            array, data_type, pa.StructArray.from_arrays(pairs, fields=data_type.field(0).type)
        )
    if (is_list(data_type) and is_list(array.type)) or (
        is_list_view(data_type) and is_list_view(array.type)
    ):
        items = cast_array(array.values, data_type.value_type)
        array = _replace_items(array, replace_item_field(array.type, data_type.value_field), items)
    elif pa.types.is_decimal(data_type) and pa.types.is_integer(array.type):
        array = array.cast(_ANY_INTEGER)  # Arrow checks an integer's width, and not its value.
    return array.cast(data_type)


def _replace_items(lists: pa.Array, data_type: pa.DataType, items: pa.Array) -> pa.Array:
    buffers = lists.buffers()[: data_type.num_buffers]
    return pa.Array.from_buffers(
        data_type, len(lists), buffers, offset=lists.offset, children=[items]
    )


def _promote_types(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Return the type that holds the values of both `first` and `second`."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if isinstance(first, pa.FixedShapeTensorType) and isinstance(second, pa.FixedShapeTensorType):
        # Their storage is flat, and would not show other shapes.
        if (first.shape, first.permutation) != (second.shape, second.permutation):
            raise pa.ArrowTypeError("the shapes differ")
        item = _promote_types(first.value_type, second.value_type)
        return pa.fixed_shape_tensor(item, first.shape, permutation=first.permutation)
    first, second = (
        normalize_type(get_storage_type(first)),
        normalize_type(get_storage_type(second)),
    )
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        fields = {field.name: field.type for field in first}
        fields |= {f.name: _promote_types(fields.get(f.name, pa.null()), f.type) for f in second}
        return pa.struct(fields)
    if pa.types.is_map(first) and pa.types.is_map(second):
        return pa.map_(
            _promote_types(first.key_type, second.key_type),
            _promote_types(first.item_type, second.item_type),
        )
    if is_list(first) and is_list(second):
        item = pa.field("element", _promote_types(first.value_type, second.value_type))
        first, second = replace_item_field(first, item), replace_item_field(second, item)
    schemas = [
        pa.schema([("", _adapt_for_promotion(a, b))]) for a, b in ((first, second), (second, first))
    ]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _adapt_for_promotion(data_type: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return a type for the values of `data_type` that Arrow can unify with `other`."""
    is_number = pa.types.is_integer(other) or pa.types.is_floating(other)
    if pa.types.is_boolean(data_type) and is_number:
        return other
    if pa.types.is_integer(data_type) and pa.types.is_decimal(other):
        return _ANY_INTEGER
    if pa.types.is_date(data_type) and pa.types.is_timestamp(other):
        return other
    if (
        pa.types.is_timestamp(data_type)
        and pa.types.is_timestamp(other)
        and data_type.tz != other.tz
    ):
        return pa.timestamp(data_type.unit, "UTC")  # A time zone affects only the display.
    return data_type
