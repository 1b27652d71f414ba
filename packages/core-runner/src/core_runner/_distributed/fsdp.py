"""Training a model that the script has sharded with `fully_shard`.

Each forward gathers weights from all ranks, so all ranks must run the same number of batches, in
evaluation too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import get_total_norm

from core_runner._distributed.collectives import Communicator
from core_runner._distributed.ddp import DDPStrategy, broadcast, is_callable
from core_runner._models.dtensors import (
    get_local_tensor,
    get_shard_dimensions,
    group_by_mesh,
    is_sharded,
)
from core_runner._models.models import Models
from core_runner._models.parameters import clip_gradients
from core_runner._utils.batches import Microbatch


class FSDPStrategy(DDPStrategy):
    """Runs sharded modules as they are, and replicates the others, such as a criterion, by DDP."""

    def __init__(
        self, models: Models, communicator: Communicator, options: Mapping[str, Any] | None
    ) -> None:
        super().__init__(models, communicator, options)
        self._sharded = _find_sharded_modules(models.roots)
        _reshard(self._sharded)

    @property
    def is_sharded(self) -> bool:
        return True

    @property
    def has_unique_weights(self) -> bool:
        return True

    def _is_broadcasting_buffers(self) -> bool:
        return False

    def broadcast_model(self, *, buffers_only: bool) -> None:
        super().broadcast_model(buffers_only=buffers_only)
        for parameter in () if buffers_only else self._get_sharded_parameters():
            mesh, local = parameter.device_mesh, get_local_tensor(parameter)
            for axis, placement in enumerate(parameter.placements):
                if placement.is_replicate() and local.numel():
                    group = mesh.get_group(axis)
                    broadcast(local, self.models.device, dist.get_global_rank(group, 0), group)

    def _get_sharded_parameters(self) -> list[Any]:
        return list(filter(is_sharded, self.models.parameters()))

    @contextmanager
    def enter_training(self, optimizers: list[torch.optim.Optimizer]) -> Iterator[None]:
        with (
            super().enter_training(optimizers),
            keep_sharded(self.models.roots),
            ExitStack() as stack,
        ):
            for optimizer in optimizers:
                stack.enter_context(_split_mixed_groups(optimizer))
            yield

    @contextmanager
    def enter_evaluation_pass(self) -> Iterator[None]:
        with super().enter_evaluation_pass(), keep_sharded(self.models.roots):
            yield

    def _wrap(self, module: nn.Module) -> Any:
        if not is_callable(module) or not any(map(is_sharded, module.parameters())):
            return super()._wrap(module)
        for name, parameter in module.named_parameters():
            if parameter.requires_grad and not is_sharded(parameter):
                raise ValueError(
                    f"parameter {name} is trained but not sharded, so nothing would average its "
                    "gradient; call fully_shard on the whole model too, after its layers"
                )
        return module

    def _get_required_batch_count(self, max_batch_count: int) -> int:
        """Require every batch: FSDP reduces after each one, to keep gradients sharded."""
        return max_batch_count

    @contextmanager
    def enter_microbatch(self, microbatch: Microbatch) -> Iterator[None]:
        with super().enter_microbatch(microbatch):
            yield
        if microbatch.is_last:
            _reshard(self._sharded)  # A module may have run without taking part in backward.

    def _register_gradient_hook(self, hook: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Also register `hook` on the gathered parameters, which exist only during a forward."""
        super()._register_gradient_hook(hook)
        hooked: set[nn.Parameter] = set()

        def on_forward_start(module: nn.Module, _: object) -> None:
            for each in set(module.parameters()) - hooked:
                if each.requires_grad and not is_sharded(each):
                    hooked.add(each)
                    self._gradient_hooks.enter_context(each.register_hook(hook))  # type: ignore[no-untyped-call]

        for module in {part for each in self._sharded for part in each.modules()}:
            self._gradient_hooks.enter_context(module.register_forward_pre_hook(on_forward_start))

    def clip_gradients(self, parameters: list[torch.Tensor], max_norm: float) -> torch.Tensor:
        """Clip by the joint norm. torch's function rejects tensors on different meshes."""
        by_group = defaultdict(list)
        for parameter in parameters:
            if parameter.grad is not None and is_sharded(parameter):
                by_group[_get_shard_group(parameter)].append(get_local_tensor(parameter.grad))
        plain = [parameter for parameter in parameters if not is_sharded(parameter)]
        device = self.models.device
        squares = clip_gradients(plain, torch.inf).to(device, torch.float32).square()
        for group, gradients in by_group.items():
            square = get_total_norm(gradients).to(device, torch.float32).square()
            if group is not None:
                dist.all_reduce(square, group=group)
            squares += square
        norm = squares.sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for parameter in parameters:
            if parameter.grad is not None:
                gradient = get_local_tensor(parameter.grad)
                gradient.mul_(factor.to(gradient.device))
        return norm


@contextmanager
def keep_sharded(roots: list[nn.Module]) -> Iterator[None]:
    """Reshard `roots` after each forward without gradients, and before and after the block.

    FSDP keeps the root module unsharded until backward. Without a backward, `parameters()` would
    return that copy, and later changes to the shards would have no effect.
    """
    modules = _find_sharded_modules(roots)
    inner = {part for each in modules for child in each.children() for part in child.modules()}

    def on_forward_end(*_: object) -> None:
        if not torch.is_grad_enabled():
            _reshard(modules)

    with ExitStack() as stack:
        _reshard(modules)
        stack.callback(_reshard, modules)
        for module in set(modules) - inner:
            stack.enter_context(module.register_forward_hook(on_forward_end))
        yield


@contextmanager
def _split_mixed_groups(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Give each mesh its own parameter group during `optimizer.step`.

    The `foreach` and `fused` kernels reject a list that mixes sharded and plain tensors.
    """

    def split_groups(*_: object) -> None:
        added_groups = []
        for group in optimizer.param_groups:
            partitions = group_by_mesh(group["params"])
            if len(partitions) > 1 and (
                group.get("foreach", False) is not False or group.get("fused")
            ):
                merge.callback(group.update, params=group["params"])
                added_groups += [group | {"params": partition} for partition in partitions[1:]]
                group["params"] = partitions[0]
        if added_groups:
            merge.callback(setattr, optimizer, "param_groups", optimizer.param_groups)
            optimizer.param_groups = [*optimizer.param_groups, *added_groups]

    with (
        ExitStack() as merge,
        optimizer.register_step_pre_hook(split_groups),
        optimizer.register_step_post_hook(lambda *_: merge.close()),
    ):
        yield


def _find_sharded_modules(roots: list[nn.Module]) -> list[Any]:
    return [each for root in roots for each in root.modules() if isinstance(each, FSDPModule)]


def _reshard(modules: list[Any]) -> None:
    for module in modules:
        module.reshard()


def _get_shard_group(parameter: Any) -> Any:
    """Return the process group across which `parameter` is sharded, if any."""
    split = get_shard_dimensions(parameter)
    return split and parameter.device_mesh.get_group(split[0])
