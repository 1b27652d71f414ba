"""Merge the batch and sample dimensions of a batch whose items hold several samples each."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from .._utils.columns import (
    ARRAY_TYPES,
    can_be_transposed,
    count_rows,
    find_row_count,
    is_column,
    is_row_list,
    is_value_list,
    take_rows,
)
from .._utils.containers import get_fields, is_container, rebuild_container
from .._utils.nesting import (
    RECURSION_MESSAGE,
    FieldPath,
    describe_field,
    format_path,
    is_ragged,
    map_fields,
    normalize_field_name,
)


class _Field(NamedTuple):
    path: FieldPath
    value: Any
    is_per_sample: bool


class _BatchShape(NamedTuple):
    """The sizes of the two leading dimensions, and the field from which they were read."""

    item_count: int
    sample_count: int
    source: FieldPath

    def create_error(self, path: FieldPath, found: str) -> ValueError:
        return ValueError(
            f"{describe_field(path)} has {found}, but {describe_field(self.source)} has "
            f"{self.item_count} items of {self.sample_count} samples; make them agree, or name "
            "only the per-sample fields in `keys`"
        )


class CollateBatchesAndSamples:
    """Turns `[batch, samples, ...]` into `[batch * samples, ...]`, keeping all fields aligned.

    It is for datasets whose items hold several samples, such as crops or frames, and is applied to
    a collated batch. Row `i * samples + j` of every field belongs to sample `j` of item `i`. Lists
    of per-sample values are put in that order too, and per-item values are repeated.

    Args:
        keys: The per-sample fields, named as in `Collator`'s `pad`. A container's name covers all
            that it holds. By default these are all tensors of two or more dimensions and all lists
            of tensors or of containers.
        transposed: The layout of nested lists whose shape fits both layouts, as when `batch` equals
            `samples`: `True` for one entry per sample, as collation produces, and `False` for one
            entry per item, as a table has. With `None`, such a list raises `ValueError`.

    Examples:
        >>> batch = {"x": torch.tensor([[1, 2], [3, 4]]), "name": [("a1", "b1"), ("a2", "b2")]}
        >>> CollateBatchesAndSamples(transposed=True)({**batch, "label": torch.tensor([0, 1])})
        {'x': tensor([1, 2, 3, 4]), 'name': ['a1', 'a2', 'b1', 'b2'], 'label': tensor([0, 0, 1, 1])}
    """

    def __init__(
        self, keys: Iterable[Any] | None = None, *, transposed: bool | None = None
    ) -> None:
        keys = [keys] if isinstance(keys, str | int) else keys
        self._keys = None if keys is None else frozenset(map(normalize_field_name, keys))
        if self._keys == frozenset():
            raise ValueError("keys is empty; name the per-sample fields, or pass None")
        self._transposed = transposed

    def __call__(self, batch: Any) -> Any:
        """Return the merged batch, whose tensors are views where their strides allow.

        Raises:
            ValueError: If a field's shape disagrees with the others'. The message names it.
        """
        fields: list[_Field] = []
        try:
            self._map_fields(fields.append, batch, (), is_selected=False)
            self._check_keys(fields)
            batch_shape = self._find_batch_shape(fields)
            return self._map_fields(
                lambda field: self._merge_field(field, batch_shape), batch, (), is_selected=False
            )
        except RecursionError:
            raise ValueError(RECURSION_MESSAGE) from None

    def _map_fields(
        self, function: Callable[[_Field], Any], node: Any, path: FieldPath, *, is_selected: bool
    ) -> Any:
        """Apply `function` to each tensor, ragged pair and list that is one field of the batch."""
        if self._keys is not None:
            is_selected = is_selected or format_path(path) in self._keys
        if isinstance(node, ARRAY_TYPES):
            by_default = node.ndim > 1
        elif not is_container(node):
            return node
        elif is_ragged(node) or (path and is_value_list(node)):
            by_default = False
        elif (
            path
            and (isinstance(node, list) or is_row_list(node))
            and not self._has_nested_key(path)
        ):
            by_default = True
        else:
            return map_fields(
                lambda child, child_path: self._map_fields(
                    function, child, child_path, is_selected=is_selected
                ),
                node,
                path,
            )
        return function(_Field(path, node, by_default if self._keys is None else is_selected))

    def _has_nested_key(self, path: FieldPath) -> bool:
        """Return whether `keys` names a descendant of the field at `path`."""
        prefix = f"{format_path(path)}."
        return any(key.startswith(prefix) for key in self._keys or ())

    def _check_keys(self, fields: list[_Field]) -> None:
        if self._keys is None:
            return
        names = [format_path(field.path) for field in fields]
        for key in self._keys.difference(names):
            if not any(name.startswith(f"{key}.") for name in names):
                raise ValueError(
                    f"keys names {key!r}, but the batch's tensors and lists are {names!r:.500}; "
                    "fix or remove the name"
                )

    def _find_batch_shape(self, fields: list[_Field]) -> _BatchShape:
        """Read the item and sample counts from a per-sample tensor, ragged pair or list."""
        per_sample = [(field.path, field.value) for field in fields if field.is_per_sample]
        for path, value in per_sample:
            if isinstance(value, ARRAY_TYPES) and value.ndim > 1:
                return _BatchShape(value.shape[0], value.shape[1], path)
        per_item = [field.value for field in fields if not field.is_per_sample]
        item_count = find_row_count(dict(enumerate(filter(is_column, per_item))))
        for path, value in per_sample:
            if is_ragged(value):
                return _BatchShape(count_rows(value), len(value.values) // count_rows(value), path)
            if isinstance(value, list) and value and (inner_count := find_row_count(value[0])):
                if item_count is None:
                    is_transposed = self._resolve_layout(path, value, is_per_sample=True)
                else:
                    is_transposed = item_count == inner_count
                if is_transposed:
                    return _BatchShape(inner_count, len(value), path)
                return _BatchShape(len(value), inner_count, path)
        names = [format_path(field.path) for field in fields]
        raise ValueError(
            f"none of the fields {names!r:.500} is per-sample with the shape "
            "[batch, samples, ...]; return several samples per item, or fix `keys`"
        )

    def _merge_field(self, field: _Field, batch_shape: _BatchShape) -> Any:
        path, value, is_per_sample = field
        item_count, sample_count, _ = batch_shape
        if not (isinstance(value, ARRAY_TYPES) or is_ragged(value) or is_value_list(value)):
            if self._is_transposed(field, batch_shape):
                merge = _interleave_samples if is_per_sample else _repeat_nested_rows
                return merge(value, path, batch_shape)
            if is_per_sample:
                return _chain_items(value, path, batch_shape)
        if not is_per_sample:
            return _repeat_rows(value, path, batch_shape)
        if is_ragged(value):
            if torch.as_tensor(value.offsets).diff().tolist() != [sample_count] * item_count:
                raise batch_shape.create_error(path, "rows of other lengths")
            return value.values
        shape = tuple(value.shape) if isinstance(value, ARRAY_TYPES) else (len(value),)
        if shape[:2] != (item_count, sample_count):
            raise batch_shape.create_error(path, f"shape {shape}")
        return value.reshape(item_count * sample_count, *shape[2:])

    def _is_transposed(self, field: _Field, batch_shape: _BatchShape) -> bool:
        """Return whether the items are the inner dimension of a list, and not the outer one."""
        path, entries, is_per_sample = field
        item_count, sample_count, _ = batch_shape
        fits_outer = len(entries) == item_count
        fits_inner = can_be_transposed(entries, item_count) and (
            len(entries) == sample_count or not is_per_sample
        )
        if fits_outer and fits_inner:
            if item_count == sample_count == 1 and self._transposed is None:
                return True  # Both layouts give the same single row.
            return self._resolve_layout(path, entries, is_per_sample=is_per_sample)
        if not (fits_outer or fits_inner):
            shape = (len(entries), find_row_count(entries[0]))
            raise batch_shape.create_error(path, f"shape {shape}")
        return fits_inner

    def _resolve_layout(self, path: FieldPath, entries: list[Any], *, is_per_sample: bool) -> bool:
        """Return whether a list whose lengths fit both layouts is transposed, or raise."""
        if is_per_sample and not isinstance(entries[0], (list, tuple, *ARRAY_TYPES)):
            return True  # A mapping or dataclass is not a sequence of one item's samples.
        if self._transposed is None:
            raise ValueError(
                f"{describe_field(path)} has {len(entries)} entries of "
                f"{find_row_count(entries[0])} values, so either dimension could be the batch "
                "dimension; pass transposed=True if the list comes from a DataLoader's collation, "
                "or transposed=False if it has one entry per item"
            )
        return self._transposed


def _repeat_rows(column: Any, path: FieldPath, batch_shape: _BatchShape) -> Any:
    """Repeat each row of a per-item column once per sample."""
    if isinstance(column, ARRAY_TYPES) and column.ndim == 0:
        return column
    if count_rows(column) != batch_shape.item_count:
        raise batch_shape.create_error(path, f"{count_rows(column)} rows")
    return take_rows(
        column, np.arange(batch_shape.item_count, dtype=np.int64).repeat(batch_shape.sample_count)
    )


def _repeat_nested_rows(node: Any, path: FieldPath, batch_shape: _BatchShape) -> Any:
    if is_column(node):
        return _repeat_rows(node, path, batch_shape)
    if not is_container(node):
        return node
    return map_fields(
        lambda child, child_path: _repeat_nested_rows(child, child_path, batch_shape), node, path
    )


def _chain_items(items: list[Any], path: FieldPath, batch_shape: _BatchShape) -> list[Any]:
    """Concatenate the samples of each item."""
    for item_index, item in enumerate(items):
        if (
            not isinstance(item, (list, tuple, *ARRAY_TYPES))
            or _get_length(item) != batch_shape.sample_count
        ):
            raise batch_shape.create_error(path, f"{item!r:.60} as item {item_index}")
    return list(chain.from_iterable(items))


def _get_length(item: Any) -> int | None:
    return find_row_count(item) if isinstance(item, ARRAY_TYPES) else len(item)


def _interleave_samples(batches: Sequence[Any], path: FieldPath, batch_shape: _BatchShape) -> Any:
    """Merge one batch per sample index, so that each item's samples are consecutive."""
    if any(map(is_row_list, batches)):
        # A None prevents collation from stacking its own sample index, but not the others.
        lists = [b.tolist() if isinstance(b, ARRAY_TYPES) and b.ndim == 1 else b for b in batches]
        if not all(isinstance(b, ARRAY_TYPES) or is_row_list(b) for b in lists):
            raise batch_shape.create_error(path, "samples that differ in their fields")
        return list(chain.from_iterable(zip(*lists, strict=True)))
    first = batches[0]
    if isinstance(first, ARRAY_TYPES):
        if len(shapes := {tuple(batch.shape) for batch in batches}) > 1:
            raise batch_shape.create_error(path, f"samples of the shapes {sorted(shapes)}")
        return torch.stack(list(map(torch.as_tensor, batches)), dim=1).flatten(0, 1)
    nested = [
        get_fields(batch) for batch in batches if is_container(batch) and not is_ragged(batch)
    ]
    if len(nested) < len(batches) or any(fields.keys() != nested[0].keys() for fields in nested):
        raise batch_shape.create_error(path, "samples that are ragged or differ in their fields")
    merged = {
        key: _interleave_samples([fields[key] for fields in nested], (*path, key), batch_shape)
        for key in nested[0]
    }
    return rebuild_container(first, merged)
