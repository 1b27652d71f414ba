"""Reads a sharded checkpoint's tensors into any other sharding, one shard at a time.

`torch.distributed.checkpoint` plans which part of each shard a rank needs. Its coordinator and its
files are not used: they cost rank 0 time and memory for each tensor on each rank, have no
checksums, and are unpickled.
"""

import copy
import functools
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from core_runner._checkpoint.storage import archive
from core_runner._checkpoint.storage.archive import CorruptCheckpointError
from core_runner._checkpoint.storage.store import (
    CheckpointStore,
    format_shard_name,
    parse_sequence_number,
)
from core_runner._models.dtensors import get_local_tensor, is_sharded

_MIN_MAPPED_BYTES = 16 * 2**20


class ShardFiles:
    """The shard files of one checkpoint. Each is fetched and verified on first use."""

    def __init__(
        self, store: CheckpointStore, description: dict[str, Any], cleanup: ExitStack
    ) -> None:
        self._store, self._cleanup = store, cleanup
        name, part, self._id = description["checkpoint"], description["part"], description["id"]
        if not (parse_sequence_number(name) and part.isalpha()):  # Both become parts of paths.
            raise CorruptCheckpointError(
                f"a checkpoint has invalid shard names {name!r} and {part!r}"
            )
        self._get_file_name = functools.partial(format_shard_name, name, part)
        self._writer_ranks: list[int] = description["ranks"]
        self._paths: dict[int, Path] = {}
        self._mapped: dict[int, tuple[dict[str, torch.Tensor], int]] = {}

    def verify_files(self, rank: int, world_size: int) -> None:
        """Verify this rank's subset of the files: its own, if `world_size` is unchanged."""
        for writer_rank in self._writer_ranks[rank % len(self._writer_ranks) :: world_size]:
            self._map_file(writer_rank)

    def copy_to(self, store: CheckpointStore) -> None:
        for writer_rank in self._writer_ranks:
            self._store.copy_to(store, self._get_file_name(writer_rank))

    def read_shard(self, writer_rank: int, key: str) -> torch.Tensor:
        # Pages stay resident while a file is mapped, so it is remapped after a byte limit.
        tensors, remaining_bytes = (
            self._mapped.pop(writer_rank)
            if writer_rank in self._mapped
            else self._map_file(writer_rank)
        )
        if (remaining_bytes := remaining_bytes - tensors[key].nbytes) > 0:
            self._mapped[writer_rank] = tensors, remaining_bytes
        return tensors[key]

    def get_canonical_key(self, key: str) -> str:
        """Return the same key for all the keys of a tied weight."""
        return self._canonical_keys.get(key, key)

    @functools.cached_property
    def _canonical_keys(self) -> dict[str, str]:
        tensors, _ = self._map_file(self._writer_ranks[0])
        first_keys: dict[int, str] = {}
        return {key: first_keys.setdefault(id(tensor), key) for key, tensor in tensors.items()}

    def _map_file(self, writer_rank: int) -> tuple[dict[str, torch.Tensor], int]:
        name = self._get_file_name(writer_rank)
        location = self._store.get_location(name)
        if writer_rank in self._paths:
            content = torch.load(self._paths[writer_rank], "cpu", weights_only=True, mmap=True)
        else:
            try:
                path = self._cleanup.enter_context(self._store.fetch(name))
            except FileNotFoundError:
                raise CorruptCheckpointError(
                    f"the shard {location} of a checkpoint is missing"
                ) from None
            content = archive.load(path, name=location, mmap=True)
            if (content.get("id"), content.get("rank")) != (self._id, writer_rank):
                raise CorruptCheckpointError(
                    f"the shard {location} belongs to another checkpoint or rank"
                )
            self._paths[writer_rank] = path
        return content["tensors"], max(
            _MIN_MAPPED_BYTES, self._paths[writer_rank].stat().st_size // 16
        )


@dataclass(frozen=True, eq=False)
class ShardedTensor:
    """Describes a tensor whose shards have not been read from their files yet."""

    files: ShardFiles
    key: str
    shape: torch.Size
    dtype: torch.dtype
    dim: int | None
    writer_ranks: list[int]


def load_into(target: torch.Tensor, stored: ShardedTensor | torch.Tensor) -> torch.Tensor:
    """Copy this rank's part of `stored` into `target`, which may be sharded, and return it.

    If `target` has more rows than `stored`, the additional ones are unchanged.
    """
    if isinstance(stored, torch.Tensor) and not is_sharded(target):
        target[: len(stored)] = stored
        return target
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

    split = (
        (stored.dim, len(stored.writer_ranks)) if isinstance(stored, ShardedTensor) else (None, 1)
    )
    chunks = _compute_chunks(stored.shape, *split)
    metadata = dcp.TensorStorageMetadata(dcp.TensorProperties(stored.dtype), target.shape, chunks)
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({"tensor": target}, dcp.Metadata({"tensor": metadata}))
    for item in planner.create_local_plan().items if get_local_tensor(target).numel() else ():
        if isinstance(stored, ShardedTensor):
            shard = stored.files.read_shard(
                stored.writer_ranks[item.storage_index.index or 0], stored.key
            )
        else:
            shard = stored
        for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
            shard = shard.narrow(dim, start, length)
        with torch.no_grad():
            planner.resolve_tensor(item).copy_(shard)
    return target


@functools.lru_cache(maxsize=64)
def _compute_chunks(shape: torch.Size, dim: int | None, count: int) -> list[Any]:
    """Return each shard's offsets and sizes, as `torch.chunk` splits `shape` along `dim`."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    if dim is None or not shape[dim]:
        return [ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)]
    length = -(-shape[dim] // count)
    return [
        ChunkStorageMetadata(
            torch.Size(start if item == dim else 0 for item in range(len(shape))),
            torch.Size([*shape[:dim], min(length, shape[dim] - start), *shape[dim + 1 :]]),
        )
        for start in range(0, shape[dim], length)
    ]


def materialize(stored: ShardedTensor | torch.Tensor, template: Any) -> torch.Tensor:
    """Return a new tensor with the values of `stored`, sharded like `template` if that is."""
    if isinstance(stored, torch.Tensor) and is_sharded(stored):  # A live tensor of the run.
        return stored.clone()
    if not is_sharded(template) or (isinstance(stored, torch.Tensor) and not stored.ndim):
        if isinstance(stored, torch.Tensor):
            return copy.deepcopy(stored)
        return load_into(torch.empty(stored.shape, dtype=stored.dtype, device="cpu"), stored)
    return load_into(allocate_like(template, stored, stored.shape), stored)


def allocate_like(
    template: Any, stored: ShardedTensor | torch.Tensor, shape: torch.Size
) -> torch.Tensor:
    """Return an uninitialized tensor for `stored`, on the device or the mesh of `template`."""
    if not is_sharded(template):
        return torch.empty(shape, dtype=stored.dtype, device=template.device)
    from torch.distributed import tensor as dtensor

    placements = template.placements
    if shape != template.shape:  # For example, a per-row optimizer statistic.
        dim = stored.dim if isinstance(stored, ShardedTensor) else None
        split = dtensor.Replicate() if dim is None else dtensor.Shard(dim)
        placements = [item if item.is_replicate() else split for item in placements]
    return dtensor.empty(
        shape, dtype=stored.dtype, device_mesh=template.device_mesh, placements=placements
    )


def get_identity(stored: ShardedTensor | torch.Tensor) -> Hashable:
    """Return a key that is equal for the entries of one checkpoint that were one tensor."""
    if isinstance(stored, ShardedTensor):
        return stored.files.get_canonical_key(stored.key)
    return id(stored)
