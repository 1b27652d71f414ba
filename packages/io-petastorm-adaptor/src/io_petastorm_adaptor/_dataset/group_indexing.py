"""Reads the `group_by` and time columns once, and finds the groups and the gaps in them."""

import datetime
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .._order.groups import GroupedIndex, GroupIndex, SlidingWindow, SlidingWindowIndex
from .._utils.arrow_types import get_storage_type
from .._utils.dictionary_arrays import decode_dictionary
from .._utils.errors import make_unknown_name_error
from .dataset import Dataset
from .filters.literals import convert_literal, get_tick_nanoseconds, to_comparable
from .reading.batches import iter_batches


def read_group_index(
    dataset: Dataset, group_by: str, sliding_window: SlidingWindow | None, time_unit: str
) -> GroupedIndex:
    """Return the index of the groups in `dataset`, or of their sliding windows.

    Raises:
        ValueError: If the rows of a key are not consecutive, times decrease within a group, or a
            window would continue in a file that need not hold the next rows.
    """
    time_column = sliding_window.time_column if sliding_window else None
    names = list(dict.fromkeys(filter(None, [group_by, time_column])))
    groups = _GroupFinder(dataset, names)
    gaps = None
    if sliding_window and time_column:
        gaps = _GapFinder(dataset, names, sliding_window.max_gap, time_unit)
    offset = 0
    for arrays in iter_batches(dataset, names):
        group_starts = groups.add_keys(decode_dictionary(arrays[group_by]), offset)
        if gaps:
            gaps.add_times(decode_dictionary(arrays[names[-1]]), offset, group_starts)
        offset += len(arrays[group_by])
    group_offsets = np.append(groups.check_starts(), offset)
    if sliding_window is None:
        return GroupIndex(dataset.row_offsets, group_offsets)
    if time_column is None and sliding_window.length > 1:
        _check_file_order(dataset, group_offsets)
    gap_offsets = _concatenate(gaps.offsets if gaps else ())
    return SlidingWindowIndex(dataset.row_offsets, group_offsets, gap_offsets, sliding_window)


def _check_file_order(dataset: Dataset, group_offsets: NDArray[np.int64]) -> None:
    """Raise `ValueError` if a group spans two files whose paths do not give the order of its rows.

    The files of a Delta or Iceberg table have random names, and `month=10` sorts before `month=2`.
    """
    row_groups = np.flatnonzero(np.diff(dataset.file_indices)) + 1  # Each is the first of a file.
    row_groups = row_groups[~np.isin(dataset.row_offsets[row_groups], group_offsets)]
    partitions = [array.to_pylist() for array in dataset.partitions.values()]
    for index in row_groups.tolist():
        file_indices = dataset.file_indices[index - 1 : index + 1].tolist()
        first, second = ([(x[i] is None, x[i]) for x in partitions] for i in file_indices)
        if first > second or (first == second and dataset.has_random_file_names):
            paths = " and ".join(dataset.files[i].path for i in file_indices)
            raise ValueError(
                f"sliding_window has no time_column, but a group spans {paths}, whose paths do not "
                "give the order of its rows; pass SlidingWindow(..., time_column=NAME), which "
                "verifies that order, or store each group in one file"
            )


class _GroupFinder:
    """Finds runs of equal keys in the column `sort_columns[0]`. Null is a key like any other."""

    def __init__(self, dataset: Dataset, sort_columns: list[str]) -> None:
        self._dataset, self._sort_columns, name = dataset, sort_columns, sort_columns[0]
        if name not in dataset.names:
            raise make_unknown_name_error("group_by", name, dataset.names)
        data_type = dataset.get_type(name)
        try:
            _normalize_keys(pa.nulls(0, data_type))
        except TypeError:
            raise ValueError(
                f"group_by needs a column of single values, but {name!r} is {data_type}"
            ) from None
        self._starts: list[NDArray[np.int64]] = []
        self._keys: list[pa.Array] = []  # The key of each run.
        self._last_key: pa.Array | None = None
        self._run_count = self._checked_count = 0

    def add_keys(self, keys: pa.Array, offset: int) -> NDArray[np.int64]:
        """Add the rows from index `offset` on, and return the indices in `keys` that start runs."""
        normalized = _normalize_keys(keys)
        starts = np.flatnonzero(_compare_keys(normalized[:-1], normalized[1:])) + 1
        if self._last_key is None or _compare_keys(self._last_key, normalized[:1])[0]:
            starts = np.append(0, starts)
        self._last_key = normalized[-1:]
        self._starts.append(starts + offset)
        self._keys.append(keys.take(starts))
        self._run_count += len(starts)
        # Unsorted data has a run for nearly every row, so it must fail before all is read.
        if self._run_count > 4 * self._checked_count:
            self.check_starts()
        return starts

    def check_starts(self) -> NDArray[np.int64]:
        """Return the index of each run's first row, or raise if two runs have the same key."""
        starts = _concatenate(self._starts)
        if self._checked_count == len(starts):
            return starts
        self._checked_count = len(starts)
        keys = pa.concat_arrays(list(map(_normalize_keys, self._keys)))
        key_ids = np.asarray(keys.dictionary_encode(null_encoding="encode").indices)
        # Ids are assigned in order of first appearance, so they count up until a key repeats.
        if key_ids[-1] == len(starts) - 1:
            return starts
        repeated = int(np.argmax(key_ids != np.arange(len(starts))))
        first_row, second_row = starts[[key_ids[repeated], repeated]].tolist()
        raise ValueError(
            f"group_by={self._sort_columns[0]!r} needs the rows of each value stored together, but "
            f"{pa.chunked_array(self._keys)[repeated].as_py()!r:.80} starts in "
            f"{self._dataset.locate(first_row)} and again, after other values, in "
            f"{self._dataset.locate(second_row)}; {_format_sort_hint(self._sort_columns)}"
        )


