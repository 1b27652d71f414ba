"""The size estimates that a shuffled order is planned from.

Saved states depend on every constant and formula in this module, so none may change. A better
estimate needs a new order format. Memory limits that may be tuned are in `_execution`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from .._utils.arrow_types import Leaf, get_storage, is_bytes, normalize_type

TEXT_SAMPLE_ROWS = 32  # From the first non-empty row group that has the column.
SLICE_BYTES = 16 << 10
_UNRECORDED_SLICE_BYTES = 64 << 10
_MIN_ROW_BYTES = 8  # Otherwise a window's permutation would be larger than its rows.
_MIN_BAND_BYTES = 384 << 20
_OFFSET_BYTES = 8
_PAGE_BYTES = 320 << 10


class Sizing(NamedTuple):
    """The estimates that follow from a loader's column options.

    A resumed run keeps the `Sizing` of its state, so that adding an entry, or an option such as
    `fill_nulls`, does not change its order.

    Attributes:
        columns: The columns whose footer sizes count, or None for all.
        row_bytes: A lower bound on the size of a decoded row.
        leaf_count: The number of Parquet leaf columns that are read.
        max_band_row_groups: The maximum number of row groups in a band.
        slice_bytes: The minimum size, per leaf column, of a window's slice of a stratum. The
            default applies to states that do not record it.
    """

    columns: list[str] | None
    row_bytes: int
    leaf_count: int
    max_band_row_groups: int
    slice_bytes: int = _UNRECORDED_SLICE_BYTES

    def to_dict(self) -> dict[str, Any]:
        return {
            "columns": self.columns,
            "row_bytes": self.row_bytes,
            "stored_columns": self.leaf_count,
            "band_groups": self.max_band_row_groups,
            "piece_bytes": self.slice_bytes,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Sizing":
        return cls(
            stored["columns"],
            stored["row_bytes"],
            stored["stored_columns"],
            stored["band_groups"],
            stored.get("piece_bytes", _UNRECORDED_SLICE_BYTES),
        )


class ChunkSizes(NamedTuple):
    """A column chunk's sizes, as its footer records them. `dictionary_bytes` is compressed."""

    uncompressed_bytes: int
    compressed_bytes: int
    dictionary_bytes: int


def get_value_bytes(data_type: pa.DataType) -> int:
    """Return the size of one value of `data_type`, or 0 if it varies."""
    data_type = normalize_type(data_type)
    if is_bytes(data_type) or pa.types.is_null(data_type):
        return 0
    return max(1, int(data_type.bit_width) // 8)


def estimate_fixed_row_bytes(leaf: Leaf) -> int:
    """Return the decoded bytes per row that follow from the type of `leaf` alone."""
    return _OFFSET_BYTES if leaf.is_repeated else get_value_bytes(leaf.type)


def estimate_variable_bytes(leaf: Leaf, chunks: Sequence[pq.ColumnChunkMetaData]) -> int:
    """Return the decoded bytes of a list or text `leaf` beyond `estimate_fixed_row_bytes`."""
    value_count = int(sum(chunk.num_values for chunk in chunks))
    if value_bytes := get_value_bytes(leaf.type):
        return value_count * value_bytes
    return value_count * _OFFSET_BYTES + int(sum(c.total_uncompressed_size for c in chunks))


def estimate_text_bytes(sample: pa.Array) -> int:
    """Return the mean size of a value in `sample`, the first `TEXT_SAMPLE_ROWS` rows of a column.

    Footers give the dictionary-encoded size of text, which may be far below the decoded size.
    """
    values = get_storage(sample).cast(pa.large_binary()).drop_null().to_pylist()
    return sum(map(len, values)) // max(1, len(sample))


def estimate_row_group_bytes(
    row_counts: NDArray[np.int64], footer_row_bytes: NDArray[np.int64], row_bytes: int
) -> NDArray[np.int64]:
    """Return each row group's decoded size, from the larger of the two estimates per row."""
    return row_counts * np.maximum(footer_row_bytes, max(row_bytes, _MIN_ROW_BYTES))


def estimate_reader_bytes(chunks: Iterable[ChunkSizes]) -> int:
    """Return the memory of an open row group reader: the dictionaries, and a page or two."""
    total_bytes = 0
    for uncompressed_bytes, compressed_bytes, dictionary_bytes in chunks:
        decoded_dictionary_bytes = dictionary_bytes * uncompressed_bytes // max(1, compressed_bytes)
        total_bytes += 2 * max(0, decoded_dictionary_bytes)
        total_bytes += min(2 * uncompressed_bytes, _PAGE_BYTES)
    return total_bytes


def compute_max_band_row_groups(open_row_group_bytes: int, shuffle_bytes: int) -> int:
    """Return how many row groups a band may have if each takes `open_row_group_bytes`."""
    return max(1, max(_MIN_BAND_BYTES, 4 * shuffle_bytes) // max(1, open_row_group_bytes))
