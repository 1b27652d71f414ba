"""Adapts a function that reads byte ranges to Arrow's file interface."""

import io
import os
from collections.abc import Callable
from typing import Any

import pyarrow as pa


def open_range_file(read: Callable[[int, int], pa.Buffer], size: int) -> pa.NativeFile:
    """Return a read-only file of `size` bytes, which calls `read(offset, length)` for each read."""
    return pa.PythonFile(_RangeFile(read, size), mode="r")


class _RangeFile(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], pa.Buffer], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        data = self._read(self._position, self._size if size < 0 else size)
        self._position += len(data)
        return data
