"""The loop's side of a save: the checks before it, and the `on_checkpoint` hook after it."""

import logging
from dataclasses import dataclass

import torch

from core_runner._callbacks.averaging import WeightAverager
from core_runner._checkpoint.manager import CheckpointManager
from core_runner._checkpoint.run_state import RunState
from core_runner._data.cursor import LoaderCursor
from core_runner._distributed.collectives import Communicator
from core_runner._loop.clock import Clock
from core_runner._loop.finite_checks import FiniteChecker
from core_runner._loop.hooks import Hooks
from core_runner._loop.requests import Requests
from core_runner._utils import rng

_logger = logging.getLogger("core_runner")


@dataclass(frozen=True, kw_only=True, slots=True)
class Checkpointer:
    """Saves through `manager`. All methods are collectives."""

    manager: CheckpointManager
    state: RunState
    communicator: Communicator
    averaging: WeightAverager
    finite_checker: FiniteChecker
    hooks: Hooks
    requests: Requests
    clock: Clock
    device: torch.device

    @property
    def has_logdir(self) -> bool:
        return self.manager.writer is not None

    def save(self) -> None:
        """Check the loss and the weights, save if there is a `logdir`, and restart the timer."""
        if not self.state.is_closing:
            with self.clock.pause():
                self._check_and_save()
        self.clock.checkpoint_timer.restart()

    def _check_and_save(self) -> None:
        self.collect(wait=True)
        with self.averaging.use_raw_weights():
            with self.communicator.propagate_errors():
                self.finite_checker.check_loss()
                if self.has_logdir:
                    self.finite_checker.check_weights()
            self.manager.save()
        self.collect(wait=not self.manager.saves_in_background)

    def collect(self, *, wait: bool) -> None:
        """Fire `on_checkpoint` if a save has been committed since the last call."""
        writer = self.manager.writer
        if writer is None or not writer.has_pending_save:
            return
        if not wait and not writer.has_finished():
            self.requests.is_pending = True  # The loop checks again after the next step.
            return
        # A background save ends at a varying step, so the hook must not advance the generators.
        with self.clock.pause(), rng.preserve_state(self.device):
            self.state.checkpoint_path = writer.collect()
            self.hooks.fire("on_checkpoint")

    def save_after_loader_failure(self, cursor: LoaderCursor) -> None:
        """Save the steps since the last checkpoint. A failed save is logged, not raised."""
        writer = self.manager.writer
        if writer is None or self.state.is_closing or self.state.step == writer.saved_step:
            return
        if self.communicator.all_reduce_any(not cursor.rollback_fetch()):
            return
        try:
            self._check_and_save()
            self.collect(wait=True)
        except Exception as error:
            _logger.warning("no checkpoint could be written after the loader's failure: %s", error)
