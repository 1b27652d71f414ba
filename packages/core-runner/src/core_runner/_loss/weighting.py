"""Weighting each batch by its item count, so that several batches equal one large batch.

A count is either declared, and known before the batch runs, or measured on every batch whose
weight affects a result: under accumulation, on several ranks, and in evaluation. `create_weighting`
selects the class that implements the applicable case.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from core_runner._distributed.strategy import SingleProcessStrategy
from core_runner._loss.count_rules import read_cross_entropy_count
from core_runner._loss.loss_sum import LossSum
from core_runner._loss.loss_tracer import LossTracer, Term, compute_term_keys
from core_runner._loss.mean_weights import (
    MeasuredMeans,
    compute_mean_shares,
    describe_means,
    require_proportional_counts,
    scale_mean_gradient,
)
from core_runner._metrics.meter import Meter
from core_runner._models.dtensors import get_local_tensor
from core_runner._models.parameters import get_parameters
from core_runner._utils.batches import ItemCount, Microbatch


@dataclass(frozen=True, kw_only=True, slots=True)
class LossSpec:
    """How a runner counts the items of its loss in one pass.

    Attributes:
        loss_key: The name of the loss in the metrics.
        loss_sum: Adds the entries of `loss_key`, if the user passed a list.
        count_items: `Runner.count_items`.
        count_rows: Returns the row count of a batch.
        is_count_declared: Whether `count_items` is exact. Otherwise it is only an estimate.
        has_custom_count: Whether the user overrides `count_items`.
        count_progress: Returns what a batch adds to `runner.item_count`, if `count_items` does not.
        trace_criterion: Returns a context in which a tracer records only the criterion, so that
            the model can stay compiled. It is `None` if the whole step must be traced.
    """

    loss_key: str
    loss_sum: LossSum | None
    count_items: Callable[[Any], ItemCount | Mapping[str, ItemCount]]
    count_rows: Callable[[Any], int]
    is_count_declared: bool
    has_custom_count: bool
    count_progress: Callable[[Any], ItemCount | None] | None = None
    trace_criterion: Callable[[LossTracer], AbstractContextManager[Any]] | None = None


@dataclass
class LossWeighting:
    """Weights the batches of one pass. This base class serves a count that is final at fetch.

    Attributes:
        combines_batches: Whether a step adds the gradients of several batches or ranks.
    """

    spec: LossSpec
    strategy: SingleProcessStrategy
    optimizers: list[Optimizer]
    meter: Meter
    accumulate: int
    is_training: bool
    combines_batches: bool
    _estimated_total: ItemCount = field(default=1, init=False)

    is_measured = False  # Whether `finalize` needs a tracer.
    _has_own_progress_count = False  # Whether `plan_step` adds other counts than `progress_count`.

    def create_microbatch(self, batch: Any, dataloader_idx: int) -> Microbatch:
        """Count `batch` before it moves to the device."""
        spec = self.spec
        counted = spec.count_items(batch)
        if type(counted) is int or not isinstance(counted, Mapping):
            item_count = self._validate_count(counted)
            row_count = spec.count_progress(batch) if spec.count_progress else None
            progress_count = item_count if row_count is None else row_count
            return Microbatch(batch, item_count, progress_count, dataloader_idx)
        if spec.loss_sum is None or set(counted) != set(spec.loss_sum.names):
            loss_key = spec.loss_key if spec.loss_sum is None else list(spec.loss_sum.names)
            raise ValueError(
                f"count_items returned counts for {list(counted)}, but loss_key is {loss_key!r}; "
                f"pass loss_key={list(counted)} to the runner, or return one count for each of its "
                "entries"
            )
        counts = {name: self._validate_count(count) for name, count in counted.items()}
        term_counts = tuple(counts[name] for name in spec.loss_sum.names)
        first_count = next(iter(counts.values()))
        return Microbatch(batch, sum(term_counts), first_count, dataloader_idx, term_counts)

    def prepare(self, microbatches: list[Microbatch], microbatch: Microbatch, batch: Any) -> None:
        """Run before forward. `batch` is on the device, and `on_batch_start` has seen it."""

    def finalize(
        self,
        microbatches: list[Microbatch],
        microbatch: Microbatch,
        loss: Tensor,
        tracer: LossTracer | None,
        batch_metrics: Mapping[str, Any],
    ) -> None:
        """Run between forward and backward, and make the count and weight of `microbatch` final."""

    def count_progress(self, microbatches: list[Microbatch], planned_count: ItemCount) -> ItemCount:
        """Return what a step adds to `runner.item_count`. This may be a collective.

        `planned_count` is the result of the strategy's `plan_step`.
        """
        if not self._has_own_progress_count and self.spec.count_progress is None:
            return planned_count
        return self.strategy.sum_over_ranks(sum(each.progress_count for each in microbatches))

    def _validate_count(self, item_count: Any) -> ItemCount:
        if isinstance(item_count, Tensor) and not self.spec.has_custom_count:
            return item_count  # torch's losses have finite gradients without items, so do not sync.
        if not 0 <= (number := float(item_count)) < math.inf:
            raise ValueError(f"count_items returned {number}; it must be finite and not negative")
        return number

    def _average_over_ranks(self, item_count: ItemCount) -> ItemCount:
        """Return the item count per rank, with a total of 0 replaced by 1. This is a collective."""
        total = self.strategy.sum_over_ranks(item_count)
        return (total + (total == 0)) / self.strategy.communicator.world_size

    def _set_deferred_weight(self, microbatches: list[Microbatch], microbatch: Microbatch) -> None:
        """Weight `microbatch` although the counts of the step's later batches are not known yet.

        Earlier batches divide by an estimate of the step's total, which is the same on all ranks.
        The last batch rescales the accumulated gradients to the true total.
        """
        if microbatch is microbatches[0] and self.accumulate > 1:
            first_count = _average_counts(microbatch.term_counts)
            self._estimated_total = self._average_over_ranks(first_count) * self.accumulate
        if not microbatch.is_last:
            microbatch.weight = microbatch.item_count / self._estimated_total
            return
        total = self._average_over_ranks(sum(_average_counts(x.term_counts) for x in microbatches))
        microbatch.weight = microbatch.item_count / total
        if len(microbatches) > 1:
            correction = self._estimated_total / total
            for parameter in get_parameters(self.optimizers):
                if parameter.grad is not None:
                    get_local_tensor(parameter.grad).mul_(correction)


class _RecountedWeighting(LossWeighting):
    """Counts a known loss's target again, since `on_batch_start` may mask or replace it."""

    _has_own_progress_count = True

    def prepare(self, microbatches: list[Microbatch], microbatch: Microbatch, batch: Any) -> None:
        if not microbatch.is_dummy:
            item_count = self.create_microbatch(batch, 0).item_count
            microbatch.item_count = microbatch.progress_count = item_count
        if self.combines_batches:
            microbatch.term_counts = (microbatch.item_count,)
            self._set_deferred_weight(microbatches, microbatch)
        else:
            may_have_items = isinstance(microbatch.item_count, Tensor) or microbatch.item_count
            microbatch.weight = 1 if may_have_items else 0


