"""The tasks that a `DataLoader` hands out: one list of indices for each batch.

Standing in for the sampler lets a resume pass over earlier batches without loading them. For that,
what a worker draws must not depend on what it has loaded before, so each task seeds its worker.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils import data

from .checksums import compute_checksum
from .generators import Generators, derive_seed
from .introspection import is_map_style, items_of, own_generators
from .isolated_rng import PrivateState
from .workers import CallInWorker, seed_batch, seed_stream


class Jump(NamedTuple):
    """A pass that gives its first batch, that batch `probes` more times, and then batch `to` on.

    The first batch is always loaded, since that is when a sampler draws its order. The probes show
    whether loading a batch depends on what was loaded before.
    """

    to: int
    probes: int


class Plan(NamedTuple):
    """One pass's tasks.

    Attributes:
        seed: For the workers. `None` leaves the tasks as the sampler gives them.
        private: The global generators, if the sampler may draw from them after its first index.
        forks_own: Whether it then needs a private state of its own generators too.
    """

    epoch: int
    seed: int | None
    jump: Jump | None
    private: Generators | None
    forks_own: bool


class Tasks:
    """Steers the tasks of `loader`.

    Attributes:
        workers: The iterator that owns its persistent workers. Those expect seeded tasks, so the
            loader has it only while a pass is being opened.
    """

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self.loader = loader
        self.workers: Any = None
        self._sampler = _PlannedSampler(loader)

    def jump_to(self, position: int) -> Jump:
        """With enough probes that one worker gets two."""
        return Jump(position, probes=max(self.loader.num_workers, 1) + 1)

    @contextmanager
    def installed(self, plan: Plan | None) -> Iterator[None]:
        """An iterator that the block makes follows `plan`. Without one, it has no tasks."""
        slot = "sampler" if self.loader.batch_sampler is None else "batch_sampler"
        fields = vars(self.loader)  # A DataLoader forbids assigning to its sampler.
        before = {name: fields[name] for name in (slot, "_iterator")}
        self._sampler.original, self._sampler.plan = before[slot], plan
        fields.update({slot: self._sampler, "_iterator": self.workers})
        restarts_stream = self.workers is not None and not is_map_style(self.loader)
        if restarts_stream and plan is not None and plan.seed is not None:
            # A stream restarts before its first task arrives. This private field is all that torch
            # sends to its persistent workers until then, and only DataPipes use its value.
            self.workers._shared_seed = CallInWorker(seed_stream, plan.epoch)
        try:
            yield
        finally:
            self.workers = fields["_iterator"]
            fields.update(before)

    def indices_checksum(self, position: int) -> int | None:
        """Of the batch before `position`, if that is a recent one."""
        indices = dict(self._sampler.recent).get(position - 1)
        return None if indices is None else compute_checksum(indices)


class _PlannedSampler:
    """Stands in for the loader's sampler or batch sampler, the `original`.

    Attributes:
        recent: The position and indices of each task that workers may be ahead by, and of the last
            one that was delivered.
    """

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self.loader = loader
        self.original: Any = None
        self.plan: Plan | None = None
        self.recent: deque[tuple[int, Any]] = deque()

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)

    def __iter__(self) -> Iterator[Any]:
        loader, plan = self.loader, self.plan
        if plan is None:
            return iter(())
        sampler: Iterator[Any] = iter(self.original)
        if plan.seed is None or not is_map_style(loader):
            return sampler
        self.recent = deque(maxlen=loader.num_workers * (loader.prefetch_factor or 0) + 2)
        tasks = self._tasks(sampler, plan, self.recent)
        if not loader.num_workers:
            return (indices for _, indices in tasks)
        epoch = plan.epoch if loader.persistent_workers else None
        return (
            CallInWorker(seed_batch, indices, derive_seed(plan.seed, position), epoch)
            for position, indices in tasks
        )

    def _tasks(
        self, sampler: Iterator[Any], plan: Plan, recent: deque[tuple[int, Any]]
    ) -> Iterator[tuple[int, Any]]:
        rest = items_of(sampler)
        try:
            first = (0, next(rest))
        except StopIteration:
            return
        if plan.private is not None:
            private = PrivateState()
            private.fork(plan.private, plan.epoch)
            private.fork_own(own_generators(self.loader) if plan.forks_own else (), plan.epoch)
            rest = private.items_of(sampler)
        tasks = chain([first], enumerate(rest, 1))
        if plan.jump is not None:
            yield first
            recent.extend(islice(tasks, plan.jump.to - 1, plan.jump.to))  # The last one skipped.
            yield from [first] * plan.jump.probes
        for task in tasks:
            recent.append(task)
            yield task
