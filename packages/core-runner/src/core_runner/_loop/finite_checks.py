"""Detecting a training loss or weights that are NaN or infinite."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from core_runner._checkpoint.run_state import RunState
from core_runner._data.cursor import LoaderCursor
from core_runner._loop.interfaces import RunnerProtocol
from core_runner._metrics.meter import Meter
from core_runner._models.models import Models

_HINT = "Check the data, lower the learning rate or set clip_grad_norm"


@dataclass(frozen=True, slots=True)
class FiniteChecker:
    """Raises `FloatingPointError` on this rank. Each check waits for the device."""

    runner: RunnerProtocol
    state: RunState
    models: Models
    cursors: Mapping[str, LoaderCursor]
    meters: Mapping[str, Meter]

    def check_loss(self) -> None:
        """Check the mean loss of the open training pass."""
        state = self.state
        for name, cursor in self.cursors.items():
            if not (cursor.is_open and cursor.is_training):
                continue
            loss = self.meters[name].read_local_mean(self.runner.loss_key)
            if loss is not None and not math.isfinite(loss):
                raise FloatingPointError(
                    f"the training loss became {loss} in steps {state.loss_checked_step + 1} to "
                    f"{state.step}; no checkpoint holds those steps. {_HINT}. If a batch can have "
                    "no items, override count_items(batch) to return 0 for it"
                )
        state.loss_checked_step = state.step

    def check_weights(self) -> None:
        """Check the trainable parameters, if the run trains."""
        is_training = any(cursor.is_training for cursor in self.cursors.values())
        if is_training and (name := self.models.find_non_finite_parameter()):
            raise FloatingPointError(
                f"parameter {name} has become NaN or infinite by step {self.state.step}; no "
                f"checkpoint holds it. {_HINT}"
            )
