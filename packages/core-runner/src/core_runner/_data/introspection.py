"""Queries of a loader that only the runner needs. The shared ones are in `replay.introspection`."""

from typing import Any

import torch
from torch.utils import data

from core_runner._replay import introspection
from core_runner._replay.introspection import get_leaf_loaders, get_length, is_stateful


def find_loaders_with_workers(loader: Any) -> list[data.DataLoader[Any]]:
    """Return the leaves of `loader` that are `DataLoader`s with `num_workers > 0`."""
    return [x for x in get_leaf_loaders(loader) if isinstance(x, data.DataLoader) and x.num_workers]


def get_exact_length(loader: Any) -> int | None:
    """Return `len(loader)`, or `None` if it is undefined or may be too low."""
    # Each worker of an iterable dataset may end with a short batch, which `len` does not count.
    is_exact = all(map(introspection.is_map_style, find_loaders_with_workers(loader)))
    return get_length(loader) if is_exact else None


def get_unsaved_generators(loader: Any) -> list[torch.Generator]:
    """Return the generators of loaders and samplers that no `state_dict` is known to include."""
    owners = [
        x for x in get_leaf_loaders(loader) if isinstance(x, data.DataLoader) or not is_stateful(x)
    ]
    return introspection.get_loader_generators(*owners)


def close_loader(loader: Any) -> None:
    """Shut down the threads and workers of `loader`."""
    if hasattr(loader, "close"):
        loader.close()
        return
    introspection.shut_down_workers(loader)
    for child in introspection.get_wrapped_loaders(loader):
        close_loader(child)
