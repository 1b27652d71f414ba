"""Validate the numeric arguments of `CombinedLoader`."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from loaders_combined._nesting import Nesting


def validate_integer(name: str, value: Any, minimum: int | None) -> int:
    """Return `value` as an `int`. A float without a fractional part is accepted."""
    if isinstance(value, bool) or not issubclass(type(value), (int, Real)):
        raise TypeError(f"{name} is {value!r}; pass an integer")
    if value % 1 or (minimum is not None and value < minimum):
        constraint = "" if minimum is None else f" >= {minimum}"
        raise ValueError(f"{name} is {value!r}; pass an integer{constraint}")
    return int(value)


def validate_weights(weights: Any, nesting: Nesting) -> dict[str, float]:
    """Return the weight of each child by name, from `weights` nested like the children."""
    weights_by_name = dict(zip(nesting.names, nesting.flatten(weights, "weights"), strict=True))
    for name, weight in weights_by_name.items():
        if not isinstance(weight, Real):
            raise TypeError(f"the weight of {name} is {weight!r}; pass a number")
        if not 0 <= float(weight) < math.inf:
            raise ValueError(f"the weight of {name} is {weight!r}; pass a finite number >= 0")
    if not any(weights_by_name.values()):
        raise ValueError("all weights are 0; give at least one child a positive weight")
    return {name: float(weight) for name, weight in weights_by_name.items()}


def validate_limits(limits: Any, nesting: Nesting) -> list[int | None]:
    """Return one limit per child, from a number, a flat list, or numbers nested like them."""
    container_types, child_count = (Mapping, list, tuple), len(nesting.names)
    if not isinstance(limits, container_types):
        limits = [limits] * child_count
    elif isinstance(limits, Mapping) or any(isinstance(x, container_types) for x in limits):
        limits = nesting.flatten(limits, "limits")
    if len(limits) != child_count:
        raise ValueError(
            f"limits has {len(limits)} entries, but the loader has {child_count} children; "
            "pass one number, or one for each child"
        )
    return [
        None if limit is None or limit == math.inf else validate_integer("a limit", limit, 0)
        for limit in limits
    ]
