"""The period of a schedule."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

_UNITS = ("epochs", "steps", "seconds")


@dataclass(frozen=True, kw_only=True, repr=False)
class Every:
    """A period, in exactly one unit.

    Args:
        epochs: Fire in each epoch that is a multiple of this value. The first epoch is 1.
        steps: Fire after each optimizer step that is a multiple of this value, across epochs.
        seconds: Fire after the first step that ends this long after the previous firing. The clock
            is the runner's `elapsed`, which excludes evaluation.
        at_end: Also fire when the run ends, unless it has already fired at the last step.

    Examples:
        >>> print(Every(steps=500, at_end=True))
        every 500 steps, and at the end
    """

    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None
    at_end: bool = False

    def __post_init__(self) -> None:
        units = [unit for unit in _UNITS if getattr(self, unit) is not None]
        if len(units) != 1:
            raise ValueError(
                "Every takes exactly one of epochs, steps and seconds, "
                f"but was given {' and '.join(units) or 'none'}"
            )
        if not isinstance(self.at_end, bool):
            raise TypeError(f"at_end is {self.at_end!r}; pass True or False")
        unit, period = self._period
        if not is_number(period):
            raise TypeError(f"{unit} is {period!r}; pass a number")
        if not 0 < period < math.inf or (unit != "seconds" and period % 1):
            expected = "a finite number" if unit == "seconds" else "an integer"
            raise ValueError(f"{unit} is {period!r}; pass {expected} > 0")
        object.__setattr__(self, unit, float(period) if period % 1 else int(period))

    @property
    def _period(self) -> tuple[str, Any]:
        return next((unit, n) for unit in _UNITS if (n := getattr(self, unit)) is not None)

    def __repr__(self) -> str:
        unit, period = self._period
        return f"Every({unit}={period}{', at_end=True' if self.at_end else ''})"

    def __str__(self) -> str:
        unit, period = self._period
        text = f"every {unit[:-1]}" if period == 1 else f"every {period:,} {unit}"
        return f"{text}, and at the end" if self.at_end else text


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def includes_epoch(every: Every, epoch: int, num_epochs: int | None) -> bool:
    """Return whether `every` is a period in epochs that fires in `epoch`."""
    if every.epochs is None:
        return False
    return epoch % every.epochs == 0 or (every.at_end and epoch == num_epochs)


def describe_schedule(every: Every, num_epochs: int | None, max_steps: int | None) -> str:
    """Return `every` as text, with its firings if the run's length in that unit is known."""
    period, last = (every.epochs, num_epochs) if every.epochs else (every.steps, max_steps)
    if period is None or last is None or period == 1:
        return str(every)
    firings = range(period, last + 1, period)
    entries: list[object] = [*firings] if len(firings) <= 8 else [*firings[:3], "...", firings[-1]]
    if every.at_end and last % period:
        entries.append(last)
    return f"{every}: {', '.join(map(str, entries)) or 'never'}"
