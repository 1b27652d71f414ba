"""The files, row groups and columns of a source, resolved once when a loader is constructed."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._order.sizing import ChunkSizes
from .._parquet.files import ParquetFiles
from .._parquet.pages.pages import get_first_page_offset
from .._petastorm.unischema import get_declared_types
from .._sources.snapshot import Snapshot
from .._sources.table_fields import FieldPath
from .._storage.byte_ranges import Range
from .._utils.hashing import compute_digest
from .file_set_sketch import create_sketch
from .filters.hash_split import HashSplit
from .filters.parsing import Filters, parse_filters
from .footers import read_footers
from .partitions import (
    format_time_literals,
    get_partition_values,
    prune_files,
    read_petastorm_fields,
)
from .scan import Scanner
from .selection import RowSelection
from .statistics import ColumnStatistics, SampleReader, compute_column_statistics, iter_null_counts


class Dataset(Scanner):
    """The rows of a snapshot that `filters`, `split` and a table's deletes select.

    Row groups without selected rows are omitted. A `row_group_index` counts the remaining row
    groups of all files, and a row index counts the selected rows.

    Args:
        requested_columns: The top-level columns to summarize the footers for, or None for all.
        all_nulls: Whether to count the nulls of floats and of lists of text too.
        partition_types: The types that were inferred for partitions when a resumed run began.

    Attributes:
        petastorm_fields: The fields of Petastorm's schemas in `_common_metadata`.
        inferred_names: The columns whose type is inferred from the names of directories.
        selection: None if every stored row is selected.
        file_indices: For each row group, the index of its file in `files`.
        indices_in_file: For each row group, its index within its file.
        stored_row_counts: For each row group, the number of stored rows.
        row_counts: For each row group, the number of selected rows.
        row_offsets: For each row group, the index of its first row; then the total row count.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        requested_columns: Collection[str] | None = None,
        filters: Filters | None = None,
        split: HashSplit | None = None,
        time_unit: str = "us",
        *,
        all_nulls: bool = False,
        partition_types: Mapping[str, pa.DataType] | None = None,
    ) -> None:
        parsed_filters, self._requested_columns = parse_filters(filters), requested_columns
        files = ParquetFiles(snapshot.storage, time_unit)
        self.petastorm_fields = read_petastorm_fields(files, snapshot, requested_columns)
        declared_types = get_declared_types(self.petastorm_fields)
        inferred = snapshot.partitions.items() if snapshot.schema is None else ()
        partition_texts = {name: texts for name, texts in inferred if name not in declared_types}
        partitions = get_partition_values(snapshot, {**declared_types, **(partition_types or {})})
        if parsed_filters is not None and partitions and snapshot.files:
            parsed_filters = format_time_literals(parsed_filters, snapshot)
            keep = prune_files(files, snapshot, partitions, parsed_filters)
            snapshot = snapshot.select_files(keep)
            partitions = {name: array.filter(pa.array(keep)) for name, array in partitions.items()}
        self._snapshot = snapshot

        all_nulls = all_nulls or bool(self.petastorm_fields)
        footers = read_footers(files, snapshot, requested_columns, all_nulls=all_nulls)
        super().__init__(files, snapshot, footers, partitions, declared_types)
        self.inferred_names = {
            name
            for name in partition_texts
            if not any(name in mapping.types for mapping in self.mappings)
        }
        self.read_sample = SampleReader(self)
        self.selection = None
        if parsed_filters is not None or split is not None or snapshot.deleted_rows:
            self.selection = RowSelection(self, snapshot, parsed_filters, split, partition_texts)
        self._index_row_groups()

    def __len__(self) -> int:
        return int(self.row_offsets[-1])

    def locate(self, row: int) -> str:
        return self.files[
            int(self.file_indices[np.searchsorted(self.row_offsets, row, "right") - 1])
        ].path

    def compute_mask(
        self, row_group_index: int, start: int, arrays: Mapping[str, pa.Array], row_count: int
    ) -> NDArray[np.bool_]:
        """Return which of `row_count` stored rows, from index `start` of a row group, are selected.

        `arrays` holds the `selection.columns` of those rows, which are consecutive in the file.
        """
        assert self.selection is not None
        offset = int(self._offsets_in_file[row_group_index]) + start
        file_index = int(self.file_indices[row_group_index])
        return self.selection.compute_mask(file_index, offset, arrays, row_count)

    def append_span_index(
        self, row_group_index: int, span: Range, names: Collection[str], batch: pa.RecordBatch
    ) -> pa.RecordBatch:
        """Like `append_range_index`, for the row group's stored rows in `span`."""
        range_index = self.get_range_index(int(self.file_indices[row_group_index]), names)
        if range_index is None:
            return batch
        positions = np.arange(*span) + self._offsets_in_file[row_group_index]
        return range_index.append_to(batch, positions)

    def read_mask(self, row_group_index: int) -> NDArray[np.bool_]:
        """Return which stored rows of a row group are selected, reading `selection.columns`."""
        stored_row_count = self.stored_row_counts[row_group_index]
        if self.selection is None or self.row_counts[row_group_index] == stored_row_count:
            return np.ones(stored_row_count, np.bool_)
        file_index = int(self.file_indices[row_group_index])
        return self.selection.read_masks(file_index, [int(self.indices_in_file[row_group_index])])[
            0
        ]

    def check_unencrypted(self, names: Sequence[str]) -> None:
        """Raise `ValueError` if a file with selected rows has encrypted one of these columns."""
        for file_index in np.unique(self.file_indices).tolist():
            if self.footers[file_index].encrypted_columns:
                with self.parquet_files.name_file_in_errors(self.files[file_index]):
                    self.get_stored_names(file_index, names)

    def compute_statistics(self, names: Collection[str]) -> ColumnStatistics:
        """Return what footers and samples show about the top-level columns `names`."""
        file_row_counts = np.bincount(self.file_indices, self.row_counts, len(self.files)).tolist()
        return compute_column_statistics(self, names, file_row_counts, self.read_sample)

    def iter_null_counts(self, names: Collection[str]) -> Iterator[tuple[int, FieldPath, int]]:
        """Yield `(file_index, path, null_count)` for the files with selected rows."""
        return iter_null_counts(self, names, np.unique(self.file_indices).tolist())

    def read_samples(self, names: Sequence[str], row_count: int) -> None:
        """Read the samples of several columns together, for later calls of `read_sample`."""
        self.read_sample.prefetch(names, row_count)

    def clear_samples(self) -> None:
        self.read_sample = SampleReader(self)

    def get_footer_row_bytes(self, columns: Collection[str] | None) -> NDArray[np.int64]:
        """Return each row group's decoded bytes per row for `columns`, estimated from footers."""
        footers = self.footers
        if set(columns or self.names) != set(self._requested_columns or self.names):
            footers = read_footers(self.parquet_files, self._snapshot, columns, all_nulls=False)
        return np.array([footer.row_bytes for footer in footers], np.int64)[self.file_indices]

    def get_chunk_sizes(self, columns: Collection[str], row_group_index: int) -> list[ChunkSizes]:
        """Return the sizes of one row group's column chunks for `columns`."""
        file_index, names = self.file_indices[row_group_index], set(columns)
        metadata = self.parquet_files.get_metadata(self.files[file_index])
        row_group = metadata.row_group(int(self.indices_in_file[row_group_index]))
        leaves = self.footers[file_index].mapping.leaves
        chunks = (row_group.column(i) for i, leaf in enumerate(leaves) if leaf.path[0] in names)
        return [
            ChunkSizes(
                chunk.total_uncompressed_size,
                chunk.total_compressed_size,
                chunk.data_page_offset - get_first_page_offset(chunk),
            )
            for chunk in chunks
        ]

    def compute_fingerprint(self) -> dict[str, Any]:
        """Return plain data that differs if the rows do, but not if only their location does."""
        file_indices = np.unique(self.file_indices).tolist()
        return {
            "files": len(file_indices),
            "rows": len(self),
            "filters": self.selection.text if self.selection else "none",
            "file names": self._hash_file_names(self._snapshot.names),
            "file sizes": compute_digest(np.array([self.files[i].size for i in file_indices])),
            "footers": compute_digest(
                "".join(self.parquet_files.digests[self.files[i].path] for i in file_indices)
            ),
            "row counts": compute_digest(
                np.concatenate([self.indices_in_file, self.stored_row_counts])
            ),
            "filtered rows": compute_digest(self._mask_checksums),
        }

    def upgrade_fingerprint(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `saved`, with its digest of legacy file names replaced by the current digest."""
        if saved.get("file names") != self._hash_file_names(self._snapshot.get_legacy_names()):
            return saved
        return {**saved, "file names": self._hash_file_names(self._snapshot.names)}

    def find_differences(self, saved: Mapping[str, Any]) -> set[str]:
        """Return the keys in which the `saved` fingerprint differs, ignoring the filters' text."""
        saved, actual = self.upgrade_fingerprint(saved), self.compute_fingerprint()
        return {key for key, value in actual.items() if saved.get(key, value) != value} - {
            "filters"
        }

    @property
    def is_versioned(self) -> bool:
        """Whether the source is a table with versions, rather than plain files."""
        return self._snapshot.version is not None

    @property
    def has_random_file_names(self) -> bool:
        """Whether the source is a Delta or Iceberg table, whose writers choose random names."""
        return self._snapshot.schema is not None

    @cached_property
    def version(self) -> str:
        """The JSON from which `VersionResolver` finds these files, or this snapshot, again."""
        if self.is_versioned:
            return json.dumps({"table": self._snapshot.version})
        types = {name: str(values.type) for name, values in self.partitions.items()}
        names = create_sketch(self._snapshot.names)
        return json.dumps({"files": len(self.files), "names": names, "partitions": types})

    def _hash_file_names(self, names: Sequence[str]) -> str:
        file_indices = np.unique(self.file_indices).tolist()
        return compute_digest("\0".join(names[index] for index in file_indices))

    def _index_row_groups(self) -> None:
        counts_per_file = np.array([len(footer.row_counts) for footer in self.footers], np.int64)
        stored_counts = np.fromiter(
            chain.from_iterable(footer.row_counts for footer in self.footers), np.int64
        )
        row_counts = checksums = stored_counts
        if self.selection:
            row_counts, checksums = self.selection.count_rows().T
        non_empty = np.flatnonzero(row_counts)
        self.file_indices = np.repeat(np.arange(len(counts_per_file)), counts_per_file)[non_empty]
        first_in_file = (counts_per_file.cumsum() - counts_per_file)[self.file_indices]
        self.indices_in_file = non_empty - first_in_file
        self.row_counts: NDArray[np.int64] = row_counts[non_empty]
        self.stored_row_counts = stored_counts[non_empty] if self.selection else self.row_counts
        self.row_offsets = np.concatenate([[0], self.row_counts.cumsum()])
        stored_offsets = stored_counts.cumsum() - stored_counts
        self._offsets_in_file = stored_offsets[non_empty] - stored_offsets[first_in_file]
        self._mask_checksums = checksums[non_empty][self.row_counts < self.stored_row_counts]
