"""Validate a batch's conversations and tools, and remove the nulls that Arrow structs add."""

import json
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np

from .spans import Conversation

_SEQUENCE_TYPES = (list, tuple, np.ndarray)


def parse_conversations(key: str, rows: Iterable[Any]) -> list[Conversation]:
    """Return the messages of each of `rows`, without null fields other than `content`.

    Templates test for the presence of fields such as `tool_calls`, and print a call's arguments.
    """
    rows = list(rows)
    for row in rows:
        _validate_conversation(key, row)
    if any(len(message) > 2 for row in rows for message in row):
        rows = _remove_struct_nulls(rows, kept_field="content")
    return [
        [{k: v for k, v in x.items() if v is not None or k == "content"} for x in row]
        for row in rows
    ]


def parse_tools(rows: Iterable[Any]) -> list[list[Any] | None]:
    """Return the tool definitions of each of `rows`, or `None` for a row that has none."""
    rows = [
        json.loads(x) if isinstance(x, str) and x else x for x in _remove_struct_nulls(list(rows))
    ]
    return [list(tools) if tools is not None and len(tools) else None for tools in rows]


def _validate_conversation(key: str, row: Any) -> None:
    is_list = isinstance(row, _SEQUENCE_TYPES) and len(row)
    if not is_list or not all(isinstance(x, dict | Mapping) and x.get("role") for x in row):
        raise ValueError(
            f"a row of {key!r} is {row!r:.200}; it must be a non-empty list of messages, such as "
            "[{'role': 'user', 'content': 'Hi'}, {'role': 'assistant', 'content': 'Hello'}]"
        )
    if all(message["role"] == "assistant" for message in row):
        raise ValueError(
            f"a row of {key!r} has only the assistant's messages, {row!r:.200}; prepend the "
            "messages of its prompt"
        )
    for message in row:
        if message.get("content", "") is None and message.get("tool_calls") is None:
            raise ValueError(f"a message of {key!r} has a null content: {message!r:.200}")


def _remove_struct_nulls(values: list[Any], kept_field: str | None = None) -> list[Any]:
    """Return the `values` of one column or nested field, without the null fields of its structs.

    An Arrow struct has the fields of all rows, so a call of one tool gets null for the arguments of
    every other. Mappings whose keys differ are not structs, but JSON, and keep their nulls.

    Args:
        values: One value for each occurrence of the field in the batch.
        kept_field: A field of the outermost structs that is kept even if it is null.
    """
    present = [value for value in values if value is not None]
    if not present:
        return values
    results: Iterable[Any]
    if all(isinstance(value, _SEQUENCE_TYPES) for value in present):
        items = iter(_remove_struct_nulls(list(chain.from_iterable(present)), kept_field))
        results = (list(islice(items, len(value))) for value in present)
    elif all(isinstance(value, Mapping) and value.keys() == present[0].keys() for value in present):
        fields = {name: _remove_struct_nulls([x[name] for x in present]) for name in present[0]}
        results = (
            {k: fields[k][i] for k, v in struct.items() if v is not None or k == kept_field}
            for i, struct in enumerate(present)
        )
    else:
        return values
    remaining = iter(results)
    return [None if value is None else next(remaining) for value in values]
