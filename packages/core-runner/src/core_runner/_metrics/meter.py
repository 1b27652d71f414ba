"""Aggregating one pass's metrics over its batches and over the ranks."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from core_runner._distributed.collectives import Communicator
from core_runner._metrics import torchmetrics
from core_runner._metrics.loader_metrics import LoaderMetrics
from core_runner._metrics.metric import Metric
from core_runner._metrics.sums import Totals, WeightedSum, compute_means
from core_runner._utils.batches import ItemCount
from core_runner._utils.item_counter import ItemCounter

_GRAD_NORM = "<gradient norm>"  # Aggregated like a metric, but not part of the result.
_TERM_PREFIX = "<part>"  # Stored. The term's key and its metric's name follow.


def _to_scalar(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach()
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(
            f"batch_metrics[{name!r}] must be one number, the batch's mean, but got {value!r}"
        ) from None


def _merge_terms(result: dict[str, float], totals: list[Totals]) -> None:
    """Replace each term's contribution to a metric in `result` by the term's own mean.

    This applies only if some term is in every batch. Otherwise the batches computed different
    losses rather than optional terms of one loss, and the metric stays the mean of the batches'
    values.
    """

    def sum_counts(key: str) -> float:
        return sum(each.get(key, (0.0, 0.0))[1] for each in totals)

    parts = {key: result.pop(key) for key in list(result) if key.startswith(_TERM_PREFIX)}
    # The fraction of the items that is in batches with each term.
    coverage = {
        key: sum_counts(key) / sum_counts(key.partition(" ")[2])
        for key in parts
        if key.startswith(f"{_TERM_PREFIX}-")
    }
    if any(math.isclose(fraction, 1) for fraction in coverage.values()):
        for key, value in parts.items():
            result[key.partition(" ")[2]] += value * coverage.get(key, 1)


def _get_item_count(state: Mapping[str, Any]) -> float:
    return float(state.get("item_count", 1))  # Release 0.2 stored none, so assume some items.


class Meter:
    """The metrics of one loader's current pass.

    Args:
        metrics: The user's metrics for this loader.
        device: The device that holds the sums.
        communicator: Merges the results of the ranks.
        defers_batches: Whether added batches stay pending until `commit_pending`, because loss
            scaling may skip their step.

    Attributes:
        grad_norm: The mean gradient norm over the batches of the latest computed result.
        has_items: Whether any rank added an item before the latest `compute_result`.
    """

    def __init__(
        self,
        metrics: Mapping[str, Metric],
        device: torch.device,
        communicator: Communicator,
        *,
        defers_batches: bool,
    ) -> None:
        self._metrics = LoaderMetrics(metrics, device)
        self._objects = self._metrics.objects
        self.has_metrics, self.needs_target = bool(metrics), self._metrics.needs_target
        self._device = device
        self._communicator = communicator
        self._defers_batches = defers_batches
        self._dtype = torch.float32 if device.type == "mps" else torch.float64
        self.reset()

    def reset(self) -> None:
        self._sums: defaultdict[str, WeightedSum] = defaultdict(
            partial(WeightedSum, self._device, self._dtype)
        )
        self._item_counts: dict[str, ItemCount] = {}  # Metrics with a count of their own.
        self._pending: list[tuple[str, Any, ItemCount]] = []
        self._negated_terms: list[tuple[str, torch.Tensor]] = []
        self._logged_totals: Totals = {}
        self._item_counter, self.has_items = ItemCounter(), False
        self._has_updated_objects = False
        self.grad_norm: float | None = None
        self._inherited_states: list[dict[str, Any]] = []  # States saved at another world size.
        for metric in self._objects.values():
            metric.reset()

    def measure(
        self,
        output: Any,
        target: Any,
        item_count: ItemCount,
        batch_metrics: dict[str, Any],
        batch: Any,
    ) -> None:
        """Run the metrics on a batch, and put the functions' means into `batch_metrics`."""
        for name, values in self._metrics.update(output, target, item_count, batch).items():
            self._item_counts[name] = values.numel()
            batch_metrics[name] = values.mean(dtype=self._dtype)
        self._has_updated_objects = True

    def add_grad_norm(self, norm: torch.Tensor) -> None:
        self._sums[_GRAD_NORM].add(norm, 1)

    def set_item_count(self, name: str, item_count: ItemCount) -> None:
        """Before `add`, weight the metric `name` by `item_count` instead of the batch's count."""
        self._item_counts[name] = item_count

    def add_term(self, name: str, key: int, value: torch.Tensor, item_count: ItemCount) -> None:
        """Before `add`, record a term of the metric `name` that is a mean over its own items."""
        self._sums[f"{_TERM_PREFIX}{key} {name}"].add(value, item_count)
        self._negated_terms.append((f"{_TERM_PREFIX}-{key} {name}", -value))

    def add(self, batch_metrics: Mapping[str, Any], item_count: ItemCount, loss: Any) -> None:
        """Add one batch. `loss` is the entry of `batch_metrics` that needs no validation."""
        self._item_counter.add(item_count)
        while self._negated_terms:  # They cancel the terms' share of the batch's value.
            name, value = self._negated_terms.pop()
            self._sums[name].add(value, item_count)
        for name, value in batch_metrics.items():
            weight = self._item_counts.get(name, item_count)
            if value is not loss and name not in self._item_counts:
                value = _to_scalar(name, value)
            if self._defers_batches:
                self._pending.append(
                    (name, value if isinstance(value, float) else value.clone(), weight)
                )
            else:
                self._sums[name].add(value, weight)

    def commit_pending(self, *, keep: bool) -> None:
        """Add the pending batches to the sums if `keep` is set, and otherwise discard them."""
        for name, value, weight in self._pending if keep else ():
            self._sums[name].add(value, weight)
        self._pending = []

    def read_local_mean(self, name: str) -> float | None:
        """Return this rank's mean of `name`, or `None` without items. This waits for the device."""
        total, count = self._sums[name].read() if name in self._sums else (0.0, 0)
        return total / count if count else None

    def _read_totals(self) -> Totals:
        return {name: each.read() for name, each in self._sums.items()}

    def compute_recent(self) -> dict[str, float]:
        """Return the means of what all ranks added since the last call. This is a collective."""
        before, self._logged_totals = self._logged_totals, self._read_totals()
        increments = {}
        for name, (total, count) in self._logged_totals.items():
            old_total, old_count = before.get(name, (0.0, 0))
            increments[name] = (total - old_total, count - old_count)
        return self._pop_grad_norm(compute_means(self._communicator.all_gather(increments)))

    def _pop_grad_norm(self, values: dict[str, float]) -> dict[str, float]:
        self.grad_norm = values.pop(_GRAD_NORM, None)
        return values

    def compute_result(self) -> dict[str, float]:
        """Return the pass's metrics over all ranks. This is a collective, and ends the pass."""
        own = [self._get_local_state(), *self._inherited_states]
        states = [state for each in self._communicator.all_gather(own) for state in each]
        result = self._pop_grad_norm(compute_means([state["totals"] for state in states]))
        self.has_items = any(map(_get_item_count, states))
        _merge_terms(result, [state["totals"] for state in states])
        for name, metric in self._objects.items():
            parts = [state["objects"][name] for state in states if name in state["objects"]]
            if parts:
                result.update(torchmetrics.compute(name, metric, parts))
        return result

    def _get_local_state(self) -> dict[str, Any]:
        objects = self._objects if self._has_updated_objects else {}
        return {
            "totals": self._read_totals(),
            "item_count": self._item_counter.read(),
            "objects": {name: torchmetrics.get_state(metric) for name, metric in objects.items()},
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "own": self._get_local_state(),
            "inherited": self._inherited_states,
            "logged": self._logged_totals,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._inherited_states, self._logged_totals = state["inherited"], state["logged"]
        self._item_counter = ItemCounter(_get_item_count(state["own"]))
        for name, (total, count) in state["own"]["totals"].items():
            self._sums[name].total, self._sums[name].count = total, count
        for name, saved in state["own"]["objects"].items():
            if name in self._objects:
                torchmetrics.load_state(self._objects[name], saved)
                self._has_updated_objects = True

    def load_sharded_state(self, states: list[dict[str, Any]]) -> None:
        if self._communicator.is_rank_zero:
            self._inherited_states = [
                x for state in states for x in (state["own"], *state["inherited"])
            ]
