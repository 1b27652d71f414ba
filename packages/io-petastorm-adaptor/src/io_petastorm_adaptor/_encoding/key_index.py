"""Vectorized lookup of values among millions of keys."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .._columns.arrays import get_null_mask, view_values
from .values import hash_keys, take_values

_MAX_ARROW_KEY_COUNT = 4096
_SLOTS_PER_KEY = 4  # Most lookups then end at their first slot.


class KeyIndex:
    """A thread-safe index of distinct `keys`, in the form that `to_keys` returns.

    A key is always found. A large index compares only 64-bit hashes, so among ten million keys, an
    unknown string is mistaken for a key with a probability of 1 in 2 * 10**12. Comparing the
    strings too would nearly double the time.
    """

    def __init__(self, keys: pa.Array) -> None:
        self._keys = keys

    def find(self, queries: pa.Array) -> NDArray[np.int64]:
        """Return the 1-based position of each of `queries`, or 0 if it is null or unknown."""
        # Arrow is faster for each value, but builds its table of the keys again in every call.
        if len(self._keys) <= max(len(queries) // 4, _MAX_ARROW_KEY_COUNT):
            return self._find_with_arrow(queries)
        positions = self._table.find(hash_keys(queries))
        if queries.null_count:
            positions[get_null_mask(queries)] = 0
        if len(self._table.ambiguous_positions):
            rows = np.flatnonzero(np.isin(positions, self._table.ambiguous_positions))
            positions[rows] = self._find_with_arrow(take_values(queries, rows)) if len(rows) else 0
        return positions

    def _find_with_arrow(self, queries: pa.Array) -> NDArray[np.int64]:
        if not len(queries):  # A loader checks each column's type with an empty array.
            return np.empty(0, np.int64)
        found = pc.index_in(queries, self._keys)
        positions = view_values(found).astype(np.int64) + 1
        if found.null_count:
            positions[get_null_mask(found)] = 0
        return positions

    @cached_property
    def _table(self) -> "_HashTable":
        return _HashTable(hash_keys(self._keys))


class _HashTable:
    """A hash table with linear probing, which advances all unresolved probes together.

    A slot holds a 1-based position, or 0 if it is free.

    Attributes:
        ambiguous_positions: The positions that `find` returns for hashes that several keys share.
    """

    def __init__(self, hashes: NDArray[np.uint64]) -> None:
        self._hashes = np.append(np.uint64(0), hashes)
        self._slots = slots = np.zeros(_SLOTS_PER_KEY * len(hashes), np.int32)
        positions, slot_indices = (
            np.arange(1, len(hashes) + 1, dtype=np.int32),
            self._get_home_slots(hashes),
        )
        while len(positions):
            is_free = slots[slot_indices] == 0
            slots[slot_indices[is_free]] = positions[is_free]  # One of any colliding keys wins.
            unresolved = slots[slot_indices] != positions
            positions, slot_indices = (
                positions[unresolved],
                (slot_indices[unresolved] + 1) % len(slots),
            )
        found = self.find(hashes)
        self.ambiguous_positions = found[found != np.arange(1, len(hashes) + 1)]

    def find(self, hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        slot_indices = self._get_home_slots(hashes)
        positions = self._slots.take(slot_indices).astype(np.int64)
        rows = np.flatnonzero((self._hashes.take(positions) != hashes) & (positions > 0))
        slot_indices, hashes = slot_indices[rows], hashes[rows]
        while len(rows):
            slot_indices += 1
            positions[rows] = found = self._slots.take(slot_indices, mode="wrap")
            unresolved = np.flatnonzero((self._hashes.take(found) != hashes) & (found > 0))
            rows, slot_indices, hashes = (
                rows[unresolved],
                slot_indices[unresolved],
                hashes[unresolved],
            )
        return positions

    def _get_home_slots(self, hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        half_width = np.uint64(32)  # Scaling the upper half is faster than a modulo.
        return ((hashes >> half_width) * np.uint64(len(self._slots)) >> half_width).view(np.int64)
