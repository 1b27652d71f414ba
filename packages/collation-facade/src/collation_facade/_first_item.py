"""Read a loader's first item without changing the loader's state."""

import copy
from collections.abc import Iterator
from itertools import repeat
from operator import length_hint
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from ._sequences.windowed import WindowedLoader
from ._tensor_loader.loader import TensorLoader
from ._utils.columns import ARRAY_TYPES, can_be_transposed, find_row_count, is_column, take_rows
from ._utils.containers import get_fields, is_container, rebuild_container
from ._utils.nesting import FieldPath, describe_field, is_combined_batch, map_fields

_FIRST_ROW_INDEX = np.zeros(1, np.int64)
_LAYOUT_HINT = "take a batch from a loader with batch_size=1 instead of calling first_item"


def read_first_item(loader: Any) -> Any:
    """Return a batch that holds only the first item of `loader`."""
    if isinstance(loader, TensorLoader):
        return _get_first(loader._gather_first_row(), loader)
    if isinstance(loader, DataLoader):
        return _read_from_dataset(loader)
    if isinstance(loader, list | tuple):
        return _take_first_row(_get_first(loader, loader))
    if not hasattr(loader, "flattened"):
        return _take_first_row(_read_from_clone(_clone(loader, {})))
    proxies = [_FirstItemProxy(child) for child in loader.flattened]
    clone = _clone(loader, {id(proxy.loader): proxy for proxy in proxies})
    clone.flattened = proxies  # A wrapper may have passed copies of its children to `deepcopy`.
    item = _read_from_clone(clone)
    return _take_first_row(item) if isinstance(loader, WindowedLoader) else item


class _FirstItemProxy:
    """Replaces a child in the clone of a wrapper, and yields the child's first item repeatedly.

    It has the child's length and accepts any state, since the wrapper may check both.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        if hasattr(loader, "state_dict"):
            self.state_dict = dict[str, Any]
            self.load_state_dict = lambda state: None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        try:
            item = read_first_item(self.loader)
        except _EmptyLoaderError:
            return  # The wrapper decides whether an empty child is an error.
        yield from repeat(item, length_hint(self.loader) or 1)


class _EmptyLoaderError(ValueError):
    pass


def _get_first(batches: Any, loader: object) -> Any:
    for batch in batches:
        return batch
    raise _EmptyLoaderError(f"the {type(loader).__name__} is empty, so it has no first item")


def _read_from_dataset(loader: DataLoader[Any]) -> Any:
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        sample = _get_first(_clone(dataset, {}), dataset)
    elif hasattr(dataset, "__len__") and not len(dataset):
        sample = _get_first((), dataset)
    elif loader.batch_sampler is not None and getattr(dataset, "__getitems__", None):
        return loader.collate_fn(dataset.__getitems__([0]))
    elif loader.batch_sampler is None and _has_batched_indices(loader):
        return loader.collate_fn(dataset[[0]])
    else:
        sample = dataset[0]
    if loader.batch_sampler is None:  # The dataset's items are already batches.
        return _take_first_row(loader.collate_fn(sample))
    return loader.collate_fn([sample])


def _has_batched_indices(loader: DataLoader[Any]) -> bool:
    """Return whether `loader.sampler` yields lists of indices, as a `BatchSampler` does."""
    sampler = _clone(loader.sampler, {id(loader.dataset): loader.dataset})
    return np.ndim(_get_first(sampler, loader)) > 0


def _read_from_clone(clone: Any) -> Any:
    if hasattr(clone, "set_epoch"):
        clone.set_epoch(1)  # Discards a loaded position, which `set_epoch(0)` alone might keep.
        clone.set_epoch(0)
    try:
        return _get_first(clone, clone)
    finally:
        if hasattr(clone, "close"):
            clone.close()


def _clone(source: Any, replacements: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(source, replacements)
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise TypeError(
            f"the {type(source).__name__} cannot be copied ({error}), so first_item would consume "
            "a batch; take a batch from a second loader instead"
        ) from error


def _take_first_row(batch: Any) -> Any:
    """Return `batch` with only its first row, or raise if a list's layout is ambiguous."""
    if is_combined_batch(batch):
        return batch._replace(batch=_take_first_row(batch.batch))
    if type(batch) in (list, tuple) and any(
        isinstance(x, ARRAY_TYPES) or is_container(x) for x in batch
    ):
        # A top-level sequence holds the batch's fields, even if some are None or scalars.
        return rebuild_container(batch, _take_first_row(dict(enumerate(batch))))
    row_count = _count_batch_rows(batch)

    def take_field(node: Any, path: FieldPath) -> Any:
        if is_column(node):
            return take_rows(node, _FIRST_ROW_INDEX) if find_row_count(node) == row_count else node
        if isinstance(node, list) and len(node) == row_count:
            if can_be_transposed(node, row_count):
                raise ValueError(
                    f"{describe_field(path)} has {row_count} entries of {row_count} values, so "
                    f"either dimension could be the batch dimension; {_LAYOUT_HINT}"
                )
            return node[:1]
        return map_fields(take_field, node, path) if is_container(node) else node

    return take_field(batch, ()) if row_count > 1 else batch


def _count_batch_rows(batch: Any) -> int:
    """Return the length of the first column, or else the only row count that fits all lists."""
    fields = list(_iterate_columns_and_lists(batch))
    if row_count := next(filter(None, map(find_row_count, filter(is_column, fields))), 0):
        return row_count
    candidates = [_list_row_counts(field) for field in fields if not is_column(field)]
    row_counts = set.intersection(*candidates) if candidates else {0}
    if len(row_counts) != 1:
        raise ValueError(
            "the batch holds only nested lists, whose possible row counts are "
            f"{list(map(sorted, candidates))}; {_LAYOUT_HINT}"
        )
    return row_counts.pop()


def _list_row_counts(entries: list[Any]) -> set[int]:
    inner_count = find_row_count(entries[0])
    if inner_count and can_be_transposed(entries, inner_count):
        return {len(entries), inner_count}
    return {len(entries)}


def _iterate_columns_and_lists(node: Any) -> Iterator[Any]:
    if is_column(node) or isinstance(node, list):
        yield node
    elif is_container(node):
        for child in get_fields(node).values():
            yield from _iterate_columns_and_lists(child)
