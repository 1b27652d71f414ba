"""The children of a combined loader: how each type is opened, saved and restored."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from loaders_combined._nesting import is_scalar_type
from loaders_combined._replay import generators, introspection
from loaders_combined._replay.isolated_rng import IsolatedRNGState
from loaders_combined._replay.replayable import ReplayableIterable
from loaders_combined._replay.torchdata import save_worker_generators
from loaders_combined._replay.workers import reject_duplicate_batches
from loaders_combined._seeds import derive_seed


class OpenedChild(NamedTuple):
    """The source's `iterator`, which may need closing, and the `batches` to read in its stead."""

    iterator: Any
    batches: Iterator[Any]


def create_child(name: str, source: Any, limit: int | None = None) -> "Child":
    """Wrap the iterable `source` in the class that can resume it."""
    if is_scalar_type(type(source)):
        raise TypeError(
            f"{name} is {source!r}, which is not an iterable of batches; "
            "pass a loader, or a list of batches"
        )
    if type(source) in (list, tuple, range):
        return Child(name, source, limit)
    child_class = StatefulChild if introspection.is_stateful(source) else ReplayedChild
    return child_class(name, source, limit)


class Child:
    """An iterable with its name and limit. This base class resumes a sequence by index.

    Attributes:
        starts_lazily: Whether the source's state describes the previous pass until its first
            `next`.
        consumed_count: The number of batches that closed cursors read from a one-shot source.
        has_failed: Whether the source has raised in the current pass.
        is_mid_cycle: Whether the source was opened and has not been exhausted.
        has_yielded: Whether the source has ever yielded a batch.
    """

    is_stateful = False
    starts_lazily = False

    def __init__(self, name: str, source: Any, limit: int | None) -> None:
        self.name, self.source, self.limit = name, source, limit
        self.is_iterator = isinstance(source, Iterator)
        self.is_one_shot = introspection.is_one_shot(source)
        self.is_self_seeded = introspection.is_self_seeded(source)
        self.consumed_count = 0
        self.has_failed = self.is_mid_cycle = self.has_yielded = False

    @property
    def length(self) -> int | None:
        """The number of batches within the limit, or the limit if the source has no length."""
        length = introspection.get_length(self.source)
        if length is None or self.limit is None:
            return self.limit if length is None else length
        return min(length, self.limit)

    @property
    def can_reshard(self) -> bool:
        return self.is_stateful and hasattr(self.source, "load_sharded_state")

    @property
    def world_size(self) -> int:
        shard = getattr(self.source, "shard", None)
        return int(shard[1]) if isinstance(shard, tuple) else 1

    def get_loader_generators(self) -> list[torch.Generator]:
        return introspection.get_distinct_leaf_generators(self.source)

    def set_epoch(self, epoch: int, *, is_started: bool) -> None:
        """Forward `epoch`, unless that would discard the position of a started source."""
        if self.is_one_shot or not is_started:
            introspection.set_epoch(self.source, epoch)

    def open(self, epoch: int, seed: int, offset: int, *, is_resuming: bool) -> OpenedChild:
        """Start reading at batch `offset`: of the saved cycle if `is_resuming`, or of a new one."""
        return OpenedChild(None, iter(self.source[offset:] if offset else self.source))

    def save_position(self) -> None:
        """Save the source's position, before its iterator is released."""

    def save_final_state(self) -> None:
        """Save the state of the exhausted source, before its next cycle starts."""

    def shut_down_workers(self) -> None:
        """Shut down the workers that outlive an iterator."""

    def state_dict(self, *, is_started: bool) -> dict[str, Any]:
        """Return this child's entry of the state. `is_started`: it was opened in this pass."""
        return {
            "limit": self.limit,
            "stateful": self.is_stateful,
            "length": None if self.is_stateful else introspection.get_length(self.source),
            "data": introspection.describe_loader(self.source, is_mid_pass=is_started),
            "unfinished": self.is_mid_cycle,
            "state": None,
        }

    def load_source_state(self, child_state: dict[str, Any]) -> None:
        """Load the source's own state immediately, so that the source can reject it."""

    def load_state_dict(self, child_state: dict[str, Any]) -> None:
        self.has_failed, self.is_mid_cycle = False, child_state["unfinished"]


class ReplayedChild(Child):
    """A source without `state_dict`, which is reopened and advanced to its position."""

    def __init__(self, name: str, source: Any, limit: int | None) -> None:
        super().__init__(name, source, limit)
        self.replayable = ReplayableIterable(source, name)

    def open(self, epoch: int, seed: int, offset: int, *, is_resuming: bool) -> OpenedChild:
        replayable = self.replayable
        state = replayable.state_dict() if is_resuming else {}
        replayable.seed, replayable.consumed_count = seed, self.consumed_count
        if not state.get("opening"):
            replayable.seek(offset)
        elif state["position"] == offset:
            replayable.load_state_dict(state)
        else:  # Another child's error prevented the delivery of this child's last batch.
            stale_entries = dict.fromkeys(
                ("private", "indices", "last batch", "datasets", "numbers")
            )
            replayable.load_state_dict(state | stale_entries | {"position": offset})
        replayable.set_epoch(epoch)
        iterator = iter(replayable)
        return OpenedChild(iterator, iterator)

    def shut_down_workers(self) -> None:
        self.replayable.close()

    def state_dict(self, *, is_started: bool) -> dict[str, Any]:
        return super().state_dict(is_started=is_started) | {"state": self.replayable.state_dict()}

    def load_state_dict(self, child_state: dict[str, Any]) -> None:
        super().load_state_dict(child_state)
        if child_state["state"] is not None:  # The source may have replaced a list.
            self.replayable.load_state_dict(child_state["state"])


