"""State dicts of a module tree: one module, or a dict or list of modules.

Keys omit the attributes that wrappers add, so a state dict loads with or without the wrappers.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from core_runner._models.dtensors import get_local_tensor

COMPILED_MODULE_ATTRIBUTE = "_orig_mod"  # Holds the module that `torch.compile` wraps.
_WRAPPER_ATTRIBUTES = (COMPILED_MODULE_ATTRIBUTE, "_checkpoint_wrapped_module")


def map_modules(tree: Any, function: Callable[[nn.Module], Any]) -> Any:
    """Return `tree` with each module replaced by `function(module)`."""
    if isinstance(tree, nn.Module):
        return function(tree)
    if isinstance(tree, Mapping):
        return {name: map_modules(each, function) for name, each in tree.items()}
    if isinstance(tree, (list, tuple)):
        return [map_modules(each, function) for each in tree]
    return tree


def list_modules(tree: Any) -> list[nn.Module]:
    found: list[nn.Module] = []
    map_modules(tree, found.append)
    return found


def strip_wrapper_names(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPER_ATTRIBUTES)


def _get_module_state_dict(module: nn.Module, *, keep_vars: bool = False) -> dict[str, Any]:
    state = module.state_dict(keep_vars=True) if keep_vars else module.state_dict()
    plain: Any = OrderedDict((strip_wrapper_names(key), value) for key, value in state.items())
    versions = getattr(state, "_metadata", {})
    plain._metadata = {strip_wrapper_names(key): version for key, version in versions.items()}
    return plain  # type: ignore[no-any-return]


def get_state_dict(tree: Any, *, keep_vars: bool = False) -> Any:
    """Return state dicts nested like `tree`, or `None` if it holds no module."""
    return (
        map_modules(tree, partial(_get_module_state_dict, keep_vars=keep_vars))
        if list_modules(tree)
        else None
    )


def copy_state_dict(tree: Any) -> Any:
    """Return a CPU copy of `get_state_dict(tree)`. Tied weights stay tied."""

    def copy_module_state(module: nn.Module) -> dict[str, Any]:
        state, copies = _get_module_state_dict(module), {}
        for key, value in module.state_dict(keep_vars=True).items():
            if id(value) not in copies:
                is_tensor = isinstance(value, torch.Tensor)
                own = value.detach().to("cpu", copy=True) if is_tensor else copy.deepcopy(value)
                copies[id(value)] = own
            state[strip_wrapper_names(key)] = copies[id(value)]
        return state

    return map_modules(tree, copy_module_state)


def are_state_dicts_equal(one: Any, other: Any) -> bool:
    """Return whether two state dicts are equal, comparing only this rank's shards."""
    if isinstance(one, torch.Tensor):
        one = get_local_tensor(one)
        return torch.equal(one, get_local_tensor(other).to(one.device))
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(
            are_state_dicts_equal(one[k], other[k]) for k in one
        )
    return isinstance(one, list) and all(map(are_state_dicts_equal, one, other))


def _zip_modules_with_states(
    tree: Any, saved: Any, path: str
) -> Iterator[tuple[str, nn.Module, Any]]:
    if isinstance(tree, nn.Module):
        yield path, tree, saved if isinstance(saved, Mapping) else {}
    elif isinstance(tree, (Mapping, list, tuple)):
        saved = dict(enumerate(saved)) if isinstance(saved, list) else saved or {}
        for name, each in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _zip_modules_with_states(each, saved.get(name), f"{path}[{name!r}]")


def find_state_dict_differences(tree: Any, saved: Any, path: str) -> list[str]:
    """Describe each key or shape that differs between `tree` and `saved`, with `path` as prefix."""
    found = []
    if isinstance(tree, Mapping) and saved and set(saved) != set(tree):
        return [f"{path} had the parts {list(saved)} and now has {list(tree)}"]
    for name, module, old in _zip_modules_with_states(tree, saved, path):
        new = _get_module_state_dict(module)
        found += [f"{name} no longer has {key}" for key in old if key not in new]
        found += [f"{name} did not have {key}" for key in new if key not in old]
        found += [
            f"{name}'s {key} had shape {tuple(old[key].shape)} and now has {tuple(value.shape)}"
            for full_key, value in module.named_parameters()
            if (key := strip_wrapper_names(full_key)) in old
            and not nn.parameter.is_lazy(value)
            and old[key].shape != value.shape
        ]
    return found


def set_state_dict(tree: Any, saved: Any) -> None:
    for _, module, old in _zip_modules_with_states(tree, saved, ""):
        state: Any = OrderedDict(
            (key, old[strip_wrapper_names(key)]) for key in module.state_dict()
        )
        state._metadata = getattr(old, "_metadata", None)
        module.load_state_dict(state)


@contextmanager
def preserve_tensors(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Restore the current values of `tensors` when the block exits."""
    kept = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in kept:
            tensor.detach().copy_(value)
