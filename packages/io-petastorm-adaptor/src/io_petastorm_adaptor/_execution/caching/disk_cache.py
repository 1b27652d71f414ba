"""The cache of `cache_directory`: one file of converted chunks for each row group."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._columns.base import Column
from ..._columns.batch_schema import BatchSchema
from ..._columns.cells.image_cells import count_cell_bytes
from ..._columns.options import ColumnOptions
from ..._dataset.dataset import Dataset
from ..._dataset.versions.checksums import ColumnChecksums
from ..._order.plan import RowGroupSlice
from ..._storage.cache_directory import (
    CacheDirectory,
    CacheFile,
    CacheFullError,
    create_private_directory,
)
from ..._utils.buffers import slice_rows
from ..._utils.checks import validate_integer
from ..._utils.locations import redact_text, resolve_location
from ..._utils.threads import ThreadPool, prefetch_items
from ..chunks import Chunk, find_chunk_ranges
from .keys import compute_current_key, compute_static_key
from .serialization import ChunkReader, ChunkWriter, SerializedChunk

# Pixels are many times larger than their files, so few images are decoded at a time.
_IMAGE_BATCH_FILE_BYTES = 512 << 10
_IMAGE_BATCH_PIXEL_BYTES = 8 << 20  # Masks and scans may be 1,000 times as large as their files.
_MAX_IMAGE_BATCH_ROWS = 64


class DiskCacheOptions(NamedTuple):
    directory: Path
    max_bytes: int | None


def parse_disk_cache_options(directory: Any, max_bytes: Any) -> DiskCacheOptions | None:
    """Validate the loader's `cache_directory` and `max_cache_bytes`."""
    if max_bytes is not None:
        max_bytes = validate_integer("max_cache_bytes", max_bytes, 1)
        if directory is None:
            raise ValueError(
                f"max_cache_bytes={max_bytes} has no effect without cache_directory; pass both"
            )
    if directory is None:
        return None
    if not isinstance(path := resolve_location(directory, "cache_directory"), Path):
        raise ValueError(f"cache_directory must be a local path, not {redact_text(path)!r}")
    create_private_directory(path)
    return DiskCacheOptions(path, max_bytes)


