"""Decoding of Arrow dictionary arrays."""

import pyarrow as pa
import pyarrow.compute as pc

from .arrow_types import is_bytes

_MAX_EXCESS_BYTES = 16 << 20


def decode_dictionary(array: pa.Array) -> pa.Array:
    """Return the values of a dictionary array, and any other array unchanged.

    For strings, Arrow reserves the dictionary's mean length for every row: 256 GB for a million
    empty strings and one of 512 KB. Unused null entries lower that mean to the rows' own.
    """
    if not pa.types.is_dictionary(array.type):
        return array
    dictionary = array.dictionary
    if is_bytes(dictionary.type):
        reserved_bytes = len(array) * dictionary.nbytes // max(1, len(dictionary))
        if reserved_bytes > _MAX_EXCESS_BYTES:
            needed_bytes = pc.sum(pc.binary_length(dictionary).take(array.indices)).as_py() or 1
            if reserved_bytes > 2 * needed_bytes + _MAX_EXCESS_BYTES:
                null_count = min(len(array), len(dictionary) * reserved_bytes // needed_bytes)
                dictionary = pa.concat_arrays([dictionary, pa.nulls(null_count, dictionary.type)])
    return dictionary.take(array.indices)
