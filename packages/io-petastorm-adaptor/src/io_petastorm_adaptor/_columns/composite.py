"""Columns of Python values, of structs, and of several stored columns stacked into one tensor."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from .._utils.arrow_types import get_storage, get_storage_type, is_bytes
from .._utils.buffers import ColumnBuffer, allocate_array
from .._utils.dtypes import to_numpy_dtype
from .._utils.errors import ColumnError
from .._utils.pinning import pin_batch
from .arrays import view_values
from .base import (
    CellColumn,
    Column,
    ColumnSpec,
    DecodeOptions,
    RowIds,
    TensorColumn,
    describe_tensor,
)
from .errors import CellError, map_columns
from .fields import FieldPath, get_field
from .scalars import ScalarColumn

_MAX_CONVERTED_ROWS, _MAX_CONVERTED_BYTES = 2048, 1 << 20
_BLOCK_BYTES, _MIN_BLOCK_ROWS = 8 << 20, 4000
_MIN_ARROW_ROWS = 64  # For fewer rows, as in a serving request, Arrow's call overhead dominates.
_MIN_ARROW_COLUMNS = 5  # For fewer, writing one column after another is faster than transposing.
_LARGE_TYPES = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}


class ObjectColumn(Column):
    """A list of Python values."""

    def __init__(self, spec: ColumnSpec) -> None:
        if isinstance(spec.dtype, torch.dtype):
            raise ValueError(f"dtypes asks for {spec.dtype}, but {spec.name!r} is {spec.type}")
        self._name = spec.name
        self._type = get_storage_type(spec.type)
        self._json_paths = spec.json_paths
        self._is_bytes = is_bytes(self._type)
        self._fill_value = spec.fill_value

    def describe(self) -> str:
        if not self._is_bytes or self._json_paths:
            return "list of Python values"
        return "list of str" if "string" in str(self._type) else "list of bytes"

    def prepare(self, array: pa.Array) -> pa.Array:
        array = get_storage(array)
        try:
            _validate_array(array)  # In `split`, an error could not name the file.
        except pa.ArrowInvalid as error:
            raise ColumnError(f"column {self._name!r}: {error}") from None
        # An array with 32-bit offsets holds at most 2 GB, which a window may exceed.
        return (
            array.cast(_LARGE_TYPES[array.type])
            if self._is_bytes and array.type in _LARGE_TYPES
            else array
        )

    def split(self, buffer: pa.Array, batch_size: int) -> Iterator[list[Any]]:
        max_row_count = len(buffer) * _MAX_CONVERTED_BYTES // max(1, buffer.nbytes)
        step = batch_size * max(1, min(_MAX_CONVERTED_ROWS, max_row_count) // batch_size)
        for start in range(0, len(buffer), step):
            yield from self._to_python_batches(buffer[start : start + step], batch_size)

    split_pinned = split  # Python values hold no tensor.

    def _to_python_batches(self, array: pa.Array, batch_size: int) -> Iterable[list[Any]]:
        if self._json_paths:
            values = [
                self._fill_value if x is None else self._parse_cell(x) for x in array.to_pylist()
            ]
            return (
                values[first : first + batch_size] for first in range(0, len(values), batch_size)
            )
        if self._is_bytes:
            batches = array.to_numpy(zero_copy_only=False).reshape(-1, batch_size).tolist()
        else:
            values = array.to_pylist()
            batches = (
                values[first : first + batch_size] for first in range(0, len(values), batch_size)
            )
        if self._fill_value is not None and array.null_count:
            return (
                [self._fill_value if value is None else value for value in batch]
                for batch in batches
            )
        return batches  # type: ignore[no-any-return]

    def _parse_cell(self, cell: Any) -> Any:
        try:
            return reduce(_parse_json, self._json_paths, cell)
        except json.JSONDecodeError as error:
            raise ColumnError(
                f"column {self._name!r} is a Json feature, but holds {error.doc!r:.80}: {error}"
            ) from None


def _parse_json(value: Any, path: FieldPath) -> Any:
    """Parse the strings at `path`, also inside lists. Dicts are modified in place."""
    if isinstance(value, list):
        return [_parse_json(item, path) for item in value]
    if path and isinstance(value, dict) and path[0] in value:
        value[path[0]] = _parse_json(value[path[0]], path[1:])
    return json.loads(value) if isinstance(value, str) and not path else value


def _validate_array(array: pa.Array) -> None:
    """Validate all values but decimals, which old pandas wrote with more digits than declared."""
    array = get_storage(array)
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            _validate_array(field)
    elif array.type.num_fields:
        can_flatten = not pa.types.is_map(array.type)  # Arrow cannot flatten maps.
        _validate_array(array.flatten() if can_flatten else array.values)
    elif not pa.types.is_decimal(array.type):
        array.validate(full=True)


class StructColumn(Column):
    """A dict of columns. `children` maps each key to a field's name and its column."""

    def __init__(self, children: dict[str, tuple[str, Column]]) -> None:
        self._children = children
        self.row_bytes = sum(column.row_bytes for _, column in children.values())
        self.is_padded = any(column.is_padded for _, column in children.values())
        self.is_cast = any(column.is_cast for _, column in children.values())

    def describe(self) -> str:
        described = (f"{key}: {column.describe()}" for key, (_, column) in self._children.items())
        return f"{{{', '.join(described)}}}"

    def prepare(self, array: pa.Array) -> dict[str, ColumnBuffer]:
        buffers = map_columns(
            lambda child: child[1].prepare(get_field(array, child[:1])), self._children.values()
        )
        return dict(zip(self._children, buffers, strict=True))

    def split(self, buffer: dict[str, ColumnBuffer], batch_size: int) -> Iterator[dict[str, Any]]:
        values = [
            column.split(buffer[key], batch_size) for key, (_, column) in self._children.items()
        ]
        return zip_dicts(list(self._children), values)

    def split_pinned(
        self, buffer: dict[str, ColumnBuffer], batch_size: int
    ) -> Iterator[dict[str, Any]]:
        children = self._children.items()
        values = [column.split_pinned(buffer[key], batch_size) for key, (_, column) in children]
        return zip_dicts(list(self._children), values)

    def count_padded_row_bytes(
        self, buffer: Any, row_indices: NDArray[np.int64], batch_offsets: NDArray[np.int64]
    ) -> NDArray[np.int64] | int:
        return sum(
            column.count_padded_row_bytes(buffer[key], row_indices, batch_offsets)
            for key, (_, column) in self._children.items()
        )


