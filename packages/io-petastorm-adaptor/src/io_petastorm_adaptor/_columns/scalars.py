"""Conversion of Arrow numbers, booleans and temporal values to NumPy arrays."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from .._utils.arrow_types import get_storage, get_storage_type, is_bytes
from .._utils.buffers import to_arrow_array
from .._utils.dtypes import cast_checked, get_stored_dtype, to_numpy_dtype, to_tensor_dtype
from .._utils.errors import ColumnError
from .arrays import flatten_lists, get_null_mask, view_values
from .base import ColumnSpec, TensorColumn, format_dtype
from .errors import make_null_error


def get_default_dtype(data_type: pa.DataType) -> torch.dtype | None:
    """Return the default tensor dtype for `data_type`, or None if it has none."""
    if (stored := get_stored_dtype(data_type)) is not None:
        return to_tensor_dtype(stored)
    if pa.types.is_boolean(data_type):
        return torch.bool
    if pa.types.is_date(data_type):
        return torch.int32
    return torch.int64 if hasattr(data_type, "unit") else None


def choose_dtype(spec: ColumnSpec, data_type: pa.DataType) -> torch.dtype | None:
    """Return the tensor dtype for items of `data_type`, or None for Python values.

    Strings and decimals become tensors only if `dtypes` or `encode` requests it.
    """
    dtype = spec.encoding.dtype if spec.encoding else get_default_dtype(data_type)
    if not isinstance(spec.dtype, torch.dtype):
        return None if spec.dtype is object else dtype
    is_parsable = (
        is_bytes(data_type) or pa.types.is_decimal(data_type) or pa.types.is_null(data_type)
    )
    return spec.dtype if dtype or is_parsable else None


class NumericConverter:
    """Converts a column's items to `dtype`. The constructor raises errors that footers predict.

    Attributes:
        fill_value: The user's replacement for nulls, else None.
        null_value: What a null item becomes, or None if it is an error.
    """

    def __init__(self, spec: ColumnSpec, data_type: pa.DataType, dtype: torch.dtype) -> None:
        data_type = get_storage_type(data_type)
        self.name = spec.name
        self.dtype = to_numpy_dtype(dtype)
        self._stack_key, self._is_exact = spec.stack_key, spec.is_exact
        self._encoding, self._time_unit = spec.encoding, spec.time_unit
        self.fill_value = 0 if spec.encoding else spec.numeric_fill_value
        if self.fill_value is not None:
            self.fill_value = validate_fill_value(
                f"fill_nulls for {self.name!r}", self.fill_value, dtype, self._is_exact
            )
        # Null integers become NaN only if `dtypes` requests a float.
        allows_nan = self.dtype.kind == "f" and (
            pa.types.is_floating(data_type) or not self._is_exact
        )
        self.null_value = math.nan if self.fill_value is None and allows_nan else self.fill_value
        if spec.encoding:
            self(pa.nulls(0, data_type))  # Raises if the encoding rejects this type.
            id_count = spec.encoding.size or 2
            self._cast(np.arange(max(0, id_count - 2), id_count))
        elif self._may_change_values(data_type):
            self._check_extremes(spec)

    def __call__(self, array: pa.Array) -> NDArray[Any]:
        array = get_storage(array)
        if self._encoding:
            try:
                encoded = self._encoding(array)
            except ValueError as error:
                raise ColumnError(f"column {self.name!r}: {error}") from None
            return self._cast(encoded)
        if get_stored_dtype(array.type) is None:
            array = self._to_numeric_type(array)
        values = view_values(array)
        if not array.null_count:
            return self._cast(values)
        if self.null_value is None:
            raise make_null_error(self.name)
        nulls = get_null_mask(array)
        if values.dtype != self.dtype:  # Values at null indices are undefined.
            values = self._cast(np.where(nulls, values.dtype.type(0), values))
        return np.where(nulls, self.dtype.type(self.null_value), values)

    def _may_change_values(self, data_type: pa.DataType) -> bool:
        if (stored := get_stored_dtype(data_type)) is None:
            return hasattr(data_type, "unit") or pa.types.is_decimal(data_type)
        return not np.can_cast(stored, self.dtype) or (self._is_exact and stored != self.dtype)

    def _check_extremes(self, spec: ColumnSpec) -> None:
        """Raise `ColumnError` if a file's minimum or maximum is kept and cannot be converted."""
        values, files = spec.statistics.get_extremes(spec.path)
        if not len(values) or not self._try_convert(values):
            return
        index = next(n for n in range(len(values)) if self._try_convert(values[n : n + 1]))
        file = files[index]
        arrays = spec.read(file) if file in spec.statistics.filtered_files else [values[index:][:1]]
        for array in arrays:
            if error := self._try_convert(flatten_lists(array).drop_null()):
                raise ColumnError(f"{file}: {error}")

    def _try_convert(self, values: pa.Array) -> ColumnError | None:
        try:
            self(values)
        except ColumnError as error:
            return error
        return None

    def _cast(self, values: NDArray[Any]) -> NDArray[Any]:
        if values.dtype == self.dtype:
            return values
        try:
            return cast_checked(values, self.dtype, exact=self._is_exact)
        except OverflowError as error:
            raise ColumnError(
                f"column {self.name!r}: {error}; {get_cast_hint(self._stack_key)}"
            ) from None

    def _to_numeric_type(self, array: pa.Array) -> pa.Array:
        data_type = array.type
        if pa.types.is_boolean(data_type):
            return array
        if pa.types.is_date(data_type):
            return array.cast(pa.date32()).view(pa.int32())
        if not hasattr(data_type, "unit"):
            target_type = {"f": pa.float64(), "b": pa.bool_()}.get(self.dtype.kind, pa.int64())
            try:
                return array.cast(target_type)
            except pa.ArrowException as error:
                raise ColumnError(
                    f"column {self.name!r} cannot be {self.dtype}: {error}; change dtypes"
                ) from None
        ticks = array.view(pa.int64() if data_type.bit_width == 64 else pa.int32()).cast(pa.int64())
        try:
            durations = ticks.view(pa.duration(data_type.unit)).cast(pa.duration(self._time_unit))
        except pa.ArrowInvalid:
            raise ColumnError(
                f"column {self.name!r} would lose digits in time_unit={self._time_unit!r}; "
                f"pass time_unit={data_type.unit!r}"
            ) from None
        return durations.view(pa.int64())


