"""Stable splits of a dataset by the hash of a key."""

import zlib
from dataclasses import astuple, dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..._sources.hive import is_integer
from ..._utils.arrow_types import get_storage, get_storage_type, is_bytes
from ..._utils.hashing import mix_bits


@dataclass(frozen=True)
class HashSplit:
    """Selects the rows whose key hashes to a number in `[start, stop)`.

    The number lies in [0, 1) and depends only on the key's value and the seed. Rows with equal keys
    therefore stay together, and keep their split when the data grows, moves or is rewritten.
    `~split` selects all other rows, for k-fold validation.

    Attributes:
        key: A column of integers, strings or bytes. Null hashes like 0 or the empty string.
        start: The lower bound: 0 for the first split, else the `stop` of the previous one.
        stop: The exclusive upper bound, at most 1.
        seed: Selects an independent split.
        as_text: True hashes integers as their digits. False hashes a string of digits as that
            integer. Needed only for `name=value` directories with both integer and text values.

    Examples:
        >>> train, valid = HashSplit("user", 0, 0.9), HashSplit("user", 0.9, 1)
        >>> fold = HashSplit("user", 0.2, 0.4)
        >>> train, valid = ~fold, fold
    """

    key: str
    start: float
    stop: float
    seed: int = 0
    as_text: bool | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.stop <= 1:
            raise ValueError(f"a split needs 0 <= start < stop <= 1, not {self.start}, {self.stop}")

    def __invert__(self) -> "HashSplit":
        """Return the split that selects exactly the other rows."""
        split_class = HashSplit if isinstance(self, _ComplementSplit) else _ComplementSplit
        return split_class(*astuple(self))


class _ComplementSplit(HashSplit):
    def __repr__(self) -> str:
        return f"~{~self!r}"


def check_key_type(split: HashSplit, data_type: pa.DataType) -> None:
    data_type = get_storage_type(data_type)
    if not (
        pa.types.is_integer(data_type)
        or is_bytes(data_type)
        or pa.types.is_fixed_size_binary(data_type)
    ):
        raise ValueError(
            f"the split's key {split.key!r} is {data_type}; use integers, strings or bytes"
        )


def resolve_partition_hashing(split: HashSplit, texts: pa.Array) -> HashSplit:
    """Return `split` with `as_text` set for a partition's `texts`: False if all are integers."""
    if split.as_text is not None:
        return split
    examples = {is_integer(text): text for text in texts.drop_null().unique().to_pylist()}
    if len(examples) > 1:
        raise ValueError(
            f"the split's key has integers and text in its directories, such as {split.key}="
            f"{examples[True]} and {split.key}={examples[False]}, and the two hash differently. "
            "To keep the split that the integers had alone, give HashSplit as_text=False; to keep "
            "one that was made with both, as_text=True"
        )
    return replace(split, as_text=False in examples)


def compute_split_mask(split: HashSplit, keys: pa.Array) -> NDArray[np.bool_]:
    # Users' splits depend on this hash, so it must never change.
    """Return which of `keys` belong to `split`."""
    keys = get_storage(keys)
    if pa.types.is_integer(keys.type) and not split.as_text:
        words = keys.fill_null(0).to_numpy().astype(np.uint64)
    else:
        keys = keys.cast(pa.string()) if pa.types.is_integer(keys.type) else keys
        encoded = keys.cast(pa.large_binary()).fill_null(b"").dictionary_encode()
        distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
        to_word = _parse_or_hash_key if split.as_text is False else zlib.crc32
        words = np.fromiter(map(to_word, distinct), np.uint64)[encoded.indices.to_numpy()]
    salt = mix_bits(np.array([split.seed % 2**64], np.uint64))
    fractions = (mix_bits(words ^ salt) >> np.uint64(11)) / 2.0**53
    is_in_range = (split.start <= fractions) & (fractions < split.stop)
    return np.asarray(~is_in_range if isinstance(split, _ComplementSplit) else is_in_range)


def _parse_or_hash_key(key: bytes) -> int:
    return int(key) % 2**64 if is_integer(key.decode("latin-1")) else zlib.crc32(key)
