"""Pending evaluations, checkpoints and stops, and their synchronization across ranks."""

from typing import Any

from core_runner._checkpoint.run_state import RunState
from core_runner._distributed.collectives import Communicator
from core_runner._loop.clock import Timer


class Requests:
    """The requests of callbacks, signals and the checkpoint timer.

    Attributes:
        signal: The signal that this rank has received, or 0. It can change at any instant.
        synchronized_signal: The signal that all ranks know of, which is the only one to act on.
        is_pending: Whether the loop must process requests at the next step boundary.
    """

    def __init__(
        self, state: RunState, communicator: Communicator, loader_names: list[str], timer: Timer
    ) -> None:
        self._state = state
        self._communicator = communicator
        self._loader_names = loader_names
        self._timer = timer
        self.evaluations: list[str] = []
        self.checkpoint = self.stop = False
        self.signal = self.synchronized_signal = 0
        self._deferred = (False, False)
        self.is_pending = True

    def on_signal(self, signal: int) -> None:
        self.signal = signal
        self.is_pending = True

    def synchronize(self, *, is_busy: bool = False) -> bool:
        """Merge the requests of all ranks, and return whether any rank passed `is_busy`."""
        self.is_pending = self._communicator.world_size > 1
        local_values = [
            self._state.elapsed if self._communicator.is_rank_zero else 0,
            is_busy,
            self.checkpoint or self._timer.is_due(),
            self.stop,
            self.signal,
            *[name in self.evaluations for name in self._loader_names],
        ]
        merged = self._communicator.all_reduce_max(local_values)
        elapsed, is_any_busy, checkpoint, stop, signal, *evaluations = merged
        self._state.elapsed = elapsed
        self.checkpoint = bool(checkpoint)
        self.stop = bool(stop)
        self.synchronized_signal = int(signal)
        self.evaluations = [
            name
            for name, is_requested in zip(self._loader_names, evaluations, strict=True)
            if is_requested
        ]
        return bool(is_any_busy)

    def defer_save_and_stop(self) -> None:
        """Set aside the checkpoint and stop requests while requested evaluations run."""
        self._deferred = (self._deferred[0] or self.checkpoint, self._deferred[1] or self.stop)
        self.checkpoint = self.stop = False

    def restore_deferred(self) -> None:
        self.checkpoint |= self._deferred[0]
        self.stop |= self._deferred[1]
        self._deferred = (False, False)

    def state_dict(self) -> dict[str, Any]:
        return {"requests": {"evaluations": list(self.evaluations), "held": self._deferred}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state["requests"]
        self.evaluations, self._deferred = list(saved["evaluations"]), saved["held"]
