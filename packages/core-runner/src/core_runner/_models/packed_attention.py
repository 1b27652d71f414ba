"""Keeping the documents of a packed row apart in a transformers model.

transformers derives the attention mask of a packed row from `position_ids`, and only if the call
has no cache. Otherwise the documents attend to each other, without any error.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn


@contextmanager
def guard_packed_attention(modules: list[nn.Module]) -> Iterator["PackedAttentionGuard | None"]:
    """Yield a guard for the transformers models among `modules`, or `None` if there are none."""
    decoders = [module for module in modules if _is_transformers_decoder(module)]
    with ExitStack() as hooks:
        yield PackedAttentionGuard(decoders, hooks) if decoders else None


class PackedAttentionGuard:
    """Checks each call of `decoders` on a batch that has `position_ids`, whoever makes the call.

    The call runs without a cache. It raises if the batch is packed and the call cannot separate
    the documents. The hooks are registered at the first such batch, and removed with `hooks`.
    """

    def __init__(self, decoders: list[nn.Module], hooks: ExitStack) -> None:
        self._unhooked_decoders, self._hooks = decoders, hooks
        self._position_ids: torch.Tensor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A callback may copy the model with its hooks. The copy's guard never gets a batch.
        return PackedAttentionGuard, ([], None)

    def set_batch(self, batch: Any) -> None:
        position_ids = batch.get("position_ids") if isinstance(batch, Mapping) else None
        self._position_ids = position_ids if isinstance(position_ids, torch.Tensor) else None
        while self._position_ids is not None and self._unhooked_decoders:
            decoder = self._unhooked_decoders.pop()
            hook = partial(self._check_call, _list_parameter_names(decoder))
            self._hooks.enter_context(decoder.register_forward_pre_hook(hook, with_kwargs=True))

    def _check_call(
        self, names: list[str], decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        arguments = {**dict(zip(names[: len(args)], args, strict=False)), **kwargs}
        has_cache = arguments.get("past_key_values") is not None
        has_positions = arguments.get("position_ids") is not None
        if (use_cache := arguments.get("use_cache")) is None:
            use_cache = getattr(decoder.config, "use_cache", True)
        if has_positions and not has_cache and not use_cache:
            return None
        is_generating = has_cache and not torch.is_grad_enabled()
        has_own_mask = getattr(arguments.get("attention_mask"), "ndim", 0) == 4
        if is_generating or has_own_mask or not self._has_batch_shape(arguments):
            return None
        if has_positions and not has_cache and "use_cache" not in names[: len(args)]:
            return args, {**kwargs, "use_cache": False}
        if _is_packed(self._position_ids):
            problem = "with a cache" if has_positions else "without its position_ids"
            raise ValueError(
                f"the batch packs several documents into a row, but {type(decoder).__name__} was "
                f"called {problem}, so the documents would attend to each other; pass "
                'position_ids=batch["position_ids"] and no cache, or add "position_ids" to '
                "input_key"
            )
        return None

    def _has_batch_shape(self, arguments: Mapping[str, Any]) -> bool:
        """Return whether the call's tokens have the shape of the batch's `position_ids`."""
        tokens = arguments.get("input_ids")
        if tokens is None:
            tokens = arguments.get("inputs_embeds")
        if tokens is None or self._position_ids is None:
            return False
        return bool(tokens.shape[:2] == self._position_ids.shape[-2:])


def _list_parameter_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(module.forward).parameters)


def _is_transformers_decoder(module: nn.Module) -> bool:
    if not hasattr(type(module), "can_generate"):  # A method of `PreTrainedModel`.
        return False
    return {"position_ids", "use_cache"} <= set(_list_parameter_names(module))


def _is_packed(position_ids: Any) -> bool:
    """Return whether the positions restart within a row. This waits for the device."""
    previous = position_ids[..., :-2]
    current = position_ids[..., 1:-1]
    following = position_ids[..., 2:]
    return bool(((previous > 0) & (current == 0) & (following == 1)).any())
