"""The storage for Arrow's Google Cloud Storage file system."""

from typing import Any

from .base import Storage
from .file_info import DirectoryInfo, FileInfo, PathInfo


class GcsStorage(Storage):
    """Works around the differences between Arrow's GCS client and its other file systems."""

    _max_handle_count = 128  # Each handle holds a connection.
    _has_authenticated = False

    def _list(self, directory: str, recursive: bool = False) -> list[PathInfo]:
        """Always list recursively: Arrow otherwise omits directories without a marker object."""
        entries = super()._list(directory, recursive=True)
        if recursive:
            return entries
        children: dict[str, PathInfo] = {}
        for entry in entries:
            separator_index = entry.path.find("/", len(directory) + 1)
            entry = entry if separator_index < 0 else DirectoryInfo(entry.path[:separator_index])
            children[entry.path] = entry
        return list(children.values())

    def _stat(self, path: str) -> PathInfo | None:
        try:
            entry = super()._stat(path)
        except OSError as error:
            # Without credentials, the client queries a host that resolves only in Google Cloud.
            if self._has_authenticated or not all(
                text in str(error) for text in ("OAuth2", "resolve host")
            ):
                raise
            raise PermissionError(
                f"found no credentials for {path}; run `gcloud auth application-default login`, or "
                "write gs://anonymous@BUCKET/... for a public bucket"
            ) from error
        self._has_authenticated = True
        # Arrow reports a directory whose listing fails as missing.
        return entry or (DirectoryInfo(path) if self._list(path, recursive=True) else None)

    def _read(self, file: FileInfo, offset: int, length: int) -> Any:
        self._has_authenticated = True
        try:
            return super()._read(file, offset, length)
        except ValueError as error:
            if "closed file" not in str(error):  # Arrow's only report of a failed download.
                raise
            self._handles.pop(file.path, None)
            raise ConnectionError("the download could not be started") from error
