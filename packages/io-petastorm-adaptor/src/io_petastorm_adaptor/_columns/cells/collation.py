"""Collation of individually decoded cells into a batch's value."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..._utils.buffers import allocate_array
from ..._utils.dtypes import (
    cast_checked,
    to_numeric_array,
    to_numpy_dtype,
    to_tensor,
    to_tensor_dtype,
)
from ..._utils.errors import ColumnError
from ..arrays import compute_offsets
from ..base import ColumnSpec, Ragged, describe_tensor, format_dtype
from ..scalars import check_no_nulls, get_cast_hint, validate_fill_value


class CellShape(NamedTuple):
    """The dtype and shape that a column's arrays share. `None` marks an axis that varies."""

    dtype: np.dtype[Any]
    axes: tuple[int | None, ...]

    def to_variable(self) -> "CellShape":
        return CellShape(self.dtype, (None,) * len(self.axes))

    def matches(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.axes) and all(
            axis in (None, length) for axis, length in zip(self.axes, shape, strict=True)
        )


class ListCollator:
    """Collates to a list with one item per row: tensors for numeric arrays, else Python values.

    Call `allocate`, assign the result of `convert` to each index, and then call `finish`.
    """

    def __init__(self, spec: ColumnSpec, shape: CellShape | None) -> None:
        self.name, self._requested_dtype, self._fill_value = (
            spec.name,
            spec.dtype,
            spec.numeric_fill_value,
        )
        self._stack_key, self._is_exact = spec.stack_key, spec.is_exact
        if self._fill_value is not None and shape is not None:
            dtype = self._get_output_dtype(shape.dtype)
            fill = validate_fill_value(f"fill_nulls for {spec.name!r}", self._fill_value, dtype)
            self._fill_value = np.broadcast_to(fill, [length or 0 for length in shape.axes])

    def describe(self) -> str:
        return "list"

    def allocate(self, row_count: int) -> Any:
        return [None] * row_count

    def convert(self, value: Any) -> Any:
        if value is None and (value := self._fill_value) is None:
            return None
        array = to_numeric_array(value)
        if array is None:
            if isinstance(self._requested_dtype, torch.dtype):
                raise ColumnError(
                    f"dtypes requests {self._requested_dtype}, but a cell is {value!r:.40}"
                )
            return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if self._requested_dtype is object or not array.ndim:
            return array.tolist()
        dtype = self._get_output_dtype(array.dtype)
        return to_tensor(self.cast(array, dtype).copy(), dtype)

    def finish(self, batch: Any) -> Any:
        return batch

    def create_placeholder(self) -> Any:
        """Return a finished batch with one row of arbitrary values."""
        return [None]

    def cast(self, array: NDArray[Any], dtype: torch.dtype) -> NDArray[Any]:
        try:
            return cast_checked(array, to_numpy_dtype(dtype), exact=self._is_exact)
        except OverflowError as error:
            raise ColumnError(f"{error}; {get_cast_hint(self._stack_key)}") from None

    def _get_output_dtype(self, stored: np.dtype[Any]) -> torch.dtype:
        return (
            self._requested_dtype
            if isinstance(self._requested_dtype, torch.dtype)
            else to_tensor_dtype(stored)
        )


class NestedListCollator(ListCollator):
    """Like `ListCollator`, for cells that are lists of arrays. Each list stays a list."""

    def describe(self) -> str:
        return "list of lists"

    def convert(self, value: Any) -> Any:
        return list(map(self.convert, value)) if isinstance(value, list) else super().convert(value)


