"""Thread pools that can be closed from any thread, including by the garbage collector."""

import itertools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import pyarrow as pa

from .cores import count_usable_cores

S = TypeVar("S")
T = TypeVar("T")

_CLOSE_TIMEOUT_SECONDS = 1.0
_POLL_SECONDS = 0.02
_pool_indices = itertools.count()


class _ThreadState(threading.local):
    # The events of the thread's pool, and of the pools whose tasks created that pool.
    closed_events: tuple[threading.Event, ...] = ()


_thread_state = _ThreadState()


class ThreadPool:
    """Starts tasks in submission order, so a task may wait for any earlier task.

    With a `thread_count` of 0, `submit` runs the task in the calling thread.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._name = f"ParquetLoader-{next(_pool_indices)}"
        self._closed, self._executor_lock = threading.Event(), threading.Lock()
        self._executor = None
        if thread_count:
            initargs = _thread_state, "closed_events", (*_thread_state.closed_events, self._closed)
            self._executor = ThreadPoolExecutor(thread_count, self._name, setattr, initargs)
        self._process_id = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this is the copy in a forked process, which has no threads."""
        return os.getpid() != self._process_id

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        """Schedule `function(*args)`. Raise `CancelledError` if the pool has shut down."""
        if self._executor is None:
            future: Future[T] = Future()
            future.set_result(function(*args))
            return future
        try:
            with self._executor_lock:
                return self._executor.submit(function, *args)
        except RuntimeError as error:  # The pool or the interpreter is shutting down.
            raise CancelledError from error
        finally:
            if self._closed.is_set():
                self._try_shutdown(self._executor)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run `function(*args)` as a task, and wait for its result."""
        return function(*args) if self._executor is None else self.submit(function, *args).result()

    def run_subtasks(self, function: Callable[[S], object], items: Sequence[S]) -> None:
        """Call `function` with each item, in this thread and in the pool's idle threads.

        The caller waits only for calls that have started, so it may itself be a task of this pool.
        The first item's error is raised after all started calls have ended.
        """
        pending = deque(enumerate(items))
        errors: dict[int, BaseException] = {}
        # Cancelled helpers stay queued, and must not keep the data that `function` refers to.
        functions = [function]

        def run_pending() -> None:
            while not errors:
                try:
                    index, item = pending.popleft()
                except IndexError:
                    return
                try:
                    functions[0](item)
                except BaseException as error:
                    errors[index] = error

        helpers = [self.submit(run_pending) for _ in items[1:]]
        run_pending()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        functions.clear()
        if errors:
            raise errors[min(errors)]

    def cancel(self) -> None:
        """Cancel the tasks that have not started, and reject new ones."""
        if self._executor is not None and self._may_have_threads():
            self._closed.set()
            self._try_shutdown(self._executor)

    def close(self) -> None:
        """Cancel the tasks that have not started, and wait briefly for the running ones.

        The garbage collector may call this in one of the threads, or while it holds a lock that
        they need. So the wait has a timeout, and avoids `join`, which takes locks.
        """
        if self._executor is None or not self._may_have_threads():
            return
        self.cancel()
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        while self._has_other_threads() and time.monotonic() < deadline:
            time.sleep(0.0002)

    def _may_have_threads(self) -> bool:
        # At exit, Python has joined the threads and may have cleared the executor's module.
        return not (self.is_inherited or sys.is_finalizing())

    def _try_shutdown(self, executor: ThreadPoolExecutor) -> None:
        """Shut down unless a `submit` is running, which then shuts down when it returns.

        `shutdown` would wait for that `submit`, which the garbage collector may have interrupted.
        """
        if self._executor_lock.acquire(blocking=False):
            try:
                executor.shutdown(wait=False, cancel_futures=True)
            finally:
                self._executor_lock.release()

    def _has_other_threads(self) -> bool:
        others = set(threading.enumerate()) - {threading.current_thread()}
        return any(thread.name.startswith(f"{self._name}_") for thread in others)


class MemoryReleasingExecutor(ThreadPool):
    """Returns freed memory to the system after each task, while Arrow's usage is high.

    The allocator otherwise retains it for a second, which can double the peak. At low usage,
    retaining it is worth the page faults that it saves.

    Args:
        threshold_bytes: The increase of Arrow's allocated bytes above which memory is returned.
    """

    def __init__(self, thread_count: int, threshold_bytes: int) -> None:
        super().__init__(thread_count)
        self._threshold_bytes = pa.total_allocated_bytes() + threshold_bytes

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        return super().submit(self._run_task, function, *args)

    def _run_task(self, function: Callable[..., T], *args: Any) -> T:
        result = function(*args)
        if pa.total_allocated_bytes() > self._threshold_bytes:
            pa.default_memory_pool().release_unused()
        return result


class ByteSemaphore:
    """Admits concurrent tasks while the memory that they need is within `max_bytes`.

    A task above `max_bytes` runs alone. An admitted task must not wait for another task.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._used_bytes, self._condition = max_bytes, 0, threading.Condition()

    @contextmanager
    def hold(self, byte_count: int) -> Iterator[None]:
        """Acquire `byte_count` for the duration of the block."""
        self._acquire(byte_count)
        try:
            yield
        finally:
            self._release(byte_count)

    def submit(
        self, pool: ThreadPool, byte_count: int, load: Callable[[], S], process: Callable[[S], T]
    ) -> Future[T]:
        """Acquire `byte_count`, call `load` in this thread, and `process` its result in `pool`."""
        self._acquire(byte_count)
        try:
            loaded = [load()]  # Only `process` holds the value, so it is freed before the release.
            future = pool.submit(lambda: process(loaded.pop()))
        except BaseException:
            self._release(byte_count)
            raise
        future.add_done_callback(lambda _: self._release(byte_count))
        return future

    def _acquire(self, byte_count: int) -> None:
        with self._condition:
            self._condition.wait_for(
                lambda: not self._used_bytes or self._used_bytes + byte_count <= self._max_bytes
            )
            self._used_bytes += byte_count

    def _release(self, byte_count: int) -> None:
        if 2 * byte_count > self._max_bytes:  # The allocator would retain it during the next task.
            pa.default_memory_pool().release_unused()
        with self._condition:
            self._used_bytes -= byte_count
            self._condition.notify_all()


def sleep_unless_cancelled(seconds: float) -> None:
    """Sleep. In a pool's task, raise `CancelledError` once the pool is closed or Python exits."""
    closed_events, deadline = _thread_state.closed_events, time.monotonic() + seconds
    if closed_events:
        # At exit, Python waits for all tasks. The only sign of that is that `submit` fails.
        with closing(ThreadPool(1)) as probe:
            probe.submit(int)
    while not any(event.is_set() for event in closed_events):
        if (remaining_seconds := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(remaining_seconds, _POLL_SECONDS))
    raise CancelledError


def map_in_threads(function: Callable[[S], T], items: Sequence[S], thread_count: int) -> list[T]:
    with closing(ThreadPool(thread_count)) as pool:
        return [future.result() for future in [pool.submit(function, item) for item in items]]


def prefetch_items(items: Iterator[T], count: int) -> Iterator[T]:
    """Yield `items`, and advance the iterator `count` items beyond each one before yielding it."""
    queue = deque(itertools.islice(items, count))
    while queue:
        queue.extend(itertools.islice(items, 1))
        yield queue.popleft()


def get_default_thread_count() -> int:
    """Return this rank's share of the usable cores, and at least 2."""
    return max(2, count_usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
