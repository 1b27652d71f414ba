"""Selecting the distributed strategy, and rejecting setups that no strategy supports."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from core_runner._distributed.collectives import Communicator
from core_runner._distributed.ddp import DDPStrategy
from core_runner._distributed.strategy import SingleProcessStrategy
from core_runner._models.dtensors import get_shard_dimensions, is_sharded
from core_runner._models.models import Models

_FSDP2_HINT = "shard the model with torch.distributed.fsdp.fully_shard alone"


def choose_strategy(
    models: Models,
    optimizers: list[Optimizer],
    communicator: Communicator,
    ddp_options: Mapping[str, Any] | None,
) -> SingleProcessStrategy:
    if not communicator.has_group:
        return SingleProcessStrategy(models, communicator)
    with communicator.propagate_errors():
        _refuse_legacy_sharding(models, optimizers)
        _refuse_other_parallelism(models, communicator)
        if optimizers:
            _refuse_sparse_gradients(models)
    if optimizers:
        _refuse_different_models(models, communicator)
    if not has_fsdp_modules(models.roots):
        return DDPStrategy(models, communicator, ddp_options)
    if torch.__version__ < "2.7":  # Its FSDP2 does not run on the CPU, and so cannot be tested.
        raise NotImplementedError(
            f"a model sharded with fully_shard needs torch 2.7 or later, not {torch.__version__}; "
            "upgrade torch, or do not shard the model"
        )
    from core_runner._distributed.fsdp import FSDPStrategy  # Importing FSDP takes most of a second.

    return FSDPStrategy(models, communicator, ddp_options)


def has_fsdp_modules(roots: list[nn.Module]) -> bool:
    if "torch.distributed.fsdp" not in sys.modules:
        return False
    return any(_is_instance_of(module, "FSDPModule") for root in roots for module in root.modules())


def keep_fsdp_sharded(roots: list[nn.Module]) -> AbstractContextManager[None]:
    """Return `fsdp.keep_sharded(roots)`, without importing FSDP if `roots` do not use it."""
    if not has_fsdp_modules(roots):
        return nullcontext()
    from core_runner._distributed.fsdp import keep_sharded

    return keep_sharded(roots)


def _is_instance_of(value: object, class_name: str) -> bool:
    """Like `isinstance`, for a torch class that would be slow to import."""
    return any(cls.__name__ == class_name for cls in type(value).__mro__)


def _refuse_legacy_sharding(models: Models, optimizers: list[Optimizer]) -> None:
    if any(_is_instance_of(module, "FullyShardedDataParallel") for module in models.modules()):
        raise NotImplementedError(
            f"FullyShardedDataParallel (FSDP1) is not supported; {_FSDP2_HINT}"
        )
    if any(_is_instance_of(optimizer, "ZeroRedundancyOptimizer") for optimizer in optimizers):
        raise NotImplementedError(
            f"ZeroRedundancyOptimizer is not supported; use a plain optimizer and {_FSDP2_HINT}, "
            "which shards the optimizer's state too"
        )


def _refuse_other_parallelism(models: Models, communicator: Communicator) -> None:
    roots = [module for module in models.modules() if _is_instance_of(module, "FSDPModule")]
    managed = {parameter for module in roots for parameter in module.parameters()}
    for name, parameter in models.named_parameters().items():
        if not is_sharded(parameter):
            continue
        mesh: Any = parameter.device_mesh  # type: ignore[attr-defined]
        axis, _ = get_shard_dimensions(parameter) or (mesh.ndim - 1, None)
        if (
            parameter not in managed
            or mesh.size() != communicator.world_size
            or axis != mesh.ndim - 1
        ):
            raise NotImplementedError(
                f"{name} is laid out for tensor or pipeline parallelism, which is not supported; "
                f"{_FSDP2_HINT}, on a mesh of all {communicator.world_size} ranks"
            )


def _refuse_sparse_gradients(models: Models) -> None:
    uses_nccl = f"{models.device.type}:nccl" in dist.get_backend_config()
    for module in models.modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
            weight = module.weight
            if weight.requires_grad and (uses_nccl or is_sharded(weight)):
                raise NotImplementedError(
                    f"{module} has sparse gradients, which {'NCCL' if uses_nccl else 'FSDP'} "
                    "cannot reduce; build it with sparse=False"
                )


def _refuse_different_models(models: Models, communicator: Communicator) -> None:
    shapes = [() if nn.parameter.is_lazy(x) else tuple(x.shape) for x in models.parameters()]
    if not communicator.is_equal_on_all_ranks((list(models.named_parameters()), shapes)):
        raise NotImplementedError(
            "the ranks' models differ in their parameters' names or shapes; build the same model "
            "on each rank. Pipeline parallelism is not supported"
        )
