"""Maps a file's stored columns and fields to those of the dataset."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import count

import pyarrow as pa

from .._parquet.schema import FileSchema
from .._sources.table_fields import match_fields
from .._utils.arrow_types import is_list, iter_leaves, replace_item_field

_DROPPED_PREFIX = "\0"  # Marks a field that the table has dropped, so that no name matches.


class ColumnMapping:
    """A file's schema with the dataset's names. Files with equal schemas share one mapping.

    Args:
        stored: The schema in the file.
        enum_leaves: The indices of the ENUM leaves, which Arrow reads as bytes.
        table_schema: The schema of the source, if it is a Delta or Iceberg table.
        canonical_names: Maps lower-case names to the dataset's names, for other sources.

    Attributes:
        types: The stored type of each of the dataset's columns that the file has.
        stored_names: The file's name for each of those columns.
        leaves: All stored leaves, in order.
    """

    def __init__(
        self,
        stored: FileSchema,
        enum_leaves: Collection[int],
        table_schema: pa.Schema | None,
        canonical_names: Mapping[str, str],
    ) -> None:
        self.stored, self._enum_leaves, self._is_table = (
            stored,
            enum_leaves,
            table_schema is not None,
        )
        fields = self._map_fields(stored.arrow, table_schema, count())
        if table_schema is None:
            fields = [f.with_name(canonical_names.get(f.name.lower(), f.name)) for f in fields]
        self.leaves = list(iter_leaves(fields))
        # A group without a leaf, which parquet-go writes, has no values to read.
        readable = {
            leaf.path[0] for leaf in self.leaves if not leaf.path[0].startswith(_DROPPED_PREFIX)
        }
        pairs = [
            pair for pair in zip(fields, stored.arrow, strict=True) if pair[0].name in readable
        ]
        self.types = {field.name: field.type for field, _ in pairs}
        self.stored_names = {field.name: stored_field.name for field, stored_field in pairs}

    def get_column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        array, data_type = batch[self.stored_names[name]], self.types[name]
        return array.view(data_type) if self._is_table and data_type.num_fields else array

    def _map_fields(
        self,
        stored: Iterable[pa.Field],
        table: Iterable[pa.Field] | None,
        leaf_counter: Iterator[int],
    ) -> list[pa.Field]:
        if table is None:
            return [self._map_field(field, None, leaf_counter) for field in stored]
        return [
            self._map_field(field, match, leaf_counter).with_name(
                _DROPPED_PREFIX + field.name if match is None else match.name
            )
            for field, match in zip(stored, match_fields(stored, table), strict=True)
        ]

    def _map_field(
        self, field: pa.Field, match: pa.Field | None, leaf_counter: Iterator[int]
    ) -> pa.Field:
        data_type, table_type = field.type, pa.null() if match is None else match.type
        if pa.types.is_struct(data_type):
            table_fields = table_type if pa.types.is_struct(table_type) else None
            return field.with_type(
                pa.struct(self._map_fields(data_type, table_fields, leaf_counter))
            )
        if pa.types.is_map(data_type):
            parts = table_type.field(0).type if pa.types.is_map(table_type) else (None, None)
            pairs = zip(data_type.field(0).type, parts, strict=True)
            return field.with_type(
                pa.map_(*(self._map_field(*pair, leaf_counter) for pair in pairs))
            )
        if is_list(data_type):
            item = table_type.value_field if is_list(table_type) else None
            return field.with_type(
                replace_item_field(
                    data_type, self._map_field(data_type.value_field, item, leaf_counter)
                )
            )
        leaf_indices = [next(leaf_counter) for _ in iter_leaves([field])]
        is_enum = data_type == pa.binary() and leaf_indices[0] in self._enum_leaves
        return field.with_type(pa.string()) if is_enum else field


def find_canonical_names(
    name_lists: Iterable[Iterable[str]], partitions: Iterable[str]
) -> dict[str, str]:
    """Map each lower-case name to its first occurrence, unless one list has it in two cases.

    Partition names are excluded, or a stored `Year` would hide the partition `year`.
    """
    canonical_names: dict[str, str] = {}
    case_sensitive = set(map(str.lower, partitions))
    for names in name_lists:
        for name in names:
            canonical_names.setdefault(name.lower(), name)
        case_sensitive |= {
            name for name, use_count in Counter(map(str.lower, names)).items() if use_count > 1
        }
    return {lower: name for lower, name in canonical_names.items() if lower not in case_sensitive}
