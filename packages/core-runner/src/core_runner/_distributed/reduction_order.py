"""A reproducible order for DDP's gradient reduction.

A gradient's offset in its bucket determines the order in which the ranks' values are added, and DDP
rebuilds its buckets after its first steps. Those steps would therefore round differently after a
resume than in an uninterrupted run.
"""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel


def set_reproducible_reduction_order(wrapper: DistributedDataParallel) -> None:
    """Make `wrapper` reduce in the same order in its first step as in all later ones."""
    if wrapper.static_graph:  # It would record the probe as its static graph.
        with suppress(RuntimeError):  # The user's own wrapper may have a hook already.
            wrapper.register_comm_hook(wrapper.process_group, _average_in_rank_order)
    elif not wrapper.find_unused_parameters:  # With that option, DDP keeps its buckets.
        _rebuild_buckets(wrapper)


def _average_in_rank_order(
    group: Any,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> Future[torch.Tensor]:
    """Average `bucket` by a reduce-scatter in rank order and an all-gather.

    This sends as many bytes as an all-reduce.
    """
    gradients: torch.Tensor = bucket.buffer()
    world_size = group.size()
    if gradients.is_sparse:  # A sparse gradient has its own bucket.
        return allreduce_hook(group, bucket)
    padded = nn.functional.pad(gradients / world_size, (0, -len(gradients) % world_size))
    parts = torch.empty_like(padded)
    dist.all_to_all_single(parts, padded, group=group)
    total, *others = parts.chunk(world_size)
    for other in others:
        total += other
    gathering: Any = dist.all_gather(list(padded.chunk(world_size)), total, group, async_op=True)

    def remove_padding(gathered: Future[Any]) -> torch.Tensor:
        gathered.wait()
        gradients.copy_(padded[: len(gradients)])
        return gradients

    return gathering.get_future().then(remove_padding)  # type: ignore[no-any-return]


class _Probe(nn.Module):
    """A module whose output depends on each trainable parameter of `module`, in their order."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.probed = module

    def forward(self, _: None) -> Any:  # A wrapper with `device_ids` fails without an argument.
        sparse = {
            each.weight
            for each in self.probed.modules()
            if isinstance(each, (nn.Embedding, nn.EmbeddingBag)) and each.sparse
        }
        return sum(
            nn.functional.embedding(p.new_zeros(1, dtype=torch.long), p, sparse=True).sum()
            if p in sparse
            else p.sum().real
            for p in self.probed.parameters()
            if p.requires_grad
        )


def _rebuild_buckets(wrapper: DistributedDataParallel) -> None:
    """Trigger the rebuild of the buckets with a backward pass through a `_Probe`."""
    module = wrapper.module
    wrapper.module = _Probe(module)
    try:
        with torch.enable_grad():
            wrapper(None).backward()
    finally:
        wrapper.module = module
    module.zero_grad()
