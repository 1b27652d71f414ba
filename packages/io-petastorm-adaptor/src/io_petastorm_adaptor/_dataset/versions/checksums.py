"""Checksums of a bounded sample of each column's stored bytes, for a loader's state.

A rewrite can keep a file's footer, for example by swapping two labels. The sample is the start of
a column chunk, which holds the dictionary, and its end, in evenly spaced row groups. It does not
depend on the storage, so a copy of the files has the same checksums.
"""

import zlib
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any

import numpy as np

from ..._parquet.pages.pages import get_first_page_offset
from ..._sources.snapshot import RESTART_HINT
from ..._storage.byte_ranges import Range, merge_ranges
from ..._storage.range_fetcher import MAX_CONCURRENT_REQUESTS
from ..._utils.threads import ThreadPool
from ..dataset import Dataset

Checksums = dict[str, int]

# Saved checksums depend on these, so they must never change.
_MAX_ROW_GROUPS = 8
_TARGET_CHUNK_COUNT = 16
_MIN_RANGE_BYTES, _MAX_RANGE_BYTES = 256, 8 << 10


class ColumnChecksums:
    """Reads the checksums of `column_names` once, and verifies those of a state."""

    def __init__(self, dataset: Dataset, column_names: Sequence[str]) -> None:
        self._dataset, self._column_names = dataset, column_names
        self._sample = _Sample(dataset, column_names)
        # A table's version already identifies its values.
        self._checksums: Checksums | None = {} if dataset.is_versioned else None
        self._prefetch: tuple[ThreadPool, Future[None]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prefetch": None}

    def start_prefetch(self) -> None:
        """Read the sample if that is still needed, in a thread if the storage is remote.

        An error is left to `get_checksums`, so a pass reports only the errors of its own reads.
        """
        if self._checksums is None and self._prefetch is None:
            pool = ThreadPool(int(self._dataset.parquet_files.storage.is_remote))
            self._prefetch = pool, pool.submit(self._try_to_read)

    def close(self) -> None:
        """Stop the prefetch, and keep any checksums that have been read."""
        prefetch, self._prefetch = self._prefetch, None
        if prefetch:
            prefetch[0].close()

    def get_checksums(self) -> Checksums:
        """Return each column's checksum. Only the first call can wait for the storage."""
        if (
            self._checksums is None
            and (prefetch := self._prefetch)
            and not prefetch[0].is_inherited
        ):
            with suppress(CancelledError):
                prefetch[1].result()
        if self._checksums is None:
            self._checksums = self._sample.compute_checksums()
        return self._checksums

    def verify(self, saved: Mapping[str, int]) -> None:
        """Read the sample of the `saved` checksums again.

        Raises:
            ValueError: If a column that is still selected has another checksum.
        """
        if not saved:
            return
        actual = _Sample(self._dataset, saved).compute_checksums()
        if changed := [name for name in self._column_names if saved.get(name) != actual.get(name)]:
            raise ValueError(
                f"the state is for other data: a file was rewritten with other values in the "
                f"columns {changed}. {RESTART_HINT}"
            )
        if actual.keys() == set(self._column_names):
            self._checksums = actual

    def _try_to_read(self) -> None:
        with suppress(OSError, ValueError):
            self._checksums = self._sample.compute_checksums()


class _Sample:
    """The sampled row groups. More leaf columns mean fewer of them, and then shorter ranges."""

    def __init__(self, dataset: Dataset, column_names: Collection[str]) -> None:
        self._dataset, self._column_names = dataset, set(column_names)
        mappings = {dataset.footers[index].mapping for index in np.unique(dataset.file_indices)}
        leaf_count = max(
            (sum(leaf.path[0] in self._column_names for leaf in m.leaves) for m in mappings),
            default=0,
        )
        total_count = len(dataset.row_counts)
        count = min(max(1, _TARGET_CHUNK_COUNT // max(1, leaf_count)), _MAX_ROW_GROUPS, total_count)
        self._row_groups = [n * (total_count - 1) // max(1, count - 1) for n in range(count)]
        range_bytes = _MAX_RANGE_BYTES * _TARGET_CHUNK_COUNT // max(_TARGET_CHUNK_COUNT, leaf_count)
        self._range_bytes = max(_MIN_RANGE_BYTES, range_bytes)
        # A pass removes these from the cache.
        self._cached_contents = {
            index: dataset.parquet_files.get_cached_contents(dataset.files[index])
            for index in dataset.file_indices[self._row_groups].tolist()
        }

    def compute_checksums(self) -> Checksums:
        storage = self._dataset.parquet_files.storage
        ranges = storage.map(self._find_ranges, self._row_groups)
        requests = [
            (row_group, request)
            for row_group, pairs in zip(self._row_groups, ranges, strict=True)
            for request in merge_ranges((pair[1] for pair in pairs), _MAX_RANGE_BYTES)
        ]
        responses = storage.map(self._read_range, requests, MAX_CONCURRENT_REQUESTS)
        starts = [(row_group, start) for row_group, (start, _) in requests]
        checksums = dict.fromkeys(sorted(self._column_names), 0)
        for row_group, pairs in zip(self._row_groups, ranges, strict=True):
            for name, (start, stop) in pairs:
                index = bisect_right(starts, (row_group, start)) - 1
                offset = starts[index][1]
                data = responses[index][start - offset : stop - offset]
                checksums[name] = zlib.crc32(data, checksums[name])
        return checksums

    def _find_ranges(self, row_group: int) -> list[tuple[str, Range]]:
        """Return the sampled byte ranges of one row group, each with its column's name."""
        dataset = self._dataset
        file_index = int(dataset.file_indices[row_group])
        file = dataset.files[file_index]
        with dataset.parquet_files.name_file_in_errors(file):
            metadata = dataset.parquet_files.get_metadata(file)
        chunks = metadata.row_group(int(dataset.indices_in_file[row_group]))
        ranges = []
        for leaf_index, leaf in enumerate(dataset.footers[file_index].mapping.leaves):
            if (name := leaf.path[0]) in self._column_names:
                chunk = chunks.column(leaf_index)
                start, size = get_first_page_offset(chunk), chunk.total_compressed_size
                stop, length = start + size, min(size, self._range_bytes)
                ranges += [(name, (start, start + length)), (name, (stop - length, stop))]
        return ranges

    def _read_range(self, request: tuple[int, Range]) -> memoryview:
        row_group, (start, stop) = request
        file_index = int(self._dataset.file_indices[row_group])
        if contents := self._cached_contents[file_index]:
            return memoryview(contents)[start:stop]
        files, file = self._dataset.parquet_files, self._dataset.files[file_index]
        with files.name_file_in_errors(file):
            return memoryview(files.storage.read(file, start, stop - start))
