"""Detect a loss that broadcasts a model's output against its target.

The shapes alone are not enough, because a loss may squeeze its arguments or take class indices.
`BroadcastCheck` therefore inspects the operations that the loss performs.

collation-facade and core-runner hold identical copies of this file.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .function_modes import get_call_keywords

_ELEMENTWISE_LOSSES = {
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "huber_loss",
    "l1_loss",
    "mse_loss",
    "poisson_nll_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
}


def can_broadcast(output: torch.Size | None, target: torch.Size | None) -> bool:
    """Return whether the shapes `output` and `target` differ and are broadcastable."""
    if output is None or target is None or output == target:
        return False
    axes = range(-min(len(output), len(target)), 0)  # torch 2.6 cannot compile an uneven `zip`.
    return all(output[i] == target[i] or 1 in (output[i], target[i]) for i in axes)


class BroadcastCheck(TorchFunctionMode):
    """Raises `ValueError` if an operation broadcasts one of `outputs` against one of `targets`.

    That is the case if the operation is an elementwise loss, or if its result is larger than both
    operands, as for the shapes `(n, 1)` and `(n,)`. Tensors are tracked through operations that
    preserve their shape, such as `sigmoid`. A reshaped tensor is no longer tracked, so a pairwise
    loss can broadcast on purpose.
    """

    def __init__(self, outputs: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
        super().__init__()
        self._outputs, self._targets = list(outputs), list(targets)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = get_call_keywords(function, kwargs)
        operands = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        output_shapes = _get_tracked_shapes(operands, self._outputs)
        target_shapes = _get_tracked_shapes(operands, self._targets)
        pairs = [(x, y) for x in output_shapes for y in target_shapes if can_broadcast(x, y)]
        if pairs and getattr(function, "__name__", "") in _ELEMENTWISE_LOSSES:
            raise _create_error(*pairs[0])
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and not result.is_nested:
            for output, target in pairs:
                if result.numel() > max(output.numel(), target.numel()):
                    raise _create_error(output, target)
            if any(result.shape == shape for shape in output_shapes):
                self._outputs.append(result)
            elif any(result.shape == shape for shape in target_shapes):
                self._targets.append(result)
        return result


def _get_tracked_shapes(
    operands: list[torch.Tensor], tracked: list[torch.Tensor]
) -> list[torch.Size]:
    # torch.compile can trace `is` on intermediate tensors, but not `id`.
    return [operand.shape for operand in operands if any(operand is x for x in tracked)]


def _create_error(output: torch.Size, target: torch.Size) -> ValueError:
    return ValueError(
        f"the output has shape {tuple(output)} but the target has shape {tuple(target)}, and the "
        "criterion would broadcast them into a wrong loss; give both the same shape, with squeeze "
        "or unsqueeze"
    )
