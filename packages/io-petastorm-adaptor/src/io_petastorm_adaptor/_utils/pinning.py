"""Deliver batches in pinned memory, from which an accelerator copies asynchronously.

torch delays the reuse of a pinned allocation until the copies from it have ended, but only if each
copied tensor is a torch view of that allocation. A NumPy view of pinned memory is therefore only
written to, and never converted back with `torch.from_numpy`.

collation-facade and io-petastorm-adaptor hold identical copies of this file.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .containers import get_fields, is_container, rebuild_container

_SCALAR_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
_NUMPY_DTYPES = frozenset({
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.float16, torch.float32, torch.float64,
})  # fmt: skip


class PinningLoader:
    """The `pin_memory` option and the protocol member that goes with it."""

    pin_memory: bool | None = None
    _is_pinning_requested = False

    def request_pinned_memory(self) -> None:
        """Make later passes deliver pinned tensors, unless `pin_memory` is False."""
        self._is_pinning_requested = True

    def _get_pin_memory_option(self) -> bool | None:
        return self.pin_memory

    def _should_pin_memory(self) -> bool:
        option = self._get_pin_memory_option()
        return (self._is_pinning_requested if option is None else option) and can_pin_memory()


def validate_pin_memory(pin_memory: object) -> bool | None:
    if pin_memory is None or isinstance(pin_memory, bool):
        return pin_memory
    raise TypeError(f"pin_memory must be True, False or None, not {pin_memory!r}")


def can_pin_memory() -> bool:
    """Return whether this process has an accelerator for which torch allocates pinned memory."""
    try:
        return allocate_pinned((1,), torch.uint8).is_cpu
    except RuntimeError:
        return False


def allocate_pinned(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def pin_batch(batch: Any, source: Any = None) -> Any:
    """Return `batch` with each CPU tensor replaced by a contiguous copy in pinned memory.

    Args:
        batch: Any nesting of containers. One that holds no tensor is returned as it is.
        source: The batch from which `batch` was computed. Contiguous torch views of its pinned
            tensors are not copied. `is_pinned` alone is also true for `torch.from_numpy` views.
    """
    source_storages = [tensor.untyped_storage() for tensor in _iterate_tensors(source)]

    def pin_unless_view(tensor: torch.Tensor) -> torch.Tensor:
        is_view = (
            _is_strided(tensor)
            and any(tensor.untyped_storage() is storage for storage in source_storages)
            and tensor.is_contiguous(memory_format=_get_memory_format(tensor))
        )
        return tensor if is_view and tensor.is_pinned() else _pin_tensor(tensor)

    return _map_tensors(pin_unless_view if source_storages else _pin_tensor, batch)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], node: Any) -> Any:
    if isinstance(node, torch.Tensor):
        return function(node) if node.is_cpu else node
    if _holds_only_scalars(node):
        return node
    if callable(getattr(type(node), "pin_memory", None)):  # As in `DataLoader`.
        return copy.copy(node).pin_memory()
    if not is_container(node):
        return node
    fields = get_fields(node)
    mapped = {key: _map_tensors(function, child) for key, child in fields.items()}
    return (
        node
        if all(mapped[key] is fields[key] for key in mapped)
        else rebuild_container(node, mapped)
    )


def _iterate_tensors(node: Any) -> Iterator[torch.Tensor]:
    if isinstance(node, torch.Tensor):
        if _is_strided(node):
            yield node
    elif not _holds_only_scalars(node) and is_container(node):
        for child in get_fields(node).values():
            yield from _iterate_tensors(child)


def _holds_only_scalars(node: Any) -> bool:
    if type(node) is list:
        return _SCALAR_TYPES.issuperset(map(type, node))
    return type(node) in _SCALAR_TYPES


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _get_memory_format(tensor: torch.Tensor) -> torch.memory_format:
    """Keep `channels_last`, which selects other kernels, and is copied in one transfer too."""
    if not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last):
        return torch.channels_last
    return torch.contiguous_format


def _pin_tensor(tensor: torch.Tensor) -> torch.Tensor:
    if not _is_strided(tensor):  # Only some versions of torch can pin these.
        return tensor
    pinned = torch.empty(
        tensor.shape,
        dtype=tensor.dtype,
        device="cpu",
        pin_memory=True,
        memory_format=_get_memory_format(tensor),
    )
    if tensor.dtype in _NUMPY_DTYPES and not tensor.requires_grad:
        # `copy_` would start a team of OpenMP threads for each of a loader's threads.
        np.copyto(pinned.numpy(), tensor.numpy(force=True))
    else:
        pinned.copy_(tensor)
    return pinned if type(tensor) is torch.Tensor else pinned.as_subclass(type(tensor))
