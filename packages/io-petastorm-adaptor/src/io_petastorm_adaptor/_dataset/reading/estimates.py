"""Estimates the memory that reads need, from footer summaries and from full footers."""

from functools import partial

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..._parquet.pages.pages import get_first_page_offset, iter_chunk_headers
from ..._parquet.ranges import get_chunk_range, is_oversized_page
from ..._parquet.sizes import estimate_decoded_bytes, estimate_stream_bytes, has_repeated_text
from ..._storage.byte_ranges import MAX_GAP_BYTES, Range
from ..dataset import Dataset
from .budget import MemoryBudget
from .planner import ReadMetadata

_MIN_BATCH_ROWS = 512
_UNEVEN_BATCH_BYTES = 512 << 10


def build_read_metadata(
    dataset: Dataset, row_group_bytes: NDArray[np.int64], leaf_count: int
) -> ReadMetadata:
    """Describe the row groups of `dataset`, whose kept rows decode to `row_group_bytes`."""
    unfiltered_bytes = row_group_bytes
    if dataset.selection:
        unfiltered_bytes = row_group_bytes // dataset.row_counts * dataset.stored_row_counts
    task_bytes = unfiltered_bytes
    if dataset.parquet_files.storage.is_remote:  # Small gaps between columns are fetched too.
        pairs = zip(dataset.files, dataset.footers, strict=True)
        mean_bytes = np.array(
            [file.size // max(1, len(footer.row_counts)) for file, footer in pairs]
        )
        max_bytes = unfiltered_bytes + leaf_count * MAX_GAP_BYTES
        task_bytes = mean_bytes[dataset.file_indices].clip(unfiltered_bytes, max_bytes)
    return ReadMetadata(
        dataset.file_indices,
        dataset.row_counts,
        row_group_bytes,
        unfiltered_bytes,
        task_bytes,
        int(row_group_bytes.sum()),
        leaf_count,
    )


class RowGroupFooter:
    """The footer's metadata for the stored `columns` of one row group.

    Creating it takes a request if the footer of a remote file is not cached.
    """

    def __init__(self, dataset: Dataset, row_group_index: int, columns: list[str]) -> None:
        file_index = int(dataset.file_indices[row_group_index])
        self._storage, self.file = dataset.parquet_files.storage, dataset.files[file_index]
        self._schema = dataset.footers[file_index].schema
        metadata = dataset.parquet_files.get_metadata(self.file)
        self._row_group = metadata.row_group(int(dataset.indices_in_file[row_group_index]))
        self._leaf_indices = [
            index for name in columns for index in self._schema.leaf_indices_by_column[name]
        ]

    def get_chunks(self) -> list[pq.ColumnChunkMetaData]:
        return list(map(self._row_group.column, self._leaf_indices))

    def get_chunk_ranges(self) -> list[Range]:
        return list(map(get_chunk_range, self.get_chunks()))

    def estimate_variable_bytes(self) -> int:
        """Return the decoded size of the text and list columns."""
        leaf_indices = self._schema.variable_leaves.intersection(self._leaf_indices)
        return estimate_decoded_bytes(self._row_group, self._schema, leaf_indices)

    def choose_batch_row_count(self, unfiltered_bytes: int, budget: MemoryBudget) -> int:
        """Return the stored rows per batch for decoding the row group incrementally."""
        row_group, schema, row_count = self._row_group, self._schema, self._row_group.num_rows
        total_bytes = max(unfiltered_bytes, self.estimate_variable_bytes())
        batch_row_count = max(1, row_count * budget.max_read_bytes // (4 * total_bytes))
        # Where row sizes may differ widely, a run of large rows must not form one batch. Numeric
        # lists whose value count is a multiple of the row count probably have one length.
        uneven_leaves = [
            index
            for index in schema.variable_leaves.intersection(self._leaf_indices)
            if not schema.value_bytes[index] or row_group.column(index).num_values % row_count
        ]
        uneven_bytes = estimate_decoded_bytes(row_group, schema, uneven_leaves)
        if uneven_bytes <= budget.max_read_bytes:
            return int(batch_row_count)
        uneven_row_count = max(_MIN_BATCH_ROWS, row_count * _UNEVEN_BATCH_BYTES // uneven_bytes)
        return int(min(batch_row_count, uneven_row_count))

    def has_large_repeated_text(self, budget: MemoryBudget) -> bool:
        """Return whether a column is decoded as a dictionary array with a large dictionary."""
        read = partial(self._storage.read, self.file)
        return any(
            has_large_dictionary(chunk, budget) and has_repeated_text(read, chunk)
            for chunk in self.get_chunks()
        )

    def estimate_stream_bytes(self, budget: MemoryBudget) -> int | None:
        """Return what a stream of the row group retains, or None if that is not bounded."""
        if not (chunks := self.get_chunks()):
            return 0
        read = partial(self._storage.read, self.file)
        for index, chunk in zip(self._leaf_indices, chunks, strict=True):
            chunk_bytes = chunk.total_uncompressed_size
            if (
                self._schema.value_bytes[index]
                or chunk_bytes <= budget.max_streamed_dictionary_bytes
            ):
                continue
            # Each batch of a stream may hold a copy of a text dictionary.
            if has_large_dictionary(chunk, budget) or has_repeated_text(read, chunk):
                return None
            # No footer shows the largest page. Each remote header would take a request, so a
            # remote stream detects such a page when it reaches it.
            if not self._storage.is_remote:
                page_bytes = max(
                    header.uncompressed_size for header, _ in iter_chunk_headers(read, chunk)
                )
                if is_oversized_page(page_bytes, chunk_bytes, budget.max_streamed_page_bytes):
                    return None
        return estimate_stream_bytes(read, chunks)


def has_large_dictionary(chunk: pq.ColumnChunkMetaData, budget: MemoryBudget) -> bool:
    dictionary_bytes = chunk.data_page_offset - get_first_page_offset(chunk)
    return bool(dictionary_bytes > budget.max_streamed_dictionary_bytes)
