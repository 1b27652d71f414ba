"""Addresses the tensors in nested state dicts."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from core_runner._checkpoint.storage.shards import ShardedTensor

Key = tuple[Any, ...]  # The keys and indices that lead to a tensor in nested dicts and lists.


def iterate_tensors(tree: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield each tensor or `ShardedTensor` in `tree`, with its key."""
    if isinstance(tree, (torch.Tensor, ShardedTensor)):
        yield key, tree
    elif isinstance(tree, (dict, list)):
        for name, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from iterate_tensors(child, (*key, name))


def get_nested(tree: Any, key: Iterable[Any]) -> Any:
    for name in key:
        tree = tree[name]
    return tree


def copy_weight_containers(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `checkpoint` whose state dicts can be modified. Tensors are shared."""
    names = checkpoint.keys() & {"model", "criterion", "scored"}
    return checkpoint | {name: _copy_containers(checkpoint[name]) for name in names}


def _copy_containers(tree: Any) -> Any:
    if isinstance(tree, list):
        return list(map(_copy_containers, tree))
    if isinstance(tree, dict):
        tree = copy.copy(tree)  # This keeps a state dict's `_metadata`.
        tree.update({name: _copy_containers(child) for name, child in tree.items()})
    return tree
