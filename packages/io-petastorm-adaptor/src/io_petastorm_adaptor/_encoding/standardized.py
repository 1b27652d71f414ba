"""`Standardized`: standard scores, from exact sums."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from .fitted import FittedEncoding, Fitter
from .values import collect_floats, to_floats

# Values are split into digits of `_DIGIT_BITS`. Over `_CHUNK_SIZE` values, the sums of their
# products stay below 2**53, where float64 adds integers without rounding.
_DIGIT_BITS, _CHUNK_SIZE = 18, 1 << 15
_MIN_EXPONENT = -1074  # Every float64 is an integer multiple of 2 to this power.
_SCALE_BITS = 54 - _MIN_EXPONENT  # Includes guard bits for the square root.
# A float column whose values span at most this relative range differs only by rounding errors.
_FLOAT64_TOLERANCE, _FLOAT32_TOLERANCE = 8 * 2.0**-52, 8 * 2.0**-23


@dataclass(frozen=True)
class Standardized:
    """Encodes numbers and times as float32 `(x - mean) / std`.

    `mean` and `std` are the fitted rows' mean and population standard deviation. Null and NaN are
    0, as is every value of a column that was constant up to rounding errors.

    Attributes:
        log: Whether to standardize `sign(x) * log(1 + abs(x))` instead, for heavy-tailed values.
    """

    log: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.log, bool):
            raise TypeError(f"log must be True or False, not {self.log!r}")

    def _to_dict(self) -> dict[str, Any]:
        return {"log": True} if self.log else {}  # Format 1 has no such key.

    def _create_fitter(self) -> Fitter:
        return _MomentFitter(self)

    def _restore(self, parameters: dict[str, Any]) -> FittedEncoding:
        return _ScoreEncoding(self, float(parameters["mean"]), float(parameters["std"]))


class _ScoreEncoding(FittedEncoding):
    dtype = torch.float32

    def __init__(self, settings: Standardized, mean: float, std: float) -> None:
        super().__init__(settings)
        self._mean, self._std = mean, std

    def encode(self, values: pa.Array) -> NDArray[np.float32]:
        floats = to_floats(values)
        if not self._std:
            return np.zeros(len(floats), np.float32)
        if self.settings.log:
            floats = _compute_signed_log(floats)
        with np.errstate(over="ignore"):
            floats -= self._mean
            floats /= self._std
            scores = floats.astype(np.float32)
        scores[np.isnan(scores)] = 0
        return scores

    @property
    def identity(self) -> str:
        name = "Standardized(log=True)" if self.settings.log else "Standardized"
        return f"{name} with mean {self._mean!r} and std {self._std!r}"

    def to_dict(self) -> dict[str, Any]:
        return {"mean": self._mean, "std": self._std}


class _MomentFitter:
    """Sums the values and their squares as fixed-point integers.

    The last bits of rounded sums, even Welford's, would depend on the order of the rows, and so on
    the layout of the files.
    """

    def __init__(self, settings: Standardized) -> None:
        self._settings = settings
        self._count = self._sum = self._sum_of_squares = 0
        self._min, self._max, self._tolerance = math.inf, -math.inf, 0.0

    def add(self, values: pa.Array) -> None:
        if pa.types.is_floating(values.type):
            tolerance = _FLOAT64_TOLERANCE if values.type == pa.float64() else _FLOAT32_TOLERANCE
            self._tolerance = max(self._tolerance, tolerance)
        floats = collect_floats(values)
        self._min = float(floats.min(initial=self._min))
        self._max = float(floats.max(initial=self._max))
        if self._min == -math.inf or self._max == math.inf:
            raise ValueError("it holds infinity, which has no mean; exclude those rows in filters")
        if self._settings.log:
            floats = _compute_signed_log(floats)
        self._count += len(floats)
        for start in range(0, len(floats), _CHUNK_SIZE):
            self._add_chunk(floats[start : start + _CHUNK_SIZE])

    def finish(self) -> FittedEncoding:
        divisor = max(1, self._count) << _SCALE_BITS
        scaled_std = math.isqrt(self._count * self._sum_of_squares - self._sum**2)
        is_constant = self._max - self._min <= self._tolerance * max(self._max, -self._min)
        std = 0.0 if is_constant else scaled_std / divisor
        return _ScoreEncoding(self._settings, self._sum / divisor, std)

    def _add_chunk(self, remainders: NDArray[np.float64]) -> None:
        """Repeatedly remove the leading digit of all values, aligned to the largest value."""
        earlier_digits: list[tuple[NDArray[np.float64], int]] = []
        while largest := max(remainders.max(), -remainders.min()):
            exponent = max(math.frexp(largest)[1] - _DIGIT_BITS, _MIN_EXPONENT)
            with np.errstate(over="ignore"):  # NumPy 1.26 wrongly reports one for a tiny divisor.
                digits, shift = np.trunc(remainders / 2.0**exponent), exponent + _SCALE_BITS
            remainders = remainders - digits * 2.0**exponent
            self._sum += int(digits.sum()) << shift
            self._sum_of_squares += _sum_products(digits, digits) << 2 * shift
            for other, other_shift in earlier_digits:
                self._sum_of_squares += 2 * _sum_products(digits, other) << shift + other_shift
            earlier_digits.append((digits, shift))


def _compute_signed_log(floats: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(np.copysign(np.log1p(np.abs(floats)), floats))


def _sum_products(left: NDArray[np.float64], right: NDArray[np.float64]) -> int:
    return int(np.einsum("i,i", left, right))  # `np.dot` would start BLAS threads.
