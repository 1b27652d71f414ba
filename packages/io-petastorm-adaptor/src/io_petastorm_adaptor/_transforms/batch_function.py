"""Calling `map_batches`, with a limit on how many calls overlap."""

import copy
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .row_rng import RowKey
from .seeded_function import SeededFunction

_TRIAL_COUNT = 8  # Two calls may agree by chance, as after a coin flip.


class _Nesting(threading.local):
    depth = 0  # The `map_batches` calls that enclose the code that this thread runs.


_nesting = _Nesting()
# One lock per nesting depth, so that a function can itself iterate over a loader that has one.
_process_locks: dict[int, threading.Lock] = {}
if hasattr(os, "register_at_fork"):  # The thread that holds a lock does not exist in a fork.
    os.register_at_fork(after_in_child=_process_locks.clear)


class CallLimiter:
    """Admits `concurrency` calls at a time. A limit of 1 is shared by all loaders in the process.

    Create it in the thread that uses the loader, whose nesting depth it records.
    """

    def __init__(self, concurrency: int) -> None:
        self._depth = _nesting.depth
        self._lock = (
            threading.Semaphore(concurrency)
            if concurrency > 1
            else _process_locks.setdefault(self._depth, threading.Lock())
        )

    @contextmanager
    def admit_call(self) -> Iterator[None]:
        with self._lock:
            outer_depth, _nesting.depth = _nesting.depth, self._depth + 1
            try:
                yield
            finally:
                _nesting.depth = outer_depth


class BatchFunction:
    """The user's `map_batches`, and its `map_batches_concurrency`."""

    def __init__(self, function: Callable[..., Any], batch_size: int, concurrency: int) -> None:
        self._function = SeededFunction("map_batches", function, rows_per_call=batch_size)
        self.concurrency = concurrency

    def check_determinism(self, sample: dict[str, Any]) -> None:
        """Raise `ValueError` if the result for `sample` depends on a shared generator."""
        with CallLimiter(self.concurrency).admit_call():
            list(self._function.run_trial(copy.deepcopy(sample) for _ in range(_TRIAL_COUNT)))

    def __call__(self, batch: dict[str, Any], seed: int, epoch: int, position: int) -> Any:
        """Map the batch that begins at `position` in the order, within `CallLimiter.admit_call`."""
        return self._function(dict(batch), RowKey(seed, epoch, position))
