"""Page checks that pyarrow performs itself only from release 15.

Petastorm needs pyarrow 14, which ignores checksums and decodes only the first gzip member of a
page. Either would silently give wrong values.
"""

from collections.abc import Iterable

import pyarrow.parquet as pq

from ..schema import OpenFile
from .pages import (
    PageHeader,
    PageType,
    ReadBytes,
    create_file_reader,
    iter_chunk_headers,
    verify_checksum,
)

_GZIP_MAGIC = b"\x1f\x8b"


def check_pages(opened: OpenFile, leaf_indices: Iterable[int]) -> None:
    """Raise if a page of `leaf_indices` would be misread."""
    for leaf_index in leaf_indices:
        for row_group_index in opened.row_group_indices:
            chunk = opened.metadata.row_group(row_group_index).column(leaf_index)
            if chunk.num_values:
                _check_chunk(create_file_reader(opened.source), chunk)


def _check_chunk(read: ReadBytes, chunk: pq.ColumnChunkMetaData) -> None:
    is_gzip = chunk.compression == "GZIP"
    for header, body_offset in iter_chunk_headers(read, chunk):
        if not is_gzip and header.checksum is None:
            if header.page_type != PageType.DICTIONARY:
                return  # Writers give a checksum to all of a chunk's data pages, or to none.
            continue
        page = bytes(read(body_offset, header.compressed_size))
        verify_checksum(header, page, chunk)
        if is_gzip and _has_several_members(header, page):
            raise ValueError(
                f"a page of {chunk.path_in_schema!r} has several gzip members, which pyarrow 14 "
                "misreads; upgrade pyarrow to 15 or later"
            )


def _has_several_members(header: PageHeader, page: bytes) -> bool:
    level_bytes = sum(header.level_sizes)
    if not header.is_compressed or not page.startswith(_GZIP_MAGIC, level_bytes):
        return False
    # A member ends with the size of its own content.
    return int.from_bytes(page[-4:], "little") != header.uncompressed_size - level_bytes
