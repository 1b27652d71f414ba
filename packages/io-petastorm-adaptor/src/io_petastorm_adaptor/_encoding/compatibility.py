"""Checks that a loader's encodings extend those that another run's loader states record."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._columns.base import Encoding
from .._columns.batch_schema import ENCODING_SEPARATOR

# The result of `BatchSchema.get_description`: the columns and the encodings of each batch entry.
Description = Mapping[str, Sequence[str]]

_STATE_KEYS = {"format", "order", "share", "entries"}


def require_extended_encodings(
    description: Description, encodings: Mapping[str, Encoding], states: Any
) -> None:
    """Raise `ValueError` unless every column keeps the ids or scores that it has in `states`.

    If several saved loaders read a column, matching one of them is enough. A column that none read
    is compared with the encodings of the saved entry of the same key, as it feeds the same input.
    """
    saved = list(_find_descriptions(states))
    saved_columns = {column for old in saved for column in _parse_identities(old)}
    for key, sources in description.items():
        columns = _parse_identities({key: sources})
        inner_fields = {name for name in saved_columns if name.startswith(_get_prefixes(columns))}
        for column in sorted(columns.keys() | inner_fields):
            encoding = encodings.get(column)
            identities = _get_saved_identities(column, saved)
            if not identities and encoding is not None:
                entries = (_parse_identities({key: old[key]}) for old in saved if key in old)
                identities = [x for entry in entries for x in entry.values() if x is not None]
            if identities and not any(_extends(encoding, x) for x in identities):
                raise ValueError(
                    f"column {column!r} of entry {key!r} has "
                    f"{encoding.identity if encoding else 'no encoding'}, but the saved run had "
                    f"{identities[0] or 'no encoding'}; load that run's encoder with Encoder.load, "
                    "and add categories with update_vocabularies instead of fit"
                )


def _extends(encoding: Encoding | None, identity: str | None) -> bool:
    if encoding is None or identity is None:
        return encoding is None and identity is None
    return encoding.extends(identity)


def _get_prefixes(columns: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(f"{column}." for column in columns)


def _get_saved_identities(column: str, saved: Sequence[Description]) -> list[str | None]:
    """Return the identity of `column` in each loader that read it, alone or inside a struct."""
    return [
        identities.get(column)
        for identities in map(_parse_identities, saved)
        if f"{column}.".startswith(_get_prefixes(identities))
    ]


def _parse_identities(description: Description) -> dict[str, str | None]:
    """Map each column that is read to its encoding's identity, or to None if it has none."""
    identities: dict[str, str | None] = {}
    for source in (source for sources in description.values() for source in sources):
        column, is_encoded, identity = source.rpartition(ENCODING_SEPARATOR)
        if is_encoded:
            identities[column] = identity
        else:
            identities.setdefault(source, None)
    return identities


def _find_descriptions(state: Any) -> Iterator[Description]:
    """Yield the description of each `ParquetLoader` state that is nested in `state`.

    States of format 1, and those of a loader that could not open its data, have none.
    """
    if isinstance(state, Mapping) and state.keys() >= _STATE_KEYS:
        yield from filter(None, state["entries"])
    elif isinstance(state, Mapping | list | tuple):
        for child in state.values() if isinstance(state, Mapping) else state:
            yield from _find_descriptions(child)
