"""Arrow fields whose metadata maps a table's columns to the columns in its data files."""

import json
from collections.abc import Iterable, Sequence

import pyarrow as pa

FieldPath = tuple[str, ...]  # A column's name, then those of struct fields.

_FIELD_ID_KEY = b"PARQUET:field_id"
_STORED_NAMES_KEY = b"stored_names"
_DEFAULT_KEY = b"default"


def create_table_field(
    name: str,
    data_type: pa.DataType,
    stored_names: Sequence[str],
    field_id: int | None = None,
    default: pa.Array | None = None,
) -> pa.Field:
    """Return a field that files store under `field_id`, or else under one of `stored_names`.

    `default` is an array of one value, which the field has in files that lack it.
    """
    metadata = {_STORED_NAMES_KEY: json.dumps([name.lower() for name in stored_names]).encode()}
    if field_id is not None:
        metadata[_FIELD_ID_KEY] = str(field_id).encode()
    field = pa.field(name, data_type, metadata=metadata)
    return field if default is None else with_default(field, (), default)


def with_default(field: pa.Field, path: FieldPath, default: pa.Array) -> pa.Field:
    """Return `field` with `default` for the struct field that `path` leads to, or for itself."""
    if not path:
        serialized = pa.record_batch([default], [field.name]).serialize().to_pybytes()
        return field.with_metadata(field.metadata | {_DEFAULT_KEY: serialized})
    children = [with_default(f, path[1:], default) if f.name == path[0] else f for f in field.type]
    return field.with_type(pa.struct(children))


def match_fields(
    stored_fields: Iterable[pa.Field], fields: Iterable[pa.Field]
) -> list[pa.Field | None]:
    """Return the table field for each of `stored_fields`, or None if the table has dropped it."""
    by_id: dict[bytes | None, pa.Field] = {}
    by_name: dict[str, pa.Field] = {}
    for field in fields:
        by_id[field.metadata.get(_FIELD_ID_KEY)] = field
        by_name |= dict.fromkeys(json.loads(field.metadata[_STORED_NAMES_KEY]), field)
    by_id.pop(None, None)

    def find_match(field: pa.Field) -> pa.Field | None:
        field_id = (field.metadata or {}).get(_FIELD_ID_KEY)
        return by_id.get(field_id) if by_id and field_id else by_name.get(field.name.lower())

    return list(map(find_match, stored_fields))


def has_default(field: pa.Field) -> bool:
    return _DEFAULT_KEY in (field.metadata or {})


def create_default_values(field: pa.Field, row_count: int) -> pa.Array:
    """Return `row_count` values for a `field` that a file lacks: its default, else null."""
    if not has_default(field):
        return pa.nulls(row_count, field.type)
    batch = pa.ipc.read_record_batch(pa.py_buffer(field.metadata[_DEFAULT_KEY]), pa.schema([field]))
    return batch[0].take(pa.repeat(0, row_count))
