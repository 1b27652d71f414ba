"""Locates column chunks in a file, and streams them from remote storage."""

from bisect import bisect_right
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from .._storage.byte_ranges import Range, count_range_bytes
from .._storage.file_info import FileInfo
from .._storage.range_fetcher import RangeFetcher
from .._storage.range_file import open_range_file
from .pages.pages import get_first_page_offset

_CHUNK_PADDING_BYTES = 100  # Early releases of parquet-mr omitted a header from a chunk's size.


class OversizedPageError(Exception):
    """A stream reached a page for which Arrow would retain too large a buffer."""


def is_oversized_page(page_bytes: int, chunk_bytes: int, max_page_bytes: int) -> bool:
    """Return whether the page is too large for a stream.

    A page that is most of its chunk is exempt, because only a stream decodes it just once.
    """
    return max_page_bytes < page_bytes < chunk_bytes // 2


def get_chunk_range(chunk: pq.ColumnChunkMetaData) -> Range:
    start = get_first_page_offset(chunk)
    return start, start + chunk.total_compressed_size + _CHUNK_PADDING_BYTES


def open_column_streams(
    fetcher: RangeFetcher,
    file: FileInfo,
    chunk_ranges: Sequence[Range],
    lookahead_bytes: int,
    max_page_bytes: int | None = None,
) -> pa.NativeFile:
    """Return a file from which Arrow reads each of `chunk_ranges` sequentially.

    Args:
        lookahead_bytes: Is divided among the chunks in proportion to their sizes.
        max_page_bytes: If given, reading an oversized page raises `OversizedPageError`.
    """
    chunk_ranges, total_bytes = sorted(chunk_ranges), count_range_bytes(chunk_ranges)
    starts = [start for start, _ in chunk_ranges]
    readers = [
        fetcher.open_reader(file, [(start, stop)], lookahead_bytes * (stop - start) // total_bytes)
        for start, stop in chunk_ranges
    ]

    def read_bytes(offset: int, length: int) -> pa.Buffer:
        index = max(0, bisect_right(starts, offset) - 1)
        chunk_bytes = chunk_ranges[index][1] - starts[index]
        if max_page_bytes is not None and is_oversized_page(length, chunk_bytes, max_page_bytes):
            raise OversizedPageError
        return readers[index].read(offset, length)

    return open_range_file(read_bytes, file.size)
