"""Reads columns of whole row groups of one local or remote file."""

from bisect import bisect_right
from collections.abc import Collection, Generator, Sequence
from contextlib import ExitStack, closing
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from .._storage.byte_ranges import MAX_GAP_BYTES, join_buffers, merge_ranges, split_ranges
from .._storage.file_info import FileInfo
from .._storage.range_fetcher import MAX_CONCURRENT_REQUESTS, RangeFetcher
from .decoding import decode_columns
from .files import ParquetFiles
from .pages.synthetic_file import PageLocation, get_file_builder
from .ranges import get_chunk_range, open_column_streams
from .schema import FileSchema, OpenFile

MAX_DOWNLOAD_BYTES = 16 << 20  # The most that `read_batches` holds of a remote file.


class ChunkLayout:
    """The byte ranges that hold `columns` in some row groups of a file.

    It keeps no reference to `metadata`, which may be far larger than those bytes.

    Attributes:
        chunk_ranges: The range of each column chunk.
        ranges: The same ranges, merged across small gaps.
        byte_count: The total size of `ranges`.
    """

    def __init__(
        self,
        file: FileInfo,
        metadata: pq.FileMetaData,
        schema: FileSchema,
        row_group_indices: Sequence[int],
        columns: Sequence[str],
    ) -> None:
        leaf_indices = sorted(
            index for name in columns for index in schema.leaf_indices_by_column[name]
        )
        row_groups = [
            (row_group.num_rows, list(map(row_group.column, leaf_indices)))
            for row_group in map(metadata.row_group, row_group_indices)
        ]
        self.chunk_ranges = [get_chunk_range(chunk) for _, chunks in row_groups for chunk in chunks]
        self.ranges = [
            (start, min(stop, file.size)) for start, stop in merge_ranges(self.chunk_ranges)
        ]
        starts = [start for start, _ in self.ranges]
        sizes = (stop - start for start, stop in self.ranges)
        *buffer_offsets, self.byte_count = accumulate(sizes, initial=0)

        def locate_chunk(chunk: pq.ColumnChunkMetaData) -> PageLocation:
            start = get_chunk_range(chunk)[0]
            index = bisect_right(starts, start) - 1
            return PageLocation(
                buffer_offsets[index] + start - starts[index],
                chunk.total_compressed_size,
                chunk.num_values,
                chunk.total_uncompressed_size,
                chunk.compression,
            )

        self._row_groups = [
            (row_count, dict(enumerate(map(locate_chunk, chunks))))
            for row_count, chunks in row_groups
        ]
        self._template = get_file_builder(metadata, schema, columns, with_arrow_types=True)

    def open_buffers(self, buffers: Sequence[pa.Buffer]) -> OpenFile:
        """Return a synthetic file over `buffers`, which hold the bytes of `ranges`."""
        if (byte_count := sum(map(len, buffers))) != self.byte_count:
            raise OSError(
                f"the file is truncated: expected {self.byte_count} bytes of column chunks, read "
                f"{byte_count}"
            )
        return self._template.build_file(join_buffers(buffers), self._row_groups)


def read_batches(
    files: ParquetFiles,
    file: FileInfo,
    schema: FileSchema,
    row_group_indices: Sequence[int],
    columns: list[str],
    batch_row_count: int | None = None,
    use_threads: bool = False,
    *,
    dictionaries: Collection[str] = (),
) -> Generator[pa.RecordBatch, None, None]:
    """Yield the top-level `columns` of all stored rows, without a read plan.

    This serves the samples and filter masks from which a dataset's row counts are computed.

    Args:
        batch_row_count: The maximum rows in a batch, or None to decode all rows at once.
        dictionaries: Columns that are decoded as dictionary arrays if their text repeats.
    """
    metadata, storage = files.get_metadata(file), files.storage
    layout = None
    if storage.is_remote and columns:
        layout = ChunkLayout(file, metadata, schema, row_group_indices, columns)
    if layout and layout.byte_count > MAX_DOWNLOAD_BYTES and len(row_group_indices) > 1:
        middle, options = len(row_group_indices) // 2, (columns, batch_row_count, use_threads)
        for half in row_group_indices[:middle], row_group_indices[middle:]:
            yield from read_batches(files, file, schema, half, *options, dictionaries=dictionaries)
        return
    with ExitStack() as stack:
        if layout is None:
            opened = OpenFile(files.open(file), metadata, schema, row_group_indices)
        else:
            thread_count = min(storage.max_concurrency, MAX_CONCURRENT_REQUESTS)
            fetcher = RangeFetcher(files, MAX_DOWNLOAD_BYTES, thread_count)
            stack.enter_context(closing(fetcher))
            if layout.byte_count > MAX_DOWNLOAD_BYTES:
                source = open_column_streams(fetcher, file, layout.chunk_ranges, MAX_DOWNLOAD_BYTES)
                opened = OpenFile(source, metadata, schema, row_group_indices)
            else:  # The caller only waits, so the bytes are spread over all threads.
                request_bytes = max(MAX_GAP_BYTES, -(-layout.byte_count // thread_count))
                requests = split_ranges(layout.ranges, request_bytes)
                responses = [fetcher.fetch_range(file, request) for request in requests]
                opened = layout.open_buffers([response.result() for response in responses])
        stack.enter_context(opened.source)
        yield from decode_columns(
            opened,
            opened.schema.select_leaves(columns),
            files.int96_unit,
            batch_row_count,
            use_threads,
            dictionary_columns=dictionaries,
        )
