"""Reads complete row groups into a cache."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing

from ..._dataset.reading.reader import RowGroupReader, ScheduledRead
from ..._utils.threads import ThreadPool
from ..chunk_converter import ChunkConverter
from ..chunks import Chunk
from .base import RowGroupCache
from .narrowing import narrow_integers


def fill_cache(
    cache: RowGroupCache,
    read: ScheduledRead,
    reader: RowGroupReader,
    converter: ChunkConverter,
    max_chunk_bytes: int,
    pool: ThreadPool,
) -> list[int]:
    """Store the row groups of `read`, and return the indices of those that did not fit.

    A row group is stored only after its file has been verified to be unchanged.
    """
    surplus: list[Chunk] = []

    def take_row_group(row_count: int, is_last: bool) -> Iterator[Chunk]:
        while row_count:
            chunk = surplus.pop() if surplus else next(chunks)
            if chunk.row_count > row_count:
                surplus.append(chunk.slice_rows(row_count, chunk.row_count))
                chunk = chunk.slice_rows(0, row_count)
            row_count -= chunk.row_count
            yield chunk
        if is_last:
            deque(chunks, maxlen=0)  # The reader raises if it finds extra rows.
        for check in reader.verify(read):
            check.result()

    indices = [one.row_group_index for one in read.plan.slices]
    with closing(_iter_chunks(read, reader, converter, max_chunk_bytes)) as chunks:
        for position, one in enumerate(read.plan.slices):
            row_group = take_row_group(one.row_count, is_last=position == len(indices) - 1)
            if not cache.store(one.row_group_index, row_group, pool):
                return indices[position:]
    return []


def _iter_chunks(
    read: ScheduledRead, reader: RowGroupReader, converter: ChunkConverter, max_chunk_bytes: int
) -> Generator[Chunk, None, None]:
    """Convert in parts, because repeated text may materialize to far more than its batch."""
    with reader.name_file_in_errors(read) as file_index, closing(reader.read(read)) as batches:
        for batch in batches:
            part_count = -(-converter.estimate_bytes(file_index, batch) // max_chunk_bytes)
            step = -(-len(batch) // max(1, part_count))
            for start in range(0, len(batch), step):
                reader.fetcher.check_running()
                rows = batch[start : start + step]
                yield narrow_integers(converter.convert(file_index, rows), converter.schema)
