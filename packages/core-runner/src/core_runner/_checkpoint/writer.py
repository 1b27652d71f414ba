"""Writes checkpoints from all ranks, synchronously or in a background thread."""

import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from core_runner._checkpoint.file_format import FORMAT_VERSION, get_scored_weights, read_archive
from core_runner._checkpoint.frozen import FrozenWeights, remove_frozen_weights
from core_runner._checkpoint.staging import StagedState, Stager
from core_runner._checkpoint.storage.rank_states import gather_rank_states
from core_runner._checkpoint.storage.store import (
    LAST,
    CheckpointStore,
    format_checkpoint_name,
    format_shard_name,
    parse_sequence_number,
)
from core_runner._distributed.collectives import Communicator
from core_runner._utils.locations import redact_text
from core_runner._utils.remote import Mirror


class CheckpointWriter:
    """All ranks must call each method except `close`, and it raises on all of them or on none.

    Args:
        first_number: The sequence number of the first checkpoint. Rank 0's value is used.
        keep_count: How many of the newest checkpoints pruning keeps.
        mirrors: Log directories to upload before each commit.

    Attributes:
        saved_step: The step of the latest save or resume.
        frozen: The weights to omit from checkpoints while they are unchanged.
    """

    def __init__(
        self,
        store: CheckpointStore,
        communicator: Communicator,
        *,
        first_number: int,
        keep_count: int,
        mirrors: Sequence[Mirror],
        in_background: bool,
    ) -> None:
        self.store, self._communicator = store, communicator
        self._keep_count, self._mirrors = keep_count, mirrors
        self._next_number, self._writer_id = communicator.broadcast_from_rank_zero(
            (first_number, uuid.uuid4().hex)
        )
        store.identity = communicator.broadcast_from_rank_zero(store.identity)
        self._in_background = in_background
        self._write_communicator = (
            communicator.clone_for_thread() if in_background else communicator
        )
        self._stager = Stager(communicator.rank, always_copy=in_background)
        self._pending_save: Future[str] | None = None
        self._newest_name: str | None = None  # The last checkpoint that is known to be committed.
        self.saved_step = 0
        self.frozen: FrozenWeights | None = None

    def require_shared_directory(self) -> None:
        """Raise unless all ranks see the same directory, as sharded checkpoints require."""
        probe_name, communicator = f".{self._writer_id}.partial", self._communicator
        with communicator.propagate_errors():
            if communicator.is_rank_zero:
                self.store.put(probe_name, Path.touch)
        try:
            with communicator.propagate_errors():
                if probe_name not in self.store.list_names():
                    location = redact_text(self.store.get_location())
                    raise FileNotFoundError(
                        f"rank {communicator.rank} does not see the {location} of rank 0; a "
                        "sharded model needs a logdir on a shared file system or in a bucket"
                    )
        finally:
            if communicator.is_rank_zero:
                self.store.delete(probe_name)

    def continue_from(self, path: Path | str, step: int, *, best_name: str | None) -> bool:
        """Record a resume from `path`, and return whether it is the store's newest checkpoint."""
        store, name = self.store, None
        with self._communicator.propagate_errors():
            if self._communicator.is_rank_zero:
                newest = store.list_checkpoints()[:1]
                name = next((x for x in newest if store.get_location(x) == path), None)
                if name and parse_sequence_number(name) and not store.is_link(LAST, name):
                    store.link(name, LAST)  # The run was killed between the commit and the link.
        self._newest_name, self.saved_step = self._communicator.broadcast_from_rank_zero(name), step
        # The best checkpoint may have been imported from another directory, under its own number.
        self._next_number = max(self._next_number, parse_sequence_number(best_name or "") + 1)
        return self._newest_name is not None

    def get_next_name(self, step: int) -> str:
        return format_checkpoint_name(self._next_number, step)

    def save(
        self, shared_state: dict[str, Any], rank_state: dict[str, Any], *, best_name: str | None
    ) -> None:
        """Start the next checkpoint, which becomes the best one if its name is `best_name`.

        The previous save must have been collected, because its staging buffers are reused.
        """
        name = self.get_next_name(shared_state["step"])
        self._next_number, self.saved_step = self._next_number + 1, shared_state["step"]
        shared_state = self._remove_frozen_weights(shared_state)
        with self._communicator.propagate_errors():
            staged = self._stager.stage(shared_state, rank_state)
        future: Future[str] = Future()
        if not self._in_background:
            future.set_result(self._write_checkpoint(name, staged, best_name))
            self._pending_save = future
            return

        def write_checkpoint() -> None:
            try:
                future.set_result(self._write_checkpoint(name, staged, best_name))
            except BaseException as error:
                future.set_exception(error)

        self._pending_save = future
        # A daemon thread, so that a second Ctrl-C does not wait for it.
        threading.Thread(target=write_checkpoint, name="checkpoint", daemon=True).start()

    @property
    def has_pending_save(self) -> bool:
        """Whether a save has not been collected yet."""
        return self._pending_save is not None

    def has_finished(self) -> bool:
        """Return whether `collect` would return without waiting on any rank."""
        return not self._communicator.all_reduce_any(
            self._pending_save is not None and not self._pending_save.done()
        )

    def collect(self) -> Path | str:
        """Wait for the pending save, and return the checkpoint's path or raise the save's error."""
        if self._pending_save is not None:
            self._newest_name, self._pending_save = self._pending_save.result(), None
        return self.store.get_location(self._newest_name or "")

    def close(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Wait for a pending save, also after an error, except after `KeyboardInterrupt`."""
        if self.frozen is not None:
            self.frozen.close()
        if self._pending_save is not None and error_type is not KeyboardInterrupt:
            with suppress(Exception):
                self._pending_save.result()

    def publish_newest(self, weights: Any, *, may_differ: bool) -> None:
        """Make the newest checkpoint the best. If `may_differ`, add `weights` to it."""
        name, communicator, store = self._newest_name or "", self._communicator, self.store
        scored = self._remove_frozen_weights({"model": weights})["model"]
        with communicator.propagate_errors():
            staged = Stager(communicator.rank, always_copy=False).stage({"scored": scored}, {})
        if may_differ and staged.writer_ranks:
            staged.shared["scored_shards"] = self._write_shards(
                name, "scored", staged, communicator
            )
        with communicator.propagate_errors(), ExitStack() as cleanup:
            if communicator.is_rank_zero:
                store.require_claim()
                if may_differ:
                    store.write(name, read_archive(store, name, cleanup, mmap=True) | staged.shared)
                    store.link(name, LAST)
                store.publish_best(name, None if staged.writer_ranks else staged.shared["scored"])

    def _remove_frozen_weights(self, state: dict[str, Any]) -> dict[str, Any]:
        return remove_frozen_weights(
            state, self.frozen.find_unchanged(state) if self.frozen else {}
        )

    def _write_checkpoint(self, name: str, staged: StagedState, best_name: str | None) -> str:
        communicator, store = self._write_communicator, self.store
        shards = (
            self._write_shards(name, "rank", staged, communicator) if staged.writer_ranks else None
        )
        rank_states = gather_rank_states(staged.rank_state, communicator)
        with communicator.propagate_errors():
            if communicator.is_rank_zero:
                # The log files precede the commit, because the loggers' states refer to them.
                for mirror in self._mirrors:
                    store.require_claim()
                    mirror.upload()
                checkpoint = {"format": FORMAT_VERSION, **staged.shared}
                checkpoint |= {"ranks": rank_states, "shards": shards}
                store.commit(name, checkpoint)
                if name == best_name:
                    store.publish_best(name, None if shards else get_scored_weights(checkpoint))
                retained = checkpoint["retained_best_files"]
                store.prune(self._keep_count, newest=name, best=best_name, retained=retained)
        return name

    def _write_shards(
        self, name: str, prefix: str, staged: StagedState, communicator: Communicator
    ) -> dict[str, Any]:
        """Write each rank's shards to its own file, and return the description of those files."""
        checkpoint_id = f"{self._writer_id}/{name}"
        with communicator.propagate_errors():
            if communicator.is_rank_zero:
                self.store.require_claim()
        with communicator.propagate_errors():
            if staged.shards:
                content = {"id": checkpoint_id, "rank": communicator.rank, "tensors": staged.shards}
                self.store.write(format_shard_name(name, prefix, communicator.rank), content)
        writer_ranks = sorted(staged.writer_ranks)
        return {"checkpoint": name, "part": prefix, "id": checkpoint_id, "ranks": writer_ranks}
