"""Opens a checkpoint on all ranks, and adapts its tensors to the layout of the run."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from core_runner._checkpoint import frozen
from core_runner._checkpoint.file_format import Checkpoint, get_scored_weights, open_checkpoint
from core_runner._checkpoint.storage.archive import CorruptCheckpointError
from core_runner._checkpoint.storage.layout import LayoutAdapter
from core_runner._checkpoint.storage.lookup import create_store, find_checkpoints
from core_runner._checkpoint.storage.store import CheckpointStore, parse_sequence_number
from core_runner._checkpoint.storage.trees import Key
from core_runner._distributed.strategy import SingleProcessStrategy
from core_runner._models.models import Models
from core_runner._models.state_dicts import get_state_dict
from core_runner._utils.errors import CheckpointError

# These entries are too large to copy, so `load_state_dict` hooks adapt them tensor by tensor.
_KEYS_ADAPTED_ON_LOAD = ("model", "criterion", "scored", "optimization", "optimizers")


class OpenedCheckpoint(NamedTuple):
    store: CheckpointStore
    name: str
    content: Checkpoint


class CheckpointReader:
    """All ranks must call each method, which raises on all of them or on none.

    Args:
        logdir_store: The store that the run writes to, if it has a `logdir`.
    """

    def __init__(
        self,
        models: Models,
        optimizers: list[Optimizer],
        strategy: SingleProcessStrategy,
        logdir_store: CheckpointStore | None,
    ) -> None:
        self._models, self._optimizers, self._strategy = models, optimizers, strategy
        self._communicator, self._logdir_store = strategy.communicator, logdir_store

    def open_newest_intact(
        self, path: str | os.PathLike[str] | None, cleanup: ExitStack
    ) -> OpenedCheckpoint | None:
        """Open the newest checkpoint at `path` that is intact on every rank.

        If `path` is None, search the `logdir`, and return None if it has no committed checkpoint.
        """
        store, names, may_have_partial_upload = self._list_candidates(path)
        errors: list[str] = []
        for name in names:
            try:
                content = self._open_on_all_ranks(store, name, cleanup)
            except CorruptCheckpointError as error:
                store.corrupt_names.add(name)
                errors.append(str(error))
                continue
            self._warn_about_errors(errors, f"continuing from {name}")
            return OpenedCheckpoint(store, name, content)
        if not errors or (path is None and may_have_partial_upload):
            self._warn_about_errors(errors, "no upload has ever completed, so a new run starts")
            return None
        others = sorted(set(filter(parse_sequence_number, store.list_checkpoints())) - set(names))
        hint = f"resume from one of {others}, or pass the directory"
        raise CheckpointError(f"{'; '.join(errors)}; {hint if others else 'no other is left'}")

    def _list_candidates(
        self, path: str | os.PathLike[str] | None
    ) -> tuple[CheckpointStore, list[str], bool]:
        """List the checkpoints on rank 0 alone, so that all ranks try the same names."""
        communicator, logdir_store = self._communicator, self._logdir_store
        listing: Any = None
        with communicator.propagate_errors():
            if communicator.is_rank_zero:
                if path is None and logdir_store is not None:
                    store, names = logdir_store, logdir_store.list_checkpoints()
                else:
                    store, names = find_checkpoints(path or "")
                listing = store.get_location(), names, store.may_have_partial_upload()
        directory, names, may_have_partial_upload = communicator.broadcast_from_rank_zero(listing)
        if logdir_store is not None and logdir_store.get_location() == directory:
            return logdir_store, names, may_have_partial_upload
        return create_store(directory), names, may_have_partial_upload

    def _open_on_all_ranks(
        self, store: CheckpointStore, name: str, cleanup: ExitStack
    ) -> Checkpoint:
        """Raise `CorruptCheckpointError` on every rank if any rank finds a corrupt file."""
        communicator, corruption = self._communicator, None
        with ExitStack() as attempt:
            # Any error other than corruption takes precedence, and ends the run.
            with communicator.propagate_errors():
                try:
                    mmap = self._strategy.is_sharded
                    content = attempt.enter_context(open_checkpoint(store, name, mmap=mmap))
                    if content["shards"]:
                        content["shards"].verify_files(communicator.rank, communicator.world_size)
                except CorruptCheckpointError as error:
                    corruption = error
            with communicator.propagate_errors():
                if corruption is not None:
                    raise corruption
            cleanup.push(attempt.pop_all())
        return content

    def _warn_about_errors(self, errors: list[str], consequence: str) -> None:
        with self._communicator.propagate_errors():  # A warning filter may raise.
            if errors and self._communicator.is_rank_zero:
                warnings.warn(f"{'; '.join(errors)}; {consequence}", stacklevel=2)

    @contextmanager
    def adapt_to_run(self, opened: OpenedCheckpoint) -> Iterator[Checkpoint]:
        """Yield the content with its frozen weights filled in, and sharded as the run is."""
        content = opened.content
        if content["frozen"]:
            content = frozen.insert_frozen_weights(
                content,
                frozen.get_live_weights(self._models),
                {},
                opened.store.get_location(opened.name),
                "initialize the model with the same base weights as the saved run",
            )
        if not (content["shards"] or self._strategy.is_sharded):
            yield content
            return
        adapter = self._create_adapter(content)
        small_entries = {k: v for k, v in content.items() if k not in _KEYS_ADAPTED_ON_LOAD}
        with adapter.adapt_on_load(self._models.roots, self._optimizers):
            rank_states = content["ranks"].map(adapter.copy_state)
            yield content | adapter.copy_state(small_entries) | {"ranks": rank_states}

    @contextmanager
    def open_scored_weights(
        self, store: CheckpointStore, name: str, frozen_originals: Mapping[Key, torch.Tensor]
    ) -> Iterator[tuple[Any, LayoutAdapter]]:
        """Yield the weights that a best checkpoint was scored with, and their adapter.

        The weights are None on a rank that only replicates rank 0.
        """
        content: Checkpoint = {"shards": None}
        scored_weights = None
        with ExitStack() as cleanup:
            with self._communicator.propagate_errors():
                if self._strategy.has_unique_weights:
                    content = cleanup.enter_context(open_checkpoint(store, name, mmap=True))
            with self._communicator.propagate_errors():
                if self._strategy.has_unique_weights:
                    scored_weights = frozen.insert_frozen_weights(
                        content | {"model": get_scored_weights(content)},
                        frozen.get_live_weights(self._models),
                        frozen_originals,
                        store.get_location(name),
                        "load the base weights, and then read_weights(path) with strict=False",
                    )["model"]
            yield scored_weights, self._create_adapter(content)

    def _create_adapter(self, content: Checkpoint) -> LayoutAdapter:
        models, from_shards = self._models, bool(content["shards"])
        state_dict = get_state_dict(models.model)
        return LayoutAdapter(models.named_parameters(), state_dict, from_shards=from_shards)
