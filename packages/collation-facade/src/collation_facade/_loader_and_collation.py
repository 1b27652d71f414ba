"""The loader that moves and post-processes another loader's batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ._first_item import read_first_item
from ._utils.device import Device, move_batch, resolve_device
from ._utils.nesting import is_combined_batch
from ._utils.pinning import can_pin_memory, pin_batch
from ._utils.rng import preserve_rng_state
from ._utils.wrapper import LoaderWrapper, get_epoch_setters

_FORWARDED_ATTRIBUTES = frozenset(
    {"close", "fingerprint", "dataset", "batch_size", "sampler", "batch_sampler", "generator"}
)


class _NoLengthError(AttributeError, TypeError):
    """`hasattr` expects an `AttributeError`, while `len` and `list` expect a `TypeError`."""


class LoaderAndCollation(LoaderWrapper):
    """Moves each batch of a loader to a device, then applies a collation to it without gradients.

    The wrapper has `len`, `set_epoch`, `state_dict`, `load_state_dict`, `load_sharded_state`,
    `close`, `fingerprint`, `dataset`, `batch_size`, `sampler`, `batch_sampler` and `generator`
    where the inner loader has them, and lacks them where it does not. The `set_epoch` of its
    sampler or dataset counts too. Nothing is read ahead, so the state is the inner loader's own.

    Args:
        loader: Any iterable of batches.
        collation: A function from a batch to a batch. Of a combined loader's triplets it gets the
            `batch` field, and the triplet is kept.
        device: The target device, as in `to_device`. `None` moves nothing.

    Examples:
        >>> loader = LoaderAndCollation([torch.tensor([1, 2])], lambda batch: batch * 10, "cpu")
        >>> list(loader), loader.first_item()
        ([tensor([10, 20])], tensor([10]))
    """

    _is_pinning_requested = False

    def __init__(
        self,
        loader: Iterable[Any],
        collation: Callable[[Any], Any] | None = None,
        device: Device | None = None,
    ) -> None:
        self.loader = loader
        if collation is not None and (not callable(collation) or isinstance(collation, type)):
            raise TypeError(
                f"collation is {collation!r}; it must be a function or a callable instance"
            )
        self.collation = collation
        self.device = None if device is None else resolve_device(device)

    def __iter__(self) -> Iterator[Any]:
        # Open the inner pass now: it must seed and fast-forward in `iter`, not in the first `next`.
        batches = iter(self.loader)
        if self.collation is None and self.device is None:
            return batches
        pin_memory = self._is_pinning_requested and self._is_collating_on_cpu() and can_pin_memory()
        return self._prepare_batches(batches, self.device, pin_memory=pin_memory)

    def request_pinned_memory(self) -> None:
        """Pin the results of a collation that runs on the CPU, or else forward the request."""
        self._is_pinning_requested = True
        if hasattr(self.loader, "request_pinned_memory") and not self._is_collating_on_cpu():
            self.loader.request_pinned_memory()

    def _configure_loader(self) -> None:
        if self._is_pinning_requested:
            self.request_pinned_memory()

    def _is_collating_on_cpu(self) -> bool:
        return self.collation is not None and (self.device is None or self.device.type == "cpu")

    def first_item(self, device: Device | None = None) -> Any:
        """Return a moved and collated batch with only the first item, to trace or size a model.

        No `DataLoader` worker starts, and the loader's order and position and the global generators
        stay as they were. The item is the dataset's first for a `DataLoader` or `TensorLoader`. Any
        other loader is copied, and the item is the first of the copy's epoch 0.

        Args:
            device: Overrides the wrapper's `device`.

        Raises:
            ValueError: If the loader is empty, or the batch dimension of a list is ambiguous.
            TypeError: If the loader cannot be copied, like a generator.
        """
        target = self.device if device is None else resolve_device(device)
        with preserve_rng_state(target):
            return next(self._prepare_batches([read_first_item(self.loader)], target))

    @property
    def __len__(self) -> Callable[[], int]:
        # A property, so that the wrapper of a loader without a length lacks one too.
        if not hasattr(self.loader, "__len__"):
            raise _NoLengthError(f"{type(self.loader).__name__} has no length")
        return self.loader.__len__  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED_ATTRIBUTES:
            return getattr(self.loader, name)
        if name == "set_epoch" and get_epoch_setters(self.loader):
            return self._set_epoch
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _set_epoch(self, epoch: int) -> None:
        for setter in get_epoch_setters(self.loader):
            setter(epoch)

    def _prepare_batches(
        self, batches: Iterable[Any], device: torch.device | None, *, pin_memory: bool = False
    ) -> Iterator[Any]:
        collation, no_grad = self.collation, torch.no_grad()
        for batch in batches:
            if device is not None:
                batch = move_batch(batch, device)
            if collation is not None:
                with no_grad:
                    collated = _apply_collation(collation, batch)
                    batch = pin_batch(collated, source=batch) if pin_memory else collated
            yield batch


def _apply_collation(collation: Callable[[Any], Any], batch: Any) -> Any:
    if is_combined_batch(batch):
        return batch._make((_apply_collation(collation, batch[0]), batch[1], batch[2]))
    return collation(batch)
