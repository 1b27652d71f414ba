"""Construction of a batch's entries from `columns` and the per-column options."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from .._dataset.dataset import Dataset
from .._dataset.row_classes import RowClassifier
from .._utils.arrow_types import get_storage_type, is_list, iter_leaves
from .._utils.buffers import ColumnBuffer
from .._utils.dtypes import to_numpy_dtype, to_tensor_dtype
from .._utils.errors import make_unknown_name_error
from .base import CellColumn, Column, ColumnSpec, TensorColumn
from .cells.collation import DenseCollator, ListCollator
from .cells.decoded_column import DecodedColumn
from .cells.readers import ValueReader
from .composite import StackedCellColumn, StackedColumn, StructColumn
from .errors import map_columns
from .factory import create_column
from .fields import FieldPath, get_field, get_field_type, get_struct_fields, iter_paths
from .lists import LengthColumn, PaddedListColumn
from .options import ColumnOptions
from .scalars import get_default_dtype
from .spark_vectors import is_spark_vector
from .weights import WeightColumn

_COLUMN_OPTIONS = ("fill_nulls", "dtypes", "ragged", "pad", "images", "map_cells")


class BatchEntry(NamedTuple):
    """A key of the batch, its column, and the paths of the stored columns that it reads."""

    key: str
    column: Column
    paths: list[FieldPath]

    def prepare(self, arrays: Mapping[str, pa.Array]) -> ColumnBuffer:
        inputs = [get_field(arrays[path[0]], path[1:]) for path in self.paths]
        return self.column.prepare(inputs if self.column.is_stack else inputs[0])


class EntryBuilder:
    """Builds entries. An option applies by a column's key in the batch, else by its stored name.

    Args:
        paths: For each key of the batch, the paths that it reads.
    """

    def __init__(
        self, dataset: Dataset, options: ColumnOptions, paths: Mapping[str, list[FieldPath]]
    ) -> None:
        self._dataset, self._options, self._paths = dataset, options, paths
        self._statistics = dataset.compute_statistics(
            {path[0] for entry_paths in paths.values() for path in entry_paths}
        )
        self._option_names = {
            name for option in _COLUMN_OPTIONS for name in getattr(options, option)
        }
        self._option_names |= set(options.encodings)
        self._keys_by_path: dict[FieldPath, list[str]] = defaultdict(list)
        for key, entry_paths in paths.items():
            for path in entry_paths:
                self._keys_by_path[path].append(key)

    def build_entries(self, type_errors: Collection[ValueError]) -> list[BatchEntry]:
        """Build all entries, or raise one error for all columns that cannot be loaded.

        Args:
            type_errors: The errors of the columns omitted from `paths`, to include in that error.
        """
        if self._option_names and not type_errors:
            self._check_names()
        built = map_columns(
            self._build_key_entries, self._paths, [*type_errors, *self._statistics.cast_errors]
        )
        return [entry for entries in built for entry in entries]

    def _build_key_entries(self, key: str) -> list[BatchEntry]:
        paths, sampler = self._paths[key], self._options.row_sampler
        if sampler and key == sampler.weight_key:
            return [BatchEntry(key, WeightColumn(RowClassifier(self._dataset, sampler)), paths)]
        if isinstance((self._options.columns or {}).get(key), list):
            column = self._build_stack(key)
        else:
            spec = self._create_spec(paths[0], key)
            column = self._build_column(self._assign_rng_stream(spec, key), key)
        if self._options.map_rows:
            return [
                BatchEntry(key, _to_row_input(key, self._create_spec(paths[0], key), column), paths)
            ]
        return [BatchEntry(*named, paths) for named in _add_length_entry(key, column, self._paths)]

    def _build_column(self, spec: ColumnSpec, label: str) -> Column:
        fields = get_struct_fields(spec.type)
        is_read_whole = spec.dtype is object or spec.is_image or spec.function or spec.encoding
        if not fields or is_read_whole or is_spark_vector(spec.type):
            return create_column(spec)
        has_list_option = spec.is_ragged or spec.pad_value is not None
        if is_list(get_storage_type(spec.type)):
            # A list of structs stays Python values, unless an option names its fields.
            if not (
                has_list_option or self._option_names & set(_list_option_names(spec, label)[2:])
            ):
                return create_column(spec)
        elif has_list_option:
            raise ValueError(f"{spec.name!r} is a struct; name its field: '{spec.name}.FIELD'")
        existing_keys = {field.name for field in fields}
        children = map_columns(lambda field: self._build_field_column(spec, label, field), fields)
        return StructColumn({
            key: (field.name, column)
            for field, child in zip(fields, children, strict=True)
            for key, column in _add_length_entry(field.name, child, existing_keys)
        })  # fmt: skip

    def _build_field_column(self, parent: ColumnSpec, label: str, field: pa.Field) -> Column:
        label = f"{label}.{field.name}"
        spec = self._create_spec((*parent.path, field.name), label)
        # Options for the whole struct apply only to its numeric fields.
        is_numeric = all(get_default_dtype(leaf.type) for leaf in iter_leaves([field]))
        if is_numeric or spec.encoding:
            spec = spec._replace(
                pad_value=parent.pad_value if spec.pad_value is None else spec.pad_value
            )
        if is_numeric and not spec.encoding:
            fill = parent.fill_value if spec.fill_value is None else spec.fill_value
            spec = spec._replace(dtype=spec.dtype or parent.dtype, fill_value=fill)
        column = self._build_column(spec, label)
        if isinstance(column, CellColumn):
            raise ValueError(f"to decode or map {spec.name!r}, give it an entry in columns")
        return column

    def _build_stack(self, key: str) -> Column:
        options = self._options
        if (key in options.ragged or key in options.pad) and not options.map_rows:
            raise ValueError(f"{key!r} stacks columns, so it cannot be ragged or padded")
        if key in options.images or key in options.map_cells:
            raise ValueError(f"{key!r} stacks columns; name those in images or map_cells instead")
        dtype, fill = options.dtypes.get(key), options.fill_nulls.get(key)
        if dtype is object:
            raise ValueError(f"{key!r} stacks columns into a tensor, so its dtype cannot be object")
        specs = [self._assign_rng_stream(self._create_spec(p, None), key) for p in self._paths[key]]
        specs = [spec._replace(stack_key=key, stack_fill_value=fill) for spec in specs]
        if dtype is None:
            dtype = self._infer_stack_dtype(specs)
            has_float_dtype = [getattr(spec.dtype, "is_floating_point", False) for spec in specs]
            specs = [
                s._replace(is_exact=not is_requested)
                for s, is_requested in zip(specs, has_float_dtype, strict=True)
            ]
        members = map_columns(lambda spec: _create_stack_member(spec._replace(dtype=dtype)), specs)
        columns = [member.column for member in members]
        has_cells = any(isinstance(column, CellColumn) for column in columns)
        column_class = StackedCellColumn if has_cells else StackedColumn
        return column_class(columns, dtype, sum(member.width for member in members))

    def _infer_stack_dtype(self, specs: list[ColumnSpec]) -> torch.dtype:
        """Return the widest integer dtype if all members are integers, else float32."""
        # Skip the checks of values and fill values, which depend on the dtype being inferred.
        empty_statistics = replace(
            self._statistics, null_files={}, get_extremes=lambda path: (pa.nulls(0), [])
        )
        specs = [s._replace(statistics=empty_statistics, stack_fill_value=None) for s in specs]
        specs = [spec if spec.function else spec._replace(fill_value=None) for spec in specs]
        dtypes = [member.dtype for member in map_columns(_create_stack_member, specs)]
        if any(dtype.is_floating_point for dtype in dtypes):
            return torch.float32
        widest = reduce(np.promote_types, map(to_numpy_dtype, dtypes))
        return torch.int64 if widest.kind == "f" else to_tensor_dtype(widest)

    def _assign_rng_stream(self, spec: ColumnSpec, key: str) -> ColumnSpec:
        """Give the nth entry that reads a column the nth generator, so that two views differ."""
        return spec._replace(rng_stream=self._keys_by_path[spec.path].index(key))

    def _create_spec(self, path: FieldPath, label: str | None) -> ColumnSpec:
        name, options = ".".join(path), self._options

        def get_option(values: Mapping[Any, Any]) -> Any:
            return values.get(label, values.get(name))

        dtype, encoding = get_option(options.dtypes), options.encodings.get(name)
        if encoding and dtype is object:  # `object` on a key disables the encoding for that entry.
            dtype, encoding = (object, None) if label in options.dtypes else (None, encoding)
        image_transform = get_option(options.images)
        spec = ColumnSpec(
            path,
            get_field_type(self._dataset.get_type(path[0]), path[1:]),
            self._statistics,
            self._dataset,
            dtype=dtype,
            fill_value=get_option(options.fill_nulls),
            pad_value=get_option(options.pad),
            is_ragged=label in options.ragged or name in options.ragged,
            is_image=label in options.images or name in options.images,
            image_transform=image_transform,
            function=get_option(options.map_cells),
            is_shape_per_epoch=image_transform is not None and callable(image_transform.size),
            encoding=encoding,
            petastorm_field=self._dataset.petastorm_fields.get(name),
            json_paths=tuple(
                p[len(path) :] for p in self._dataset.json_paths if p[: len(path)] == path
            ),
            time_unit=options.time_unit,
            max_cell_bytes=options.max_cell_bytes,
            may_skip_rows=options.max_skipped_rows > 0,
        )
        if not options.map_rows:
            return spec
        # With `map_rows`, the options that determine an entry's type apply to its results.
        return spec._replace(
            dtype=object if dtype is object else None,
            pad_value=None,
            is_ragged=False,
            is_row_input=label is not None,
        )

    def list_option_names(self) -> dict[str, None]:
        """Return the keys, columns and fields that an option may name."""
        names = dict.fromkeys(self._paths)
        for key, paths in self._paths.items():
            for path in paths:
                names |= dict.fromkeys(_list_option_names(self._create_spec(path, key), key))
        return names

    def _check_names(self) -> None:
        """Raise if an option names something that is neither a key nor a selected column."""
        known = self.list_option_names()
        for option in _COLUMN_OPTIONS:
            if self._options.map_rows and option in ("dtypes", "ragged", "pad"):
                continue  # They name keys of the results.
            for name in getattr(self._options, option):
                if name in known:
                    continue
                if name not in self._dataset.names:
                    raise make_unknown_name_error(option, name, known)
                raise ValueError(
                    f"{option} names {name!r}, which columns leaves out; add or drop it"
                )


def _to_row_input(key: str, spec: ColumnSpec, column: Column) -> DecodedColumn:
    """Make `column` give its values row by row, for `map_rows`."""
    if isinstance(column, DecodedColumn):
        return column
    if isinstance(column, CellColumn):
        raise ValueError(
            f"map_rows cannot take the stack {key!r}, whose members are decoded or in map_cells; "
            "give each its own entry in columns, and stack them in the function"
        )
    reader = ValueReader(column, nullable=False, fills_nulls=False)
    row_input = DecodedColumn(spec.path, reader, None, ListCollator(spec, None))
    row_input.is_stack = column.is_stack
    return row_input


class _StackMember(NamedTuple):
    column: Column
    dtype: torch.dtype
    width: int


def _create_stack_member(spec: ColumnSpec) -> _StackMember:
    column = create_column(spec)
    if isinstance(column, TensorColumn) and len(column.shape) < 2:
        return _StackMember(column, column.dtype, sum(column.shape or [1]))
    collator = column.collator if isinstance(column, DecodedColumn) else None
    if isinstance(collator, DenseCollator) and len(collator.fixed_shape) < 2:
        return _StackMember(column, collator.dtype, sum(collator.fixed_shape or [1]))
    raise ValueError(
        f"{spec.stack_key!r} can stack only numbers and vectors of one length, but "
        f"{spec.name!r} gives a {column.describe()}; give it its own entry in columns, encode it, "
        "or, if it holds decimals or numbers as text, give it a number type in dtypes"
    )


def _list_option_names(spec: ColumnSpec, label: str) -> list[str]:
    """Return the stored name and the batch's name of a column, and then of each of its fields."""
    suffixes = list(iter_paths((), spec.type))
    return [".".join([start, *suffix]) for suffix in suffixes for start in (spec.name, label)]


def _add_length_entry(
    key: str, column: Column, existing_keys: Collection[str]
) -> list[tuple[str, Column]]:
    """Pair `column` with `key`, and add `KEY_lengths` for padded lists.

    A padded `CellColumn` produces its lengths itself.
    """
    is_padded = isinstance(column, PaddedListColumn)
    length_key = f"{key}_lengths"
    if length_key in existing_keys and (
        is_padded or (isinstance(column, CellColumn) and column.with_lengths)
    ):
        raise ValueError(
            f"pad would add {length_key!r}, which exists; rename one of them in columns"
        )
    return [(key, column), (length_key, LengthColumn())] if is_padded else [(key, column)]
