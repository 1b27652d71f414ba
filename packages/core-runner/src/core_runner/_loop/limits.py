"""The limits that end a run: `num_epochs`, `max_steps` and `max_items`."""

import math
from dataclasses import dataclass

from core_runner._checkpoint.run_state import RunState
from core_runner._utils.checks import is_training_loader


@dataclass(frozen=True, slots=True)
class Limits:
    """Compares `state` with the limits. All ranks get the same answers."""

    state: RunState
    num_epochs: int | None
    max_steps: int | None
    max_items: int | None

    def is_step_limit_reached(self) -> bool:
        """Return whether `max_steps` or `max_items` is reached.

        With `max_items`, this waits for the device if the batches were counted there.
        """
        if self.max_steps is not None and self.state.step >= self.max_steps:
            return True
        return self.max_items is not None and self.state.item_counter.read() >= self.max_items

    def can_begin_epoch(self) -> bool:
        has_epochs = self.state.epoch < (self.num_epochs or math.inf)
        return has_epochs and not self.is_step_limit_reached()

    def has_steps_left(self) -> bool:
        """Return whether the current epoch or a later one will train."""
        has_training_pass = any(map(is_training_loader, self.state.remaining_loaders))
        return self.can_begin_epoch() or (has_training_pass and not self.is_step_limit_reached())

    def require_counted_items(self) -> None:
        """Raise at the end of an epoch if `max_items` is the only limit and cannot be reached."""
        has_other_limit = self.num_epochs is not None or self.max_steps is not None
        if not has_other_limit and self.state.step and not self.state.item_count:
            raise ValueError(
                f"max_items={self.max_items} would never be reached, since item_count is still 0 "
                "after an epoch; make the first entry that count_items returns the one to count"
            )
