"""`Bucketized`: quantile bins, from a histogram of bounded size."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._utils.checks import validate_integer
from .._utils.hashing import compute_digest
from .fitted import FittedEncoding, Fitter
from .values import collect_floats, round_fractions, to_floats

# Fitted boundaries depend on the number of cells, so changing it changes the result of a fit.
_MAX_CELL_COUNT = 1 << 18
_MAX_CELL_FRACTION = 0.01  # Of a bin, for a cell that holds a quantile.
_MAX_BIN_COUNT = 1 << 16  # Low enough for a pass to divide each of that many cells.
_MAGNITUDE_BITS = np.int64(2**63 - 1)


@dataclass(frozen=True)
class Bucketized:
    """Encodes numbers and times as int64 quantile bins, from 1 to `bin_count`. Null and NaN are 0.

    The bins hold about equally many of the fitted values. Equal values share a bin, so a column
    with many ties uses only the first few bins.

    Attributes:
        bin_count: The number of bins. `Encoder.sizes` reports one more, for the 0.
    """

    bin_count: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "bin_count", validate_integer("bin_count", self.bin_count, 1))
        if self.bin_count > _MAX_BIN_COUNT:
            raise ValueError(f"bin_count must be at most {_MAX_BIN_COUNT}, not {self.bin_count}")

    def _to_dict(self) -> dict[str, Any]:
        return {"bin_count": self.bin_count}

    def _create_fitter(self) -> Fitter:
        return _QuantileFitter(self)

    def _restore(self, parameters: dict[str, Any]) -> FittedEncoding:
        boundaries = np.fromiter(parameters["boundaries"], np.float64)
        if len(boundaries) >= self.bin_count or not (boundaries[1:] > boundaries[:-1]).all():
            raise ValueError(f"expected fewer than {self.bin_count} ascending boundaries")
        return _BinEncoding(self, boundaries)


class _BinEncoding(FittedEncoding):
    """`boundaries` are the inclusive lower bounds of bins 2, 3, and so on."""

    def __init__(self, settings: Bucketized, boundaries: NDArray[np.float64]) -> None:
        super().__init__(settings)
        self._boundaries, self.size = boundaries, settings.bin_count + 1
        # NaN sorts after all numbers, and so selects the last element of `_bins`.
        self._thresholds = np.append(_find_thresholds(boundaries), np.nan)
        self._bins = np.roll(np.arange(len(boundaries) + 2, dtype=np.int64), -1)

    def encode(self, values: pa.Array) -> NDArray[np.int64]:
        return self._bins.take(self._thresholds.searchsorted(to_floats(values), "right"))

    @property
    def identity(self) -> str:
        digest = compute_digest(self._boundaries.view(np.int64))
        return f"Bucketized({self.settings.bin_count}) with boundaries {digest}"

    def to_dict(self) -> dict[str, Any]:
        return {"boundaries": self._boundaries.tolist()}


class _QuantileFitter:
    """Counts values in cells: their sort keys without the lowest `_shift` bits.

    `_shift` is the smallest for which at most `_MAX_CELL_COUNT` cells are occupied. Unlike a
    sampling sketch, the result is therefore independent of the order of the values. A cell that
    holds a quantile and a large part of a bin is subdivided in another pass, which counts only the
    values in such cells.
    """

    def __init__(self, settings: Bucketized) -> None:
        self._settings, self._shift = settings, 0
        self._cells = self._counts = np.empty(0, np.int64)
        self._pending_keys: list[NDArray[np.int64]] = []
        self._pending_count = 0
        # The lowest key and the count of each cell that earlier passes did not subdivide.
        self._final_starts = self._final_counts = np.empty(0, np.int64)
        self._parent_cells: NDArray[np.int64] | None = None  # The cells that this pass subdivides.
        self._parent_shift = 0

    def add(self, values: pa.Array) -> None:
        keys = _invert_negatives(round_fractions(collect_floats(values)).view(np.int64))
        if (parents := self._parent_cells) is not None:
            cells = keys >> self._parent_shift
            keys = keys[parents.take(parents.searchsorted(cells), mode="clip") == cells]
        self._pending_keys.append(keys)
        self._pending_count += len(keys)
        if self._pending_count > _MAX_CELL_COUNT:
            self._merge()

    def finish(self) -> FittedEncoding | None:
        self._merge()
        starts = np.concatenate([self._final_starts, self._cells << self._shift])
        order = starts.argsort()
        starts, counts = starts[order], np.concatenate([self._final_counts, self._counts])[order]
        if self._shift and (is_coarse := self._find_coarse_cells(counts, order)).any():
            self._final_starts, self._final_counts = starts[~is_coarse], counts[~is_coarse]
            self._parent_cells, self._parent_shift = starts[is_coarse] >> self._shift, self._shift
            self._cells = self._counts = np.empty(0, np.int64)
            self._shift = 0
            return None
        # A cell goes to the bin of its middle rank, which keeps a frequent value from absorbing
        # the values on either side of it.
        bins = (counts.cumsum() - counts / 2) * self._settings.bin_count // counts.sum()
        boundaries = _invert_negatives(starts[1:][bins[1:] > bins[:-1]]).view(np.float64)
        finite_boundaries = np.unique(boundaries.clip(max=sys.float_info.max))  # As JSON requires.
        return _BinEncoding(self._settings, finite_boundaries)

    def _find_coarse_cells(
        self, counts: NDArray[np.int64], order: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        """Return which of the sorted cells to subdivide. `order` has their unsorted indices."""
        total, scaled_counts = int(counts.sum()), counts * self._settings.bin_count
        stops = scaled_counts.cumsum()
        has_quantile = (stops - scaled_counts) // total != (stops - 1) // total
        is_large = (scaled_counts > total * _MAX_CELL_FRACTION) & (counts > 1)
        return np.asarray(has_quantile & is_large & (order >= len(self._final_starts)))

    def _merge(self) -> None:
        cells = np.concatenate([self._cells, *(keys >> self._shift for keys in self._pending_keys)])
        counts = np.concatenate([self._counts, np.ones(self._pending_count, np.int64)])
        self._pending_keys, self._pending_count = [], 0
        order = cells.argsort()
        cells, counts = cells[order], counts[order]
        while np.count_nonzero(cells[1:] != cells[:-1]) >= _MAX_CELL_COUNT:
            cells >>= 1
            self._shift += 1
        self._cells, starts = np.unique(cells, return_index=True)
        self._counts = np.add.reduceat(counts, starts)


def _find_thresholds(boundaries: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the lowest float that `round_fractions` maps to each boundary or above, by bisection.

    Rounding is monotonic, so comparing a value with these is like comparing its rounded value with
    `boundaries`.
    """
    low, high = (
        _invert_negatives(np.full(len(boundaries), end).view(np.int64)) for end in (-np.inf, np.inf)
    )
    while (low < high).any():
        middle = (low & high) + ((low ^ high) >> 1)  # The mean, without overflow.
        is_reached = round_fractions(_invert_negatives(middle).view(np.float64)) >= boundaries
        low, high = np.where(is_reached, low, middle + 1), np.where(is_reached, middle, high)
    return _invert_negatives(high).view(np.float64)


def _invert_negatives(bits: NDArray[np.int64]) -> NDArray[np.int64]:
    """Convert the bits of floats to integers that have the floats' order, or back."""
    return np.where(bits < 0, bits ^ _MAGNITUDE_BITS, bits)
