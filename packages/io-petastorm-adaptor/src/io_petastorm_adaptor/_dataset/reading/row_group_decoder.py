"""The `ROW_GROUP` strategy: decodes column chunks from their first page, and filters the rows."""

from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise

import numpy as np

from ..._parquet.decoding import decode_columns
from ..._parquet.ranges import open_column_streams
from ..._parquet.record_batches import filter_batch
from ..._parquet.schema import OpenFile
from ..._storage.range_fetcher import RangeFetcher
from ..dataset import Dataset
from .cursors import Batches
from .estimates import RowGroupFooter


class RowGroupDecoder:
    """Decodes the kept rows of the columns `names`. The row groups of a call are in one file."""

    def __init__(self, dataset: Dataset, names: list[str], fetcher: RangeFetcher) -> None:
        self._dataset, self._names, self._fetcher = dataset, names, fetcher
        self._filter_names = dataset.selection.columns if dataset.selection else []

    def get_stored_columns(self, row_group_indices: Sequence[int]) -> list[str]:
        """Return the file's columns to decode, including those that only the filters need."""
        dataset, names = self._dataset, self._names
        if self._is_filtered(row_group_indices):
            names = list(dict.fromkeys(names + self._filter_names))
        return dataset.get_stored_names(int(dataset.file_indices[row_group_indices[0]]), names)

    def read_footer(self, row_group_index: int) -> RowGroupFooter:
        columns = self.get_stored_columns([row_group_index])
        return RowGroupFooter(self._dataset, row_group_index, columns)

    def decode_file(
        self,
        row_group_indices: Sequence[int],
        batch_row_count: int | None,
        use_threads: bool,
        lookahead_bytes: int = 0,
        max_page_bytes: int | None = None,
    ) -> Batches:
        """Open the file and yield the rows. From remote storage, one row group is streamed."""
        dataset, files = self._dataset, self._dataset.parquet_files
        file_index = int(dataset.file_indices[row_group_indices[0]])
        file, schema = dataset.files[file_index], dataset.footers[file_index].schema
        if self._fetcher.is_remote and self.get_stored_columns(row_group_indices):
            (row_group_index,) = row_group_indices
            ranges = self.read_footer(row_group_index).get_chunk_ranges()
            source = open_column_streams(
                self._fetcher, file, ranges, lookahead_bytes, max_page_bytes
            )
        else:
            source = files.open(file)
        with source:
            indices_in_file = list(map(dataset.indices_in_file.item, row_group_indices))
            opened = OpenFile(source, files.get_metadata(file), schema, indices_in_file)
            yield from self.decode(row_group_indices, opened, batch_row_count, use_threads)

    def decode(
        self,
        row_group_indices: Sequence[int],
        opened: OpenFile,
        batch_row_count: int | None,
        use_threads: bool,
    ) -> Batches:
        """Yield the rows from `opened`, `batch_row_count` stored rows at a time or all at once."""
        is_filtered = self._is_filtered(row_group_indices)
        decode_rows = self._decode_filtered if is_filtered else self._decode_stored
        expected_count, row_count = sum(map(self._dataset.row_counts.item, row_group_indices)), 0
        with closing(decode_rows(row_group_indices, opened, batch_row_count, use_threads)) as rows:
            for batch in rows:
                self._fetcher.check_running()
                if (row_count := row_count + batch.num_rows) > expected_count:
                    break
                if batch.num_rows:
                    yield batch
        if row_count != expected_count:
            indices = self._dataset.indices_in_file[row_group_indices].tolist()
            raise ValueError(
                f"row groups {indices}: expected {expected_count} rows after filtering, read "
                f"{row_count}"
            )

    def _is_filtered(self, row_group_indices: Sequence[int]) -> bool:
        dataset = self._dataset
        return dataset.selection is not None and bool(
            (
                dataset.row_counts[row_group_indices] < dataset.stored_row_counts[row_group_indices]
            ).any()
        )

    def _decode_stored(
        self,
        row_group_indices: Sequence[int],
        opened: OpenFile,
        batch_row_count: int | None,
        use_threads: bool,
        names: list[str] | None = None,
    ) -> Batches:
        """Decode the columns `names` of all stored rows. Repeated text stays in dictionaries."""
        dataset, names = self._dataset, names or self._names
        file_index = int(dataset.file_indices[row_group_indices[0]])
        columns = dataset.get_stored_names(file_index, names)
        batches = decode_columns(
            opened,
            opened.schema.select_leaves(columns),
            dataset.parquet_files.int96_unit,
            batch_row_count,
            use_threads,
            dictionary_columns=columns,
        )
        if dataset.get_range_index(file_index, names) is None:
            return batches
        indices_in_file = dataset.indices_in_file[row_group_indices].tolist()
        return dataset.append_range_index(file_index, indices_in_file, names, batches)

    def _decode_filtered(
        self,
        row_group_indices: Sequence[int],
        opened: OpenFile,
        batch_row_count: int | None,
        use_threads: bool,
    ) -> Batches:
        dataset, names = self._dataset, list(dict.fromkeys(self._names + self._filter_names))
        file_index = int(dataset.file_indices[row_group_indices[0]])
        output_columns = dataset.get_stored_names(file_index, self._names)
        if range_index := dataset.get_range_index(file_index, self._names):
            output_columns.append(range_index.name)
        # `compute_mask` requires rows that are consecutive in the file.
        gaps = np.flatnonzero(np.diff(dataset.indices_in_file[row_group_indices]) != 1) + 1
        for first, end in pairwise([0, *gaps.tolist(), len(row_group_indices)]):
            run, offset = row_group_indices[first:end], 0
            run_file = opened._replace(row_group_indices=opened.row_group_indices[first:end])
            batches = self._decode_stored(run, run_file, batch_row_count, use_threads, names)
            with closing(batches):
                for batch in batches:
                    arrays = dataset.to_common_types(file_index, batch, self._filter_names)
                    mask = dataset.compute_mask(run[0], offset, arrays, batch.num_rows)
                    offset += batch.num_rows
                    yield filter_batch(batch.select(output_columns), mask)
