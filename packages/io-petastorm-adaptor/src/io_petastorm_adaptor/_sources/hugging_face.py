"""A `datasets.Dataset` as a source.

Each range of rows is presented as a Parquet file, which is serialized again whenever it is read. So
neither memory nor the disk holds a copy of the dataset. Only the files' footers are kept.
"""

import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from threading import Lock
from typing import Any, NamedTuple

import pyarrow as pa

from .._storage.file_info import FileInfo, create_changed_error
from .._utils.threads import get_default_thread_count, map_in_threads
from .dataset_rows import DatasetRows, OversizedRangeError
from .serialization import (
    FILE_BYTES,
    SerializedSource,
    SerializedStorage,
    compute_rows_per_file,
    create_serialization_error,
    normalize_table,
    serialize_table,
)

_MAX_FILE_BYTES = 4 * FILE_BYTES
_CACHED_FILE_COUNT = 16  # A reader makes several reads of one file.
_TRAILER_BYTES = 8  # The footer's length, and the magic bytes.


class _VirtualFile(NamedTuple):
    start_row: int
    stop_row: int
    size: int
    checksum: int
    footer: bytes


@dataclass
class _CachedFile:
    """The contents of a file, and the lock of the thread that serializes them."""

    contents: pa.Buffer | None = None
    lock: Lock = field(default_factory=Lock)


def select_dataset_split(dataset_dict: Any, split_name: str | None) -> Any:
    """Return the `Dataset` that `split_name` names in a `DatasetDict`."""
    if split_name not in dataset_dict:
        raise ValueError(
            f"source is a DatasetDict, so split must be one of {list(map(str, dataset_dict))}, "
            f"got {split_name!r}"
        )
    return dataset_dict[split_name]


class HuggingFaceSource(SerializedSource):
    """Reads the rows of `dataset` in its order. Its version is a checksum of all those rows."""

    _table_name = "the Dataset"
    _mismatch_description = "a Dataset with other rows or another order"
    _allows_local_paths = True

    def __init__(self, dataset: Any) -> None:
        self._rows = DatasetRows(dataset)
        row_count, stored_table = len(dataset), self._rows.dataset.data
        step = compute_rows_per_file(len(stored_table), stored_table.nbytes)
        try:
            files = map_in_threads(
                lambda start: list(self._describe_files(start, min(start + step, row_count))),
                range(0, max(1, row_count), step),
                get_default_thread_count(),
            )
        except pa.ArrowException as error:
            raise create_serialization_error(error) from error
        self._files = {f"the Dataset, from row {file.start_row:,}": file for file in chain(*files)}
        checksums = [file.checksum for file in self._files.values()]
        super().__init__(checksums, self._rows.dataset.features.arrow_schema.metadata)

    def _create_storage(self) -> SerializedStorage:
        return _DatasetStorage(self._rows, self._files)

    def _describe_files(self, start_row: int, stop_row: int) -> Iterator[_VirtualFile]:
        """Yield one file for these rows, or several if the rows are far larger than the mean."""
        max_bytes = _MAX_FILE_BYTES if stop_row - start_row > 1 else None
        try:
            table = self._rows.read(start_row, stop_row, max_bytes)
        except OversizedRangeError:
            table = None
        if table is None:
            middle_row = (start_row + stop_row) // 2
            yield from self._describe_files(start_row, middle_row)
            yield from self._describe_files(middle_row, stop_row)
            return
        contents = serialize_table(normalize_table(table))
        footer_bytes = int.from_bytes(contents[-_TRAILER_BYTES:-4], "little") + _TRAILER_BYTES
        footer = bytes(contents[-footer_bytes:])
        yield _VirtualFile(start_row, stop_row, len(contents), zlib.crc32(contents), footer)


class _DatasetStorage(SerializedStorage):
    tail_bytes = _TRAILER_BYTES

    def __init__(self, rows: DatasetRows, files: dict[str, _VirtualFile]) -> None:
        super().__init__({path: file.size for path, file in files.items()})
        self._rows, self._files = rows, files
        self._cached_files: dict[tuple[int, str], _CachedFile] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._rows, self._files)

    def clear_caches(self) -> None:
        self._cached_files = {}

    def read(self, file: FileInfo, offset: int, length: int) -> pa.Buffer:
        footer = self._files[file.path].footer
        if (footer_offset := offset - (file.size - len(footer))) >= 0:
            return pa.py_buffer(footer[footer_offset : footer_offset + length])
        return self._get_contents(file.path)[offset : offset + length]

    def _get_contents(self, path: str) -> pa.Buffer:
        # A forked process must not wait for a lock that a thread of its parent held.
        cached = self._cached_files.setdefault((os.getpid(), path), _CachedFile())
        for key in list(self._cached_files)[:-_CACHED_FILE_COUNT]:
            self._cached_files.pop(key, None)
        with cached.lock:
            if cached.contents is None:
                cached.contents = self._serialize_file(path)
            return cached.contents

    def _serialize_file(self, path: str) -> pa.Buffer:
        file = self._files[path]
        contents = serialize_table(normalize_table(self._rows.read(file.start_row, file.stop_row)))
        if zlib.crc32(contents) != file.checksum:
            raise create_changed_error(self.stat(path))
        return contents
