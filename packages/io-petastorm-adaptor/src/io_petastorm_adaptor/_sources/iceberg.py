"""An Iceberg table as a source. pyiceberg plans the scan, and the loader reads the data files.

This module imports pyiceberg, so it is imported only for an Iceberg table.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.serializers import NOOP_COMPRESSOR, FromByteStream, GzipCompressor
from pyiceberg.table import DataScan, FileScanTask
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.table.snapshots import ancestors_of
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import IcebergType, ListType, MapType, NestedField, StructType, UUIDType

from .._storage.base import Storage
from .._storage.file_info import FileInfo
from .._utils.arrow_types import get_storage_type
from .iceberg_storage import StorageIO, get_path, open_storage
from .snapshot import RESTART_HINT, Snapshot, TableVersion, VersionExpiredError
from .table_fields import FieldPath, create_table_field


class IcebergSource:
    """Provides the snapshots in a table's metadata, by default the one that `scan` selects."""

    def __init__(self, scan: DataScan, storage: Storage) -> None:
        self._metadata, self._storage = scan.table_metadata, storage
        snapshot = scan.snapshot()
        self._selected_version: TableVersion = {
            "id": str(self._metadata.table_uuid),
            "snapshot": snapshot and snapshot.snapshot_id,
            "schema": scan.projection().schema_id,
        }

    @classmethod
    def from_metadata_file(cls, storage: Storage, path: str) -> "IcebergSource":
        """Open the table that the metadata file at `path` describes."""
        metadata = _read_metadata(storage, path)
        return cls(DataScan(metadata, StorageIO(storage)), storage)

    @classmethod
    def from_table(cls, table: Any, filesystem: Any) -> "IcebergSource":
        """Open a pyiceberg `Table`, or a `DataScan` that selects only a snapshot."""
        scan = table if isinstance(table, DataScan) else table.scan()
        selects_rows = scan.row_filter != AlwaysTrue() or scan.limit is not None
        if selects_rows or tuple(scan.selected_fields) != ("*",):
            raise ValueError(
                "source is a scan that chooses rows or columns; let it choose only the snapshot, "
                "and give the loader filters= and columns="
            )
        return cls(scan, open_storage(scan, filesystem))

    def get_snapshot(self, version: TableVersion | None = None) -> Snapshot:
        metadata, version = self._metadata, version or self._selected_version
        if version["id"] != self._selected_version["id"]:
            raise ValueError(f"the state is for another Iceberg table than {metadata.location}")
        schema = metadata.schema_by_id(version["schema"])
        try:
            if schema is None or not self._has_snapshot(version["snapshot"]):
                raise FileNotFoundError("it is not in the table's metadata")
            tasks = sorted(
                self._plan_files(version["snapshot"]), key=lambda task: task.file.file_path
            )
            deleted_rows = self._collect_deleted_rows(tasks)
        except FileNotFoundError as error:
            if version == self._selected_version:
                raise
            raise VersionExpiredError(
                f"the state is for snapshot {version['snapshot']} of the Iceberg table "
                f"{metadata.location}, which has expired ({error}). {RESTART_HINT}"
            ) from error
        mapping = metadata.name_mapping()
        columns = pa.schema(
            _convert_fields(schema.fields, None if mapping is None else list(mapping))
        )
        files = [self._get_file_info(task.file) for task in tasks]
        partition_rows = [_get_identity_partitions(metadata, task.file) for task in tasks]
        source_ids = set().union(*partition_rows)
        source_fields = {
            path: field
            for path, field in _iter_fields(schema.fields)
            if field.field_id in source_ids
        }
        partitions = {
            path: _create_array(
                [row.get(field.field_id) for row in partition_rows],
                _convert_type(field.field_type, None),
            )
            for path, field in source_fields.items()
        }
        top_level_ids = {field.field_id for path, field in source_fields.items() if len(path) == 1}
        return Snapshot(
            self._storage,
            files,
            [task.file.file_path.removeprefix(metadata.location).lstrip("/") for task in tasks],
            {path[0]: array for path, array in partitions.items() if len(path) == 1},
            frozenset(
                entry.path
                for entry, row in zip(files, partition_rows, strict=True)
                if top_level_ids - row.keys()
            ),
            nested_partitions={path: array for path, array in partitions.items() if len(path) > 1},
            schema=columns,
            deleted_rows=deleted_rows,
            version=version,
        )

    def find_oldest_version(self) -> TableVersion | None:
        snapshot = self._metadata.snapshot_by_id(self._selected_version["snapshot"])
        if not (ancestors := list(ancestors_of(snapshot, self._metadata))):
            return None
        oldest = {"snapshot": ancestors[-1].snapshot_id, "schema": ancestors[-1].schema_id}
        return self._selected_version | oldest

    def _has_snapshot(self, snapshot_id: int | None) -> bool:
        return snapshot_id is None or self._metadata.snapshot_by_id(snapshot_id) is not None

    def _plan_files(self, snapshot_id: int | None) -> list[FileScanTask]:
        if snapshot_id is None:
            return []
        scan = DataScan(self._metadata, StorageIO(self._storage), snapshot_id=snapshot_id)
        try:
            tasks = list(scan.plan_files())
        except (ValueError, NotImplementedError) as error:
            raise ValueError(
                f"pyiceberg cannot plan the table {self._metadata.location}: {error}. If its "
                "delete files are the cause, compact it with rewrite_data_files"
            ) from error
        files = (file for task in tasks for file in (task.file, *task.delete_files))
        if unsupported_formats := {file.file_format for file in files} - {
            FileFormat.PARQUET,
            FileFormat.PUFFIN,
        }:
            raise ValueError(
                f"the Iceberg table {self._metadata.location} has "
                f"{unsupported_formats.pop().name} files; rewrite them as Parquet"
            )
        return tasks

    def _get_file_info(self, file: DataFile) -> FileInfo:
        return FileInfo(get_path(self._storage, file.file_path), file.file_size_in_bytes)

    def _collect_deleted_rows(self, tasks: Sequence[FileScanTask]) -> dict[str, NDArray[np.int64]]:
        """Return the sorted indices of the deleted rows, by the path of their data file."""
        files = list(
            {
                delete_file.file_path: delete_file
                for task in tasks
                for delete_file in task.delete_files
            }.values()
        )
        contents = self._storage.map(self._read_delete_file, files)
        positions = {file.file_path: rows for file, rows in zip(files, contents, strict=True)}
        deleted = {}
        for task in tasks:
            path = task.file.file_path
            parts = [
                part
                for delete_file in task.delete_files
                for part in positions[delete_file.file_path].get(path, ())
            ]
            if parts:
                deleted[get_path(self._storage, path)] = np.unique(np.concatenate(parts))
        return deleted

    def _read_delete_file(self, delete_file: DataFile) -> dict[str, list[NDArray[np.int64]]]:
        """Return the row indices that `delete_file` lists, by the location of their data file."""
        file = self._get_file_info(delete_file)
        contents = self._storage.read(file, 0, file.size)
        positions = defaultdict(list)
        if delete_file.file_format == FileFormat.PUFFIN:
            for vector in deletion_vectors_from_puffin_file(PuffinFile(bytes(contents))):
                positions[vector.referenced_data_file].append(vector.to_vector().to_numpy())
            return positions
        parquet = pq.ParquetFile(pa.BufferReader(contents), read_dictionary=["file_path"])
        for batch in parquet.iter_batches(columns=["file_path", "pos"], use_threads=False):
            paths, row_indices = batch["file_path"], batch["pos"].to_numpy()
            path_indices = paths.indices.to_numpy()
            # The rows are sorted by path.
            starts = [0, *np.flatnonzero(np.diff(path_indices)) + 1]
            for start, run in zip(starts, np.split(row_indices, starts[1:]), strict=True):
                positions[paths[start].as_py()].append(run)
        return positions


