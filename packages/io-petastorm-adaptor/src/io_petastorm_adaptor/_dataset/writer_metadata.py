"""Parses the key-value metadata that pandas and Hugging Face's datasets write to a footer.

A malformed entry is ignored, as the columns do not depend on it.
"""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._utils.buffers import to_arrow_array

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


class RangeIndex(NamedTuple):
    """A named pandas index of evenly spaced integers, which pandas does not store as a column."""

    name: str
    start: int
    step: int

    def append_to(self, batch: pa.RecordBatch, positions: NDArray[np.int64]) -> pa.RecordBatch:
        """Return `batch` with this index as a column, given its rows' `positions` in the file."""
        values = to_arrow_array(self.start + self.step * positions)
        return pa.record_batch([*batch.columns, values], [*batch.schema.names, self.name])


def find_range_index(key_values: Mapping[bytes, bytes], row_count: int) -> RangeIndex | None:
    """Return the named range index in `key_values`, if there is one.

    Like pandas, ignore a range without `row_count` items: the rows were filtered afterwards.
    """
    with suppress(*_MALFORMED):
        (index,) = json.loads(key_values[b"pandas"])["index_columns"]
        values = range(index["start"], index["stop"], index["step"])
        if index["kind"] == "range" and index["name"] is not None and len(values) == row_count:
            return RangeIndex(str(index["name"]), values.start, values.step)
    return None


def find_features(key_values: Mapping[bytes, bytes]) -> dict[tuple[str, ...], dict[str, Any]]:
    """Return the leaf features that Hugging Face's datasets declares, by their paths.

    A path is a column's name and then those of struct fields. Lists add nothing to it.
    """
    with suppress(*_MALFORMED):
        return dict(_iter_features(json.loads(key_values[b"huggingface"])["info"]["features"], ()))
    return {}


def find_json_paths(key_values: Mapping[bytes, bytes]) -> list[Sequence[str]]:
    """Return the paths of the `Json` features, which datasets parses when it reads a row."""
    features = find_features(key_values).items()
    return [path for path, f in features if f["_type"] == "Json" and f.get("decode", True)]


def compute_features_checksum(key_values: Mapping[bytes, bytes]) -> int | None:
    return zlib.crc32(key_values[b"huggingface"]) if b"huggingface" in key_values else None


def _iter_features(feature: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(feature, list):
        yield from _iter_features(feature[0], path)
    elif not isinstance(feature.get("_type"), str):
        for name, field in feature.items():
            yield from _iter_features(field, (*path, name))
    elif "feature" in feature:
        yield from _iter_features(feature["feature"], path)
    else:
        yield path, feature
