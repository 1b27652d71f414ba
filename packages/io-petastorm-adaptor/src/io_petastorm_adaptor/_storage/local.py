"""The storage for local paths."""

import os
import stat
import uuid
from io import FileIO
from pathlib import Path

import pyarrow as pa

from .base import Storage
from .file_info import DirectoryInfo, FileInfo, PathInfo


class LocalStorage(Storage):
    """Lists with `os`, because Arrow's listing silently omits broken symbolic links."""

    is_remote = False

    def _list(self, directory: str, recursive: bool = False) -> list[PathInfo]:
        entries = []
        for name in os.listdir(directory or "/"):  # noqa: PTH208
            path = f"{directory}/{name}"
            entry = self._stat(path) or FileInfo(path, 0)  # A broken link fails when it is opened.
            entries.append(entry)
            if recursive and isinstance(entry, DirectoryInfo):
                entries += self._list(path, recursive)
        return entries

    def read(self, file: FileInfo, offset: int, length: int) -> pa.Buffer:
        if (contents := self._read_small_file(file)) is not None:
            return pa.py_buffer(contents[offset : offset + length])
        with pa.OSFile(file.path) as source:
            source.seek(offset)
            return source.read_buffer(length)

    def open(self, file: FileInfo) -> pa.NativeFile:
        contents = self._read_small_file(file)  # One read is cheaper than one for each column.
        return pa.OSFile(file.path) if contents is None else pa.BufferReader(contents)

    def _read_small_file(self, file: FileInfo) -> bytes | None:
        """Return all of a small file, with half of the system calls that `pa.OSFile` makes."""
        if file.size > self.tail_bytes:
            return None
        with FileIO(file.path) as source:
            contents = source.read(file.size + 1)
        return contents if len(contents) == file.size else None  # A table's log may misstate it.

    def write(self, path: str, data: bytes) -> None:
        target_path = Path(path)
        target_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = target_path.with_name(f".{target_path.name}.{uuid.uuid4().hex}")
        try:
            temporary_path.write_bytes(data)
            temporary_path.replace(target_path)
        finally:
            temporary_path.unlink(missing_ok=True)

    def read_version(self, path: str) -> object:
        """Include the inode and its change time, since a copy may keep the modification time."""
        try:
            result = Path(path).stat()
        except FileNotFoundError:
            return None
        return result.st_size, result.st_mtime_ns, result.st_ctime_ns, result.st_ino

    def _stat(self, path: str) -> PathInfo | None:
        try:
            result = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISDIR(result.st_mode):
            return DirectoryInfo(path)
        return FileInfo(path, result.st_size, result.st_mtime_ns, result.st_mtime)
