"""Implement the loader protocol for an iterable without `state_dict`.

The keys of the state are stored in checkpoints:

- "epoch": of the next pass.
- "opening": the `PassRecord` of the unfinished pass, or `None` between passes.
- "position": the index of the next batch.
- "held": the states of the generators among the iterable's attributes.
- "datasets": the states of the stateful map-style datasets.
- "history": the `LoadHistory` that verifies a resume between passes.
- "workers seed": the seed with which persistent workers start.
- "earlier": `(PassRecord, position)` of the abandoned passes over an iterator.

In mid-pass, the state also has:

- "private": the isolated RNG state.
- "first", "indices", "last batch": checksums of the first batch, and of the last delivered batch's
  indices and values. They verify a resume on the same "rank".
- "by timing": whether the loader had `in_order=False`.

Release 0.2 wrote "numbers", the dataset's numeric attributes, and none of "datasets", "history"
and "last batch".
"""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader

from . import generators, introspection
from .dataset_state import capture_dataset_states, read_legacy_counters, restore_dataset_states
from .load_history import LoadHistory, extend_history, has_undeclared_state, mark_datasets_used
from .replay_iterator import PassRecord, ReplayIterator, ReplaySource
from .sampler_override import SamplerOverride

_RNG_HINT = "draw random numbers from the global generators or from a generator attribute"
_STATE_HINT = (
    f"{_RNG_HINT}, and give the dataset state_dict and load_state_dict for any other state, such "
    "as a call counter. An empty state_dict turns this check off"
)
# An attempt to skip loads the first batch and the last delivered one.
_SKIP_LOAD_COUNT = 2


class ReplayError(ValueError):
    """An iterable does not reproduce the batches that it delivered before its state was saved."""


