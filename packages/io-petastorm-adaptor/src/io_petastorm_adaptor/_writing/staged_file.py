"""Writes the Parquet files of one rank in the staging directory."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from .._storage.base import Storage
from .._storage.file_info import FileInfo
from .file_operations import delete_file, move_file
from .ownership import FOOTER_KEY, format_part_name

ROW_GROUP_BYTES = 32 << 20
# Bounds the local buffer and a repeated upload. S3 copies at most 5 GB in one request.
TARGET_FILE_BYTES = 512 << 20
_ARRAY_OVERHEAD_BYTES = 1024  # The memory of an Arrow array, excluding its buffers.


def unify_schemas(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Return a schema to which all `schemas` can be cast.

    Types differ if a batch has only None in a column, or only small decimals.
    """
    for schema in schemas:
        if set(schema.names) != set(schemas[0].names):
            raise ValueError(
                f"all batches need the same keys, but one has {schemas[0].names} and another "
                f"{schema.names}"
            )
    try:
        common = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise ValueError(f"an entry must have one type in all batches: {error}") from None
    # Python integers are uint64 only in the batches where they need it. Arrow would choose int64.
    unsigned = {field.name for one in schemas for field in one if field.type == pa.uint64()}
    return pa.schema(
        field.with_type(pa.uint64())
        if field.name in unsigned and field.type == pa.int64()
        else field
        for field in common
    )


class _CompletedFile(NamedTuple):
    file: FileInfo
    schema: pa.Schema


class _FileWriter:
    """Writes one Parquet file. For remote storage, it writes a temporary file and uploads that."""

    def __init__(self, storage: Storage, path: str, schema: pa.Schema) -> None:
        self._storage, self._path, self.schema = storage, path, schema
        with ExitStack() as resources:
            self._stream = resources.enter_context(_open_local_stream(storage, path))
            writer = pq.ParquetWriter(self._stream, schema.with_metadata({FOOTER_KEY: b"1"}))
            self._writer = resources.enter_context(writer)
            self._resources = resources.pop_all()

    @property
    def byte_count(self) -> int:
        return self._stream.tell()

    def write_table(self, table: pa.Table) -> None:
        self._writer.write_table(table.combine_chunks())

    def copy_rows(self, file: FileInfo) -> None:
        """Append the rows of a completed file, cast to this file's schema."""
        with self._storage.open(file) as source:
            parquet = pq.ParquetFile(source)
            for index in range(parquet.num_row_groups):
                row_group = parquet.read_row_group(index, use_threads=False)
                self.write_table(_cast(row_group, self.schema))

    def commit(self) -> _CompletedFile:
        """Write the footer, make the file durable at its path, and close it."""
        self._writer.close()
        file = FileInfo(self._path, self.byte_count)
        if self._storage.is_remote:
            self._storage.upload(self._stream, self._path)
        else:
            self._stream.flush()
            os.fsync(self._stream.fileno())
        self.close()
        return _CompletedFile(file, self.schema)

    def close(self) -> None:
        self._resources.close()


class StagedFiles:
    """Buffers at most one row group, and starts a new file after `TARGET_FILE_BYTES`.

    Attributes:
        schema: The common schema of all tables so far, or None before the first.
        row_count: The rows in all tables so far.
    """

    def __init__(self, storage: Storage, staging_path: str, rank: int) -> None:
        self._storage, self._rank = storage, rank
        self._unused_paths = (f"{staging_path}/part-{rank:05}.{index}" for index in count())
        self._writer: _FileWriter | None = None
        self._completed: list[_CompletedFile] = []
        self._buffered_tables: list[pa.Table] = []
        self._buffered_bytes = 0
        self.schema: pa.Schema | None = None
        self.row_count = 0

    @property
    def completed_paths(self) -> list[str]:
        return [one.file.path for one in self._completed]

    def add_table(self, table: pa.Table) -> None:
        if self.schema is None:
            self.schema = table.schema
        elif table.schema != self.schema:
            self.schema = unify_schemas([self.schema, table.schema])
        self._buffered_tables.append(table)
        self._buffered_bytes += (
            table.get_total_buffer_size() + _ARRAY_OVERHEAD_BYTES * table.num_columns
        )
        self.row_count += len(table)
        if self._buffered_bytes >= ROW_GROUP_BYTES:
            self._flush_buffer()

    def commit(self, schema: pa.Schema) -> None:
        """Complete all files with `schema`, which all ranks share. There is at least one file."""
        self.schema = schema
        self._flush_buffer()
        if self._writer is not None or not self._completed:
            self._completed.append(self._get_writer().commit())
        self._completed = [
            one if one.schema == schema else self._rewrite_file(one.file).commit()
            for one in self._completed
        ]

    def move_files(self, directory: str) -> None:
        def move(file_index: int) -> None:
            target_path = f"{directory}/{format_part_name(self._rank, file_index)}"
            move_file(self._storage, self._completed[file_index].file.path, target_path)

        self._storage.map(move, range(len(self._completed)))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _flush_buffer(self) -> None:
        schema, tables = self.schema, self._buffered_tables
        self._buffered_tables, self._buffered_bytes = [], 0
        tables = [table if table.schema == schema else _cast(table, schema) for table in tables]
        if not any(map(len, tables)):
            return
        table = pa.concat_tables(tables)
        # A single batch may be larger than a file.
        slice_rows = max(1, len(table) * TARGET_FILE_BYTES // max(1, table.nbytes))
        for offset in range(0, len(table), slice_rows):
            writer = self._get_writer()
            writer.write_table(table.slice(offset, slice_rows))
            if writer.byte_count >= TARGET_FILE_BYTES:
                self._completed.append(writer.commit())
                self._writer = None

    def _get_writer(self) -> _FileWriter:
        """Return an open writer with the current schema."""
        if self._writer is None:
            return self._open_writer()
        if self._writer.schema != self.schema:
            return self._rewrite_file(self._writer.commit().file)
        return self._writer

    def _open_writer(self) -> _FileWriter:
        self._writer = _FileWriter(self._storage, next(self._unused_paths), self.schema)
        return self._writer

    def _rewrite_file(self, file: FileInfo) -> _FileWriter:
        """Copy the rows of `file` to a new file with the current schema, and delete `file`."""
        writer = self._open_writer()
        writer.copy_rows(file)
        delete_file(self._storage, file.path)
        return writer


def _open_local_stream(storage: Storage, path: str) -> IO[bytes]:
    return tempfile.TemporaryFile() if storage.is_remote else Path(path).open("xb")


def _cast(table: pa.Table, schema: pa.Schema) -> pa.Table:
    def cast_column(field: pa.Field) -> pa.ChunkedArray:
        try:
            return table[field.name].cast(field.type)
        except pa.ArrowException as error:
            raise ValueError(
                f"cannot cast entry {field.name!r} to {field.type}, its type in other batches: "
                f"{error}; use one type in all batches"
            ) from None

    return pa.Table.from_arrays(list(map(cast_column, schema)), schema=schema)
