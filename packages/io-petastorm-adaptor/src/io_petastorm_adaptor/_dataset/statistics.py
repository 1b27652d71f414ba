"""Computes column statistics from footers and samples, before a pass."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from .._sources.table_fields import FieldPath, has_default
from .._utils.arrow_types import get_storage_type, iter_leaves
from .filters.bounds import convert_raw_bounds, is_numeric
from .mapping import ColumnMapping
from .scan import Scanner, create_cast_error
from .unification import cast_array

Extremes = tuple[pa.Array, list[str]]  # Values, and the path of the file of each.


@dataclass(frozen=True)
class ColumnStatistics:
    """What is known about the columns when a loader is constructed.

    Attributes:
        null_files: For each path with nulls, a file whose footer shows them. Floats count only in
            Petastorm datasets.
        uncounted_paths: The paths for which some footer has no null count.
        filtered_files: The files with unselected rows, which may be the rows with the nulls.
        list_lengths: For each path to a list, the length that all footers agree on, else 0.
        read_sample: Reads up to a number of rows of a top-level column; see `SampleReader`.
        get_extremes: For a path to numbers or times, or to lists of them, returns each file's
            minimum and maximum in the common type. The `filtered_files` come last, since their
            extremes may not be selected.
        cast_errors: One error for each path with a selected value that its common type cannot hold.
    """

    null_files: Mapping[FieldPath, str]
    uncounted_paths: frozenset[FieldPath]
    filtered_files: frozenset[str]
    list_lengths: Mapping[FieldPath, int]
    read_sample: Callable[[str, int], pa.Array]
    get_extremes: Callable[[FieldPath], Extremes]
    cast_errors: list[ValueError]


class SampleReader:
    """Reads and caches the first rows of the first non-empty row group that has each column."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._samples: dict[str, tuple[int, pa.Array]] = {}

    def __call__(self, name: str, row_count: int) -> pa.Array:
        if name not in self._samples or self._samples[name][0] < row_count:
            self.prefetch([name], row_count)
        return self._samples[name][1][:row_count]

    def prefetch(self, names: Sequence[str], row_count: int) -> None:
        """Read the samples of all columns `names`, with one scan for each file involved."""
        scanner, columns_by_file = self._scanner, defaultdict(list)
        for name in names:
            self._samples[name] = row_count, pa.nulls(0, scanner.get_type(name))
            for file_index, footer in enumerate(scanner.footers):
                if (footer.has_column(name) or name in scanner.partitions) and any(
                    footer.row_counts
                ):
                    columns_by_file[file_index].append(name)
                    break
        for file_index, file_columns in columns_by_file.items():
            index = next(
                i for i, count in enumerate(scanner.footers[file_index].row_counts) if count
            )
            with (
                scanner.parquet_files.name_file_in_errors(scanner.files[file_index]),
                closing(scanner.scan(file_index, [index], file_columns, row_count)) as batches,
            ):
                self._samples |= {
                    name: (row_count, array) for name, array in next(batches)[0].items()
                }


def compute_column_statistics(
    scanner: Scanner,
    names: Collection[str],
    file_row_counts: Sequence[int],
    read_sample: SampleReader,
) -> ColumnStatistics:
    """Return the statistics of `names`, given the number of selected rows in each file."""
    files, footers = scanner.files, scanner.footers
    unfiltered_indices = [
        i for i, footer in enumerate(footers) if 0 < file_row_counts[i] == sum(footer.row_counts)
    ]
    filtered_files = frozenset(
        files[i].path for i, f in enumerate(footers) if file_row_counts[i] < sum(f.row_counts)
    )
    null_files: dict[FieldPath, str] = {}
    for file_index, path, _ in iter_null_counts(
        scanner, names, [i for i, row_count in enumerate(file_row_counts) if row_count]
    ):
        if path not in null_files or null_files[path] in filtered_files:
            null_files[path] = files[file_index].path
    list_lengths: dict[FieldPath, int] = {}
    for footer in footers:
        for leaf_index, length in footer.list_lengths:
            path = footer.mapping.leaves[leaf_index].path
            list_lengths[path] = length if list_lengths.get(path, length) == length else 0
    uncounted = frozenset(f.mapping.leaves[i].path for f in footers for i in f.uncounted_leaves)
    extremes, cast_errors = _collect_extremes(scanner, names, unfiltered_indices)
    filtered_indices = [
        i for i, footer in enumerate(footers) if 0 < file_row_counts[i] < sum(footer.row_counts)
    ]
    for path, parts in _collect_extremes(scanner, names, filtered_indices)[0].items():
        extremes[path] += parts

    def get_extremes(path: FieldPath) -> Extremes:
        arrays, file_paths = zip(*(extremes.get(path) or [(pa.nulls(0), [])]), strict=True)
        return pa.concat_arrays(arrays), list(chain.from_iterable(file_paths))

    return ColumnStatistics(
        null_files, uncounted, filtered_files, list_lengths, read_sample, get_extremes, cast_errors
    )


