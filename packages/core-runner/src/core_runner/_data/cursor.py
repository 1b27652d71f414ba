"""Fetch the batches of one loader, and save and restore its position in a pass."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch

from core_runner._data.introspection import get_exact_length
from core_runner._data.iterator_factory import (
    IteratorFactory,
    convert_replay_errors,
    create_resume_error,
)
from core_runner._distributed.collectives import Communicator
from core_runner._replay import introspection
from core_runner._replay.checksums import compute_checksum
from core_runner._replay.generators import Generators, get_global_generators
from core_runner._utils import rng
from core_runner._utils.checks import is_training_loader
from core_runner._utils.errors import RESTART_HINT, CheckpointError


class _LoaderSnapshot(NamedTuple):
    """The most recently saved state of a loader and of its generators, at batch `position`."""

    loader_state: Any
    generator_states: list[torch.Tensor]
    position: int


class LoaderCursor:
    """The position in one loader. The loader is not opened until a batch is fetched.

    Attributes:
        is_open: Whether a pass has begun and not ended.
        is_exhausted: Whether this rank's loader has run out in the open pass.
        is_requested: Whether the pass is an evaluation that a callback requested.
        position: The number of batches fetched in the pass.
        length: The number of batches in the pass, if it is known exactly.
        module_modes: The `training` flag of each module after the pass's start hooks.
        rng_state: The global RNG state of an interrupted evaluation.
    """

    def __init__(
        self,
        name: str,
        loader: Any,
        seed: int,
        communicator: Communicator,
        device: torch.device,
        *,
        is_checkpointed: bool,
    ) -> None:
        self.name, self.loader, self.is_training = name, loader, is_training_loader(name)
        self.is_open = self.is_exhausted = self.is_requested = False
        self.epoch = self.position = 0
        self.length: int | None = None
        self.module_modes: list[bool] = []
        self.rng_state: rng.State | None = None

        self._seed_parts = (seed, communicator.rank, name)
        self._world_size = communicator.world_size
        self._device, self._is_checkpointed = device, is_checkpointed
        self._factory = IteratorFactory(name, loader, device, is_checkpointed=is_checkpointed)
        self._stateful_loader = self._factory.stateful_loader
        can_reshard = communicator.world_size > 1 and hasattr(loader, "load_sharded_state")
        self._saves_final_state = is_checkpointed and can_reshard
        self._final_state: Any = None  # The loader's state just before it was exhausted.
        self._batches: Iterator[Any] | None = None
        # Calling `state_dict` can start a loader, so `_loaded_state` is reported until it starts.
        self._is_started = False
        self._loaded_state: Any = None
        self._skip_count = 0  # The number of batches from `_loaded_state` to `position`.

        # What `rollback_fetch` restores.
        self._snapshot = _LoaderSnapshot(None, [], 0)
        self._before_fetch: tuple[int, bool, rng.State] = (0, False, {})
        self._tracked_generators: Generators = {}  # The global ones, if a fetch may draw from them.

    def begin_pass(self, epoch: int, *, is_requested: bool) -> None:
        self.is_open, self.is_exhausted, self.is_requested = True, False, is_requested
        self.epoch, self.position, self.length = epoch, 0, get_exact_length(self.loader)

    def verify_history(self) -> None:
        """Raise if a resume between passes has lost dataset state. Later calls do nothing."""
        if self._factory.replayable is not None:
            with convert_replay_errors():
                self._factory.replayable.verify_history()

    def end_pass(self) -> None:
        self.is_open = False
        self._close_iterator()
        initial_states, self._factory.initial_rng_states = self._factory.initial_rng_states, {}
        if initial_states and not self.is_training:  # A training loader may share the generator.
            self._factory.set_generator_states(initial_states["own"])

    def _close_iterator(self) -> None:
        self._batches = None
        self._factory.close_iterator()

    def close(self) -> None:
        """Shut down the workers and threads that this cursor has started."""
        self._close_iterator()
        if self._factory.replayable is not None:
            self._factory.replayable.close()
        combined = introspection.find_combined_loader(self.loader)
        if combined is not None and (self.is_exhausted or not self.is_open):
            combined.reset()  # With `num_batches`, its children stay open between passes.

    def fetch_batches(self, count: int) -> list[Any]:
        """Return the next `count` batches, or fewer at the end of the pass."""
        if self._batches is None and self._is_checkpointed and not self.is_exhausted:
            may_draw = not introspection.is_self_seeded(self.loader)
            self._tracked_generators = get_global_generators(self._device) if may_draw else {}
        rng_state = self._get_tracked_rng_state() if self._tracked_generators else {}
        self._before_fetch = (self.position, self.is_exhausted, rng_state)
        if self.is_exhausted:
            return []
        if self._batches is None:
            self._batches = (
                self._iterate_saving_final_state()
                if self._saves_final_state
                else self._open_iterator()
            )
        batches = list(islice(self._batches, count))
        if rng_state and self.position == count:
            self._untrack_unused_generators(rng_state)
        self.position += len(batches)
        self.is_exhausted = len(batches) < count
        return batches

    def _get_tracked_rng_state(self) -> rng.State:
        return {name: generator.get_state() for name, generator in self._tracked_generators.items()}

    def _untrack_unused_generators(self, previous_state: rng.State) -> None:
        """Stop reading RNG states if the second fetch drew nothing.

        Most loaders draw for every batch after the first, or for none. A wrapper may do either.
        """
        if introspection.get_wrapped_loaders(self.loader):
            return
        if compute_checksum(previous_state) == compute_checksum(self._get_tracked_rng_state()):
            self._tracked_generators = {}

    def rollback_fetch(self) -> bool:
        """Reset the state to before the latest `fetch_batches`. No further fetch is allowed.

        A loader that has raised is not asked for its state. The latest snapshot replaces it, and a
        resume reads forward from there.

        Returns:
            `False` if there is no snapshot at or before that position.
        """
        position, was_exhausted, rng_state = self._before_fetch
        if not was_exhausted:
            rng.set_state(rng_state, self._device)
            self._factory.set_generator_states(self._snapshot.generator_states)
            self.position, self.is_exhausted, self._is_started = position, False, False
            self._loaded_state = self._snapshot.loader_state
            self._skip_count = position - self._snapshot.position
        return self._skip_count >= 0

    def _take_snapshot(self, loader_state: Any) -> None:
        self._snapshot = _LoaderSnapshot(
            copy.deepcopy(loader_state),
            self._factory.get_generator_states(),
            self.position - self._skip_count,
        )

    def has_reached_end(self) -> bool:
        """Return whether the pass is known to have no batch left, without consuming one."""
        if self.position == self.length and self.fetch_batches(1):
            raise ValueError(
                f"loader {self.name!r} yielded more batches than its len, {self.length}"
            )
        return self.is_exhausted

    def _open_iterator(self) -> Iterator[Any]:
        if self._is_checkpointed:
            self._take_snapshot(self._get_loader_state())
        introspection.set_epoch(self._stateful_loader, self.epoch)
        skip_count, self._skip_count = self._skip_count, 0
        self._is_started, self._loaded_state = True, None
        if self.position:
            return self._factory.reopen_pass(self.position, skip_count)
        return self._factory.open_pass(rng.derive_seed(*self._seed_parts, self.epoch))

    def _iterate_saving_final_state(self) -> Iterator[Any]:
        """Yield the batches, and save the loader's state before each `next` that may exhaust it.

        Resharding needs that state: an exhausted loader's state refers to the next epoch, which
        other ranks have not reached.
        """
        batches, position, sentinel = self._open_iterator(), self.position, object()
        while True:
            if self.length is None or position >= self.length:
                self._final_state = self.loader.state_dict()
            if (batch := next(batches, sentinel)) is sentinel:
                return
            position += 1
            yield batch

    def _get_loader_state(self) -> Any:
        # The state of a loader with `fingerprint` identifies its data. A resume must use the same
        # data even if no pass has begun, as for validation during the first epoch.
        identifies_data = self._loaded_state is None and hasattr(
            self._stateful_loader, "fingerprint"
        )
        if self._is_started or identifies_data:
            return self._stateful_loader.state_dict()
        return self._loaded_state

    def state_dict(self) -> dict[str, Any]:
        loader_state = self._get_loader_state()
        if self._batches is not None:
            self._take_snapshot(loader_state)
        return {
            "data": introspection.describe_loader(self.loader, is_mid_pass=self.is_open),
            "open": self.is_open,
            "exhausted": self.is_exhausted,
            "requested": self.is_requested,
            "epoch": self.epoch,
            "position": self.position,
            "length": self.length,
            "modes": self.module_modes if self.is_open else [],
            "generators": self.rng_state,
            "opening": self._factory.initial_rng_states,
            "loader": loader_state,
            "skip": self._skip_count,
            "own": self._factory.get_generator_states(),
            "rest": self._final_state if self.is_open and self.is_exhausted else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_position(state)
        self._require_same_properties(state["data"])
        self.rng_state, self._factory.initial_rng_states = state["generators"], state["opening"]
        self._loaded_state, self._final_state = state["loader"], state["rest"]
        self._skip_count = state.get("skip", 0)
        if "skip" not in state and self._loaded_state is None:
            self._loaded_state = self._factory.convert_format_1(state)
        if self._loaded_state is not None:
            try:
                self._stateful_loader.load_state_dict(self._loaded_state)
                if self._factory.replayable is not None:
                    self._factory.replayable.require_restored_datasets()
            except ValueError as error:
                raise create_resume_error(self.name, error) from error
        # A combined loader restores its children's generators itself, by child name.
        if introspection.find_combined_loader(self.loader) is None:
            self._factory.set_generator_states(state["own"])
        if self.is_exhausted or not self.is_open or self._skip_count == self.position:
            self._factory.restore_finished_iterators()
        if self.length != get_exact_length(self.loader):
            self.length = None

    def load_sharded_state(self, states: list[dict[str, Any]]) -> None:
        """Continue from the `states` of all ranks of a run with another world size."""
        if states[0]["open"] and not self.is_training:
            return  # An interrupted evaluation restarts.
        self._load_position(states[0])
        self._require_same_properties(
            {key: value for key, value in states[0]["data"].items() if "dataset" in key}
        )
        self.is_exhausted = all(state["exhausted"] for state in states)
        self.position, self.length = max(state["position"] for state in states), None
        is_mid_pass = self.is_open and not self.is_exhausted
        loader_states = [
            state["rest"] if is_mid_pass and state["exhausted"] else state["loader"]
            for state in states
        ]
        if not is_mid_pass and loader_states[0] is None:
            return
        if not is_mid_pass and self._factory.replayable is not None:
            self._factory.replayable.load_dataset_states(loader_states[0])
            self._is_started = True
            return
        try:
            if any(state.get("skip") for state in states):
                raise ValueError(
                    f"it was saved after a loader error; resume once with world_size={len(states)}"
                )
            if not hasattr(self.loader, "load_sharded_state"):
                raise ValueError("it has no load_sharded_state")
            self.loader.load_sharded_state(loader_states)
            self._is_started = True
        except ValueError as error:
            is_map_style = introspection.is_map_style(self.loader)
            if is_mid_pass or not (is_map_style or hasattr(self.loader, "set_epoch")):
                raise CheckpointError(
                    f"cannot reshard loader {self.name!r} from world_size={len(states)} to "
                    f"{self._world_size}: {error}; {RESTART_HINT}"
                ) from error

    def _load_position(self, state: dict[str, Any]) -> None:
        self.is_open, self.is_exhausted = state["open"], state["exhausted"]
        self.is_requested, self.module_modes = state["requested"], state["modes"]
        self.epoch, self.position, self.length = state["epoch"], state["position"], state["length"]

    def _require_same_properties(self, saved: dict[str, Any]) -> None:
        current = introspection.describe_loader(self.loader, is_mid_pass=self.is_open)
        for key, value in saved.items():
            # Format 1 also described a combined loader's children, which it now checks itself.
            if current.get(key, value if " of part " in key else None) != value:
                raise create_resume_error(
                    self.name, f"{key} was {value} and is now {current.get(key)}"
                )
