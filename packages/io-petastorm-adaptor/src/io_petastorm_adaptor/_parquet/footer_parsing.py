"""Parses a footer, without the fields on which pyarrow would terminate the process.

Its accessors of a column chunk do not catch C++ exceptions. They abort on an encrypted column, and
on a bound that is shorter than its fixed-width type, as writers that truncate statistics store it.
Before version 18, a minimum without a maximum, or the reverse, gets an uninitialized counterpart.
Serializing a footer that names an encryption algorithm is a segmentation fault.
"""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from .pages import thrift
from .pages.pages import MAGIC, append_file_trailer
from .schema import get_parquet_schema, get_value_bytes, open_reader

_TRAILER_BYTES = 4 + len(MAGIC)  # The footer's length, and the magic bytes.
# Field ids in FileMetaData, RowGroup, ColumnChunk, ColumnMetaData and Statistics.
_ROW_GROUPS, _COLUMNS, _METADATA, _STATISTICS = 4, 1, 3, 12
_BOUND_PAIRS = ((1, 2), (5, 6))  # The deprecated maximum and minimum, and the current ones.
_BOUNDS = tuple(chain(*_BOUND_PAIRS))
_ENCRYPTION_FIELDS = (8, 9)  # The same in FileMetaData and in ColumnChunk.
# In Thrift: two consecutive empty binary fields, and the start of a FIXED_LEN_BYTE_ARRAY element.
_EMPTY_BOUNDS = re.compile(rb"\x00\x18\x00(?<=[\x18\x28\x38\x48\x58]\x00\x18\x00)")
_FIXED_LENGTH_ELEMENT = b"\x15\x0e\x15"
_MISREADS_UNPAIRED_BOUNDS = pa.cpp_version_info.major < 18


class ParsedFooter(NamedTuple):
    """`reader` has no pages, and does not mark `encrypted_leaves`, which must not be decoded."""

    reader: pq.ParquetReader
    encrypted_leaves: frozenset[int]


def parse_footer(stored: bytes, int96_unit: str) -> ParsedFooter:
    """Parse `stored`, which is a footer with its length and the magic bytes."""
    reader = open_reader(pa.BufferReader(stored), int96_unit)
    metadata = reader.metadata
    # With encrypted columns, a signature follows the footer.
    is_signed = metadata.serialized_size != len(stored) - _TRAILER_BYTES
    if not (is_signed or _may_have_short_bounds(stored, metadata) or _may_misread_bounds(metadata)):
        return ParsedFooter(reader, frozenset())  # Decoding in Python is far slower.
    value_bytes = list(map(_get_width, _iter_columns(metadata)))
    removed: set[thrift.Path] = {(field_id,) for field_id in _ENCRYPTION_FIELDS if is_signed}
    encrypted_leaves = set()
    for row_group_index, row_group in enumerate(thrift.decode(stored)[0][_ROW_GROUPS]):
        for leaf_index, (chunk, width) in enumerate(
            zip(row_group[_COLUMNS], value_bytes, strict=True)
        ):
            path = _ROW_GROUPS, row_group_index, _COLUMNS, leaf_index
            if not chunk.keys().isdisjoint(_ENCRYPTION_FIELDS):
                encrypted_leaves.add(leaf_index)
                removed |= {(*path, field_id) for field_id in _ENCRYPTION_FIELDS}
            statistics = chunk.get(_METADATA, {}).get(_STATISTICS, {})
            bounds = [statistics[field_id] for field_id in _BOUNDS if field_id in statistics]
            is_unpaired = any(
                (high in statistics) != (low in statistics) for high, low in _BOUND_PAIRS
            )
            if width and (is_unpaired or any(len(bound) < width for bound in bounds)):
                removed |= {(*path, _METADATA, _STATISTICS, bound) for bound in _BOUNDS}
    if not removed:
        return ParsedFooter(reader, frozenset())
    footer = append_file_trailer(thrift.remove_fields(stored, removed))
    reader = open_reader(pa.BufferReader(footer), int96_unit)
    return ParsedFooter(reader, frozenset(encrypted_leaves))


def _may_have_short_bounds(stored: bytes, metadata: pq.FileMetaData) -> bool:
    """Return whether a minimum or maximum in the footer may be shorter than its column's type.

    Only bounds that sort as bytes can be truncated, and Arrow's own writer truncates none.
    """
    if _EMPTY_BOUNDS.search(stored):
        return True
    if _FIXED_LENGTH_ELEMENT not in stored or (metadata.created_by or "").startswith("parquet-cpp"):
        return False
    return any(
        column.physical_type == "FIXED_LEN_BYTE_ARRAY" and column.converted_type != "DECIMAL"
        for column in _iter_columns(metadata)
    )


def _may_misread_bounds(metadata: pq.FileMetaData) -> bool:
    """Return whether the footer may hold only one of two bounds, and pyarrow misreads that.

    For a fixed-width type, Arrow's writer and parquet-java store both bounds or neither.
    """
    is_paired = (metadata.created_by or "").startswith(("parquet-cpp", "parquet-mr"))
    return _MISREADS_UNPAIRED_BOUNDS and not is_paired


def _iter_columns(metadata: pq.FileMetaData) -> Iterator[pq.ColumnSchema]:
    return map(get_parquet_schema(metadata).column, range(metadata.num_columns))


def _get_width(column: pq.ColumnSchema) -> int:
    """Return the bytes of a plain-encoded bound, or 0 if they vary."""
    return 1 if column.physical_type == "BOOLEAN" else get_value_bytes(column)
