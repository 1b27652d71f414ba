"""The shuffled order for large rows, of which a window holds too few to mix sorted data.

The dataset is divided into segments of consecutive row groups. Each segment has one open row group
at a time, and each window takes the next slice of every open row group. The segments change row
groups at different times, so memory use and the rate of reading are constant. If few row groups fit
in memory, each is divided into strata, and a window takes the next slice of every stratum.

Saved states depend on every constant and formula in this module, so none may change.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .permutation import create_seed_sequence
from .plan import ItemCounter, RowGroupSlice, Window, intersect_ranges
from .rank_assignment import Range

INTERLEAVING_FORMAT = 3  # An epoch that began in an earlier order format is not interleaved.
_OPEN_ROW_COUNT = 1 << 14
_MAX_OPEN_BYTES = 3 << 29
_MAX_PEAK_BYTES = 2150 << 20  # The open row groups, and the extra memory for opening the next.
_WINDOW_BYTES = 80 << 20
_MIN_STRATUM_COUNT = 128  # In all open row groups together.
# With both fewer segments and fewer open bytes, a band's eight row groups mix sorted data as well.
_MIN_SEGMENT_COUNT, _MIN_OPEN_BYTES = 8, 3 << 28
_PHASE_COUNT = 1 << 10


class Interleaving(NamedTuple):
    """The parameters of an `InterleavedOrder`.

    Attributes:
        segment_count: The number of row groups that are open at once.
        open_bytes: The total decoded size of the largest `segment_count` row groups.
    """

    segment_count: int
    open_bytes: int


def plan_interleaving(
    row_counts: NDArray[np.int64], sizes: NDArray[np.int64], window_bytes: int
) -> Interleaving | None:
    """Return None if the rows are small for `window_bytes`, or the row groups are too large."""
    total_bytes = int(sizes.sum())
    row_bytes = total_bytes // max(1, int(row_counts.sum()))
    max_open_bytes = min(_OPEN_ROW_COUNT * row_bytes, _MAX_OPEN_BYTES, total_bytes)
    if max_open_bytes <= window_bytes:
        return None
    open_bytes = np.sort(sizes)[::-1].cumsum()
    # A row group may be a single page, which is held as stored and as decompressed while it is
    # decoded. Unless all row groups stay open, the reader is also up to two row groups ahead.
    largest_bytes = int(open_bytes[0])
    if total_bytes > min(max_open_bytes, _MAX_PEAK_BYTES - 2 * largest_bytes):
        max_open_bytes = min(max_open_bytes, _MAX_PEAK_BYTES - 4 * largest_bytes)
    open_bytes = open_bytes[open_bytes <= max_open_bytes]
    segment_count, byte_count = len(open_bytes), int(open_bytes.max(initial=0))
    if segment_count < min(_MIN_SEGMENT_COUNT, len(sizes)) and byte_count < _MIN_OPEN_BYTES:
        return None
    return Interleaving(segment_count, byte_count)


class _Schedule(NamedTuple):
    """For each stratum: its row group, its rows in that, and its consecutive windows."""

    row_groups: NDArray[np.int64]
    start_rows: NDArray[np.int64]
    row_counts: NDArray[np.int64]
    first_windows: NDArray[np.int64]
    window_counts: NDArray[np.int64]

    def find_start_rows(
        self, strata: NDArray[np.int64], window_index: NDArray[np.int64] | int
    ) -> NDArray[np.int64]:
        """Return the row at which each stratum continues in window `window_index`."""
        window_counts = self.window_counts[strata]
        slice_counts = (window_index - self.first_windows[strata]).clip(0, window_counts)
        row_offsets: NDArray[np.int64] = slice_counts * self.row_counts[strata] // window_counts
        return self.start_rows[strata] + row_offsets


class InterleavedOrder:
    """A `RowOrder` in which every window has rows from `interleaving.segment_count` row groups."""

    def __init__(
        self, row_counts: NDArray[np.int64], interleaving: Interleaving, seed: int
    ) -> None:
        self._row_counts, self._seed = row_counts, seed
        self._row_offsets = np.concatenate([[0], row_counts.cumsum()])
        self._segment_count = interleaving.segment_count
        slice_count = -(-interleaving.open_bytes // _WINDOW_BYTES)
        self._window_count = -(-slice_count * len(row_counts) // self._segment_count)
        stratum_count = -(-_MIN_STRATUM_COUNT // self._segment_count)
        self._stratum_counts = (row_counts // slice_count).clip(1, stratum_count)

    def iter_windows(
        self, epoch: int, ranges: Sequence[Range], count_items_before: ItemCounter | None = None
    ) -> Iterator[Window]:
        if not ranges:
            return
        schedule = self._create_schedule(epoch)
        offsets = self._compute_window_offsets(schedule, count_items_before or np.asarray)
        first_index = int(np.searchsorted(offsets, ranges[0][0], "right")) - 1
        stop_index = int(np.searchsorted(offsets, ranges[-1][1]))
        by_first_window = np.argsort(schedule.first_windows, kind="stable")
        first_windows = schedule.first_windows[by_first_window]
        max_window_count = int(schedule.window_counts.max())
        for index in range(first_index, stop_index):
            window_ranges = intersect_ranges(ranges, int(offsets[index]), int(offsets[index + 1]))
            if not window_ranges:
                continue
            low, high = np.searchsorted(first_windows, [index - max_window_count, index], "right")
            strata = np.sort(by_first_window[low:high])
            edges = (schedule.find_start_rows(strata, i) for i in (index, index + 1, stop_index))
            table = np.stack([schedule.row_groups[strata], *edges], 1)
            slices = [RowGroupSlice(*row) for row in table[table[:, 1] < table[:, 2]].tolist()]
            yield Window(slices, (self._seed, epoch, index), window_ranges)

    def _create_schedule(self, epoch: int) -> _Schedule:
        row_group_count, segment_count = len(self._row_counts), self._segment_count
        generator = np.random.PCG64(create_seed_sequence("bands", self._seed, epoch))

        def draw_integers(count: int) -> NDArray[np.int64]:
            return (generator.random_raw(count) >> np.uint64(1)).astype(np.int64)

        # Position `p` is the `turns[p]`th row group that segment `segments[p]` opens.
        positions = np.arange(row_group_count)
        segments = positions * segment_count // row_group_count
        turns = positions - np.searchsorted(segments, segments)
        turn_counts = np.bincount(segments)[segments]
        # Each segment's changes are shifted by up to half a turn, in either direction.
        phases = (draw_integers(segment_count) % _PHASE_COUNT - _PHASE_COUNT // 2)[segments]
        starts, stops = (
            (turn * _PHASE_COUNT + phases) * self._window_count // (turn_counts * _PHASE_COUNT)
            for turn in (turns, turns + 1)
        )
        starts[turns == 0], stops[turns + 1 == turn_counts] = 0, self._window_count
        # A random shift lets adjacent row groups fall into different segments in some epochs.
        shuffled = np.lexsort((draw_integers(row_group_count), segments))
        row_groups = (shuffled + draw_integers(1)[0] % row_group_count) % row_group_count
        by_row_group = np.argsort(row_groups)
        starts, durations = starts[by_row_group], np.maximum(stops - starts, 1)[by_row_group]
        # A row group with few rows uses consecutive windows, so that it is read only once.
        window_counts = (self._row_counts // self._stratum_counts).clip(1, durations)
        delays = draw_integers(row_group_count) % (durations - window_counts + 1)
        return self._split_into_strata(starts + delays, window_counts)

    def _split_into_strata(
        self, first_windows: NDArray[np.int64], window_counts: NDArray[np.int64]
    ) -> _Schedule:
        row_groups = np.repeat(np.arange(len(self._row_counts)), self._stratum_counts)
        indices = np.arange(len(row_groups)) - np.searchsorted(row_groups, row_groups)
        starts, stops = (
            index * self._row_counts[row_groups] // self._stratum_counts[row_groups]
            for index in (indices, indices + 1)
        )
        return _Schedule(
            row_groups, starts, stops - starts, first_windows[row_groups], window_counts[row_groups]
        )

    def _compute_window_offsets(
        self, schedule: _Schedule, count_items_before: ItemCounter
    ) -> NDArray[np.int64]:
        """Return the number of items before each window, and then the total."""
        item_counts = np.zeros(self._window_count + 1, np.int64)
        for slice_index in range(int(schedule.window_counts.max())):
            strata = np.flatnonzero(schedule.window_counts > slice_index)
            indices = schedule.first_windows[strata] + slice_index
            row_offsets = self._row_offsets[schedule.row_groups[strata]]
            start, stop = (
                count_items_before(row_offsets + schedule.find_start_rows(strata, index))
                for index in (indices, indices + 1)
            )
            np.add.at(item_counts, indices + 1, stop - start)
        return item_counts.cumsum()
