"""Apply a kernel's gradients to the parameters, as `loss.backward()` would."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from core_runner._step.compiled.backend import CallContext
from core_runner._step.compiled.torch_internals.hooks import are_leaves_without_hooks


def apply_gradients(
    context: CallContext, weight: float | Tensor, wrappers: Sequence[DistributedDataParallel]
) -> None:
    """Accumulate `weight` times the gradients of `context`, and reduce them through `wrappers`."""
    sources, gradients = context.sources, _scale_gradients(context.gradients, weight)
    if context.is_updated or (not wrappers and are_leaves_without_hooks(sources)):
        for source, gradient in zip(sources, gradients, strict=True):
            if source.grad is None:
                source.grad = gradient
            else:
                source.grad += gradient
        return
    used = {*sources, *context.sparse_weights}
    sources = [source.view_as(source) for source in sources]
    for wrapper in wrappers:
        if not used.isdisjoint(wrapper.parameters()):
            sources = _forward_through_ddp(wrapper, sources)
    torch.autograd.backward(sources, gradients)


def _scale_gradients(gradients: list[Tensor], weight: float | Tensor) -> list[Tensor]:
    """Multiply by `weight`. A weight of 0 also zeroes NaN, which is the mean of no items."""
    if isinstance(weight, Tensor):
        is_empty = weight == 0
        return [(gradient * weight).masked_fill_(is_empty, 0) for gradient in gradients]
    if weight == 1:
        return gradients
    return [gradient * weight if weight else torch.zeros_like(gradient) for gradient in gradients]


class _ConstantModule(nn.Module):
    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def forward(self, _: None) -> list[Tensor]:
        return self._outputs


def _forward_through_ddp(wrapper: DistributedDataParallel, outputs: list[Tensor]) -> Any:
    """Return `outputs` from the forward of `wrapper`, which prepares its gradient reduction."""
    module, wrapper.module = wrapper.module, _ConstantModule(outputs)
    try:
        return wrapper(None)
    finally:
        wrapper.module = module
