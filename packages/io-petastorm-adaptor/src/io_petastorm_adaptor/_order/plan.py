"""Plans an epoch as a sequence of windows, each made of slices of row groups.

Row groups are assigned to bands. A band that fits `shuffle_bytes` is one window. A larger band
becomes several windows, each with a slice of every row group in the band. An epoch is the
concatenation of its permuted windows, and each rank takes ranges of that one order.

A band with few row groups would not mix sorted data. Each of its row groups is therefore split into
strata first, and each window has a slice of every stratum. Order format 1 has no strata.

Saved states depend on `ShuffledOrder`, so its results must never change. The windows of
`StoredOrder` are only units of work.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .._utils.buffers import Selection
from .permutation import create_permutation, create_seed_sequence
from .rank_assignment import Range
from .sizing import Sizing

_MIN_BAND_ROW_GROUPS = 8  # So that sorted data is mixed.
_WINDOW_TOLERANCE = 0.25  # A band may exceed its windows by this fraction of a window.
_SMALL_ROW_GROUP_DIVISOR = 32  # A row group of up to 1/32 of a window is never sliced.
_MIN_EFFECTIVE_ROW_GROUPS = 7  # A band is stratified if it mixes like fewer equal row groups.
_BAND_STRATA = 12  # Each stratum makes a rank decode pages of which it needs only a part.
# A rank decodes whole windows, so a stratified band has more of them if its slices stay large.
_STRATIFIED_WINDOW_COUNTS = (16, 8, 4)

# Maps row indices to the number of items that start before each of them.
ItemCounter = Callable[[NDArray[np.int64]], NDArray[np.int64]]
_SliceTable = NDArray[np.int64]  # One `[row_group_index, start, stop]` for each slice.


class RowGroupSlice(NamedTuple):
    """The selected rows `[start, stop)` of a row group.

    Attributes:
        read_limit: Later windows of the pass may read the rows from `stop` up to this index.
    """

    row_group_index: int
    start: int
    stop: int
    read_limit: int

    @property
    def row_count(self) -> int:
        return self.stop - self.start


class Window(NamedTuple):
    """Slices that are decoded together.

    Attributes:
        permutation_key: Seeds the permutation of the rows. None keeps them in stored order.
        ranges: The ranges of the permuted items that the rank delivers.
        compute_sample_mask: Returns which rows of `slices` are items. By default, all are.
    """

    slices: list[RowGroupSlice]
    permutation_key: tuple[int, ...] | None = None
    ranges: Sequence[Range] = ()
    compute_sample_mask: Callable[[], NDArray[np.bool_]] | None = None

    def compute_selection(self) -> Selection | None:
        """Return the indices of the delivered rows in `slices`, or None for all, in order."""
        row_count = sum(row_slice.row_count for row_slice in self.slices)
        if self.compute_sample_mask is not None:
            sampled_rows = np.flatnonzero(self.compute_sample_mask())
            return Selection(sampled_rows[self.permute_items(len(sampled_rows))], row_count)
        if self.permutation_key is None:
            return None
        return Selection(self.permute_items(row_count), row_count)

    def permute_items(self, item_count: int) -> NDArray[np.int64]:
        """Return the indices of the delivered items among the window's `item_count` items."""
        if self.permutation_key is None:
            return np.arange(item_count)
        permutation = create_permutation(item_count, "window", *self.permutation_key)
        parts = [permutation[start:stop] for start, stop in self.ranges]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class RowOrder(Protocol):
    """Divides the rows into the windows of each epoch."""

    def iter_windows(
        self, epoch: int, ranges: Sequence[Range], count_items_before: ItemCounter | None = None
    ) -> Iterator[Window]:
        """Yield the windows that hold `ranges` of the items, which ascend and are disjoint.

        Each item starts at one row, and belongs to that row's window. Without
        `count_items_before`, every row is an item.
        """


