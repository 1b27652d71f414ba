"""Evaluates filters that are pyarrow expressions.

`pyarrow.dataset` is slow to import, so only loaders that have such a filter import it.
"""

import hashlib
import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import fs

from ..._utils.arrow_types import is_bytes
from .bounds import Bounds


class ExpressionFilter:
    """Keeps the rows for which Arrow evaluates the expression to true."""

    def __init__(
        self,
        expression: pc.Expression,
        names: Sequence[str],
        get_type: Callable[[str], pa.DataType],
    ) -> None:
        self._expression, self.text = expression, str(expression)
        fields, errors = [], {}
        for name in names:
            try:
                fields.append(pa.field(name, get_type(name)))
            except ValueError as error:  # noqa: PERF203 (It matters only if the filter reads it.)
                errors[name] = error
        try:
            self.identity = hashlib.sha256(pickle.dumps(expression)).hexdigest()
            result_type = _get_result_type(expression, fields)
        except pa.ArrowException as error:
            cause = str(error).partition("\n")[0].partition(" in ")[0]
            name_list = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
            column_errors = "".join(f"; {column_error}" for column_error in errors.values())
            raise ValueError(
                f"filters {expression} does not fit the data: {cause}. "
                f"There are: {name_list}{column_errors}"
            ) from error
        if result_type != pa.bool_():
            raise TypeError(f"filters {expression} gives {result_type}, not true or false")
        self._schema = pa.schema(_find_referenced_fields(expression, fields, []))
        self.columns = self._schema.names

    def compute_mask(self, arrays: Mapping[str, pa.Array], row_count: int) -> NDArray[np.bool_]:
        import pyarrow.dataset as ds

        table = pa.table({name: arrays[name] for name in self.columns} or {"": pa.nulls(row_count)})
        result = ds.dataset(table).to_table(columns={"keep": self._expression}, use_threads=False)
        return np.asarray(result["keep"].fill_null(False).to_numpy(), np.bool_)

    def match_bounds(self, bounds: Mapping[str, Bounds], row_group_count: int) -> NDArray[np.bool_]:
        """Have Arrow simplify the expression under each row group's bounds. No file is opened."""
        import pyarrow.dataset as ds

        guarantees = [_build_guarantees(name, bounds[name]) for name in self.columns]
        parquet, filesystem = ds.ParquetFileFormat(), fs.LocalFileSystem()
        fragments = [
            parquet.make_fragment(f"/{index}", filesystem, reduce(operator.and_, conditions))
            for index, conditions in enumerate(
                zip([pc.scalar(True)] * row_group_count, *guarantees, strict=True)
            )
        ]
        with suppress(pa.ArrowException):
            dataset = ds.FileSystemDataset(fragments, self._schema, parquet)
            kept = [int(fragment.path[1:]) for fragment in dataset.get_fragments(self._expression)]
            return np.isin(np.arange(row_group_count), kept)
        return np.ones(row_group_count, np.bool_)


def _build_guarantees(name: str, bounds: Bounds) -> list[pc.Expression]:
    """Return, for each row group, an expression that all values of the column `name` satisfy."""
    field, data_type = pc.field(name), bounds.low.type
    # A float's bounds leave out NaN and the sign of zero, and pyarrow 14 misjudges decimals.
    has_exact_bounds = (
        pa.types.is_integer(data_type) or pa.types.is_temporal(data_type) or is_bytes(data_type)
    )

    def build_guarantee(
        low: pa.Scalar, high: pa.Scalar, may_have_nulls: bool, may_have_values: bool
    ) -> pc.Expression:
        if not may_have_values:
            return field.is_null()
        if not low.is_valid or not (has_exact_bounds or data_type == pa.bool_()):
            return pc.scalar(True)
        if may_have_nulls:
            return ((field >= low) | field.is_null()) & ((field <= high) | field.is_null())
        return field == low if low == high else (field >= low) & (field <= high)

    return list(map(build_guarantee, *bounds))


def _get_result_type(expression: pc.Expression, fields: list[pa.Field]) -> pa.DataType:
    """Return the result type of `expression` on `fields`. Arrow raises if it does not bind."""
    import pyarrow.dataset as ds

    empty = ds.InMemoryDataset([], pa.schema(fields))
    return empty.scanner(columns={"keep": expression}).projected_schema.field(0).type


def _find_referenced_fields(
    expression: pc.Expression, fields: list[pa.Field], others: list[pa.Field]
) -> list[pa.Field]:
    """Return those of `fields` that `expression` reads, by bisection: Arrow does not list them."""
    with suppress(pa.ArrowInvalid):
        _get_result_type(expression, others)
        return []
    if len(fields) == 1:
        return fields
    left, right = fields[: len(fields) // 2], fields[len(fields) // 2 :]
    found = _find_referenced_fields(expression, left, others + right)
    return found + _find_referenced_fields(expression, right, others + found)
