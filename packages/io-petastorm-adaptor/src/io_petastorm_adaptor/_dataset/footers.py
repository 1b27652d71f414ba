"""Summaries of Parquet footers, small enough to keep and to send to other ranks."""

import base64
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from .._order.sizing import estimate_fixed_row_bytes, estimate_variable_bytes, get_value_bytes
from .._parquet.files import ParquetFiles, find_overflowing_delta_columns
from .._parquet.schema import FileSchema, get_parquet_schema
from .._sources.distributed_metadata import map_chunks_across_ranks
from .._sources.snapshot import Snapshot
from .._storage.file_info import FileInfo
from .._utils.arrow_types import Leaf, normalize_type
from .._utils.threads import ThreadPool
from .filters.bounds import get_raw_bounds, is_numeric
from .mapping import ColumnMapping, find_canonical_names
from .writer_metadata import (
    RangeIndex,
    compute_features_checksum,
    find_json_paths,
    find_range_index,
)

T = TypeVar("T")

_MAX_BLOCK_BYTES = 1 << 20  # Of files whose parsed footers are held together.


class Footer(NamedTuple):
    """The summary of one file's requested columns. Leaf indices refer to `mapping.leaves`.

    Attributes:
        row_counts: The number of stored rows in each row group.
        decoded_bytes: The estimated size of all decoded rows. Saved orders depend on it.
        null_counts: `[leaf_index, null_count]` for each leaf that has nulls.
        uncounted_leaves: The leaves for which some row group has no null count.
        list_lengths: `[leaf_index, length]` for each list leaf, with 0 if the length varies.
        extremes: `leaf_index, minimum, maximum` for each numeric leaf with statistics, flattened.
        suspect_columns: The stored columns that pyarrow may be unable to decode.
        encrypted_columns: The stored columns that have an encrypted leaf.
        range_index: A column that pandas describes instead of storing it.
        json_paths: The stored columns and fields that hold JSON text to parse.
        features_checksum: Identifies the Hugging Face features in the footer, if there are any.
    """

    mapping: ColumnMapping
    row_counts: list[int]
    decoded_bytes: int
    null_counts: list[list[int]]
    uncounted_leaves: list[int]
    list_lengths: list[list[int]]
    extremes: list[Any]
    suspect_columns: list[str]
    encrypted_columns: list[str]
    range_index: RangeIndex | None
    json_paths: list[Sequence[str]]
    features_checksum: int | None

    @property
    def schema(self) -> FileSchema:
        return self.mapping.stored

    def has_column(self, name: str) -> bool:
        """Return whether the file stores the column `name`, or has it as its range index."""
        return name in self.mapping.types or bool(
            self.range_index and self.range_index.name == name
        )

    @property
    def row_bytes(self) -> int:
        return self.decoded_bytes // max(1, sum(self.row_counts))


def read_footers(
    files: ParquetFiles, snapshot: Snapshot, columns: Collection[str] | None, *, all_nulls: bool
) -> list[Footer]:
    """Summarize the top-level `columns`, or all columns, for each file of `snapshot`.

    Nulls in floats and in lists of text need no `fill_nulls`, so only `all_nulls` counts them.
    """
    summarizer = FooterSummarizer(files, snapshot, columns, all_nulls)
    settings = "footers", columns and sorted(columns), all_nulls, files.int96_unit, snapshot.version
    chunks = map_chunks_across_ranks(summarizer.summarize_files, snapshot.files, settings)
    summaries = [
        ((encoded_schemas[schema_index], tuple(enum_leaves)), fields)
        for encoded_schemas, chunk in chunks
        for schema_index, enum_leaves, *fields in chunk
    ]
    schemas = {key: summarizer.decode_schema(key[0]) for key, _ in summaries}
    name_lists = [columns or (), *(schema.types for schema in schemas.values())]
    canonical_names = find_canonical_names(name_lists, snapshot.partitions)
    mappings = {
        key: ColumnMapping(schema, key[1], snapshot.schema, canonical_names)
        for key, schema in schemas.items()
    }
    footers = []
    for file, (key, (digest, *fields)) in zip(snapshot.files, summaries, strict=True):
        files.digests[file.path] = digest
        footer = Footer(mappings[key], *fields)
        # Another rank's summary has passed through JSON.
        footers.append(
            footer._replace(range_index=footer.range_index and RangeIndex(*footer.range_index))
        )
    if snapshot.schema_metadata:
        footers = list(_apply_schema_metadata(footers, snapshot.schema_metadata))
    return [
        footer._replace(range_index=None) if _is_shadowed(footer, snapshot) else footer
        for footer in footers
    ]