class ReplayableIterable:
    """Adds `state_dict` to `iterable`. A resume reopens the pass and advances to its position.

    A map-style `DataLoader` skips the indices of earlier batches. Any other iterable is replayed.

    Args:
        iterable: Any iterable without `state_dict`.
        name: Identifies the iterable in error messages.
        device: The device whose generator the iterable may draw from. The default is the
            accelerator in use.
        fixed_order_samplers: Sampler types besides torch's that draw nothing after the first index.
        records_batches: `False` avoids a checksum per batch if no state will be saved.

    Attributes:
        seed: The seed of the next pass's isolated RNG state. With `None`, the pass draws its order
            from the global generators, as in a handwritten loop.
        consumed_count: The number of batches already read from a one-shot iterator.
    """

    def __init__(
        self,
        iterable: Any,
        name: str,
        device: torch.device | None = None,
        fixed_order_samplers: tuple[type, ...] = (),
        *,
        records_batches: bool = True,
    ) -> None:
        self.seed: int | None = None
        self.consumed_count = 0
        self._source = ReplaySource(iterable, name, fixed_order_samplers, records_batches)
        self._device = device
        self._next_epoch = self._start_position = 0  # A loaded pass takes precedence.
        self._iterator: ReplayIterator | None = None  # The latest, until another pass is selected.
        self._loaded_pass: Mapping[str, Any] | None = None  # The state that `iter` resumes from.
        self._worker_seed: int | None = None
        self._is_opened = False  # Whether this process, or the one that saved, has opened a pass.
        self._has_lost_worker_state = False
        self._history: LoadHistory = {}  # Excludes the batches of `_iterator`.
        self._is_history_verified = True
        # `iter` on a user-defined iterator may either continue it or restart it. Replaying the
        # abandoned passes is correct in both cases.
        self._abandoned_passes: list[tuple[PassRecord, int]] = []
        self._passes_to_replay: list[tuple[PassRecord, int]] = []  # Read by another process.

    def set_epoch(self, epoch: int) -> None:
        if self._loaded_pass is None or self._loaded_pass["opening"]["epoch"] != epoch:
            self.seek(self._start_position)
        self._next_epoch = epoch

    def seek(self, position: int) -> None:
        """Abandon the current pass, and make the next one start at batch `position`."""
        iterable = self._source.iterable
        if isinstance(iterable, Iterator) and not introspection.is_one_shot(iterable):
            state = self.state_dict()
            current = [] if state["opening"] is None else [(state["opening"], state["position"])]
            self._abandoned_passes = state["earlier"] + current
            self._passes_to_replay += [] if self._loaded_pass is None else current
        if self._iterator is not None and self._iterator.recorder is not None:
            names = self._iterator.recorder.get_tracked_names()
            self._source = self._source._replace(tracked_generator_names=names)
        self._history = extend_history(self._history, self._source, self._iterator)
        self._iterator, self._loaded_pass, self._start_position = None, None, position

    def require_restored_datasets(self) -> None:
        """Raise if the loaded state has dataset states that cannot be restored."""
        if self._has_lost_worker_state:
            raise ReplayError(
                f"the dataset of {self._source.name} has a state_dict, but its copies in "
                "persistent workers cannot be restored; pass persistent_workers=False, or use "
                "torchdata's StatefulDataLoader"
            )

    def verify_history(self) -> None:
        """Raise if a state loaded between passes lacks state that the dataset depends on."""
        if self._is_history_verified or self._loaded_pass is not None:
            return
        if has_undeclared_state(self._history, self._source, self._get_device()):
            raise ReplayError(
                f"{self._source.name} reproduces its first batch but not its last delivered one, "
                f"so the resume would not be exact. If its data is unchanged, {_STATE_HINT}"
            )
        self._is_history_verified = True

    def __iter__(self) -> ReplayIterator:
        self.require_restored_datasets()
        self.verify_history()
        mark_datasets_used(self._source.iterable)
        if self._loaded_pass is None and self._iterator is not None:
            self.seek(0)
        self._update_sampler_override()
        loaded_pass, self._loaded_pass = self._loaded_pass, None
        start_position, self._start_position = self._start_position, 0
        while self._passes_to_replay:
            record, position = self._passes_to_replay.pop(0)
            with suppress(ReplayError):  # The iterator is one that `iter` restarts.
                self._resume_pass({"opening": record, "position": position})
        if loaded_pass is not None:
            iterator = self._resume_pass(loaded_pass)
        else:
            record = {"epoch": self._next_epoch, "seed": self.seed, "seeds_workers": True}
            can_skip = start_position > 1 and self._source.can_skip_indices(record)
            iterator = self._open_at(record, start_position, start_position - 1 if can_skip else 1)
        self._iterator, self._next_epoch = iterator, iterator.record["epoch"] + 1
        self._is_opened = self._is_history_verified = True
        return iterator

    def _update_sampler_override(self) -> None:
        """Follow the current leaf loader, which a wrapper may have replaced since the last pass."""
        leaf, *others = introspection.get_leaf_loaders(self._source.iterable)
        override = self._source.sampler_override
        if override is None or override.loader is not leaf:
            is_supported = (
                not others
                and getattr(type(leaf), "__iter__", None) is DataLoader.__iter__
                and (introspection.is_map_style(leaf) or leaf.persistent_workers)
            )
            override = SamplerOverride(leaf) if is_supported else None
            self._source = self._source._replace(sampler_override=override)

    def _resume_pass(self, state: Mapping[str, Any]) -> ReplayIterator:
        """Advance to the position in `state`, and leave generators and datasets as they were."""
        source, loader = self._source, self._source.get_map_style_loader()
        if state["position"] and state.get("by timing"):
            raise ReplayError(
                f"{source.name} had in_order=False, so the batches that it delivered depended on "
                "timing, and rows would be lost or repeated. Train with in_order=True"
            )
        rng_states = self._capture_attribute_generators(state)
        dataset_states = capture_dataset_states(loader) if state.get("datasets") else {}
        with generators.preserve_states(self._get_global_generators()):
            iterator = self._open_and_verify(state)
        restore_dataset_states(loader, dataset_states)
        if state.get("private"):
            with iterator.isolated_rng:
                generators.restore_states(iterator.isolated_rng.generators, state["private"])
        generators.restore_states(source.find_attribute_generators(), rng_states)
        return iterator

    def _open_and_verify(self, state: Mapping[str, Any]) -> ReplayIterator:
        """Skip to the position in `state`. If that fails verification, replay, and then raise."""
        record, position = dict(state["opening"]), state["position"]
        loader = self._source.get_map_style_loader()
        has_workers = loader is not None and loader.num_workers > 0
        expected = self._select_expected_checksums(state)
        skip_to = 1
        if self._should_skip(state, has_workers=has_workers):
            iterator = self._open_at(record, position, max(position - 1, 1), expected)
            if self._find_mismatch(iterator, expected) is None:
                return iterator
            if expected.get("first") not in (None, iterator.first_checksum):
                self._require_match(iterator, expected)  # A replay would start the same way.
            is_same_order = expected.get("indices") == self._compute_indices_checksum(iterator)
            self._close_iterator(iterator)
            if is_same_order and not has_workers:
                # The dataset has already served the loads of this attempt. The replay omits as
                # many, so that a dataset which counts calls or reads a stream ends up in step.
                skip_to += _SKIP_LOAD_COUNT
                expected = {**expected, "first": None}
        counters_before = read_legacy_counters(loader, expected.get("numbers") or {})
        iterator = self._open_at(record, position, skip_to, expected)
        self._require_legacy_counters(counters_before, expected.get("numbers") or {})
        self._require_match(iterator, expected)
        return iterator

    def _select_expected_checksums(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the entries of `state` that a resume must reproduce."""
        # A trainer that saves only one rank's state loads it on ranks whose batches differ.
        is_same_rank = state.get("rank") == introspection.get_rank()
        if not is_same_rank or not state["position"] or self.consumed_count:
            return {}
        loader = self._source.get_map_style_loader()
        if loader is not None and (declared := capture_dataset_states(loader)):
            is_restored = state.get("datasets") and not loader.num_workers
            if is_restored or not any(declared.values()):  # The dataset answers for its values.
                return {"indices": state.get("indices")}
        return state

    def _should_skip(self, state: Mapping[str, Any], *, has_workers: bool) -> bool:
        # Without workers, a replay after a failed attempt must still reach the last batch.
        min_position = 1 if has_workers else _SKIP_LOAD_COUNT + 2
        is_verifiable = state.get("indices") is not None and "last batch" in state
        # New workers can rebuild the state of their datasets only by loading the same rows again.
        has_worker_state = has_workers and any((state.get("datasets") or {}).values())
        return (
            state["position"] >= min_position
            and is_verifiable
            and not has_worker_state
            and self._source.can_skip_indices(state["opening"])
        )

    def _open_at(
        self,
        record: PassRecord,
        position: int,
        skip_to: int,
        expected: Mapping[str, Any] | None = None,
    ) -> ReplayIterator:
        """Open a pass, and load its first batch and those from `skip_to` up to `position`."""
        introspection.set_epoch(self._source.iterable, record["epoch"])
        self._start_persistent_workers(record)
        iterator = ReplayIterator(self._source, record, self._get_device(), skip_to)
        iterator.position = self.consumed_count
        iterator.advance_to(position - 1)
        if iterator.recorder is not None and expected and expected.get("last batch"):
            iterator.recorder.expect_batch(expected["last batch"])
        iterator.advance_to(position)
        if iterator.position < position:
            raise ReplayError(
                f"{self._source.name} ended before the {position} batches that it had delivered: "
                f"it has only {iterator.position}; resume on the same data"
            )
        return iterator

    def _find_mismatch(self, iterator: ReplayIterator, expected: Mapping[str, Any]) -> str | None:
        """Return an error message if `iterator` does not reproduce the `expected` checksums."""
        name, leaves = self._source.name, introspection.get_leaf_loaders(self._source.iterable)
        is_first_equal = expected.get("first") in (None, iterator.first_checksum)
        is_last_equal = iterator.recorder is None or not iterator.recorder.has_mismatch
        if expected.get("indices") not in (None, self._compute_indices_checksum(iterator)):
            difference = "has another order"
        elif is_first_equal and is_last_equal:
            return None
        elif not all(map(introspection.is_map_style, leaves)):
            difference = "begins with another batch"
        else:
            return (
                f"{name} loads other values for the same indices than before its state was saved, "
                f"so the resume would not be exact. If its data is unchanged, {_STATE_HINT}"
            )
        return (
            f"{name} {difference} than before its state was saved, so rows would be lost or "
            f"repeated. If its data is unchanged, {_RNG_HINT} and shuffle only copies, or give it "
            "set_epoch or state_dict"
        )

    def _require_match(self, iterator: ReplayIterator, expected: Mapping[str, Any]) -> None:
        if (message := self._find_mismatch(iterator, expected)) is not None:
            self._close_iterator(iterator)
            raise ReplayError(message)

    def _require_legacy_counters(
        self, before_replay: Mapping[str, float], saved: Mapping[str, float]
    ) -> None:
        """Raise if a replay advanced an attribute, but not to the value that release 0.2 saved."""
        for path, value in read_legacy_counters(self._source.get_map_style_loader(), saved).items():
            if repr(value) not in (repr(before_replay.get(path, value)), repr(saved[path])):
                raise ReplayError(
                    f"{path} of {self._source.name} was {saved[path]} when release 0.2 saved it in "
                    f"mid-pass, and is {value} after replaying the pass. This release restores "
                    "only a dataset's state_dict: finish the epoch with release 0.2"
                )

    def _start_persistent_workers(self, record: PassRecord) -> None:
        """Start persistent workers with an empty pass, so that all real passes open alike.

        The `iter` that starts workers draws once more than later ones, which changes the order.
        """
        override = self._source.sampler_override
        for leaf in introspection.get_leaf_loaders(self._source.iterable):
            if not (isinstance(leaf, DataLoader) and leaf.persistent_workers):
                continue
            running = (
                vars(leaf).get("_iterator") if override is None else override.persistent_iterator
            )
            is_seeded = override is not None and record["seeds_workers"]
            if running is None and (is_seeded or introspection.is_map_style(leaf)):
                attribute_generators = self._source.find_attribute_generators()
                with (
                    generators.preserve_states(
                        {**self._get_global_generators(), **attribute_generators}
                    ),
                    nullcontext() if override is None else override.install(None),
                ):
                    self._seed_worker_generator(leaf.generator, record)
                    iter(leaf)

    def _seed_worker_generator(self, generator: torch.Generator | None, record: PassRecord) -> None:
        """Seed the generator of the workers' seeds, independently of the first epoch to be run."""
        if generator is not None and generator is not torch.default_generator:
            generator.manual_seed(generator.initial_seed())  # Ranks may share it to shard a stream.
            return
        if self._worker_seed is None:
            self._worker_seed = generators.derive_seed(record["seed"] or torch.initial_seed())
        torch.default_generator.manual_seed(self._worker_seed)

    def _get_device(self) -> torch.device | None:
        return self._device or generators.get_initialized_accelerator()

    def _get_global_generators(self) -> generators.Generators:
        return generators.get_global_generators(self._get_device())

    def _capture_attribute_generators(self, loaded: Mapping[str, Any]) -> generators.States:
        """Return their states, and the `loaded` ones of generators that do not exist yet."""
        current = generators.capture_states(self._source.find_attribute_generators())
        return {**loaded.get("held", {}), **current}

    def _compute_indices_checksum(self, iterator: ReplayIterator) -> int | None:
        override = self._source.sampler_override
        if override is None or not self._source.can_skip_indices(iterator.record):
            return None
        return override.compute_indices_checksum(iterator.position - 1)

    def state_dict(self) -> dict[str, Any]:
        """Return the position, with the keys that the module's docstring lists."""
        iterator = self._iterator
        is_finished = iterator is not None and iterator.is_finished
        state: dict[str, Any] = {
            "epoch": self._next_epoch,
            "opening": None,
            "position": self._start_position,
            "workers seed": self._worker_seed,
            "earlier": [] if is_finished else list(self._abandoned_passes),
        }
        if self._loaded_pass is not None:
            state |= self._loaded_pass
        elif iterator is not None and not is_finished:
            with iterator.isolated_rng:
                isolated_states = generators.capture_states(iterator.isolated_rng.generators)
            state |= {
                "opening": dict(iterator.record),
                "position": iterator.position,
                "private": isolated_states,
                "first": iterator.first_checksum,
                "indices": self._compute_indices_checksum(iterator),
                "last batch": iterator.recorder and iterator.recorder.get_record(),
                "rank": introspection.get_rank(),
                "by timing": introspection.is_ordered_by_timing(self._source.iterable),
            }
        if self._is_opened and self._loaded_pass is None:
            state["datasets"] = capture_dataset_states(self._source.get_map_style_loader())
        state["history"] = extend_history(self._history, self._source, iterator)
        return state | {"held": self._capture_attribute_generators(state)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._next_epoch, self._worker_seed = state["epoch"], state["workers seed"]
        self._loaded_pass = None if state["opening"] is None else dict(state)
        self._start_position = state["position"] if state["opening"] is None else 0
        self._abandoned_passes = list(state["earlier"])
        self._passes_to_replay = list(state["earlier"]) if self._iterator is None else []
        self._iterator = None
        self._history, self._is_history_verified = state.get("history", {}), False
        self.load_dataset_states(state)
        generators.restore_states(self._source.find_attribute_generators(), state["held"])

    def load_dataset_states(self, state: Mapping[str, Any]) -> None:
        """Restore only the stateful datasets from `state`, which may be another rank's."""
        self._is_opened = "datasets" in state
        loader, dataset_states = self._source.get_map_style_loader(), state.get("datasets") or {}
        restore_dataset_states(loader, dataset_states)
        is_persistent = loader is not None and loader.persistent_workers
        self._has_lost_worker_state = is_persistent and any(dataset_states.values())

    def convert_format_1(
        self,
        record: PassRecord | None,
        position: int,
        *rng_states: Mapping[torch.Generator, Any],
    ) -> dict[str, Any]:
        """Build a state from the values that format 1 stored.

        Args:
            record: The inputs of the unfinished pass, or `None` between passes.
            position: The index of the next batch.
            rng_states: The states of the loaders' generators at `position`, then before `iter`, and
                then before the first `next`.
        """
        objects = self._source.find_generator_objects()
        current, *recorded = (
            {path: states[source] for path, source in objects.items() if source in states}
            for states in rng_states
        )
        state = self.state_dict() | {"opening": None, "position": 0, "held": current}
        if record is None:
            return state
        record = record | dict(zip(("held at iter", "held at next"), recorded, strict=False))
        record["seeds_workers"] = False
        return state | {"opening": record, "position": position, "indices": None, "rank": None}

    def close(self) -> None:
        """Shut down all workers, and keep the position."""
        self._close_iterator(self._iterator)

    def _close_iterator(self, iterator: ReplayIterator | None) -> None:
        if iterator is not None:
            iterator.close()
        if self._source.sampler_override is not None:
            self._source.sampler_override.persistent_iterator = None
