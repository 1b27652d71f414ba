"""The entries of a batch, the stored columns that they read, and their size."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cached_property

import pyarrow as pa

from .._dataset.dataset import Dataset
from .._dataset.features import read_class_names
from .._dataset.reading.batches import check_decodable
from .._order.sizing import TEXT_SAMPLE_ROWS, estimate_text_bytes
from .._utils.arrow_types import is_bytes, iter_leaves
from .._utils.buffers import ColumnBuffer
from .._utils.errors import UnknownNameError
from .base import Encoding, TensorColumn
from .entries import EntryBuilder
from .errors import map_columns
from .fields import FieldPath, find_path, get_field, get_field_type, iter_paths
from .options import ColumnOptions, to_name_list
from .row_mapping import check_result_names, create_row_mapper

ENCODING_SEPARATOR = " by the encoder's "  # Stored in states, between a column and an identity.
_UNNAMED_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class BatchSchema:
    """The entries of a batch. The constructor raises one error for all invalid columns.

    Attributes:
        entries: In the order of a batch's keys.
        is_padded: Whether the column of any entry is. Likewise `is_cast`.
        row_mapper: With `map_rows`, builds batches from the leading entries, which are its inputs.
        names: The top-level columns that the entries read.
        dictionary_columns: The columns that `prepare` accepts as dictionary arrays.
        stored_column_count: The number of physical Parquet columns in `names`.
        row_bytes: A lower bound on the size of a prepared row.
    """

    def __init__(self, dataset: Dataset, options: ColumnOptions) -> None:
        self._dataset = dataset
        selected = options.columns or {name: name for name in get_default_columns(dataset)}
        for key, column in options.get_weight_entry().items():
            if key in selected:
                raise ValueError(f"weight_key={key!r} is already an entry; choose another name")
            selected = selected | {key: column}
        stored = dict.fromkeys(dataset.names)
        encoded = _resolve_encodings(dataset, options)
        paths = {
            key: [
                find_path("columns", name, stored, dataset.get_type) for name in to_name_list(entry)
            ]
            for key, entry in selected.items()
        }
        self.names = list(
            dict.fromkeys(path[0] for entry_paths in paths.values() for path in entry_paths)
        )
        if not self.names:
            raise ValueError(f"{dataset.files[0].path} has no columns")
        dataset.check_unencrypted(self.names)
        _require_fitted_partitions(dataset, self.names, encoded)
        types, type_errors = {}, []
        for name in self.names:
            try:
                types[name] = dataset.get_type(name)
            except ValueError as error:  # noqa: PERF203
                type_errors.append(error)
        # Build the other columns anyway, so that one error reports all problems.
        loadable_paths = {
            key: [path for path in entry_paths if path[0] in types]
            for key, entry_paths in paths.items()
        }
        builder = EntryBuilder(dataset, options, {key: x for key, x in loadable_paths.items() if x})
        self.entries = builder.build_entries(type_errors)
        self.is_padded = any(entry.column.is_padded for entry in self.entries)
        self.is_cast = any(entry.column.is_cast for entry in self.entries)
        check_decodable(dataset, self.names)
        self.row_mapper = None
        if options.map_rows is not None:
            self.row_mapper = create_row_mapper(dataset, options, self.entries, self.names)
            check_result_names(self.row_mapper, options, builder.list_option_names())
        self._description = {
            key: _describe_sources(entry_paths, types, encoded)
            for key, entry_paths in paths.items()
        }

        tensor_entries = [entry for entry in self.entries if isinstance(entry.column, TensorColumn)]
        tensor_use_counts = Counter(path for entry in tensor_entries for path in entry.paths)
        use_counts = Counter(path for entry in self.entries for path in entry.paths)
        stored_leaves = list(iter_leaves(pa.field(*item) for item in types.items()))
        text_paths = [
            leaf.path for leaf in stored_leaves if is_bytes(leaf.type) and not leaf.is_repeated
        ]
        self.dictionary_columns = frozenset(
            p[0]
            for p in text_paths
            if len(p) == 1 and p in encoded and tensor_use_counts[p] == use_counts[p]
        )
        # The shuffled order depends on the next two attributes, which exclude range indexes.
        unstored = dataset.unstored_names
        self.stored_column_count = sum(
            leaf.path[0] not in unstored for leaf in stored_leaves
        ) or int(bool(unstored))
        self.row_bytes = sum(
            entry.column.row_bytes
            for entry in self.entries
            if any(p[0] not in unstored for p in entry.paths)
        )
        self.row_bytes += _estimate_text_bytes(
            dataset, [path for path in text_paths if path not in tensor_use_counts]
        )
        dataset.clear_samples()

    def prepare(self, arrays: Mapping[str, pa.Array]) -> list[ColumnBuffer]:
        """Convert the columns `names` to one buffer per entry."""
        return map_columns(lambda entry: entry.prepare(arrays), self.entries)

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        """The names of each `ClassLabel` feature, under its stored name and its key."""
        features = read_class_names(self._dataset).items()
        stored_names = {".".join(path): names for path, names in features}
        class_names = dict(stored_names)
        for key, sources in self._description.items():
            # An entry with several sources is a stack, or is encoded to other ids.
            if len(sources) == 1 and sources[0] in stored_names:
                class_names[key] = stored_names[sources[0]]
        return class_names

    def get_description(self) -> dict[str, list[str]]:
        """Return the columns and encodings behind each key, as plain data for a state.

        Options that fix data errors, such as `fill_nulls`, are omitted, so the state stays valid
        after the fix.
        """
        return {key: list(sources) for key, sources in self._description.items()}

    def find_differences(self, saved: Mapping[str, Sequence[str]]) -> list[str]:
        """Return the reasons why a run with the description `saved` cannot resume here.

        Entries may be added or dropped: a model that needs a dropped entry fails by itself.
        """
        current = self._description
        differences = [
            f"{key!r} held {list(saved[key])}, but now holds {current[key]}"
            for key in current
            if key in saved and list(saved[key]) != current[key]
        ]
        added, dropped = (
            [k for k in current if k not in saved],
            [k for k in saved if k not in current],
        )
        if added and dropped:
            differences.append(f"columns has {added} in place of {dropped}")
        return differences


def get_default_columns(dataset: Dataset) -> list[str]:
    """Return all columns except unnamed pandas indexes."""
    return [name for name in dataset.names if not _UNNAMED_PANDAS_INDEX.fullmatch(name)]


def _resolve_encodings(dataset: Dataset, options: ColumnOptions) -> dict[FieldPath, Encoding]:
    """Return the encodings by path. With `options.columns`, `dataset` may lack encoded columns."""
    stored, encoded = dict.fromkeys(dataset.names), {}
    selected = (name for entry in (options.columns or {}).values() for name in to_name_list(entry))
    unencoded_names = [name for name in selected if name not in options.encodings]
    for name, encoding in options.encodings.items():
        try:
            encoded[find_path("encode", name, stored, dataset.get_type)] = encoding
        except UnknownNameError:  # noqa: PERF203
            # A misspelled name would leave a selected column unencoded.
            may_be_typo = not encoding.is_fitted and get_close_matches(name, unencoded_names)
            if options.columns is None or may_be_typo:
                raise
    return encoded


def _require_fitted_partitions(
    dataset: Dataset, names: Sequence[str], encoded: Mapping[FieldPath, Encoding]
) -> None:
    """Raise if directory names were parsed for an encoding that would accept their text too."""
    for name in filter(dataset.inferred_names.__contains__, names):
        encoding = encoded.get((name,))
        if encoding and not encoding.is_fitted and not is_bytes(dataset.get_type(name)):
            raise ValueError(
                f"the partition column {name!r} is inferred to be {dataset.get_type(name)}, and an "
                f"unfitted {encoding.identity} would give other ids to the same values as text in "
                "serving; call encoder.fit(source), which keeps the ids and makes text an error"
            )


def _describe_sources(
    paths: list[FieldPath], types: Mapping[str, pa.DataType], encoded: Mapping[FieldPath, Encoding]
) -> list[str]:
    """Return the names that an entry reads, followed by the encodings of those and their fields."""
    return [".".join(path) for path in paths] + [
        f"{'.'.join(field_path)}{ENCODING_SEPARATOR}{encoded[field_path].identity}"
        for path in (paths if encoded else ())
        for field_path in iter_paths(path, get_field_type(types[path[0]], path[1:]))
        if field_path in encoded
    ]


def _estimate_text_bytes(dataset: Dataset, paths: list[FieldPath]) -> int:
    dataset.read_samples(list(dict.fromkeys(path[0] for path in paths)), TEXT_SAMPLE_ROWS)
    samples = (
        get_field(dataset.read_sample(path[0], TEXT_SAMPLE_ROWS), path[1:]) for path in paths
    )
    return sum(map(estimate_text_bytes, samples))
