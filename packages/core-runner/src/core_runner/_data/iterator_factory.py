"""Create a loader's iterator so that a resume reproduces the random draws made while opening it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Any

import torch

from core_runner._data.introspection import find_loaders_with_workers, get_unsaved_generators
from core_runner._data.sharding import SHARDING_SAMPLER_TYPES
from core_runner._replay import introspection
from core_runner._replay.replayable import ReplayableIterable, ReplayError
from core_runner._replay.workers import reject_duplicate_batches
from core_runner._utils import rng
from core_runner._utils.errors import RESTART_HINT, CheckpointError


def create_resume_error(loader_name: str, reason: object) -> CheckpointError:
    return CheckpointError(f"loader {loader_name!r} cannot continue: {reason}; {RESTART_HINT}")


@contextmanager
def convert_replay_errors() -> Iterator[None]:
    """Raise a `ReplayError` from the block as a `CheckpointError` that names `restart_loaders`."""
    try:
        yield
    except ReplayError as error:
        raise CheckpointError(f"{error}; or {RESTART_HINT}") from error


class IteratorFactory:
    """Opens, reopens and closes the iterator of each pass over one loader.

    Attributes:
        replayable: The wrapper that gives the loader a state, or `None` if it has its own.
        stateful_loader: `replayable` if there is one, or else the loader.
        initial_rng_states: The states of the global generators ("global") and of the loader's
            ("own") when the current pass was opened. Empty if they are unknown.
    """

    def __init__(
        self, name: str, loader: Any, device: torch.device, *, is_checkpointed: bool
    ) -> None:
        self._name, self._loader, self._device = name, loader, device
        self.replayable = None
        if not introspection.is_stateful(loader):
            self.replayable = ReplayableIterable(
                loader,
                f"loader {name!r}",
                device,
                SHARDING_SAMPLER_TYPES,
                records_batches=is_checkpointed,
            )
        self.stateful_loader: Any = loader if self.replayable is None else self.replayable
        self.initial_rng_states: dict[str, Any] = {}
        self._iterator: Any = None
        # The number of draws that these loaders make on opening depends on the process's history.
        self._needs_seed = self.replayable is None or any(
            leaf.persistent_workers for leaf in find_loaders_with_workers(loader)
        )

    def open_pass(self, seed: int) -> Iterator[Any]:
        """Start a new pass. `seed` applies only to a stateful loader or to persistent workers."""
        with rng.preserve_state(self._device) if self._needs_seed else nullcontext():
            if self._needs_seed:
                rng.seed_all(seed, self._device)
            self.initial_rng_states = {
                "own": self.get_generator_states(),
                "global": rng.get_state(self._device),
            }
            batches = self._create_iterator()
            if self.replayable is None:
                batches = reject_duplicate_batches(batches, self._loader, f"loader {self._name!r}")
            first_batches = list(islice(batches, 1))
        return chain(iter(first_batches), batches if first_batches else ())

    def reopen_pass(self, position: int, skip_count: int) -> Iterator[Any]:
        """Continue at `position`. The loaded state is `skip_count` batches before it."""
        generator_states = self.get_generator_states()
        with rng.preserve_state(self._device):
            if self.initial_rng_states:  # They are unknown after a change of world size.
                rng.set_state(self.initial_rng_states["global"], self._device)
                self.set_generator_states(self.initial_rng_states["own"])
            batches = self._create_iterator()
            if skip_count < position:
                self.set_generator_states(generator_states)
            if sum(1 for _ in islice(batches, skip_count)) < skip_count:
                raise create_resume_error(
                    self._name, f"it has fewer than the {position} batches that it had delivered"
                )
        return batches

    def close_iterator(self) -> None:
        iterator, self._iterator = self._iterator, None
        if iterator is not self._loader and hasattr(iterator, "close"):
            iterator.close()

    def _create_iterator(self) -> Iterator[Any]:
        with convert_replay_errors():
            self._iterator = iter(self.stateful_loader)
        return introspection.iterate_remaining(self._iterator)

    def restore_finished_iterators(self) -> None:
        """Make torchdata apply a loaded state now, rather than add draws to the next pass."""
        for leaf in introspection.get_leaf_loaders(self._loader):
            if getattr(leaf, "next_iter_state", None):
                generator_states = self.get_generator_states()
                with rng.preserve_state(self._device):
                    leaf.state_dict()
                self.set_generator_states(generator_states)

    def get_generator_states(self) -> list[torch.Tensor]:
        """Return the states of the generators of the loader and its samplers."""
        return [generator.get_state() for generator in get_unsaved_generators(self._loader)]

    def set_generator_states(self, states: list[torch.Tensor]) -> None:
        """Restore a result of `get_generator_states`."""
        generators = get_unsaved_generators(self._loader)
        if len(generators) == len(states):
            for generator, state in zip(generators, states, strict=True):
                if generator is not torch.default_generator:
                    generator.set_state(state)
        elif introspection.find_combined_loader(self._loader) is None:  # Its children may change.
            raise create_resume_error(self._name, "its torch.Generator was added or removed")

    def convert_format_1(self, saved: dict[str, Any]) -> dict[str, Any] | None:
        """Build the state of `replayable` from a cursor's `saved` state of format 1."""
        initial_states = saved["opening"]
        if self.replayable is None or not (saved["open"] and saved["position"] and initial_states):
            return None
        generators = get_unsaved_generators(self._loader)
        return self.replayable.convert_format_1(
            {"epoch": saved["epoch"], "seed": None, "global at iter": initial_states["global"]},
            saved["position"],
            dict(zip(generators, saved["own"], strict=False)),
            dict(zip(generators, initial_states["own"], strict=False)),
        )
