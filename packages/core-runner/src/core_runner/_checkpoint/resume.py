"""Continues a run from a checkpoint. `Resumer.resume` lists the steps in their order."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from core_runner._checkpoint import migrations
from core_runner._checkpoint.best import BestResult
from core_runner._checkpoint.config_diff.comparison import format_changes
from core_runner._checkpoint.encodings import require_compatible_encodings
from core_runner._checkpoint.file_format import Checkpoint, get_scored_weights, open_checkpoint
from core_runner._checkpoint.options import CheckpointOptions
from core_runner._checkpoint.reader import CheckpointReader
from core_runner._checkpoint.snapshot import Checkpointables, Stateful
from core_runner._checkpoint.storage.archive import CorruptCheckpointError
from core_runner._checkpoint.storage.serialization import encode
from core_runner._checkpoint.storage.store import BEST, CheckpointStore
from core_runner._checkpoint.writer import CheckpointWriter
from core_runner._utils import rng
from core_runner._utils.errors import RESTART_HINT, CheckpointError, join_truncated
from core_runner._utils.locations import redact_text


class Resumer:
    """Loads the checkpoint that `options.resume` names into `parts`, on all ranks."""

    def __init__(
        self,
        parts: Checkpointables,
        options: CheckpointOptions,
        reader: CheckpointReader,
        writer: CheckpointWriter | None,
        log_message: Callable[[str], None],
    ) -> None:
        self._parts, self._options, self._reader, self._writer = parts, options, reader, writer
        self._communicator, self._log_message = parts.strategy.communicator, log_message

    def resume(self, num_epochs: int | None) -> None:
        """Restore the run. Do nothing if `resume="auto"` finds no checkpoint."""
        parts, options, writer = self._parts, self._options, self._writer
        with ExitStack() as cleanup:
            requested_path = None if options.resume == "auto" else options.resume
            opened = self._reader.open_newest_intact(requested_path, cleanup)
            if opened is None:
                return
            path = opened.store.get_location(opened.name)
            if writer is not None and writer.frozen and options.load_best_on_end:
                writer.frozen.back_up_before_loading(opened.content)
            checkpoint = cleanup.enter_context(self._reader.adapt_to_run(opened))

            with self._communicator.propagate_errors():
                self._require_same_models(checkpoint, path)
                if options.restart_loaders:
                    require_compatible_encodings(parts.get_loaders(), checkpoint, path)
                else:
                    self._restore_loaders(checkpoint)
                for part in parts.get_top_level_parts().values():
                    part.load_state_dict(checkpoint)
                self._restore_optimization(checkpoint)
                self._restore_rank_state(checkpoint["ranks"])
                _load_matching_states(parts.loggers, checkpoint["loggers"])
                if options.restart_loaders:
                    self._discard_open_epoch(num_epochs)

        self._recover_best(opened.store, opened.name)
        self._continue_numbering(path)
        parts.state.resumed_from = parts.state.checkpoint_path = path
        message = f"resuming from {path}: epoch {parts.state.epoch}, step {parts.state.step}"
        if (saved_world_size := len(checkpoint["ranks"])) != self._communicator.world_size:
            message += f", saved by {saved_world_size} rank(s)"
        self._log_message(message)

    def _require_same_models(self, checkpoint: Checkpoint, path: Path | str) -> None:
        if differences := self._parts.models.find_differences(checkpoint):
            raise CheckpointError(
                f"cannot resume from {path}, whose weights do not match the model or criterion: "
                f"{join_truncated(differences, 5)}"
            )

    def _restore_loaders(self, checkpoint: Checkpoint) -> None:
        """Restore each loader's position, and the partial metrics of each open pass."""
        parts, rank_states = self._parts, checkpoint["ranks"]
        for argument, saved, current in (
            ("loaders", sorted(rank_states[0]["loaders"]), sorted(parts.cursors)),
            ("seed", checkpoint["seed"], parts.seed),
        ):
            if saved != current:
                raise CheckpointError(
                    f"the checkpoint has {argument} {saved}, the run has {current}; {RESTART_HINT}"
                )
        parts.requests.load_state_dict(checkpoint)
        for name, cursor in parts.cursors.items():
            if len(rank_states) != self._communicator.world_size:
                self._reshard_loader(name, rank_states)
                continue
            rank_state = rank_states[self._communicator.rank]
            cursor.load_state_dict(rank_state["loaders"][name])
            if cursor.is_open:
                parts.meters[name].load_state_dict(rank_state["meters"][name])

    def _reshard_loader(self, name: str, rank_states: Sequence[dict[str, Any]]) -> None:
        """Restore the loader `name` from a checkpoint of another `world_size`."""
        parts = self._parts
        cursor_states = [state["loaders"][name] for state in rank_states]
        parts.cursors[name].load_sharded_state(cursor_states)
        if parts.cursors[name].is_open:
            parts.meters[name].load_sharded_state([state["meters"][name] for state in rank_states])
        elif cursor_states[0]["open"] and cursor_states[0]["requested"]:
            parts.requests.evaluations.append(name)  # An interrupted evaluation restarts.

    def _restore_optimization(self, checkpoint: Checkpoint) -> None:
        """Restore the optimizers and schedulers, and apply the script's changes to them."""
        optimization, state = self._parts.optimization, checkpoint["optimization"]
        if state is None:  # Format 1.
            migrations.require_same_schedulers(checkpoint, optimization)
            state = migrations.migrate_optimization(checkpoint, optimization)
            if ignored := list(migrations.find_ignored_settings(state)):
                self._log_message(
                    "this checkpoint has format 1, so its settings override the script's: "
                    f"{format_changes(ignored)}"
                )
        optimization.load_state_dict(state)

    def _restore_rank_state(self, rank_states: Sequence[dict[str, Any]]) -> None:
        """Restore this rank's state. After a change of `world_size`, use rank 0's and reseed."""
        parts, rank = self._parts, self._communicator.rank
        has_same_world_size = len(rank_states) == self._communicator.world_size
        rank_state = rank_states[rank if has_same_world_size else 0]
        parts.state.data_wait_seconds = rank_state["waited"]
        parts.step.load_state_dict(rank_state["step"])
        if has_same_world_size:
            # The loop applies it after `on_experiment_start`, which may draw random numbers.
            parts.state.training_rng_state = rank_state["generators"]
            parts.models.set_buffers(rank_state["buffers"])
        else:
            rng.seed_all(rng.derive_seed(parts.seed, rank, parts.state.step), parts.models.device)
        _load_matching_states(parts.callbacks, rank_state["callbacks"])

    def _discard_open_epoch(self, num_epochs: int | None) -> None:
        state = self._parts.state
        if state.in_epoch and state.epoch == num_epochs:
            state.epoch -= 1  # No later epoch is left, so the last one restarts.
        state.in_epoch, state.remaining_loaders = False, []

    def _recover_best(self, source: CheckpointStore, resumed_name: str) -> None:
        """Make the `best` link, or the best weights in memory, match the restored best result.

        They differ after a kill, after a resume into another `logdir`, and after a rewind.
        """
        best, communicator = self._parts.best, self._communicator
        target = self._writer.store if self._writer else None
        if best.result is None or (target is None and not self._options.load_best_on_end):
            return
        name = None
        with communicator.propagate_errors():
            if communicator.is_rank_zero:
                name = _republish_best(best.result, source, resumed_name, target)
                if name is None:
                    warnings.warn(
                        f"the best checkpoint so far, {best.file_name}, is damaged or no longer "
                        f"beside {redact_text(source.get_location(resumed_name))}; the best will "
                        "be chosen from later evaluations",
                        stacklevel=2,
                    )
        if (name := communicator.broadcast_from_rank_zero(name)) is None:
            best.result = None
        elif target is None:
            with self._reader.open_scored_weights(source, name, {}) as (weights, adapter):
                best.weights = adapter.copy_state(weights)

    def _continue_numbering(self, path: Path | str) -> None:
        """Make the resumed state the newest checkpoint, which a later `resume="auto"` loads."""
        parts = self._parts
        if self._writer is None:
            return
        if not self._writer.continue_from(path, parts.state.step, best_name=parts.best.file_name):
            parts.requests.checkpoint = True
        elif not self._options.restart_loaders:
            parts.state.resumed_position = parts.get_position()


