"""The storage of an Iceberg table, with credentials that its catalog renews.

This module imports pyiceberg, so it is imported only for an Iceberg table.
"""

import os
from collections.abc import Callable
from functools import partial
from threading import Lock
from typing import Any, TypeVar

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import FileIO
from pyiceberg.io.fsspec import FsspecFileIO
from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO
from pyiceberg.table import DataScan
from pyiceberg.typedef import Identifier

from .._storage.base import Storage
from .._storage.file_info import FileInfo, PathInfo
from .._storage.request_errors import get_http_status, is_access_denied
from .._storage.urls import is_local, resolve_paths, to_storage_path

T = TypeVar("T")


def open_storage(scan: DataScan, filesystem: Any) -> Storage:
    """Return the storage of `filesystem`, else one with the table's own credentials."""
    location = scan.table_metadata.location
    if filesystem is not None or is_local(location):
        return resolve_paths([location], filesystem)[0]
    storage = _create_storage(scan.io, location)
    if scan.catalog is None or isinstance(scan.catalog, NoopCatalog) or not scan.table_identifier:
        return storage
    return _RefreshingStorage(storage, scan.catalog, scan.table_identifier, location)


def get_path(storage: Storage, location: str) -> str:
    """Return the path of a location in the table's metadata, whose `%` signs are literal."""
    if not storage.is_remote and location.startswith("file:"):
        location = location.removeprefix("file:").removeprefix("//localhost").removeprefix("//")
    return to_storage_path(
        storage.current if isinstance(storage, _RefreshingStorage) else storage, location
    )


class StorageIO(PyArrowFileIO):
    """A pyiceberg `FileIO` that reads through a `Storage`, with its retry policy."""

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self._storage = storage

    def new_input(self, location: str) -> PyArrowFile:
        return _StorageFile(self._storage, location)


class _StorageFile(PyArrowFile):
    """Bypasses Arrow's fsspec wrapper, which reports any failed request as a missing file."""

    def __init__(self, storage: Storage, location: str) -> None:
        super().__init__(location, get_path(storage, location), storage.filesystem)
        self._storage = storage

    def open(self, seekable: bool = True) -> Any:
        file = self._storage.stat(self._path)
        if not isinstance(file, FileInfo):
            raise FileNotFoundError(f"{self._path} does not exist")
        return pa.BufferReader(self._storage.read(file, 0, file.size))


class _RefreshingStorage(Storage):
    """Reloads the table when a request is denied, and repeats it with the new credentials.

    Credentials from a catalog expire after about an hour. The reloaded snapshot is ignored.
    """

    def __init__(
        self, storage: Storage, catalog: Catalog, identifier: Identifier, location: str
    ) -> None:
        super().__init__(storage.filesystem)
        self.current, self._identifier, self._location = storage, identifier, location
        # A connection survives neither pickling nor a fork, so each process has its own.
        self._catalogs, self._locks = {os.getpid(): catalog}, dict[int, Lock]()
        # Other values, such as a botocore session, may not be picklable.
        properties: dict[str, Any] = {
            k: v for k, v in catalog.properties.items() if isinstance(v, str | int | dict)
        }
        self._create_catalog = partial(type(catalog), catalog.name, **properties)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_catalogs": {}, "_locks": {}}

    def clear_caches(self) -> None:
        self.current.clear_caches()

    def call_with_retry(self, request: Callable[[], T]) -> T:
        return super().call_with_retry(partial(self._call_with_refresh, request))

    def _stat(self, path: str) -> PathInfo | None:
        return self.current._stat(path)

    def _read(self, file: FileInfo, offset: int, length: int) -> Any:
        return self.current._read(file, offset, length)

    def _call_with_refresh(self, request: Callable[[], T]) -> T:
        storage = self.current
        try:
            return request()
        except Exception as error:
            # S3 answers an expired token with status 400, and a HEAD response has no error code.
            if not is_access_denied(error) and get_http_status(error) != 400:
                raise
        self._refresh(storage)
        return request()

    def _refresh(self, expired_storage: Storage) -> None:
        """Replace `expired_storage`, once for all concurrent requests that failed with it."""
        process_id = os.getpid()
        with self._locks.setdefault(process_id, Lock()):
            if self.current is expired_storage:
                if process_id not in self._catalogs:
                    self._catalogs[process_id] = self._create_catalog()
                table = self._catalogs[process_id].load_table(self._identifier)
                storage = _create_storage(table.io, self._location)
                self.filesystem, self.current = storage.filesystem, storage


def _create_storage(io: FileIO, location: str) -> Storage:
    """Return a storage with the credentials that the table's catalog gave to `io`."""
    scheme, host, _ = PyArrowFileIO.parse_location(location)
    if isinstance(io, PyArrowFileIO):
        filesystem = io.fs_by_scheme(scheme, host)
    elif isinstance(io, FsspecFileIO):
        filesystem = io.get_fs(scheme, host.rpartition("@")[2])
    else:
        raise ValueError(f"the Iceberg table reads through {type(io).__name__}; pass filesystem=")
    return resolve_paths([location], filesystem)[0]