def iter_null_counts(
    scanner: Scanner, names: Collection[str], file_indices: Sequence[int]
) -> Iterator[tuple[int, FieldPath, int]]:
    """Yield `(file_index, path, null_count)` from footers, partitions and missing columns."""
    paths = {leaf.path for leaf in iter_leaves(map(scanner.get_field, names))}
    paths = {path for path in paths if not _has_default(scanner.get_field(path[0]), path[1:])}
    absent_paths = {
        mapping: paths - {leaf.path for leaf in mapping.leaves if not pa.types.is_null(leaf.type)}
        for mapping in scanner.mappings
    }
    has_partition_value = {
        name: values.is_valid().to_pylist() for name, values in scanner.partitions.items()
    }
    for file_index in file_indices:
        footer = scanner.footers[file_index]
        for leaf, count in footer.null_counts:
            if footer.mapping.leaves[leaf].path not in absent_paths[footer.mapping]:
                yield file_index, footer.mapping.leaves[leaf].path, count
        for path in absent_paths[footer.mapping]:
            is_partition = (
                path[0] in has_partition_value and has_partition_value[path[0]][file_index]
            )
            is_partition = is_partition or path in scanner.get_nested_partitions(
                file_index, path[0]
            )
            if not (is_partition or scanner.get_range_index(file_index, path[:1])):
                yield file_index, path, sum(footer.row_counts)


def _has_default(field: pa.Field, inner_path: FieldPath) -> bool:
    """Return whether a table has a default for `field`, or for one along `inner_path`."""
    if has_default(field):
        return True
    return bool(inner_path) and _has_default(
        get_storage_type(field.type).field(inner_path[0]), inner_path[1:]
    )


def _collect_extremes(
    scanner: Scanner, names: Collection[str], file_indices: list[int]
) -> tuple[dict[FieldPath, list[Extremes]], list[ValueError]]:
    """Return the extremes that fit their common type, and errors for the others."""
    leaves = list(iter_leaves(map(scanner.get_field, names)))
    path_counts = Counter(leaf.path for leaf in leaves)
    types = {
        leaf.path: leaf.type
        for leaf in leaves
        if path_counts[leaf.path] == 1 and is_numeric(leaf.type)
    }
    extremes: dict[FieldPath, list[Extremes]] = defaultdict(list)
    errors = {}
    for path, values, file_paths in _iter_stored_extremes(scanner, types, file_indices):
        error = _find_cast_error(".".join(path), values, file_paths, types[path])
        if error is None:
            extremes[path].append((cast_array(values, types[path]), file_paths))
        else:
            errors[path] = ValueError(error)
    return extremes, list(errors.values())


def _iter_stored_extremes(
    scanner: Scanner, paths: Collection[FieldPath], file_indices: list[int]
) -> Iterator[tuple[FieldPath, pa.Array, list[str]]]:
    """Yield a path, its extremes in one stored type, and the file of each extreme."""
    raw_values: dict[tuple[ColumnMapping, int], list[tuple[object, str]]] = defaultdict(list)
    for file_index in file_indices:
        footer, file_path = scanner.footers[file_index], scanner.files[file_index].path
        flat = footer.extremes
        for leaf_index, low, high in zip(flat[::3], flat[1::3], flat[2::3], strict=True):
            raw_values[footer.mapping, leaf_index] += (low, file_path), (high, file_path)
    for (mapping, leaf_index), pairs in raw_values.items():
        path, data_type, _ = mapping.leaves[leaf_index]
        if path in paths:
            yield (
                path,
                convert_raw_bounds([value for value, _ in pairs], data_type),
                [file_path for _, file_path in pairs],
            )
    for name, values in scanner.partitions.items():
        valid = values.is_valid().to_pylist()
        partitioned = [
            i for i in file_indices if valid[i] and name not in scanner.footers[i].mapping.types
        ]
        if partitioned and (name,) in paths:
            yield (name,), values.take(partitioned), [scanner.files[i].path for i in partitioned]


def _find_cast_error(
    name: str, values: pa.Array, file_paths: list[str], data_type: pa.DataType
) -> str | None:
    """Return the message for the first value that `data_type` cannot hold, found by bisection."""
    try:
        cast_array(values, data_type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        if len(values) == 1:
            return f"{file_paths[0]}: {create_cast_error(name, values.type, data_type, error)}"
        halves = slice(len(values) // 2), slice(len(values) // 2, None)
        return next(
            filter(
                None, (_find_cast_error(name, values[h], file_paths[h], data_type) for h in halves)
            )
        )
    return None
