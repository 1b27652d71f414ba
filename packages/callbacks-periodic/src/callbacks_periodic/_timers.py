"""Track when each period last fired, across resumes."""

from collections.abc import Mapping
from typing import Any

from callbacks_periodic._every import Every
from callbacks_periodic._protocol import RunnerProtocol, check_version

_FORMAT = 1


class Timer:
    """A period, with the step and the elapsed time of its last firing."""

    def __init__(self, every: Every) -> None:
        self.every = every
        self.last_step: int | None = None
        self.last_elapsed = 0.0

    def poll_after_step(self, runner: RunnerProtocol) -> bool:
        """Return whether the timer fires after the current step, and if so record the firing."""
        every = self.every
        if every.steps is not None:
            if runner.step % every.steps:
                return False
        elif every.seconds is None or runner.elapsed - self.last_elapsed < every.seconds:
            return False
        self.last_step, self.last_elapsed = runner.step, runner.elapsed
        return True

    def poll_at_end(self, runner: RunnerProtocol) -> bool:
        """Return whether the timer fires at the run's end. This does not restart its period."""
        is_due = self.every.at_end and self.last_step != runner.step
        if is_due:
            self.last_step = runner.step
        return is_due


class TimedCallback:
    """The base of a callback whose state consists of named timers."""

    def __init__(self, timers: dict[str, Timer]) -> None:
        self._timers = timers
        self._loaded_firings: dict[str, Any] = {}

    def on_experiment_start(self, runner: RunnerProtocol) -> None:
        """Reset the timers, except those whose state was just loaded."""
        check_version(runner)
        loaded, self._loaded_firings = self._loaded_firings, {}
        for name, timer in self._timers.items():
            if name not in loaded or runner.epoch == 0:
                timer.last_step, timer.last_elapsed = None, runner.elapsed

    def state_dict(self) -> dict[str, Any]:
        """Return the last firing of each period, for the runner's checkpoints."""
        last = {
            name: {"step": timer.last_step, "elapsed": timer.last_elapsed}
            for name, timer in self._timers.items()
        }
        return {"format": _FORMAT, "last": last}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state_dict`. Periods may have been changed, added or removed since."""
        if state.get("format") != _FORMAT:
            raise ValueError(
                f"the state has format {state.get('format')!r}, but this version of "
                f"callbacks-periodic reads format {_FORMAT}; install the version that wrote it"
            )
        self._loaded_firings = state["last"]
        for name, last in self._loaded_firings.items():
            if timer := self._timers.get(name):
                timer.last_step, timer.last_elapsed = last["step"], last["elapsed"]
