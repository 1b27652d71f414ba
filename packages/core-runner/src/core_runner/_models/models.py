"""The models and the criterion of a run: device placement, train and eval modes, and state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from core_runner._models.dtensors import get_local_tensor, is_sharded
from core_runner._models.state_dicts import (
    COMPILED_MODULE_ATTRIBUTE,
    find_state_dict_differences,
    get_state_dict,
    list_modules,
    map_modules,
    set_state_dict,
    strip_wrapper_names,
)


def find_ddp(module: nn.Module) -> DistributedDataParallel | None:
    inner = getattr(module, COMPILED_MODULE_ATTRIBUTE, module)
    return inner if isinstance(inner, DistributedDataParallel) else None


def unwrap_ddp(tree: Any) -> Any:
    """Return `tree` with each `DistributedDataParallel` replaced by its module."""
    if not any(map(find_ddp, list_modules(tree))):
        return tree
    return map_modules(tree, lambda each: ddp.module if (ddp := find_ddp(each)) else each)


def move_modules(modules: list[nn.Module], device: torch.device) -> None:
    for module in modules:
        if (sharded := next(filter(is_sharded, module.parameters()), None)) is not None:
            _validate_sharded_module(module, sharded, device)
        elif any(each.device != device for each in chain(module.parameters(), module.buffers())):
            module.to(device)


def _validate_sharded_module(module: nn.Module, sharded: Any, device: torch.device) -> None:
    """Validate a module that `fully_shard` placed. It is not moved: shards may be offloaded."""
    if (device_type := sharded.device_mesh.device_type) != device.type:
        raise ValueError(
            f"the model is sharded on {device_type}, but the runner's device is {device}"
        )
    if any(each.is_meta for each in module.parameters()):
        raise ValueError(
            "the sharded model is on the meta device; call model.to_empty(device=...), then "
            "initialise or load its weights"
        )


def _list_submodules(roots: list[nn.Module]) -> list[nn.Module]:
    return [module for root in roots for module in root.modules()]


def set_modes(roots: list[nn.Module], modes: list[bool]) -> None:
    """Set `training` on all submodules of `roots`, in the order of `Models.get_modes`."""
    # Parents come first, and `train` is called because modules may override it.
    for module, mode in zip(_list_submodules(roots), modes, strict=False):
        if module.training != mode:
            module.train(mode)


def _find_frozen_eval_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield each frozen module in eval mode that is a root or has only parents in train mode.

    A frozen part of a trained model that is wholly in eval mode is not yielded, since the user did
    not choose its mode separately.
    """
    if module.training:
        for child in module.children():
            yield from _find_frozen_eval_modules(child)
    elif {parameter.requires_grad for parameter in module.parameters()} == {False}:
        yield module


@contextmanager
def use_mode(roots: list[nn.Module], *, training: bool) -> Iterator[None]:
    """Set the modules' mode for the block. Frozen modules that are in eval mode stay in it."""
    previous_modes = [module.training for module in _list_submodules(roots)]
    has_other_mode = (not training) in previous_modes
    try:
        if has_other_mode:
            frozen = [x for root in roots if training for x in _find_frozen_eval_modules(root)]
            frozen_modes = [module.training for module in _list_submodules(frozen)]
            for root in roots:
                if root not in frozen:
                    root.train(training)
            set_modes(frozen, frozen_modes)
        yield
    finally:
        if has_other_mode or training:
            set_modes(roots, previous_modes)


