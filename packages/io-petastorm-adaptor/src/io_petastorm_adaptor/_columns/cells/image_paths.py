"""Reading the image files that a column refers to by path."""

import os
import posixpath
import re
import stat
from pathlib import Path
from urllib.parse import unquote

from ..._dataset.dataset import Dataset
from ..._storage.file_info import FileInfo
from ..._utils.errors import ColumnError
from ..._utils.limits import check_declared_size
from ..._utils.locations import redact_text

NO_DIRECTORY_HINT = (
    "but the rows come from no dataset directory, as for a table in memory; write the table to "
    "the directory of the images, pass a datasets.Dataset, or read the files in map_cells"
)


class PathReader:
    """Reads files inside a dataset's directory, so that data cannot name any other file.

    A `datasets.Dataset` has no directory, and may name any local file.
    """

    def __init__(self, dataset: Dataset, max_bytes: int) -> None:
        self._dataset, self._max_bytes = dataset, max_bytes
        self._directories = dataset.snapshot.get_base_directories()
        self.accepts_paths = dataset.snapshot.allows_local_paths or bool(self._directories)

    def read(self, path: str, row_id: int) -> bytes | memoryview:
        """Return the file at `path`, which is absolute or relative to the directory of `row_id`.

        Raises:
            ColumnError: If `path` is outside that directory.
            ValueError: If the file is missing or too large.
        """
        snapshot = self._dataset.snapshot
        if snapshot.allows_local_paths:
            return self._read_local(path)
        file_path = self._dataset.locate(row_id) if len(self._dataset) else ""
        if (directory := self._directories.get(file_path)) is None:
            raise ColumnError(f"the image is the path {redact_text(path)!r}, {NO_DIRECTORY_HINT}")
        if snapshot.storage.is_remote:
            return self._read_remote(_resolve_remote_path(directory, path))
        directory = os.path.realpath(directory or "/")
        path = path.removeprefix("file://")
        resolved_path = os.path.realpath(Path(directory, path))
        if "://" in path or not Path(resolved_path).is_relative_to(directory):
            raise _make_outside_error(path, directory)
        return self._read_local(resolved_path)

    def _read_local(self, path: str) -> bytes:
        try:
            status = Path(path).stat()
            if not stat.S_ISREG(status.st_mode):
                raise ValueError(f"{path!r} is not a regular file")
            check_declared_size(repr(path), status.st_size, self._max_bytes)
            return Path(path).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise ValueError(f"the image file {redact_text(path)!r} does not exist") from None

    def _read_remote(self, path: str) -> memoryview:
        storage = self._dataset.snapshot.storage
        file = storage.stat(path)
        if not isinstance(file, FileInfo):
            raise ValueError(f"the image file {path!r} does not exist")
        check_declared_size(repr(path), file.size, self._max_bytes)
        return memoryview(storage.read(file, 0, file.size)).cast("B")


def _resolve_remote_path(directory: str, path: str) -> str:
    """Join `path` to `directory`. A URL must repeat the directory's bucket or host and prefix."""
    relative_path = path
    if "://" in path:
        prefix = directory.rpartition("://")[2] + "/"
        if not (location := path.partition("://")[2]).startswith(prefix):
            raise _make_outside_error(path, directory)
        relative_path = location.removeprefix(prefix)
    relative_path = posixpath.normpath(relative_path)
    # HTTP clients and servers decode escapes, and differ in the separators that they accept.
    segments = re.split(r"[/\\?#]", unquote(relative_path))
    if relative_path.startswith("/") or ".." in segments:
        raise _make_outside_error(path, directory)
    return f"{directory}/{relative_path}"


def _make_outside_error(path: str, directory: str) -> ColumnError:
    return ColumnError(
        f"the image path {redact_text(path)!r} leads outside the dataset's directory {directory}; "
        "move the image into it, or read the file in map_cells"
    )