class StatefulChild(Child):
    """A source that resumes through its own `state_dict`."""

    is_stateful = True

    def __init__(self, name: str, source: Any, limit: int | None) -> None:
        super().__init__(name, source, limit)
        self.starts_lazily = inspect.isgeneratorfunction(type(source).__iter__)
        # Calling `state_dict` on a `StatefulDataLoader` starts it, which changes its order.
        self._starts_on_save = any(
            isinstance(leaf, DataLoader) and introspection.is_stateful(leaf)
            for leaf in introspection.get_leaf_loaders(source)
        )
        self._was_opened = False
        self._pending_state: Any = None  # Loaded into the source when it is next opened.
        self._previous_cycle_state: Any = None

    def open(self, epoch: int, seed: int, offset: int, *, is_resuming: bool) -> OpenedChild:
        with save_worker_generators(self.source):
            iterator, batches = self._open_source(epoch, seed, offset, is_resuming=is_resuming)
        if self._starts_on_save and not isinstance(self.source, DataLoader):
            batches = map(self._read_wrapped_batch, repeat(batches))
        return OpenedChild(iterator, batches)

    def _read_wrapped_batch(self, batches: Iterator[Any]) -> Any:
        with save_worker_generators(self.source):  # A wrapper may start workers at any batch.
            return next(batches)

    def _read_source_state(self) -> Any:
        with save_worker_generators(self.source):
            return self.source.state_dict()

    def _open_source(self, epoch: int, seed: int, offset: int, *, is_resuming: bool) -> OpenedChild:
        if self._pending_state is not None:
            with self._preserve_rng_states():
                self._apply_pending_state(is_resuming=is_resuming)
        introspection.set_epoch(self.source, epoch)
        self._was_opened = True
        with self._preserve_rng_states() if is_resuming else nullcontext():
            if self.is_self_seeded or (is_resuming and offset):
                iterator = iter(self.source)
                opened = OpenedChild(iterator, introspection.iterate_remaining(iterator))
            else:
                opened = self._open_with_seed(seed)
        if not is_resuming and offset and not list(islice(opened.batches, offset - 1, offset)):
            raise ValueError(f"{self.name} ended before the {offset} batches that it had delivered")
        return opened

    def _open_with_seed(self, seed: int) -> OpenedChild:
        """Isolate the global generators until the first batch, since the source may shuffle."""
        isolated_rng = IsolatedRNGState()
        device = generators.get_initialized_accelerator()
        isolated_rng.seed(generators.get_global_generators(device), seed)
        with isolated_rng:
            iterator = iter(self.source)
            # The number of draws in `iter` depends on whether a state was loaded.
            torch.default_generator.manual_seed(derive_seed(seed))
        first_batches = islice(isolated_rng.wrap_iterator(iterator), 1)
        batches = chain(first_batches, introspection.iterate_remaining(iterator))
        return OpenedChild(iterator, reject_duplicate_batches(batches, self.source, self.name))

    def _apply_pending_state(self, *, is_resuming: bool) -> None:
        self.source.load_state_dict(self._pending_state)
        self._pending_state = None
        if is_resuming or not self.is_mid_cycle:
            return
        # The state is from an abandoned cycle. An uninterrupted run would start a new cycle now, so
        # make the source discard the loaded position.
        if (combined := introspection.find_combined_loader(self.source)) is not None:
            combined.reset()
            return
        iterator = iter(self.source)
        if self.starts_lazily and introspection.get_length(self.source) is not None:
            next(iterator, None)

    def _preserve_rng_states(self) -> AbstractContextManager[None]:
        if self.is_self_seeded:
            return nullcontext()
        loader_generators = {
            str(index): generators.adapt_generator(generator)
            for index, generator in enumerate(self.get_loader_generators())
        }
        return generators.preserve_states(generators.get_global_generators() | loader_generators)

    def save_position(self) -> None:
        if self._pending_state is None:
            self._pending_state = self._read_source_state()

    def save_final_state(self) -> None:
        if self.can_reshard and self.world_size > 1:  # Only resharding needs it.
            self._previous_cycle_state = self._get_source_state(is_started=True)

    def state_dict(self, *, is_started: bool) -> dict[str, Any]:
        return super().state_dict(is_started=is_started) | {
            "generators": [generator.get_state() for generator in self.get_loader_generators()],
            "state": self._get_source_state(is_started=is_started),
            "former lap": self._previous_cycle_state,
        }

    def _get_source_state(self, *, is_started: bool) -> Any:
        if self._pending_state is not None and (is_started or not self.is_self_seeded):
            return self._pending_state
        return None if self._starts_on_save and not self._was_opened else self._read_source_state()

    def load_source_state(self, child_state: dict[str, Any]) -> None:
        if child_state["state"] is not None and not self._starts_on_save:
            self.source.load_state_dict(child_state["state"])

    def load_state_dict(self, child_state: dict[str, Any]) -> None:
        super().load_state_dict(child_state)
        self._pending_state = child_state["state"]
        self._previous_cycle_state = child_state.get("former lap")
        saved_states = child_state["generators"]
        for generator, saved in zip(self.get_loader_generators(), saved_states, strict=False):
            if generator is not torch.default_generator:
                generator.set_state(saved.cpu())
