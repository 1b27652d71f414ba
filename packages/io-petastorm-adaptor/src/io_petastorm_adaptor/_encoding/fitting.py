"""Fits the encodings of a dataset's columns concurrently, usually in one pass."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pyarrow as pa

from .._columns.arrays import get_list_lengths, get_list_levels
from .._columns.errors import map_columns
from .._columns.fields import find_path, get_field, get_field_type
from .._dataset.dataset import Dataset
from .._dataset.reading.batches import iter_batches
from .._utils.arrow_types import get_storage, is_bytes
from .._utils.threads import get_default_thread_count
from .fitted import ColumnEncoding, Fitter, name_column_in_errors
from .hashed import HashEncoding
from .values import get_value_kind

ColumnNames = tuple[str, ...]


def fit_columns(
    dataset: Dataset, fitters: Mapping[ColumnNames, Fitter]
) -> dict[str, ColumnEncoding]:
    """Feed each of `fitters` the values of its columns, and return each column's encoding."""
    groups = map_columns(lambda item: _ColumnGroup(dataset, *item), fitters.items())
    encodings: dict[str, ColumnEncoding] = {}
    while groups:
        encodings |= _run_pass(dataset, groups)
        groups = [group for group in groups if group.columns[0].name not in encodings]
    return encodings


def _run_pass(dataset: Dataset, groups: list["_ColumnGroup"]) -> dict[str, ColumnEncoding]:
    """Read the columns of `groups` once, and return the encodings that are then complete."""
    groups_to_read = [group for group in groups if group.needs_values]
    thread_count, is_stopped = get_default_thread_count(), Event()

    def feed_groups(assigned_groups: list[_ColumnGroup]) -> None:
        columns = [column for group in assigned_groups for column in group.columns]
        names = list(dict.fromkeys(column.path[0] for column in columns))
        text_names = [name for name in names if is_bytes(dataset.get_type(name))]
        for arrays in iter_batches(dataset, names, dictionaries=text_names):
            if is_stopped.is_set():
                return
            for group in assigned_groups:
                group.add(arrays)

    assignments = (groups_to_read[index::thread_count] for index in range(thread_count))
    with ThreadPoolExecutor(thread_count) as executor:
        try:
            list(executor.map(feed_groups, filter(None, assignments)))
            results = list(executor.map(_ColumnGroup.finish, groups))
        finally:
            is_stopped.set()  # After Ctrl-C or an error, the other threads stop reading.
    return {name: encoding for result in results for name, encoding in result.items()}


class _ColumnReader:
    """Extracts one column's items from each batch, and records the lengths of its lists."""

    def __init__(self, dataset: Dataset, name: str) -> None:
        self.name = name
        self.path = find_path("the encoder", name, dataset.names, dataset.get_type)
        data_type = get_field_type(dataset.get_type(self.path[0]), self.path[1:])
        self.declared_lengths, self.item_type = get_list_levels(data_type)
        self.value_kind = get_value_kind(self.item_type)
        self._extreme_lengths: list[set[int]] = [set() for _ in self.declared_lengths]

    def extract_items(self, arrays: Mapping[str, pa.Array]) -> pa.Array:
        array = get_field(arrays[self.path[0]], self.path[1:])
        for extremes in self._extreme_lengths:
            if len(lengths := get_list_lengths(array := get_storage(array))):
                extremes.update((int(lengths.min()), int(lengths.max())))
            array = array.flatten()
        return get_storage(array)

    def get_list_shape(self) -> tuple[int | None, ...]:
        """Return the length of the lists at each level of nesting, or None where it varies."""
        return tuple(
            declared or (min(extremes) if len(extremes) == 1 else None) or None
            for declared, extremes in zip(self.declared_lengths, self._extreme_lengths, strict=True)
        )


class _ColumnGroup:
    """The columns that share one `fitter`. One thread feeds them all."""

    def __init__(self, dataset: Dataset, names: ColumnNames, fitter: Fitter) -> None:
        self.columns = [_ColumnReader(dataset, name) for name in names]
        self._fitter, self._is_hashed = fitter, isinstance(fitter, HashEncoding)
        has_lists = any(column.declared_lengths for column in self.columns)
        self.needs_values = has_lists or not self._is_hashed
        if len({column.value_kind for column in self.columns} - {None}) > 1:
            types = {column.name: str(column.item_type) for column in self.columns}
            raise ValueError(
                f"columns that share an encoding must all hold text or all hold numbers, but their "
                f"types are {types}; convert them, or give each its own encoding"
            )
        for column in self.columns:
            with name_column_in_errors(column.name):
                fitter.add(pa.nulls(0, column.item_type))  # Raises for an unsupported type.

    def add(self, arrays: Mapping[str, pa.Array]) -> None:
        for column in self.columns:
            with name_column_in_errors(column.name):
                self._fitter.add(column.extract_items(arrays))

    def finish(self) -> dict[str, ColumnEncoding]:
        """Return the encoding of each column, or of none if the fitter needs another pass."""
        with name_column_in_errors(self.columns[0].name):
            fitted = self._fitter.finish()
        if fitted is None:
            return {}
        return {
            column.name: ColumnEncoding(
                fitted, column.get_list_shape(), column.value_kind if self._is_hashed else None
            )
            for column in self.columns
        }
