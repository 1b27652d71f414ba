"""One pass over a plain iterable, opened in such a way that it can be opened so again.

A stock `DataLoader` draws its order when it is opened and asked for its first batch, so the random
state of those two moments is recorded. Anything else may draw for any batch, as a shuffle buffer
does. A replay runs no steps between batches, so such an iterable gets a random state of its own.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import torch

from . import generators, introspection
from .checksums import compute_checksum
from .generators import Generators
from .isolated_rng import PrivateState
from .sampler_override import Jump, Plan, Tasks
from .workers import refusing_copies

# What it takes to open a pass in the same way again. It is stored, so it is a plain dict:
#   "epoch"
#   "seed": of a private random state, or None if the pass draws from the global one
#   "seeds_workers": False only in a pass that was begun under format 1
# The first reading adds the states that later ones rewind to:
#   "global at iter": the global generators', if there is no seed
#   "held at iter", "held at next": those of the generators that the iterable holds as attributes
Opening = dict[str, Any]


class Source(NamedTuple):
    """An iterable, and what is known of it.

    Attributes:
        stock: Samplers besides torch's that draw nothing after their first index.
        tasks: What stands in for the sampler, if the iterable is or wraps one `DataLoader`.
    """

    iterable: Any
    name: str
    stock: tuple[type, ...]
    tasks: Tasks | None

    def own_generators(self) -> list[torch.Generator]:
        own = introspection.own_generators(*introspection.get_leaf_loaders(self.iterable))
        return list(dict.fromkeys(own))

    def find_generators(self) -> dict[str, Any]:
        if introspection.is_self_seeded(self.iterable):
            return {}
        own = {f"own {index}": each for index, each in enumerate(self.own_generators())}
        return generators.find_generators(**own, loader=self.iterable)

    def held(self) -> dict[str, generators.Generator]:
        return {path: generators.adapt(each) for path, each in self.find_generators().items()}


class Reading:
    """The batches of one pass. With a `jump`, `take_jump` must come before any of them.

    Attributes:
        position: How many batches have been given.
        first: The first batch's checksum, if all that it may have drawn can be repeated.
        private: The random state under which batches are made.
    """

    def __init__(
        self, source: Source, opening: Opening, device: torch.device | None, jump: Jump | None
    ) -> None:
        self.opening, self.position, self.finished = opening, 0, False
        self.first: int | None = None
        self.private = PrivateState()
        self._source, self._held, self._jump = source, source.held(), jump
        self._globals = generators.get_global_generators(device)

        # A seed means that other loaders are read beside this one, and may share its generator.
        seed, iterable = opening["seed"], source.iterable
        parts = [iterable] if seed is None else introspection.get_leaf_loaders(iterable)
        self._draws_late = not all(map(self._order_is_fixed, parts))
        if seed is None:
            self._record_or_rewind("global at iter", self._globals)
        else:
            only_torch = {"torch": self._globals["torch"]}
            self.private.seed(self._globals if self._draws_late else only_torch, seed)
        self._record_or_rewind("held at iter", self._held)
        with self.private:
            self._plan = None if source.tasks is None else self._plan_for(source.tasks.loader)
            with self._with_tasks():
                self._iterator = iter(iterable)
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "Reading":
        return self

    def __next__(self) -> Any:
        try:
            batch = self._take_first() if self._batches is None else next(self._batches)
        except StopIteration:
            self.finished = True
            raise
        self.position += 1
        return batch

    def take_jump(self) -> bool:
        """Read the first batch and its probes. False if those differ from one another."""
        assert self._source.tasks is not None
        assert self._jump is not None
        loader, sums = self._source.tasks.loader, set()
        drawn_from = self._globals.copy()
        if not loader.num_workers:
            drawn_from |= generators.held_by(dataset=loader.dataset, collate_fn=loader.collate_fn)
        if list(islice(self, 1)):
            for _ in range(self._jump.probes):
                with self.private, generators.preserve_states(drawn_from):
                    generators.seed_each(drawn_from, 0)
                    sums.add(compute_checksum(next(self._iterator)))
            self.position = self._jump.to
        return len(sums) <= 1

    def close(self) -> None:
        """Let go of the iterable's iterator, and with it of any workers."""
        iterator, self._iterator, self._batches = self._iterator, iter(()), iter(())
        if iterator is not self._source.iterable and hasattr(iterator, "close"):
            iterator.close()

    def _take_first(self) -> Any:
        """The first batch, which also settles the random state that later ones are made under."""
        iterable, epoch, seed = self._source.iterable, self.opening["epoch"], self.opening["seed"]
        leaf = introspection.get_leaf_loaders(iterable)[0]
        batches = refusing_copies(introspection.items_of(self._iterator), leaf, self._source.name)
        if not self.position:  # Else it is an iterator that has been read from before.
            self._record_or_rewind("held at next", self._held)
        with self.private, self._with_tasks(for_first_batch=True):
            first = next(batches)
        if not self.position and (seed is None or self._draws_late):
            self.first = compute_checksum(first)
        if not self._draws_late or type(self._iterator) in introspection.INERT_ITERATORS:
            self.private, self._batches = PrivateState(), batches
            return first
        if seed is None:
            self.private.fork(self._globals, epoch)
        else:
            self.private.fork_own(self._source.own_generators(), epoch)
        self._batches = self.private.items_of(batches)
        return first

    def _order_is_fixed(self, loader: Any) -> bool:
        shared = self.opening["seed"] is not None
        return introspection.order_is_fixed(loader, shared=shared, stock=self._source.stock)

    def _plan_for(self, loader: Any) -> Plan:
        epoch, seed = self.opening["epoch"], None
        if self.opening["seeds_workers"]:
            # From the generator that torch seeds workers from. A later pass over persistent
            # workers may leave that where it was, so the epoch sets those passes apart.
            origin = compute_checksum((loader.generator or torch.default_generator).get_state())
            seed = generators.derive_seed(origin, loader.persistent_workers and epoch)
        private = None if self._order_is_fixed(loader) else self._globals
        return Plan(epoch, seed, self._jump, private, forks_own=self.opening["seed"] is not None)

    def _with_tasks(self, *, for_first_batch: bool = False) -> AbstractContextManager[None]:
        tasks = self._source.tasks
        # A wrapper may open its loader only when it is asked for a batch.
        if tasks is None or (for_first_batch and tasks.loader is self._source.iterable):
            return nullcontext()
        return tasks.installed(self._plan)

    def _record_or_rewind(self, moment: str, sources: Generators) -> None:
        if moment in self.opening:
            generators.restore_states(sources, self.opening[moment])
        else:
            self.opening[moment] = generators.capture_states(sources)
