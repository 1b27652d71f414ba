"""Parsing the result of a model that computes its own loss."""

from collections.abc import Mapping
from typing import Any

import torch


def split_result(result: Any) -> tuple[Mapping[str, Any], Any]:
    """Return the losses and the outputs, from a pair of them or one mapping that holds both."""
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    losses, outputs = result if is_pair else (result, result)
    if not isinstance(losses, Mapping):
        raise TypeError(
            "the model must return a loss, a mapping that holds it, or a pair of that mapping "
            f"and the outputs, but returned {type(result)}; use SupervisedRunner, or override "
            "handle_batch"
        )
    return losses, outputs


def extract_scalars(losses: Mapping[str, Any], *, with_means: bool) -> dict[str, Any]:
    """Return the entries of `losses` to log.

    A tensor with dimensions may be an output, so it is averaged and included only if `with_means`.
    """
    numbers: dict[str, Any] = {}
    for name, value in losses.items():
        if isinstance(value, (int, float)):
            numbers[name] = value
        elif isinstance(value, torch.Tensor) and not value.ndim:
            numbers[name] = value.detach()
        elif isinstance(value, torch.Tensor) and with_means:
            numbers[name] = value.detach().float().mean()
    return numbers
