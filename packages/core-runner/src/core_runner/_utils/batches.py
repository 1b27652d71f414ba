"""Unwrapping batches and counting their rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from core_runner._utils.containers import get_fields, is_container

_COMBINED_FIELDS = ("batch", "batch_idx", "dataloader_idx")
_RAGGED_FIELDS = ("values", "offsets")
_MAX_FIELD_COUNT = 3  # Up to this length, a list of equal tensors is an input and its targets.

# The denominator of a mean loss. It is a tensor only if reading it would wait for a device.
ItemCount = float | torch.Tensor


@dataclass(slots=True)
class Microbatch:
    """One of the batches of a step.

    Attributes:
        batch: The unwrapped batch, before its transfer to the device.
        item_count: The denominator of its loss. A measured count is final only after forward.
        progress_count: What it adds to `runner.item_count`.
        dataloader_idx: The index of its source in a combined loader.
        term_counts: The item count of each mean in its loss, where those are known separately.
        weight: The factor of its loss in backward.
        is_last: Whether it is the last microbatch of its step.
        is_dummy: Whether it runs only because other ranks need this rank in their collectives.
    """

    batch: Any
    item_count: ItemCount
    progress_count: ItemCount
    dataloader_idx: int = 0
    term_counts: tuple[ItemCount, ...] = ()
    weight: ItemCount = 1
    is_last: bool = True
    is_dummy: bool = False


def is_combined(batch: Any) -> bool:
    return getattr(batch, "_fields", None) == _COMBINED_FIELDS


def is_ragged(value: Any) -> bool:
    return getattr(value, "_fields", None) == _RAGGED_FIELDS


def unwrap_combined(batch: Any, loader: Any) -> tuple[Any, bool]:
    """Return the batch inside a combined item, and whether it zips batches of several loaders.

    `loader` produced the item, and is `None` if the caller passed the item directly.
    """
    is_zipped = None
    while is_combined(batch):
        loader = _find_combining_loader(loader)
        index, batch = batch.dataloader_idx, batch.batch
        is_zipped = getattr(loader, "zips_batches", None)
        loader = loader.flattened[index] if is_zipped is False and is_combined(batch) else None
    if is_zipped is None:  # No loader declares it, so only the structure of the batch is left.
        is_sequence = isinstance(batch, (tuple, list)) and len(batch) > 1
        is_zipped = is_sequence and (
            batch[0] is None or isinstance(batch[1], (Mapping, list, type(None)))
        )
    return batch, is_zipped


def _find_combining_loader(loader: Any) -> Any:
    """Return the first loader with `zips_batches` inside a chain of wrappers, or `None`."""
    while not hasattr(loader, "zips_batches"):
        children = getattr(loader, "flattened", [])
        if children and hasattr(loader, "iterables"):
            raise TypeError(
                f"{type(loader).__name__} combines loaders but has no zips_batches attribute; "
                "install loaders-combined 0.3 or later"
            )
        if len(children) != 1:
            return None
        loader = children[0]
    return loader


def _list_entries(value: Any) -> list[Any] | None:
    if isinstance(value, (tuple, list)):
        return list(value)
    return list(get_fields(value).values()) if is_container(value) else None


def _find_row_counts(value: Any) -> set[int]:
    """Return the distinct row counts of the entries of `value`."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return set(value.shape[:1])
    if is_ragged(value):
        return {len(value.offsets) - 1}
    entries = _list_entries(value)
    if entries is None:
        return set()
    # A nested list may hold one item a row or one tensor a field, so other entries take precedence.
    if type(value) in (list, tuple):
        _require_unambiguous_rows(entries)
    counts: set[int] = set()
    lists = []
    for entry in entries:
        if type(entry) is torch.Tensor and entry.ndim:
            counts.add(entry.shape[0])
        elif type(entry) in (list, tuple):
            lists.append(entry)
        elif not isinstance(entry, (str, int, float)):
            counts |= _find_row_counts(entry)
    if not counts:
        # A list of dicts or strings has one element for each row, as detection targets do.
        row_list_lengths = {len(x) for x in lists if x and isinstance(x[0], Mapping | str)}
        for entry in lists:
            may_hold_fields = (
                entry
                and isinstance(entry[0], torch.Tensor)
                and len(entry) not in row_list_lengths
                and len(_get_image_shapes(entry)) <= 1  # Unequal images cannot be stacked.
            )
            inner = _find_row_counts(entry) if may_hold_fields else set()
            counts |= inner if len(inner) == 1 else {len(entry)}
    return counts or ({len(value)} if type(value) in (list, tuple) else set())


def _get_image_shapes(entries: Any) -> set[Any]:
    """Return the distinct shapes if all entries could be `[channels, height, width]` images."""
    if not entries or getattr(entries[0], "ndim", None) != 3 or len(entries[0]) not in (1, 3):
        return set()
    shapes: set[Any] = {getattr(entry, "shape", ()) for entry in entries}
    return shapes if all(len(x) == 3 and x[0] == len(entries[0]) for x in shapes) else set()


def _require_unambiguous_rows(entries: list[Any]) -> None:
    if len(entries) > _MAX_FIELD_COUNT and len(_get_image_shapes(entries)) == 1:
        raise ValueError(
            f"the batch is a list of {len(entries)} tensors of shape {tuple(entries[0].shape)}, "
            f"which may be {len(entries)} images or fields of {len(entries[0])} row(s); stack the "
            "images, or override count_items(batch) to return the number of rows"
        )


def count_rows(batch: Any, *, is_zipped: bool = False) -> int:
    """Return the row count that the entries of `batch` share.

    With `is_zipped`, each entry is a batch of its own, and their row counts are added.
    """
    if type(batch) is torch.Tensor:
        return batch.shape[0] if batch.ndim else 1
    if is_zipped and (parts := _list_entries(batch)) is not None:
        return sum(_count_child_rows(part) for part in parts if part is not None)
    counts = _find_row_counts(batch)
    if len(counts) > 1:
        raise ValueError(
            f"the batch's entries have different numbers of rows, {sorted(counts)}; override "
            "count_items(batch) to return the denominator of its loss"
        )
    return counts.pop() if counts else 1


def _count_child_rows(part: Any) -> int:
    return count_rows(part, is_zipped=len(_find_row_counts(part)) > 1)
