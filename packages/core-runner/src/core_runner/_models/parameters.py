"""Listing optimizers' parameters and clipping their gradients."""

from collections.abc import Iterable

import torch
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.optim import Optimizer


def get_parameters(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    """Return the parameters of all `optimizers`, without duplicates."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))


def clip_gradients(parameters: list[torch.Tensor], max_norm: float) -> torch.Tensor:
    """Clip dense and sparse gradients by their joint norm, and return the norm before clipping."""
    if not any(p.grad is not None and p.grad.is_sparse for p in parameters):
        return clip_grad_norm_(parameters, max_norm)
    values = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # Sum the values of repeated indices.
            values.append(parameter.grad.values())
        elif parameter.grad is not None:
            values.append(parameter.grad)
    norm = get_total_norm(values)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for value in values:
        value.mul_(factor)
    return norm
