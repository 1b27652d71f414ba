"""Reads a snapshot's files as one table, with one name and type for each column."""

from collections import defaultdict, deque
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import accumulate, chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from .._parquet.files import ParquetFiles
from .._parquet.reading import read_batches
from .._parquet.record_batches import ExtraRowsError
from .._sources.snapshot import Snapshot
from .._sources.table_fields import FieldPath, create_default_values, with_default
from .._utils.arrow_types import get_storage_type, is_bytes, normalize_type
from .._utils.errors import ColumnError
from .filters.bounds import Bounds, get_stored_bounds
from .footers import Footer
from .mapping import ColumnMapping
from .unification import cast_array, unify_types
from .writer_metadata import RangeIndex

Arrays = dict[str, pa.Array]
Batches = Generator[pa.RecordBatch, None, None]


class Scanner:
    """Reads stored rows, before any filter. A `file_index` is an index into `files`.

    Attributes:
        names: All columns, with partition columns last.
        partitions: For each partition column, its value in each file.
        mappings: For each distinct schema, the indices of the files that have it.
        unstored_names: The columns that exist only as range indexes.
        json_paths: The columns and fields that any file declares as JSON to parse.
    """

    def __init__(
        self,
        parquet_files: ParquetFiles,
        snapshot: Snapshot,
        footers: list[Footer],
        partitions: Arrays,
        declared_types: Mapping[str, pa.DataType],
    ) -> None:
        self.parquet_files, self.files, self.footers = parquet_files, snapshot.files, footers
        self.partitions, self._declared_types = partitions, declared_types
        self.snapshot = snapshot
        self._nested_partitions = snapshot.nested_partitions
        self.mappings: dict[ColumnMapping, list[int]] = defaultdict(list)
        for file_index, footer in enumerate(footers):
            self.mappings[footer.mapping].append(file_index)
        self._fields = {field.name: field for field in snapshot.schema or ()}
        stored_columns = dict.fromkeys(chain(*(mapping.types for mapping in self.mappings)))
        self._range_index_paths = {
            footer.range_index.name: file.path
            for file, footer in zip(self.files, footers, strict=True)
            if footer.range_index
        }
        self.unstored_names = self._range_index_paths.keys() - stored_columns.keys()
        self.names = list(
            self._fields or dict.fromkeys([*stored_columns, *self._range_index_paths, *partitions])
        )
        self.json_paths = frozenset(
            (name, *path[1:])
            for footer in footers
            for path in footer.json_paths
            for name, stored_name in footer.mapping.stored_names.items()
            if stored_name == path[0]
        )

    def get_type(self, name: str) -> pa.DataType:
        return self.get_field(name).type

    def get_field(self, name: str) -> pa.Field:
        """Return the field of the column `name`, with the type that holds all files' values."""
        if name not in self._fields:
            self._fields[name] = pa.field(
                name, self._declared_types.get(name) or self._unify_column_type(name)
            )
        return self._fields[name]

    def get_stored_names(self, file_index: int, names: Sequence[str]) -> list[str]:
        """Return the file's own names for those of the columns `names` that it stores.

        Raises:
            ColumnError: If one of them is encrypted.
        """
        stored, encrypted = (
            self.footers[file_index].mapping.stored_names,
            self.footers[file_index].encrypted_columns,
        )
        if encrypted and (refused := [name for name in names if stored.get(name) in encrypted]):
            raise ColumnError(
                f"the columns {refused} are encrypted; leave them out of columns, filters and "
                "split, or write a decrypted copy"
            )
        return [stored[name] for name in names if name in stored]

    def get_range_index(self, file_index: int, names: Collection[str]) -> RangeIndex | None:
        """Return the file's range index if it is among `names`."""
        range_index = self.footers[file_index].range_index
        return range_index if range_index and range_index.name in names else None

    def append_range_index(
        self,
        file_index: int,
        indices_in_file: Sequence[int],
        names: Collection[str],
        batches: Batches,
    ) -> Batches:
        """Add the range index, if it is among `names`, to all stored rows of these row groups."""
        with closing(batches):
            if (range_index := self.get_range_index(file_index, names)) is None:
                yield from batches
                return
            offsets = [0, *accumulate(self.footers[file_index].row_counts)]
            remaining = deque(
                range(offsets[index], offsets[index + 1]) for index in indices_in_file
            )
            for batch in batches:
                yield range_index.append_to(batch, _pop_positions(remaining, len(batch)))

    def to_common_types(
        self,
        file_index: int,
        batch: pa.RecordBatch,
        names: Sequence[str],
        dictionaries: Collection[str] = (),
    ) -> Arrays:
        """Convert a `batch` of the file's stored columns and range index to the columns `names`.

        Columns in `dictionaries` stay dictionary arrays if they are in `batch`.
        """
        footer, arrays = self.footers[file_index], {}
        for name in names:
            if name in footer.mapping.types:
                array = footer.mapping.get_column(batch, name)
                arrays[name] = self._cast_column(file_index, name, array, name in dictionaries)
            elif footer.has_column(name):
                arrays[name] = self._cast_column(
                    file_index, name, batch[name], keep_dictionary=False
                )
            else:
                arrays[name] = self.create_constant_column(file_index, name, batch.num_rows)
        return arrays

    def scan(
        self,
        file_index: int,
        indices_in_file: Sequence[int],
        names: Sequence[str],
        batch_rows: int | None = None,
        *,
        threads: bool = False,
        dictionaries: Collection[str] = (),
    ) -> Generator[tuple[Arrays, int], None, None]:
        """Yield the columns `names` in their common types, each batch with its row count.

        Without `batch_rows`, the row groups `indices_in_file` are read at once.
        """
        batches = read_batches(
            self.parquet_files,
            self.files[file_index],
            self.footers[file_index].schema,
            indices_in_file,
            self.get_stored_names(file_index, names),
            batch_rows,
            threads,
            dictionaries=self.get_stored_names(file_index, list(dictionaries)),
        )
        with closing(
            self.append_range_index(file_index, indices_in_file, names, batches)
        ) as batches:
            for batch in batches:
                yield self.to_common_types(file_index, batch, names, dictionaries), batch.num_rows

    def create_constant_column(self, file_index: int, name: str, row_count: int) -> pa.Array:
        """Return a column that the file lacks: its partition value, else its default or null."""
        data_type = self.get_type(name)
        if name in self.partitions and self.partitions[name][file_index].is_valid:
            value = cast_array(self.partitions[name][file_index : file_index + 1], data_type)
            return value.take(pa.repeat(0, row_count))
        return create_default_values(self.get_field(name), row_count)

    def get_nested_partitions(self, file_index: int, name: str) -> dict[FieldPath, pa.Array]:
        """Return the partition values for the fields of the struct `name`, by their paths."""
        return {
            path: values[file_index : file_index + 1]
            for path, values in self._nested_partitions.items()
            if path[0] == name
            and values[file_index].is_valid
            and self.footers[file_index].has_column(name)
        }

    def get_bounds(self, file_index: int, name: str) -> Bounds:
        """Return the bounds of the column `name` in each of the file's row groups."""
        footer, data_type = self.footers[file_index], self.get_type(name)
        row_group_count = len(footer.row_counts)
        if not footer.has_column(name):
            value = self.create_constant_column(file_index, name, row_group_count)
            return Bounds(value, value, value.is_null().to_pylist(), value.is_valid().to_pylist())
        stored_type = normalize_type(get_storage_type(footer.mapping.types.get(name, pa.int64())))
        # Numbers and their texts sort differently.
        is_comparable = not stored_type.num_fields and is_bytes(stored_type) == is_bytes(
            get_storage_type(data_type)
        )
        if is_comparable and name in footer.mapping.types:
            chunks = self._get_column_chunks(file_index, name)
            with suppress(pa.ArrowException):  # A bound of text may be cut inside a character.
                low, high, may_have_nulls, may_have_values = get_stored_bounds(chunks, stored_type)
                return Bounds(
                    cast_array(low, data_type),
                    cast_array(high, data_type),
                    may_have_nulls,
                    may_have_values,
                )
        unknown = pa.nulls(row_group_count, data_type)
        return Bounds(unknown, unknown, [True] * row_group_count, [True] * row_group_count)

    def _get_column_chunks(self, file_index: int, name: str) -> list[pq.ColumnChunkMetaData]:
        footer = self.footers[file_index]
        leaf_indices = [i for i, leaf in enumerate(footer.mapping.leaves) if leaf.path[0] == name]
        metadata = self.parquet_files.get_metadata(self.files[file_index])
        return [
            metadata.row_group(g).column(i)
            for g in range(len(footer.row_counts))
            for i in leaf_indices
        ]

    def _unify_column_type(self, name: str) -> pa.DataType:
        """Return the type that holds the values of the column `name` in all files."""
        file_indices = {
            mapping: indices for mapping, indices in self.mappings.items() if name in mapping.types
        }
        path = self._range_index_paths.get(name)
        range_index_types = [] if path is None else [(pa.int64(), path)]
        if not file_indices:
            return pa.int64() if range_index_types else self.partitions[name].type
        types = {}
        for mapping, indices in file_indices.items():
            path = self.files[indices[0]].path
            if len(mapping.stored.arrow.get_all_field_indices(mapping.stored_names[name])) > 1:
                raise ValueError(f"{path} has two columns named {name!r}; leave them out")
            if _has_empty_group(mapping.types[name]):
                raise ValueError(
                    f"column {name!r} in {path} holds a group without fields, which pyarrow "
                    "cannot read; leave it out of columns"
                )
            types[mapping] = normalize_type(mapping.types[name]), path
        with suppress(ValueError):
            return unify_types(name, [*types.values(), *range_index_types])
        # A writer has to guess the type of a column without values: pandas takes float64.
        with_values = [
            mapping
            for mapping, indices in file_indices.items()
            if any(self._has_values(f, name) for f in indices)
        ]
        return unify_types(
            name,
            [*(types[mapping] for mapping in with_values), *range_index_types]
            or list(types.values())[:1],
        )

    def _has_values(self, file_index: int, name: str) -> bool:
        with self.parquet_files.name_file_in_errors(self.files[file_index]):
            chunks = self._get_column_chunks(file_index, name)
        return any(
            chunk.num_values != getattr(chunk.statistics, "null_count", 0) for chunk in chunks
        )

    def _cast_column(
        self, file_index: int, name: str, array: pa.Array, keep_dictionary: bool
    ) -> pa.Array:
        field = self.get_field(name)
        if self._nested_partitions:
            for path, value in self.get_nested_partitions(file_index, name).items():
                field = with_default(field, path[1:], value)
        data_type = field.type
        try:
            if keep_dictionary and pa.types.is_dictionary(array.type):
                values = cast_array(array.dictionary, data_type)
                return pa.DictionaryArray.from_arrays(array.indices, values, safe=False)
            return cast_array(array, data_type)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise create_cast_error(name, array.type, data_type, error) from None


def create_cast_error(
    name: str, stored_type: pa.DataType, data_type: pa.DataType, cause: Exception
) -> ColumnError:
    """Return the error for a failed cast from `stored_type` to `data_type`."""
    return ColumnError(
        f"column {name!r} is {stored_type} here, but must be {data_type} for the whole "
        f"dataset: {cause}; leave it out of columns, or rewrite the files"
    )


def _pop_positions(remaining: deque[range], count: int) -> NDArray[np.int64]:
    """Remove and return the first `count` positions of the `remaining` ranges."""
    parts = [np.empty(0, np.int64)]
    while count:
        if not remaining:
            raise ExtraRowsError
        head, remaining[0] = remaining[0][:count], remaining[0][count:]
        parts.append(np.arange(head.start, head.stop, dtype=np.int64))
        count -= len(head)
        if not remaining[0]:
            remaining.popleft()
    return np.concatenate(parts)


def _has_empty_group(data_type: pa.DataType) -> bool:
    child_types = [data_type.field(index).type for index in range(data_type.num_fields)]
    return any(map(_has_empty_group, child_types)) if child_types else pa.types.is_struct(data_type)
