"""Casts the columns of a serving request to the types that the loader read."""

import pyarrow as pa

from .._dataset.unification import cast_array
from .._utils.arrow_types import get_storage_type, is_list, iter_leaves, normalize_type
from .rows import RawRows, check_ids_unrounded
from .values import is_text


class RequestCast:
    """Reads the column `field.name` of a request, as if it had been stored with `field.type`."""

    def __init__(self, field: pa.Field) -> None:
        self._name = field.name
        self._type = _relax_type(field.type, widen_floats=False)
        # Arrow refuses to round a large integer to float32, but rounds a float64.
        self._wide_type = _relax_type(field.type, widen_floats=True)
        self._nan_is_null = not any(
            pa.types.is_floating(leaf.type) for leaf in iter_leaves([field])
        )

    def read_column(self, rows: RawRows) -> pa.Array:
        array = rows.get_column(self._name, self._type, nan_is_null=self._nan_is_null)
        if array.type == self._type:
            return array
        try:
            if array.type != self._wide_type and array.null_count < len(array):
                _check_castable(normalize_type(array.type), self._type)
                if self._nan_is_null:
                    check_ids_unrounded(array)
            return cast_array(cast_array(array, self._wide_type), self._type)
        except (ValueError, pa.ArrowException) as error:
            raise ValueError(
                f"column {self._name!r} is {array.type}, and cannot be converted to {self._type}, "
                f"which the loader read: {error}"
            ) from None


def _relax_type(data_type: pa.DataType, *, widen_floats: bool) -> pa.DataType:
    """Return `data_type` with lists of any length, which the column itself then validates."""
    data_type = get_storage_type(data_type)
    if is_list(data_type):
        return pa.list_(_relax_type(data_type.value_type, widen_floats=widen_floats))
    if pa.types.is_struct(data_type):
        return pa.struct(
            [
                field.with_type(_relax_type(field.type, widen_floats=widen_floats))
                for field in data_type
            ]
        )
    return pa.float64() if widen_floats and pa.types.is_floating(data_type) else data_type


def _check_castable(source: pa.DataType, target: pa.DataType) -> None:
    """Refuse the casts for which Arrow would guess a format or a unit. Text may be parsed."""
    source = get_storage_type(source)
    if is_list(source) and is_list(target):
        _check_castable(source.value_type, target.value_type)
    elif pa.types.is_struct(source) and pa.types.is_struct(target):
        for field in source:
            if (index := target.get_field_index(field.name)) >= 0:
                _check_castable(field.type, target.field(index).type)
    elif not (pa.types.is_null(source) or is_text(source)) and (
        is_text(target)
        or pa.types.is_temporal(source) != pa.types.is_temporal(target)
        or (pa.types.is_boolean(target) and source != target)
    ):
        raise ValueError(f"pass {target} values instead of {source}")
