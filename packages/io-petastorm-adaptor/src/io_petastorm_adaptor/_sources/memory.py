"""An Arrow, pandas or Polars table as a source.

The table is copied into uncompressed Parquet files in memory. Types, filters, order and states then
follow the rules for files, and later changes to the table have no effect.
"""

import zlib
from typing import Any

import pyarrow as pa

from .._storage.file_info import FileInfo
from .._utils.threads import get_default_thread_count, map_in_threads
from .serialization import (
    SerializedSource,
    SerializedStorage,
    compute_rows_per_file,
    create_serialization_error,
    normalize_table,
    serialize_table,
)


def is_table(source: Any) -> bool:
    """Return whether `source` is a table that Arrow can import. A series of paths is not."""
    source_class = type(source)
    has_arrow_export = hasattr(source_class, "__arrow_c_stream__") or hasattr(
        source_class, "__dataframe__"
    )
    return has_arrow_export and (
        hasattr(source_class, "columns") or hasattr(source_class, "schema")
    )


class MemorySource(SerializedSource):
    """Holds a copy of `table`. Its version is a checksum of that copy."""

    _table_name = "the table in memory"
    _mismatch_description = "a table in memory with other contents"

    def __init__(self, table: Any) -> None:
        try:
            table = _to_arrow(table)
            self._files = _serialize_files(table)
        except pa.ArrowException as error:
            raise create_serialization_error(error) from error
        checksums = map_in_threads(
            zlib.crc32, list(self._files.values()), get_default_thread_count()
        )
        super().__init__(checksums, table.schema.metadata or {})

    def _create_storage(self) -> SerializedStorage:
        return _BufferStorage(self._files)


class _BufferStorage(SerializedStorage):
    def __init__(self, files: dict[str, pa.Buffer]) -> None:
        super().__init__({path: len(contents) for path, contents in files.items()})
        self._files = files

    def read(self, file: FileInfo, offset: int, length: int) -> pa.Buffer:
        return self._files[file.path][offset : offset + length]

    def open(self, file: FileInfo) -> pa.NativeFile:
        return pa.BufferReader(self._files[file.path])


def _to_arrow(table: Any) -> pa.Table:
    # Polars' own conversion avoids the string views that Arrow cannot decode in a dictionary.
    return pa.table(table.to_arrow() if hasattr(type(table), "to_arrow") else table)


def _serialize_files(table: pa.Table) -> dict[str, pa.Buffer]:
    """Return Parquet files by name, whose bytes depend on neither chunking nor dictionaries."""
    table = normalize_table(table)
    step = compute_rows_per_file(len(table), table.nbytes)
    starts = range(0, max(1, len(table)), step)
    names = (f"the table in memory, from row {start:,}" for start in starts)
    slices = [table[start : start + step] for start in starts]
    files = map_in_threads(serialize_table, slices, get_default_thread_count())
    return dict(zip(names, files, strict=True))
