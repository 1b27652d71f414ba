"""Seeded permutations. Saved states depend on their values, so those must never change."""

from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Stream = Literal["bands", "window", "strata", "sample"]
_STREAM_IDS: dict[Stream, int] = {"bands": 0, "window": 1, "strata": 2, "sample": 8}


def create_seed_sequence(stream: Stream, *key: int) -> np.random.SeedSequence:
    """Return a seed that is independent for each `stream` and `key` of 64-bit integers."""
    # Two words for each integer, so that different keys never give the same words.
    words = [(value >> shift) & 0xFFFFFFFF for value in key for shift in (0, 32)]
    return np.random.SeedSequence(np.array([_STREAM_IDS[stream], *words], np.uint32))


def create_permutation(size: int, stream: Stream, *key: int) -> NDArray[np.int64]:
    """Return the permutation of `range(size)` for `stream` and `key`."""
    generator = _select_generator_class()(np.random.PCG64(create_seed_sequence(stream, *key)))
    return generator.permutation(size).astype(np.int64, copy=False)


@cache
def _select_generator_class() -> type[np.random.RandomState | np.random.Generator]:
    """Return `Generator` if it shuffles like `RandomState`, and otherwise `RandomState`.

    NumPy guarantees stable streams only for `RandomState`, but that shuffles while holding the
    GIL, which stalls training and decoding for milliseconds.
    """
    stable, fast = np.random.RandomState, np.random.Generator
    expected, actual = (cls(np.random.PCG64(0)).permutation(1000) for cls in (stable, fast))
    return fast if np.array_equal(expected, actual) else stable