class StackedColumn(TensorColumn):
    """Scalars and vectors, concatenated to `[rows, width]`. `prepare` takes one array each."""

    is_stack = True

    def __init__(self, members: Sequence[Column], dtype: torch.dtype, width: int) -> None:
        super().__init__(dtype, (width,))
        self._members = members
        self._scalars = [member for member in members if isinstance(member, ScalarColumn)]

    def prepare(self, array: Sequence[pa.Array]) -> NDArray[Any]:
        row_count = len(array[0])
        stacked = allocate_array((row_count, *self.shape), to_numpy_dtype(self.dtype))
        is_small = row_count < _MIN_ARROW_ROWS or len(array) < _MIN_ARROW_COLUMNS
        if is_small or len(self._scalars) < len(self._members):
            buffers = _prepare_each(self._members, array)
            return np.concatenate([p if p.ndim == 2 else p[:, None] for p in buffers], 1, stacked)
        # Arrow concatenates in one call, where NumPy would release the GIL for each column.
        pairs = zip(self._scalars, array, strict=True)
        columns = map_columns(lambda pair: pair[0].prepare_arrow(pair[1]), pairs)
        # Transposing in blocks that fit the CPU cache avoids one pass over memory per column.
        step = max(_MIN_BLOCK_ROWS, _BLOCK_BYTES // self.row_bytes)
        for start in range(0, row_count, step):
            slices = columns if row_count <= step else [c.slice(start, step) for c in columns]
            block = view_values(pa.concat_arrays(slices)).view(stacked.dtype)
            stacked[start : start + step] = block.reshape(len(columns), -1).T
        return stacked


class StackedCellColumn(CellColumn):
    """Like `StackedColumn`, but stacked after the shuffle, as some members use `map_cells`."""

    is_stack = True

    def __init__(self, members: Sequence[Column], dtype: torch.dtype, width: int) -> None:
        self._members = members
        self._dtype, self._width = dtype, width
        self.row_bytes = sum(member.row_bytes for member in members)

    def describe(self) -> str:
        return describe_tensor(self._dtype, [self._width])

    def prepare(self, array: Sequence[pa.Array]) -> dict[int, ColumnBuffer]:
        return dict(enumerate(_prepare_each(self._members, array)))

    def to_cacheable(self, buffer: ColumnBuffer, decode_pixels: bool) -> ColumnBuffer:
        members = enumerate(self._members)  # Images stay encoded, as `pixel_key` is None.
        return {i: member.to_cacheable(buffer[i], decode_pixels=False) for i, member in members}

    def from_cached(self, stored: ColumnBuffer) -> ColumnBuffer:
        return {i: member.from_cached(stored[i]) for i, member in enumerate(self._members)}

    def decode(
        self,
        buffer: dict[int, ColumnBuffer],
        row_ids: RowIds,
        batch_size: int,
        options: DecodeOptions,
    ) -> list[Any]:
        columns = [
            member.decode(buffer[index], row_ids, batch_size, options._replace(pin_memory=False))
            if isinstance(member, CellColumn)
            else member.split(buffer[index], batch_size)
            for index, member in enumerate(self._members)
        ]
        stacks = map(torch.column_stack, zip(*columns, strict=True))
        return list(map(pin_batch, stacks) if options.pin_memory else stacks)

    def find_decoding_errors(
        self, buffer: dict[int, ColumnBuffer], row_ids: RowIds
    ) -> list[CellError]:
        return [
            error
            for index, member in enumerate(self._members)
            if isinstance(member, CellColumn)
            for error in member.find_decoding_errors(buffer[index], row_ids)
        ]

    def create_placeholder(self) -> torch.Tensor:
        return torch.zeros(1, self._width, dtype=self._dtype, device="cpu")


def _prepare_each(members: Sequence[Column], arrays: Sequence[pa.Array]) -> list[ColumnBuffer]:
    return map_columns(lambda pair: pair[0].prepare(pair[1]), zip(members, arrays, strict=True))


def zip_dicts(keys: Sequence[str], columns: Sequence[Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """Yield one dict with `keys` per index of `columns`, without a Python-level loop."""
    return map(dict, map(zip, repeat(keys), zip(*columns, strict=True)))
