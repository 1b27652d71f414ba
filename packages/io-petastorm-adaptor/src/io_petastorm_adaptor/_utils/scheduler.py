"""Runs tasks in a `ThreadPool` once the tasks that they depend on are done."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from functools import partial
from heapq import heappop, heappush
from typing import Any, TypeVar

from .threads import ThreadPool

T = TypeVar("T")
_Task = tuple[int, Future[Any], Callable[[], Any]]  # Ordered by the index of its submission.


class TaskScheduler:
    """A task occupies no thread until it is ready. Ready tasks start in submission order.

    A running task may therefore wait for an earlier task that has no dependencies. Cancelling
    `pool` cancels all tasks that have not started, without blocking on a lock.
    """

    def __init__(self, pool: ThreadPool) -> None:
        self._pool, self._indices = pool, itertools.count()
        # A heap, whose operations are atomic. The pool has one `_run_next` queued for each task.
        self._ready: list[_Task] = []

    def submit(
        self, function: Callable[..., T], *args: Any, after: Iterable[Future[Any] | None] = ()
    ) -> Future[T]:
        """Schedule `function(*args)` for when the futures in `after` have succeeded or failed."""
        future: Future[T] = Future()
        task = next(self._indices), future, partial(function, *args)
        self._enqueue_when_ready([task], list(filter(None, after)))
        return future

    def _enqueue_when_ready(
        self, holder: list[_Task], dependencies: list[Future[Any]], _: object = None
    ) -> None:
        """Empty both lists: a future retains its callbacks, which must not retain any rows."""
        while dependencies:
            if not dependencies[-1].done():
                callback = partial(self._enqueue_when_ready, holder, dependencies)
                dependencies[-1].add_done_callback(callback)
                return
            if dependencies.pop().cancelled():  # The pool's shutdown calls this, with its locks.
                dependencies.clear()
                holder.pop()[1].cancel()
                return
        heappush(self._ready, holder.pop())
        try:
            self._pool.submit(self._run_next).add_done_callback(self._propagate_cancellation)
        except CancelledError:
            heappop(self._ready)[1].cancel()

    def _run_next(self) -> None:
        _, future, call = heappop(self._ready)
        try:
            result = call()
        except BaseException as error:
            future.set_exception(error)
            del future  # The error's traceback refers to this frame.
        else:
            del call  # Frees the inputs before the dependent tasks start.
            future.set_result(result)

    def _propagate_cancellation(self, pool_future: Future[None]) -> None:
        if pool_future.cancelled():
            heappop(self._ready)[1].cancel()
