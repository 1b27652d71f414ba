"""Vectorized hashes. Users' splits and ids depend on them, so they must never change."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

_GOLDEN_INT = 0x9E3779B97F4A7C15
_GOLDEN = np.uint64(_GOLDEN_INT)
_WORD_MASK = 2**64 - 1
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def mix_bits(words: NDArray[Any]) -> NDArray[Any]:
    """Apply one step of SplitMix64, a bijection, to each uint64 in `words`."""
    words = np.asarray(words + _GOLDEN)
    words ^= words >> np.uint64(30)
    words *= np.uint64(0xBF58476D1CE4E5B9)
    words ^= words >> np.uint64(27)
    words *= np.uint64(0x94D049BB133111EB)
    words ^= words >> np.uint64(31)
    return words


def hash_strings(data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Hash each string as `mix_bits(length + sum(mix_bits(word[i] + i * GOLDEN)))`.

    The words are 8 bytes, little-endian, and the last is padded with zeros. Unlike a chained hash,
    a sum needs no loop over the words.
    """
    lengths = np.diff(offsets)
    padded = np.concatenate([data, np.zeros(8, np.uint8)])
    word_at_each_byte = np.ndarray(len(data) + 1, "<u8", padded, strides=(1,))
    if lengths.max(initial=0) <= 8:  # Codes and ids are often one word, and then need no sums.
        words = word_at_each_byte[offsets[:-1]] & _LOW_BYTES.take(lengths)
        return mix_bits(mix_bits(words) * (lengths > 0) + lengths.view(np.uint64))
    counts = (lengths + 7) >> 3
    ends = counts.cumsum()
    word_indices = np.arange(counts.sum()) - np.repeat(ends - counts, counts)
    words = word_at_each_byte[np.repeat(offsets[:-1], counts) + 8 * word_indices]
    words &= _LOW_BYTES[np.minimum(np.repeat(lengths, counts) - 8 * word_indices, 8)]
    sums = np.zeros(len(words) + 1, np.uint64)
    np.cumsum(mix_bits(words + word_indices.view(np.uint64) * _GOLDEN), out=sums[1:])
    return mix_bits(sums[ends] - sums[ends - counts] + lengths.view(np.uint64))


def hash_bytes(data: bytes) -> int:
    """Return what `hash_strings` gives for one string, without the cost of NumPy's calls."""
    total = len(data)
    for index, start in enumerate(range(0, len(data), 8)):
        total += _mix_word(int.from_bytes(data[start : start + 8], "little") + index * _GOLDEN_INT)
    return _mix_word(total)


def _mix_word(word: int) -> int:
    word = (word + _GOLDEN_INT) & _WORD_MASK
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD_MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD_MASK
    return word ^ word >> 31


def compute_digest(data: str | NDArray[Any]) -> str:
    """Return a short hexadecimal digest of a string or an integer array, for use in states."""
    raw = data.encode(errors="surrogatepass") if isinstance(data, str) else data.astype("<i8").data
    return hashlib.sha256(raw).hexdigest()[:16]
