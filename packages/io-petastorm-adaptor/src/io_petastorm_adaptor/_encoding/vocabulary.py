"""`Vocabulary`: ids from a list of the fitted values."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .._columns.arrays import view_bytes, view_values
from .._utils.arrow_types import get_storage, normalize_type
from .._utils.buffers import to_arrow_array
from .._utils.checks import validate_integer
from .fitted import FittedEncoding, Fitter, differs_in_kind
from .key_index import KeyIndex
from .values import ValueKind, concat_categories, is_text, take_values, to_categories, to_keys

_MIN_MERGE_BYTES = 8 << 20
_ARRAY_OVERHEAD_BYTES = 1024
_TYPE_BY_STORED_NAME = {
    "text": pa.large_string(),
    "hex": pa.large_binary(),
    "int64": pa.int64(),
    "uint64": pa.uint64(),
    "float64": pa.float64(),
}
_IDENTITY = re.compile(r"Vocabulary of ([\d,]+) values")


@dataclass(frozen=True)
class Vocabulary:
    """Encodes values as int64 ids 1, 2, ... by descending count, with ties ordered by value.

    Null, rare and unseen values are 0.

    Attributes:
        min_count: A value that occurs less often in the fitted rows is rare.
        max_size: The maximum number of ids, including 0. The values beyond it are rare.
    """

    min_count: int = 1
    max_size: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_count", validate_integer("min_count", self.min_count, 1))
        if self.max_size is not None:
            object.__setattr__(self, "max_size", validate_integer("max_size", self.max_size, 1))

    def _to_dict(self) -> dict[str, Any]:
        return {"min_count": self.min_count, "max_size": self.max_size}

    def _create_fitter(self) -> Fitter:
        return _VocabularyFitter(self)

    def _restore(self, parameters: dict[str, Any]) -> FittedEncoding:
        type_name, values = parameters["kind"], parameters["values"]
        values = list(map(bytes.fromhex, values)) if type_name == "hex" else values
        return VocabularyEncoding(self, pa.array(values, _TYPE_BY_STORED_NAME[type_name]))


class VocabularyEncoding(FittedEncoding):
    """Maps each of `values` to its 1-based position. Their type is in `_TYPE_BY_STORED_NAME`."""

    is_categorical = True

    def __init__(self, settings: Vocabulary, values: pa.Array) -> None:
        super().__init__(settings)
        self.values, self.size = values, len(values) + 1
        self._keys = to_keys(to_categories(values))
        self._value_kind: ValueKind = "text" if is_text(values.type) else "numbers"
        self._index = KeyIndex(self._keys)

    @cached_property
    def id_by_value(self) -> dict[Any, int]:
        return {value: index for index, value in enumerate(self.values.to_pylist(), 1)}

    def create_updater(self) -> Fitter:
        """Return a fitter whose result is this vocabulary, followed by the new values."""
        return _VocabularyFitter(self.settings, self)

    def encode(self, values: pa.Array) -> NDArray[np.int64]:
        keys = to_keys(to_categories(values))
        if keys.type == self._keys.type:
            return self._index.find(keys)
        if len(self._keys) and differs_in_kind(values, self._value_kind):
            raise ValueError(
                f"its type is {values.type}, but its vocabulary holds {self._value_kind}, so no "
                "value would be found; convert the column, or fit the encoder again"
            )
        return np.zeros(len(values), np.int64)

    @cached_property
    def identity(self) -> str:
        return _describe_keys(self._keys)

    def extends(self, identity: str) -> bool:
        match = _IDENTITY.match(identity)
        if match is None:
            return False
        value_count = int(match[1].replace(",", ""))
        return value_count == 0 or _describe_keys(self._keys[:value_count]) == identity

    def to_dict(self) -> dict[str, Any]:
        type_name = {value: key for key, value in _TYPE_BY_STORED_NAME.items()}[self.values.type]
        values = self.values.to_numpy(zero_copy_only=False).tolist()
        values = list(map(bytes.hex, values)) if type_name == "hex" else values
        return {"kind": type_name, "values": values}


def _describe_keys(keys: pa.Array) -> str:
    digest = hashlib.sha256()
    for buffer in view_bytes(keys) if is_text(keys.type) else [view_values(keys)]:
        digest.update(buffer.data)
    return f"Vocabulary of {len(keys):,} values ({digest.hexdigest()[:16]})"


class _VocabularyFitter:
    """Counts the values that `base` lacks.

    Values are buffered until they outweigh the distinct ones so far, so merging takes linear time.
    """

    def __init__(self, settings: Vocabulary, base: VocabularyEncoding | None = None) -> None:
        self._settings, self._base = settings, base
        self._values: list[pa.Array] = []
        self._counts: list[NDArray[Any]] = []
        self._bytes_until_merge = _MIN_MERGE_BYTES
        self._text_types: set[pa.DataType] = set()
        if base is not None and len(base.values):
            self._record_type(base.values.type)

    def add(self, values: pa.Array) -> None:
        self._record_type(values.type)
        counts = np.ones(len(values), np.int64)
        if isinstance(values, pa.DictionaryArray):
            counts = np.bincount(view_values(values.indices.drop_null()), minlength=1)
            used_indices = np.flatnonzero(counts)
            values, counts = take_values(values.dictionary, used_indices), counts[used_indices]
        if self._base is not None:
            new_indices = np.flatnonzero(self._base.encode(get_storage(values)) == 0)
            values, counts = take_values(values, new_indices), counts[new_indices]
        categories = to_categories(values)
        if categories.null_count:
            counts = counts[view_values(categories.is_valid())]
            categories = categories.drop_null()
        self._values.append(categories)
        self._counts.append(counts)
        self._bytes_until_merge -= categories.nbytes + _ARRAY_OVERHEAD_BYTES
        if self._bytes_until_merge < 0:
            self._merge()

    def finish(self) -> FittedEncoding:
        self._merge()
        frequent_indices = np.flatnonzero(self._counts[0] >= self._settings.min_count)
        values = take_values(self._values[0], frequent_indices)
        counts = to_arrow_array(self._counts[0][frequent_indices])
        table = pa.record_batch([counts, values], ["count", "value"])
        values = values.take(
            pc.sort_indices(table, [("count", "descending"), ("value", "ascending")])
        )
        if self._base is not None:
            values = concat_categories([to_categories(self._base.values), values])
        if self._settings.max_size is not None:
            values = values[: self._settings.max_size - 1]
        is_string = is_text(values.type) and self._text_types <= {pa.string(), pa.large_string()}
        values = values.cast(pa.large_string()) if is_string else values
        return VocabularyEncoding(self._settings, values)

    def _record_type(self, data_type: pa.DataType) -> None:
        if is_text(data_type):
            self._text_types.add(normalize_type(data_type))

    def _merge(self) -> None:
        values, counts = concat_categories(self._values), np.concatenate(self._counts)
        self._values, self._counts = [], []  # Frees the buffered arrays before the next allocation.
        encoded = values.dictionary_encode()
        totals = np.bincount(view_values(encoded.indices), counts).astype(np.int64)
        self._values, self._counts = [encoded.dictionary], [totals]
        self._bytes_until_merge = max(_MIN_MERGE_BYTES, encoded.dictionary.nbytes)
