"""Serializes rows from memory as uncompressed Parquet files, so that the rules for files apply."""

import math
import zlib
from abc import abstractmethod
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from .._storage.base import Storage
from .._storage.file_info import FileInfo
from .._utils.arrow_types import is_bytes, normalize_type
from .snapshot import RESTART_HINT, Snapshot, Source, TableVersion

FILE_BYTES = 8 << 20
_WRITE_BATCH_ROWS = 1 << 16


class SerializedStorage(Storage):
    """Holds files that never change. `sizes` maps each path to its number of bytes."""

    is_remote = False

    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__(fs.LocalFileSystem())
        self.sizes = sizes

    def stat(self, path: str) -> FileInfo:
        return FileInfo(path, self.sizes[path], version=0)


class SerializedSource(Source):
    """A source of serialized files. Its version is a checksum of their `checksums`."""

    _table_name: str
    _mismatch_description: str  # What a state with another version is for.
    _allows_local_paths = False

    def __init__(self, checksums: list[int], metadata: Mapping[bytes, bytes]) -> None:
        self._version = {"checksum": zlib.crc32(repr(checksums).encode())}
        self._metadata = metadata

    def get_snapshot(self, version: TableVersion | None = None) -> Snapshot:
        if version not in (None, self._version):
            raise ValueError(
                f"the state is for {self._mismatch_description}, or from another release of "
                f"pyarrow. {RESTART_HINT}"
            )
        storage = self._create_storage()
        return Snapshot(
            storage,
            list(map(storage.stat, storage.sizes)),
            list(storage.sizes),
            version=self._version,
            schema_metadata=self._metadata,
            allows_local_paths=self._allows_local_paths,
            table_name=self._table_name,
        )

    @abstractmethod
    def _create_storage(self) -> SerializedStorage: ...


def compute_rows_per_file(row_count: int, byte_count: int) -> int:
    """Return a power of two, so that a few more bytes of padding do not move file boundaries."""
    return int(2 ** int(math.log2(max(1, FILE_BYTES * row_count / max(1, byte_count)))))


def normalize_table(table: pa.Table) -> pa.Table:
    """Remove the schema metadata, the dictionary encodings and the string views of `table`."""
    schema = pa.schema([(field.name, normalize_type(field.type)) for field in table.schema])
    return table.replace_schema_metadata().cast(schema)


def serialize_table(table: pa.Table) -> pa.Buffer:
    """Return a normalized `table` as one row group, whose bytes do not depend on its chunking."""
    sink = pa.BufferOutputStream()
    pq.write_table(
        table.combine_chunks(),
        sink,
        row_group_size=max(1, len(table)),
        compression="none",
        use_dictionary=[field.name for field in table.schema if is_bytes(field.type)],
        write_batch_size=_WRITE_BATCH_ROWS,
    )
    return sink.getvalue()


def create_serialization_error(error: pa.ArrowException) -> ValueError:
    cause = "; ".join(map(str, error.args))
    return ValueError(f"source has a column that Parquet cannot hold ({cause}); convert or drop it")
