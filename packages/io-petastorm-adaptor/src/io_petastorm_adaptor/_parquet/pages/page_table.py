"""Maps the rows of a column chunk to its pages, from the page index or from the page headers."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..._storage.byte_ranges import Range
from ..._utils.threads import ThreadPool
from . import thrift
from .pages import (
    DICTIONARY_ENCODINGS,
    ByteArray,
    PageHeader,
    PageType,
    ReadBytes,
    UnsupportedPageLayoutError,
    create_buffer_reader,
    decompress_pages,
    find_row_starts,
    get_codec_name,
    get_first_page_offset,
    iter_chunk_headers,
    read_header,
)
from .synthetic_file import decode_footer

_MAX_PENDING_LEVEL_BYTES = 16 << 20
_MAX_INDEXED_COMPRESSION_RATIO = 20


@dataclass
class PageTable:
    """Each array has one element for each data page, and one for the end of the chunk.

    Attributes:
        dictionary_range: The bytes of the dictionary page. It is empty if there is none.
        offsets: The page's offset in the file.
        first_rows: The number of rows that start before the page.
        starts_inside_row: Whether the page continues a list that started in an earlier page.
        cumulative_bytes: The size of the preceding pages, after decompression if that is known.
        first_plain_page: No page from this index on is known to need the dictionary. This is a
            prediction until all headers have been read, so a reader must verify it.
        headers: The header of each page that has been read, with the header's own size.
        last_dictionary_page: The last page that is known to be dictionary-encoded.
    """

    dictionary_range: Range
    offsets: NDArray[np.int64]
    first_rows: NDArray[np.int64]
    starts_inside_row: NDArray[np.bool_]
    cumulative_bytes: NDArray[np.int64]
    first_plain_page: int
    headers: dict[int, tuple[PageHeader, int]]
    last_dictionary_page: int = -1

    @property
    def has_dictionary(self) -> bool:
        return self.dictionary_range[0] < self.dictionary_range[1]

    def find_pages(self, row_ranges: Sequence[Range]) -> list[Range]:
        """Return the range of pages that holds each of `row_ranges`."""
        starts, stops = np.array(row_ranges).T
        first, last = np.searchsorted(self.first_rows, [starts, stops], "right") - 1
        needs_last = (self.first_rows[last] < stops) | self.starts_inside_row[last]
        return list(zip(first.tolist(), (last + needs_last).tolist(), strict=True))

    def read_headers(
        self, pages: Range, stored: ByteArray, chunk: pq.ColumnChunkMetaData
    ) -> list[tuple[PageHeader, int]]:
        """Return the header and its size for each of `pages`, whose bytes are `stored`."""
        for page in range(*pages):
            if page not in self.headers:
                offset = int(self.offsets[page] - self.offsets[pages[0]])
                self.headers[page] = read_header(create_buffer_reader(stored[offset:]), 0, chunk)
                self._record_encoding(page, self.headers[page][0].encoding)
        return [self.headers[page] for page in range(*pages)]

    def _record_encoding(self, page: int, encoding: int) -> None:
        # Most writers abandon a full dictionary permanently. Impala also marks a page of nulls as
        # plain, and then returns to the dictionary.
        if encoding in DICTIONARY_ENCODINGS:
            self.last_dictionary_page = max(self.last_dictionary_page, page)
            if page >= self.first_plain_page:
                self.first_plain_page = len(self.offsets) - 1
        elif page > self.last_dictionary_page:
            self.first_plain_page = min(self.first_plain_page, page)


def find_index_ranges(
    metadata: pq.FileMetaData, row_group_index: int, leaf_indices: list[int]
) -> dict[int, Range]:
    """Return the byte range of the offset index of each leaf that has a usable one."""
    row_group = metadata.row_group(row_group_index)
    indexed = [index for index in leaf_indices if _has_usable_index(row_group.column(index))]
    # Fields: FileMetaData.row_groups (4), RowGroup.columns (1), and the index's offset and length.
    chunks = decode_footer(metadata, last_field=4)[4][row_group_index][1] if indexed else []
    return {index: (chunks[index][4], chunks[index][4] + chunks[index][5]) for index in indexed}


def _has_usable_index(chunk: pq.ColumnChunkMetaData) -> bool:
    # An index has only compressed sizes, which may hide the pages that hold large cells.
    ratio = chunk.total_uncompressed_size / max(1, chunk.total_compressed_size)
    hides_sizes = chunk.physical_type == "BYTE_ARRAY" and ratio > _MAX_INDEXED_COMPRESSION_RATIO
    return bool(chunk.has_offset_index) and not hides_sizes


def parse_page_index(index: bytes, chunk: pq.ColumnChunkMetaData, row_count: int) -> PageTable:
    """Build a table from an encoded OffsetIndex, all of whose pages start at a row boundary."""
    try:
        locations = [(page[1], page[2], page[3]) for page in thrift.decode(index)[0][1]]
        starts, sizes, first_rows = np.array(locations, np.int64).T
    except (EOFError, KeyError, TypeError, ValueError):
        raise OSError("corrupt page index") from None
    offsets = np.append(starts, starts[-1] + sizes[-1])
    first_rows = np.append(first_rows, row_count)
    if first_rows[0] or (np.diff(first_rows) < 0).any() or (np.diff(offsets) != sizes).any():
        raise UnsupportedPageLayoutError("the pages in the page index are not consecutive")
    return PageTable(
        dictionary_range=(min(get_first_page_offset(chunk), int(starts[0])), int(starts[0])),
        offsets=offsets,
        first_rows=first_rows,
        starts_inside_row=np.zeros(len(offsets), np.bool_),
        cumulative_bytes=offsets - offsets[0],
        first_plain_page=len(starts),
        headers={},
    )


def scan_page_headers(
    read: ReadBytes,
    chunk: pq.ColumnChunkMetaData,
    row_count: int,
    list_depth: int,
    pool: ThreadPool,
) -> PageTable:
    """Build a table from all page headers. For lists, `pool` decodes the repetition levels."""
    end = dictionary_end = get_first_page_offset(chunk)
    headers: list[tuple[PageHeader, int]] = []
    starts: list[int] = []
    page_rows: list[tuple[int, bool]] = []
    pending: deque[Future[tuple[int, bool]]] = deque()
    value_count = pending_bytes = 0
    for header, body_offset in iter_chunk_headers(read, chunk):
        start, end = end, body_offset + header.compressed_size
        if header.page_type == PageType.DICTIONARY and not headers:
            dictionary_end = end
        elif header.page_type not in (PageType.DATA, PageType.DATA_V2):
            raise UnsupportedPageLayoutError(f"unexpected page type {header.page_type}")
        elif header.value_count:  # An empty page counts as the end of the preceding page.
            headers.append((header, body_offset - start))
            starts.append(start)
            value_count += header.value_count
            if not list_depth:
                page_rows.append((header.value_count, False))
            else:
                stored = read(body_offset, (*header.level_sizes, header.compressed_size)[0])
                pending.append(pool.submit(_count_row_starts, chunk, list_depth, header, stored))
                pending_bytes += header.uncompressed_size
        while pending_bytes > _MAX_PENDING_LEVEL_BYTES:
            pending_bytes -= headers[len(page_rows)][0].uncompressed_size
            page_rows.append(pending.popleft().result())
        if value_count >= chunk.num_values:
            break
    page_rows += [future.result() for future in pending]
    row_counts, starts_inside_row = np.array([*page_rows, (0, False)], np.int64).T
    lacks_values = list_depth and value_count < chunk.num_values
    if row_counts.sum() != row_count or starts_inside_row[0] or lacks_values:
        raise UnsupportedPageLayoutError("the pages' row or value count differs from the footer's")
    dictionary_pages = (
        index
        for index, (header, _) in enumerate(headers)
        if header.encoding in DICTIONARY_ENCODINGS
    )
    return PageTable(
        dictionary_range=(get_first_page_offset(chunk), dictionary_end),
        offsets=np.array([*starts, end]),
        first_rows=row_counts.cumsum() - row_counts,
        starts_inside_row=starts_inside_row.astype(np.bool_),
        cumulative_bytes=np.cumsum([0, *(header.uncompressed_size for header, _ in headers)]),
        first_plain_page=max(dictionary_pages, default=-1) + 1,
        headers=dict(enumerate(headers)),
    )


def _count_row_starts(
    chunk: pq.ColumnChunkMetaData, list_depth: int, header: PageHeader, stored: Any
) -> tuple[int, bool]:
    """Return how many rows start in a page of lists, and whether the page starts inside a row.

    For a version 2 page, `stored` holds only the repetition levels. The row count in its header
    is not used, because early writers computed it incorrectly.
    """
    if chunk.compression != "UNCOMPRESSED":
        get_codec_name(chunk)  # Raises if a page that starts inside a row could not be re-encoded.
    if not header.level_sizes:
        stored = decompress_pages([(header, stored)], chunk)[0].levels[0]
    starts = find_row_starts(((bytes(stored), header.value_count),), list_depth.bit_length())
    return len(starts), starts[:1].tolist() != [0]
