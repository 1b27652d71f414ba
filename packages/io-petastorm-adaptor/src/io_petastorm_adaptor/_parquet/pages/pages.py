"""Parses and decompresses the pages of a column chunk, and decodes their values with Arrow."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..._utils.buffers import join_bytes
from . import thrift
from .thrift import Long

ByteArray = NDArray[np.uint8]
ReadBytes = Callable[[int, int], Any]  # Takes an offset and a length. Truncates at the end.

MAGIC = b"PAR1"
# For other codecs, pyarrow does not report whether a page decompressed to its declared size.
SIZE_CHECKED_CODECS = {"UNCOMPRESSED", "SNAPPY", "ZSTD"}
HEADER_BYTES = 1024  # Enough for any header without statistics of long text.
_MAX_HEADER_BYTES = 16 << 20


class UnsupportedPageLayoutError(Exception):
    """The pages may be valid, but only Arrow's sequential reader can decode them."""


class PageType(IntEnum):
    DATA = 0
    DICTIONARY = 2
    DATA_V2 = 3


class Encoding(IntEnum):
    PLAIN = 0
    PLAIN_DICTIONARY = 2
    RLE = 3
    RLE_DICTIONARY = 8


DICTIONARY_ENCODINGS = (Encoding.PLAIN_DICTIONARY, Encoding.RLE_DICTIONARY)


class PhysicalType(IntEnum):
    INT32 = 1
    INT64 = 2
    FLOAT = 4
    DOUBLE = 5
    FIXED_LEN_BYTE_ARRAY = 7


PHYSICAL_TYPES: dict[np.dtype[Any], PhysicalType] = {
    np.dtype("int32"): PhysicalType.INT32,
    np.dtype("int64"): PhysicalType.INT64,
    np.dtype("float16"): PhysicalType.FIXED_LEN_BYTE_ARRAY,
    np.dtype("float32"): PhysicalType.FLOAT,
    np.dtype("float64"): PhysicalType.DOUBLE,
}


class PageHeader(NamedTuple):
    """The fields of a data or dictionary page's header.

    Attributes:
        value_count: Includes nulls and empty lists.
        level_encodings: The encodings of the repetition and definition levels.
        level_sizes: In a version 2 page, the sizes of those levels, which are never compressed.
    """

    page_type: int
    uncompressed_size: int
    compressed_size: int
    checksum: int | None
    value_count: int
    encoding: int
    level_encodings: tuple[int, ...] = ()
    level_sizes: tuple[int, ...] = ()
    is_compressed: bool = True


class EncodedValues(NamedTuple):
    """Encoded values without nulls."""

    data: bytes | memoryview
    value_count: int
    encoding: int


EncodedLevels = tuple[bytes, int]  # The levels of one page, and their count.
StoredPage = tuple[PageHeader, Any]  # A header, and the page's body as it is in the file.


class Page(NamedTuple):
    """A decompressed page. `levels` are its repetition and definition levels, still encoded."""

    header: PageHeader
    levels: list[bytes]
    data: memoryview


def _create_header_template(page_type: PageType) -> bytes:
    size = count = encoding = thrift.PLACEHOLDER
    page, values = {1: int(page_type), 2: size, 3: size}, {1: count, 2: encoding}
    if page_type == PageType.DICTIONARY:
        return thrift.create_template(page | {7: values})
    return thrift.create_template(page | {5: values | {3: int(Encoding.RLE), 4: int(Encoding.RLE)}})


_HEADER_TEMPLATES = {one: _create_header_template(one) for one in PageType}


def get_first_page_offset(chunk: pq.ColumnChunkMetaData) -> int:
    return min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)


def create_file_reader(source: pa.NativeFile) -> ReadBytes:
    def read(offset: int, length: int) -> pa.Buffer:
        source.seek(offset)
        return source.read_buffer(length)

    return read


def create_buffer_reader(data: Any, start: int = 0) -> ReadBytes:
    """Return a reader of `data`, which holds a file's bytes from the offset `start`."""
    view = memoryview(data)
    return lambda offset, length: view[offset - start : offset - start + length]


