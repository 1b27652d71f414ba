"""The cache of `cache=True`."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..._order.plan import RowGroupSlice
from ..._utils.threads import ThreadPool
from ..chunks import Chunk, find_chunk_ranges


class MemoryCache:
    """A `RowGroupCache` without a limit. A copy starts empty."""

    def __init__(self) -> None:
        self._row_groups: dict[int, list[Chunk]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryCache, ()

    def start_pass(self) -> None:
        pass

    def contains(self, row_group_index: int) -> bool:
        return row_group_index in self._row_groups

    def admit(self, row_group_index: int) -> bool:
        return True

    def store(self, row_group_index: int, chunks: Iterator[Chunk], pool: ThreadPool) -> bool:
        self._row_groups[row_group_index] = list(chunks)
        return True

    def read(self, slices: Sequence[RowGroupSlice]) -> list[Chunk] | None:
        if (chunks := self._row_groups.get(slices[0].row_group_index)) is None:
            return None
        ranges = find_chunk_ranges([chunk.row_count for chunk in chunks], slices)
        return [chunks[index].slice_rows(start, stop) for index, start, stop in ranges]

    def close(self) -> None:
        self._row_groups = {}
