"""Collectives on small Python values.

They run on the CPU over gloo for every device, so they never wait for an accelerator.
"""

import copy
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from core_runner._distributed.exchange import MAX_VALUE_COUNT, Exchange
from core_runner._distributed.launch import (
    create_cpu_group,
    get_rank_and_world_size,
    init_distributed,
)
from core_runner._utils.rng import derive_seed

T = TypeVar("T")

# Weak, because a group that outlives `destroy_process_group` can abort the process at exit.
_EXCHANGES: WeakKeyDictionary[Any, Exchange] = WeakKeyDictionary()
_THREAD_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Communicator:
    """Collectives, which every rank must call. With one rank they are no-ops."""

    def __init__(self, device: torch.device) -> None:
        self.has_group = init_distributed(device)
        self.rank, self.world_size = get_rank_and_world_size()
        self.is_rank_zero = self.rank == 0
        if self.world_size > 1:
            if dist.group.WORLD not in _EXCHANGES:
                _EXCHANGES[dist.group.WORLD] = Exchange(self.rank, self.world_size)
            self._exchange = _EXCHANGES[dist.group.WORLD]
            self._group, self._max_exchange_width = self._exchange.groups[0], MAX_VALUE_COUNT

    def clone_for_thread(self) -> "Communicator":
        """Return a communicator whose collectives may overlap with this one's.

        The clone does not support `all_gather_scalars`.
        """
        other = copy.copy(self)
        if self.world_size > 1:
            if dist.group.WORLD not in _THREAD_GROUPS:
                _THREAD_GROUPS[dist.group.WORLD] = create_cpu_group()
            other._group, other._max_exchange_width = _THREAD_GROUPS[dist.group.WORLD], 0
        return other

    def all_reduce_max(self, values: list[float]) -> list[float]:
        """Return the maximum of each of `values` over all ranks."""
        if self.world_size == 1:
            return values
        if len(values) <= self._max_exchange_width:
            return list(self._exchange(values).max(0).tolist())
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def all_gather_scalars(self, values: list[float]) -> list[list[float]]:
        """Return all ranks' entries for each of `values`. The order of ranks differs by rank."""
        if self.world_size == 1:
            return [[value] for value in values]
        return list(self._exchange(values).T.tolist())

    def post_receives(self) -> None:
        """Post the receives of the next few collectives. Call it when a step begins."""
        if self.world_size > 1:
            self._exchange.post_receives()

    def all_reduce_any(self, value: bool) -> bool:
        return bool(self.all_reduce_max([value])[0])

    def is_equal_on_all_ranks(self, value: object) -> bool:
        """Return whether `value` has the same `repr` on every rank."""
        digest = derive_seed(value) % 2**52  # Exact as a float.
        highest, negated_lowest = self.all_reduce_max([digest, -digest])
        return highest == -negated_lowest

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def gather_on_rank_zero(self, value: T) -> list[T]:
        """Return every rank's `value` on rank 0, and an empty list on the other ranks."""
        values = [value] * self.world_size if self.is_rank_zero else None
        if self.world_size > 1:
            dist.gather_object(value, values, group=self._group)
        return values or []

    def broadcast_from_rank_zero(self, value: T) -> T:
        return self.broadcast(0, value)

    def broadcast(self, source: int, value: T) -> T:
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, source, group=self._group)
        return values[0]

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on every rank if the block raises on any. The block must not run a collective."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        source = int(self.all_reduce_max([0 if failure is None else self.rank + 1])[0]) - 1
        if source >= 0:
            remote_failure = self.broadcast(source, failure and _make_picklable(failure))
            raise failure or remote_failure or RuntimeError(f"rank {source} failed")


def _make_picklable(error: Exception) -> Exception:
    """Return `error`, or a `RuntimeError` with its text if it cannot be pickled."""
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copy