def _load_matching_states(parts: Mapping[str, Stateful], states: dict[str, Any]) -> None:
    """Load the states that exist: a resumed run may add or remove callbacks and loggers."""
    for name, part in parts.items():
        if name in states:
            part.load_state_dict(states[name])


def _republish_best(
    result: BestResult, source: CheckpointStore, resumed_name: str, target: CheckpointStore | None
) -> str | None:
    """Find the checkpoint of `result` in `source`, and publish it as the best one of `target`.

    Returns its name in `source`, or None if it is missing or corrupt.
    """
    file_name = str(result.file_name)
    is_published = target is not None and target.is_published(file_name)
    if is_published and source is target:  # Otherwise another run's file may have the same name.
        return file_name
    for name in (file_name, BEST, resumed_name):
        with (
            suppress(FileNotFoundError, CorruptCheckpointError),
            open_checkpoint(source, name, mmap=True) as candidate,
        ):
            # A later save at the same step lacks the scored weights.
            lacks_weights = result.has_other_weights and "scored" not in candidate
            if candidate["step"] != result.step or lacks_weights:
                continue
            if target is not None:
                shards = candidate["shards"]
                if shards and source is not target:
                    shards.copy_to(target)
                if source.get_location(name) != target.get_location(file_name):
                    target.import_checkpoint(source, name, file_name)
                weights = None if shards else encode(get_scored_weights(candidate), "the weights")
                target.publish_best(file_name, weights)
            return name
    return file_name if is_published else None
