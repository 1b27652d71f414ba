"""A Delta table as a source. deltalake replays the log, and the loader reads the data files."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import fs

from .._storage.base import Storage
from .._storage.extras import import_extra
from .._storage.file_info import FileInfo
from .._storage.request_errors import is_access_denied
from .._storage.retry import RetryPolicy, get_retry_policy, is_retry_timeout
from .._storage.urls import is_local, resolve_paths, to_storage_path
from .snapshot import RESTART_HINT, Snapshot, TableVersion, VersionExpiredError
from .table_fields import create_table_field

T = TypeVar("T")

_ACTION_COLUMNS = ("path", "size_bytes", "partition")
_SUPPORTED_READER_FEATURES = {
    *("columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"),
    *("typeWidening", "typeWidening-preview", "variantType", "variantType-preview"),
    *("catalogManaged", "catalogOwned-preview"),
}


class DeltaSource:
    """Provides the snapshots of a `DeltaTable`, by default of the version that it has loaded."""

    def __init__(self, table: Any, filesystem: Any) -> None:
        self._uri: str = table.table_uri.rstrip("/")
        # deltalake has no public API to get a table's credentials, or to copy a table.
        self._storage_options = getattr(table, "_storage_options", None)
        self._filesystem, self._retry_policy = filesystem, get_retry_policy()
        self._loaded_snapshot = _read_log(
            self._uri, self._retry_policy, lambda: self._create_snapshot(table)
        )

    @classmethod
    def from_location(cls, location: str) -> "DeltaSource":
        return cls(
            _read_log(
                location, get_retry_policy(), lambda: _import_deltalake().DeltaTable(location)
            ),
            None,
        )

    def get_snapshot(self, version: TableVersion | None = None) -> Snapshot:
        if version is None or version == self._loaded_snapshot.version:
            return self._loaded_snapshot
        try:
            table = self._open_version(version["version"])
            if table.metadata().id != version["id"]:
                raise ValueError(f"the state is for another Delta table than {self._uri}")
            return _read_log(self._uri, self._retry_policy, lambda: self._create_snapshot(table))
        except (_import_deltalake().exceptions.DeltaError, FileNotFoundError) as error:
            if is_retry_timeout(error) or is_access_denied(error):
                raise
            raise VersionExpiredError(
                f"the state is for version {version['version']} of the Delta table {self._uri}, "
                f"which has been vacuumed or has left its log ({error}). {RESTART_HINT}"
            ) from error

    def find_oldest_version(self) -> TableVersion | None:
        loaded_version = self._loaded_snapshot.version or {}
        table = self._open_version(loaded_version["version"])
        commits = _read_log(self._uri, self._retry_policy, lambda: list(table.history()))
        oldest = min((commit["version"] for commit in commits), default=None)
        return None if oldest is None else loaded_version | {"version": oldest}

    def _open_version(self, version: int) -> Any:
        table_class = _import_deltalake().DeltaTable
        return _read_log(
            self._uri,
            self._retry_policy,
            lambda: table_class(self._uri, version, self._storage_options),
        )

    def _create_snapshot(self, table: Any) -> Snapshot:
        features = table.protocol().reader_features or []
        if unsupported_features := sorted(set(features) - _SUPPORTED_READER_FEATURES):
            raise ValueError(
                f"the Delta table {self._uri} has the reader features {unsupported_features}, "
                "which are not supported; export it to plain Parquet"
            )
        metadata = table.metadata()
        mapping_mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
        schema = pa.schema(
            _convert_field(
                field, mapping_mode, is_stored=field.name not in metadata.partition_columns
            )
            for field in pa.schema(table.schema().to_arrow())
        )
        actions = pa.table(table.get_add_actions())
        actions = actions.select([name for name in actions.column_names if name in _ACTION_COLUMNS])
        actions = actions.sort_by("path")  # The log's order changes with each checkpoint.
        names = [self._parse_path(path) for path in actions["path"].to_pylist()]
        sizes = actions["size_bytes"].to_pylist()
        storage, paths = self._resolve_files(dict(zip(names, sizes, strict=True)))
        partitions = {
            name: actions["partition"].combine_chunks().field(name).cast(schema.field(name).type)
            for name in metadata.partition_columns
            if names
        }
        deleted_rows = {}
        if "deletionVectors" in features:
            urls = (name if "://" in name else f"{unquote(self._uri)}/{name}" for name in names)
            path_by_url = dict(zip(urls, paths, strict=True))
            deleted_rows = {
                path_by_url[self._parse_path(url)]: rows
                for url, rows in _read_deletion_vectors(table).items()
            }
        return Snapshot(
            storage,
            [FileInfo(path, size) for path, size in zip(paths, sizes, strict=True)],
            names,
            partitions,
            schema=schema,
            deleted_rows=deleted_rows,
            version={"id": metadata.id, "version": table.version()},
        )

    def _parse_path(self, path: str) -> str:
        """Decode a path in the log, a URI reference. An absolute one becomes a full URL."""
        if path.startswith("file:/") and not path.startswith("file://"):  # As Hadoop writes it.
            path = f"file://{path.removeprefix('file:')}"
        elif path.startswith("/"):
            table_url = urlsplit(self._uri)
            path = f"{table_url.scheme or 'file'}://{table_url.netloc}{path}"
        return unquote(path.replace("file://localhost/", "file:///", 1))

    def _resolve_files(self, sizes: Mapping[str, int]) -> tuple[Storage, list[str]]:
        """Return the storage and paths of the files in `sizes`, which a clone names by URL."""
        is_clone = any("://" in name for name in sizes)
        if self._filesystem is None and not is_local(self._uri) and not is_clone:
            # The handler has the log's credentials, and makes no requests for file sizes.
            handler = _import_deltalake("fs").DeltaStorageHandler(
                self._uri, self._storage_options, dict(sizes)
            )
            return Storage(fs.PyFileSystem(handler)), list(sizes)
        if self._filesystem is None and self._storage_options and not is_local(self._uri):
            raise ValueError(
                f"the Delta table {self._uri} has files outside its directory; pass filesystem="
            )
        root = self._uri if is_local(self._uri) else unquote(self._uri)
        storage, (directory,) = resolve_paths([root], self._filesystem)
        paths = [
            to_storage_path(storage, name.removeprefix("file://"))
            if "://" in name
            else f"{directory}/{name}"
            for name in sizes
        ]
        return storage, paths


def _read_log(uri: str, retry_policy: RetryPolicy, request: Callable[[], T]) -> T:
    """Call `request`, with retries if the table is remote. deltalake's last only seconds."""
    return request() if is_local(uri) else retry_policy.call(request)


