"""Helpers for the `DTensor`s of FSDP2.

Importing their module is slow, so a run without sharded tensors never imports it.
"""

import sys
from typing import Any

import torch


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def get_local_tensor(tensor: Any) -> torch.Tensor:
    """Return this rank's shard of `tensor`, detached and sharing its memory."""
    detached = tensor.detach()
    return detached.to_local() if is_sharded(tensor) else detached  # type: ignore[no-any-return]


def group_by_mesh(tensors: list[Any]) -> list[list[Any]]:
    """Partition tensors by device mesh, with all plain tensors in one list."""
    groups: dict[Any, list[Any]] = {}
    for tensor in tensors:
        groups.setdefault(getattr(tensor, "device_mesh", None), []).append(tensor)
    return list(groups.values())


def gather_full_tensor(tensor: Any) -> torch.Tensor:
    """Return the unsharded `tensor`. This is a collective if it is sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def get_shard_dimensions(tensor: Any) -> tuple[int, int] | None:
    """Return the sharded dimensions of the mesh and of `tensor`, or `None` if it is replicated."""
    from torch.distributed.tensor import Replicate, Shard

    splits = [(axis, each) for axis, each in enumerate(tensor.placements) if each != Replicate()]
    if not splits:
        return None
    if len(splits) > 1 or type(splits[0][1]) is not Shard:
        raise NotImplementedError(
            f"a tensor has the placements {tensor.placements}, as under tensor parallelism, which "
            "the runner does not support; shard the model with fully_shard alone"
        )
    return splits[0][0], splits[0][1].dim
