"""The interface of a cache of converted row groups."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from ..._order.plan import RowGroupSlice
from ..._utils.threads import ThreadPool
from ..chunks import Chunk


class RowGroupCache(Protocol):
    """Holds complete row groups by their index. Any thread may call `store` and `read`."""

    def start_pass(self) -> None:
        """Prepare for a pass, before any other call of that pass."""

    def contains(self, row_group_index: int) -> bool: ...

    def admit(self, row_group_index: int) -> bool:
        """Return whether the row group is expected to fit, and if so count it as stored."""

    def store(self, row_group_index: int, chunks: Iterator[Chunk], pool: ThreadPool) -> bool:
        """Store a row group once `chunks` is exhausted. Return False if it does not fit.

        Args:
            pool: Runs subtasks.
        """

    def read(self, slices: Sequence[RowGroupSlice]) -> list[Chunk] | None:
        """Return read-only chunks for `slices` of one row group, or None if it is not stored."""

    def close(self) -> None:
        """Release memory and files. A new pass may follow."""