class _PerTermWeighting(LossWeighting):
    """Weights each entry of `loss_key` by the count that `count_items` declares for it."""

    _has_own_progress_count = True
    _term_totals: Sequence[ItemCount] = ()

    @property
    def _loss_sum(self) -> LossSum:
        assert self.spec.loss_sum is not None
        return self.spec.loss_sum

    def _get_term_counts(self, microbatch: Microbatch) -> tuple[ItemCount, ...]:
        return microbatch.term_counts or (microbatch.item_count,) * len(self._loss_sum.names)

    def prepare(self, microbatches: list[Microbatch], microbatch: Microbatch, batch: Any) -> None:
        counts = self._get_term_counts(microbatch)
        scales = [float(count > 0) for count in counts]
        if self.combines_batches:
            if microbatch is microbatches[0]:
                counts_by_term = zip(*map(self._get_term_counts, microbatches), strict=True)
                self._term_totals = [self._average_over_ranks(sum(x)) for x in counts_by_term]
            pairs = zip(counts, self._term_totals, strict=True)
            scales = [float(count and count / total / microbatch.weight) for count, total in pairs]
        self._loss_sum.set_scales(scales, self.strategy.models.device)

    def finalize(
        self,
        microbatches: list[Microbatch],
        microbatch: Microbatch,
        loss: Tensor,
        tracer: LossTracer | None,
        batch_metrics: Mapping[str, Any],
    ) -> None:
        names, loss_key = self._loss_sum.names, self.spec.loss_key
        for index, (name, count) in enumerate(zip(names, microbatch.term_counts, strict=False)):
            if name not in batch_metrics:
                raise ValueError(
                    f"count_items has a count for each of {list(names)}, so handle_batch must "
                    "return a mapping with those entries, but it returned one loss"
                )
            if name != loss_key:
                self.meter.set_item_count(name, count)
            if not self.is_training:
                value = batch_metrics[name] if count else torch.zeros_like(loss)
                self.meter.add_term(loss_key, index, value, count)


class _SingleBatchWeighting(LossWeighting):
    """Serves a step of one batch on one rank, whose gradient does not depend on the count."""

    def finalize(
        self,
        microbatches: list[Microbatch],
        microbatch: Microbatch,
        loss: Tensor,
        tracer: LossTracer | None,
        batch_metrics: Mapping[str, Any],
    ) -> None:
        if not microbatch.weight:
            microbatch.item_count = microbatch.weight = _count_remaining_loss(0, loss)
        if (item_count := read_cross_entropy_count(loss)) is not None:
            microbatch.item_count = item_count


