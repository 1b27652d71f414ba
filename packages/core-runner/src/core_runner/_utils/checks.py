"""Argument validation, and predicates on names and objects."""

import difflib
import numbers
from collections.abc import Collection, Mapping
from typing import Any


def is_training_loader(loader_name: str) -> bool:
    return loader_name.startswith("train")


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_package_function(function: object) -> bool:
    """Return whether core-runner defines `function`, rather than the user."""
    return (getattr(function, "__module__", None) or "").startswith("core_runner.")


def as_list(value: Any) -> list[Any]:
    """Return the members of an argument that is None, one object, a sequence or a mapping."""
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, (list, tuple)):
        return list(value)
    return [] if value is None else [value]


def require_count(name: str, value: object, *, minimum: int = 1) -> None:
    """Raise `ValueError` unless the argument `name` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def require_name(argument: str, name: object, known: Collection[str]) -> None:
    """Raise `ValueError` unless `name` is in `known`, and suggest the closest match."""
    if name not in known:
        near = difflib.get_close_matches(str(name), known, n=1)
        hint = f"; did you mean {near[0]!r}?" if near else ""
        raise ValueError(f"{argument} names {name!r}, which is not one of {list(known)}{hint}")
