"""The storage for fsspec file systems."""

from datetime import datetime
from functools import partial
from typing import Any

from pyarrow import fs

from .base import Storage
from .file_info import DirectoryInfo, FileInfo, PathInfo


class FsspecStorage(Storage):
    """Calls fsspec directly: Arrow's wrapper silently omits a directory whose listing fails."""

    def __init__(self, filesystem: Any) -> None:
        super().__init__(fs.PyFileSystem(fs.FSSpecHandler(filesystem)))
        self.fsspec = filesystem

    def list_directory(self, directory: str, *, recursive: bool) -> list[PathInfo]:
        entries, directories = [], [directory]
        while directories:
            listings = self.map(
                lambda path: self.call_with_retry(partial(self._list, path)), directories
            )
            level = [entry for listing in listings for entry in listing]
            entries += level
            directories = [
                entry.path for entry in level if recursive and isinstance(entry, DirectoryInfo)
            ]
        return entries

    def _list(self, directory: str, recursive: bool = False) -> list[PathInfo]:
        self.fsspec.invalidate_cache(directory)
        listing = self.fsspec.ls(directory, detail=True)
        entries = (parse_fsspec_entry(info["name"].rstrip("/"), info) for info in listing)
        return [entry for entry in entries if entry.path.strip("/") != directory.strip("/")]

    def _stat(self, path: str) -> PathInfo | None:
        self.fsspec.invalidate_cache(path)
        try:
            return parse_fsspec_entry(path, self.fsspec.info(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _read(self, file: FileInfo, offset: int, length: int) -> Any:
        if self.fsspec.async_impl:  # These read a range without requesting the size first.
            return self.fsspec.cat_file(file.path, start=offset, end=offset + length)
        # The default read-ahead cache would fetch columns that are not selected.
        with self.fsspec.open(file.path, "rb", cache_type="none") as source:
            source.seek(offset)
            return source.read(length)


def parse_fsspec_entry(path: str, info: dict[str, Any]) -> PathInfo:
    """Convert the result of fsspec's `info`, whose keys differ between file systems."""
    if info["type"] == "directory":
        return DirectoryInfo(path)
    timestamp = info.get("mtime") or info.get("LastModified") or info.get("last_modified")
    seconds = timestamp.timestamp() if isinstance(timestamp, datetime) else timestamp
    version = info.get("mtime") or info.get("ETag") or info.get("etag") or info.get("Last-Modified")
    modified = seconds if isinstance(seconds, int | float) else 0
    return FileInfo(path, info["size"] or 0, version or None, modified)
