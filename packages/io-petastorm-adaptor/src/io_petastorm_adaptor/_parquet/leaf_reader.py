"""Reads row ranges of one column chunk by decoding only the pages that hold them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .._storage.byte_ranges import Range, RangeReader, count_range_bytes, merge_ranges
from .._utils.buffers import join_bytes
from .decoding import decode_columns
from .pages import thrift
from .pages.page_table import PageTable
from .pages.pages import (
    DICTIONARY_ENCODINGS,
    ByteArray,
    Page,
    PageType,
    compress_page,
    decode_levels,
    decompress_pages,
    encode_header,
    get_codec_name,
)
from .pages.synthetic_file import PageLocation, SyntheticFileBuilder
from .schema import OpenFile


class PageRowCountError(OSError):
    def __str__(self) -> str:
        return "corrupt column: the row counts of its pages differ from its page index"


class LoadedPages(NamedTuple):
    """A synthetic file with `row_count` rows of one leaf, of which `row_ranges` are selected."""

    file: OpenFile
    row_ranges: list[Range]
    row_count: int


class LeafReader(NamedTuple):
    """Reads one leaf column of one row group. A page run is a range of page indices.

    Attributes:
        column_name: The top-level column that contains the leaf.
        index_in_column: The leaf's index among the leaves of that column.
        list_depth: The maximum repetition level.
        decoded_bytes: The size of all rows after decoding.
        as_dictionary: Whether the leaf holds text that is decoded as a dictionary array.
    """

    column_name: str
    index_in_column: int
    template: SyntheticFileBuilder
    chunk: pq.ColumnChunkMetaData
    table: PageTable
    list_depth: int
    decoded_bytes: int
    as_dictionary: bool

    def find_page_runs(self, row_ranges: Sequence[Range]) -> list[Range]:
        return merge_ranges(self.table.find_pages(row_ranges), max_gap=0)

    def get_byte_ranges(self, page_runs: list[Range]) -> list[Range]:
        """Return the byte range of each run, after that of the dictionary if it may be needed."""
        table = self.table
        ranges = [(int(table.offsets[first]), int(table.offsets[end])) for first, end in page_runs]
        may_need_dictionary = table.has_dictionary and page_runs[0][0] < table.first_plain_page
        return [table.dictionary_range, *ranges] if may_need_dictionary else ranges

    def estimate_page_bytes(self, page_runs: list[Range]) -> int:
        """Return the approximate size of `page_runs` after decompression."""
        sizes, chunk = self.table.cumulative_bytes, self.chunk
        ratio = chunk.total_uncompressed_size / max(1, chunk.total_compressed_size)
        scaled_bytes = int(count_range_bytes(self.get_byte_ranges(page_runs)) * ratio)
        return max(scaled_bytes, sum(int(sizes[end] - sizes[first]) for first, end in page_runs))

    def load_pages(
        self, reader: RangeReader, page_runs: list[Range], row_ranges: Sequence[Range]
    ) -> LoadedPages:
        """Read `page_runs`, which hold `row_ranges`, into a synthetic file."""
        table, byte_ranges = self.table, self.get_byte_ranges(page_runs)
        data, buffers = _read_ranges(reader, byte_ranges)
        buffers, run_buffers = buffers[: -len(page_runs)], buffers[-len(page_runs) :]
        is_modified = False
        value_count = row_count = 0
        selected_ranges = []
        is_dictionary_missing = False
        for page_run, stored in zip(page_runs, run_buffers, strict=True):
            headers = table.read_headers(page_run, stored, self.chunk)
            run_value_count = sum(header.value_count for header, _ in headers)
            first_row, end_row = table.first_rows[list(page_run)].tolist()
            if not self.list_depth and run_value_count != end_row - first_row:
                raise PageRowCountError
            if table.has_dictionary and len(byte_ranges) == len(page_runs):
                encodings = {header.encoding for header, _ in headers}
                is_dictionary_missing |= not encodings.isdisjoint(DICTIONARY_ENCODINGS)
            run_ranges = [
                (start, stop) for start, stop in row_ranges if first_row <= start < end_row
            ]
            if table.starts_inside_row[page_run[0]]:
                header, body_offset = headers[0]
                body_end = body_offset + header.compressed_size
                (page,) = decompress_pages([(header, stored[body_offset:body_end])], self.chunk)
                buffers.append(_encode_with_row_start(page, self.chunk, self.list_depth))
                stored = stored[body_end:]
                first_row, is_modified = first_row - 1, True
            buffers.append(stored)
            shift = row_count - first_row
            selected_ranges += [(start + shift, stop + shift) for start, stop in run_ranges]
            value_count, row_count = value_count + run_value_count, shift + end_row
        if is_dictionary_missing:
            buffers.insert(0, reader.read_ranges([table.dictionary_range]))
        if is_modified or is_dictionary_missing:
            data = join_bytes(buffers)
        pages = PageLocation(0, len(data), value_count, len(data), self.chunk.compression)
        file = self.template.build_file(data, [(row_count, {self.index_in_column: pages})])
        return LoadedPages(file, merge_ranges(selected_ranges, max_gap=0), row_count)

    def decode_pages(self, pages: LoadedPages, int96_unit: str, max_bytes: int) -> pa.Array:
        """Return the selected rows of `pages`, in an array that holds no other rows."""
        # Pages of dictionary indices may decode to far more than `max_bytes`.
        chunk_row_count = int(self.table.first_rows[-1])
        max_row_count = max(1, max_bytes * chunk_row_count // max(1, self.decoded_bytes))
        batches = decode_columns(
            pages.file,
            {self.column_name: [self.index_in_column]},
            int96_unit,
            -(-max_row_count // 4) if pages.row_count > 2 * max_row_count else None,
            dictionary_leaves=[self.index_in_column] * self.as_dictionary,
        )
        arrays, offset = [], 0
        for batch in batches:
            array, end = batch.column(0), offset + batch.num_rows
            slices = [
                array[max(0, start - offset) : stop - offset]
                for start, stop in pages.row_ranges
                if start < end and offset < stop
            ]
            if slices:  # A slice is copied, or it would retain the whole batch.
                arrays.append(array if len(slices[0]) == len(array) else pa.concat_arrays(slices))
            offset = end
        if offset != pages.row_count:
            raise PageRowCountError
        return arrays[0] if len(arrays) == 1 and not arrays[0].offset else pa.concat_arrays(arrays)


def _read_ranges(reader: RangeReader, ranges: list[Range]) -> tuple[ByteArray, list[Any]]:
    """Return the concatenated bytes of `ranges`, and a view of each range."""
    data, ends = reader.read_ranges(ranges), np.cumsum([stop - start for start, stop in ranges])
    if len(data) != ends[-1]:
        raise OSError(f"the file is truncated: expected {ends[-1]} bytes, read {len(data)}")
    return data, [data[start:stop] for start, stop in pairwise([0, *ends.tolist()])]


def _encode_with_row_start(page: Page, chunk: pq.ColumnChunkMetaData, list_depth: int) -> bytes:
    """Encode `page` with a first repetition level of 0.

    Arrow rejects a column that starts inside a row, so the end of that row becomes an extra row.
    """
    header, bit_width = page.header, list_depth.bit_length()
    levels = np.zeros(-(-header.value_count // 8) * 8, np.uint8)
    levels[1 : header.value_count] = decode_levels(
        [(page.levels[0], header.value_count)], bit_width
    )[1:]
    bits = levels[:, None] >> np.arange(bit_width, dtype=np.uint8) & 1
    packed_levels = np.packbits(bits, bitorder="little").tobytes()
    sections = thrift.encode_varint(len(levels) // 8 << 1 | 1) + packed_levels, page.levels[1]
    prefixed = (len(section).to_bytes(4, "little") + section for section in sections)
    body = b"".join([*prefixed, page.data])
    stored = compress_page(body, get_codec_name(chunk))
    sizes = len(body), len(stored)
    return encode_header(PageType.DATA, sizes, header.value_count, header.encoding) + stored
