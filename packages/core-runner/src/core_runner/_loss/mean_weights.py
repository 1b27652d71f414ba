"""Weighting the means of a measured sum, when their item counts differ."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from core_runner._loss.loss_tracer import Term, compute_term_keys


class MeasuredMeans(NamedTuple):
    """The means in one batch's loss, in a form that ranks can exchange.

    Attributes:
        counts: Each mean's item count.
        keys: Each mean's key, from `compute_term_keys`.
        depends_on_values: Whether labels or a mask determined any count.
    """

    counts: tuple[float, ...] = ()
    keys: tuple[int, ...] = ()
    depends_on_values: bool = False


def describe_means(means: list[Term]) -> MeasuredMeans:
    """Read the counts of `means`, which waits for the device."""
    return MeasuredMeans(
        tuple(float(mean.item_count) for mean in means if mean.item_count is not None),
        compute_term_keys(means),
        any(mean.depends_on_values for mean in means),
    )


def require_proportional_counts(batches: Sequence[MeasuredMeans], accumulate: int) -> None:
    """Raise unless one weight per batch is exact for all means of an accumulated step."""
    first = batches[0].counts
    for batch in batches:
        # Counts from labels or masks may be proportional in one step and not in the next.
        is_exact = (
            not batch.depends_on_values
            and len(batch.counts) == len(first)
            and all(
                math.isclose(count / sum(batch.counts), first_count / sum(first))
                for count, first_count in zip(batch.counts, first, strict=True)
            )
        )
        if not is_exact:
            reason = f"with accumulate={accumulate} their totals are known too late"
            raise _create_sum_error(batches, reason)


def compute_mean_shares(own: MeasuredMeans, batches: Sequence[MeasuredMeans]) -> list[float]:
    """Return each of `own` means' share of that mean's items in `batches`, one for each rank.

    Means correspond by key if the batches share any, since a branch may add further means.
    Otherwise they correspond by index.
    """
    has_common_key = bool(set.intersection(*(set(batch.keys) for batch in batches)))
    if not has_common_key and len({len(batch.counts) for batch in batches}) > 1:
        raise _create_sum_error(batches, "the ranks' losses consist of different means")

    def get_counts(batch: MeasuredMeans) -> list[tuple[int, float]]:
        keys = batch.keys if has_common_key else range(len(batch.counts))
        return list(zip(keys, batch.counts, strict=False))

    totals: defaultdict[int, float] = defaultdict(float)
    for batch in batches:
        for key, count in dict(get_counts(batch)).items():  # Chunks of one mean count once.
            totals[key] += count
    # A mean of no items has no gradient, unless its denominator is clamped to 1.
    return [(count or 1) / (totals[key] or 1) for key, count in get_counts(own)]


def scale_mean_gradient(mean: Term, factor: Any) -> None:
    """Make the coming backward pass multiply the gradient of `mean` by `factor`."""
    if mean.node is not None:
        mean.node.register_prehook(partial(_scale_gradients, factor))


def _scale_gradients(factor: Any, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(None if each is None else each * factor for each in gradients)


def _create_sum_error(batches: Sequence[MeasuredMeans], reason: str) -> ValueError:
    counts = next(batch.counts for batch in batches if len(set(batch.counts)) > 1)
    listed_counts = ", ".join(f"{count:g}" for count in counts[:8])
    return ValueError(
        f"the loss adds means over different item counts ({listed_counts}), and {reason}, so the "
        "step would not equal one large batch. Return the means in a mapping, pass "
        'loss_key=["a", "b"] to the runner, and declare their counts:\n'
        '    def count_items(self, batch): return {"a": ..., "b": ...}\n'
        "If all counts are proportional to the number of rows, count_items may return that number"
    )
