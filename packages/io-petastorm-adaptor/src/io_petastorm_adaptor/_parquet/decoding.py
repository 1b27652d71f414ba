"""Decodes columns of an open file with Arrow."""

from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, groupby, islice

import pyarrow as pa
import pyarrow.parquet as pq

from .int96 import verify_timestamps
from .pages.dictionary_reader import read_large_dictionaries
from .pages.list_reader import read_long_lists
from .pages.pages import create_file_reader
from .pages.pyarrow14 import check_pages
from .record_batches import RowQueue
from .schema import OpenFile, get_parquet_schema, open_reader
from .sizes import has_repeated_text

Columns = Mapping[str, Sequence[int]]  # Top-level columns, each with the leaves to decode.

_CHECKSUM_OPTIONS = {"page_checksum_verification": True} if pa.cpp_version_info.major >= 15 else {}
# A `PythonFile` is remote, and each of its reads takes the GIL.
_BUFFER_BYTES = {pa.OSFile: 64 << 10, pa.PythonFile: 256 << 10}
if pa.cpp_version_info.major in (17, 18):
    _BUFFER_BYTES = {}  # Their buffered stream fails or crashes near the end of a column chunk.
_MAX_COLUMNS_PER_CALL = 48


def decode_columns(
    opened: OpenFile,
    columns: Columns,
    int96_unit: str,
    batch_row_count: int | None = None,
    use_threads: bool = False,
    *,
    dictionary_leaves: Collection[int] = (),
    dictionary_columns: Collection[str] = (),
) -> Generator[pa.RecordBatch, None, None]:
    """Yield the rows of `opened`, `batch_row_count` at a time or else all at once.

    Args:
        dictionary_leaves: Leaves that are decoded as dictionary arrays.
        dictionary_columns: Columns whose text leaves are decoded so if their values repeat, or if
            that is faster.
    """
    metadata, schema = opened.metadata, opened.schema
    if not columns:
        row_count = sum(
            metadata.row_group(row_group_index).num_rows
            for row_group_index in opened.row_group_indices
        )
        yield from pa.table({"": pa.nulls(row_count)}).select([]).to_batches(batch_row_count)
        return
    read = create_file_reader(opened.source)

    selected = (
        chain(*map(columns.__getitem__, dictionary_columns)) if schema.variable_leaves else ()
    )
    text_leaves = [leaf for leaf in selected if not schema.value_bytes[leaf]]

    def find_dictionary_leaves(row_group_index: int) -> list[int]:
        chunks = metadata.row_group(row_group_index)
        return [
            *dictionary_leaves,
            *(index for index in text_leaves if has_repeated_text(read, chunks.column(index))),
        ]

    has_nested_dictionaries = not schema.nested_dictionary_columns.isdisjoint(columns)
    for leaves, run in groupby(opened.row_group_indices, find_dictionary_leaves):
        # Each row group has its own dictionary, and Arrow cannot nest several.
        decodes_separately = has_nested_dictionaries or any(
            schema.leaves[index].path[0] in schema.nested_columns for index in leaves
        )
        for row_group_indices in (
            [[row_group_index] for row_group_index in run] if decodes_separately else [list(run)]
        ):
            run_file = opened._replace(row_group_indices=row_group_indices)
            decode_in_unit = partial(
                _decode_in_unit, run_file, leaves, dictionary_columns, batch_row_count, use_threads
            )
            int96_columns = _select_int96_columns(opened, columns)
            if not int96_columns:
                yield from decode_in_unit(columns, int96_unit)
                continue
            other_unit = "us" if int96_unit == "ns" else "ns"
            with closing(decode_in_unit(int96_columns, other_unit)) as other_unit_rows:
                yield from _verify_int96(
                    decode_in_unit(columns, int96_unit), RowQueue(other_unit_rows)
                )


def _select_int96_columns(opened: OpenFile, columns: Columns) -> Columns:
    timestamps = opened.schema.timestamp_leaves
    return {
        name: leaves
        for name, leaves in (columns.items() if timestamps else ())
        for leaf in timestamps.intersection(leaves)
        if get_parquet_schema(opened.metadata).column(leaf).physical_type == "INT96"
    }


def _verify_int96(
    batches: Iterator[pa.RecordBatch], other_unit_rows: RowQueue
) -> Iterator[pa.RecordBatch]:
    for batch in filter(len, batches):
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        other = other_unit_rows.take(batch.num_rows)
        for name in other.column_names:
            arrays[name] = verify_timestamps(name, arrays[name], other[name].combine_chunks())
        yield pa.RecordBatch.from_pydict(arrays)


def _decode_in_unit(
    opened: OpenFile,
    dictionary_leaves: list[int],
    dictionary_columns: Collection[str],
    batch_row_count: int | None,
    use_threads: bool,
    columns: Columns,
    int96_unit: str,
) -> Generator[pa.RecordBatch, None, None]:
    reader = open_reader(
        opened.source,
        int96_unit,
        metadata=opened.metadata,
        read_dictionary=dictionary_leaves or None,
        buffer_size=_BUFFER_BYTES.get(type(opened.source), 0),
        **_CHECKSUM_OPTIONS,
    )
    if not _CHECKSUM_OPTIONS:
        check_pages(opened, chain(*columns.values()))

    dictionary_names = set(dictionary_columns)

    def decode_names(names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        arrays: Mapping[str, pa.ChunkedArray] = {}
        # Arrow's threads decode columns in parallel, while dictionaries are read serially.
        if batch_row_count is None and not use_threads:
            arrays = read_large_dictionaries(opened, filter(dictionary_names.__contains__, names))
        selected = {name: columns[name] for name in names if name not in arrays}
        return decode_with_arrow(
            reader, opened.row_group_indices, batch_row_count, use_threads, arrays, selected
        )

    yield from read_long_lists(opened, list(columns), decode_names, batch_row_count, use_threads)


def decode_with_arrow(
    reader: pq.ParquetReader,
    row_group_indices: Sequence[int],
    batch_row_count: int | None,
    use_threads: bool,
    decoded: Mapping[str, pa.ChunkedArray],
    columns: Columns,
) -> Iterator[pa.RecordBatch]:
    """Yield `columns`, after the arrays in `decoded`, which requires no `batch_row_count`."""
    if batch_row_count is not None:
        yield from reader.iter_batches(
            batch_row_count, row_group_indices, list(chain(*columns.values())), use_threads
        )
        return
    # Arrow holds each column's pages and dictionary until the whole call ends.
    remaining_leaves, tables = iter(columns.values()), [pa.table(decoded)] if decoded else []
    while leaves := list(chain(*islice(remaining_leaves, _MAX_COLUMNS_PER_CALL))):
        tables.append(reader.read_row_groups(row_group_indices, leaves, use_threads))
    if len(tables) > 1:
        arrays = [column for table in tables for column in table.columns]
        tables = [pa.table(arrays, [*decoded, *columns])]
    yield from tables[0].to_batches()
