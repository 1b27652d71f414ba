"""A schema that declares what a loader inferred from its data, so that serving needs no data."""

from collections.abc import Collection, Sequence

import pyarrow as pa

from .._columns.arrays import get_list_levels
from .._columns.base import ColumnSpec
from .._columns.fields import FieldPath, get_field_type
from .._columns.lists import infer_dense_shape, infer_item_shape
from .._dataset.dataset import Dataset
from .._utils.arrow_types import normalize_type


def infer_serving_schema(
    dataset: Dataset,
    names: Sequence[str],
    encoded_names: Collection[str],
    stacked_paths: Collection[FieldPath],
) -> pa.Schema:
    """Return the types of the columns `names`, with fixed-size lists for constant lengths.

    Encoded integers are widened to int64, so that an id beyond the stored range counts as unseen.
    """
    statistics = dataset.compute_statistics(names)

    def infer_lengths(path: FieldPath) -> Sequence[int | None]:
        data_type = get_field_type(dataset.get_type(path[0]), path[1:])
        spec = ColumnSpec(path, data_type, statistics, dataset)
        # The encoder decides whether its lists are dense, unless they are stacked.
        uses_data = spec.name not in encoded_names or path in stacked_paths
        if uses_data and (shape := infer_dense_shape(spec)) is not None:
            return shape
        inner_lengths = get_list_levels(data_type)[0][1:]
        return [None, *((inner_lengths and infer_item_shape(spec)) or inner_lengths)]

    def convert_type(path: FieldPath, data_type: pa.DataType) -> pa.DataType:
        if isinstance(data_type, pa.BaseExtensionType):
            return data_type
        lengths, item_type = get_list_levels(data_type)
        if pa.types.is_struct(item_type):
            item_type = pa.struct(
                [
                    field.with_type(convert_type((*path, field.name), field.type))
                    for field in item_type
                ]
            )
        elif None in lengths:
            # The leading levels are those of any lists that contain this field's struct.
            inferred = infer_lengths(path)[-len(lengths) :]
            lengths = [declared or other for declared, other in zip(lengths, inferred, strict=True)]
        is_narrow_integer = pa.types.is_integer(item_type) and item_type.bit_width < 64
        if is_narrow_integer and ".".join(path) in encoded_names:
            item_type = pa.int64()
        for length in reversed(lengths):
            item_type = pa.list_(item_type, length or -1)
        return item_type

    types = {name: convert_type((name,), normalize_type(dataset.get_type(name))) for name in names}
    dataset.clear_samples()
    return pa.schema(types)
