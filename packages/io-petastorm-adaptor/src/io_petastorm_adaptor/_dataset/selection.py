"""Determines the rows of each file that `filters`, `split` and a table's deletes select."""

import zlib
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._parquet.reading import MAX_DOWNLOAD_BYTES
from .._sources.distributed_metadata import map_chunks_across_ranks
from .._sources.snapshot import Snapshot
from .._storage.file_info import FileInfo
from .._utils.dictionary_arrays import decode_dictionary
from .._utils.errors import make_unknown_name_error
from .._utils.threads import get_default_thread_count, map_in_threads
from .filters.hash_split import (
    HashSplit,
    check_key_type,
    compute_split_mask,
    resolve_partition_hashing,
)
from .filters.parsing import ParsedFilters, bind_filters
from .scan import Scanner

_BATCH_ROWS = 1 << 17
_MAX_FETCHED_BYTES = 256 << 20  # For all remote files that are being counted.


class RowSelection:
    """Computes masks of selected rows. An `offset` counts the stored rows of a file.

    Args:
        partition_texts: For each partition with an inferred type, its text in all listed files.

    Attributes:
        columns: The columns that the selection reads.
        text: A description, for messages and states.
    """

    def __init__(
        self,
        scanner: Scanner,
        snapshot: Snapshot,
        filters: ParsedFilters | None,
        split: HashSplit | None,
        partition_texts: Mapping[str, pa.Array],
    ) -> None:
        self._scanner, self._deletes, self._split = scanner, snapshot.deleted_rows, split
        self._filter = None
        if filters is not None:
            self._filter = bind_filters(filters, scanner.names, scanner.get_type)
        self.columns = list(self._filter.columns) if self._filter else []
        self._files_in_split = None
        if split is not None:
            if split.key not in scanner.names:
                raise make_unknown_name_error("split", split.key, scanner.names)
            is_stored = any(split.key in mapping.types for mapping in scanner.mappings)
            if split.key in partition_texts and not is_stored:
                resolved = resolve_partition_hashing(split, partition_texts[split.key])
                self._files_in_split = compute_split_mask(resolved, snapshot.partitions[split.key])
            else:
                check_key_type(split, scanner.get_type(split.key))
                self.columns = list(dict.fromkeys([*self.columns, split.key]))
        parts = self._filter and self._filter.text, split
        self.text = " and ".join(str(part)[:200] for part in parts if part) or "none"
        types = [str(scanner.get_type(name)) for name in self.columns]
        self._identity = self._filter and self._filter.identity, split, types, snapshot.version

    def compute_mask(
        self, file_index: int, offset: int, arrays: Mapping[str, pa.Array], row_count: int
    ) -> NDArray[np.bool_]:
        """Return which rows from `offset` on are selected, given their `columns` in `arrays`."""
        return self._clear_deleted_rows(self._match_values(arrays, row_count), file_index, offset)

    def read_masks(
        self, file_index: int, indices_in_file: Sequence[int]
    ) -> list[NDArray[np.bool_]]:
        """Read `columns`, and return the mask of each of the row groups `indices_in_file`."""
        row_counts = self._scanner.footers[file_index].row_counts
        offsets = [0, *accumulate(row_counts)]
        batches = self._scanner.scan(file_index, indices_in_file, self.columns, _BATCH_ROWS)
        keep = np.concatenate([self._match_values(*batch) for batch in batches])
        masks = np.split(keep, np.cumsum([row_counts[index] for index in indices_in_file])[:-1])
        pairs = zip(indices_in_file, masks, strict=True)
        return [self._clear_deleted_rows(mask, file_index, offsets[index]) for index, mask in pairs]

    def count_rows(self) -> NDArray[np.int64]:
        """Return `[selected_row_count, mask_checksum]` for every row group of every file."""
        files = self._scanner.parquet_files
        settings = "selection", self._identity, files.int96_unit
        chunks = map_chunks_across_ranks(
            self._count_files, list(enumerate(self._scanner.files)), settings
        )
        pairs = list(chain.from_iterable(chain.from_iterable(chunks)))
        return np.array(pairs, np.int64).reshape(-1, 2)

    def _count_files(self, files: Sequence[tuple[int, FileInfo]]) -> list[list[list[int]]]:
        parquet_files = self._scanner.parquet_files

        def count_file(item: tuple[int, FileInfo]) -> list[list[int]]:
            with parquet_files.name_file_in_errors(item[1]):
                return self._count_file(item[0])

        if parquet_files.storage.is_remote or not self.columns:
            largest = max((file.size for _, file in files), default=1)
            return parquet_files.storage.map(
                count_file, files, _MAX_FETCHED_BYTES // min(largest, MAX_DOWNLOAD_BYTES)
            )
        return map_in_threads(count_file, files, get_default_thread_count())

    def _count_file(self, file_index: int) -> list[list[int]]:
        scanner, row_counts = self._scanner, self._scanner.footers[file_index].row_counts
        if self._files_in_split is not None and not self._files_in_split[file_index]:
            return [[0, 0] for _ in row_counts]
        may_match = np.array(row_counts) > 0
        if not (
            scanner.get_stored_names(file_index, self.columns)
            or scanner.get_range_index(file_index, self.columns)
        ):
            constants = {
                name: scanner.create_constant_column(file_index, name, 1) for name in self.columns
            }
            kept = int(self._match_values(constants, 1)[0])
            if not kept or scanner.files[file_index].path not in self._deletes:
                return [[count * kept, 0] for count in row_counts]
        elif self._filter is not None and row_counts:
            bounds = {name: scanner.get_bounds(file_index, name) for name in self._filter.columns}
            may_match &= self._filter.match_bounds(bounds, len(row_counts))
        counts = [[0, 0] for _ in row_counts]
        if indices_in_file := np.flatnonzero(may_match).tolist():
            for index, mask in zip(
                indices_in_file, self.read_masks(file_index, indices_in_file), strict=True
            ):
                counts[index] = [int(np.count_nonzero(mask)), zlib.crc32(np.packbits(mask).data)]
        return counts

    def _match_values(self, arrays: Mapping[str, pa.Array], row_count: int) -> NDArray[np.bool_]:
        arrays = {name: decode_dictionary(arrays[name]) for name in self.columns}
        keep = np.ones(row_count, np.bool_)
        if self._filter is not None:
            keep &= self._filter.compute_mask(arrays, row_count)
        if self._split is not None and self._files_in_split is None:
            keep &= compute_split_mask(self._split, arrays[self._split.key])
        return keep

    def _clear_deleted_rows(
        self, keep: NDArray[np.bool_], file_index: int, offset: int
    ) -> NDArray[np.bool_]:
        deleted = self._deletes.get(self._scanner.files[file_index].path)
        if deleted is not None:
            start, stop = np.searchsorted(deleted, [offset, offset + len(keep)])
            keep[deleted[start:stop] - offset] = False
        return keep
