"""Parses Hive partitions: columns whose values come from `name=value` directories."""

import datetime
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from urllib.parse import unquote

import pyarrow as pa

_TRAILING_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)+$")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_DUCKDB_NULL = "NULL"  # Null in a column of numbers or dates, and literal in one of strings.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
# As Python, Arrow, Java and Rust print floats. "1.10", "007" and "1e5" stay strings.
_FLOAT = re.compile(
    r"-?((0|[1-9][0-9]{0,15})(\.(0|[0-9]*[1-9]))?"
    r"|[1-9](\.[0-9]*[1-9])?e[-+][0-9]{1,3}|[1-9]\.[0-9]+[eE]-?[0-9]{1,3})"
)


def is_partition(directory_name: str) -> bool:
    """Return whether `directory_name` has the form `name=value`."""
    return directory_name.find("=") > 0


def get_table_root(directory: str) -> str:
    """Return `directory` without its trailing partition directories."""
    return _TRAILING_PARTITIONS.sub("", directory)


def parse_partitions(paths: Sequence[str]) -> tuple[dict[str, pa.Array], list[bool]]:
    """Return each partition column's string for each path, and which paths lack a column."""
    partitions_by_path = []
    for path in paths:
        pairs = (name.split("=", 1) for name in path.split("/")[:-1] if is_partition(name))
        partitions_by_path.append(
            {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}
        )
    names = dict.fromkeys(name for texts in partitions_by_path for name in texts)
    columns = {
        name: pa.array([texts.get(name) for texts in partitions_by_path], pa.string())
        for name in names
    }
    return columns, [len(texts) < len(names) for texts in partitions_by_path]


def cast_partition_values(
    name: str, texts: pa.Array, declared_type: pa.DataType | None
) -> pa.Array:
    """Cast the strings of partition `name` to `declared_type`, else to an inferred type.

    A type is inferred only if every string round-trips through it, so "007" stays a string.
    """
    distinct = set(texts.drop_null().unique().to_pylist()) - {_DUCKDB_NULL}
    inferred_types = (
        data_type
        for matches_type, data_type in _INFERENCE_RULES
        if distinct and all(map(matches_type, distinct))
    )
    data_type = declared_type or next(inferred_types, pa.string())
    if data_type not in (pa.string(), pa.binary()):
        texts = pa.array(
            [None if text == _DUCKDB_NULL else text for text in texts.to_pylist()], pa.string()
        )
    try:
        return texts.cast(data_type)
    except pa.ArrowException as error:
        raise ValueError(
            f"cannot cast a value of partition {name!r} to {data_type}: {error}"
        ) from error


def match_inferred_type(texts: pa.Array, data_type: pa.DataType) -> list[bool]:
    """Return whether each of `texts` is consistent with having inferred `data_type`."""
    matches_type = next(
        (
            matches_type
            for matches_type, inferred_type in _INFERENCE_RULES
            if inferred_type == data_type
        ),
        None,
    )
    return [
        not matches_type or text in (None, _DUCKDB_NULL) or matches_type(text)
        for text in texts.to_pylist()
    ]


def is_integer(text: str) -> bool:
    """Return whether `text` is the canonical decimal form of an int64."""
    return bool(_INTEGER.fullmatch(text)) and -(2**63) <= int(text) < 2**63


def _is_date(text: str) -> bool:
    try:
        return str(datetime.date.fromisoformat(text)) == text
    except ValueError:
        return False


def _is_float(text: str) -> bool:
    return bool(_FLOAT.fullmatch(text)) and Decimal(repr(float(text))) == Decimal(text)


_INFERENCE_RULES: list[tuple[Callable[[str], bool], pa.DataType]] = [
    (is_integer, pa.int64()),
    (_is_date, pa.date32()),
    (_is_float, pa.float64()),
]
INFERRED_TYPES = {
    str(data_type): data_type
    for data_type in (pa.string(), *(data_type for _, data_type in _INFERENCE_RULES))
}
