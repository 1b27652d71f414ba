"""Evaluates filters that are lists of `(column, operator, value)`."""

import hashlib
import math
import operator
import reprlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from ..._utils.arrow_types import is_bytes
from ..._utils.errors import make_unknown_name_error
from .bounds import Bounds
from .literals import convert_literal, to_comparable

Condition = tuple[str, str, Any]

_ORDERINGS = {
    "<": ("less", operator.lt),
    "<=": ("less_equal", operator.le),
    ">": ("greater", operator.gt),
    ">=": ("greater_equal", operator.ge),
}
_OPERATORS = ("=", "==", "!=", *_ORDERINGS, "in", "not in")


class ConditionFilter:
    """Keeps the rows for which all conditions of at least one list hold."""

    def __init__(
        self,
        any_of: list[list[Condition]],
        names: Sequence[str],
        get_type: Callable[[str], pa.DataType],
    ) -> None:
        self.columns = list(dict.fromkeys(name for all_of in any_of for name, _, _ in all_of))
        for name in self.columns:
            if name not in names:
                raise make_unknown_name_error("filters", name, names)
        self._any_of = [
            [_create_predicate(*condition, get_type(condition[0])) for condition in all_of]
            for all_of in any_of
        ]
        self.identity = hashlib.sha256(repr(self._any_of).encode()).hexdigest()
        self.text = " or ".join(" and ".join(map(_format_condition, all_of)) for all_of in any_of)

    def compute_mask(self, arrays: Mapping[str, pa.Array], row_count: int) -> NDArray[np.bool_]:
        return self._combine_masks(lambda predicate: predicate.compute_mask(arrays[predicate.name]))

    def match_bounds(self, bounds: Mapping[str, Bounds], row_group_count: int) -> NDArray[np.bool_]:
        return self._combine_masks(lambda predicate: predicate.match_bounds(bounds[predicate.name]))

    def _combine_masks(self, evaluate: Callable[["_Predicate"], Any]) -> NDArray[np.bool_]:
        masks = [np.logical_and.reduce(list(map(evaluate, all_of))) for all_of in self._any_of]
        return np.asarray(np.logical_or.reduce(masks), np.bool_)


def parse_conditions(filters: Any) -> list[list[Condition]]:
    """Validate `filters`, and return them in disjunctive normal form. Iterators are consumed."""

    def is_condition(item: Any) -> bool:
        return isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[0], str)

    if isinstance(filters, list | tuple):
        any_of = [filters] if all(map(is_condition, filters)) else filters
        if all(isinstance(x, list | tuple) and x and all(map(is_condition, x)) for x in any_of):
            return [[_validate_condition(*condition) for condition in all_of] for all_of in any_of]
    raise TypeError(
        "filters must be a pyarrow expression, a list of (column, operator, value) or a list of "
        f"such lists, not {filters!r}"
    )


def _validate_condition(name: str, operator: str, value: Any) -> Condition:
    if operator not in _OPERATORS:
        raise ValueError(f"filters has the operator {operator!r}; use one of {_OPERATORS}")
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    needs_list = operator.endswith("in")
    if needs_list == (isinstance(value, str | bytes) or not isinstance(value, Iterable)):
        raise TypeError(f"filters: {operator!r} needs {'a list' if needs_list else 'one value'}")
    if value is None:
        raise ValueError(f"no row is {operator} None; use pc.field({name!r}).is_null()")
    if isinstance(value, set | frozenset):  # Its order differs between processes.
        value = sorted(value, key=repr)
    return name, operator, list(value) if needs_list else value


def _format_condition(condition: Condition) -> str:
    name, operator, value = condition
    return f"({name} {operator} {reprlib.repr(value) if isinstance(value, list) else repr(value)})"


class _Predicate:
    """One condition on a column. The base class matches no value, for a column of null type."""

    def __init__(self, name: str, null_passes: bool) -> None:
        self.name, self._null_passes = name, null_passes

    def __repr__(self) -> str:
        return repr({key: value for key, value in vars(self).items() if key != "_arrow"})

    def compute_mask(self, array: pa.Array) -> NDArray[np.bool_]:
        if array.null_count == len(array):
            return np.full(len(array), self._null_passes)
        passes = self._match_values(to_comparable(array))
        if array.null_count:
            passes = pc.if_else(array.is_valid(), passes, self._null_passes)
        return np.asarray(passes.to_numpy(zero_copy_only=False))

    def match_bounds(self, bounds: Bounds) -> list[bool]:
        lows = highs = [None] * len(bounds.low)
        if bounds.low.null_count < len(bounds.low):
            lows, highs = (
                to_comparable(bounds.low).to_pylist(),
                to_comparable(bounds.high).to_pylist(),
            )
        return [
            (nulls and self._null_passes)
            or (values and (low is None or self._can_match_range(low, high)))
            for low, high, nulls, values in zip(lows, highs, *bounds[2:], strict=True)
        ]

    def _match_values(self, array: pa.Array) -> pa.Array:
        return pa.repeat(False, len(array))

    def _can_match_range(self, low: Any, high: Any) -> bool:
        """Return whether NaN, or a value in `[low, high]`, may match."""
        return False


