"""A sketch of under 2 KB that identifies a set of file names within a larger set.

The sketch is an invertible Bloom filter: each name's hash is XORed into a few cells. XORing in the
names of a candidate set leaves only the symmetric difference, of which up to about 200 names can
be decoded one by one. A close candidate, such as the oldest files, therefore works at any size.
Candidates only affect whether the set is found: a result always matches the sketch exactly.
"""

import base64
import hashlib
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

# Saved sketches depend on these, so they must never change.
_TABLE_COUNT = 4
_CELLS_PER_TABLE = 72
_KEY_BYTES = 6


def create_sketch(names: Sequence[str]) -> str:
    """Return the sketch of `names` as Base64 text."""
    cells = _compute_cells(_hash_names(names)).astype("<u8").view(np.uint8).reshape(-1, 8)
    return base64.b64encode(zlib.compress(cells[:, :_KEY_BYTES].tobytes())).decode()


def find_sketched_names(
    sketch: str, name_count: int, names: Sequence[str], modification_times: Sequence[float]
) -> NDArray[np.bool_] | None:
    """Return a mask of the `name_count` sketched names in `names`, or None if one is not found."""
    stored = np.frombuffer(zlib.decompress(base64.b64decode(sketch)), np.uint8)
    cells = np.pad(stored.reshape(-1, _KEY_BYTES), [(0, 0), (0, 8 - _KEY_BYTES)]).view("<u8")[:, 0]
    keys = _hash_names(names)
    indices = {key: index for index, key in enumerate(keys.tolist())}
    # No sketched name has an empty cell.
    may_be_sketched = (cells[_get_cell_indices(keys)] != 0).all(axis=1)
    for candidate in iter_candidate_sets(name_count, modification_times):
        mask: NDArray[np.bool_] = candidate & may_be_sketched
        difference = cells ^ _compute_cells(keys[mask])
        # A valid sketch needs at most one step for each cell.
        for _ in range(len(difference)):
            index = next((indices[key] for key in difference.tolist() if key in indices), None)
            if index is None:
                break
            mask[index] ^= True
            difference[_get_cell_indices(keys[index : index + 1])] ^= keys[index]
        if not difference.any():
            return mask
    return None


def iter_candidate_sets(
    file_count: int, modification_times: Sequence[float]
) -> Iterator[NDArray[np.bool_]]:
    """Yield masks of the oldest `file_count` files, of the first `file_count`, and of all."""
    indices = np.arange(len(modification_times))
    yield np.isin(indices, np.argsort(modification_times, kind="stable")[:file_count])
    yield indices < file_count
    yield indices >= 0


def _hash_names(names: Sequence[str]) -> NDArray[np.uint64]:
    digests = (hashlib.sha256(name.encode(errors="surrogatepass")).digest() for name in names)
    return np.array([int.from_bytes(d[:_KEY_BYTES], "little") for d in digests], np.uint64)


def _get_cell_indices(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Return, for each key, the index of one cell in each table."""
    tables = np.arange(_TABLE_COUNT)
    offsets = keys.astype(np.int64)[:, None] // _CELLS_PER_TABLE**tables % _CELLS_PER_TABLE
    return offsets + tables * _CELLS_PER_TABLE


def _compute_cells(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    cells = np.zeros(_TABLE_COUNT * _CELLS_PER_TABLE, np.uint64)
    np.bitwise_xor.at(cells, _get_cell_indices(keys), keys[:, None])
    return cells
