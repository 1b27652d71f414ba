"""Reporting a resume that changes the size of the global batch."""

from collections.abc import Mapping
from typing import Any

from core_runner._replay.introspection import find_combined_loader, get_wrapped_loaders
from core_runner._utils.checks import is_training_loader

# The stored key, the loader's attribute, and the unit in messages.
_SIZE_KINDS = (("row_counts", "batch_size", "rows"), ("token_counts", "max_tokens", "tokens"))


def describe_global_batch(loaders: Mapping[str, Any], batch_count: int) -> dict[str, Any]:
    """Return the stored size of a step of `batch_count` batches over all ranks.

    It includes the rows or tokens of each training loader that has `batch_size` or `max_tokens`.
    """
    description: dict[str, Any] = {"batch_count": batch_count}
    for key, attribute, _ in _SIZE_KINDS:
        description[key] = {
            name: size * batch_count
            for name, loader in loaders.items()
            if is_training_loader(name) and (size := _get_declared_size(loader, attribute))
        }
    return description


def describe_global_batch_change(
    saved: Mapping[str, Any], current: Mapping[str, Any], world_size: int
) -> str | None:
    """Return a message with both sizes, or `None` if a step is as large as before."""
    saved_sizes, current_sizes = _flatten_sizes(saved), _flatten_sizes(current)
    units = [unit for unit in current_sizes if unit in saved_sizes]
    changed_units = [unit for unit in units if saved_sizes[unit] != current_sizes[unit]]
    has_other_count = saved["batch_count"] != current["batch_count"]
    if not (changed_units if units else has_other_count):
        return None

    def format_size(batch_count: int, sizes: Mapping[str, int]) -> str:
        details = ", ".join(f"{sizes[unit]} {unit}" for unit in changed_units)
        return f"{batch_count} batch(es)" + (f" ({details})" if details else "")

    message = (
        f"the global batch changes from {format_size(saved['batch_count'], saved_sizes)} to "
        f"{format_size(current['batch_count'], current_sizes)} a step"
    )
    if has_other_count and saved["batch_count"] % world_size == 0:
        message += f"; batches_per_step={saved['batch_count']} keeps the number of batches"
    return message


def _get_declared_size(loader: Any, attribute: str) -> int | None:
    """Return `attribute` of `loader`, or the value that a combined loader's children share."""
    if find_combined_loader(loader) is loader:
        sizes = {_get_declared_size(child, attribute) for child in get_wrapped_loaders(loader)}
        return sizes.pop() if len(sizes) == 1 else None
    size = getattr(loader, attribute, None)
    return size if type(size) is int else None


def _flatten_sizes(description: Mapping[str, Any]) -> dict[str, int]:
    """Return the sizes in `description`, by a unit such as "rows of 'train'"."""
    return {
        f"{unit} of {name!r}": size
        for key, _, unit in _SIZE_KINDS
        for name, size in description.get(key, {}).items()
    }
