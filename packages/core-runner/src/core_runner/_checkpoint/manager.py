"""`CheckpointManager`: the training loop's interface to saving and loading."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from core_runner._checkpoint import data_changes
from core_runner._checkpoint.config_diff.comparison import format_changes
from core_runner._checkpoint.frozen import FrozenWeights, get_live_weights
from core_runner._checkpoint.options import CheckpointOptions
from core_runner._checkpoint.reader import CheckpointReader
from core_runner._checkpoint.resume import Resumer
from core_runner._checkpoint.snapshot import Checkpointables
from core_runner._checkpoint.storage.store import BEST
from core_runner._checkpoint.warm_start import load_warm_start
from core_runner._checkpoint.writer import CheckpointWriter
from core_runner._models.state_dicts import are_state_dicts_equal, get_state_dict, set_state_dict
from core_runner._utils.checks import is_training_loader
from core_runner._utils.errors import CheckpointError


class CheckpointManager:
    """Restores `parts` when a run starts, and saves them on request. Its methods are collectives.

    Args:
        writer: The result of `claim_logdir`. Without a `logdir` it is None, and nothing is saved.
    """

    def __init__(
        self,
        parts: Checkpointables,
        options: CheckpointOptions,
        writer: CheckpointWriter | None,
        log_message: Callable[[str], None],
    ) -> None:
        self.writer = writer
        self._parts, self._options, self._log_message = parts, options, log_message
        self._communicator = parts.strategy.communicator
        store = writer.store if writer else None
        self._reader = CheckpointReader(parts.models, parts.optimizers.all, parts.strategy, store)

    def restore(
        self,
        loaders: Mapping[str, Any],
        cleanup: ExitStack,
        *,
        valid_loader: str | None,
        num_epochs: int | None,
    ) -> None:
        """Apply `resume`, or else `warm_start`. Call `finish_restore` before the first hook.

        Args:
            loaders: The run's loaders before sharding, with None for each one in `divided`, of
                which no rank has all rows.
            cleanup: Closed when the run ends.
        """
        parts, options = self._parts, self._options
        if not options.uses_checkpoints:
            return
        cleanup.enter_context(parts.optimization.record_config())
        if self.writer is not None:
            self._prepare_writer(self.writer)
        if options.resume is not None:
            Resumer(parts, options, self._reader, self.writer, self._log_message).resume(num_epochs)
        if options.warm_start is not None and parts.state.resumed_from is None:
            path = load_warm_start(
                options.warm_start, parts, self._reader, grow_embeddings=options.grow_embeddings
            )
            self._log_message(f"starting from the weights in {path}")
        signatures = data_changes.compute_signatures(loaders, valid_loader, self._communicator)
        data_changes.record_signatures(
            parts.state, signatures, restart_loaders=bool(options.restart_loaders)
        )
        self._reset_best_if_data_changed()

    def _prepare_writer(self, writer: CheckpointWriter) -> None:
        parts = self._parts
        if parts.strategy.is_sharded:
            writer.require_shared_directory()
        if not self._options.save_frozen:
            writer.frozen = FrozenWeights(get_live_weights(parts.models), self._communicator)
            if self._options.load_best_on_end:  # The best step may precede an unfreezing.
                writer.frozen.back_up_when_unfrozen(parts.optimizers.all)

    def _reset_best_if_data_changed(self) -> None:
        best = self._parts.best
        if (
            best.result is None
            or best.result.metric.loader not in self._parts.state.changed_loaders
        ):
            return
        message = f"loader {best.result.metric.loader!r} has other rows, so the best score is reset"
        if best.file_name is not None:
            message += f"; {best.file_name}, the best until now, is kept"
        self._log_message(message)
        best.reset()
        self._parts.optimization.schedulers.reset_plateaus()

    def finish_restore(self) -> None:
        """Apply the script's changes that depend on restored state, and report all changes."""
        optimization = self._parts.optimization
        optimization.finish_loading()
        if optimization.changes:
            self._log_message(
                f"the script has changed; from step {self._parts.state.step}, "
                f"{format_changes(optimization.changes)}"
            )

    @property
    def saves_in_background(self) -> bool:
        return self._options.background_saves

    @property
    def is_at_resumed_position(self) -> bool:
        """Whether the run has not advanced since it resumed from the newest checkpoint."""
        return self._parts.state.resumed_position == self._parts.get_position()

    @property
    def has_pending_changes(self) -> bool:
        """Whether no step has run yet under a changed script or a new `restart_loaders=True`."""
        state, optimization = self._parts.state, self._parts.optimization
        has_changes = optimization.changes or (state.is_new_restart and optimization.optimizers)
        return bool(has_changes) and state.step <= optimization.resumed_step

    def require_step_for_changes(self, *, is_at_limit: bool, is_stopping: bool) -> None:
        """Raise `CheckpointError` if the run would end while `has_pending_changes` is true."""
        state, changes = self._parts.state, self._parts.optimization.changes
        # A run that stopped early and gets the same training data again has ended normally.
        has_new_data = any(map(is_training_loader, state.changed_loaders))
        if is_at_limit or (is_stopping and (changes or has_new_data)):
            change = format_changes(changes) or "restart_loaders=True starts a new epoch"
            hint = "raise num_epochs or max_steps" if is_at_limit else "remove the stop request"
            raise CheckpointError(
                f"{change}, but no step is left for that: the run in {state.resumed_from} ends at "
                f"step {state.step}. Use another logdir for a new run, with warm_start to keep the "
                f"weights; {hint} to continue training; or undo the change"
            )

    def require_serializable(self) -> None:
        """Raise before training if a save would fail on a component's state. Not a collective."""
        if self.writer is not None:
            self._parts.require_serializable()

    def save(self) -> None:
        """Write a checkpoint, or start to with `background_saves`. `writer.collect` ends the save.

        The model must hold its raw weights, and the previous save must have been collected.
        """
        parts, best, writer = self._parts, self._parts.best, self.writer
        if writer is None:
            return
        scored = {}
        if best.needs_save and best.result is not None:
            best.result.file_name = writer.get_next_name(parts.state.step)
            best.result.has_other_weights = self._communicator.all_reduce_any(
                best.weights is not None
                and not are_state_dicts_equal(best.weights, get_state_dict(parts.models.model))
            )
            if best.result.has_other_weights and parts.strategy.has_unique_weights:
                scored = {"scored": best.weights}
        with self._communicator.propagate_errors():
            shared_state, rank_state = parts.get_shared_state(), parts.get_rank_state()
        writer.save(shared_state | scored, rank_state, best_name=best.file_name)
        best.needs_save, best.weights = False, None

    def publish_newest_as_best(self) -> None:
        """Publish a best result that was measured after the last checkpoint had been written."""
        best = self._parts.best
        if self.writer is not None and best.needs_save:
            # A hook or an average that required the copy may have changed the model since the save.
            may_differ = self._communicator.all_reduce_any(best.weights is not None)
            scored = (
                get_state_dict(self._parts.models.model) if best.weights is None else best.weights
            )
            self.writer.publish_newest(scored, may_differ=may_differ)

    def load_best_weights(self) -> None:
        """Load the weights of the best validation result into the model."""
        parts, writer = self._parts, self.writer
        if parts.best.result is None:
            warnings.warn(
                "load_best_on_end=True found no validation result, so the last weights stay",
                stacklevel=2,
            )
            return
        with ExitStack() as cleanup:
            scored = parts.best.weights
            if writer is not None:
                originals = writer.frozen.originals if writer.frozen else {}
                opening = self._reader.open_scored_weights(writer.store, BEST, originals)
                scored, adapter = cleanup.enter_context(opening)
                cleanup.enter_context(adapter.adapt_on_load(parts.models.roots, []))
            with self._communicator.propagate_errors():
                if parts.strategy.has_unique_weights:
                    set_state_dict(parts.models.model, scored)
        parts.strategy.broadcast_model(buffers_only=False)