def _apply_schema_metadata(
    footers: list[Footer], key_values: Mapping[bytes, bytes]
) -> Iterator[Footer]:
    """Apply `key_values`, which describes the rows of all files together, to each footer."""
    range_index = find_range_index(key_values, sum(sum(footer.row_counts) for footer in footers))
    json_paths = find_json_paths(key_values)
    for footer in footers:
        yield footer._replace(range_index=range_index, json_paths=json_paths)
        if range_index:
            start = range_index.start + range_index.step * sum(footer.row_counts)
            range_index = range_index._replace(start=start)


def _is_shadowed(footer: Footer, snapshot: Snapshot) -> bool:
    """Return whether a stored column or a partition has the name of the file's range index."""
    name = footer.range_index and footer.range_index.name
    return (
        name in footer.schema.types or name in footer.mapping.types or name in snapshot.partitions
    )


class _SummaryPlan(NamedTuple):
    """What to look up in the footers of all files with one schema.

    Attributes:
        encoded_schema: The Arrow schema as Base64 text.
        fixed_row_bytes: The decoded bytes per row that follow from the types.
        variable_leaves: The index and description of each list or text leaf.
        statistics: For each leaf whose statistics are read: its index, whether its nulls are
            counted, and the type of its bounds if those are needed.
        binary_leaves: The indices of the leaves that may have the ENUM annotation.
    """

    encoded_schema: str
    fixed_row_bytes: int
    variable_leaves: list[tuple[int, Leaf]]
    statistics: list[tuple[int, bool, pa.DataType | None]]
    binary_leaves: list[int]


class FooterSummarizer:
    """Reduces footers to JSON-serializable lists, so that ranks can exchange them."""

    def __init__(
        self,
        files: ParquetFiles,
        snapshot: Snapshot,
        columns: Collection[str] | None,
        all_nulls: bool,
    ) -> None:
        self._files, self._columns, self._all_nulls = files, columns, all_nulls
        self._table_schema, self._partitions = snapshot.schema, snapshot.partitions
        self._plans: dict[bytes, _SummaryPlan] = {}
        self._schemas: dict[str, FileSchema] = {}

    def decode_schema(self, encoded_schema: str) -> FileSchema:
        if encoded_schema not in self._schemas:
            buffer = pa.py_buffer(base64.b64decode(encoded_schema))
            self._schemas[encoded_schema] = FileSchema(pa.ipc.read_schema(buffer))
        return self._schemas[encoded_schema]

    def summarize_files(self, files: Sequence[FileInfo]) -> tuple[list[str], list[list[Any]]]:
        """Return the distinct encoded schemas, and summaries that start with an index into them."""
        storage = self._files.storage
        blocks = [[file] for file in files] if storage.is_remote else list(_iter_blocks(files))
        with closing(ThreadPool(1 if storage.is_remote else 0)) as parser:
            summaries = list(chain(*storage.map(partial(self._summarize_block, parser), blocks)))
        schema_indices: dict[str, int] = {}
        for summary in summaries:
            summary[0] = schema_indices.setdefault(summary[0], len(schema_indices))
        return list(schema_indices), summaries

    def _summarize_block(self, parser: ThreadPool, files: list[FileInfo]) -> list[list[Any]]:
        """Run each step for all `files` before the next, which keeps its code in the CPU cache."""
        fetched = self._map_files(self._files.fetch_footer, files)

        def parse_and_summarize() -> list[list[Any]]:
            schemas = self._map_files(self._files.get_schema, files, fetched)
            footers = self._map_files(self._files.get_metadata, files, fetched)
            return self._map_files(self._summarize_file, files, schemas, footers)

        return parser.call(parse_and_summarize)

    def _map_files(
        self, function: Callable[..., T], files: list[FileInfo], *arguments: list[Any]
    ) -> list[T]:
        """Like `map`, and add the path of the failing file to an error."""
        results: list[T] = []
        try:
            for result in map(function, files, *arguments):
                results.append(result)  # noqa: PERF402 (the handler needs the partial list)
        except Exception:
            with self._files.name_file_in_errors(files[len(results)]):
                raise
        return results

    def _summarize_file(
        self, file: FileInfo, schema: pa.Schema, metadata: pq.FileMetaData
    ) -> list[Any]:
        """Return the encoded schema, the ENUM leaves, the digest, and then `Footer`'s fields."""
        serialized = schema.remove_metadata().serialize().to_pybytes()
        if serialized not in self._plans:
            self._plans[serialized] = self._plan_summary(base64.b64encode(serialized).decode())
        plan = self._plans[serialized]
        enum_leaves = [
            index
            for index in plan.binary_leaves
            if get_parquet_schema(metadata).column(index).converted_type == "ENUM"
        ]
        leaves = self.decode_schema(plan.encoded_schema).leaves
        encrypted = {leaves[i].path[0] for i in self._files.encrypted_leaves.get(file.path, ())}
        row_counts, *column_summary = _summarize_row_groups(metadata, plan)
        # A Delta or Iceberg table has its own schema.
        key_values = (metadata.metadata or {}) if self._table_schema is None else {}
        return [
            plan.encoded_schema,
            enum_leaves,
            self._files.digests[file.path],
            row_counts,
            *column_summary,
            sorted(encrypted),
            find_range_index(key_values, sum(row_counts)),
            find_json_paths(key_values),
            compute_features_checksum(key_values),
        ]

    def _plan_summary(self, encoded_schema: str) -> _SummaryPlan:
        schema, columns = self.decode_schema(encoded_schema), self._columns
        canonical_names = find_canonical_names([columns or (), schema.types], self._partitions)
        mapping = ColumnMapping(schema, (), self._table_schema, canonical_names)
        row_bytes, variable_leaves, statistics = 0, [], []
        for index, leaf in enumerate(mapping.leaves):
            if leaf.path[0] not in (mapping.types if columns is None else columns):
                continue
            is_text = not get_value_bytes(leaf.type)
            if leaf.is_repeated or is_text:
                variable_leaves.append((index, leaf))
            row_bytes += estimate_fixed_row_bytes(leaf)
            accepts_nulls = pa.types.is_floating(leaf.type) or (leaf.is_repeated and is_text)
            should_count_nulls = self._all_nulls or not accepts_nulls
            data_type = normalize_type(leaf.type)
            bounds_type = data_type if is_numeric(data_type) else None
            if should_count_nulls or bounds_type:
                statistics.append((index, should_count_nulls, bounds_type))
        binary_leaves = [i for i, leaf in enumerate(mapping.leaves) if leaf.type == pa.binary()]
        return _SummaryPlan(encoded_schema, row_bytes, variable_leaves, statistics, binary_leaves)


