"""Argument validation."""

import operator
from collections.abc import Callable
from typing import Any


def validate_integer(name: str, value: Any, minimum: int) -> int:
    """Return the argument `name` as an int, if `value` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return operator.index(value)


def check_callable(name: str, value: Callable[..., Any]) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")