class _GapFinder:
    """Checks the order of the column `sort_columns[-1]`, and finds its steps above `max_gap`.

    Attributes:
        offsets: The indices of the rows that follow such a step.
    """

    def __init__(
        self, dataset: Dataset, sort_columns: list[str], max_gap: Any, time_unit: str
    ) -> None:
        self._dataset, self._sort_columns, name = dataset, sort_columns, sort_columns[-1]
        if name not in dataset.names:
            raise make_unknown_name_error("time_column", name, dataset.names)
        data_type = get_storage_type(dataset.get_type(name))
        type_checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_temporal
        if not any(is_type(data_type) for is_type in type_checks):
            raise ValueError(
                f"time_column needs integers, floats, dates or times, but {name!r} is {data_type}"
            )
        self._max_step = _convert_max_gap(max_gap, name, data_type, time_unit)
        self._last_time: NDArray[Any] | None = None
        self.offsets: list[NDArray[np.int64]] = []

    def add_times(self, array: pa.Array, offset: int, group_starts: NDArray[np.int64]) -> None:
        """Add the rows from index `offset` on, of which `group_starts` each begin a group."""
        times = to_comparable(array).to_numpy(zero_copy_only=False)  # Null becomes NaN.
        if times.dtype.kind == "f" and not np.isfinite(times).all():
            raise ValueError(
                f"time_column {self._sort_columns[-1]!r} must have finite values, but has a null, "
                f"NaN or infinity in {self._locate(offset, ~np.isfinite(times))}; exclude those "
                "rows with filters"
            )
        previous = np.concatenate(
            [times[:1] if self._last_time is None else self._last_time, times[:-1]]
        )
        previous[group_starts] = times[group_starts]
        self._last_time = times[-1:]
        if (is_decreasing := times < previous).any():
            raise ValueError(
                f"time_column {self._sort_columns[-1]!r} must not decrease within a group, but is "
                f"out of order at {array[int(is_decreasing.argmax())]} in "
                f"{self._locate(offset, is_decreasing)}; {_format_sort_hint(self._sort_columns)}"
            )
        if self._max_step is not None:
            self.offsets.append(_find_gaps(previous, times, self._max_step) + offset)

    def _locate(self, offset: int, mask: NDArray[np.bool_]) -> str:
        return self._dataset.locate(offset + int(mask.argmax()))


def _find_gaps(previous: NDArray[Any], times: NDArray[Any], max_step: float) -> NDArray[np.int64]:
    """Return the indices at which `times` exceeds `previous` by more than `max_step`."""
    if times.dtype.kind == "f":
        # Each time has a rounding error of up to half its spacing: 0.8 - 0.7 exceeds 0.1.
        tolerance = np.spacing(np.maximum(abs(previous), abs(times)))
        return np.flatnonzero(times.astype(np.float64) - previous - max_step >= tolerance)
    steps = times - previous  # It may exceed a signed type's range.
    return np.flatnonzero(steps.view(f"u{steps.itemsize}") > max_step)


def _convert_max_gap(
    max_gap: Any, name: str, data_type: pa.DataType, time_unit: str
) -> float | int | None:
    """Return the largest allowed step in the stored unit of the column `name`, or None for any."""
    if isinstance(max_gap, datetime.timedelta | np.timedelta64):
        if not pa.types.is_temporal(data_type):
            raise ValueError(
                f"max_gap must be a number, since time_column {name!r} is {data_type}, "
                f"got {max_gap!r}"
            )
        nanoseconds = Fraction(convert_literal(max_gap, pa.duration("ns")))  # type: ignore[arg-type]
    elif max_gap is None or max_gap == math.inf:
        return None
    elif pa.types.is_temporal(data_type):
        unit_type = pa.date32() if pa.types.is_date(data_type) else pa.duration(time_unit)
        nanoseconds = Fraction(str(max_gap)) * get_tick_nanoseconds(unit_type)
    else:
        return float(max_gap) if pa.types.is_floating(data_type) else math.floor(max_gap)
    return nanoseconds // get_tick_nanoseconds(data_type)


def _normalize_keys(keys: pa.Array) -> pa.Array:
    """Convert `keys` to a type in which equal keys compare equal, which NaN does not."""
    keys = to_comparable(keys)
    if not pa.types.is_floating(keys.type):
        return keys
    floats = pc.add(keys.cast(pa.float64()), 0.0)  # Adding 0.0 turns -0.0 into 0.0.
    return pc.if_else(pc.is_nan(floats), math.nan, floats).view(pa.int64())  # NaN has many forms.


def _compare_keys(first: pa.Array, second: pa.Array) -> NDArray[np.bool_]:
    """Return which elements differ between the two arrays."""
    differs = pc.not_equal(first, second)
    if differs.null_count:
        differs = pc.coalesce(differs, pc.not_equal(first.is_null(), second.is_null()))
    return np.asarray(differs.to_numpy(zero_copy_only=False))


def _concatenate(arrays: Iterable[NDArray[np.int64]]) -> NDArray[np.int64]:
    return np.concatenate([np.empty(0, np.int64), *arrays])


def _format_sort_hint(sort_columns: list[str]) -> str:
    keys = [(name, "ascending") for name in sort_columns]
    return (
        f"sort the data before you write it, as with table.sort_by({keys}) in pyarrow. Files are "
        "read in the order of their paths, so rewrite a table whose groups span several appends"
    )
