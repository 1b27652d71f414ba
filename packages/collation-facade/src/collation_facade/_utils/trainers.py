"""Make a loader compatible with Lightning, Accelerate and transformers' `Trainer`.

collation-facade and io-petastorm-adaptor hold identical copies of this file.
"""

import sys
from abc import abstractmethod
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info


@dataclass
class _PassStatus:
    is_started: bool = False
    needs_reopen: bool = False
    is_ended: bool = False


class ResumableLoader(IterableDataset[Any]):
    """Base class that exposes the loader protocol to other trainers.

    A subclass implements `_open_pass` and `set_epoch`.
    """

    batch_sampler = None  # Lightning expects it beside `sampler`.
    _newest_pass: _PassStatus | None = None
    _has_trainer = False

    @property
    def sampler(self) -> Any:
        """An object with `set_epoch`, through which Lightning selects an epoch's order."""
        return EpochSetter(self) if hasattr(self, "state_dict") else None

    def __iter__(self) -> Iterator[Any]:
        """Resume a loaded state, or else start the epoch from `set_epoch`, or else the next."""
        reject_double_sharding(self)
        batches = self._open_pass()
        self._newest_pass = _PassStatus()
        return self._track_pass(batches, self._newest_pass)

    def _track_pass(self, batches: Iterator[Any], this_pass: _PassStatus) -> Iterator[Any]:
        this_pass.is_started = True
        if this_pass.needs_reopen and this_pass is self._newest_pass:
            batches = self._open_pass()
        try:
            yield from batches
        finally:
            this_pass.is_ended = True

    @abstractmethod
    def _open_pass(self) -> Iterator[Any]: ...

    @abstractmethod
    def set_epoch(self, epoch: int) -> None: ...


class EpochSetter:
    """Sets a loader's epoch, including that of an iterator that has not yielded a batch yet.

    Lightning opens a run's first iterator before it calls `set_epoch`.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        loader, newest = self._loader, self._loader._newest_pass
        if newest is not None and not newest.is_started:
            loader.load_state_dict(loader.state_dict())  # Makes the position pending again.
            newest.needs_reopen = True
        elif newest and not (newest.is_ended or loader._has_trainer or isinstance(loader, Sized)):
            raise RuntimeError(
                f"Lightning reads one batch ahead of a {type(loader).__name__}, as it has no len, "
                "so each resume would lose a batch. Give it one: CombinedLoader([loader], "
                "'weighted', weights=[1], num_batches=N). Or pass Trainer(limit_train_batches=N), "
                "with N at most the batches of an epoch."
            )
        loader._has_trainer = True
        loader.set_epoch(epoch)


def reject_double_sharding(loader: Any) -> None:
    """Raise if `DataLoader` workers would repeat the loader's rows, or Accelerate drop some."""
    name, worker = type(loader).__name__, get_worker_info()
    if worker is not None and worker.dataset is loader:
        raise RuntimeError(
            f"each DataLoader worker would repeat this {name}'s rows, and its epoch and state "
            "would be lost with the worker. Loop over the loader itself, or pass num_workers=0."
        )
    shard = loader.shard
    if shard is not None and shard[1] > 1 and _is_sharded_by_accelerate(loader):
        raise RuntimeError(
            f"this {name} gives each of the {shard[1]} ranks its own rows, and Accelerate would "
            "shard those again and lose most of them. Leave the loader out of "
            "accelerator.prepare and loop over it as it is; in transformers' Trainer, return it "
            "from get_train_dataloader. Or pass shard=None to the loader that reads the rows, and "
            "let Accelerate shard them."
        )


def _is_sharded_by_accelerate(loader: Any) -> bool:
    """Return whether the Accelerate data loader that is being iterated shards `loader`."""
    if "accelerate.data_loader" not in sys.modules:
        return False
    data_loader_module = sys.modules["accelerate.data_loader"]
    active = sys.modules["accelerate"].state.GradientState().active_dataloader
    if isinstance(active, data_loader_module.DataLoaderDispatcher):
        return isinstance(active.dataset, IterableDataset) and _can_contain(active.dataset, loader)
    dataset = getattr(active, "dataset", None)
    return isinstance(dataset, data_loader_module.IterableDatasetShard) and _can_contain(
        dataset.dataset, loader
    )


def _can_contain(dataset: Any, loader: Any) -> bool:
    """Return False only if the loader protocol shows that `dataset` does not wrap `loader`."""
    if dataset is loader:
        return True
    if hasattr(dataset, "flattened"):
        return any(_can_contain(child, loader) for child in dataset.flattened)
    return getattr(dataset, "shard", True) is not None
