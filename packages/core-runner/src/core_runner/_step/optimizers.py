"""The optimizers of a run, and the detection of manual optimization."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.optim import Optimizer

from core_runner._models.parameters import get_parameters


class Optimizers:
    """The optimizers of a run.

    Args:
        optimizers: The torch optimizers.
        automatic_options: The names of the run's options that manual optimization cannot apply.

    Attributes:
        manual_optimization: Whether `handle_batch` steps the optimizers itself, as it does if it
            returns no loss. It is `None` before the first training batch.
    """

    def __init__(self, optimizers: list[Optimizer], automatic_options: list[str]) -> None:
        for optimizer in optimizers:
            if not isinstance(optimizer, Optimizer):
                raise TypeError(f"optimizer must hold torch optimizers, but holds {optimizer!r}")
        self.all, self._automatic_options = optimizers, automatic_options
        self.manual_optimization: bool | None = None
        self._has_stepped = False

    def parameters(self) -> list[torch.Tensor]:
        return get_parameters(self.all)

    def step(self) -> None:
        for optimizer in self.all:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self.all:
            if type(optimizer).zero_grad is not Optimizer.zero_grad:
                optimizer.zero_grad()
                continue
            # Equivalent to torch's method, whose profiler label costs a tenth of a small step.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    def move_state_to_parameters(self) -> None:
        """Move optimizer state to its parameters' device. Adagrad creates it at construction."""
        for optimizer in self.all:
            if any(
                isinstance(value, torch.Tensor) and value.ndim and value.device != parameter.device
                for parameter, state in optimizer.state.items()
                if isinstance(parameter, torch.Tensor)
                for value in state.values()
            ):
                optimizer.load_state_dict(optimizer.state_dict())

    @contextmanager
    def track_steps(self) -> Iterator[None]:
        """Record each `optimizer.step()` in the block, for `pop_has_stepped`."""
        with ExitStack() as stack:
            for optimizer in self.all:
                stack.enter_context(optimizer.register_step_post_hook(self._on_step))
            yield

    def _on_step(self, *_: object) -> None:
        self._has_stepped = True

    def set_manual_optimization(self, is_manual: bool) -> None:
        """Record whether `handle_batch` steps the optimizers, and validate the run for that."""
        if is_manual is self.manual_optimization:
            return
        self.manual_optimization = is_manual
        if is_manual and self._automatic_options:
            raise ValueError(
                "handle_batch returned None, so the runner cannot apply "
                f"{' or '.join(self._automatic_options)}; return the loss, or drop the option"
            )
        for optimizer in () if is_manual else filter(_needs_closure, self.all):
            raise TypeError(
                f"{type(optimizer).__name__} computes the loss several times a step, through a "
                "closure; override handle_batch to call optimizer.step(closure) and return None"
            )

    def pop_has_stepped(self) -> bool:
        """Return whether an optimizer has stepped since the last call."""
        stepped, self._has_stepped = self._has_stepped, False
        return stepped

    def refuse_pass_without_step(self, loader_name: str) -> None:
        """Raise for a pass without a step, unless loss scaling skipped all of its updates."""
        if self.manual_optimization:
            raise RuntimeError(
                f"handle_batch returned None and stepped no optimizer in a whole pass over "
                f"{loader_name!r}; return the loss, or step the optimizers passed to train()"
            )


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
