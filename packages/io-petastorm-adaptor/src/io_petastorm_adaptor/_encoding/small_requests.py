"""Encodes the few values of a serving request one at a time.

A vectorized lookup or hash has a fixed cost that exceeds all other work on a small request. Loaders
do not use the lookup's dict, which takes several times the memory of its vocabulary.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._utils.hashing import hash_bytes
from .fitted import ColumnEncoding
from .hashed import HashEncoding
from .vocabulary import VocabularyEncoding

_MAX_VALUE_COUNT = 64
_MAX_HASHED_BYTES = 256  # Including offsets. Beyond this, the vectorized hash is faster.
_MAX_VOCABULARY_SIZE = 1 << 20
_STRING_TYPES = pa.string(), pa.large_string()
# For a vocabulary's type, the types whose Python values are equal exactly if their categories are.
_COMPARABLE_TYPES = {pa.large_string(): _STRING_TYPES, pa.int64(): (pa.int64(),)}


def adapt_to_small_requests(encoding: ColumnEncoding) -> ColumnEncoding:
    """Return an encoding with the results of `encoding`, and less overhead per call if possible."""
    fitted = encoding.fitted
    if isinstance(fitted, VocabularyEncoding) and len(fitted.values) <= _MAX_VOCABULARY_SIZE:
        return _DictLookup(fitted, encoding.list_shape)
    if isinstance(fitted, HashEncoding) and encoding.value_kind != "numbers":
        return _ScalarHash(
            fitted, encoding.list_shape, encoding.value_kind, is_fitted=encoding.is_fitted
        )
    return encoding


class _DictLookup(ColumnEncoding):
    def __init__(self, vocabulary: VocabularyEncoding, list_shape: tuple[int | None, ...]) -> None:
        super().__init__(vocabulary, list_shape)
        self._vocabulary = vocabulary
        self._comparable_types = _COMPARABLE_TYPES.get(vocabulary.values.type, ())

    def __call__(self, values: pa.Array) -> NDArray[Any]:
        if not (0 < len(values) <= _MAX_VALUE_COUNT and values.type in self._comparable_types):
            return super().__call__(values)
        id_by_value = self._vocabulary.id_by_value
        return np.array([id_by_value.get(value, 0) for value in values.to_pylist()], np.int64)


class _ScalarHash(ColumnEncoding):
    def __call__(self, values: pa.Array) -> NDArray[Any]:
        if values.type not in _STRING_TYPES or values.get_total_buffer_size() > _MAX_HASHED_BYTES:
            return super().__call__(values)
        texts, size = values.to_pylist(), self.fitted.settings.size
        return np.array(
            [0 if x is None else hash_bytes(x.encode()) % size for x in texts], np.int64
        )
