"""Reads the minimum and maximum values that footers record."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..._utils.arrow_types import is_bytes, normalize_type
from ..._utils.buffers import to_arrow_array


class Bounds(NamedTuple):
    """The statistics of one column in each of several row groups. NaN may lie outside the bounds.

    Attributes:
        low: A lower bound, or null if it is unknown.
        high: An upper bound, or null where `low` is.
        may_have_nulls: Whether the row group may contain a null.
        may_have_values: Whether it may contain a value that is not null.
    """

    low: pa.Array
    high: pa.Array
    may_have_nulls: list[bool]
    may_have_values: list[bool]


def is_numeric(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is an integer, float or time type with numbers as bounds."""
    return (
        pa.types.is_integer(data_type)
        or data_type in (pa.float32(), pa.float64())
        or (pa.types.is_temporal(data_type) and data_type != pa.date64())
    )


def get_raw_bounds(
    statistics: pq.Statistics | None, data_type: pa.DataType
) -> tuple[Any, Any] | None:
    """Return a column chunk's minimum and maximum, with times as ticks and text as bytes."""
    if statistics is None or not statistics.has_min_max:
        return None
    if pa.types.is_unsigned_integer(data_type) or pa.types.is_decimal(data_type):
        return statistics.min, statistics.max
    low, high = statistics.min_raw, statistics.max_raw
    return (low, high) if low is not None and low <= high else None  # Old writers record NaN.


def convert_raw_bounds(values: Sequence[Any], data_type: pa.DataType) -> pa.Array:
    """Convert `values`, each from `get_raw_bounds` or None, to an array of `data_type`."""
    data_type = normalize_type(data_type)
    if is_bytes(data_type):
        return pa.array(values, pa.binary()).cast(data_type)
    if is_numeric(data_type) and None not in values:  # `pa.array` would import pandas.
        code = (
            "f"
            if pa.types.is_floating(data_type)
            else "iu"[pa.types.is_unsigned_integer(data_type)]
        )
        return to_arrow_array(np.array(values, f"{code}{data_type.bit_width // 8}")).view(data_type)
    return pa.array(values, data_type)


def get_stored_bounds(chunks: Sequence[pq.ColumnChunkMetaData], data_type: pa.DataType) -> Bounds:
    """Return the bounds of `chunks`, which have the stored type `data_type`."""
    statistics = [chunk.statistics for chunk in chunks]
    data_type = normalize_type(data_type)
    is_ordered = (
        is_numeric(data_type)
        or is_bytes(data_type)
        or pa.types.is_decimal(data_type)
        or data_type == pa.bool_()
    )
    pairs = [
        (is_ordered and get_raw_bounds(item, data_type)) or (None, None) for item in statistics
    ]
    null_counts = [None if item is None else item.null_count for item in statistics]
    return Bounds(
        convert_raw_bounds([low for low, _ in pairs], data_type),
        convert_raw_bounds([high for _, high in pairs], data_type),
        [count != 0 for count in null_counts],
        [count != chunk.num_values for count, chunk in zip(null_counts, chunks, strict=True)],
    )
