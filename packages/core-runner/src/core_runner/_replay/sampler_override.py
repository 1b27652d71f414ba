"""Override a `DataLoader`'s sampler, so that a resume can skip batches without loading them.

A task is the list of indices for one batch. Skipping is exact only if a worker's draws do not
depend on its earlier tasks, so each task reseeds its worker.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

from torch.utils import data

from .checksums import compute_checksum
from .generators import Generators, derive_seed
from .introspection import get_loader_generators, is_map_style, iterate_remaining
from .isolated_rng import IsolatedRNGState
from .workers import WorkerCall, seed_worker_for_batch, seed_worker_for_stream


class SamplingPlan(NamedTuple):
    """The settings for the tasks of one pass.

    Attributes:
        worker_seed: The base of the seed of each task. `None` leaves the tasks unchanged.
        skip_to: The index of the task that follows the first.
        generators_to_isolate: The global generators, if the sampler may draw from them after its
            first index.
        isolates_loader_generators: Whether to isolate the loader's `generator` along with those.
    """

    epoch: int
    worker_seed: int | None
    skip_to: int
    generators_to_isolate: Generators | None
    isolates_loader_generators: bool


class SamplerOverride:
    """Makes the iterators of `loader` follow a `SamplingPlan`.

    Attributes:
        persistent_iterator: The iterator that owns the persistent workers. Those expect seeded
            tasks, so `loader` refers to it only while a pass is being opened.
    """

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self.loader = loader
        self.persistent_iterator: Any = None
        self._sampler = _PlannedSampler(loader)

    @contextmanager
    def install(self, plan: SamplingPlan | None) -> Iterator[None]:
        """Apply `plan` to an iterator that the block creates. With `None`, it gets no tasks."""
        sampler_name = "sampler" if self.loader.batch_sampler is None else "batch_sampler"
        attributes = vars(self.loader)  # `DataLoader.__setattr__` rejects a new sampler.
        originals = {name: attributes[name] for name in (sampler_name, "_iterator")}
        self._sampler.original, self._sampler.plan = originals[sampler_name], plan
        attributes.update({sampler_name: self._sampler, "_iterator": self.persistent_iterator})
        restarts_stream = self.persistent_iterator is not None and not is_map_style(self.loader)
        if restarts_stream and plan is not None and plan.worker_seed is not None:
            # A stream restarts before its first task arrives. This private field is all that torch
            # sends to its persistent workers until then, and only DataPipes use its value.
            self.persistent_iterator._shared_seed = WorkerCall(seed_worker_for_stream, plan.epoch)
        try:
            yield
        finally:
            self.persistent_iterator = attributes["_iterator"]
            attributes.update(originals)

    def get_first_tasks(self) -> list[Any]:
        """Return the indices of the first two batches that the latest pass has loaded."""
        return self._sampler.first_tasks

    def get_indices(self, batch_index: int) -> Any:
        """Return the indices of batch `batch_index`, or `None` if it is not recent."""
        return dict(self._sampler.recent_tasks).get(batch_index)

    def compute_indices_checksum(self, batch_index: int) -> int | None:
        """Checksum the indices of batch `batch_index`, or return `None` if it is not recent."""
        indices = self.get_indices(batch_index)
        return None if indices is None else compute_checksum(indices)


class _PlannedSampler:
    """A proxy for `original`, which is the loader's sampler or batch sampler.

    Attributes:
        first_tasks: The indices of the first two tasks of the latest pass.
        recent_tasks: `(batch index, indices)` of the last delivered task and of the prefetched
            ones.
    """

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self.loader = loader
        self.original: Any = None
        self.plan: SamplingPlan | None = None
        self.first_tasks: list[Any] = []
        self.recent_tasks: deque[tuple[int, Any]] = deque()

    def __len__(self) -> int:
        return len(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)

    def __iter__(self) -> Iterator[Any]:
        loader, plan = self.loader, self.plan
        if plan is None:
            return iter(())
        sampler: Iterator[Any] = iter(self.original)
        if plan.worker_seed is None or not is_map_style(loader):
            return sampler
        self.recent_tasks = deque(maxlen=loader.num_workers * (loader.prefetch_factor or 0) + 2)
        tasks = self._generate_tasks(sampler, plan, self.recent_tasks)
        if not loader.num_workers:
            return (indices for _, indices in tasks)
        epoch = plan.epoch if loader.persistent_workers else None
        return (
            WorkerCall(seed_worker_for_batch, indices, derive_seed(plan.worker_seed, index), epoch)
            for index, indices in tasks
        )

    def _generate_tasks(
        self, sampler: Iterator[Any], plan: SamplingPlan, recent_tasks: deque[tuple[int, Any]]
    ) -> Iterator[tuple[int, Any]]:
        remaining = iterate_remaining(sampler)
        try:
            first_task = (0, next(remaining))
        except StopIteration:
            return
        if plan.generators_to_isolate is not None:
            isolated_rng = IsolatedRNGState()
            isolated_rng.fork_global_generators(plan.generators_to_isolate, plan.epoch)
            if plan.isolates_loader_generators:
                isolated_rng.fork_loader_generators(get_loader_generators(self.loader), plan.epoch)
            remaining = isolated_rng.wrap_iterator(sampler)
        tasks = chain([first_task], islice(enumerate(remaining, 1), plan.skip_to - 1, None))
        self.first_tasks = []
        for task in islice(tasks, 2):
            self.first_tasks.append(task[1])
            recent_tasks.append(task)
            yield task
        for task in tasks:
            recent_tasks.append(task)
            yield task
