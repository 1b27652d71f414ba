"""The storage for the Hugging Face Hub.

The Hub's API allows an anonymous client 500 requests in five minutes; downloads have a separate
limit. `HfFileSystem` serves `info` from a cached listing of the file's directory, so this storage
lists each directory once and keeps that cache.
"""

import os
import posixpath
from collections import defaultdict
from threading import Lock
from typing import Any

from .file_info import DirectoryInfo, FileInfo, PathInfo, create_changed_error
from .fsspec_storage import FsspecStorage, parse_fsspec_entry
from .request_errors import get_http_status

# One thread at a time fills the cache. Keyed by process id, as a fork may copy an acquired lock.
_listing_locks: defaultdict[int, Lock] = defaultdict(Lock)


class HubStorage(FsspecStorage):
    """Reports no file `version`, as a cached one would be stale, so footers are compared."""

    def __init__(self, filesystem: Any) -> None:
        super().__init__(filesystem)
        self._refreshed_directories: set[str] = set()

    def list_directory(self, directory: str, *, recursive: bool) -> list[PathInfo]:
        return self.call_with_retry(lambda: self._list(directory, recursive))

    def read_version(self, path: str) -> object:
        """Return the hash of the file's contents in the repository."""
        if self.stat(path) is None:
            return None
        return self.call_with_retry(lambda: self.fsspec.info(path)).get("blob_id")

    def _list(self, directory: str, recursive: bool = False) -> list[PathInfo]:
        with _listing_locks[os.getpid()]:
            self.fsspec.invalidate_cache(directory)
            listing = self.fsspec.ls(directory, detail=True, recursive=recursive)
        entries = [
            _parse_entry(info["name"], info) for info in listing if info["name"] != directory
        ]
        self._refreshed_directories.update(posixpath.dirname(entry.path) for entry in entries)
        return entries

    def _stat(self, path: str) -> PathInfo | None:
        with _listing_locks[os.getpid()]:
            if (directory := posixpath.dirname(path)) not in self._refreshed_directories:
                self.fsspec.invalidate_cache(path)  # The cache may be older than this storage.
                self._refreshed_directories.add(directory)
            try:
                return _parse_entry(path, self.fsspec.info(path))
            except FileNotFoundError:
                return None

    def _read(self, file: FileInfo, offset: int, length: int) -> Any:
        self._stat(file.path)  # Another loader may have cleared the cache, which `open` fills.
        try:
            return super()._read(file, offset, length)
        except OSError as error:
            if (status := get_http_status(error)) in (404, 416):
                raise create_changed_error(file, "gone" if status == 404 else "changed") from error
            raise


def _parse_entry(path: str, info: dict[str, Any]) -> PathInfo:
    entry = parse_fsspec_entry(path, info)
    return entry if isinstance(entry, DirectoryInfo) else entry._replace(version=None)