def read_header(
    read: ReadBytes, offset: int, chunk: pq.ColumnChunkMetaData
) -> tuple[PageHeader, int]:
    """Return the header of the page at `offset`, and the offset of the page's body."""
    for length in (HEADER_BYTES, 16 * HEADER_BYTES, _MAX_HEADER_BYTES):
        with suppress(EOFError):
            fields, size = thrift.decode(bytes(read(offset, length)))
            with suppress(KeyError, TypeError, AttributeError):  # A missing or mistyped field.
                header = _parse_header(fields)
                counts = (
                    header.uncompressed_size,
                    header.compressed_size,
                    header.value_count,
                    *header.level_sizes,
                )
                if min(counts) >= 0 and header.compressed_size <= chunk.total_compressed_size:
                    return header, offset + size
            break
    raise OSError("corrupt page header")


def iter_chunk_headers(
    read: ReadBytes, chunk: pq.ColumnChunkMetaData
) -> Iterator[tuple[PageHeader, int]]:
    """Yield the result of `read_header` for each page of `chunk`."""
    offset = get_first_page_offset(chunk)
    end = offset + chunk.total_compressed_size
    while offset < end:
        header, body_offset = read_header(read, offset, chunk)
        yield header, body_offset
        offset = body_offset + header.compressed_size


def _parse_header(page: thrift.Struct) -> PageHeader:
    """Convert a Thrift PageHeader. The keys are its field ids and those of its nested headers."""
    common = page[1], page[2], page[3], page.get(4)
    if page[1] == PageType.DATA:
        return PageHeader(*common, page[5][1], page[5][2], (page[5][4], page[5][3]))
    if page[1] == PageType.DATA_V2:
        v2 = page[8]
        levels = (Encoding.RLE,) * 2, (v2[6], v2[5])
        return PageHeader(*common, v2[1], v2[4], *levels, v2.get(7, True))
    dictionary = page.get(7, {})
    return PageHeader(*common, dictionary.get(1, 0), dictionary.get(2, 0))


def encode_header(page_type: PageType, sizes: tuple[int, int], count: int, encoding: int) -> bytes:
    """Encode the header of a dictionary page, or of a version 1 data page with RLE levels.

    Args:
        sizes: The size of the page's body before and after compression.
    """
    return _HEADER_TEMPLATES[page_type] % tuple(
        map(thrift.encode_integer, (*sizes, count, encoding))
    )


def verify_checksum(header: PageHeader, stored: Any, chunk: pq.ColumnChunkMetaData) -> None:
    if header.checksum is not None and zlib.crc32(stored) != header.checksum % 2**32:
        raise OSError(f"a page of {chunk.path_in_schema!r} fails its CRC checksum")


def decompress_pages(
    stored_pages: Sequence[StoredPage], chunk: pq.ColumnChunkMetaData
) -> list[Page]:
    """Decompress dictionary pages, or data pages of a list column.

    Each step runs for all pages before the next. Decompressing a page evicts the interpreter from
    the CPU cache, after which Python holds the GIL for much longer.
    """
    codec_name = chunk.compression
    pages = [_split_uncompressed_levels(*stored, chunk) for stored in stored_pages]
    bodies = [page.data for page in pages]
    sizes = [page.header.uncompressed_size - sum(page.header.level_sizes) for page in pages]
    if codec_name != "UNCOMPRESSED":
        indices = [i for i, page in enumerate(pages) if page.header.is_compressed and sizes[i] > 0]
        if codec_name == "SNAPPY" and not all(
            bytes(bodies[i][:5]).startswith(thrift.encode_varint(sizes[i])) for i in indices
        ):
            raise OSError("corrupt page size")
        decompress = pa.Codec(get_codec_name(chunk)).decompress
        for index in indices:
            bodies[index] = decompress(bodies[index], sizes[index])
    if list(map(len, bodies)) != sizes:
        raise OSError("corrupt page size")
    return list(map(_split_prefixed_levels, pages, bodies))


def _split_uncompressed_levels(
    header: PageHeader, stored: Any, chunk: pq.ColumnChunkMetaData
) -> Page:
    """Verify a stored page, and separate the levels of version 2 from the compressed body."""
    verify_checksum(header, stored, chunk)
    if any(encoding != Encoding.RLE for encoding in header.level_encodings):
        raise UnsupportedPageLayoutError("the levels have an obsolete encoding")
    data, levels = memoryview(stored), []
    for size in header.level_sizes:
        levels.append(bytes(data[:size]))
        data = data[size:]
    return Page(header, levels, data)


