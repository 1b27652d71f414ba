"""Errors about one cell, and the aggregation of several columns' errors into one message."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from .._utils.errors import ColumnError

S = TypeVar("S")
T = TypeVar("T")


class CellError(Exception):
    """Carries `error` out of a decoding thread, which does not know the row's file.

    Attributes:
        row_id: The row's index among the rows that the filters keep.
        path: The column that failed, or None if `map_rows` did.
    """

    def __init__(self, error: Exception, row_id: int, path: tuple[str, ...] | None) -> None:
        super().__init__(error, row_id, path)
        self.error, self.row_id, self.path = error, row_id, path


class StoredCellError(ColumnError):
    """`prepare`, which does not know its rows' indices, cannot decode `cell` of `column`."""

    column: str
    cell: bytes | None


class NullValueError(ColumnError):
    """A column has nulls, and `fill_nulls` gives no value for it."""

    column: str
    file: str | None


class ColumnErrorGroup(ColumnError):
    """Several columns cannot be loaded."""

    errors: list[ValueError]


def make_null_error(column: str, file: str | None = None) -> ColumnError:
    """Return the error for nulls in `column`. Pass `file` outside a pass, which would add it."""
    error = NullValueError(_format_null_message([column], file))
    error.column, error.file = column, file
    return error


def map_columns(
    function: Callable[[S], T], columns: Iterable[S], earlier_errors: Iterable[ValueError] = ()
) -> list[T]:
    """Call `function` on every column, then raise all `ValueError`s as one error."""
    results: list[T] = []
    errors = list(earlier_errors)
    for column in columns:
        try:
            results.append(function(column))
        except ValueError as error:  # noqa: PERF203
            errors += error.errors if isinstance(error, ColumnErrorGroup) else [error]
    if errors:
        raise _combine_errors(list({str(error): error for error in errors}.values()))
    return results


def _combine_errors(errors: list[ValueError]) -> ValueError:
    if len(errors) == 1:
        return errors[0]
    lines = [str(error) for error in errors if not isinstance(error, NullValueError)]
    if nulls := [error for error in errors if isinstance(error, NullValueError)]:
        lines.append(_format_null_message([error.column for error in nulls], nulls[0].file))
    combined = ColumnErrorGroup(
        "\n- ".join(["several columns cannot be loaded:"] * (len(lines) > 1) + lines)
    )
    combined.errors = errors
    return combined


def _format_null_message(columns: Sequence[str], file: str | None) -> str:
    subject, location = f"column {columns[0]!r} has", f"{file}: " if file else ""
    if len(columns) > 1:
        subject, location = (
            f"{len(columns)} columns have",
            f"{file} (and possibly other files): " if file else "",
        )
    fills = ", ".join(f"{column!r}: VALUE" for column in columns)
    return (
        f"{location}{subject} nulls, which a tensor cannot hold; pass fill_nulls={{{fills}}}, "
        f"or dtypes={{{columns[0]!r}: object}} for Python values with None"
    )
