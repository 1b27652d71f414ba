"""Name and traverse the fields of a nested batch."""

from collections.abc import Callable
from typing import Any

from .containers import get_fields, rebuild_container

FieldPath = tuple[Any, ...]

RECURSION_MESSAGE = (
    "the data contains itself or is nested beyond Python's recursion limit; flatten it"
)


def is_ragged(node: object) -> bool:
    """Return whether `node` is a named tuple `(values, offsets)`."""
    return isinstance(node, tuple) and getattr(node, "_fields", ()) == ("values", "offsets")


def is_combined_batch(node: object) -> bool:
    """Return whether `node` is a named tuple `(batch, batch_idx, dataloader_idx)`."""
    triplet = ("batch", "batch_idx", "dataloader_idx")
    return isinstance(node, tuple) and getattr(node, "_fields", ()) == triplet


def map_fields(function: Callable[[Any, FieldPath], Any], node: Any, path: FieldPath) -> Any:
    """Return a container like `node` with `function(child, child_path)` for each child."""
    fields = {key: function(child, (*path, key)) for key, child in get_fields(node).items()}
    return rebuild_container(node, fields)


def format_path(path: FieldPath) -> str:
    return ".".join(map(str, path))


def normalize_field_name(name: object) -> str:
    """Return the dotted name of a field that is given as a key, an index or a tuple of them."""
    return format_path(name) if isinstance(name, tuple) else str(name)


def describe_field(path: FieldPath) -> str:
    """Return the name of the field at `path` for an error message."""
    return f"field {format_path(path)!r}" if path else "the top level"
