"""The loss under `weight_key`, in which each row has a weight."""

import copy
import functools
from typing import Any

import torch

from core_runner._loss.count_rules import ItemCountRule, as_count, sum_rows
from core_runner._utils.batches import ItemCount, count_rows


class WeightedLoss:
    """The weighted sum of the rows' losses, divided by the weighted sum of their item counts.

    `weights=None` gives every row a weight of 1.

    Args:
        criterion: A torch loss, or a function that returns one loss per row.
        rule: The item count rule of a torch loss, else `None`.
    """

    def __init__(self, criterion: Any, rule: ItemCountRule | None) -> None:
        self._rule = rule
        if rule is None:
            self._unreduced = criterion
        elif isinstance(criterion, torch.nn.Module):
            self._unreduced = copy.copy(criterion)
            self._unreduced.reduction = "none"
        else:
            self._unreduced = functools.partial(criterion, reduction="none")

    def __call__(self, output: Any, target: Any, weights: torch.Tensor | None) -> torch.Tensor:
        losses = self._unreduced(output, target)
        if weights is None:
            weights = losses.new_ones(count_rows({"": target}))
        row_count = len(weights)
        is_per_row = losses.ndim and (self._rule is not None or losses.numel() == row_count)
        if not is_per_row:
            raise ValueError(
                f"with weight_key, the criterion must return one loss for each of the {row_count} "
                f"rows, but it returned shape {tuple(losses.shape)}; remove its final mean"
            )
        weights = weights.reshape(row_count).to(torch.promote_types(losses.dtype, torch.float32))
        item_count = self._count_weighted_items(target, weights)
        return (
            weights * sum_rows(losses.reshape(row_count, losses.numel() // max(row_count, 1)))
        ).sum() / (item_count + (item_count == 0))

    def count(self, target: Any, weights: Any, row_count: int) -> ItemCount:
        """Validate `weights`, and return the weighted item count of `target`."""
        if weights is None:
            weights = torch.ones(row_count)
        if not isinstance(weights, torch.Tensor) or weights.shape not in (
            (row_count,),
            (row_count, 1),
        ):
            actual = tuple(weights.shape) if isinstance(weights, torch.Tensor) else type(weights)
            raise ValueError(
                f"weight_key must name a tensor with one weight for each of the {row_count} rows, "
                f"but it names {actual}"
            )
        weights = weights.detach().reshape(row_count).float()
        if weights.is_cpu and not bool((valid := weights.isfinite() & (weights >= 0)).all()):
            raise ValueError(
                f"weight_key names a weight of {float(weights[~valid][0])}; weights must be finite "
                "and not negative, so fill or filter those rows"
            )
        return as_count(self._count_weighted_items(target, weights))

    def _count_weighted_items(self, target: Any, weights: torch.Tensor) -> torch.Tensor:
        if self._rule is None:
            return weights.sum()
        return (weights * self._rule.count_per_row(target).to(weights.device)).sum()