class ShuffledOrder:
    """The random order of every epoch.

    Args:
        row_counts: The selected rows of each row group.
        sizes: The decoded bytes of each row group.
        window_bytes: The loader's `shuffle_bytes`.
        order_format: The format of the state that began the epoch, or else the newest.
    """

    def __init__(
        self,
        row_counts: NDArray[np.int64],
        sizes: NDArray[np.int64],
        sizing: Sizing,
        seed: int,
        window_bytes: int,
        order_format: int,
    ) -> None:
        self._row_counts, self._sizes = row_counts, sizes
        self._seed, self._window_bytes = seed, window_bytes
        self._min_slice_bytes = sizing.leaf_count * sizing.slice_bytes
        self._may_stratify = order_format > 1
        self._min_window_count = -(-int(sizes.sum()) // window_bytes)
        band_limit = max(
            sizing.max_band_row_groups, _MIN_BAND_ROW_GROUPS if order_format > 1 else 1
        )
        band_count = max(len(row_counts) // _MIN_BAND_ROW_GROUPS, -(-len(row_counts) // band_limit))
        self._band_count = max(1, min(band_count, self._min_window_count))

    def get_fingerprint_inputs(self) -> NDArray[np.int64]:
        """Return what the order depends on besides the row counts, the seed and `window_bytes`."""
        if self._min_window_count > 1:
            return np.append(self._sizes, self._band_count)
        return self._sizes[:0]

    def iter_windows(
        self, epoch: int, ranges: Sequence[Range], count_items_before: ItemCounter | None = None
    ) -> Iterator[Window]:
        if not ranges:
            return
        count_items_before = count_items_before or np.asarray
        row_offsets = np.concatenate([[0], self._row_counts.cumsum()])
        item_counts = np.diff(count_items_before(row_offsets))
        bands = self._assign_row_groups(epoch)
        band_stops = np.append(item_counts, 0)[bands].sum(axis=1).cumsum()
        overlapping_bands = [
            np.arange(
                np.searchsorted(band_stops, start, "right"), np.searchsorted(band_stops, stop) + 1
            )
            for start, stop in ranges
        ]
        for band_index in np.unique(np.concatenate(overlapping_bands)).tolist():
            offset = int(band_stops[band_index - 1]) if band_index else 0
            row_groups = np.sort(bands[band_index][bands[band_index] >= 0])
            selected = []
            for window_index, table in enumerate(self._split_band(row_groups, epoch, band_index)):
                row_ranges = row_offsets[table[:, :1]] + table[:, 1:]
                window_stop = offset + _count_items(row_ranges, count_items_before)
                if window_ranges := intersect_ranges(ranges, offset, window_stop):
                    selected.append((window_index, table, window_ranges))
                offset = window_stop
            for window_index, table, window_ranges in selected:
                later_count = selected[-1][0] - window_index
                # A later slice may have one row more than this one.
                slices = [
                    RowGroupSlice(index, start, stop, stop + later_count * (stop - start + 1))
                    for index, start, stop in table.tolist()
                ]
                yield Window(slices, (self._seed, epoch, band_index, window_index), window_ranges)

    def _assign_row_groups(self, epoch: int) -> NDArray[np.int64]:
        """Return each band's row group indices, padded with -1.

        The dataset is divided into segments of `band_count` consecutive row groups, and each band
        gets one row group from each segment.
        """
        row_group_count, band_count = len(self._row_counts), self._band_count
        segment_count = -(-row_group_count // band_count)
        generator = np.random.PCG64(create_seed_sequence("bands", self._seed, epoch))
        random_words = generator.random_raw(segment_count + 1)
        rotations = (random_words[1:] % np.uint64(band_count)).astype(np.int64)
        band_offsets = create_permutation(band_count, "bands", self._seed, epoch, 1)
        indices = (
            np.arange(segment_count) * band_count + (band_offsets[:, None] + rotations) % band_count
        )
        # A random shift lets adjacent row groups share a band in some epochs.
        shift = int(random_words[0]) % row_group_count
        return np.where(indices < row_group_count, (indices + shift) % row_group_count, -1)

    def _split_band(
        self, row_groups: NDArray[np.int64], epoch: int, band_index: int
    ) -> Iterator[_SliceTable]:
        """Yield the slices of each window of the band with these `row_groups`."""
        row_counts, sizes = self._row_counts[row_groups], self._sizes[row_groups]
        band_bytes = int(sizes.sum())
        window_count = int(np.ceil(band_bytes / self._window_bytes - _WINDOW_TOLERANCE))
        window_count = max(1, min(window_count, int(row_counts.sum())))
        stratum_counts = np.ones_like(row_groups)
        if (
            self._may_stratify
            and window_count > 1
            and band_bytes**2 < _MIN_EFFECTIVE_ROW_GROUPS * sum(n**2 for n in sizes.tolist())
        ):
            stratum_counts = -(-_BAND_STRATA * sizes // band_bytes)
            limit = band_bytes // (_BAND_STRATA * self._min_slice_bytes)
            window_count = max(
                [window_count, *(n for n in _STRATIFIED_WINDOW_COUNTS if n <= limit)]
            )
        rotation = 0
        if stratum_counts.max() > 1:
            rotations = create_permutation(window_count, "strata", self._seed, epoch, band_index)
            rotation = int(rotations[0])
        is_small = sizes * _SMALL_ROW_GROUP_DIVISOR <= self._window_bytes
        simple, stratified = stratum_counts == 1, stratum_counts > 1
        tables = zip(
            _slice_sequentially(
                row_groups[simple], row_counts[simple], is_small[simple], window_count
            ),
            _slice_strata(
                row_groups[stratified],
                row_counts[stratified],
                stratum_counts[stratified],
                window_count,
                rotation,
            ),
            strict=True,
        )
        return map(np.concatenate, tables)


def get_row_ranges(
    slices: Sequence[RowGroupSlice], row_offsets: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return each slice's `[start, stop]` in the dataset, given its row groups' `row_offsets`."""
    table = np.array(slices, np.int64)
    return row_offsets[table[:, :1]] + table[:, 1:3]


def _count_items(row_ranges: NDArray[np.int64], count_items_before: ItemCounter) -> int:
    return int((count_items_before(row_ranges[:, 1]) - count_items_before(row_ranges[:, 0])).sum())


def intersect_ranges(ranges: Sequence[Range], start: int, stop: int) -> list[Range]:
    """Return the non-empty parts of `ranges` inside `[start, stop)`, relative to `start`."""
    clipped = ((max(low, start) - start, min(high, stop) - start) for low, high in ranges)
    return [(low, high) for low, high in clipped if low < high]


def _slice_sequentially(
    row_groups: NDArray[np.int64],
    row_counts: NDArray[np.int64],
    is_small: NDArray[np.bool_],
    window_count: int,
) -> Iterator[_SliceTable]:
    """Give each window the next slice of each row group. Small ones go whole, round-robin."""
    has_few_rows = row_counts < window_count
    is_small = is_small | has_few_rows
    steps = np.where(is_small, row_counts, -(-row_counts // window_count))
    first_windows = np.where(is_small, np.arange(len(row_groups)) % window_count, 0)
    steps = np.where(has_few_rows, 1, steps)
    first_windows = np.where(
        has_few_rows, first_windows * (window_count - row_counts) // window_count, first_windows
    )
    for window_index in range(window_count):
        starts = (window_index - first_windows) * steps
        stops = np.minimum(starts + steps, row_counts)
        yield np.stack([row_groups, starts, stops], 1)[(starts >= 0) & (starts < row_counts)]


def _slice_strata(
    row_groups: NDArray[np.int64],
    row_counts: NDArray[np.int64],
    stratum_counts: NDArray[np.int64],
    window_count: int,
    rotation: int,
) -> Iterator[_SliceTable]:
    """Give each window the next slice of each stratum, starting with slice index `rotation`."""
    tables = [np.empty((0, window_count, 3), np.int64)]
    for index, row_count, stratum_count in zip(row_groups, row_counts, stratum_counts, strict=True):
        # Round in the order of delivery, so that equal shards end exactly where windows end.
        slice_count = window_count * stratum_count
        lengths = np.diff(np.arange(slice_count + 1) * row_count // slice_count)
        lengths = np.roll(lengths.reshape(window_count, stratum_count).T, rotation, 1)
        stops = lengths.cumsum().reshape(stratum_count, window_count)
        tables.append(np.stack([np.full_like(stops, index), stops - lengths, stops], 2))
    for table in np.roll(np.concatenate(tables), -rotation, 1).swapaxes(0, 1):
        yield table[table[:, 1] < table[:, 2]]


class StoredOrder:
    """The order of the rows in the files. Row groups up to `max_unsliced_bytes` are not sliced."""

    def __init__(
        self,
        row_counts: NDArray[np.int64],
        sizes: NDArray[np.int64],
        window_bytes: int,
        max_unsliced_bytes: int,
    ) -> None:
        self._row_counts, self._sizes = row_counts, sizes
        self._window_bytes, self._max_unsliced_bytes = window_bytes, max_unsliced_bytes

    def iter_windows(
        self, epoch: int, ranges: Sequence[Range], count_items_before: ItemCounter | None = None
    ) -> Iterator[Window]:
        if count_items_before is None:
            return self._iter_row_windows(ranges)
        row_offsets = np.concatenate([[0], self._row_counts.cumsum()])

        def find_first_row(item_index: int) -> int:
            rows = range(1, row_offsets[-1] + 1)
            return bisect_right(
                rows, item_index, key=lambda row: count_items_before(np.array([row]))[0]
            )

        row_ranges = [
            (find_first_row(start), find_first_row(stop - 1) + 1) for start, stop in ranges
        ]
        return (
            window
            for window in self._iter_row_windows(row_ranges)
            if _count_items(get_row_ranges(window.slices, row_offsets), count_items_before)
        )

    def _iter_row_windows(self, ranges: Sequence[Range]) -> Iterator[Window]:
        """Yield windows that hold exactly the rows in `ranges`."""
        row_group_stops = self._row_counts.cumsum()
        for start, stop in ranges:
            slices: list[RowGroupSlice] = []
            window_bytes = 0
            first, last = np.searchsorted(row_group_stops, [start, stop - 1], "right").tolist()
            for index in range(first, last + 1):
                row_count, size = int(self._row_counts[index]), int(self._sizes[index])
                offset = int(row_group_stops[index]) - row_count
                step = row_count
                if size > self._max_unsliced_bytes:
                    step = max(1, row_count * self._window_bytes // size)
                slice_bytes = size * step // row_count
                low, high = max(start - offset, 0), min(stop - offset, row_count)
                for slice_start in range(low, high, step):
                    if slices and window_bytes + slice_bytes > self._window_bytes:
                        yield Window(slices)
                        slices, window_bytes = [], 0
                    slice_stop = min(slice_start + step, high)
                    slices.append(RowGroupSlice(index, slice_start, slice_stop, high))
                    window_bytes += slice_bytes
            yield Window(slices)
