"""Record the last delivered batch of a `DataLoader`, so that a resume can reload and compare it.

A different batch shows that the dataset depends on state that was not saved, such as a call
counter.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import repeat
from typing import Any

import numpy as np
import torch

from .checksums import compute_fast_checksum
from .generators import GeneratorAdapter, Generators, restore_states, serialize_state


class BatchRecorder:
    """Keeps the checksum of the latest batch, and the RNG states from before it was loaded.

    The checksum is taken on delivery, because the training step may modify the batch in place.

    Args:
        generators: The generators in this process that loading a batch may draw from. Reading their
            states is slow, so only those that the first recorded batch draws from are tracked.
        tracked_names: The `get_tracked_names()` of an earlier pass, which saves detecting them.

    Attributes:
        has_mismatch: Whether a reloaded batch differed from the one given to `expect_batch`.
        first_record: The record of the batch on which the tracked generators were detected.
    """

    def __init__(self, generators: Generators, tracked_names: Collection[str] | None) -> None:
        self.has_mismatch = False
        self.first_record: dict[str, Any] | None = None
        self._generators = generators
        self._tracked_generators: dict[str, GeneratorAdapter] | None = None
        if tracked_names is not None:
            self._tracked_generators = {x: generators[x] for x in tracked_names if x in generators}
        self._expected: Mapping[str, Any] | None = None
        self._checksum: int | None = None
        self._rng_states: dict[str, Any] = {}

    def wrap_iterator(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Return an iterator that records each of `batches`."""
        return map(self._read_next, repeat(batches))

    def expect_batch(self, record: Mapping[str, Any]) -> None:
        """Load the next batch under the RNG states of `record`, and compare their checksums."""
        self._expected, self._tracked_generators = record, None

    def get_tracked_names(self) -> list[str] | None:
        return None if self._tracked_generators is None else list(self._tracked_generators)

    def get_record(self) -> dict[str, Any] | None:
        """Return the stored form of the latest batch's record, or `None` before any batch."""
        if self._checksum is None:
            return None
        return {"checksum": self._checksum, "generators": serialize_state(self._rng_states)}

    def _read_next(self, batches: Iterator[Any]) -> Any:
        if self._tracked_generators is None:
            return self._read_and_detect_draws(batches)
        rng_states = {name: x.get_state() for name, x in self._tracked_generators.items()}
        batch = next(batches)
        self._checksum, self._rng_states = compute_fast_checksum(batch), rng_states
        return batch

    def _read_and_detect_draws(self, batches: Iterator[Any]) -> Any:
        expected, self._expected = self._expected, None
        expected_states = expected["generators"] if expected else {}
        restore_states(self._generators, expected_states)
        rng_states = {name: x.get_state() for name, x in self._generators.items()}
        batch = next(batches)
        self._tracked_generators = {
            name: generator
            for name, generator in self._generators.items()
            if name in expected_states
            or not _is_same_state(rng_states[name], generator.get_state())
        }
        self._checksum = compute_fast_checksum(batch)
        self._rng_states = {name: rng_states[name] for name in self._tracked_generators}
        self.first_record = self.first_record or self.get_record()
        # A batch that draws from a generator whose state was not recorded cannot be reproduced.
        if expected and self._tracked_generators.keys() <= expected_states.keys():
            self.has_mismatch = self._checksum != expected["checksum"]
        return batch


def _is_same_state(left: Any, right: Any) -> bool:
    if isinstance(left, dict):
        return all(_is_same_state(value, right[key]) for key, value in left.items())
    if isinstance(left, torch.Tensor):
        return _is_same_state(left.numpy(), right.numpy())
    if isinstance(left, np.ndarray):
        return bool(left.tobytes() == right.tobytes())
    return bool(left == right)
