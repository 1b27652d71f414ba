"""`CombinedLoader`: its arguments, and its implementation of the loader protocol."""

import copy
import math
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, get_args

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from loaders_combined import _mixture_changes, _modes, _resharding, _state, _weights
from loaders_combined._arguments import validate_integer, validate_limits, validate_weights
from loaders_combined._child import Child, create_child
from loaders_combined._modes import CombinedBatch, Mode
from loaders_combined._nesting import split_iterables
from loaders_combined._passes import EPOCH_LIMIT, PassIterator, PassTracker
from loaders_combined._replay import introspection
from loaders_combined._replay.load_history import mark_datasets_used
from loaders_combined._samplers import attach_set_epoch
from loaders_combined._seeds import derive_seed

_LENGTH_REDUCTIONS: dict[str, Any] = {
    "min_size": min,
    "max_size_cycle": max,
    "max_size": max,
    "sequential": sum,
    "weighted": sum,
}
_PREFETCH_MESSAGE = (
    "Lightning reads one batch ahead of a CombinedLoader that has no len. Pass "
    "Trainer(limit_train_batches=N), with N at most the batches of an epoch"
)


class CombinedLoader(IterableDataset[CombinedBatch]):
    """Combine several loaders into one, which yields `(batch, batch_idx, dataloader_idx)`.

    Args:
        iterables: One iterable, or any nesting of dicts, lists and tuples of them. A list of
            scalars or of collated batches is one iterable.
        mode: How the children are combined.

            - `min_size`: one batch of each, until the shortest ends.
            - `max_size_cycle`: until the longest ends; shorter ones are reopened.
            - `max_size`: until the longest ends, with `None` for those that have ended.
            - `sequential`: the batches of one child after another.
            - `weighted`: one child's batch at a time, in a seeded order.
        weights: In `weighted`, the relative frequency of each child, nested like `iterables`. The
            default is their lengths. Weight 0 excludes a child.
        num_batches: In `weighted`, the length of a pass. Children cycle to fill their quotas, and
            each pass continues where the previous one stopped. Without it, a pass yields every
            batch once.
        seed: Determines the order of the children in `weighted`.

    Examples:
        >>> loader = CombinedLoader({"a": [1, 2], "b": [5, 6, 7]}, "max_size_cycle")
        >>> len(loader)
        3
        >>> [batch for batch, batch_idx, dataloader_idx in loader]
        [{'a': 1, 'b': 5}, {'a': 2, 'b': 6}, {'a': 1, 'b': 7}]
    """

    _is_resumed = False
    _is_pinning_requested = False
    _is_trainer_prefetching: bool | None = None  # Known once a trainer has set an epoch.

    def __init__(
        self,
        iterables: Any,
        mode: Mode = "min_size",
        *,
        weights: Any = None,
        num_batches: int | None = None,
        seed: int = 0,
    ) -> None:
        if mode not in get_args(Mode):
            raise ValueError(f"unknown mode {mode!r}; choose from {', '.join(get_args(Mode))}")
        if mode != "weighted" and (weights is not None or num_batches is not None):
            raise ValueError(
                f"weights and num_batches have no effect in the mode {mode!r}; "
                "drop them, or pass mode='weighted'"
            )
        self._mode = mode
        self._seed = validate_integer("seed", seed, minimum=None)
        self._num_batches = (
            None if num_batches is None else validate_integer("num_batches", num_batches, 1)
        )
        self._iterables = iterables
        self._nesting, sources = split_iterables(iterables)
        self._weights = None if weights is None else validate_weights(weights, self._nesting)
        uses_default_weights = mode == "weighted" and weights is None
        self._initial_lengths = (
            list(map(introspection.get_length, sources)) if uses_default_weights else []
        )
        children = list(map(create_child, self._nesting.names, sources))
        self._tracker = PassTracker(children, carries_over=num_batches is not None)
        self._iterator: PassIterator | None = None
        self._reported_changes: list[str] = []
        self._is_positioned = False  # Whether it has been given an epoch or a state.

    @property
    def _children(self) -> list[Child]:
        return self._tracker.children

    @property
    def mode(self) -> Mode:
        """How the children are combined."""
        return self._mode

    @property
    def zips_batches(self) -> bool:
        """Whether each item holds one batch of every child, rather than the batch of one child."""
        is_nested = self._children[0].source is not self._iterables
        return is_nested and self._mode in _modes.ZIPPED_MODES

    @property
    def iterables(self) -> Any:
        """The children, nested as they were given."""
        return self._iterables

    @property
    def flattened(self) -> list[Any]:
        """The children as a flat list. Assign a list of the same length to replace them."""
        return [child.source for child in self._children]

    @flattened.setter
    def flattened(self, sources: Sequence[Any]) -> None:
        if len(sources) != len(self._children):
            raise ValueError(
                f"flattened was given {len(sources)} iterables, but the loader has "
                f"{len(self._children)}; pass one for each child"
            )
        children = [
            old if old.source is source else create_child(old.name, source, old.limit)
            for old, source in zip(self._children, sources, strict=True)
        ]
        if children == self._children:
            return
        loaded = self._capture_state() if self._tracker.is_freshly_loaded else None
        self._iterables = self._nesting.unflatten(*sources)
        self._tracker.replace_children(children)
        if self._is_pinning_requested:
            self.request_pinned_memory()
        if loaded is not None:
            self._restore_position(loaded)

    @property
    def sampler(self) -> Any:
        """Each child's `sampler`, or `None`, nested like `iterables`.

        It also has the loader's `set_epoch`, since that is where Lightning looks for one.
        """
        samplers = self._nesting.unflatten(*self._collect_attribute("sampler"))
        is_nested = self._children[0].source is not self._iterables
        return attach_set_epoch(samplers, self._set_epoch_from_trainer, is_nested=is_nested)

    @property
    def batch_sampler(self) -> Any:
        """Each child's `batch_sampler`, or `None`, nested like `iterables`."""
        return self._nesting.unflatten(*self._collect_attribute("batch_sampler"))

    @property
    def shard(self) -> tuple[int, int] | None:
        """The `(rank, world_size)` that all children have in common, else `None`."""
        first, *others = self._collect_attribute("shard")
        return first if isinstance(first, tuple) and all(x == first for x in others) else None

    def _collect_attribute(self, name: str) -> list[Any]:
        return [getattr(child.source, name, None) for child in self._children]

    @property
    def limits(self) -> list[float] | None:
        """The maximum batch count of each child, in flat order, or `None` for no limits.

        Assign one number for all children, a flat list, or numbers nested like `iterables`.
        `math.inf` and `None` mean no limit. A child behaves as if it ended at its limit.
        """
        if all(child.limit is None for child in self._children):
            return None
        return [math.inf if child.limit is None else child.limit for child in self._children]

    @limits.setter
    def limits(self, limits: Any) -> None:
        flat_limits = validate_limits(limits, self._nesting)
        for child, limit in zip(self._children, flat_limits, strict=True):
            child.limit = limit

    def __len__(self) -> int:
        """Return the number of batches in a pass.

        Raises:
            TypeError: If a child has no length and no limit.
        """
        if self._num_batches is not None:
            return self._num_batches
        lengths = {child.name: child.length for child in self._get_active_children()}
        for name, length in lengths.items():
            if length is None:
                raise TypeError(f"{name} has no length, so the combined loader has none")
        return int(_LENGTH_REDUCTIONS[self._mode](lengths.values()))

    def dataset_length(self) -> int:
        """Return the minimum, maximum or sum of the children's dataset lengths, by mode.

        Children whose `dataset` is missing or has no length are skipped, and limits are ignored.

        Raises:
            TypeError: If no child has a dataset with a length.
        """
        length = self._compute_dataset_length()
        if length is None:
            raise TypeError("no child of the combined loader has a dataset with a length")
        return length

    def _compute_dataset_length(self) -> int | None:
        lengths = [
            child.source._compute_dataset_length()
            if isinstance(child.source, CombinedLoader)
            else introspection.get_length(getattr(child.source, "dataset", None))
            for child in self._get_active_children()
        ]
        known = [length for length in lengths if length is not None]
        return _LENGTH_REDUCTIONS[self._mode](known) if known else None

    def _get_active_children(self) -> list[Child]:
        return [x for x in self._children if self._weights is None or self._weights[x.name]]

    def set_epoch(self, epoch: int) -> None:
        """Select the order of the next pass, and forward `epoch` to the children or samplers.

        A position that was just loaded is kept if it belongs to this epoch.
        """
        epoch = validate_integer("epoch", epoch, 0)
        if epoch >= EPOCH_LIMIT:
            raise ValueError(f"epoch is {epoch}; pass an integer below 2**63")
        self._tracker.set_epoch(epoch)
        self._is_positioned = True

    def _set_epoch_from_trainer(self, epoch: int) -> None:
        """Set `epoch` for Lightning, which creates a run's first iterator before this call."""
        iterator = self._iterator
        if self._is_trainer_prefetching is None:
            is_read = iterator is not None and not iterator.is_unread and not iterator.is_finished
            is_prefetching = is_read and introspection.get_length(self) is None
            if is_prefetching and self._is_resumed:
                raise RuntimeError(f"this resume has lost a batch, as {_PREFETCH_MESSAGE}")
            if is_prefetching:
                warnings.warn(f"this run cannot be resumed, as {_PREFETCH_MESSAGE}", stacklevel=2)
            self._is_trainer_prefetching = is_prefetching
        if self._is_trainer_prefetching:
            return  # The pass has already started, so epochs advance automatically.
        if self._num_batches is not None and epoch > 0 and not self._is_positioned:
            self._replay_earlier_epochs(epoch)
        self._is_positioned = True
        if iterator is None or not iterator.is_unread:
            self.set_epoch(epoch)
        elif iterator.epoch != epoch or iterator.is_finished:
            self.set_epoch(epoch)
            iterator.finish()
            iterator.batches = chain.from_iterable([self])

    def _replay_earlier_epochs(self, epoch: int) -> None:
        """Recover the position: Lightning loads no loader state at the end of an epoch."""
        warnings.warn(
            f"the trainer starts this mixture at epoch {epoch} without its state, so the earlier "
            "epochs are read again to find the position. To avoid that, keep the loader's state in "
            "a LightningDataModule",
            stacklevel=3,
        )
        self._tracker.end_pass()
        for earlier in range(epoch):
            self.set_epoch(earlier)
            deque(self, maxlen=0)

    def __iter__(self) -> Iterator[CombinedBatch]:
        """Start the next pass, or continue from a position that was just loaded."""
        if (worker := get_worker_info()) is not None and worker.dataset is self:
            raise RuntimeError(
                "each DataLoader worker would repeat this CombinedLoader's batches, and its state "
                "would be lost with the worker. Loop over the loader itself, or pass num_workers=0"
            )
        self._iterator = None
        weights = self._get_weights() if self._mode == "weighted" else None
        current = self._tracker.start_pass()
        if weights is not None:
            if self._num_batches is not None:
                remaining_count = max(self._num_batches - current.batch_offset, 0)
                weights = weights | _weights.allocate_batches(
                    weights, remaining_count, current.epoch
                )
            current.batches = _modes.interleave_children(
                current.cursors,
                list(weights.values()),
                derive_seed(self._seed, current.epoch),
                current.batch_offset,
                are_counts=self._num_batches is not None,
            )
        elif self._mode == "sequential":
            current.batches = _modes.chain_children(current.cursors)
        else:
            current.batches = _modes.zip_children(
                self._mode, current.cursors, self._nesting.unflatten
            )
        self._iterator = current
        return current

    def __next__(self) -> CombinedBatch:
        """Return the next batch of the latest `iter(loader)`."""
        if self._iterator is not None:
            return next(self._iterator)
        if not self._tracker.has_pending_resume:
            raise RuntimeError("call iter(loader) before next(loader)")
        return next(iter(self))

    def _get_weights(self) -> dict[str, float]:
        weights = self._weights or {
            child.name: _weights.compute_default_weight(child, initial_length)
            for child, initial_length in zip(self._children, self._initial_lengths, strict=True)
        }
        if self._num_batches is not None and not any(weights.values()):
            raise ValueError(f"{', '.join(weights)}: all are empty, so none can fill num_batches")
        return weights

    def state_dict(self) -> dict[str, Any]:
        """Return the position of the next batch, which `torch.load(weights_only=True)` can read."""
        return _state.serialize_state(self._capture_state())

    def _capture_state(self) -> dict[str, Any]:
        _state.require_distinct_sources(self._children)
        progress, current = self._tracker.state_dict(), self._tracker.unfinished_pass
        if current and self._mode in _modes.ZIPPED_MODES:
            _state.roll_back_partial_row(current.cursors, progress["children"])
        return {
            "mode": self._mode,
            "seed": self._seed,
            "num_batches": self._num_batches,
            "weights": self._weights and dict(self._weights),
            **progress,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` continue from `state`. Children are matched by name.

        In the `weighted` mode, the weights, `num_batches` and the set of children may have changed.
        Each child keeps its position, and one warning names the changes.

        Raises:
            ValueError: If the state is for other settings, children or data. It names the
                difference, and the loader keeps its position.
        """
        before, saved = self._capture_state(), _state.deserialize_state(state, self._children)
        _state.validate_state(saved, before, self._children, is_same_rank=True)
        if changes := _mixture_changes.list_changes(saved, before):
            saved = _mixture_changes.apply_changes(saved, before)
        _state.require_reachable_positions(saved, self._tracker.get_consumed_counts())
        with self._roll_back_on_error(before):
            self._load_source_states(saved)
        self._restore_position(saved)
        self._is_resumed = True
        self._warn_of_changes(changes)

    def load_sharded_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Continue from the states of all previous ranks, with any world size.

        This works between passes in every mode, and at any batch with `num_batches`. Otherwise it
        needs a mode that yields every batch once (`sequential`, `max_size` or `weighted`), no
        limits, and `load_sharded_state` on each child that is partly read.

        Args:
            states: The previous ranks' states, in rank order.

        Raises:
            ValueError: If the remainder of the pass cannot be resharded.
        """
        if not states:
            raise ValueError("states is empty; pass the state of every previous rank")
        before, saved = (
            self._capture_state(),
            [_state.deserialize_state(state, self._children) for state in states],
        )
        for state in saved:
            _state.validate_state(state, before, self._children, is_same_rank=False)
        if changes := _mixture_changes.list_changes(saved[0], before):
            saved = [_mixture_changes.apply_changes(state, before) for state in saved]
        with self._roll_back_on_error(before):
            merged = _resharding.reshard_state(saved, before, self._children, changes)
        self._restore_position(merged)
        self._warn_of_changes(changes)

    def _warn_of_changes(self, changes: list[str]) -> None:
        # An outer loader loads a state twice, and every rank loads one.
        is_rank_zero = not (self.shard or (introspection.get_rank(),))[0]
        if changes and changes != self._reported_changes and is_rank_zero:
            self._reported_changes = changes
            warnings.warn(
                f"the mixture has changed since its state was saved: {'; '.join(changes)}. "
                "Otherwise each child continues from its position",
                stacklevel=3,
            )

    @contextmanager
    def _roll_back_on_error(self, before: Mapping[str, Any]) -> Iterator[None]:
        """Restore the state `before` if one child rejects its state after another has loaded."""
        try:
            yield
        except Exception:
            if any(child.is_stateful for child in self._children):
                self._load_source_states(before)
                self._restore_position(before)
            raise

    def _load_source_states(self, state: Mapping[str, Any]) -> None:
        for child in self._children:
            child.load_source_state(state["children"][child.name])

    def _restore_position(self, state: Mapping[str, Any]) -> None:
        self._tracker.load_state_dict(state)
        self._iterator, self._is_positioned = None, True

    def request_pinned_memory(self) -> None:
        """Forward the request to each child that has this method, and to later replacements."""
        self._is_pinning_requested = True
        for source in self.flattened:
            if hasattr(source, "request_pinned_memory"):
                source.request_pinned_memory()

    def reset(self) -> None:
        """Abandon the current pass and shut down all workers. The next `iter` starts a new pass."""
        self._tracker.end_pass()
        self._release_children()

    def close(self) -> None:
        """Shut down all workers and close the children. `state_dict` keeps the position."""
        self._release_children()
        for source in self.flattened:
            # Closing a generator would exhaust it permanently, and it belongs to the user.
            if hasattr(source, "close") and not introspection.is_one_shot(source):
                source.close()

    def _release_children(self) -> None:
        self._iterator = None
        for child, cursor in self._tracker.list_cursors():
            if cursor:
                cursor.suspend()
            child.shut_down_workers()
            _shut_down_workers(child.source)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "iterables": (self._nesting, list(map(_copy_without_workers, self.flattened))),
            "first_lengths": self._initial_lengths,
            "consumed": self._tracker.get_consumed_counts(),
            "state": self.state_dict(),
            "placed": self._is_positioned,
            "is_pinning_requested": self._is_pinning_requested,
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._nesting, sources = pickled["iterables"]
        self._iterables = self._nesting.unflatten(*sources)
        self._initial_lengths, self._reported_changes = pickled["first_lengths"], []
        children = list(map(create_child, self._nesting.names, sources))
        state = _state.deserialize_state(pickled["state"], children)
        self._mode, self._seed = state["mode"], state["seed"]
        self._weights, self._num_batches = state["weights"], state["num_batches"]
        for child in children:
            child.limit = state["children"][child.name]["limit"]
            child.consumed_count = pickled["consumed"].get(child.name, 0)
            mark_datasets_used(child.source)  # The pickle includes their undeclared state.
        self._tracker = PassTracker(children, carries_over=self._num_batches is not None)
        self._restore_position(state)
        self._is_positioned = pickled.get("placed", True)
        self._is_pinning_requested = pickled.get("is_pinning_requested", False)


def _shut_down_workers(source: Any) -> None:
    if isinstance(source, CombinedLoader):
        source._release_children()
        return
    introspection.shut_down_workers(source)
    for inner in introspection.get_wrapped_loaders(source):
        _shut_down_workers(inner)


def _copy_without_workers(source: Any) -> Any:
    """Return `source` in a form that can be pickled while it is being read."""
    if isinstance(source, DataLoader):
        source = copy.copy(source)
        introspection.shut_down_workers(source)
    return source
