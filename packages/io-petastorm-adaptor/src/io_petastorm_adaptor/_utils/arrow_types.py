"""Predicates and accessors for Arrow types."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

_LIST_VIEW_CLASSES = (pa.ListViewType, pa.LargeListViewType) if hasattr(pa, "ListViewType") else ()
_BYTES_TYPE_IDS = {pa.string().id, pa.large_string().id, pa.binary().id, pa.large_binary().id}


class Leaf(NamedTuple):
    """A physical Parquet column.

    Attributes:
        path: The names of the column and its struct fields, up to the first list or map.
        is_repeated: Whether the leaf is inside a list or map.
    """

    path: tuple[str, ...]
    type: pa.DataType
    is_repeated: bool


def iter_leaves(fields: Iterable[pa.Field], path: tuple[str, ...] = ()) -> Iterator[Leaf]:
    for field in fields:
        field_path, data_type = (*path, field.name), get_storage_type(field.type)
        if pa.types.is_struct(data_type):
            yield from iter_leaves(data_type, field_path)
        elif data_type.num_fields:
            yield from (
                Leaf(field_path, leaf.type, True) for leaf in iter_leaves([data_type.field(0)])
            )
        else:
            yield Leaf(field_path, data_type, False)


def get_storage_type(data_type: pa.DataType) -> pa.DataType:
    """Return the storage type of an extension type, and any other type unchanged."""
    return data_type.storage_type if isinstance(data_type, pa.BaseExtensionType) else data_type


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and (
        not pa.types.is_map(data_type)
    )


def is_list_view(data_type: pa.DataType) -> bool:
    return isinstance(data_type, _LIST_VIEW_CLASSES)


def replace_item_field(data_type: pa.DataType, item: pa.Field) -> pa.DataType:
    """Return a list type of the same class as `data_type`, with `item` as its item field."""
    if pa.types.is_fixed_size_list(data_type):
        return pa.list_(item, data_type.list_size)
    if is_list_view(data_type):
        return pa.list_view(item) if pa.types.is_list_view(data_type) else pa.large_list_view(item)
    return pa.large_list(item) if pa.types.is_large_list(data_type) else pa.list_(item)


def is_bytes(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is a variable-length string or binary type."""
    return data_type.id in _BYTES_TYPE_IDS


def normalize_type(data_type: pa.DataType) -> pa.DataType:
    """Replace dictionary and string-view types, at any depth, by the types of their values."""
    if pa.types.is_primitive(data_type):
        return data_type
    if pa.types.is_dictionary(data_type):
        return normalize_type(data_type.value_type)
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(normalize_type(field.type)) for field in data_type])
    if (
        is_list(data_type)
        and (item := normalize_type(data_type.value_type)) != data_type.value_type
    ):
        return pa.large_list(item)
    if is_list_view(data_type):
        return replace_item_field(
            data_type, data_type.value_field.with_type(normalize_type(data_type.value_type))
        )
    if (
        pa.types.is_map(data_type)
        and (pair := normalize_type(data_type.field(0).type)) != data_type.field(0).type
    ):
        return pa.map_(*pair)
    if (
        isinstance(data_type, pa.BaseExtensionType)
        and normalize_type(data_type.storage_type) != data_type.storage_type
    ):
        return normalize_type(data_type.storage_type)
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(
        str(data_type), data_type
    )


def has_nested_dictionary(data_type: pa.DataType) -> bool:
    data_type = get_storage_type(data_type)
    child_types = (data_type.field(index).type for index in range(data_type.num_fields))
    return any(
        pa.types.is_dictionary(child_type) or has_nested_dictionary(child_type)
        for child_type in child_types
    )


def get_storage(array: pa.Array) -> pa.Array:
    """Return the storage of an extension array, and any other array unchanged."""
    return array.storage if isinstance(array, pa.ExtensionArray) else array