def _iter_blocks(files: Sequence[FileInfo]) -> Iterator[list[FileInfo]]:
    """Yield consecutive `files` of about `_MAX_BLOCK_BYTES` together. A large one ends a block."""
    block, block_bytes = [], 0
    for file in files:
        block.append(file)
        if (block_bytes := block_bytes + file.size) >= _MAX_BLOCK_BYTES:
            yield block
            block, block_bytes = [], 0
    yield block


def _summarize_row_groups(metadata: pq.FileMetaData, plan: _SummaryPlan) -> list[Any]:
    """Return the fields of `Footer` from `row_counts` to `suspect_columns`."""
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    # The file's own `num_rows` is sometimes wrong.
    row_counts = [row_group.num_rows for row_group in row_groups]
    if min(row_counts, default=0) < 0:
        raise OSError("corrupt footer: a row group has a negative number of rows")
    row_groups = [row_group for row_group in row_groups if row_group.num_rows]
    decoded_bytes = plan.fixed_row_bytes * sum(row_counts)
    null_counts, uncounted, list_lengths, extremes = [], [], [], []
    for index, should_count_nulls, bounds_type in plan.statistics:
        statistics = [row_group.column(index).statistics for row_group in row_groups]
        counts = [None if s is None else s.null_count for s in statistics if should_count_nulls]
        if null_count := sum(filter(None, counts)):
            null_counts.append([index, null_count])
        if None in counts:
            uncounted.append(index)
        if bounds_type and (
            bounds := [b for s in statistics if (b := get_raw_bounds(s, bounds_type))]
        ):
            extremes += [index, min(bounds)[0], max(high for _, high in bounds)]
    for index, leaf in plan.variable_leaves:
        chunks = [row_group.column(index) for row_group in row_groups]
        decoded_bytes += estimate_variable_bytes(leaf, chunks)
        if leaf.is_repeated and row_groups:
            lengths = {c.num_values / g.num_rows for c, g in zip(chunks, row_groups, strict=True)}
            length = lengths.pop()
            list_lengths.append([index, 0 if lengths or length % 1 else int(length)])
    suspect = [path.partition(".")[0] for path in find_overflowing_delta_columns(metadata)]
    return [row_counts, decoded_bytes, null_counts, uncounted, list_lengths, extremes, suspect]