class DiskCache:
    """A `RowGroupCache` whose files other ranks and later runs share.

    Args:
        row_group_bytes: Each row group's estimated size, with images still encoded.
    """

    _directory: CacheDirectory

    def __init__(
        self,
        options: DiskCacheOptions,
        dataset: Dataset,
        schema: BatchSchema,
        column_options: ColumnOptions,
        checksums: ColumnChecksums,
        row_group_bytes: NDArray[np.int64],
    ) -> None:
        self._options, self._dataset, self._checksums = options, dataset, checksums
        self._columns, self._source_indices = _find_stored_columns(schema)
        self._row_group_bytes = row_group_bytes
        self._static_key = compute_static_key(dataset, schema, column_options)
        self._available_bytes = self._uncached_bytes = 0
        self._decodes_pixels = False
        self._pixel_row_bytes = _IMAGE_BATCH_PIXEL_BYTES  # As measured in the latest batch.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_directory"}

    def start_pass(self) -> None:
        key = compute_current_key(self._static_key, self._dataset, self._checksums)
        path = create_private_directory(self._options.directory)
        if not hasattr(self, "_directory") or self._directory.key != key:
            self.close()
            self._directory = CacheDirectory(path, key, self._options.max_bytes)
        self._directory.scan()
        self._available_bytes = self._directory.available_bytes
        is_cached = np.isin(np.arange(len(self._row_group_bytes)), list(self._directory.indices))
        self._uncached_bytes = int(self._row_group_bytes[~is_cached].sum())
        self._decodes_pixels = any(column.pixel_key for column in self._columns.values())

    def close(self) -> None:
        if hasattr(self, "_directory"):
            self._directory.close()

    def contains(self, row_group_index: int) -> bool:
        return self._directory.contains(row_group_index)

    def admit(self, row_group_index: int) -> bool:
        byte_count = int(self._row_group_bytes[row_group_index])
        if byte_count > self._available_bytes:
            return False
        self._available_bytes -= byte_count
        return True

    def store(self, row_group_index: int, chunks: Iterator[Chunk], pool: ThreadPool) -> bool:
        directory = self._directory
        with suppress(CacheFullError), directory.create_file(row_group_index) as file:
            writer = ChunkWriter(file)
            for chunk, pixels in self._iter_decoded(chunks, pool):
                with directory.convert_errors():
                    writer.write(self._reserve_chunk(file, writer, chunk, pixels))
            with directory.convert_errors():
                writer.close()
                directory.publish(file)
            estimated_bytes = int(self._row_group_bytes[row_group_index])
            self._uncached_bytes -= estimated_bytes
            self._available_bytes += max(0, estimated_bytes - file.reserved_bytes)
            return True
        self._available_bytes = 0
        return False

    def read(self, slices: Sequence[RowGroupSlice]) -> list[Chunk] | None:
        if (payload := self._directory.read(slices[0].row_group_index)) is None:
            return None
        reader, chunks = ChunkReader(payload), []
        for index, start, stop in find_chunk_ranges(reader.row_counts, slices):
            stored = zip(self._columns.items(), reader.read(index), strict=True)
            buffers = {i: one.from_cached(slice_rows(x, start, stop)) for (i, one), x in stored}
            chunks.append(Chunk([buffers[i] for i in self._source_indices], stop - start))
        return chunks

    def _iter_decoded(
        self, chunks: Iterator[Chunk], pool: ThreadPool
    ) -> Iterator[tuple[Chunk, SerializedChunk | None]]:
        """Yield parts of `chunks`, each with its decoded pixels while those are being cached."""
        for chunk in chunks:
            if not self._decodes_pixels:
                yield chunk, None
                continue
            parts = self._split_chunk(chunk)
            tasks = ((part, pool.submit(self._decode_pixels, part)) for part in parts)
            for part, task in prefetch_items(tasks, max(1, pool.thread_count)):
                yield part, task.result()

    def _split_chunk(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yield parts of `chunk` whose files, and whose expected pixels, fit one batch."""
        images = (chunk.buffers[i] for i, column in self._columns.items() if column.pixel_key)
        file_bytes = sum(map(count_cell_bytes, images))
        max_step = chunk.row_count * _IMAGE_BATCH_FILE_BYTES // max(1, file_bytes)
        stop = 0
        while (start := stop) < chunk.row_count:
            step = min(max_step, _IMAGE_BATCH_PIXEL_BYTES // self._pixel_row_bytes)
            stop = min(start + max(1, min(step, _MAX_IMAGE_BATCH_ROWS)), chunk.row_count)
            yield chunk.slice_rows(start, stop)

    def _decode_pixels(self, chunk: Chunk) -> SerializedChunk | None:
        if not self._decodes_pixels:
            return None
        pixels = self._serialize(chunk, decode_pixels=True)
        self._pixel_row_bytes = max(1, pixels.byte_count // chunk.row_count)
        return pixels

    def _serialize(self, chunk: Chunk, decode_pixels: bool) -> SerializedChunk:
        pairs = self._columns.items()
        buffers = [column.to_cacheable(chunk.buffers[i], decode_pixels) for i, column in pairs]
        return SerializedChunk(buffers, chunk.row_count)

    def _reserve_chunk(
        self, file: CacheFile, writer: ChunkWriter, chunk: Chunk, pixels: SerializedChunk | None
    ) -> SerializedChunk:
        """Reserve space for `pixels`, or else for `chunk`, and return the one that fits."""
        if pixels is not None:
            # Avoiding a download is worth more than avoiding a decode, so pixels must leave space
            # for the encoded rows of a remote dataset.
            is_remote = self._dataset.parquet_files.storage.is_remote
            headroom_bytes = self._uncached_bytes if is_remote else 0
            if self._directory.reserve(file, writer.count_bytes(pixels), headroom_bytes):
                return pixels
            self._decodes_pixels = False
        encoded = self._serialize(chunk, decode_pixels=False)
        if not self._directory.reserve(file, writer.count_bytes(encoded)):
            raise CacheFullError
        return encoded


def _find_stored_columns(schema: BatchSchema) -> tuple[dict[int, Column], list[int]]:
    """Return the columns to store by entry index, and for each entry the index of its column.

    Views of one image column that decode to the same pixels share the first view's.
    """
    first_indices: dict[object, int] = {}
    source_indices = [
        first_indices.setdefault((*paths, column.pixel_key) if column.pixel_key else index, index)
        for index, (_, column, paths) in enumerate(schema.entries)
    ]
    return {index: schema.entries[index].column for index in source_indices}, source_indices