def _read_metadata(storage: Storage, path: str) -> TableMetadata:
    """Parse a metadata file. pyiceberg alone would decompress only `*.gz.metadata.json`."""
    is_compressed = path.endswith((".gz.metadata.json", ".metadata.json.gz"))
    compression = GzipCompressor() if is_compressed else NOOP_COMPRESSOR
    with StorageIO(storage).new_input(path).open() as stream:
        return FromByteStream.table_metadata(stream, compression=compression)


def _get_identity_partitions(metadata: TableMetadata, file: DataFile) -> dict[int, Any]:
    """Return the file's value of each identity partition, by the id of its source field."""
    return {
        field.source_id: file.partition[index]
        for index, field in enumerate(metadata.specs()[file.spec_id].fields)
        if isinstance(field.transform, IdentityTransform)
    }


def _iter_fields(
    fields: Iterable[NestedField], parent: FieldPath = ()
) -> Iterator[tuple[FieldPath, NestedField]]:
    """Yield the fields that can be a partition's source: the primitive ones in no list or map."""
    for field in fields:
        if isinstance(field.field_type, StructType):
            yield from _iter_fields(field.field_type.fields, (*parent, field.name))
        elif field.field_type.is_primitive:
            yield (*parent, field.name), field


def _convert_fields(
    fields: Iterable[NestedField], mapped_fields: list[MappedField] | None
) -> list[pa.Field]:
    """Convert `fields` to table fields. `mapped_fields` names them in files without field ids."""
    by_id = {
        mapped_field.field_id: (mapped_field.names, mapped_field.fields)
        for mapped_field in mapped_fields or ()
    }
    result = []
    for field in fields:
        names, mapped_children = (
            ([field.name], None) if mapped_fields is None else by_id.get(field.field_id, ([], []))
        )
        data_type = _convert_type(field.field_type, mapped_children)
        default = (
            None
            if field.initial_default is None
            else _create_array([field.initial_default], data_type)
        )
        result.append(create_table_field(field.name, data_type, names, field.field_id, default))
    return result


def _convert_type(
    iceberg_type: IcebergType, mapped_fields: list[MappedField] | None
) -> pa.DataType:
    if isinstance(iceberg_type, StructType):
        return pa.struct(_convert_fields(iceberg_type.fields, mapped_fields))
    if isinstance(iceberg_type, ListType):
        return pa.list_(_convert_fields([iceberg_type.element_field], mapped_fields)[0].type)
    if isinstance(iceberg_type, MapType):
        return pa.map_(
            *(
                field.type
                for field in _convert_fields(
                    [iceberg_type.key_field, iceberg_type.value_field], mapped_fields
                )
            )
        )
    if isinstance(iceberg_type, UUIDType) and not hasattr(pa, "uuid"):  # Added in pyarrow 18.
        return pa.binary(16)
    primitive = schema_to_pyarrow(iceberg_type)
    return {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}.get(
        primitive, primitive
    )


def _create_array(values: list[Any], data_type: pa.DataType) -> pa.Array:
    array = pa.array(
        [getattr(value, "bytes", value) for value in values], get_storage_type(data_type)
    )
    return data_type.wrap_array(array) if isinstance(data_type, pa.BaseExtensionType) else array
