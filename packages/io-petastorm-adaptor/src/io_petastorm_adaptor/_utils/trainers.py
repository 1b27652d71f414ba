"""What Lightning, Accelerate and transformers' `Trainer` need of a loader.

collation-facade and io-petastorm-adaptor hold identical copies of this file.
"""

import sys
from abc import abstractmethod
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info


@dataclass
class _NewestPass:
    unread: bool = True
    reopen: bool = False
    ended: bool = False


class ResumableLoader(IterableDataset[Any]):
    """The loader protocol, as other trainers reach it. A subclass provides `_open_pass`."""

    batch_sampler = None  # Lightning expects it beside `sampler`.
    _newest_pass: _NewestPass | None = None
    _has_trainer = False

    @property
    def sampler(self) -> Any:
        """An object with `set_epoch`, which is how Lightning picks an epoch's order."""
        return EpochSetter(self) if hasattr(self, "state_dict") else None

    def __iter__(self) -> Iterator[Any]:
        """Continue from a state that was just loaded, or begin the epoch set, or the next one."""
        reject_double_sharding(self)
        batches = self._open_pass()
        self._newest_pass = _NewestPass()
        return self._hand_out(batches, self._newest_pass)

    def _hand_out(self, batches: Iterator[Any], this_pass: _NewestPass) -> Iterator[Any]:
        this_pass.unread = False
        if this_pass.reopen and this_pass is self._newest_pass:
            batches = self._open_pass()
        try:
            yield from batches
        finally:
            this_pass.ended = True

    @abstractmethod
    def _open_pass(self) -> Iterator[Any]: ...

    @abstractmethod
    def set_epoch(self, epoch: int) -> None: ...


class EpochSetter:
    """Sets a loader's epoch, also for an iterator that is open but has given nothing yet.

    Lightning opens a run's first iterator before it says which epoch that is for.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        loader, newest = self._loader, self._loader._newest_pass
        if newest is not None and newest.unread:
            loader.load_state_dict(loader.state_dict())  # Takes its position back.
            newest.reopen = True
        elif newest and not (newest.ended or loader._has_trainer or isinstance(loader, Sized)):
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
    if shard is not None and shard[1] > 1 and _accelerate_divides(loader):
        raise RuntimeError(
            f"this {name} gives each of the {shard[1]} ranks its own rows, and Accelerate would "
            "divide those again and lose most of them. Leave the loader out of "
            "accelerator.prepare and loop over it as it is; in transformers' Trainer, return it "
            "from get_train_dataloader. Or pass shard=None to the loader that reads the rows, and "
            "let Accelerate divide them."
        )


def _accelerate_divides(loader: Any) -> bool:
    """Accelerate tells a dataset nothing, but it shows which of its data loaders is in a pass."""
    if "accelerate.data_loader" not in sys.modules:
        return False
    kinds = sys.modules["accelerate.data_loader"]
    active = sys.modules["accelerate"].state.GradientState().active_dataloader
    if isinstance(active, kinds.DataLoaderDispatcher):
        return isinstance(active.dataset, IterableDataset) and _may_read(active.dataset, loader)
    dataset = getattr(active, "dataset", None)
    return isinstance(dataset, kinds.IterableDatasetShard) and _may_read(dataset.dataset, loader)


def _may_read(dataset: Any, loader: Any) -> bool:
    """A stream that follows the loader protocol shows its parts. Any other may hide the loader."""
    if dataset is loader:
        return True
    if hasattr(dataset, "flattened"):
        return any(_may_read(child, loader) for child in dataset.flattened)
    return getattr(dataset, "shard", True) is not None
