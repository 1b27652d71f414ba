"""The compiled training step.

Forward, backward, clipping and the update are fused into one kernel if no other code has to run in
between. Otherwise forward and backward form one kernel, and clipping and the update another.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core_runner._step.compiled import gradients
from core_runner._step.compiled.backend import CallContext
from core_runner._step.compiled.cuda_graphs.launcher import CudaGraphLauncher, supports_graphs
from core_runner._step.compiled.function import CompiledFunction, FallbackLogger
from core_runner._step.compiled.kernel import Launcher
from core_runner._step.compiled.optimizers import CompiledOptimizers
from core_runner._step.compiled.torch_internals.compatibility import require_torch_version
from core_runner._step.compiled.torch_internals.dynamo import apply_tracing_settings
from core_runner._step.compiled.torch_internals.errors import require_cpp_compiler
from core_runner._step.compiled.torch_internals.hooks import broadcast_buffers
from core_runner._step.eager import Step
from core_runner._utils.batches import Microbatch


@contextmanager
def create_compiled_step(
    eager: Step,
    runner: Any,
    *,
    can_fuse_update: bool,
    cuda_graph: bool,
    needs_gradients: bool,
    log_message: Callable[[str], None],
) -> Iterator[Step]:
    """Yield the step that replaces `eager` for one run.

    Args:
        can_fuse_update: Whether no callback, metric or further batch precedes the update.
        cuda_graph: Whether to replay kernels as CUDA graphs, if the device supports them.
        needs_gradients: Whether a callback or a scheduler may read the gradients after the update.
        log_message: Reports each fallback to eager execution.
    """
    require_torch_version()
    require_cpp_compiler()
    logger = FallbackLogger(log_message)
    if any(hasattr(parameter, "device_mesh") for parameter in eager.strategy.models.parameters()):
        logger.log_once(
            "the step stays eager: a sharded model gathers its weights layer by layer, which one "
            "graph cannot do. To compile the layers, call `compile()` on each before `fully_shard`"
        )
        yield eager
        return
    with apply_tracing_settings(), ExitStack() as cleanup:
        launcher, graph_logger = None, FallbackLogger(log_message, "cuda_graph")
        if cuda_graph and supports_graphs(runner.device):
            launcher = cleanup.enter_context(closing(CudaGraphLauncher(graph_logger.log_once)))
        elif cuda_graph and runner.device.type != "cpu":
            graph_logger.log_once(f"the step runs uncaptured: {runner.device} has no CUDA graphs")
        yield CompiledStep(
            eager,
            runner,
            logger.log_once,
            launcher,
            can_fuse_update=can_fuse_update,
            needs_gradients=needs_gradients,
        )


class CompiledStep(Step):
    """A `Step` whose `forward` also computes the gradients, and the update if it can be fused.

    `backward` and `clip_and_step` then apply or return the results that the kernel has left in the
    batch's `CallContext`.
    """

    def __init__(
        self,
        eager: Step,
        runner: Any,
        log_once: Callable[[str], None],
        launcher: Launcher | None,
        *,
        can_fuse_update: bool,
        needs_gradients: bool,
    ) -> None:
        optimizers, precision, strategy = eager.optimizers, eager.precision, eager.strategy
        super().__init__(eager.compute_loss, optimizers, precision, strategy, eager.max_norm)
        self._runner, self._launcher, self._needs_gradients = runner, launcher, needs_gradients
        self._can_fuse_update = (
            can_fuse_update
            and not precision.uses_loss_scaling
            and not strategy.communicator.has_group
        )
        self._training = CompiledFunction("the training step", log_once, is_training=True)
        self._evaluation = CompiledFunction("evaluation", log_once)
        self._compiled_optimizers = CompiledOptimizers(
            optimizers, strategy, self.max_norm, log_once, launcher
        )
        self._run = precision.autocast(self._run_batch)
        self._empty_context = CallContext()
        self._context = self._empty_context  # Of the latest batch.
        # A rare step that cannot be fused runs eagerly, instead of compiling separate kernels.
        self._is_eager_step = False

    def begin(self, microbatches: list[Microbatch]) -> None:
        self._is_eager_step = self._can_fuse_update and not microbatches[0].weight

    def forward(self, batch: Any) -> Any:
        return self._run(batch)

    def forward_traced(self, batch: Any, tracing: AbstractContextManager[Any]) -> Any:
        """Run this batch eagerly, since a kernel would hide its operations from `tracing`."""
        self._context, self._is_eager_step = self._empty_context, self._can_fuse_update
        with tracing:
            return super().forward(batch)

    def _run_batch(self, batch: Any) -> Any:
        runner = self._runner
        self._context = CallContext(launcher=self._launcher, needs_gradients=self._needs_gradients)
        if not runner.is_train_loader:
            return self._evaluation(self._context, self.compute_loss, batch, {})
        if self._is_eager_step:
            return self.compute_loss(batch)
        if self.precision.uses_loss_scaling:
            self._context.scale = self.precision.scale(torch.ones((), device=runner.device))
        if self._can_fuse_update:
            self._context.plan_update = self._compiled_optimizers.plan_fused_update
        if not self.strategy.wrappers:
            return self._training(self._context, self._handle_batch, batch, {})

        # Dynamo cannot trace DDP's wrappers. `backward` passes the gradients through them.
        for wrapper in self.strategy.wrappers:
            broadcast_buffers(wrapper)
        wrapped, models = (runner.model, runner.criterion), self.strategy.models
        runner.model, runner.criterion = models.model, models.criterion
        try:
            eager = partial(self._handle_batch_wrapped, wrapped)
            return self._training(self._context, self._handle_batch, batch, {}, eager)
        finally:
            runner.model, runner.criterion = wrapped

    def _handle_batch(self, batch: Any) -> Any:
        loss = self.compute_loss(batch)
        metrics = self._runner.batch_metrics
        for name, value in list(metrics.items()):
            if isinstance(value, torch.nn.Parameter):  # It may be updated before it is read.
                metrics[name] = value.detach()
        return loss

    def _handle_batch_wrapped(self, modules: tuple[Any, Any], batch: Any) -> Any:
        self._runner.model, self._runner.criterion = modules
        return self.compute_loss(batch)

    def backward(self, loss: Tensor, weight: float | Tensor) -> None:
        if self._context.sources:
            gradients.apply_gradients(self._context, weight, self.strategy.wrappers)
        elif not self._context.is_updated:
            super().backward(loss, weight)

    def clip_and_step(self) -> Tensor | None:
        context = self._context
        if context.is_updated:
            return context.norm
        if self._is_eager_step:
            return super().clip_and_step()
        return self._compiled_optimizers.clip_and_step(has_compiled_gradients=bool(context.sources))

    def zero_grad(self) -> None:
        context, self._context = self._context, self._empty_context
        if context.needs_gradients or not context.is_updated:
            super().zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {
            "training": self._training.eager_reason,
            "evaluation": self._evaluation.eager_reason,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._training.eager_reason = state.get("training")
        self._evaluation.eager_reason = state.get("evaluation")
