"""Converts a reader's values to tensors, with the type promotions of Petastorm's loaders."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

_PROMOTIONS: dict[type, type] = {
    np.bool_: np.uint8,
    np.int8: np.int16,
    np.uint16: np.int32,
    np.uint32: np.int64,
}
_HINT = "leave it out with schema_fields, convert it in a TransformSpec, or use ParquetLoader"


def decimal_friendly_collate(batch: Sequence[Any]) -> Any:
    """Collate like torch's `default_collate`, but leave Decimals, strings and bytes as lists.

    Args:
        batch: Samples of one structure: values in any nesting of mappings and sequences.

    Returns:
        That structure in dicts, lists and named tuples, with a tensor or a list for each value.

    Raises:
        TypeError: If a value is `None` or cannot be part of a tensor.
        ValueError: If the samples differ in shape or structure.

    Examples:
        >>> from decimal import Decimal
        >>> decimal_friendly_collate([{"n": 1, "price": Decimal(5)}, {"n": 2, "price": Decimal(7)}])
        {'n': tensor([1, 2]), 'price': [Decimal('5'), Decimal('7')]}
    """
    return collate(batch, torch.from_numpy)


def collate(values: Sequence[Any], convert: Callable[[Any], Any], field: str = "") -> Any:
    """Collate like `decimal_friendly_collate`, and apply `convert` to each stacked NumPy array."""
    first = values[0]
    if any(value is None for value in values):
        raise _create_null_error(field)
    if isinstance(first, str | bytes | bytearray | Decimal):
        return list(values)
    if isinstance(first, np.ndarray | np.generic | int | float):
        return convert(_stack(values, field))
    if isinstance(first, Mapping):
        if any(value.keys() != first.keys() for value in values):
            raise ValueError(f"the samples differ in their keys{field and f' in field {field!r}'}")
        return {
            key: collate([v[key] for v in values], convert, _join_field_path(field, key))
            for key in first
        }
    if isinstance(first, Sequence):
        _require_uniform("length", {len(value) for value in values}, field)
        keys = getattr(first, "_fields", range(len(first)))
        columns = zip(keys, zip(*values, strict=True), strict=True)
        parts = [collate(column, convert, _join_field_path(field, key)) for key, column in columns]
        return type(first)(*parts) if hasattr(first, "_fields") else parts
    if isinstance(first, torch.Tensor):
        _require_uniform("shape", {tuple(value.shape) for value in values}, field)
        return default_collate(list(values))
    raise _create_type_error(field, f"{type(first).__name__} values")


def promote_row(value: Any, field: str = "") -> Any:
    """Validate a row or an n-gram, and return it as nested dicts of promoted values."""
    if isinstance(value, np.ndarray):
        return value.astype(_get_promoted_type(value.dtype, field), copy=False)
    if isinstance(value, np.generic | bool):
        promoted = _PROMOTIONS.get(np.bool_ if isinstance(value, bool) else type(value))
        return promoted(value) if promoted else value
    if value is None:
        raise _create_null_error(field)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: promote_row(item, _join_field_path(field, key)) for key, item in value.items()}
    return value


def promote_column(values: Any, field: str) -> NDArray[Any]:
    """Validate and promote a batch reader's column. The caller makes object arrays lists."""
    is_array = isinstance(values, np.ndarray)  # else a partition's Categorical, or a list
    if not is_array and len(values) and isinstance(values[0], str | bytes):
        return _reject_nulls(np.array(values, dtype=object), field)
    column = np.asarray(values)
    if column.dtype != object:
        return column.astype(_get_promoted_type(column.dtype, field), copy=False)
    value_types = set(map(type, _reject_nulls(column, field).flat))
    if any(issubclass(value_type, str) for value_type in value_types):
        raise _create_type_error(field, "an array of strings")
    if value_types == {np.ndarray}:
        return promote_column(_stack(list(column), field), field)
    return column


def _reject_nulls(column: NDArray[Any], field: str) -> NDArray[Any]:
    if any(value is None for value in column.flat):
        raise _create_null_error(field)
    return column


def _stack(values: Sequence[Any], field: str) -> NDArray[Any]:
    if isinstance(values[0], np.ndarray):
        _require_uniform("shape", {np.shape(value) for value in values}, field)
    stacked = np.array(values, order="C")
    _require_numbers(stacked.dtype, field)
    return stacked.astype(stacked.dtype.newbyteorder("="), copy=False)


def _get_promoted_type(dtype: np.dtype[Any], field: str) -> type:
    _require_numbers(dtype, field)
    return _PROMOTIONS.get(dtype.type, dtype.type)


def _require_numbers(dtype: np.dtype[Any], field: str) -> None:
    if dtype.kind not in "biufc":
        raise _create_type_error(field, f"an array of {'strings' if dtype.kind in 'SU' else dtype}")


def _require_uniform(description: str, found: set[Any], field: str) -> None:
    if len(found) > 1:
        raise ValueError(
            f"field {field!r} varies in {description} within a batch, such as {sorted(found)[:2]}; "
            "pad it in a TransformSpec or a collate_fn, or use ParquetLoader"
        )


def _join_field_path(field: str, key: object) -> str:
    return f"{field}.{key}" if field else str(key)


def _create_null_error(field: str) -> TypeError:
    return _create_type_error(field, "None")


def _create_type_error(field: str, description: str) -> TypeError:
    return TypeError(
        f"field {field!r} holds {description}, which cannot be converted to a tensor; {_HINT}"
    )
