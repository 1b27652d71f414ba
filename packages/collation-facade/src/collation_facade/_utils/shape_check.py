"""Catch a loss that broadcasts a model's output against its target."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from .containers import get_fields, is_container
from .rng import save_generators

_ELEMENTWISE_LOSSES = (
    functional.huber_loss,
    functional.l1_loss,
    functional.mse_loss,
    functional.poisson_nll_loss,
    functional.smooth_l1_loss,
    functional.soft_margin_loss,
)


def checked_loss(loss: Callable[[Any, Any], Any], outputs: Any, example: Any) -> tuple[Any, bool]:
    """`loss(outputs, example)`, and whether this batch could have shown a broadcast."""
    buffers = list(loss.buffers()) if isinstance(loss, torch.nn.Module) else []
    before = [(buffer, buffer.clone()) for buffer in buffers if not is_lazy(buffer)]
    rewind_generators = save_generators(next((x.device for x in _tensors(outputs)), None))
    with _RefuseBroadcast(outputs, example) as check:
        losses = loss(outputs, example)
    if check.spoilt_result:
        # A resumed run checks another batch than an unbroken one, so the check must leave no trace.
        rewind_generators()
        for buffer, values in before:
            buffer.data.copy_(values)
        losses = loss(outputs, example)
    return losses, check.is_conclusive


class _RefuseBroadcast(TorchFunctionMode):
    """Raises where an output of shape `(n, 1)` meets a target of shape `(n,)`, or the like.

    It follows both through operations that keep their shape, such as `sigmoid` and `float`. A loss
    that reshapes them itself, as a pairwise one does, is taken to mean it.
    """

    def __init__(self, outputs: Any, example: Any) -> None:
        super().__init__()
        # By id. Holding the tensors keeps their ids from being used again.
        self._outputs = {id(tensor): tensor for tensor in _tensors(outputs)}
        self._targets = {id(tensor): tensor for tensor in _tensors(example)}
        rows = [len(tensor) for tensor in self._outputs.values() if tensor.ndim]
        self.is_conclusive = not rows or max(rows) > 1  # One row broadcasts to one row.
        self.spoilt_result = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = [*args, *(kwargs or {}).values()]
        outputs = [each.shape for each in given if id(each) in self._outputs]
        targets = [each.shape for each in given if id(each) in self._targets]
        pairs = [(one, other) for one in outputs for other in targets if one != other]
        if pairs and function in _ELEMENTWISE_LOSSES:
            raise _error(*pairs[0])
        # torch drops this function's `weight` on its way to any mode.
        self.spoilt_result |= function is functional.l1_loss
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_nested:
            for output, target in pairs:
                if output.numel() == target.numel() < result.numel():
                    raise _error(output, target)
            if result.shape in outputs:
                self._outputs[id(result)] = result
            elif result.shape in targets:
                self._targets[id(result)] = result
        return result


def _tensors(node: Any) -> Iterator[torch.Tensor]:
    if isinstance(node, torch.Tensor) and not node.is_nested:
        yield node
    elif is_container(node):
        for child in get_fields(node).values():
            yield from _tensors(child)


def _error(output: torch.Size, target: torch.Size) -> ValueError:
    return ValueError(
        f"the output has shape {tuple(output)} but the target has shape {tuple(target)}, and the "
        "criterion would broadcast them into a wrong loss; give both the same shape, with squeeze "
        "or unsqueeze"
    )
