"""The eager step: forward, backward, unscale, clip and update."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch

from core_runner._distributed.strategy import SingleProcessStrategy
from core_runner._step.optimizers import Optimizers
from core_runner._step.precision import Precision
from core_runner._utils.batches import Microbatch


class StepResult(NamedTuple):
    """The outcome of one step.

    Attributes:
        has_stepped: Whether an optimizer stepped. Loss scaling skips a step that overflows, and
            manual optimization may only accumulate gradients.
        grad_norm: The gradient norm before clipping, if clipping is on.
    """

    has_stepped: bool
    grad_norm: torch.Tensor | None = None


class Step:
    """The tensor operations of a step, in eager mode.

    The loop calls `begin`, then `forward` and `backward` for each microbatch, then `update`, and
    finally `zero_grad`. Evaluation calls only `forward`.
    """

    def __init__(
        self,
        compute_loss: Callable[[Any], Any],
        optimizers: Optimizers,
        precision: Precision,
        strategy: SingleProcessStrategy,
        max_norm: float | None,
    ) -> None:
        self.optimizers, self.precision, self.strategy = optimizers, precision, strategy
        self.compute_loss, self.max_norm = compute_loss, max_norm
        self._forward = precision.autocast(compute_loss)

    def begin(self, microbatches: list[Microbatch]) -> None:
        """Prepare to train on `microbatches`."""

    def forward(self, batch: Any) -> Any:
        """Return the loss of `batch`."""
        return self._forward(batch)

    def forward_traced(self, batch: Any, tracing: AbstractContextManager[Any]) -> Any:
        """Return the loss of `batch`, with its operations visible to the context `tracing`."""
        with tracing:
            return self.forward(batch)

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor) -> None:
        """Accumulate the gradients of `loss * weight`."""
        if isinstance(weight, torch.Tensor) or weight not in (0, 1):
            self.precision.scale(loss * weight).backward()
        elif weight:
            self.precision.scale(loss).backward()
        else:
            _backward_zeros(self.precision.scale(loss))

    def update(self) -> StepResult:
        """Unscale and clip the gradients, and step the optimizers. The gradients are kept."""
        if self.optimizers.manual_optimization:
            return StepResult(self.optimizers.pop_has_stepped())
        if not self.precision.unscale(self.optimizers.all):
            return StepResult(False)
        return StepResult(True, self.clip_and_step())

    def clip_and_step(self) -> torch.Tensor | None:
        """Step the optimizers, and return the gradient norm before clipping, if clipping is on."""
        norm = None
        if self.max_norm is not None:
            norm = self.strategy.clip_gradients(self.optimizers.parameters(), self.max_norm)
        self.optimizers.step()
        return norm

    def zero_grad(self) -> None:
        self.optimizers.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load the state of an eager or a compiled step."""


def _backward_zeros(loss: torch.Tensor) -> None:
    """Run a backward pass that gives every parameter of `loss` a zero gradient.

    Multiplying `loss` by 0 is not enough, since the mean of no items is NaN. Backward cannot be
    skipped either, since the other ranks wait for its collectives.
    """
    nodes, seen = [loss.grad_fn], set()
    with ExitStack() as hooks:
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                hooks.enter_context(node.register_prehook(_zero_gradients))
                nodes += [child for child, _ in node.next_functions]
        loss.backward()  # type: ignore[no-untyped-call]


def _zero_gradients(gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in gradients)
