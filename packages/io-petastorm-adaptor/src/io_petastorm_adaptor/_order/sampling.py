"""Downsampling as part of the order: the items of an epoch are the rows that it samples.

Each row group is divided into blocks. An epoch allots each class's fixed total to the blocks by
cumulative rounding, and then draws within each block. The number of items before any block
therefore needs no draw, and a rank draws only for the blocks that it reads.

Saved states depend on the sample, so it must never change.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._utils.hashing import compute_digest
from .permutation import create_seed_sequence
from .plan import RowOrder, Window, get_row_ranges
from .rank_assignment import Range

_BLOCK_BITS = 14
_BLOCK_ROWS = 1 << _BLOCK_BITS
_MAX_PARTITIONED_CLASS_COUNT = 16  # For more classes, one sort is faster. The result is the same.


@dataclass(frozen=True)
class Downsampler:
    """Keeps a fraction of the rows that have certain values, drawn anew in each epoch.

    Pass it to `ParquetLoader` as `row_sampler`. Rows are sampled before batching, and every epoch
    has the same number of rows. The sample depends on the data, the seed and the epoch, never on
    the number of ranks.

    Attributes:
        column: The stored column whose values `rates` refers to. It need not be in `columns`.
        rates: Maps a value, or None for null, to the fraction of its rows to keep. Rows with any
            other value are all kept.
        weight_key: If given, batches have a float32 entry of this name, with 1 / rate for each row.

    Examples:
        >>> sampler = Downsampler("clicked", {0: 0.1}, weight_key="weight")
    """

    column: str
    rates: Mapping[Any, float]
    weight_key: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            raise TypeError(f"column must be a column name, got {self.column!r}")
        if not isinstance(self.weight_key, str | None):
            raise TypeError(f"weight_key must be a string or None, got {self.weight_key!r}")
        if not isinstance(self.rates, Mapping) or not self.rates:
            raise TypeError(f"rates must map values to rates, as in {{0: 0.1}}, got {self.rates!r}")
        for value, rate in self.rates.items():
            if not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
                raise ValueError(f"rates[{value!r}] must be a number in [0, 1], got {rate!r}")
            if rate == 0 and self.weight_key is not None:
                raise ValueError(
                    f"rates[{value!r}] must be above 0 with weight_key, since no weight makes up "
                    "for rows that are never sampled; exclude them with filters"
                )
        object.__setattr__(self, "rates", {key: float(rate) for key, rate in self.rates.items()})


class SampleIndex:
    """The class of every row, in one bit per row for a single rate.

    Args:
        class_ids: Consecutive arrays that together have, for each row, 0 if it is always kept,
            and otherwise 1 + the index of its rate in `rates`.
        row_offsets: The index of each row group's first row, and then the total row count.

    Attributes:
        item_count: The number of rows in each epoch's sample.
        digest: Differs if the seed, any row's class or any class's sample size does.
    """

    overlap_row_count = 0

    def __init__(
        self,
        class_ids: Iterable[NDArray[np.integer[Any]]],
        row_offsets: NDArray[np.int64],
        rates: Sequence[float],
        seed: int,
    ) -> None:
        self._row_offsets, self._seed = row_offsets, seed
        starts = (np.arange(*bounds, _BLOCK_ROWS) for bounds in pairwise(row_offsets.tolist()))
        self._block_offsets = np.concatenate([*starts, row_offsets[-1:]])
        bit_indices = np.arange(len(rates).bit_length(), dtype=np.min_scalar_type(len(rates)))
        self._bit_values = (1 << bit_indices)[:, None]
        self._bit_planes: list[NDArray[np.uint8]] = []
        counts, checksum = [np.zeros(len(rates) + 1, np.int64)], 0
        for block in _split_arrays(class_ids, np.diff(self._block_offsets).tolist()):
            self._bit_planes.append(np.packbits(block & self._bit_values, axis=1))
            checksum = zlib.crc32(self._bit_planes[-1].tobytes(), checksum)
            counts.append(np.bincount(block, minlength=len(rates) + 1))
        self._class_offsets = np.cumsum(counts, axis=0)  # [blocks + 1, classes]
        totals = zip(self._class_offsets[-1].tolist(), [1.0, *rates], strict=True)
        self._sample_sizes = [int(row_count * rate + 0.5) for row_count, rate in totals]
        self.item_count = sum(self._sample_sizes)
        self.digest = compute_digest(f"sample {seed} {checksum} {self._sample_sizes}")

    def iter_windows(
        self, order: RowOrder, epoch: int, ranges: Sequence[Range]
    ) -> Iterator[Window]:
        """Yield the windows of `order` that hold `ranges` of the epoch's sampled rows."""
        allotted_offsets = self._allot_rows(epoch)
        item_offsets, block_offsets = allotted_offsets.sum(axis=1), self._block_offsets

        @cache  # An interleaved order visits every block many times. This takes one bit per row.
        def draw_packed_mask(block_index: int) -> NDArray[np.uint8]:
            counts = allotted_offsets[block_index + 1] - allotted_offsets[block_index]
            return np.packbits(self._draw_mask(epoch, block_index, counts))

        def get_mask(block_index: int) -> NDArray[np.bool_]:
            row_count = int(block_offsets[block_index + 1] - block_offsets[block_index])
            return np.unpackbits(draw_packed_mask(block_index), count=row_count).view(np.bool_)

        def count_items_before(rows: NDArray[np.int64]) -> NDArray[np.int64]:
            block_indices = np.searchsorted(block_offsets, rows, "right") - 1
            counts: NDArray[np.int64] = item_offsets[block_indices]
            offsets_in_block = rows - block_offsets[block_indices]
            for index in np.flatnonzero(offsets_in_block).tolist():
                mask = get_mask(int(block_indices[index]))
                counts[index] += np.count_nonzero(mask[: offsets_in_block[index]])
            return counts

        def compute_mask(window: Window) -> NDArray[np.bool_]:
            masks = []
            for start, stop in get_row_ranges(window.slices, self._row_offsets).tolist():
                first, last = (
                    np.searchsorted(block_offsets, [start, stop - 1], "right") - 1
                ).tolist()
                mask = np.concatenate([get_mask(index) for index in range(first, last + 1)])
                masks.append(mask[start - block_offsets[first] : stop - block_offsets[first]])
            return np.concatenate(masks)

        for window in order.iter_windows(epoch, ranges, count_items_before):
            yield window._replace(compute_sample_mask=partial(compute_mask, window))

    def _allot_rows(self, epoch: int) -> NDArray[np.int64]:
        """Return, for each block and class, the number of sampled rows in all earlier blocks."""
        # A random rounding offset gives each row of a class the same probability, even in blocks
        # that expect less than one row. Python integers do not overflow.
        random_word = np.random.PCG64(
            create_seed_sequence("sample", self._seed, epoch)
        ).random_raw()
        totals = np.maximum(self._class_offsets[-1], 1).astype(object)
        scaled = self._class_offsets.astype(object) * np.array(self._sample_sizes, object)
        return np.array((scaled + (totals * int(random_word) >> 64)) // totals, np.int64)

    def _draw_mask(
        self, epoch: int, block_index: int, counts: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        """Return which rows of a block are sampled, given their number for each class."""
        row_count = int(self._block_offsets[block_index + 1] - self._block_offsets[block_index])
        bits = np.unpackbits(self._bit_planes[block_index], axis=1, count=row_count)
        class_ids = (bits * self._bit_values).sum(axis=0, dtype=self._bit_values.dtype)
        generator = np.random.PCG64(create_seed_sequence("sample", self._seed, epoch, block_index))
        # The row index in the low bits makes the keys distinct, so that there are no ties.
        keys = generator.random_raw(row_count)
        keys <<= np.uint64(_BLOCK_BITS)
        keys |= np.arange(row_count, dtype=np.uint64)
        mask: NDArray[np.bool_] = class_ids == 0
        if len(counts) > _MAX_PARTITIONED_CLASS_COUNT:
            order = np.lexsort((keys, class_ids))
            sorted_ids = class_ids[order]
            mask[order] = (
                np.arange(row_count) - sorted_ids.searchsorted(sorted_ids) < counts[sorted_ids]
            )
            return mask
        for class_id, count in enumerate(counts[1:].tolist(), 1):
            if count:
                class_keys = keys[class_ids == class_id]
                class_keys.partition(count - 1)
                mask[(class_keys[:count] & np.uint64(_BLOCK_ROWS - 1)).view(np.int64)] = True
        return mask


def _split_arrays(arrays: Iterable[NDArray[Any]], lengths: Iterable[int]) -> Iterator[NDArray[Any]]:
    """Yield the concatenation of `arrays` in consecutive parts of these `lengths`."""
    iterator = iter(arrays)
    pending: NDArray[Any] = np.empty(0, np.uint8)
    for length in lengths:
        while len(pending) < length:
            pending = np.concatenate([pending, next(iterator)])
        yield pending[:length]
        pending = pending[length:]
