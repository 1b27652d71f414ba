"""Assigns each row to the entry of a `Downsampler`'s rates that its value matches."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._order.sampling import Downsampler, SampleIndex
from .._utils.dictionary_arrays import decode_dictionary
from .._utils.errors import make_unknown_name_error
from .dataset import Dataset
from .filters.conditions import ConditionFilter
from .filters.literals import convert_literal
from .reading.batches import iter_batches


class RowClassifier:
    """Compares values exactly as `filters` does.

    Attributes:
        rates: The rate of each class from 1 on. Class 0 holds the rows that match no entry.
    """

    def __init__(self, dataset: Dataset, sampler: Downsampler) -> None:
        self._column = column = sampler.column
        if column not in dataset.names:
            raise make_unknown_name_error("row_sampler", column, dataset.names)
        data_type = dataset.get_type(column)
        # Sorted, so that the digest of the classes does not depend on the order of the mapping.
        values = sorted(sampler.rates, key=str)
        self.rates = [sampler.rates[value] for value in values]
        # One filter for each bit of the class, so that thousands of rates need only a few.
        values_by_bit = (
            [value for class_id, value in enumerate(values, 1) if class_id >> bit & 1]
            for bit in range(len(values).bit_length())
        )
        try:
            self._filters = [
                ConditionFilter([[(column, "in", bit_values)]], [column], dataset.get_type)
                for bit_values in values_by_bit
            ]
        except ValueError as error:
            raise ValueError(
                f"the keys of row_sampler's rates must be single values of the column {column!r}, "
                f"which is {data_type}, got {values!r:.200}"
            ) from error
        if not pa.types.is_null(data_type):
            _require_distinct(values, data_type)

    def classify(self, values: pa.Array) -> NDArray[np.unsignedinteger[Any]]:
        """Return the class of each of the column's `values`."""
        arrays = {self._column: decode_dictionary(values)}
        id_type = np.min_scalar_type(len(self.rates))
        class_ids = np.zeros(len(values), id_type)
        for bit, matcher in enumerate(self._filters):
            class_ids |= matcher.compute_mask(arrays, len(values)) * id_type.type(1 << bit)
        return class_ids


def read_sample_index(dataset: Dataset, sampler: Downsampler, seed: int) -> SampleIndex:
    """Read the column of `sampler` once, and return the index from which each epoch samples."""
    classifier, column = RowClassifier(dataset, sampler), sampler.column
    class_ids = (classifier.classify(arrays[column]) for arrays in iter_batches(dataset, [column]))
    return SampleIndex(class_ids, dataset.row_offsets, classifier.rates, seed)


def _require_distinct(values: list[Any], data_type: pa.DataType) -> None:
    """Raise `ValueError` if two of `values`, such as 1 and "1", match the same stored value."""
    first_indices: dict[Any, int] = {}
    for index, value in enumerate(values):
        is_null = value is None or not getattr(value, "is_valid", True)
        literal = None if is_null else convert_literal(value, data_type)
        first_index = first_indices.setdefault(literal if literal == literal else "NaN", index)
        if first_index != index:
            raise ValueError(
                f"the keys {values[first_index]!r} and {value!r} of row_sampler's rates are the "
                f"same {data_type} value; keep one of them"
            )
