"""Shard each loader among the ranks, so that every row is delivered exactly once."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch.utils import data

from core_runner._distributed.collectives import Communicator
from core_runner._replay.introspection import get_samplers, is_map_style
from core_runner._utils.checks import is_training_loader
from core_runner._utils.rng import derive_seed


class ShardSampler(data.Sampler[int]):
    """Yields every `world_size`-th index of an order that all ranks share, without padding.

    Args:
        sampler: The `SequentialSampler` or `RandomSampler` to replace.
    """

    def __init__(self, sampler: Any, rank: int, world_size: int, seed: int) -> None:
        # States store generators by attribute path, so `_whole` and `_origin` must keep their
        # names.
        self._whole, self._rank, self._world_size = sampler, rank, world_size
        # Keeping the seed in a generator makes it part of the loader's state. A child of a mixture
        # therefore keeps its order when other children are added or removed.
        self._origin = torch.Generator().manual_seed(seed)
        self._epoch = 0
        self.is_shuffled = not isinstance(sampler, data.SequentialSampler)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(range(self._rank, len(self._whole), self._world_size))

    def __iter__(self) -> Iterator[int]:
        sampler, rank, world_size = self._whole, self._rank, self._world_size
        if not self.is_shuffled:
            return iter(range(rank, len(sampler), world_size))
        seed = derive_seed(self._origin.initial_seed(), self._epoch)
        generator = torch.Generator().manual_seed(seed)
        if not sampler.replacement and len(sampler) == len(sampler.data_source):
            order = torch.randperm(len(sampler), generator=generator)
            return iter(order[rank::world_size].tolist())
        indices = data.RandomSampler(
            sampler.data_source, sampler.replacement, len(sampler), generator
        )
        return islice(indices, rank, None, world_size)


@contextmanager
def shard_loaders(
    loaders: Mapping[str, Any],
    presharded_names: Collection[str],
    communicator: Communicator,
    seed: int,
    log_message: Callable[[str], None],
) -> Iterator[dict[str, Any]]:
    """Yield this rank's shard of each loader that is not in `presharded_names`.

    This is a collective. Wrappers get their original children back when the block exits.
    """
    if communicator.world_size == 1:
        yield dict(loaders)
        return
    with ExitStack() as cleanup:
        sharders = {name: _LoaderSharder(name, communicator, seed, cleanup) for name in loaders}
        with communicator.propagate_errors():
            shards = {
                name: loader if name in presharded_names else sharders[name].shard(loader)
                for name, loader in loaders.items()
            }
        lengths = {name: sharder.dataset_lengths for name, sharder in sharders.items()}
        _require_equal_lengths(communicator.all_gather(lengths))
        if names := [name for name in lengths if lengths[name]]:
            log_message(f"dividing {', '.join(names)} among {communicator.world_size} ranks")
        yield shards


def _require_equal_lengths(lengths_by_rank: list[dict[str, list[int]]]) -> None:
    expected = lengths_by_rank[0]
    for rank, actual in enumerate(lengths_by_rank):
        if list(actual) != list(expected):
            raise ValueError(
                f"rank 0 has the loaders {list(expected)} but rank {rank} has {list(actual)}; all "
                "ranks need the same names in the same order"
            )
        for name, lengths in actual.items():
            if lengths != expected[name]:
                raise ValueError(
                    f"loader {name!r} has {expected[name]} samples on rank 0 but {lengths} on rank "
                    f"{rank}; if each rank has its own data, pass divided=[{name!r}]"
                )


class _LoaderSharder:
    """Shards the leaves of the loader `name`.

    Attributes:
        dataset_lengths: The length of each dataset that was given a `ShardSampler`.
    """

    def __init__(
        self, name: str, communicator: Communicator, seed: int, cleanup: ExitStack
    ) -> None:
        self._name, self._seed, self._cleanup = name, seed, cleanup
        self._shard = (communicator.rank, communicator.world_size)
        self.dataset_lengths: list[int] = []

    def shard(self, loader: Any) -> Any:
        """Return this rank's shard of `loader`. A wrapper is modified in place."""
        if getattr(loader, "shard", None) is not None and not callable(loader.shard):
            self._require_own_shard(tuple(loader.shard))
            if not hasattr(loader, "flattened"):
                return loader
        if hasattr(loader, "flattened"):
            children = list(loader.flattened)
            shards = [self.shard(child) for child in children]
            if any(shard is not child for shard, child in zip(shards, children, strict=True)):
                loader.flattened = shards
                self._cleanup.callback(setattr, loader, "flattened", children)
            return loader
        if is_map_style(loader) and (shard := self._shard_data_loader(loader)) is not None:
            return shard
        raise ValueError(
            f"loader {self._name!r} contains a {type(loader).__name__} that the runner cannot "
            "divide among ranks: it needs a map-style DataLoader with torch's sequential or random "
            f"sampler. Give each rank its own shard, and pass divided=[{self._name!r}]"
        )

    def _shard_data_loader(self, loader: Any) -> Any:
        """Return this rank's shard of a map-style `loader`, or `None` for an unknown sampler."""
        batch_sampler = loader.batch_sampler
        sampler: Any = (
            loader.sampler if batch_sampler is None else getattr(batch_sampler, "sampler", None)
        )
        for candidate in get_samplers(loader):
            if isinstance(candidate, data.DistributedSampler):
                self._require_own_shard((candidate.rank, candidate.num_replicas))
                if is_training_loader(self._name) or candidate is not sampler:
                    return loader
                return _copy_with_sampler(loader, _remove_padding(candidate))
        if not _is_torch_class(sampler, "SequentialSampler", "RandomSampler"):
            return None
        if batch_sampler is not None and not _is_torch_class(batch_sampler, "BatchSampler"):
            return None
        seed = derive_seed(self._seed, self._name, len(self.dataset_lengths))
        self.dataset_lengths.append(len(loader.dataset))
        return _copy_with_sampler(loader, ShardSampler(sampler, *self._shard, seed))

    def _require_own_shard(self, shard: tuple[int, ...]) -> None:
        if shard != self._shard:
            raise ValueError(
                f"loader {self._name!r} reads shard {shard}, but this process has (rank, "
                f"world_size) = {self._shard}; if that is intended, pass divided=[{self._name!r}]"
            )


