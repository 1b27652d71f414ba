"""Serializes the chunks of a row group, and restores them without copying their rows.

A file holds each chunk's arrays, followed by their layout as JSON. NumPy arrays are stored as
they are in memory, and Arrow arrays as IPC streams. The file ends with an index of int64: for each
chunk the row count and three offsets (arrays, layout, end), and then the number of chunks.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..._storage.cache_directory import CacheFile
from ..._utils.buffers import ColumnBuffer

_WORD_BYTES = 8
_INDEX_ENTRY_BYTES = 4 * _WORD_BYTES


class _StreamParts(list[pa.Buffer | bytes]):
    """A file that keeps a reference to each buffer that Arrow writes to it, and copies none."""

    closed = False

    def write(self, data: pa.Buffer | bytes) -> None:
        self.append(data)


class SerializedChunk:
    """The bytes of `buffers`, as `parts` that refer to their memory where possible.

    Attributes:
        layout_offset: The size of the arrays.
        byte_count: The size of all parts.
    """

    def __init__(self, buffers: Sequence[ColumnBuffer], row_count: int) -> None:
        self.parts: list[memoryview] = []
        self.row_count, self.byte_count = row_count, 0
        layout = json.dumps(list(map(self._append_buffer, buffers))).encode()
        self.layout_offset = self._append_bytes(layout + b" " * (-len(layout) % _WORD_BYTES))

    def _append_buffer(self, buffer: ColumnBuffer) -> dict[str, Any]:
        """Append the arrays of `buffer`, and return its layout."""
        if isinstance(buffer, dict):
            return {"fields": [[key, self._append_buffer(child)] for key, child in buffer.items()]}
        if isinstance(buffer, np.ndarray):
            offset = self._append_bytes(np.ascontiguousarray(buffer).reshape(-1).view(np.uint8))
            return {"offset": offset, "dtype": buffer.dtype.str, "shape": buffer.shape}
        batch, stream = pa.record_batch([buffer], [""]), _StreamParts()
        with pa.ipc.new_stream(stream, batch.schema) as writer:
            writer.write_batch(batch)
        return {"offset": self._append_bytes(*stream)}

    def _append_bytes(self, *parts: Any) -> int:
        """Append `parts` with padding that aligns the next array, and return their offset."""
        offset, size = self.byte_count, sum(map(len, parts))
        padding = bytes(-size % _WORD_BYTES)
        self.parts += [memoryview(part) for part in (*parts, padding) if len(part)]
        self.byte_count += size + len(padding)
        return offset


class ChunkWriter:
    """Writes one or more chunks to `file`."""

    def __init__(self, file: CacheFile) -> None:
        self._file, self._offset = file, 0
        self._index: list[tuple[int, int, int, int]] = []

    def count_bytes(self, chunk: SerializedChunk) -> int:
        """Return the number of bytes that `write(chunk)` and then `close` would append."""
        return chunk.byte_count + _INDEX_ENTRY_BYTES * (len(self._index) + 1) + _WORD_BYTES

    def write(self, chunk: SerializedChunk) -> None:
        self._file.write(chunk.parts)
        start, self._offset = self._offset, self._offset + chunk.byte_count
        self._index.append((chunk.row_count, start, start + chunk.layout_offset, self._offset))

    def close(self) -> None:
        index = np.append(self._index, len(self._index)).astype("<i8")
        self._file.write([memoryview(index.tobytes())])


class ChunkReader:
    """Reads what a `ChunkWriter` wrote.

    Attributes:
        row_counts: The number of rows in each chunk.
    """

    def __init__(self, data: pa.Buffer) -> None:
        chunk_count = int.from_bytes(data[-_WORD_BYTES:], "little")
        index_offset = len(data) - _WORD_BYTES - _INDEX_ENTRY_BYTES * chunk_count
        self._data = memoryview(data).toreadonly()
        self._index = np.ndarray((chunk_count, 4), "<i8", self._data, index_offset)
        self.row_counts: list[int] = self._index[:, 0].tolist()

    def read(self, chunk_index: int) -> list[ColumnBuffer]:
        """Return a chunk's buffers, which are read-only views."""
        _, start, layout_offset, stop = self._index[chunk_index].tolist()
        data = self._data[start:stop]
        return [_restore(one, data) for one in json.loads(bytes(self._data[layout_offset:stop]))]


def _restore(layout: dict[str, Any], data: memoryview) -> ColumnBuffer:
    if "fields" in layout:
        return {key: _restore(child, data) for key, child in layout["fields"]}
    if "dtype" in layout:
        return np.ndarray(layout["shape"], layout["dtype"], data, layout["offset"])
    return pa.ipc.open_stream(pa.py_buffer(data[layout["offset"] :])).read_next_batch().column(0)
