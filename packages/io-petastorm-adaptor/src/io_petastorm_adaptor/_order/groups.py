"""Groups and sliding windows as part of the order.

An item, which is a group or a sliding window, belongs to the shuffle window that holds its first
row. That shuffle window also reads the rest of the item, from whichever row groups hold it. Each
item is therefore delivered exactly once, and no rows are carried between shuffle windows.
"""

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import starmap
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._utils.checks import validate_integer
from .._utils.hashing import compute_digest
from .plan import RowGroupSlice, RowOrder, Window, get_row_ranges
from .rank_assignment import Range


@dataclass(frozen=True)
class SlidingWindow:
    """Makes each row of a batch `length` consecutive rows of one group.

    Pass it to `ParquetLoader` as `sliding_window`, together with `group_by`. Entries then have the
    shape `[rows, length, ...]`. A group with fewer than `length` rows has no window.

    Attributes:
        length: The number of stored rows in a window.
        stride: Windows start at every `stride`-th row of a group, beginning with its first.
        time_column: A column of numbers or times that must not decrease within a group.
        max_gap: Windows in which `time_column` steps by more than this are left out. For times,
            a `timedelta`, or a number in the loader's `time_unit`, or in days for dates.

    Examples:
        >>> day = SlidingWindow(24, time_column="time", max_gap=datetime.timedelta(hours=1))
    """

    length: int
    _: KW_ONLY
    stride: int = 1
    time_column: str | None = None
    max_gap: float | datetime.timedelta | np.timedelta64 | None = None

    def __post_init__(self) -> None:
        for name in ("length", "stride"):
            object.__setattr__(self, name, validate_integer(name, getattr(self, name), 1))
        if not isinstance(self.time_column, str | None):
            raise TypeError(f"time_column must be a column name or None, got {self.time_column!r}")
        if (max_gap := self.max_gap) is None:
            return
        if self.time_column is None:
            raise ValueError(f"max_gap={max_gap!r} needs a time_column to measure the gaps in")
        if not isinstance(max_gap, Real | datetime.timedelta | np.timedelta64):
            raise TypeError(f"max_gap must be a number or a timedelta, got {max_gap!r}")
        if not max_gap >= type(max_gap)(0):
            raise ValueError(f"max_gap must not be negative or NaN, got {max_gap!r}")


class ItemRows(NamedTuple):
    """Where the items of a shuffle window lie among its rows, in the order of delivery.

    Attributes:
        starts: The index of each item's first row.
        lengths: The number of rows in each item, or in all of them.
    """

    starts: NDArray[np.int64]
    lengths: NDArray[np.int64] | int

    def expand(self) -> NDArray[np.int64]:
        """Return the indices of all rows of the first item, then of the second, and so on."""
        lengths = np.broadcast_to(self.lengths, len(self.starts))
        stops = lengths.cumsum()
        return np.asarray((self.starts + lengths - stops).repeat(lengths) + np.arange(stops[-1]))


class GroupedWindow(NamedTuple):
    """The rows to read for a shuffle window, in stored order, and a function to find its items."""

    rows: Window
    row_count: int
    locate_items: Callable[[], ItemRows]