def _split_prefixed_levels(page: Page, body: Any) -> Page:
    """Separate the levels of version 1, which have length prefixes, from the decompressed body."""
    data, levels = memoryview(body).toreadonly(), page.levels.copy()
    for _ in page.header.level_encodings[len(levels) :]:
        stop = 4 + int.from_bytes(data[:4], "little")
        levels.append(bytes(data[4:stop]))
        data = data[stop:]
    return Page(page.header, levels, data)


def compress_page(body: bytes, codec_name: str | None) -> bytes:
    """Compress `body` at the fastest level of the codec from `get_codec_name`."""
    if codec_name is None:
        return body
    level = 1 if pa.Codec.supports_compression_level(codec_name) else None
    return bytes(pa.Codec(codec_name, level).compress(body))


def get_codec_name(chunk: pq.ColumnChunkMetaData) -> str | None:
    """Return the name for `pa.Codec`, or None if there is no codec. Parquet's LZ4 has no frames."""
    if chunk.compression == "UNCOMPRESSED":
        return None
    if chunk.compression not in ("SNAPPY", "ZSTD", "GZIP", "BROTLI", "LZ4", "LZ4_RAW"):
        raise UnsupportedPageLayoutError(f"unsupported codec {chunk.compression}")
    return "lz4_raw" if chunk.compression.startswith("LZ4") else str(chunk.compression)


def decode_levels(pages: Sequence[EncodedLevels], bit_width: int) -> NDArray[np.int32]:
    """Decode levels, which are encoded like dictionary indices without the width byte."""
    levels = np.arange(2**bit_width, dtype="<i4").tobytes()
    dictionary = EncodedValues(levels, 2**bit_width, Encoding.PLAIN)
    indices = [
        EncodedValues(bytes([bit_width]) + encoded, count, Encoding.RLE_DICTIONARY)
        for encoded, count in pages
    ]
    return decode_values(indices, dictionary, np.dtype("i4"))


def encode_constant_levels(level: int, count: int) -> bytes:
    """Encode `count` repetitions of `level` as one run."""
    return thrift.encode_varint(2 * count) + bytes([level])


@lru_cache(maxsize=16)  # Lists of one length have the same levels in every row group.
def find_row_starts(repetitions: tuple[EncodedLevels, ...], bit_width: int) -> NDArray[np.int64]:
    return np.flatnonzero(decode_levels(repetitions, bit_width) == 0)


def append_file_trailer(footer: bytes) -> bytes:
    return footer + len(footer).to_bytes(4, "little") + MAGIC


def decode_values(
    pages: Sequence[EncodedValues], dictionary: EncodedValues | None, dtype: np.dtype[Any]
) -> NDArray[Any]:
    """Decode `pages` by passing them to Arrow as a file with one flat, required column."""
    buffers: list[Any] = []
    if dictionary is not None:
        buffers += _encode_page(dictionary, PageType.DICTIONARY)
    for page in pages:
        buffers += _encode_page(page, PageType.DATA)
    count = sum(page.value_count for page in pages)
    size = sum(map(len, buffers))
    footer = _get_footer_template(dtype) % tuple(
        map(thrift.encode_integer, (count, count, size, size, size, count))
    )
    source = pa.BufferReader(join_bytes([MAGIC, *buffers, append_file_trailer(footer)]))
    reader = pq.ParquetReader()
    reader.open(source, pre_buffer=False)
    column = reader.read_column(0)
    if len(column) != count:
        raise OSError(f"corrupt page: too few values (expected {count}, read {len(column)})")
    return np.frombuffer(column.chunk(0).buffers()[1], dtype, count)


def _encode_page(values: EncodedValues, page_type: PageType) -> tuple[bytes, bytes | memoryview]:
    size = len(values.data)
    return encode_header(page_type, (size, size), *values[1:]), values.data


@cache
def _get_footer_template(dtype: np.dtype[Any]) -> bytes:
    """Encode a FileMetaData with only the fields that Parquet requires."""
    count = size = thrift.LONG_PLACEHOLDER
    physical, start = int(PHYSICAL_TYPES[dtype]), Long(len(MAGIC))
    schema = [{4: b"", 5: 1}, {1: physical, 2: dtype.itemsize, 3: 0, 4: b"values"}]
    column = {1: physical, 2: [0], 3: [b"values"], 4: 0, 5: count, 6: size, 7: size, 9: start}
    row_group = {1: [{2: start, 3: column}], 2: size, 3: count}
    return thrift.create_template({1: 1, 2: schema, 3: count, 4: [row_group]})
