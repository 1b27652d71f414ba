"""Resolves partition values, and prunes files by them before any footer is summarized."""

import datetime
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .._parquet.files import ParquetFiles
from .._petastorm.unischema import Field, read_fields
from .._sources.hive import cast_partition_values
from .._sources.snapshot import Snapshot
from .._storage.file_info import FileInfo
from .filters.parsing import ParsedFilters, match_partitions
from .unification import has_same_ordering

_TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d{1,9})?")


def read_petastorm_fields(
    files: ParquetFiles, snapshot: Snapshot, columns: Collection[str] | None
) -> dict[str, Field]:
    """Return the fields for `columns` from the Petastorm schemas in `_common_metadata`."""

    def read_key_values(root: str) -> dict[bytes, bytes]:
        file = files.storage.probe(f"{root}/_common_metadata")
        if not isinstance(file, FileInfo):
            return {}
        with files.name_file_in_errors(file):
            return dict(files.get_metadata(file).metadata or {})

    return read_fields(files.storage.map(read_key_values, snapshot.root_directories), columns)


def get_partition_values(
    snapshot: Snapshot, types: Mapping[str, pa.DataType]
) -> dict[str, pa.Array]:
    """Return a table's partition values, or directory names cast to `types` or inferred types."""
    if snapshot.schema is not None:
        return snapshot.partitions
    texts = snapshot.partitions.items()
    return {name: cast_partition_values(name, values, types.get(name)) for name, values in texts}


def prune_files(
    files: ParquetFiles,
    snapshot: Snapshot,
    partitions: Mapping[str, pa.Array],
    filters: ParsedFilters,
) -> NDArray[np.bool_]:
    """Return a mask of the files that may match `filters`. One always stays, for its schema."""
    keep = match_partitions(filters, partitions, len(snapshot.files))
    if snapshot.schema is None:
        # A stored column takes precedence over a partition of that name. Polars writes both.
        with files.name_file_in_errors(file := snapshot.files[keep.argmax()]):
            stored_types = {field.name: field.type for field in files.get_schema(file)}
        comparable = {
            n: v
            for n, v in partitions.items()
            if has_same_ordering(stored_types.get(n, v.type), v.type)
        }
        if len(comparable) < len(partitions):
            keep = match_partitions(filters, comparable, len(snapshot.files))
    keep |= [file.path in snapshot.unpartitioned_paths for file in snapshot.files]
    keep[0] |= not keep.any()
    return keep


def format_time_literals(filters: ParsedFilters, snapshot: Snapshot) -> ParsedFilters:
    """Format the timestamps in `filters` like the directory names that they are compared with.

    Timestamp partitions stay text, which sorts chronologically only within one format.
    """
    if not isinstance(filters, list) or snapshot.schema is not None:
        return filters
    widths = {}
    for name, values in snapshot.partitions.items():
        texts = values.drop_null().unique().to_pylist()
        if len(set(map(len, texts))) == 1 and all(map(_TIMESTAMP_PATTERN.fullmatch, texts)):
            widths[name] = len(texts[0])
    return [
        [
            (name, op, _format_time_literal(value, widths[name]) if name in widths else value)
            for name, op, value in all_of
        ]
        for all_of in filters
    ]


def _format_time_literal(value: Any, width: int) -> Any:
    if isinstance(value, list):
        return [_format_time_literal(item, width) for item in value]
    try:
        time = datetime.datetime.fromisoformat(str(value))
    except ValueError:
        return value
    if time.tzinfo or len(str(value)) > len("0000-00-00 00:00:00.000000"):
        return value
    text = time.isoformat(" ", "microseconds") + "000"
    return text if text[width:].strip("0.") else text[:width]
