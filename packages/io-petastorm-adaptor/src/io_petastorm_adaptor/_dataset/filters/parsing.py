"""Parses both forms of `filters`, binds them to columns, and matches them with partitions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .bounds import Bounds
from .conditions import Condition, ConditionFilter, parse_conditions
from .expressions import ExpressionFilter

Filters: TypeAlias = pc.Expression | Sequence[Condition] | Sequence[Sequence[Condition]]
ParsedFilters: TypeAlias = pc.Expression | list[list[Condition]]


class Filter(Protocol):
    """`filters`, bound to a dataset's columns.

    Attributes:
        columns: The columns that the filter reads.
        text: A description, for messages and states.
        identity: Equal only for equal filters, unlike `text`, which abbreviates long lists.
    """

    columns: list[str]
    text: str
    identity: str

    def compute_mask(self, arrays: Mapping[str, pa.Array], row_count: int) -> NDArray[np.bool_]:
        """Return which of the `row_count` rows in `arrays` match."""

    def match_bounds(self, bounds: Mapping[str, Bounds], row_group_count: int) -> NDArray[np.bool_]:
        """Return which of the row groups with these `bounds` may have a matching row."""


def parse_filters(filters: Filters | None) -> ParsedFilters | None:
    if filters is None or (isinstance(filters, list | tuple) and not filters):
        return None
    return filters if isinstance(filters, pc.Expression) else parse_conditions(filters)


def bind_filters(
    filters: ParsedFilters, names: Sequence[str], get_type: Callable[[str], pa.DataType]
) -> Filter:
    if isinstance(filters, pc.Expression):
        return ExpressionFilter(filters, names, get_type)
    return ConditionFilter(filters, names, get_type)


def match_partitions(
    filters: ParsedFilters, partitions: Mapping[str, pa.Array], file_count: int
) -> NDArray[np.bool_]:
    """Return a mask of the files whose partition values may match `filters`."""
    if not isinstance(filters, pc.Expression):
        filters = [
            [condition for condition in all_of if condition[0] in partitions] for all_of in filters
        ]
        if not all(filters):
            return np.ones(file_count, np.bool_)
    try:
        bound = bind_filters(filters, list(partitions), lambda name: partitions[name].type)
        return np.array(bound.compute_mask(partitions, file_count))
    except (pa.ArrowException, ValueError):  # It is checked against the files' columns later.
        return np.ones(file_count, np.bool_)
