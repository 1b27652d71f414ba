"""Builds in-memory Parquet files from some pages of a real file and a new footer.

Arrow reads a column only from its first page, and reads a Python file object only under the GIL.
From a synthetic file it decodes any pages, local or fetched, without calling back into Python.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pyarrow as pa
import pyarrow.parquet as pq

from ..schema import FileSchema, OpenFile, get_parquet_schema
from . import thrift
from .pages import MAGIC, append_file_trailer
from .thrift import Long

_CODECS = {"UNCOMPRESSED": 0, "SNAPPY": 1, "GZIP": 2, "LZO": 3, "BROTLI": 4, "ZSTD": 6}
_CODECS |= {"LZ4": 7, "LZ4_RAW": 7}
_HADOOP_LZ4 = 5  # The one codec for which pyarrow has no name.


class PageLocation(NamedTuple):
    """Consecutive pages of one leaf. `start` is their offset in the synthetic file."""

    start: int
    size: int
    value_count: int
    decompressed_size: int
    codec: str


class SyntheticFileBuilder:
    """Builds synthetic files for the top-level `columns`, which are in the real file's order.

    Without `types`, the files have Parquet's own types, in which no list has a fixed size.
    """

    def __init__(
        self, columns: list[list[thrift.Struct]], created_by: str, types: pa.Schema | None
    ) -> None:
        elements = [element for column in columns for element in column]
        root = thrift.Encoded(thrift.encode({4: b"schema", 5: len(columns)}))
        self._elements = [root, *(element[thrift.RAW] for element in elements)]
        self._leaves = [
            {1: element[1], 2: [0], 3: [column[0][4]]}
            for column in columns
            for element in column
            if 1 in element and not element.get(5)
        ]
        # Arrow works around the bugs of old writers, which it identifies by name.
        self._tail: thrift.Struct = {6: created_by.encode()}
        if types is not None:
            stored = base64.b64encode(types.serialize())
            self._tail = {5: [{1: b"ARROW:schema", 2: stored}], **self._tail}
        self._schema = None if types is None else FileSchema(types)

    def build_file(
        self, data: Any, row_groups: Sequence[tuple[int, Mapping[int, PageLocation]]]
    ) -> OpenFile:
        """Return a file over `data`. Each row group is a row count and its leaves' locations."""
        total = Long(sum(rows for rows, _ in row_groups))
        structs = [
            {1: self._build_chunks(*group), 2: Long(0), 3: Long(group[0])} for group in row_groups
        ]
        footer = thrift.encode({1: 1, 2: self._elements, 3: total, 4: structs, **self._tail})
        # Arrow accepts a footer separately from its file, which saves copying the data.
        parquet = pq.ParquetFile(pa.BufferReader(MAGIC + append_file_trailer(footer)))
        self._schema = self._schema or FileSchema(parquet.schema_arrow)
        return OpenFile(
            pa.BufferReader(data), parquet.metadata, self._schema, range(len(row_groups))
        )

    def _build_chunks(
        self, row_count: int, pages: Mapping[int, PageLocation]
    ) -> list[thrift.Struct]:
        """Return a Thrift ColumnChunk for each leaf. The keys are field ids."""
        # Arrow reads no more rows than the first leaf has values, even if that leaf is not read.
        chunks, absent = [], PageLocation(0, 0, row_count, 0, "UNCOMPRESSED")
        for index, leaf in enumerate(self._leaves):
            start, size, values, decompressed, codec = pages.get(index, absent)
            location = {4: _CODECS.get(codec, _HADOOP_LZ4), 5: Long(values), 6: Long(decompressed)}
            location |= {7: Long(size), 9: Long(start)}
            chunks.append({2: Long(0), 3: leaf | location})
        return chunks


class _StoredSchema:
    """A footer's schema: a tree of elements in depth-first order."""

    def __init__(self, metadata: pq.FileMetaData) -> None:
        self.parquet, self.created_by = get_parquet_schema(metadata), metadata.created_by or ""
        self.builders: dict[tuple[tuple[int, ...], bool], SyntheticFileBuilder] = {}
        self.columns: list[list[thrift.Struct]] = []
        pending_count = 0
        for element in decode_footer(metadata, last_field=2)[2][1:]:
            if not pending_count:
                self.columns.append([])
                pending_count = 1
            self.columns[-1].append(element)
            pending_count += element.get(5, 0) - 1


# Files with the same Arrow schema nearly always have the same Parquet schema.
_stored_schemas: WeakKeyDictionary[FileSchema, _StoredSchema] = WeakKeyDictionary()


def get_file_builder(
    metadata: pq.FileMetaData, schema: FileSchema, columns: Iterable[str], *, with_arrow_types: bool
) -> SyntheticFileBuilder:
    stored = _stored_schemas.get(schema)
    has_same_writer = stored is not None and stored.created_by == (metadata.created_by or "")
    if (
        stored is None
        or not has_same_writer
        or not stored.parquet.equals(get_parquet_schema(metadata))
    ):
        stored = _stored_schemas[schema] = _StoredSchema(metadata)
    column_indices = tuple(sorted(map(schema.arrow.get_field_index, columns)))
    if (column_indices, with_arrow_types) not in stored.builders:
        types = pa.schema(map(schema.arrow.field, column_indices)) if with_arrow_types else None
        selected_columns = [stored.columns[index] for index in column_indices]
        stored.builders[column_indices, with_arrow_types] = SyntheticFileBuilder(
            selected_columns, stored.created_by, types
        )
    return stored.builders[column_indices, with_arrow_types]


def decode_footer(metadata: pq.FileMetaData, last_field: int | None = None) -> thrift.Struct:
    """Return the Thrift FileMetaData, which has fields that pyarrow does not expose."""
    metadata.write_metadata_file(sink := pa.BufferOutputStream())
    return thrift.decode(sink.getvalue()[len(MAGIC) :].to_pybytes(), last_field)[0]
