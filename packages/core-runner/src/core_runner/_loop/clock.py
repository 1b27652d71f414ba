"""The time spent training, and the timers of periodic work."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from core_runner._checkpoint.run_state import RunState
from core_runner._distributed.collectives import Communicator


class Timer:
    """Becomes due `seconds` after each restart, or never if `seconds` is `None`."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = math.inf if seconds is None else seconds
        self.restart()

    def restart(self) -> None:
        self.deadline = time.monotonic() + self._seconds

    def is_due(self) -> bool:
        return time.monotonic() >= self.deadline


class Clock:
    """Maintains `state.elapsed`, and holds the timers of checkpoints and progress reports.

    All ranks use rank 0's `elapsed`. `Requests.synchronize` shares it at each step boundary, and
    with `has_step_hooks` it is also shared before `on_step_end`, which may read it.
    """

    def __init__(
        self,
        state: RunState,
        communicator: Communicator,
        *,
        has_step_hooks: bool,
        checkpoint_timer: Timer,
        report_timer: Timer,
    ) -> None:
        self._state, self._communicator = state, communicator
        self._is_shared = communicator.world_size > 1 and communicator.all_reduce_any(
            has_step_hooks
        )
        self.checkpoint_timer, self.report_timer = checkpoint_timer, report_timer
        self.start()

    def start(self) -> None:
        """Count `elapsed` from now on."""
        self._update_time = time.monotonic()

    def update_elapsed(self) -> None:
        """Add the time since the previous update to `elapsed`. This may be a collective."""
        state, now = self._state, time.monotonic()
        state.elapsed += now - self._update_time
        self._update_time = now
        if self._is_shared:
            local_elapsed = state.elapsed if self._communicator.is_rank_zero else 0
            state.elapsed = self._communicator.all_reduce_max([local_elapsed])[0]

    def is_any_timer_due(self) -> bool:
        now = time.monotonic()
        return now >= self.report_timer.deadline or now >= self.checkpoint_timer.deadline

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Exclude the duration of the block from `elapsed`."""
        pending_seconds = time.monotonic() - self._update_time
        yield
        self._update_time = time.monotonic() - pending_seconds