def _is_torch_class(sampler: Any, *class_names: str) -> bool:
    """Return whether `sampler` is exactly one of these classes of torch or torchdata."""
    cls = type(sampler)
    return cls.__name__ in class_names and cls.__module__.startswith(("torch.", "torchdata."))


def _remove_padding(sampler: data.DistributedSampler[Any]) -> data.Sampler[Any]:
    """Return a sampler that omits the rows which `sampler` repeats to equalize the ranks."""
    if type(sampler).__iter__ is not data.DistributedSampler.__iter__:
        return _TruncatedSampler(sampler)
    unpadded = copy.copy(sampler)
    unpadded.drop_last, unpadded.total_size = True, len(sampler.dataset)  # type: ignore[arg-type]
    unpadded.num_samples = len(range(sampler.rank, unpadded.total_size, sampler.num_replicas))
    return unpadded


class _TruncatedSampler(data.Sampler[Any]):
    """Wraps an instance of a `DistributedSampler` subclass, and omits its trailing padding."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self.set_epoch = sampler, sampler.set_epoch
        row_count = len(sampler.dataset)
        is_padded = len(sampler) == sampler.num_samples and sampler.total_size > row_count
        unpadded_length = len(range(sampler.rank, row_count, sampler.num_replicas))
        self._length = min(len(sampler), unpadded_length) if is_padded else len(sampler)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return islice(self._sampler, self._length)


SHARDING_SAMPLER_TYPES = (ShardSampler, _TruncatedSampler)


def _copy_with_sampler(loader: Any, sampler: data.Sampler[Any]) -> Any:
    """Copy `loader` instead of constructing a new one, since a subclass may take any arguments."""
    replacement, batch_sampler = copy.copy(loader), copy.copy(loader.batch_sampler)
    if batch_sampler is not None:
        batch_sampler.sampler = sampler
    vars(replacement).update(sampler=sampler, batch_sampler=batch_sampler, _iterator=None)
    return replacement
