"""Describes a file's schema, and a file that is open for decoding."""

from collections import defaultdict
from collections.abc import Sequence
from inspect import signature
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from .._utils.arrow_types import (
    get_storage_type,
    has_nested_dictionary,
    is_bytes,
    iter_leaves,
    normalize_type,
)

_VALUE_BYTES = {"INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12}
# Where this option exists, `ParquetFile` and `ParquetReader` have different defaults for it.
_READER_OPTIONS = {
    name: parameter.default
    for name, parameter in signature(pq.ParquetFile).parameters.items()
    if name == "arrow_extensions_enabled"
}


class FileSchema:
    """A schema that any number of files share. Leaf indices are Parquet's column indices.

    Attributes:
        leaves_of: The leaves of each top-level column.
        widths: For each leaf, the size of one value, or 0 for text and bytes.
        varying: The leaves whose rows differ in size.
    """

    def __init__(self, schema: pa.Schema) -> None:
        self.arrow = schema
        self.types = {field.name: field.type for field in schema}
        self.leaves = list(iter_leaves(schema))
        self.leaf_indices_by_column: dict[str, list[int]] = defaultdict(list)
        for index, leaf in enumerate(self.leaves):
            self.leaf_indices_by_column[leaf.path[0]].append(index)
        self.nested_columns = {
            field.name for field in schema if get_storage_type(field.type).num_fields
        }
        self.nested_dictionary_columns = {f.name for f in schema if has_nested_dictionary(f.type)}
        self.value_bytes = [_get_type_bytes(normalize_type(leaf.type)) for leaf in self.leaves]
        indexed_leaves = list(enumerate(self.leaves))
        self.timestamp_leaves = {
            index for index, leaf in indexed_leaves if pa.types.is_timestamp(leaf.type)
        }
        self.variable_leaves = {
            index
            for index, leaf in indexed_leaves
            if leaf.is_repeated or not self.value_bytes[index]
        }

    def select_leaves(self, columns: Sequence[str]) -> dict[str, list[int]]:
        return {name: self.leaf_indices_by_column[name] for name in columns}


class OpenFile(NamedTuple):
    """A real or synthetic file, with the row groups to decode."""

    source: pa.NativeFile
    metadata: pq.FileMetaData
    schema: FileSchema
    row_group_indices: Sequence[int]


def open_reader(source: pa.NativeFile, int96_unit: str, **options: Any) -> pq.ParquetReader:
    """Return the reader of a `pq.ParquetFile`, whose own setup takes as long as a small footer."""
    reader = pq.ParquetReader()
    reader.open(
        source,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        **_READER_OPTIONS,
        **options,
    )
    return reader


def _get_type_bytes(data_type: pa.DataType) -> int:
    if is_bytes(data_type):
        return 0
    return 1 if pa.types.is_null(data_type) else max(1, data_type.bit_width // 8)


def get_value_bytes(column: pq.ColumnSchema) -> int:
    """Return the bytes of a plain-encoded value, or 0 for booleans and where they vary."""
    is_fixed = column.physical_type == "FIXED_LEN_BYTE_ARRAY"
    return column.length if is_fixed else _VALUE_BYTES.get(column.physical_type, 0)


def get_parquet_schema(metadata: pq.FileMetaData) -> pq.ParquetSchema:
    """Return the schema. `metadata.schema` creates a reference cycle that retains the footer."""
    return pq.ParquetSchema(metadata)