def _read_deletion_vectors(table: Any) -> dict[str, NDArray[np.int64]]:
    """Return the indices of the deleted rows, by the URL of their file."""
    deleted = {}
    for batch in map(pa.record_batch, table.deletion_vectors()):
        for url, keep_mask in zip(
            batch["filepath"].to_pylist(), batch["selection_vector"], strict=True
        ):
            deleted[url] = np.flatnonzero(~keep_mask.values.to_numpy(zero_copy_only=False))
    return deleted


def _convert_field(field: pa.Field, mapping_mode: str, *, is_stored: bool = True) -> pa.Field:
    """Return the table field for `field`. A partition column has `is_stored=False`."""
    metadata = {key.decode(): value.decode() for key, value in (field.metadata or {}).items()}
    name = field.name if mapping_mode == "none" else metadata["delta.columnMapping.physicalName"]
    field_id = (
        int(metadata["delta.columnMapping.id"]) if mapping_mode == "id" and is_stored else None
    )
    return create_table_field(
        field.name, _convert_type(field.type, mapping_mode), [name] if is_stored else [], field_id
    )


def _convert_type(data_type: pa.DataType, mapping_mode: str) -> pa.DataType:
    if pa.types.is_struct(data_type):
        return pa.struct([_convert_field(field, mapping_mode) for field in data_type])
    if pa.types.is_map(data_type):
        return pa.map_(
            _convert_type(data_type.key_type, mapping_mode),
            _convert_type(data_type.item_type, mapping_mode),
        )
    return (
        pa.list_(_convert_type(data_type.value_type, mapping_mode))
        if pa.types.is_list(data_type)
        else data_type
    )


def _import_deltalake(module: str = "") -> Any:
    return import_extra(f"deltalake.{module}".rstrip("."), "deltalake>=1.8", "A Delta table")