class _OrderingPredicate(_Predicate):
    def __init__(self, name: str, operator: str, value: Any, data_type: pa.DataType) -> None:
        super().__init__(name, null_passes=False)
        self._operator, self._value = operator, value
        self._arrow = pa.scalar(
            value, pa.float64() if pa.types.is_floating(data_type) else data_type
        )

    def _match_values(self, array: pa.Array) -> pa.Array:
        return pc.call_function(_ORDERINGS[self._operator][0], [array, self._arrow])

    def _can_match_range(self, low: Any, high: Any) -> bool:
        nearest = low if self._operator.startswith("<") else high
        return nearest != nearest or bool(_ORDERINGS[self._operator][1](nearest, self._value))


class _MembershipPredicate(_Predicate):
    def __init__(
        self,
        name: str,
        values: list[Any],
        data_type: pa.DataType,
        is_negated: bool,
        null_passes: bool,
    ) -> None:
        super().__init__(name, null_passes)
        self._is_negated, self._is_floating = is_negated, pa.types.is_floating(data_type)
        self._has_nan = any(value != value for value in values)
        self._values = sorted({value for value in values if value == value})
        # Arrow compares bit patterns, so it needs both signs of zero.
        zeros = [0.0, -0.0] if self._is_floating and 0 in self._values else []
        self._arrow = pa.array(
            self._values + zeros, pa.float64() if self._is_floating else data_type
        )

    def _match_values(self, array: pa.Array) -> pa.Array:
        if len(self._arrow) == 1:
            found = pc.equal(array, self._arrow[0])
        else:
            found = pc.is_in(array.cast(self._arrow.type), self._arrow)
        found = pc.or_(found, pc.is_nan(array)) if self._has_nan and self._is_floating else found
        return pc.invert(found) if self._is_negated else found

    def _can_match_range(self, low: Any, high: Any) -> bool:
        if self._is_floating and self._has_nan != self._is_negated:
            return True
        first = bisect_left(self._values, low)
        is_listed = first < len(self._values) and self._values[first] <= high
        return bool(not (is_listed and low == high) if self._is_negated else is_listed)


def _create_predicate(name: str, operator: str, value: Any, data_type: pa.DataType) -> _Predicate:
    """Return the predicate that compares a column of `data_type` with `value` exactly."""
    operands = value if operator.endswith("in") else [value]
    values = [item for item in operands if item is not None and getattr(item, "is_valid", True)]
    is_negated = operator in ("!=", "not in")
    null_passes = operator.endswith("in") and is_negated != (len(values) < len(operands))
    if pa.types.is_null(data_type):
        return _Predicate(name, null_passes)
    try:
        comparable_type = to_comparable(pa.nulls(0, data_type)).type
    except TypeError:
        raise ValueError(
            f"filters names {name!r}, which is {data_type}; a condition needs a column of single "
            f"values. For a struct's field, use an expression such as pc.field({name!r}, 'FIELD')"
        ) from None
    values = [_convert_operand(name, item, data_type) for item in values]
    if value_range := _get_value_range(comparable_type):
        if operator in _ORDERINGS:
            if values[0] != values[0]:
                return _Predicate(name, null_passes=False)
            operator, values[0] = _round_comparison(operator, values[0], value_range)
        values = [
            int(item)
            for item in values
            if value_range.start <= item < value_range.stop and item % 1 == 0
        ]
        if pa.types.is_decimal(comparable_type):
            values = [Decimal(f"{item}E{-comparable_type.scale}") for item in values]
    if operator in _ORDERINGS:
        return _OrderingPredicate(name, operator, values[0], comparable_type)
    return _MembershipPredicate(name, values, comparable_type, is_negated, null_passes)


def _convert_operand(name: str, value: Any, data_type: pa.DataType) -> Any:
    try:
        return convert_literal(value, data_type)
    except (TypeError, ValueError, ArithmeticError, pa.ArrowException) as error:
        hint = "; write the value as a string, as it appears in the data or in directory names"
        raise ValueError(
            f"filters compares {name!r}, which is {data_type}, with {value!r}"
            f"{hint * is_bytes(data_type)}"
        ) from error


def _get_value_range(data_type: pa.DataType) -> range | None:
    """Return all values of an integer type, or of a decimal type in units of its last digit."""
    if pa.types.is_decimal(data_type):
        return range(1 - 10**data_type.precision, 10**data_type.precision)
    if pa.types.is_integer(data_type):
        first = -(2 ** (data_type.bit_width - 1)) if pa.types.is_signed_integer(data_type) else 0
        return range(first, first + 2**data_type.bit_width)
    return None


def _round_comparison(operator: str, value: Any, value_range: range) -> tuple[str, int]:
    """Return an equivalent comparison with a value in `value_range`: `x < 2.5` is `x < 3`."""
    is_upper_bound = operator.startswith("<")
    if value < value_range.start:
        return "<" if is_upper_bound else ">=", value_range.start
    if value > value_range.stop - 1:
        return "<=" if is_upper_bound else ">", value_range.stop - 1
    return operator, math.ceil(value) if operator in ("<", ">=") else math.floor(value)
