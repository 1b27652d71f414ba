"""Call a function on a schedule."""

from collections.abc import Callable
from typing import Any

from callbacks_periodic._every import Every, describe_schedule, includes_epoch
from callbacks_periodic._protocol import RunnerProtocol
from callbacks_periodic._timers import TimedCallback, Timer


class PeriodicCallback(TimedCallback):
    """Call `action(runner)` periodically, on every rank.

    Args:
        action: A function that takes the runner. It may request an evaluation, a checkpoint or a
            stop.
        every: The period, in epochs, steps or seconds.

    Examples:
        >>> def save(runner):
        ...     runner.request_checkpoint()
        >>> print(PeriodicCallback(save, Every(steps=1000)))
        save  every 1,000 steps
    """

    def __init__(self, action: Callable[[Any], object], every: Every) -> None:
        if not callable(action):
            raise TypeError(f"action is {action!r}; pass a function that takes the runner")
        if not isinstance(every, Every):
            raise TypeError(
                f"every is {every!r}; name the unit, as in Every(epochs=...), Every(steps=...) "
                "or Every(seconds=...)"
            )
        self._action, self._timer = action, Timer(every)
        super().__init__({"action": self._timer})

    def describe(self, *, num_epochs: int | None = None, max_steps: int | None = None) -> str:
        """Return the schedule as text. With `num_epochs` or `max_steps`, list the firings."""
        name = getattr(self._action, "__name__", type(self._action).__name__)
        return f"{name}  {describe_schedule(self._timer.every, num_epochs, max_steps)}"

    def __str__(self) -> str:
        return self.describe()

    def on_step_end(self, runner: RunnerProtocol) -> None:
        """Call the action if a period in steps or seconds has elapsed."""
        if self._timer.poll_after_step(runner):
            self._action(runner)

    def on_epoch_end(self, runner: RunnerProtocol) -> None:
        """Call the action if a period in epochs has elapsed."""
        if includes_epoch(self._timer.every, runner.epoch, runner.num_epochs):
            self._timer.last_step = runner.step
            self._action(runner)

    def on_experiment_end(self, runner: RunnerProtocol) -> None:
        """Call the action if the period has `at_end` and has not fired at this step."""
        if self._timer.poll_at_end(runner):
            self._action(runner)