class GroupedIndex(ABC):
    """Items that are ranges of rows. Their starts and their stops both ascend.

    Attributes:
        item_count: The number of items in an epoch.
        digest: Differs if the items do.
        overlap_row_count: The maximum number of rows that two shuffle windows both read.
    """

    item_count: int
    overlap_row_count = 0

    def __init__(self, row_offsets: NDArray[np.int64], boundaries: NDArray[np.int64]) -> None:
        self._row_offsets, self.digest = row_offsets, compute_digest(boundaries)

    @abstractmethod
    def count_items_before(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return, for each row index in `rows`, the number of items that start before it."""

    @abstractmethod
    def get_item_rows(self, first: int, stop: int) -> ItemRows:
        """Return the rows in the dataset of the items `[first, stop)`."""

    def iter_windows(
        self, order: RowOrder, epoch: int, ranges: Sequence[Range]
    ) -> Iterator[GroupedWindow]:
        """Yield the shuffle windows of `order` that hold `ranges` of the epoch's items."""
        for window in order.iter_windows(epoch, ranges, self.count_items_before):
            row_ranges = get_row_ranges(window.slices, self._row_offsets)
            item_bounds = self.count_items_before(np.array(_merge_ranges(row_ranges.tolist())))
            item_ranges = [(first, stop) for first, stop in item_bounds.tolist() if first < stop]
            # Reads are fastest if they cover a whole row group, or continue the previous one.
            is_read = np.isin(row_ranges, self._row_offsets).all(axis=1) | bool(
                self.overlap_row_count
            )
            read_ranges = _merge_ranges(
                [*row_ranges[is_read].tolist(), *starmap(self._get_row_range, item_ranges)]
            )
            continued = [s for s in window.slices if s.stop < s.read_limit]
            slices = [
                row_slice
                for start, stop in read_ranges
                for row_slice in self._slice_row_groups(start, stop, continued)
            ]
            yield GroupedWindow(
                Window(slices),
                sum(stop - start for start, stop in read_ranges),
                partial(self._locate_items, window, item_ranges, read_ranges),
            )

    def _get_row_range(self, first_item: int, stop_item: int) -> Range:
        last = self.get_item_rows(stop_item - 1, stop_item)
        start = self.get_item_rows(first_item, first_item + 1).starts[0]
        return int(start), int((last.starts + last.lengths)[0])

    def _slice_row_groups(
        self, start: int, stop: int, continued: list[RowGroupSlice]
    ) -> Iterator[RowGroupSlice]:
        """Yield the slices that hold the dataset's rows `[start, stop)`.

        They inherit the `read_limit` of the planned slices in `continued` that they overlap.
        """
        first, last = (np.searchsorted(self._row_offsets, [start, stop - 1], "right") - 1).tolist()
        for index in range(first, last + 1):
            offset, next_offset = self._row_offsets[index : index + 2].tolist()
            low, high = max(start, offset) - offset, min(stop, next_offset) - offset
            read_limits = (
                planned.read_limit
                for planned in continued
                if planned.row_group_index == index and low < planned.stop and planned.start < high
            )
            yield RowGroupSlice(index, low, high, max([high, *read_limits]))

    def _locate_items(
        self, window: Window, item_ranges: list[Range], read_ranges: list[Range]
    ) -> ItemRows:
        read_starts, read_stops = np.array(read_ranges).T
        # How many rows of the dataset before each range are not read.
        skipped_counts = read_stops - np.cumsum(read_stops - read_starts)
        parts = [self.get_item_rows(*item_range) for item_range in item_ranges]
        range_indices = (
            np.searchsorted(read_starts, [part.starts[0] for part in parts], "right") - 1
        )
        starts = np.concatenate(
            [part.starts - skipped_counts[i] for part, i in zip(parts, range_indices, strict=True)]
        )
        indices = window.permute_items(len(starts))
        if isinstance(parts[0].lengths, int):
            return ItemRows(starts[indices], parts[0].lengths)
        return ItemRows(starts[indices], np.concatenate([part.lengths for part in parts])[indices])


class GroupIndex(GroupedIndex):
    """Whole groups. `group_offsets` has each group's first row, and then the total row count."""

    def __init__(self, row_offsets: NDArray[np.int64], group_offsets: NDArray[np.int64]) -> None:
        super().__init__(row_offsets, group_offsets)
        self._group_offsets, self.item_count = group_offsets, len(group_offsets) - 1

    def count_items_before(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self._group_offsets, rows)

    def get_item_rows(self, first: int, stop: int) -> ItemRows:
        offsets = self._group_offsets[first : stop + 1]
        return ItemRows(offsets[:-1], np.diff(offsets))


class SlidingWindowIndex(GroupedIndex):
    """Sliding windows, stored as one arithmetic progression for each run of rows without a gap.

    Args:
        group_offsets: The index of each group's first row, and then the total row count.
        gap_offsets: The indices of the rows that follow a step above `max_gap`.
    """

    def __init__(
        self,
        row_offsets: NDArray[np.int64],
        group_offsets: NDArray[np.int64],
        gap_offsets: NDArray[np.int64],
        sliding_window: SlidingWindow,
    ) -> None:
        self._length, self._stride = sliding_window.length, sliding_window.stride
        self.overlap_row_count = self._length - 1
        run_offsets = np.union1d(group_offsets, gap_offsets)
        run_starts, run_stops = run_offsets[:-1], run_offsets[1:]
        group_starts = group_offsets[np.searchsorted(group_offsets, run_starts, "right") - 1]
        first_rows = run_starts + (group_starts - run_starts) % self._stride
        counts = (run_stops - self._length - first_rows) // self._stride + 1
        self._first_rows = first_rows[counts > 0]
        self._item_offsets = np.concatenate([[0], counts[counts > 0].cumsum()])
        self.item_count = int(self._item_offsets[-1])
        super().__init__(
            row_offsets,
            np.concatenate([[self._length, self._stride], self._first_rows, self._item_offsets]),
        )

    def count_items_before(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        run_indices = np.maximum(np.searchsorted(self._first_rows, rows) - 1, 0)
        counts = np.maximum(-((self._first_rows[run_indices] - rows) // self._stride), 0)
        offsets = self._item_offsets
        return np.asarray(np.minimum(offsets[run_indices] + counts, offsets[run_indices + 1]))

    def get_item_rows(self, first: int, stop: int) -> ItemRows:
        first_run, last_run = np.searchsorted(self._item_offsets, [first, stop - 1], "right") - 1
        offsets = self._item_offsets[first_run : last_run + 2]
        intercepts = self._first_rows[first_run : last_run + 1] - offsets[:-1] * self._stride
        starts = intercepts.repeat(np.diff(offsets.clip(first, stop)))
        starts += np.arange(first * self._stride, stop * self._stride, self._stride)
        return ItemRows(starts, self._length)


def _merge_ranges(ranges: Sequence[Sequence[int]]) -> list[Range]:
    """Return the union of `ranges` as ascending ranges that are non-empty and do not touch."""
    merged: list[Range] = []
    for start, stop in sorted(ranges, key=tuple):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        elif start < stop:
            merged.append((start, stop))
    return merged
