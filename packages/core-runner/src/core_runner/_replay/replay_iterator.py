"""One pass over an iterable without `state_dict`, opened so that it can be reopened identically.

A `DataLoader` with torch's samplers draws its order in `iter` and in the first `next`, so the RNG
states before those two calls are recorded. Any other iterable may draw for any batch, as a shuffle
buffer does. A replay runs no training steps between batches, so such an iterable is read under an
isolated RNG state.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from . import generators, introspection
from .batch_recorder import BatchRecorder
from .checksums import compute_checksum
from .dataset_state import capture_dataset_states, restore_dataset_states
from .generators import Generators
from .isolated_rng import IsolatedRNGState
from .sampler_override import SamplerOverride, SamplingPlan
from .workers import reject_duplicate_batches

# The stored inputs with which a pass was opened:
#   "epoch"
#   "seed": of the isolated RNG state, or None if the pass draws from the global generators
#   "seeds_workers": False only in a pass that began under format 1
# The first `ReplayIterator` of a pass adds the states that later ones restore:
#   "global at iter": of the global generators, if "seed" is None
#   "held at iter", "held at next": of the generators among the iterable's attributes
#   "datasets at iter": of the stateful map-style datasets
PassRecord = dict[str, Any]


class ReplaySource(NamedTuple):
    """An iterable without `state_dict`, and the settings for reading it.

    Attributes:
        name: Identifies the iterable in error messages.
        fixed_order_samplers: Sampler types besides torch's that draw nothing after the first index.
        records_batches: Whether to record the last delivered batch of a map-style `DataLoader`.
        sampler_override: Set if the iterable is, or wraps, one `DataLoader` that supports it.
        tracked_generator_names: The generators that loading drew from in an earlier pass.
    """

    iterable: Any
    name: str
    fixed_order_samplers: tuple[type, ...]
    records_batches: bool
    sampler_override: SamplerOverride | None = None
    tracked_generator_names: list[str] | None = None

    def get_map_style_loader(self) -> DataLoader[Any] | None:
        """Return the only leaf loader if it is a map-style `DataLoader`, or else `None`."""
        leaf, *others = introspection.get_leaf_loaders(self.iterable)
        return leaf if introspection.is_map_style(leaf) and not others else None

    def can_skip_indices(self, record: PassRecord) -> bool:
        """Return whether each batch comes from one list of indices, in the sampler's order."""
        loader = self.get_map_style_loader()
        if loader is None or self.sampler_override is None:
            return False
        is_one_to_one = self.iterable is loader or (
            introspection.get_length(self.iterable) == (introspection.get_length(loader) or -1)
        )
        return bool(record["seeds_workers"]) and is_one_to_one and loader.in_order

    def find_generator_objects(self) -> dict[str, Any]:
        """Return the unwrapped generators among the iterable's attributes, by stored path."""
        if introspection.is_self_seeded(self.iterable):
            return {}
        loader_generators = introspection.get_distinct_leaf_generators(self.iterable)
        roots = {f"own {index}": generator for index, generator in enumerate(loader_generators)}
        return generators.find_generator_objects(**roots, loader=self.iterable)

    def find_attribute_generators(self) -> Generators:
        objects = self.find_generator_objects()
        return {path: generators.adapt_generator(source) for path, source in objects.items()}