class _TensorCollator(ListCollator):
    """The base of collators that require every array to match `shape`."""

    def __init__(self, spec: ColumnSpec, shape: CellShape) -> None:
        super().__init__(spec, shape)
        self._shape = shape
        self.dtype = self._get_output_dtype(shape.dtype)

    def describe(self) -> str:
        return describe_tensor(self.dtype, self._shape.axes)

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape of a row, with 0 for an axis that varies."""
        return tuple(length or 0 for length in self._shape.axes)

    def create_placeholder(self) -> Any:
        batch = self.allocate(1)
        batch[0] = np.zeros(self.fixed_shape, to_numpy_dtype(self.dtype))
        return self.finish(batch)

    def convert(self, value: Any) -> Any:
        stored, axes = self._shape
        if value is None and self._fill_value is not None:
            return self._fill_value
        if (array := to_numeric_array(value)) is None:
            problem = "is null" if value is None else f"holds {value!r:.40}"
            raise ColumnError(
                f"a cell {problem}, not numbers; name the column in `fill_nulls`, or give it the "
                "type object in `dtypes`"
            )
        if array.shape != axes and not self._shape.matches(array.shape):
            raise ColumnError(
                f"a cell has the shape {array.shape}, not {axes}; if the shapes vary, name the "
                "column in `ragged` or `pad`"
            )
        if array.dtype != stored and array.size:
            problem = f"a cell holds {array.dtype}, not {stored}"
            # A 16-bit image among 8-bit ones is on another scale, which no cast would mend.
            if array.dtype.kind == stored.kind == "u":
                raise ColumnError(f"{problem}; bring them to one scale and type in `map_cells`")
            if self._requested_dtype is None:
                raise ColumnError(f"{problem}; name one type in `dtypes`")
        return self.cast(array, self.dtype)


class DenseCollator(_TensorCollator):
    """Collates to one tensor `[rows, *shape]`."""

    def allocate(self, row_count: int) -> Any:
        return allocate_array((row_count, *self.fixed_shape), to_numpy_dtype(self.dtype))

    def finish(self, batch: Any) -> Any:
        return to_tensor(batch, self.dtype)


class StackingCollator(_TensorCollator):
    """Like `DenseCollator`, for a shape that is constant only within an epoch."""

    def __init__(self, spec: ColumnSpec, shape: CellShape) -> None:
        if spec.fill_value is not None:
            raise ValueError(
                f"fill_nulls for {spec.name!r} needs a constant size, but ImageTransform's size is "
                "a function; exclude the null rows with filters"
            )
        super().__init__(spec, shape.to_variable())
        self._sample_shape = tuple(length or 0 for length in shape.axes)

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        """The shape of a row in the first epoch."""
        return self._sample_shape

    def finish(self, batch: Any) -> Any:
        if len(shapes := {array.shape for array in batch}) > 1:
            raise ValueError(
                f"{self.name!r} has the shapes {sorted(shapes)} in one batch; name it in `ragged` "
                "or `pad`"
            )
        return to_tensor(np.stack(batch), self.dtype)


class RaggedCollator(_TensorCollator):
    """Collates one-dimensional arrays to `Ragged`."""

    def describe(self) -> str:
        return f"Ragged of {format_dtype(self.dtype)}"

    def finish(self, batch: Any) -> Any:
        offsets = compute_offsets(np.fromiter(map(len, batch), np.int64))
        return Ragged(to_tensor(np.concatenate(batch), self.dtype), torch.from_numpy(offsets))


class PaddedCollator(_TensorCollator):
    """Collates to a pair: a tensor padded on every axis, and the sizes of the rows.

    The sizes are `[rows]` if only the first axis may vary, else whole shapes `[rows, axes]`.
    """

    def __init__(self, spec: ColumnSpec, shape: CellShape) -> None:
        super().__init__(spec, shape)
        self._pad_value = validate_fill_value(f"pad for {spec.name!r}", spec.pad_value, self.dtype)

    def finish(self, batch: Any) -> Any:
        shapes = np.array([array.shape for array in batch], np.int64)
        padded = np.full((len(batch), *shapes.max(axis=0)), self._pad_value)
        for row, array in zip(padded, batch, strict=True):
            row[tuple(map(slice, array.shape))] = array
        lengths = shapes if None in self._shape.axes[1:] else shapes[:, 0].copy()
        return to_tensor(padded, self.dtype), torch.from_numpy(lengths)


def choose_collator(spec: ColumnSpec, shape: CellShape | None, *, nullable: bool) -> ListCollator:
    """Create the collator for cells of `shape`, which is None unless they are numeric arrays."""
    if spec.pad_value is not None and not (shape and shape.axes and spec.dtype is not object):
        raise ValueError(
            f"`pad` needs arrays of numbers of one type, which the schema or first rows of "
            f"{spec.name!r} do not give; leave it out of `pad` to see what the column holds"
        )
    if shape is None or spec.dtype is object:
        return ListCollator(spec, None)
    is_fixed = None not in shape.axes
    collator: ListCollator
    if spec.pad_value is not None:
        collator = PaddedCollator(spec, shape.to_variable() if is_fixed else shape)
    elif nullable and should_keep_nulls(spec):
        return ListCollator(spec, shape)
    elif spec.is_ragged and len(shape.axes) == 1:
        collator = RaggedCollator(spec, shape.to_variable())
    elif is_fixed and not spec.is_ragged:
        is_constant = not (spec.is_shape_per_epoch and shape.axes)
        collator = DenseCollator(spec, shape) if is_constant else StackingCollator(spec, shape)
    else:
        return ListCollator(spec, shape)
    if nullable and spec.numeric_fill_value is None:
        check_no_nulls(spec)
        check_no_nulls(spec, "bytes")
    return collator


def infer_collator(spec: ColumnSpec, results: Iterable[Any], *, nullable: bool) -> ListCollator:
    """Create the collator for a user's function, given its `results` for the first rows."""
    shape = infer_cell_shape(results, spec)
    if shape and shape.axes == (None,):
        spec = spec._replace(is_ragged=True)  # As for stored numeric lists of varying length.
    return choose_collator(spec, shape, nullable=nullable)


def should_keep_nulls(spec: ColumnSpec) -> bool:
    """Return whether nulls make the column a list, because no option requests a tensor."""
    return spec.fill_value is None and spec.dtype is None and spec.stack_key is None


def infer_cell_shape(values: Iterable[Any], spec: ColumnSpec) -> CellShape | None:
    """Return the shape that `values` share, or None unless they are numeric arrays of one rank.

    Their dtypes must be equal too, unless `spec` casts them.
    """
    dtypes, shapes = set(), set()
    for array in map(to_numeric_array, values):
        shapes.add(None if array is None else array.shape)
        if array is not None and array.size:  # An empty Python list has no dtype.
            dtypes.add(array.dtype)
    known = [shape for shape in shapes if shape is not None]
    if None in shapes or len(set(map(len, known))) != 1:
        return None
    if not dtypes or (len(dtypes) > 1 and not isinstance(spec.dtype, torch.dtype)):
        return None
    shape = CellShape(np.result_type(*dtypes), known[0])
    return shape.to_variable() if len(known) > 1 else shape
