"""Encodes a dictionary array by encoding only its dictionary."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._columns.arrays import get_null_mask, view_values
from .._utils.arrow_types import get_storage, is_bytes

_MAX_CACHED_DICTIONARIES = 16  # A shuffled pass alternates between 8 to 15 large row groups.
_EXPECTED_REUSE_COUNT = 16  # The slices of a large row group, one for each window.
_MAX_ENTRY_BYTES = 4 << 20  # Of a dictionary, which writers limit to about 1 MB, and its results.
_MAX_TOTAL_BYTES = 256 << 20  # Of the caches of all columns.
_RESULT_BYTES = 8


class DictionaryCache:
    """Applies `function` to an array, or only to the dictionary of a dictionary array.

    `function` must map null to 0. The slices of a row group share a dictionary, so the results for
    recent string dictionaries are cached.

    Args:
        cache_count: The number of caches that share `_MAX_TOTAL_BYTES`. A dictionary is cached only
            if a full cache of its size fits this one's share. Evicting it before its reuse would
            be slower than encoding each row.
    """

    def __init__(self, function: Callable[[pa.Array], NDArray[Any]], cache_count: int) -> None:
        self._function, self._cache_count = function, cache_count
        self._cache: deque[tuple[pa.Array, NDArray[Any]]] = deque(maxlen=_MAX_CACHED_DICTIONARIES)

    def __reduce__(self) -> tuple[Any, ...]:
        return DictionaryCache, (self._function, self._cache_count)

    def __call__(self, array: pa.Array) -> NDArray[Any]:
        if not isinstance(array, pa.DictionaryArray):
            return self._function(get_storage(array))
        dictionary = array.dictionary
        is_cacheable = self._is_cacheable(dictionary)
        if len(dictionary) > len(array) * (_EXPECTED_REUSE_COUNT if is_cacheable else 1):
            return self._function(array.dictionary_decode())
        results = (
            self._get_cached_results(dictionary)
            if is_cacheable
            else self._compute_results(dictionary)
        )
        indices = view_values(array.indices)
        if array.null_count:
            indices = np.where(get_null_mask(array.indices), np.int64(-1), indices.astype(np.int64))
        return results.take(indices)

    def _is_cacheable(self, dictionary: pa.Array) -> bool:
        entry_bytes = dictionary.get_total_buffer_size() + _RESULT_BYTES * len(dictionary)
        share_bytes = _MAX_TOTAL_BYTES // (self._cache_count * _MAX_CACHED_DICTIONARIES)
        return is_bytes(dictionary.type) and entry_bytes <= min(_MAX_ENTRY_BYTES, share_bytes)

    def _get_cached_results(self, dictionary: pa.Array) -> NDArray[Any]:
        for cached_dictionary, results in self._cache.copy():  # Other threads may add to it.
            if cached_dictionary.equals(dictionary):
                return results
        results = self._compute_results(dictionary)
        self._cache.appendleft((dictionary, results))
        return results

    def _compute_results(self, dictionary: pa.Array) -> NDArray[Any]:
        """Return the results for `dictionary`, followed by a 0, which index -1 selects for null."""
        results = self._function(dictionary)
        return np.append(results, results.dtype.type(0))