class ReplayIterator:
    """An iterator over the batches of one pass.

    Args:
        source: The iterable to open.
        record: The inputs of the pass. The RNG states that it lacks are added to it.
        device: The device whose generator the iterable may draw from.
        skip_to: The index of the batch that follows the first. The first batch is always loaded,
            because that is when a sampler draws its order.

    Attributes:
        position: The index of the next batch.
        first_checksum: The checksum of the first batch, if all of its draws are reproducible.
        isolated_rng: The RNG state under which batches are loaded.
        recorder: Records the batches after the first, if the source can skip indices.
    """

    def __init__(
        self, source: ReplaySource, record: PassRecord, device: torch.device | None, skip_to: int
    ) -> None:
        self.record, self.position, self.is_finished = record, 0, False
        self.first_checksum: int | None = None
        self.isolated_rng = IsolatedRNGState()
        self.recorder: BatchRecorder | None = None
        self._source, self._skip_to = source, skip_to
        self._global_generators = generators.get_global_generators(device)
        self._record_or_restore_datasets()
        self._attribute_generators = source.find_attribute_generators()

        # A seed means that other loaders are read alongside this one, and may share its generator.
        seed, iterable, override = record["seed"], source.iterable, source.sampler_override
        loaders = [iterable] if seed is None else introspection.get_leaf_loaders(iterable)
        self._needs_isolation = not all(map(self._is_order_fixed, loaders))
        if seed is None:
            self._record_or_restore_rng("global at iter", self._global_generators)
        elif self._needs_isolation:
            self.isolated_rng.seed(self._global_generators, seed)
        else:
            self.isolated_rng.seed({"torch": self._global_generators["torch"]}, seed)
        self._record_or_restore_rng("held at iter", self._attribute_generators)
        with self.isolated_rng:
            self._plan = None if override is None else self._create_plan(override.loader)
            with self._override_sampler():
                self._iterator = iter(iterable)
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "ReplayIterator":
        return self

    def __next__(self) -> Any:
        try:
            batch = self._read_first_batch() if self._batches is None else next(self._batches)
        except StopIteration:
            self.is_finished = True
            raise
        self.position += 1
        return batch

    def advance_to(self, position: int) -> None:
        """Discard batches until the next one has index `position`, or the pass ends."""
        while self.position < position and list(islice(self, 1)):
            pass

    def close(self) -> None:
        """Release the underlying iterator, which shuts down its workers."""
        iterator, self._iterator, self._batches = self._iterator, iter(()), iter(())
        if iterator is not self._source.iterable and hasattr(iterator, "close"):
            iterator.close()

    def _read_first_batch(self) -> Any:
        """Read the first batch, and set up the iterator over the remaining ones."""
        source, seed = self._source, self.record["seed"]
        leaf = introspection.get_leaf_loaders(source.iterable)[0]
        batches = introspection.iterate_remaining(self._iterator)
        batches = reject_duplicate_batches(batches, leaf, source.name)
        is_at_start = self.position == 0  # A one-shot iterator may have been read from before.
        if is_at_start:
            self._record_or_restore_rng("held at next", self._attribute_generators)
        with self.isolated_rng, self._override_sampler(is_first_batch=True):
            batch = next(batches)
        if is_at_start and (seed is None or self._needs_isolation):
            self.first_checksum = compute_checksum(batch)
        if source.records_batches and source.can_skip_indices(self.record):
            self.recorder = BatchRecorder(
                self._find_loading_generators(leaf), source.tracked_generator_names
            )
            batches = self.recorder.wrap_iterator(batches)
        self._batches = self._isolate_remaining_batches(batches)
        self.position += self._skip_to - 1
        return batch

    def _find_loading_generators(self, loader: DataLoader[Any]) -> Generators:
        """Return the generators in this process that loading a batch may draw from."""
        if loader.num_workers or not self._attribute_generators:
            return self._global_generators
        roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        return self._global_generators | generators.find_attribute_generators(**roots)

    def _isolate_remaining_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        is_builtin = type(self._iterator) in introspection.BUILTIN_ITERATOR_TYPES
        if is_builtin or not self._needs_isolation:
            self.isolated_rng = IsolatedRNGState()
            return batches
        if self.record["seed"] is None:
            self.isolated_rng.fork_global_generators(self._global_generators, self.record["epoch"])
        else:
            loader_generators = introspection.get_distinct_leaf_generators(self._source.iterable)
            self.isolated_rng.fork_loader_generators(loader_generators, self.record["epoch"])
        return self.isolated_rng.wrap_iterator(batches)

    def _is_order_fixed(self, loader: Any) -> bool:
        return introspection.is_order_fixed(
            loader,
            is_generator_shared=self.record["seed"] is not None,
            fixed_order_samplers=self._source.fixed_order_samplers,
        )

    def _create_plan(self, loader: DataLoader[Any]) -> SamplingPlan:
        epoch, worker_seed = self.record["epoch"], None
        if self.record["seeds_workers"]:
            # torch seeds workers from this generator. A later pass over persistent workers may not
            # advance it, so the epoch distinguishes those passes.
            checksum = compute_checksum((loader.generator or torch.default_generator).get_state())
            worker_seed = generators.derive_seed(checksum, loader.persistent_workers and epoch)
        return SamplingPlan(
            epoch,
            worker_seed,
            self._skip_to,
            generators_to_isolate=None if self._is_order_fixed(loader) else self._global_generators,
            isolates_loader_generators=self.record["seed"] is not None,
        )

    def _override_sampler(self, *, is_first_batch: bool = False) -> AbstractContextManager[None]:
        override = self._source.sampler_override
        # A wrapper may open its loader as late as its first batch.
        if override is None or (is_first_batch and override.loader is self._source.iterable):
            return nullcontext()
        return override.install(self._plan)

    def _record_or_restore_rng(self, key: str, sources: Generators) -> None:
        if key in self.record:
            generators.restore_states(sources, self.record[key])
        else:
            self.record[key] = generators.capture_states(sources)

    def _record_or_restore_datasets(self) -> None:
        loader = self._source.get_map_style_loader()
        if "datasets at iter" in self.record:
            restore_dataset_states(loader, self.record["datasets at iter"])
        else:
            self.record["datasets at iter"] = capture_dataset_states(loader)