class Models:
    """The modules of one run.

    Attributes:
        model: The module tree that the user passed, without `DistributedDataParallel` wrappers.
        criterion: The criterion, likewise unwrapped.
        given: The model and the criterion exactly as the user passed them.
        roots: The top-level modules of both.
    """

    def __init__(self, model: Any, criterion: Any, device: torch.device) -> None:
        if model is None:
            raise ValueError("there is no model; pass one to the runner or to this call")
        self.given, self.device = (model, criterion), device
        self.model, self.criterion = unwrap_ddp(model), unwrap_ddp(criterion)
        self.roots = list_modules([self.model, self.criterion])
        move_modules(self.roots, device)
        self._initial_requires_grad = self._get_requires_grad()
        self._initially_non_finite: set[str] = set()

    def modules(self) -> list[nn.Module]:
        return _list_submodules(self.roots)

    def get_modes(self) -> list[bool]:
        return [module.training for module in self.modules()]

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for root in self.roots for parameter in root.parameters()]

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Return each parameter once, named as in `model.encoder.0.bias`."""
        named: dict[nn.Parameter, str] = {}
        for path, root in _iterate_named_roots({"model": self.model, "criterion": self.criterion}):
            for name, parameter in root.named_parameters():
                named.setdefault(parameter, path + strip_wrapper_names(name))
        return {name: parameter for parameter, name in named.items()}

    def buffers(self) -> list[torch.Tensor]:
        return [buffer for root in self.roots for buffer in root.buffers()]

    def set_buffers(self, values: list[torch.Tensor]) -> None:
        for buffer, value in zip(self.buffers(), values, strict=False):
            if buffer.shape == value.shape:  # A buffer that is a cache may have been resized.
                buffer.detach().copy_(value)

    def record_non_finite_parameters(self) -> None:
        """Record initially non-finite parameters, such as a mask of -inf, as valid."""
        self._initially_non_finite = {
            name for name, x in self._iterate_trainable() if not _is_finite(x)
        }

    def find_non_finite_parameter(self) -> str | None:
        """Return the name of a trainable parameter that has become NaN or infinite, if any."""
        for name, value in self._iterate_trainable():
            if not _is_finite(value) and (
                name not in self._initially_non_finite or value.isnan().any()
            ):
                return name
        return None

    def _iterate_trainable(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, value in self.named_parameters().items():
            if value.requires_grad and not nn.parameter.is_lazy(value):
                yield name, get_local_tensor(value)

    def _get_requires_grad(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self.parameters()]

    def state_dict(self) -> dict[str, Any]:
        requires_grad = self._get_requires_grad()
        return {
            "model": get_state_dict(self.model),
            "criterion": get_state_dict(self.criterion),
            # The initial and the current `requires_grad` flags, if they differ.
            "freezing": []
            if requires_grad == self._initial_requires_grad
            else [self._initial_requires_grad, requires_grad],
        }

    def find_differences(self, state: dict[str, Any]) -> list[str]:
        return [
            *find_state_dict_differences(self.model, state["model"], "the model"),
            *find_state_dict_differences(self.criterion, state["criterion"], "the criterion"),
        ]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(self.model, state["model"])
        set_state_dict(self.criterion, state["criterion"])
        # Hooks that froze or unfroze parameters do not fire again, so restore their effect, unless
        # the script requires_grad starts with other flags.
        if state["freezing"] and state["freezing"][0] == self._initial_requires_grad:
            for parameter, trainable in zip(self.parameters(), state["freezing"][1], strict=True):
                parameter.requires_grad_(trainable)

    def load_trained_weights(self, state: dict[str, Any]) -> list[str]:
        """Load the model, and the criterion if it has parameters.

        Returns:
            The differences between `state` and the modules. Nothing is loaded if there are any.
        """
        parts = {"model": self.model}
        if any(list(root.parameters()) for root in list_modules(self.criterion)):
            parts["criterion"] = self.criterion
        found = [
            x
            for key in parts
            for x in find_state_dict_differences(parts[key], state[key], f"the {key}")
        ]
        for key in () if found else parts:
            set_state_dict(parts[key], state[key])
        return found


def _iterate_named_roots(tree: Any, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(tree, nn.Module):
        yield path, tree
    elif isinstance(tree, (Mapping, list, tuple)):
        for name, each in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _iterate_named_roots(each, f"{path}{name}.")


def _is_finite(value: torch.Tensor) -> bool:
    return bool(value.sum().isfinite() or value.isfinite().all())  # The sum is faster.
