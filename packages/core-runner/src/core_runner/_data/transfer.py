"""Copy batches to the device while the previous step still runs."""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from core_runner._utils.device import has_streams, move_batch, move_tensor

# Each batch that the host is ahead of the device holds device memory.
_MAX_PENDING_BATCH_COUNT = 4


def create_transfer(device: torch.device) -> Callable[[Any], Any]:
    """Return a function that moves the tensors of a batch to `device`."""
    if has_streams(device):
        return _SideStreamTransfer(device)
    if device.type == "cpu" and not torch.accelerator.is_available():
        return lambda batch: batch
    return lambda batch: move_batch(batch, device)


def request_pinned_memory(loader: Any, device: torch.device) -> None:
    """Ask a loader for pinned batches, whose copies do not block the host."""
    if has_streams(device) and hasattr(loader, "request_pinned_memory"):
        loader.request_pinned_memory()


def copy_to_pageable_memory(batch: Any) -> Any:
    """Copy pinned tensors, since keeping one would keep its whole block page-locked."""
    return move_batch(batch, None, None, lambda x, *_: x.clone() if x.is_pinned() else x)


@cache
def _get_copy_stream(device: torch.device) -> Any:
    """Return the one copy stream of `device`: the allocator has a separate cache per stream."""
    return torch.get_device_module(device).Stream(device)


class _SideStreamTransfer:
    """Copies batches on a second stream, which overlaps the previous step as the host runs ahead.

    No batch is prefetched, so a loader's state still refers to the next batch to train on.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._copy_stream = _get_copy_stream(device)
        self._copy_ended = self._module.Event()
        self._steps_started = deque(self._module.Event() for _ in range(_MAX_PENDING_BATCH_COUNT))
        self._compute_stream: Any = None

    def __call__(self, batch: Any) -> Any:
        step_started = self._steps_started[0]
        self._steps_started.rotate()
        step_started.synchronize()  # The device has later steps queued, so it does not idle.
        with self._module.device(self._device):
            self._compute_stream = self._module.current_stream(self._device)
            batch = move_batch(batch, self._device, None, self._move_tensor)
            self._copy_ended.record(self._copy_stream)
            self._copy_ended.wait(self._compute_stream)
            step_started.record(self._compute_stream)
        return batch

    def _move_tensor(
        self, tensor: Tensor, device: torch.device | None, dtype: torch.dtype | None
    ) -> Tensor:
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not (tensor.is_cpu and is_dense):
            return move_tensor(tensor, device, dtype)
        self._module.set_stream(self._copy_stream)
        try:
            moved = tensor.to(device, non_blocking=True)
        finally:
            self._module.set_stream(self._compute_stream)
        # Otherwise the allocator would reuse this memory for a later copy while the step reads it.
        moved.record_stream(self._compute_stream)
        return moved
