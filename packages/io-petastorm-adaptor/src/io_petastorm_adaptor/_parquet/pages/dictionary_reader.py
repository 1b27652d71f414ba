"""Decodes a text column with a large dictionary faster than Arrow's dictionary reader.

Arrow inserts every entry of a dictionary page into a hash table, which takes several times as long
as decoding it. Here it gets a synthetic file instead, in which the entries are a plain column, and
the data pages are a column of integers whose dictionary maps each index to itself.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..._utils.arrow_types import is_bytes
from ..._utils.buffers import join_bytes
from ..schema import OpenFile, open_reader
from . import thrift
from .pages import (
    DICTIONARY_ENCODINGS,
    Encoding,
    PageType,
    ReadBytes,
    UnsupportedPageLayoutError,
    compress_page,
    create_buffer_reader,
    create_file_reader,
    encode_header,
    get_codec_name,
    get_first_page_offset,
    iter_chunk_headers,
    read_header,
    verify_checksum,
)
from .synthetic_file import PageLocation, SyntheticFileBuilder

_MIN_ENTRY_COUNT = 1 << 14  # With fewer, the synthetic file costs more time than it saves.
_MAX_CHUNK_BYTES = 8 << 20  # The chunk is held twice while it is decoded.
_MAX_ENTRY_COUNT = _MAX_CHUNK_BYTES // 4  # Only a corrupt header declares more.
_INT32, _BYTE_ARRAY = 1, 6  # Parquet's physical types.


def read_large_dictionaries(opened: OpenFile, names: Iterable[str]) -> dict[str, pa.ChunkedArray]:
    """Return some of the top-level columns `names`, as a dictionary array for each row group.

    A column is left out if Arrow is faster, if its writer fell back to plain pages, or if the pages
    are corrupt. Arrow then decodes it, or raises.
    """
    if isinstance(opened.source, pa.PythonFile):  # Arrow would download a left-out column again.
        return {}
    schema, read, arrays = opened.schema, create_file_reader(opened.source), {}
    for name in (name for name in names if is_bytes(schema.types[name])):
        (leaf_index,) = schema.leaf_indices_by_column[name]
        row_groups = list(map(opened.metadata.row_group, opened.row_group_indices))
        chunks = [row_group.column(leaf_index) for row_group in row_groups]
        with suppress(UnsupportedPageLayoutError, OSError, pa.ArrowException):
            if all(
                chunk.num_values == row_group.num_rows and _has_large_dictionary(read, chunk)
                for row_group, chunk in zip(row_groups, chunks, strict=True)
            ):
                field = schema.arrow.field(name)
                arrays[name] = pa.chunked_array([_read_chunk(read, x, field) for x in chunks])
    return arrays


def _has_large_dictionary(read: ReadBytes, chunk: pq.ColumnChunkMetaData) -> bool:
    if chunk.num_values < _MIN_ENTRY_COUNT or chunk.total_uncompressed_size > _MAX_CHUNK_BYTES:
        return False
    header = read_header(read, get_first_page_offset(chunk), chunk)[0]
    is_in_range = _MIN_ENTRY_COUNT <= header.value_count <= _MAX_ENTRY_COUNT
    return header.page_type == PageType.DICTIONARY and is_in_range


def _read_chunk(read: ReadBytes, chunk: pq.ColumnChunkMetaData, field: pa.Field) -> pa.Array:
    start = get_first_page_offset(chunk)
    read = create_buffer_reader(read(start, chunk.total_compressed_size), start)
    headers = iter_chunk_headers(read, chunk)
    header, body_offset = next(headers)
    entries = read(body_offset, header.compressed_size)
    verify_checksum(header, entries, chunk)
    for data_header, data_offset in headers:
        if data_header.encoding not in DICTIONARY_ENCODINGS or not data_header.level_encodings:
            raise UnsupportedPageLayoutError("a later page does not hold dictionary indices")
        verify_checksum(data_header, read(data_offset, data_header.compressed_size), chunk)

    entry_count, row_count = header.value_count, chunk.num_values
    capacity = 1 << entry_count.bit_length()  # Arrow reads only the first `entry_count` integers.
    integers = _compress_integers(capacity, get_codec_name(chunk))
    entry_sizes = header.uncompressed_size, header.compressed_size
    entry_pages = [encode_header(PageType.DATA, entry_sizes, entry_count, Encoding.PLAIN), entries]
    integer_sizes = 4 * capacity, len(integers)
    index_pages = [
        encode_header(PageType.DICTIONARY, integer_sizes, entry_count, Encoding.PLAIN),
        integers,
        read(body_offset + header.compressed_size, chunk.total_compressed_size),
    ]
    entry_bytes, index_bytes = sum(map(len, entry_pages)), sum(map(len, index_pages))
    locations = [
        PageLocation(0, entry_bytes, entry_count, entry_bytes, chunk.compression),
        PageLocation(entry_bytes, index_bytes, row_count, index_bytes, chunk.compression),
    ]
    file = _create_file_builder(field.nullable).build_file(
        join_bytes(entry_pages + index_pages),
        [(pages.value_count, {index: pages}) for index, pages in enumerate(locations)],
    )
    reader = open_reader(file.source, "us", metadata=file.metadata)
    dictionary, indices = (
        reader.read_row_group(index, [index], use_threads=False).column(0) for index in range(2)
    )
    if (len(dictionary), len(indices)) != (entry_count, row_count):
        raise UnsupportedPageLayoutError("the pages' counts differ from the footer's")
    is_string = field.type in (pa.string(), pa.large_string())
    values = dictionary.chunk(0).view(pa.string() if is_string else pa.binary())
    return pa.DictionaryArray.from_arrays(indices.chunk(0), values, safe=False)


@lru_cache(maxsize=8)
def _compress_integers(count: int, codec_name: str | None) -> bytes:
    """Return the body of a dictionary page that holds `range(count)`."""
    return compress_page(np.arange(count, dtype="<i4").tobytes(), codec_name)


@lru_cache(maxsize=2)
def _create_file_builder(is_nullable: bool) -> SyntheticFileBuilder:
    """Return a builder of files with the leaves "entries" and "indices"."""
    # The keys are the ids of a SchemaElement's type, repetition and name.
    elements: list[thrift.Struct] = [
        {1: _BYTE_ARRAY, 3: 0, 4: b"entries"},
        {1: _INT32, 3: int(is_nullable), 4: b"indices"},
    ]
    columns = [[one | {thrift.RAW: thrift.Encoded(thrift.encode(one))}] for one in elements]
    return SyntheticFileBuilder(columns, "", None)
