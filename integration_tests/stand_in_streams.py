"""The stand-in device's streams, events and graphs, with the interface of `torch.cuda`.

Work is queued, and runs as late as CUDA would permit: when the host waits for it. A stream that
another stream waits for then runs all its work at once. So a missing wait reads memory that has
not been written, and memory that is reused too early is overwritten before it is read.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

_streams = []
_thread_state = threading.local()


class Position(NamedTuple):
    """The point in a stream after its first `task_count` tasks."""

    stream: "Stream"
    task_count: int

    def is_reached(self):
        return self.stream.completed_count >= self.task_count


class RandomTask(NamedTuple):
    """`function(seed)`. As on CUDA, the generator advances when it is queued, also by a replay."""

    function: Callable
    draw_seed: Callable


class Stream:
    def __init__(self, device=None):
        self.completed_count = 0
        self.captured_tasks = None  # A list, during a capture.
        self.is_capture_invalid = False
        self._tasks, self._is_running = deque(), False
        _streams.append(self)

    def get_position(self):
        return Position(self, self.completed_count + len(self._tasks))

    def enqueue(self, task):
        """Add a function to call, a `RandomTask`, or a `Position` to wait for."""
        if self.captured_tasks is not None:
            self.captured_tasks.append(task)
        elif isinstance(task, RandomTask):
            self._tasks.append(partial(task.function, task.draw_seed()))
        else:
            self._tasks.append(task)

    def run(self, task_count=math.inf, cause="a wait"):
        """Run the queued tasks, until `task_count` have been completed in all."""
        if self.captured_tasks is not None:
            self.is_capture_invalid = True
            raise RuntimeError(f"{cause} is not permitted while the stream is capturing")
        if self._is_running or not self._tasks:
            return
        self._is_running = True
        try:
            with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode():
                while self._tasks and self.completed_count < task_count and self._run_next():
                    pass
        finally:
            self._is_running = False

    def _run_next(self):
        if isinstance(task := self._tasks[0], Position):
            task.stream.run()
            if not task.is_reached():
                return False
        self._tasks.popleft()
        self.completed_count += 1
        if not isinstance(task, Position):
            task()
        return True

    def synchronize(self):
        report_host_sync("Stream.synchronize")
        self.run()


DEFAULT_STREAM = Stream()
host_sync_listeners = []


def report_host_sync(cause):
    for listener in host_sync_listeners:
        listener(cause)


def get_current_stream(device=None):
    return getattr(_thread_state, "stream", DEFAULT_STREAM)


def set_stream(stream):
    _thread_state.stream = stream


@contextmanager
def use_stream(stream):
    previous = get_current_stream()
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(previous)


def run_all_streams(device=None):
    for stream in _streams:
        stream.run()


class Event:
    def __init__(self):
        self._position = Position(DEFAULT_STREAM, 0)

    def record(self, stream):
        self._position = stream.get_position()

    def wait(self, stream):
        stream.enqueue(self._position)

    def synchronize(self):
        """As on CUDA, this is not reported as a host sync, since later work stays queued."""
        self._position.stream.run(self._position.task_count)


class Graph:
    """A capture keeps a stream's tasks, each with its addresses and its scalar arguments."""

    def __init__(self):
        self._tasks = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        stream = get_current_stream()
        if stream is DEFAULT_STREAM:
            raise RuntimeError("graphs must be captured on a non-default stream")
        stream.captured_tasks, stream.is_capture_invalid = self._tasks, False

    def capture_end(self):
        stream = get_current_stream()
        stream.captured_tasks = None
        if stream.is_capture_invalid:
            raise RuntimeError("operation failed due to a previous error during capture")

    def pool(self):
        return 0, id(self)

    def replay(self):
        for task in self._tasks:
            get_current_stream().enqueue(task)

    def __del__(self):
        # As on CUDA, the graph's memory stays valid for the work that is queued already.
        DEFAULT_STREAM.enqueue(partial(len, self._tasks))
