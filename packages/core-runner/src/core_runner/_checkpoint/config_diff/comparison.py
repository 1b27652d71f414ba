"""Compares and merges settings, and formats their differences."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from core_runner._utils.errors import join_truncated

Settings = dict[str, Any]

_MAX_VALUE_LENGTH, _MAX_LISTED_CHANGES = 120, 10


class Change(NamedTuple):
    subject: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.subject} was {_format_value(self.old)} and is now {_format_value(self.new)}"


def format_changes(changes: list[Change]) -> str:
    return join_truncated(list(dict.fromkeys(map(str, changes))), _MAX_LISTED_CHANGES)


def _format_value(value: Any) -> str:
    text = repr(_to_builtin(value))
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."


def _to_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_builtin(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_builtin(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def is_equivalent(first: Any, second: Any) -> bool:
    """Compare two settings. A number equals a tensor of that number, and NaN equals NaN."""
    first, second = _to_builtin(first), _to_builtin(second)
    return bool(first == second) or repr(first) == repr(second)


def _is_record(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(type(key) is str for key in value)


def _is_record_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_record, value))


def flatten_settings(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value with its dotted path through nested settings and lists of settings."""
    for key, value in settings.items():
        if _is_record_list(value):
            value = {str(index): item for index, item in enumerate(value)}
        if _is_record(value):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def find_changed_keys(old: Settings, new: Settings) -> list[str]:
    """Return the common keys whose values differ. Releases of torch add and remove other keys."""
    return [key for key in new if key in old and not is_equivalent(old[key], new[key])]


def merge_three_way(new: Any, base: Any, saved: Any) -> Any:
    """Return `saved`, with the values of `new` wherever `new` differs from `base`."""
    if is_equivalent(new, base):
        return saved
    if all(map(_is_record, (new, base, saved))):
        return {
            key: merge_three_way(value, base[key], saved[key])
            if key in base and key in saved
            else value
            for key, value in new.items()
        }
    if all(map(_is_record_list, (new, base, saved))) and len(new) == len(base):
        return [merge_three_way(*items) for items in zip(new, base, saved, strict=False)]
    return new
