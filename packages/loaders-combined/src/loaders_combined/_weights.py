"""The arithmetic of the `weighted` mode: the order of the children, and their batch counts."""

import random
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import accumulate, count, islice, pairwise
from math import floor

import torch.distributed

from loaders_combined._child import Child
from loaders_combined._replay.introspection import get_leaf_loaders

# The multiples of the golden ratio are spread most evenly over [0, 1).
_GOLDEN_RATIO = Fraction(10946, 17711)


def generate_batch_times(weight: float, seed: int, start_index: int) -> Iterator[float]:
    """Yield the virtual time of each of a child's batches, from batch `start_index`.

    Batch `k` gets a random time in the `k`th interval of length `1 / weight`. The proportions are
    therefore steady, and a child's times depend on neither other children nor lengths.
    """
    jitters = islice(iter(random.Random(seed).random, None), start_index, None)
    return ((index + jitter) / weight for index, jitter in zip(count(start_index), jitters))


def allocate_batches(weights: Mapping[str, float], batch_count: int, epoch: int) -> dict[str, int]:
    """Divide `batch_count` among the children in proportion to `weights`.

    This is systematic sampling: the exact quotas are adjacent intervals, and a child gets one batch
    for each integer in its interval. The offset varies with `epoch`, so that fractions add up.
    """
    names = sorted(weights)
    scale = Fraction(batch_count) / sum(map(Fraction, weights.values()))
    quotas = (Fraction(weights[name]) * scale for name in names)
    edges = map(floor, accumulate(quotas, initial=Fraction(1, 2) + epoch * _GOLDEN_RATIO))
    return {name: end - start for name, (start, end) in zip(names, pairwise(edges), strict=True)}


def compute_default_weight(child: Child, initial_length: int | None) -> float:
    """Return the length of `child`, in a form that is equal on all ranks.

    If the child was sharded after the combined loader was created, each of its leaves may be one
    batch longer on some ranks. `initial_length / world_size` is then used instead.
    """
    length = child.length
    if length is None:
        try:
            length = len(child.source)
        except (TypeError, NotImplementedError) as cause:  # It may be an error in the child's data.
            raise TypeError(
                f"{child.name} has no length to use as its weight ({cause}); pass weights"
            ) from cause
    if initial_length and torch.distributed.is_available() and torch.distributed.is_initialized():
        mean_length = initial_length / torch.distributed.get_world_size()
        if child.limit is not None:
            mean_length = min(mean_length, child.limit)
        if (
            abs(length - mean_length) < len(get_leaf_loaders(child.source))
            and getattr(child.source, "shard", None) is None
        ):
            return mean_length
    return length