class _MeasuredEvaluationWeighting(LossWeighting):
    """Reports each mean in a traced loss by its own count."""

    is_measured = True

    def finalize(
        self,
        microbatches: list[Microbatch],
        microbatch: Microbatch,
        loss: Tensor,
        tracer: LossTracer | None,
        batch_metrics: Mapping[str, Any],
    ) -> None:
        if tracer is None or not (means := tracer.find_means(loss)):
            return
        keys = compute_term_keys(means)
        pairs = zip(keys, means, strict=True)
        counts = {key: mean.item_count for key, mean in pairs if mean.item_count is not None}
        item_count = _average_counts(list(counts.values()))
        microbatch.item_count = item_count + _count_remaining_loss(item_count, loss)
        values: dict[int, Any] = {}
        for key, value in zip(keys, tracer.split_loss(loss), strict=False):
            values[key] = values[key] + value if key in values else value
        for key, value in values.items():
            count = counts[key] if len(counts) > 1 else microbatch.item_count
            self.meter.add_term(self.spec.loss_key, key, value, count)


@dataclass
class _MeasuredTrainingWeighting(LossWeighting):
    """Weights the batches of a step by the counts that the tracer finds in their losses."""

    _step_means: list[MeasuredMeans] = field(default_factory=list, init=False)

    is_measured = True

    def prepare(self, microbatches: list[Microbatch], microbatch: Microbatch, batch: Any) -> None:
        if microbatch is microbatches[0]:
            self._step_means = []

    def finalize(
        self,
        microbatches: list[Microbatch],
        microbatch: Microbatch,
        loss: Tensor,
        tracer: LossTracer | None,
        batch_metrics: Mapping[str, Any],
    ) -> None:
        if tracer is None:
            return
        means = [] if microbatch.is_dummy else tracer.find_means(loss)
        means = [mean for mean in means if mean.node is not None] or means
        # This waits for the device, to skip the backward of an empty mean, which may give NaN.
        estimate = microbatch.item_count
        measured = describe_means(means) if means else MeasuredMeans((float(estimate),))
        self._step_means.append(measured)
        microbatch.term_counts = measured.counts
        if not microbatch.is_dummy:
            item_count = _average_counts(measured.counts)
            microbatch.item_count = item_count + _count_remaining_loss(item_count, loss)
        self._set_deferred_weight(microbatches, microbatch)
        if microbatch.is_last:
            has_unequal_counts = any(len(set(each.counts)) > 1 for each in self._step_means)
            if self.strategy.communicator.all_reduce_any(has_unequal_counts):
                self._scale_each_mean(microbatch, means)

    def _scale_each_mean(self, last_microbatch: Microbatch, means: list[Term]) -> None:
        """Weight means whose counts differ, or raise on every rank if that is impossible.

        `means` are those of `last_microbatch`, whose backward has not run yet.
        """
        communicator, weight = self.strategy.communicator, last_microbatch.weight
        local_batches = [each for each in self._step_means if any(each.counts)]
        batches = [batch for each in communicator.all_gather(local_batches) for batch in each]
        if self.accumulate > 1:
            require_proportional_counts(batches, self.accumulate)
            return
        shares = compute_mean_shares(self._step_means[-1], batches)
        for mean, share in zip(means, shares, strict=False) if weight else ():
            scale_mean_gradient(mean, share * communicator.world_size / weight)


def create_weighting(
    spec: LossSpec,
    strategy: SingleProcessStrategy,
    optimizers: list[Optimizer],
    meter: Meter,
    *,
    accumulate: int,
    is_training: bool,
    may_modify_batches: bool,
) -> LossWeighting:
    """Return the weighting of one pass. `may_modify_batches` is true with `on_batch_start`."""
    combines_batches = is_training and (accumulate > 1 or strategy.communicator.world_size > 1)
    cls = LossWeighting
    if not spec.is_count_declared:
        if not is_training:
            cls = _MeasuredEvaluationWeighting
        else:
            cls = _MeasuredTrainingWeighting if combines_batches else _SingleBatchWeighting
    elif spec.has_custom_count:
        cls = LossWeighting if spec.loss_sum is None else _PerTermWeighting
    elif may_modify_batches:
        cls = _RecountedWeighting
    return cls(spec, strategy, optimizers, meter, accumulate, is_training, combines_batches)


def _average_counts(counts: Sequence[ItemCount]) -> ItemCount:
    """Return a batch's item count, which must not grow with the number of its means."""
    return counts[0] if len(counts) == 1 else sum(counts) / max(len(counts), 1)


def _count_remaining_loss(item_count: ItemCount, loss: Tensor) -> ItemCount:
    """Return 1 for a batch that has no items but a loss, such as pure background in detection."""
    if not isinstance(item_count, Tensor) and item_count:
        return 0
    has_loss = (item_count == 0) * (loss.detach().reshape(()).nan_to_num(0, 0, 0) != 0)
    return has_loss if isinstance(item_count, Tensor) else int(has_loss)
