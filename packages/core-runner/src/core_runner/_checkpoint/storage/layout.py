"""Converts stored tensors, full or sharded, to the sharding of the run that loads them."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from core_runner._checkpoint.storage.shards import ShardedTensor, load_into, materialize
from core_runner._models.dtensors import is_sharded

STORED_TENSOR_TYPES = (torch.Tensor, ShardedTensor)


class LayoutAdapter:
    """Shards each stored tensor like the run's weight whose name it is stored under.

    Args:
        parameters: The run's parameters by name.
        state_dict: The state dict of the run's model, or a dict or list of them.
        from_shards: Whether a sharded run wrote the checkpoint.
    """

    def __init__(
        self, parameters: Mapping[str, Any], state_dict: Any, *, from_shards: bool
    ) -> None:
        self._weights, self._from_shards = {**parameters, **_as_mapping(state_dict)}, from_shards
        self._default_template = next(filter(is_sharded, parameters.values()), None)

    def copy_state(self, state: Any) -> Any:
        """Return a copy of `state` in memory, which stays valid after its files are closed."""
        copies: dict[Any, torch.Tensor] = {}  # Tied weights stay one tensor.

        def visit(value: Any, template: Any) -> Any:
            if isinstance(value, STORED_TENSOR_TYPES):
                if id(value) not in copies:
                    template = template if isinstance(template, torch.Tensor) else None
                    copies[id(value)] = materialize(value, self._select_template(value, template))
                return copies[id(value)]
            weights = _as_mapping(template) or self._weights
            return _map_items(value, lambda key, item: visit(item, weights.get(key, template)))

        return visit(state, None)

    def _select_template(self, stored: Any, weight: Any) -> Any:
        """Return the tensor whose sharding `stored` should get, or None to keep it full."""
        if isinstance(stored, ShardedTensor):
            return self._default_template if weight is None else weight
        # A tensor that a sharded run stored in full was not sharded in that run either.
        has_same_shape = weight is not None and stored.shape == weight.shape
        return weight if has_same_shape and not self._from_shards else None

    @contextmanager
    def adapt_on_load(
        self, modules: Iterable[Module], optimizers: Iterable[Optimizer]
    ) -> Iterator[None]:
        """Make `load_state_dict` accept stored tensors, and read only this rank's shards."""
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_load_state_dict_pre_hook(_adapt_module_state))  # type: ignore[no-untyped-call]
            for optimizer in optimizers:
                hook = optimizer.register_load_state_dict_pre_hook(self._adapt_optimizer_state)
                hooks.enter_context(hook)
            yield

    def _adapt_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        parameters = {
            index: parameter
            for stored, live in zip(state["param_groups"], optimizer.param_groups, strict=False)
            for index, parameter in zip(stored["params"], live["params"], strict=False)
        }

        def visit(value: Any, parameter: Any) -> Any:
            if is_sharded(value):  # It comes from `optimizer` itself, not from the checkpoint.
                return value
            if isinstance(value, STORED_TENSOR_TYPES):
                stays_full = self._from_shards and isinstance(value, torch.Tensor)
                return materialize(value, None if stays_full else parameter)
            return _map_items(value, lambda _, item: visit(item, parameter))

        buffers = {key: visit(value, parameters.get(key)) for key, value in state["state"].items()}
        return state | {"state": buffers, "param_groups": visit(state["param_groups"], None)}


def copy_full_state(state: Any) -> Any:
    """Return a copy of `state` in which every stored tensor is a full tensor on the CPU."""
    return LayoutAdapter({}, None, from_shards=True).copy_state(state)


def _adapt_module_state(module: Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key, live in module.state_dict(prefix=prefix).items():
        stored = state.get(key)
        if is_sharded(live) and isinstance(stored, STORED_TENSOR_TYPES) and not is_sharded(stored):
            state[key] = load_into(live, stored)
        elif key in state and not isinstance(stored, torch.Tensor):
            state[key] = copy_full_state(stored)


def _as_mapping(container: Any) -> Mapping[Any, Any]:
    if isinstance(container, list):
        return dict(enumerate(container))
    return container if isinstance(container, Mapping) else {}


def _map_items(value: Any, function: Callable[[Any, Any], Any]) -> Any:
    """Return a container with `function(key, item)` for each item. Other values are unchanged."""
    if type(value) in (list, tuple):
        return type(value)(function(index, item) for index, item in enumerate(value))
    if isinstance(value, dict):
        value = copy.copy(value)  # This keeps a state dict's `_metadata`.
        for key, item in value.items():
            value[key] = function(key, item)
    return value
