"""Columns of numeric lists: dense, ragged or padded."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from .._utils.arrow_types import get_storage
from .._utils.buffers import Selection, gather_rows
from .._utils.dtypes import to_bfloat16_tensors, to_pinned_tensors, to_tensor, to_tensors
from .._utils.errors import ColumnError
from .arrays import (
    compute_offsets,
    get_list_lengths,
    get_list_levels,
    get_null_mask,
    infer_list_shape,
    view_bytes,
    view_offsets,
)
from .base import Column, ColumnSpec, Ragged, TensorColumn, describe_tensor, format_dtype
from .errors import make_null_error
from .scalars import NumericConverter, check_no_nulls, validate_fill_value

# The maximum number of items from which a dense shape is inferred.
_SAMPLE_ITEMS = 1 << 22
_SAMPLE_ROWS = 1024
_LENGTH = np.dtype(np.int64)


def infer_dense_shape(spec: ColumnSpec) -> tuple[int, ...] | None:
    """Return the shape of a row's nested lists, if the type, footers and sample all fix it."""
    levels, _ = get_list_levels(spec.type)
    if None not in levels:
        return tuple(length or 0 for length in levels)
    if spec.encoding and spec.stack_key is None:  # Serving has the encoder but no footers.
        shape = tuple(filter(None, spec.encoding.list_shape))
        return shape if len(shape) == len(spec.encoding.list_shape) == len(levels) else None
    count = spec.statistics.list_lengths.get(spec.path, 0)
    if not count:
        return None
    shape = tuple(
        n or 0 for n in infer_list_shape(spec.read_sample(max(2, _SAMPLE_ITEMS // count)))
    )
    return shape if math.prod(shape) == count else None


def infer_item_shape(spec: ColumnSpec) -> tuple[int, ...] | None:
    """Return the shape of the items of a row's list, if it is constant in the sample."""
    inner = get_list_levels(spec.type)[0][1:]
    lengths = infer_list_shape(spec.read_sample(_SAMPLE_ROWS))[1:] if None in inner else inner
    return tuple(filter(None, lengths)) if all(lengths) else None


class DenseListColumn(TensorColumn):
    """Nested lists of one shape, or Arrow's fixed-shape tensors."""

    def __init__(self, spec: ColumnSpec, dtype: torch.dtype, levels: tuple[int, ...]) -> None:
        self._levels = levels
        is_tensor = isinstance(spec.type, pa.FixedShapeTensorType)
        self._stored_shape = tuple(spec.type.shape) if is_tensor else levels
        self._axes = (is_tensor and spec.type.permutation) or range(len(self._stored_shape))
        super().__init__(dtype, tuple(self._stored_shape[axis] for axis in self._axes))
        self._converter = NumericConverter(spec, get_list_levels(spec.type)[1], dtype)
        self._hint = (
            f"pass ragged=[{spec.name!r}], or pad" if len(levels) == 1 else _get_pad_hint(spec)
        )
        # Footers count empty lists as nulls, so the check needs a nonzero length at each level.
        if self._converter.null_value is None and all(levels):
            check_no_nulls(spec)

    def prepare(self, array: pa.Array) -> NDArray[Any]:
        values = _to_dense(array, self._levels, self._converter, self._hint)
        values = values.reshape(len(array), *self._stored_shape)
        return values.transpose(0, *(axis + 1 for axis in self._axes))


class RaggedListColumn(Column):
    """Lists of varying length, whose items are numbers or nested lists of `item_shape`."""

    def __init__(
        self, spec: ColumnSpec, dtype: torch.dtype, item_shape: tuple[int, ...] = ()
    ) -> None:
        self._dtype, self._item_shape, self._hint = dtype, item_shape, _get_pad_hint(spec)
        self.is_cast = dtype == torch.bfloat16
        self._converter = NumericConverter(spec, get_list_levels(spec.type)[1], dtype)

    def describe(self) -> str:
        return f"Ragged of {format_dtype(self._dtype)}{list(self._item_shape) or ''}"

    def prepare(self, array: pa.Array) -> pa.Array:
        items, lengths = _flatten(array, self._converter)
        return pack_lists(_to_dense(items, self._item_shape, self._converter, self._hint), lengths)

    def split(self, buffer: pa.Array, batch_size: int) -> Iterator[Ragged]:
        return split_ragged(
            *unpack_lists(buffer, self._converter.dtype, self._item_shape), batch_size, self._dtype
        )

    def split_pinned(self, buffer: pa.Array, batch_size: int) -> Iterator[Ragged]:
        values, offsets = unpack_lists(buffer, self._converter.dtype, self._item_shape)
        return split_ragged(values, offsets, batch_size, self._dtype, pin_memory=True)


class PaddedListColumn(Column):
    """Lists padded on the right, at each level of nesting, to the longest in the batch.

    The buffer maps 0 to each row's numbers, and each inner level to the lengths of its lists.
    """

    is_padded = True

    def __init__(self, spec: ColumnSpec, dtype: torch.dtype) -> None:
        levels, item = get_list_levels(spec.type)
        self._dtype, self._depth = dtype, len(levels)
        self._converter = NumericConverter(spec, item, dtype)
        self._pad = validate_fill_value(f"pad for {spec.name!r}", spec.pad_value, dtype)

    def describe(self) -> str:
        return describe_tensor(self._dtype, [None] * self._depth)

    def prepare(self, array: pa.Array) -> dict[int, pa.Array]:
        items, counts = _flatten(array, self._converter)
        buffer = {}
        for level in range(1, self._depth):
            items, lengths = _flatten(items, self._converter)
            buffer[level] = pack_lists(lengths.astype(_LENGTH), counts)
            counts = np.diff(compute_offsets(lengths)[compute_offsets(counts)])
        return buffer | {0: pack_lists(self._converter(items), counts)}

    def split(self, buffer: dict[int, pa.Array], batch_size: int) -> Iterator[torch.Tensor]:
        if self._depth > 1:
            return self._pad_nested_lists(buffer, batch_size)
        values, widths = self._pad_flat_lists(buffer[0], batch_size)
        edges = pairwise(compute_offsets(widths * batch_size).tolist())
        batches = (values[start:stop].reshape(batch_size, -1) for start, stop in edges)
        return to_tensors(batches, self._dtype)

    def split_pinned(self, buffer: dict[int, pa.Array], batch_size: int) -> Iterable[torch.Tensor]:
        if self._depth > 1:
            return super().split_pinned(buffer, batch_size)
        values, widths = self._pad_flat_lists(buffer[0], batch_size)
        batches = to_pinned_tensors(values, self._dtype, (widths * batch_size).tolist())
        # `view` would create a second tensor for each batch, which the caller would have to free.
        return [
            flat.resize_(batch_size, width)
            for flat, width in zip(batches, widths.tolist(), strict=True)
        ]

    def count_padded_row_bytes(
        self, buffer: Any, row_indices: NDArray[np.int64], batch_offsets: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        item_bytes = self._converter.dtype.itemsize
        offsets = view_offsets(buffer[1 if self._depth > 1 else 0])
        outer_bytes = offsets[row_indices + 1] - offsets[row_indices]
        sizes: NDArray[np.int64] = np.maximum.reduceat(outer_bytes, batch_offsets[:-1])
        sizes //= _LENGTH.itemsize if self._depth > 1 else item_bytes
        for level in range(1, self._depth):
            rows = gather_rows([buffer[level]], Selection(row_indices, len(buffer[level])))
            lengths, offsets = unpack_lists(rows, _LENGTH)
            edges = pairwise(offsets[batch_offsets].tolist())
            sizes *= [lengths[start:stop].max(initial=0) for start, stop in edges]
        return sizes * item_bytes

    def _pad_flat_lists(
        self, lists: pa.Array, batch_size: int
    ) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """Return the concatenated padded rows and each batch's width, with no call per batch."""
        dtype = self._converter.dtype
        offsets = view_offsets(lists)
        lengths = (offsets[1:] - offsets[:-1]) // dtype.itemsize
        widths = lengths.reshape(-1, batch_size).max(axis=1)
        pad_lengths = widths.repeat(batch_size) - lengths
        padding = pack_lists(np.full(pad_lengths.sum(), self._pad, dtype), pad_lengths)
        separators = pack_lists(np.empty(0, dtype), np.zeros_like(lengths))
        padded = pc.binary_join_element_wise(lists, padding, separators)
        return unpack_lists(padded, dtype)[0], widths

    def _pad_nested_lists(
        self, buffer: dict[int, pa.Array], batch_size: int
    ) -> Iterator[torch.Tensor]:
        levels = [unpack_lists(buffer[level], _LENGTH) for level in range(1, self._depth)]
        levels.append(unpack_lists(buffer[0], self._converter.dtype))
        outer_lengths = np.diff(levels[0][1])
        for start in range(0, len(outer_lengths), batch_size):
            # Padding one level's lengths with 0 gives the lengths for the next level.
            padded = outer_lengths[start : start + batch_size]
            for level, (values, offsets) in enumerate(levels, 1):
                lengths = padded.astype(np.int32)[..., None]
                is_item = np.arange(lengths.max(initial=0), dtype=np.int32) < lengths
                padded = np.full(
                    is_item.shape, self._pad if level == self._depth else 0, values.dtype
                )
                padded[is_item] = values[offsets[start] : offsets[start + batch_size]]
            yield to_tensor(padded, self._dtype)


class LengthColumn(TensorColumn):
    """The entry `NAME_lengths` of padded lists."""

    def __init__(self) -> None:
        super().__init__(torch.int64)

    def prepare(self, array: pa.Array) -> NDArray[Any]:
        return get_list_lengths(get_storage(array)).astype(np.int64)


def pack_lists(values: NDArray[Any], lengths: NDArray[Any]) -> pa.Array:
    """Store each row's items as one byte string, which Arrow gathers faster than a list."""
    values = np.ascontiguousarray(values)
    offsets = compute_offsets(lengths) * (values.itemsize * math.prod(values.shape[1:]))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.large_binary(), len(lengths), buffers)


def unpack_lists(
    buffer: pa.Array, dtype: np.dtype[Any], item_shape: tuple[int, ...] = ()
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Invert `pack_lists`: return the items as a writable array, and each row's offset."""
    data, offsets = view_bytes(buffer)
    values = np.require(data.view(dtype), requirements="W").reshape(-1, *item_shape)
    return values, offsets // (dtype.itemsize * math.prod(item_shape))


def split_ragged(
    values: NDArray[Any],
    offsets: NDArray[np.int64],
    batch_size: int,
    dtype: torch.dtype,
    *,
    pin_memory: bool = False,
) -> Iterator[Ragged]:
    """Split concatenated lists into one `Ragged` per `batch_size` rows."""
    edges = offsets[::batch_size]
    # One row of offsets for each batch, each starting at 0.
    batch_offsets = np.zeros((len(edges) - 1, batch_size + 1), np.int64)
    np.subtract(offsets[1:].reshape(-1, batch_size), edges[:-1, None], out=batch_offsets[:, 1:])
    if pin_memory:
        return map(
            Ragged,
            to_pinned_tensors(values, dtype, np.diff(edges).tolist()),
            to_pinned_tensors(
                batch_offsets.ravel(), torch.int64, [batch_size + 1] * len(batch_offsets)
            ),
        )
    items: Iterable[torch.Tensor] = (
        to_bfloat16_tensors(values[edges[0] : edges[-1]], np.diff(edges).tolist())
        if dtype == torch.bfloat16
        else to_tensors((values[start:stop] for start, stop in pairwise(edges.tolist())), dtype)
    )
    return map(Ragged, items, to_tensors(batch_offsets, torch.int64))


def _flatten(lists: pa.Array, converter: NumericConverter) -> tuple[pa.Array, NDArray[Any]]:
    """Return the items and lengths of `lists`. With a fill value, a null list is empty."""
    lists = get_storage(lists)
    if lists.null_count and converter.fill_value is None:
        raise make_null_error(converter.name)
    return lists.flatten(), get_list_lengths(lists)


def _to_dense(
    array: pa.Array, shape: tuple[int, ...], converter: NumericConverter, hint: str
) -> NDArray[Any]:
    """Convert `array` to `[rows, *shape]`. With a fill value, a null list is filled with it."""
    if not shape:
        return converter(array)
    array = get_storage(array)
    if array.null_count and converter.fill_value is not None:
        values = np.full((len(array), *shape), converter.fill_value, converter.dtype)
        values[~get_null_mask(array)] = _to_dense(array.drop_null(), shape, converter, hint)
        return values
    items, lengths = _flatten(array, converter)
    if (other_lengths := lengths[lengths != shape[0]]).size:
        raise ColumnError(
            f"column {converter.name!r} has a list of {other_lengths[0]} items, but "
            f"expected {shape[0]}; {hint}"
        )
    return _to_dense(items, shape[1:], converter, hint).reshape(len(array), *shape)


def _get_pad_hint(spec: ColumnSpec) -> str:
    return f"pass pad={{{spec.name!r}: VALUE}}, or dtypes={{{spec.name!r}: object}}"
