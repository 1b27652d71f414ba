"""Seed a `DataLoader`'s workers, and detect workers that all yield the same batches.

torch seeds a worker once, at its start, and has no hook for each batch or pass. However, a worker
unpickles every message that it receives, so a message can carry a call. That needs no wrapper
around the dataset, so `get_worker_info().dataset` remains the user's object.
"""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

from torch.utils import data

from .checksums import compute_checksum, compute_complete_checksum
from .generators import (
    GeneratorAdapter,
    derive_seed,
    find_attribute_generators,
    get_global_generators,
)
from .introspection import is_map_style, iterate_remaining

_COMPARED_BATCHES_PER_WORKER = 3


class WorkerCall:
    """A value that unpickles to the result of `function(*arguments)` in the receiving worker."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def seed_worker_for_batch(indices: Any, seed: int, epoch: int | None) -> Any:
    """Seed this worker to load `indices`, and return them. `epoch` is set if it is persistent."""
    # Ranks may have equal seeds. Including the indices gives them different draws.
    indices_checksum = compute_checksum(indices[:4] if isinstance(indices, list) else indices)
    for name, generator in _prepare_worker(epoch).items():
        generator.seed(derive_seed(seed, indices_checksum, name))
    return indices


def seed_worker_for_stream(epoch: int) -> None:
    """Seed this persistent worker for a pass over an iterable dataset.

    Each seed depends only on `epoch` and the generator's initial state, because workers and ranks
    that were given equal seeds in order to shard one permutation must keep equal seeds.
    """
    for generator, initial_checksum in _compute_initial_checksums():
        generator.seed(derive_seed(epoch, initial_checksum))
    _set_dataset_epoch(epoch)


@lru_cache(maxsize=1)
def _prepare_worker(epoch: int | None) -> dict[str, GeneratorAdapter]:
    """Pass a new `epoch` to this worker's dataset, and return the worker's generators."""
    if epoch is not None:
        _set_dataset_epoch(epoch)
    return get_global_generators() | find_attribute_generators(dataset=get_worker_dataset())


@cache
def _compute_initial_checksums() -> list[tuple[GeneratorAdapter, int]]:
    return [(x, compute_checksum(x.get_state())) for x in _prepare_worker(None).values()]


def _set_dataset_epoch(epoch: int) -> None:
    if hasattr(dataset := get_worker_dataset(), "set_epoch"):
        dataset.set_epoch(epoch)


def get_worker_dataset() -> Any:
    worker: Any = data.get_worker_info()
    return worker.dataset


def reject_duplicate_batches(batches: Iterator[Any], loader: Any, name: str) -> Iterator[Any]:
    """Wrap the `batches` of a new pass to raise if every worker yields the whole stream."""
    if not isinstance(loader, data.DataLoader) or is_map_style(loader) or loader.num_workers < 2:
        return batches
    return _compare_first_batches(batches, loader.num_workers, name)


def _compare_first_batches(batches: Iterator[Any], worker_count: int, name: str) -> Iterator[Any]:
    checksums: list[int | None] = []
    compared_count = _COMPARED_BATCHES_PER_WORKER * worker_count
    try:
        for batch in iterate_remaining(batches):
            if len(checksums) < compared_count:
                checksums.append(compute_complete_checksum(batch))
                if len(checksums) == compared_count:
                    _require_distinct_workers(checksums, worker_count, name)
            yield batch
    finally:
        del batches  # The error's traceback would keep the workers alive.
    _require_distinct_workers(checksums, worker_count, name)  # The pass may have been shorter.


def _require_distinct_workers(checksums: list[int | None], worker_count: int, name: str) -> None:
    first, *others = (checksums[worker_id::worker_count] for worker_id in range(worker_count))
    is_varied = len(set(first)) == len(first) > 1  # Shards of a constant stream are equal too.
    if is_varied and None not in first and all(other == first for other in others):
        raise ValueError(
            f"each of the {worker_count} workers of {name} yields the same batches, so every row "
            f"would be delivered {worker_count} times; shard the dataset with get_worker_info(), "
            "or pass num_workers=1"
        )
