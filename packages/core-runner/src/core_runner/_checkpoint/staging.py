"""Copies a run's state to the CPU, where later training steps cannot modify it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from core_runner._checkpoint.storage.serialization import SHARDED, encode, is_dense_tensor
from core_runner._models.dtensors import get_local_tensor, get_shard_dimensions, is_sharded
from core_runner._utils.device import has_streams


@dataclass
class StagedState:
    """One rank's contribution to a checkpoint, on the CPU."""

    shared: dict[str, Any] = field(default_factory=dict)  # Has its tensors on rank 0 only.
    rank_state: dict[str, Any] = field(default_factory=dict)
    shards: dict[str, torch.Tensor] = field(default_factory=dict)
    writer_ranks: set[int] = field(default_factory=set)  # The ranks that have shards.


class Stager:
    """Encodes states and moves their tensors to the CPU.

    A sharded tensor is replaced by a description. All descriptions of one mesh share one list of
    writer ranks, so their total size does not grow with `world_size`.

    Args:
        always_copy: Copy CPU tensors too, into buffers that the next call reuses. The buffers of
            device tensors are pinned, so that all copies are queued and then awaited once.
    """

    def __init__(self, rank: int, *, always_copy: bool) -> None:
        self._rank, self._always_copy = rank, always_copy
        self._buffers: dict[str, torch.Tensor] = {}
        self._writers_by_mesh: dict[Hashable, list[int]] = {}
        self._busy_devices: set[torch.device] = set()  # Those with a non-blocking copy in flight.

    def stage(self, shared_state: dict[str, Any], rank_state: dict[str, Any]) -> StagedState:
        staged, free_buffers = StagedState(), self._buffers
        self._buffers, self._writers_by_mesh, self._busy_devices = {}, {}, set()
        # Tied weights stay one tensor. Each original is kept, so that its address is not reused.
        copies: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}

        def copy_once(tensor: torch.Tensor, path: str) -> torch.Tensor:
            local = get_local_tensor(tensor)
            if (key := _get_view_key(local)) not in copies:
                copies[key] = self._copy_to_cpu(local, path, free_buffers), local
            return copies[key][0]

        def convert(tensor: torch.Tensor, path: str) -> Any:
            if not is_sharded(tensor):
                return _match_requires_grad(copy_once(tensor, path), tensor)
            dim, writer_ranks = self._get_sharding(tensor)
            if self._rank in writer_ranks:
                staged.shards[path] = copy_once(tensor, path)
            return {SHARDED: (path, tensor.shape, tensor.dtype, dim, writer_ranks)}

        def convert_shared(tensor: torch.Tensor, path: str) -> Any:
            return convert(tensor, path) if self._rank == 0 or is_sharded(tensor) else None

        staged.shared = encode(shared_state, "the state", convert_shared)
        staged.rank_state = encode(rank_state, "the state of a rank", convert)
        for device in self._busy_devices:
            torch.get_device_module(device).current_stream(device).synchronize()
        staged.writer_ranks = {rank for ranks in self._writers_by_mesh.values() for rank in ranks}
        return staged

    def _copy_to_cpu(
        self, tensor: torch.Tensor, path: str, free_buffers: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        if not (self._always_copy and is_dense_tensor(tensor)):
            return tensor.to("cpu", copy=self._always_copy)
        buffer, is_async = free_buffers.pop(path, None), has_streams(tensor.device)
        if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
            buffer = torch.empty_like(tensor, device="cpu", pin_memory=is_async)
        if is_async:
            self._busy_devices.add(tensor.device)
        self._buffers[path] = buffer.copy_(tensor, non_blocking=is_async)
        return buffer

    def _get_sharding(self, tensor: Any) -> tuple[int | None, list[int]]:
        """Return the sharded dimension, and each shard's writer: the rank of its first replica."""
        mesh, (axis, dim) = tensor.device_mesh, get_shard_dimensions(tensor) or (None, None)
        if (mesh, axis) not in self._writers_by_mesh:
            index = tuple(slice(None) if other == axis else 0 for other in range(mesh.ndim))
            self._writers_by_mesh[mesh, axis] = mesh.mesh[index].reshape(-1).tolist()
        return dim, self._writers_by_mesh[mesh, axis]


def _get_view_key(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for two views of the same values."""
    if not is_dense_tensor(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _match_requires_grad(copy: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    if type(original) is torch.nn.Parameter:
        return torch.nn.Parameter(copy, original.requires_grad)
    return copy.detach().requires_grad_() if original.requires_grad else copy
