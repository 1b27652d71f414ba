"""Assembles a nested column from leaves that were decoded separately."""

from collections.abc import Sequence

import pyarrow as pa

from .._utils.arrow_types import get_storage, iter_leaves, normalize_type


def assemble_column(data_type: pa.DataType, arrays: Sequence[pa.Array]) -> pa.Array:
    """Return a column of `data_type`, with dictionary arrays only where `arrays` have them.

    Each array has the column's nesting down to one leaf, Parquet's own types, and an offset of 0.
    """
    first = get_storage(arrays[0])
    if isinstance(data_type, pa.BaseExtensionType):
        inner = assemble_column(data_type.storage_type, [get_storage(array) for array in arrays])
        return data_type.wrap_array(inner) if inner.type == data_type.storage_type else inner
    if not data_type.num_fields:
        needs_no_cast = first.type == data_type or pa.types.is_dictionary(first.type)
        return first if needs_no_cast else first.cast(normalize_type(data_type))
    if pa.types.is_struct(data_type):
        children, leaf_arrays = [], [array.field(0) for array in arrays]
        for field in data_type:
            leaf_count = len(list(iter_leaves([field])))
            children.append(assemble_column(field.type, leaf_arrays[:leaf_count]))
            del leaf_arrays[:leaf_count]
        array_type = pa.struct(
            [f.with_type(c.type) for f, c in zip(data_type, children, strict=True)]
        )
        return pa.Array.from_buffers(array_type, len(first), first.buffers()[:1], children=children)
    items = assemble_column(data_type.field(0).type, [array.values for array in arrays])
    array_type = (
        pa.map_(*items.type)
        if pa.types.is_map(data_type)
        else pa.list_(data_type.field(0).with_type(items.type))
    )
    lists = pa.Array.from_buffers(array_type, len(first), first.buffers()[:2], children=[items])
    if pa.types.is_fixed_size_list(data_type):
        if not lists.null_count and len(items) == len(lists) * data_type.list_size:
            fixed_type = pa.list_(array_type.value_field, data_type.list_size)
            return pa.Array.from_buffers(fixed_type, len(lists), [None], children=[items])
        return lists.cast(pa.list_(array_type.value_field, data_type.list_size))
    if isinstance(data_type, pa.ListType | pa.LargeListType | pa.MapType):
        return lists  # The dataset's common type decides on the width of offsets.
    # A list view, to which Arrow cannot cast.
    view_class = pa.ListViewArray if pa.types.is_list_view(data_type) else pa.LargeListViewArray
    starts, sizes = lists.offsets[:-1], lists.value_lengths().fill_null(0)
    return view_class.from_arrays(starts, sizes, items, mask=lists.is_null())
