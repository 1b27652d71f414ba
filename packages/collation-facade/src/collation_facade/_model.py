"""A model and its loss as one module."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ._utils.containers import get_fields, is_container
from ._utils.shape_check import BroadcastCheck


class ModelAndLoss(nn.Module):
    """Runs a model and its loss on one example batch, which holds both inputs and targets.

    Args:
        model: Called as `model(example)`.
        loss: A module or function, called as `loss(outputs, example)`. It returns a mapping of
            named scalars, or one tensor, which is then named `training_key`.
        training_key: The entry that is trained on. The others are only reported.

    Examples:
        >>> both = ModelAndLoss(nn.Identity(), lambda out, example: (out["x"] - example["y"]).abs())
        >>> losses, outputs = both({"x": torch.tensor(3.0), "y": torch.tensor(1.0)})
        >>> losses
        {'loss': tensor(2.)}
    """

    _shapes_checked = False

    def __init__(
        self,
        model: Callable[[Any], Any],
        loss: Callable[[Any, Any], Mapping[str, Any] | torch.Tensor],
        training_key: str = "loss",
    ) -> None:
        super().__init__()
        for name, part in (("model", model), ("loss", loss)):
            if not callable(part) or isinstance(part, type):
                raise TypeError(f"{name} is {part!r}; it must be a module instance or a function")
        self.model = model
        self.loss = loss
        self.training_key = training_key

    def forward(self, example: Any) -> tuple[Mapping[str, Any], Any]:
        """Return `(loss_dict, output_dict)`.

        Raises:
            ValueError: If, on its first batch, the loss broadcasts an output against a target.
        """
        outputs = self.model(example)
        if torch.compiler.is_compiling() or self._shapes_checked or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            losses = self.loss(outputs, example)
        else:
            losses = self._compute_checked_loss(outputs, example)
        if isinstance(losses, torch.Tensor):
            return {self.training_key: losses}, outputs
        if not isinstance(losses, Mapping):
            raise TypeError(
                f"the loss returned a {type(losses).__name__}; return a dict or a tensor"
            )
        if self.training_key not in losses:
            raise KeyError(
                f"training_key is {self.training_key!r}, but the loss has only {list(losses)}; "
                "name one of those"
            )
        return losses, outputs

    def _compute_checked_loss(self, outputs: Any, example: Any) -> Any:
        output_tensors = list(_iterate_tensors(outputs))
        with BroadcastCheck(output_tensors, list(_iterate_tensors(example))):
            losses = self.loss(outputs, example)
        # A batch of one row cannot reveal a broadcast, so the next batch is checked again.
        row_counts = [len(tensor) for tensor in output_tensors if tensor.ndim]
        self._shapes_checked = not row_counts or max(row_counts) > 1
        return losses

    def num_parameters(self) -> int:
        """Count the trainable values, including the loss's. Shared parameters count once."""
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def as_tracable(self) -> "TracableModelAndLoss":
        """Return a module with the same parameters that returns only the training loss."""
        return TracableModelAndLoss(self)


class TracableModelAndLoss(nn.Module):
    """A `ModelAndLoss` that returns only its `training_key` loss, for tracing and export.

    Args:
        model_and_loss: The module to wrap. Its parameters are shared.
    """

    def __init__(self, model_and_loss: ModelAndLoss) -> None:
        super().__init__()
        if not hasattr(model_and_loss, "training_key"):
            raise TypeError(f"expected a ModelAndLoss, got a {type(model_and_loss).__name__}")
        self.model_and_loss = model_and_loss
        # After tracing, torch applies this module's mode to all its submodules.
        self.training = model_and_loss.training

    def forward(self, example: Any) -> torch.Tensor:
        """Return the loss to train on."""
        inner = self.model_and_loss
        loss: torch.Tensor = inner(example)[0][inner.training_key]
        return loss


def _iterate_tensors(node: Any) -> Iterator[torch.Tensor]:
    if isinstance(node, torch.Tensor) and not node.is_nested:
        yield node
    elif is_container(node):
        for child in get_fields(node).values():
            yield from _iterate_tensors(child)
