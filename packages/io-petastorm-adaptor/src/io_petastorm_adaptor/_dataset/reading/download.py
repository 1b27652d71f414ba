"""The download of whole row groups from a remote file."""

from collections.abc import Sequence

import pyarrow as pa

from ..._parquet.reading import ChunkLayout
from ..._parquet.schema import OpenFile
from ..._storage.byte_ranges import MAX_GAP_BYTES, Range, join_buffers
from ..._storage.range_fetcher import Download
from ..._utils.threads import ThreadPool
from ..dataset import Dataset


class RowGroupDownload(Download):
    """The stored `columns` of some row groups of one file.

    Args:
        max_bytes: Nothing is fetched if the columns are larger.
        parser_pool: Parses the footer. Parsing in the many request threads would leave memory for
            a parsed footer in the heap of each.
    """

    def __init__(
        self,
        dataset: Dataset,
        row_group_indices: Sequence[int],
        columns: list[str],
        max_bytes: int,
        parser_pool: ThreadPool,
    ) -> None:
        file_index = int(dataset.file_indices[row_group_indices[0]])
        super().__init__(dataset.files[file_index])
        self._files, self._schema = dataset.parquet_files, dataset.footers[file_index].schema
        self._indices_in_file = dataset.indices_in_file[row_group_indices].tolist()
        self._columns, self._max_bytes, self._parser_pool = columns, max_bytes, parser_pool
        self._layout: ChunkLayout | None = None  # None if the whole file is fetched.

    def find_ranges(self) -> list[Range]:
        if self.file.size > MAX_GAP_BYTES:
            footer = self._files.fetch_footer(self.file)
            layout = self._parser_pool.submit(self._locate_chunks, footer).result()
            if layout.byte_count > self._max_bytes:
                return []
            if self.file.size - layout.byte_count > MAX_GAP_BYTES:
                self._layout = layout
                return layout.ranges
        return [(0, self.file.size)]

    def open_buffers(self, buffers: list[pa.Buffer]) -> OpenFile | None:
        """Return a file over the fetched `buffers`, or None if nothing was fetched."""
        if not buffers:
            return None
        if self._layout:
            return self._layout.open_buffers(buffers)
        metadata = self._files.parse_contents(self.file, contents := join_buffers(buffers))
        return OpenFile(pa.BufferReader(contents), metadata, self._schema, self._indices_in_file)

    def _locate_chunks(self, footer: bytes | None) -> ChunkLayout:
        metadata = self._files.get_metadata(self.file, footer)
        return ChunkLayout(self.file, metadata, self._schema, self._indices_in_file, self._columns)
