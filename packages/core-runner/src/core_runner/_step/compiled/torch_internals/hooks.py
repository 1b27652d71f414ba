"""Read and emulate the hooks of tensors, optimizers and DDP, which a kernel bypasses."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

_optimizer_module: Any = sys.modules[Optimizer.__module__]


def are_leaves_without_hooks(tensors: Iterable[torch.Tensor]) -> bool:
    """Return whether autograd would only accumulate each tensor's gradient into its `grad`."""
    for tensor in tensors:
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks or not tensor.is_leaf:
            return False
    return True


def get_step_hooks(optimizer: Optimizer) -> tuple[list[Any], list[Any]]:
    """Return the hooks that `optimizer.step()` calls before and after the update."""
    before = _optimizer_module._global_optimizer_pre_hooks, optimizer._optimizer_step_pre_hooks
    after = _optimizer_module._global_optimizer_post_hooks, optimizer._optimizer_step_post_hooks
    return [*before[0].values(), *before[1].values()], [*after[0].values(), *after[1].values()]


def has_replaced_step(optimizer: Optimizer) -> bool:
    """Return whether `step` was replaced, other than by a scheduler's call tracker."""
    step = vars(optimizer).get("step")
    return step is not None and not hasattr(step, "_wrapped_by_lr_sched")


def mark_step_called(optimizer: Any) -> None:
    """Set the flag by which schedulers check that `optimizer.step()` was called."""
    optimizer._opt_called = True


def broadcast_buffers(wrapper: Any) -> None:
    """Synchronize buffers now, as the DDP `wrapper` would at the start of its next forward."""
    if wrapper.will_sync_module_buffers():
        wrapper._sync_buffers()
        wrapper.require_forward_param_sync = False