class ScalarColumn(TensorColumn):
    """One number per row."""

    def __init__(self, spec: ColumnSpec, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._converter = NumericConverter(spec, spec.type, dtype)
        stored = None if spec.encoding else get_stored_dtype(spec.type)
        self._is_stored_dtype = stored is not None and stored == self._converter.dtype
        if self._converter.null_value is None:
            check_no_nulls(spec)

    def prepare(self, array: pa.Array) -> NDArray[Any]:
        return self._converter(array)

    def prepare_arrow(self, array: pa.Array) -> pa.Array:
        """Like `prepare`, as an Arrow array with booleans as uint8."""
        if self._is_stored_dtype and not array.null_count:
            return array
        values = np.ascontiguousarray(self._converter(array))
        return to_arrow_array(values.view(np.uint8) if self.dtype == torch.bool else values)


def check_no_nulls(spec: ColumnSpec, *fields: str) -> None:
    """Raise the error for nulls at construction, if footers report nulls in the column.

    If a filter may exclude them, read the first such file to find out.
    """
    file = spec.statistics.null_files.get((*spec.path, *fields))
    if file is None:
        return
    arrays = spec.read(file, *fields)
    if file not in spec.statistics.filtered_files or any(map(_has_nulls, arrays)):
        raise make_null_error(spec.name, file)


def _has_nulls(array: pa.Array) -> bool:
    return bool(array.null_count or flatten_lists(array).null_count)


def get_cast_hint(stack_key: str | None) -> str:
    if stack_key is None:
        return "give the column a wider type, or object, in dtypes"
    return (
        f"pass dtypes={{{stack_key!r}: torch.float64}}, or another type that suits the whole stack"
    )


def validate_fill_value(option: str, value: Any, dtype: torch.dtype, exact: bool = False) -> Any:
    """Return `value`, given in `option`, as a NumPy scalar. Raise unless `dtype` can hold it."""
    number = np.array([value])
    try:
        if number.shape == (1,) and number.dtype.kind in "biuf":
            return cast_checked(number, to_numpy_dtype(dtype), exact=exact)[0]
    except OverflowError:
        pass
    raise ValueError(
        f"{option} is {value!r}, which {format_dtype(dtype)} cannot hold; change it, or use dtypes"
    )
