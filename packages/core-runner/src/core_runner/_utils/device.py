"""Move the tensors in any nesting of containers to a device.

collation-facade and core-runner hold identical copies of this file.
"""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch

from .containers import get_container_kind, get_fields, rebuild_container

Device = torch.device | str | int

_SCALAR_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
# Single-device backends, on which later work does not wait for a non-blocking copy.
_WITHOUT_STREAMS = frozenset({"cpu", "meta", "mps"})


def resolve_device(device: Device) -> torch.device:
    """Add the index `LOCAL_RANK`, if it is set, to a device without one, such as `"cuda"`."""
    device = torch.device(device)
    if device.index is None and device.type not in _WITHOUT_STREAMS and "LOCAL_RANK" in os.environ:
        return torch.device(device.type, int(os.environ["LOCAL_RANK"]))
    return device


def has_streams(device: torch.device) -> bool:
    """Return whether `device` supports asynchronous copies from pinned memory, as CUDA does."""
    module = None if device.type in _WITHOUT_STREAMS else getattr(torch, device.type, None)
    return hasattr(module, "Stream")


def move_tensor(
    tensor: torch.Tensor, device: torch.device | None, dtype: torch.dtype | None
) -> torch.Tensor:
    """Move `tensor` to `device`, and cast it to `dtype` if it is floating-point."""
    if dtype is None or not tensor.is_floating_point():
        if device is None or tensor.device == device:
            return tensor
        dtype = tensor.dtype
    non_blocking = device is not None and device.type not in _WITHOUT_STREAMS
    return tensor.to(device, dtype, non_blocking=non_blocking)


def move_batch(
    batch: Any,
    device: torch.device | None,
    dtype: torch.dtype | None = None,
    convert: Callable[..., torch.Tensor] = move_tensor,
) -> Any:
    """Return `batch` in new containers, with tensors on `device` and floats cast to `dtype`.

    `convert(tensor, device, dtype)` is called for each tensor, except inside an object that has a
    `to` method of its own.
    """
    cls = batch.__class__
    if cls is dict:
        return {key: move_batch(child, device, dtype, convert) for key, child in batch.items()}
    if isinstance(batch, torch.Tensor):
        return convert(batch, device, dtype)
    if cls in _SCALAR_TYPES:
        return batch
    if cls is list or cls is tuple or cls is set or cls is frozenset:
        if len(batch) > 4 and _SCALAR_TYPES.issuperset(map(type, batch)):
            return cls(batch)
        return cls([move_batch(child, device, dtype, convert) for child in batch])
    if device is not None and _has_own_move(cls):
        clone = copy.copy(batch)  # Its `to` may work in place, and then may return nothing.
        moved = clone.to(device)
        moved = clone if moved is None else moved
        return moved if dtype is None else move_batch(moved, None, dtype)
    if get_container_kind(cls) == "value":
        return batch
    fields = {
        key: move_batch(child, device, dtype, convert) for key, child in get_fields(batch).items()
    }
    return rebuild_container(batch, fields)


def _has_own_move(cls: type) -> bool:
    """Return whether to call `cls.to`: a `PackedSequence` keeps some tensors on the CPU."""
    has_to = callable(getattr(cls, "to", None))
    return has_to and get_container_kind(cls) != "mapping" and not issubclass(cls, torch.nn.Module)
