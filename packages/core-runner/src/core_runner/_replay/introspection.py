"""Query and configure a loader through any wrappers, which list their loaders in `flattened`."""

import inspect
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data

_CONTAINERS: list[Any] = [[], (), range(0), deque(), {}.keys(), {}.values(), {}.items()]
# These run no user code, so they cannot draw random numbers.
BUILTIN_ITERATOR_TYPES = {itertools.count, itertools.repeat, *(type(iter(x)) for x in _CONTAINERS)}
_DETERMINISTIC_TYPES = {torch.Tensor, *BUILTIN_ITERATOR_TYPES, *map(type, _CONTAINERS)}
# These draw nothing after their first index.
_FIXED_ORDER_SAMPLER_TYPES = (
    data.DistributedSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


def get_rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def get_length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def iterate_remaining(iterator: Iterator[Any]) -> Iterator[Any]:
    """Iterate over `iterator` without calling its `__iter__`, which may restart it."""
    return map(next, itertools.repeat(iterator))


def get_wrapped_loaders(loader: Any) -> list[Any]:
    """Return the direct children of `loader`, or an empty list if it is not a wrapper."""
    children = getattr(loader, "flattened", None)
    return list(children) if isinstance(children, list | tuple) else []


def get_leaf_loaders(loader: Any) -> list[Any]:
    """Return the innermost loaders of `loader`, or `[loader]` if it is not a wrapper."""
    children = get_wrapped_loaders(loader)
    return [leaf for child in children for leaf in get_leaf_loaders(child)] or [loader]


def find_combined_loader(loader: Any) -> Any:
    """Return the combined loader that `loader` is, or wraps as its only child, or else `None`."""
    children = get_wrapped_loaders(loader)
    if children and hasattr(loader, "reset"):
        return loader
    return find_combined_loader(children[0]) if len(children) == 1 else None


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_map_style(loader: Any) -> bool:
    return isinstance(loader, data.DataLoader) and not isinstance(
        loader.dataset, data.IterableDataset
    )


def is_one_shot(loader: Any) -> bool:
    """Return whether `iter(loader)` is certain not to restart it, as with a generator."""
    if not isinstance(loader, Iterator):
        return False
    method = type(loader).__iter__
    return method is Iterator.__iter__ or not inspect.isfunction(method)


def is_self_seeded(loader: Any) -> bool:
    """Return whether the order depends only on the epoch, as the loader protocol requires."""
    return all(
        type(leaf) in _DETERMINISTIC_TYPES
        or (
            hasattr(leaf, "set_epoch")
            and is_stateful(leaf)
            and not isinstance(leaf, data.DataLoader)
        )
        for leaf in get_leaf_loaders(loader)
    )


def is_order_fixed(
    loader: Any, *, is_generator_shared: bool, fixed_order_samplers: tuple[type, ...] = ()
) -> bool:
    """Return whether the order is independent of what other code draws after the first batch.

    Args:
        loader: Any iterable.
        is_generator_shared: Whether other code may draw from the sampler's `generator`.
        fixed_order_samplers: Sampler types besides torch's that draw nothing after the first index.
    """
    if not is_map_style(loader):
        return isinstance(loader, data.DataLoader) and loader.num_workers > 0
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is not data.RandomSampler:
        return type(sampler) in (*_FIXED_ORDER_SAMPLER_TYPES, *fixed_order_samplers)
    is_generator_shared |= sampler.generator is torch.default_generator
    is_one_permutation = not sampler.replacement and len(sampler) <= len(sampler.data_source)
    return sampler.generator is None or is_one_permutation or not is_generator_shared


def is_ordered_by_timing(loader: Any) -> bool:
    return any(
        isinstance(leaf, data.DataLoader) and leaf.num_workers > 1 and not leaf.in_order
        for leaf in get_leaf_loaders(loader)
    )


def get_samplers(loader: Any) -> list[Any]:
    """Return the distinct objects among `sampler`, `batch_sampler` and `batch_sampler.sampler`."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    inner_sampler = getattr(batch_sampler, "sampler", None)
    samplers = getattr(loader, "sampler", None), batch_sampler, inner_sampler
    return list({id(sampler): sampler for sampler in samplers if sampler is not None}.values())


def get_loader_generators(*loaders: Any) -> list[torch.Generator]:
    """Return the `generator` of each of `loaders` and of their samplers, including duplicates."""
    owners = (owner for loader in loaders for owner in (loader, *get_samplers(loader)))
    candidates = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in candidates if isinstance(generator, torch.Generator)]


def get_distinct_leaf_generators(loader: Any) -> list[torch.Generator]:
    """Return the generators of the leaves of `loader` and of their samplers, once each."""
    return list(dict.fromkeys(get_loader_generators(*get_leaf_loaders(loader))))


def set_epoch(loader: Any, epoch: int) -> None:
    """Call `set_epoch` on `loader`, or else on its children, or else its samplers and dataset."""
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)
    elif children := get_wrapped_loaders(loader):
        for child in children:
            set_epoch(child, epoch)
    else:
        for component in (*get_samplers(loader), getattr(loader, "dataset", None)):
            if component is not None and hasattr(component, "set_epoch"):
                component.set_epoch(epoch)


def describe_loader(loader: Any, *, is_mid_pass: bool) -> dict[str, Any]:
    """Return the properties that must not change on resume, under keys that states store.

    A combined loader checks its children itself, and any other stateful loader its data.
    """
    properties: dict[str, Any] = {"has state": is_stateful(loader)}
    leaves = get_leaf_loaders(loader) if find_combined_loader(loader) is None else []
    for index, leaf in enumerate(leaves):
        suffix = f" of part {index}" if leaf is not loader else ""
        if isinstance(leaf, data.DataLoader):
            properties[f"dataset length{suffix}"] = get_length(leaf.dataset)
            if is_mid_pass:
                properties[f"batch size{suffix}"] = leaf.batch_size
                if not is_map_style(leaf):
                    properties[f"num_workers{suffix}"] = leaf.num_workers
        elif not is_stateful(leaf):
            properties[f"length{suffix}"] = get_length(leaf)
    return properties


def shut_down_workers(loader: Any) -> None:
    if isinstance(loader, data.DataLoader):
        loader._iterator = None  # torch has no public way to shut down persistent workers.
