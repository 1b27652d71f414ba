"""Decide which part of the update runs in a kernel, and run the rest eagerly."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from core_runner._distributed.strategy import SingleProcessStrategy
from core_runner._step.compiled.backend import is_dense_tensor
from core_runner._step.compiled.kernel import Launcher
from core_runner._step.compiled.torch_internals.errors import CompileError
from core_runner._step.compiled.torch_internals.hooks import (
    are_leaves_without_hooks,
    get_step_hooks,
    has_replaced_step,
)
from core_runner._step.compiled.update import rules
from core_runner._step.compiled.update.plan import UpdatePlan, run_update_kernel
from core_runner._step.optimizers import Optimizers
from core_runner._utils.checks import is_package_function


class CompiledOptimizers:
    """Clips gradients and steps `optimizers`, with compiled rules where they exist."""

    def __init__(
        self,
        optimizers: Optimizers,
        strategy: SingleProcessStrategy,
        max_norm: float | None,
        log_once: Callable[[str], None],
        launcher: Launcher | None,
    ) -> None:
        self._optimizers, self._strategy, self._max_norm = optimizers, strategy, max_norm
        self._log_once, self._launcher = log_once, launcher
        self._device = torch.empty(0, device=strategy.models.device).device  # With its index.
        self._cached_plan: UpdatePlan | None = None

    def plan_fused_update(
        self, indices: Sequence[int], trained: Sequence[Tensor]
    ) -> UpdatePlan | None:
        """Return the update to fuse into the backward kernel, or `None` if it must be separate."""
        optimizers = self._optimizers.all
        if not are_leaves_without_hooks(trained):
            return None
        for optimizer in optimizers:
            if self._find_eager_reason(optimizer) or _has_gradients(optimizer):
                return None
        _run_pre_hooks(optimizers)
        has_rule, cached_plan = dict.fromkeys(optimizers, True), self._cached_plan
        if cached_plan is not None and cached_plan.is_valid_for(
            has_rule, self._max_norm, indices, trained
        ):
            return cached_plan
        if not all(map(self._is_compilable, trained)):
            return None
        return self._get_plan(has_rule, self._max_norm, indices, trained)

    def clip_and_step(self, *, has_compiled_gradients: bool) -> Tensor | None:
        """Apply the gradients that the parameters hold, and return their norm if clipping is on."""
        parameters, max_norm, norm = self._optimizers.parameters(), self._max_norm, None
        has_rule = {optimizer: self._has_rule(optimizer) for optimizer in self._optimizers.all}
        trained = [parameter for parameter in parameters if parameter.grad is not None]
        compilable = list(filter(self._is_compilable, trained))
        # Each set of parameters needs a kernel. All ranks must use the same one, or they diverge.
        may_vary = not has_compiled_gradients or self._strategy.communicator.world_size > 1
        if may_vary and len(trained) < sum(parameter.requires_grad for parameter in parameters):
            self._log_once("the update stays eager in steps that leave some parameters unused")
            compilable = []
        if max_norm is not None and len(compilable) < len(trained):
            norm, max_norm = self._strategy.clip_gradients(parameters, max_norm), None

        eager_optimizers = list(has_rule)
        if compilable and (max_norm is not None or any(has_rule.values())):
            _run_pre_hooks(filter(has_rule.get, has_rule))
            try:
                update = self._get_plan(has_rule, max_norm, range(len(compilable)), compilable)
                kernel_norm = run_update_kernel(update, compilable, self._launcher)
                norm, max_norm = norm if max_norm is None else kernel_norm, None
                eager_optimizers = [optimizer for optimizer in has_rule if not has_rule[optimizer]]
            except CompileError as error:
                self._log_once(f"the update stays eager: {error}")
        if max_norm is not None:
            norm = self._strategy.clip_gradients(parameters, max_norm)
        for optimizer in eager_optimizers:
            optimizer.step()
        return norm

    def _get_plan(
        self,
        has_rule: dict[Optimizer, bool],
        max_norm: float | None,
        indices: Sequence[int],
        parameters: Sequence[Tensor],
    ) -> UpdatePlan:
        if self._cached_plan is None or not self._cached_plan.is_valid_for(
            has_rule, max_norm, indices, parameters
        ):
            self._cached_plan = UpdatePlan(has_rule, max_norm, indices, parameters)
        return self._cached_plan

    def _has_rule(self, optimizer: Optimizer) -> bool:
        reason = self._find_eager_reason(optimizer)
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if not reason and not all(map(self._is_compilable, parameters)):
            reason = "a parameter or its gradient is sparse, sharded, complex or on another device"
        if reason:
            self._log_once(f"the update of {type(optimizer).__name__} stays eager: {reason}")
        return not reason

    def _find_eager_reason(self, optimizer: Optimizer) -> str | None:
        if type(optimizer) not in rules.RULES:
            return "only torch's SGD, Adam, AdamW and Adagrad are compiled"
        before, after = get_step_hooks(optimizer)
        if not all(map(is_package_function, before + after)) or has_replaced_step(optimizer):
            return "its step has a hook, or was replaced"
        for group in optimizer.param_groups:
            if group.get("differentiable"):
                return "it is differentiable"
        return None

    def _is_compilable(self, parameter: Tensor) -> bool:
        gradient = parameter.grad
        return (
            is_dense_tensor(parameter)
            and parameter.device == self._device
            and not parameter.is_complex()
            and (gradient is None or gradient.layout == torch.strided)
        )


def _has_gradients(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                return True
    return False


def _run_pre_hooks(optimizers: Iterable[Optimizer]) -> None:
    """Run this package's step hooks, which a kernel bypasses. User hooks force an eager update."""
    for optimizer in optimizers:
        for hook in get_step_hooks(optimizer)[0]:
            hook(optimizer, (), {})
