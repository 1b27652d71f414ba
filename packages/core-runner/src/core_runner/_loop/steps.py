"""The path of a batch: fetch, count, transfer, step, measure, hooks."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from core_runner._checkpoint.run_state import RunState
from core_runner._data.cursor import LoaderCursor
from core_runner._loggers.console import ProgressReporter
from core_runner._loop.clock import Clock
from core_runner._loop.hooks import Hooks
from core_runner._loop.interfaces import RunnerProtocol, Task
from core_runner._loss.loss_tracer import LossTracer
from core_runner._loss.weighting import LossWeighting, create_weighting
from core_runner._metrics.meter import Meter
from core_runner._models.packed_attention import PackedAttentionGuard
from core_runner._replay.generators import GeneratorAdapter
from core_runner._step.eager import Step, StepResult
from core_runner._step.schedulers import Schedulers
from core_runner._utils.batches import ItemCount, Microbatch
from core_runner._utils.determinism import reseed_recurrent_dropout
from core_runner._utils.errors import CheckpointError


@dataclass(frozen=True, slots=True)
class ActivePass:
    """The objects that belong to one pass. A requested evaluation nests a pass in another."""

    cursor: LoaderCursor
    meter: Meter
    weighting: LossWeighting


@dataclass(kw_only=True, slots=True)
class StepExecutor:
    """Runs training steps and evaluation batches.

    Attributes:
        accumulate: The number of microbatches in a step on this rank.
        transfer: Moves a batch to the device.
        device_generator: The accelerator's global generator, in a deterministic run.
        on_loader_failure: Saves a checkpoint after a loader has raised, if there is a `logdir`.
    """

    runner: RunnerProtocol
    task: Task
    state: RunState
    step: Step
    schedulers: Schedulers
    hooks: Hooks
    clock: Clock
    progress: ProgressReporter
    accumulate: int
    transfer: Callable[[Any], Any]
    device_generator: GeneratorAdapter | None
    packing_guard: PackedAttentionGuard | None
    on_loader_failure: Callable[[LoaderCursor], None] | None

    _eager_stance: ExitStack | None = field(default=None, init=False)
    _has_reported_measuring: bool = field(default=False, init=False)

    @contextmanager
    def enter_pass(self, cursor: LoaderCursor, meter: Meter) -> Iterator[ActivePass]:
        """Choose how the batches of `cursor` are weighted, from the runner's current loss."""
        with self.task.configure_loss() as loss_spec:
            weighting = create_weighting(
                loss_spec,
                self.step.strategy,
                self.step.optimizers.all,
                meter,
                accumulate=self.accumulate,
                is_training=cursor.is_training,
                may_modify_batches=bool(self.hooks.on_batch_start),
            )
            try:
                yield ActivePass(cursor, meter, weighting)
            finally:
                self._end_eager_stance()

    def train_step(self, active: ActivePass, *, can_save: bool) -> StepResult | None:
        """Run one step. Return `None` if the loader is exhausted on all ranks.

        Args:
            active: The training pass.
            can_save: Whether a checkpoint may be saved if the loader raises.
        """
        runner, step, cursor = self.runner, self.step, active.cursor
        strategy, optimizers = step.strategy, step.optimizers

        # All microbatches are fetched first, since each one's weight depends on the step's total.
        microbatches = self._fetch(active, self.accumulate, can_save=can_save)
        planned_count = strategy.plan_step(microbatches, cursor.name, cursor.position)
        if not microbatches:
            return None
        if strategy.communicator.has_group:  # A callback may have frozen or unfrozen parameters.
            runner.model, runner.criterion = strategy.get_training_modules()

        step.begin(microbatches)
        for microbatch in microbatches:
            with strategy.enter_microbatch(microbatch):
                self._begin_batch(microbatch)
                loss, detached_loss = self._forward(active, microbatches, microbatch)
                optimizers.set_manual_optimization(loss is None)
                strategy.on_forward_end(runner.batch, loss)
                if loss is not None:
                    step.backward(loss, microbatch.weight)
            self._end_batch(active, microbatch, detached_loss)
        result = step.update()

        self.clock.update_elapsed()
        if step.precision.uses_loss_scaling:
            active.meter.commit_pending(keep=result.has_stepped)
        if result.has_stepped or optimizers.manual_optimization:
            item_count = active.weighting.count_progress(microbatches, planned_count)
            self.state.item_counter.add(item_count)
        if result.has_stepped:
            self._end_step(active.meter, microbatches, result)
        if not optimizers.manual_optimization:
            step.zero_grad()
        return result

    def evaluate_batch(self, active: ActivePass) -> bool:
        """Evaluate one batch. Return whether this rank's loader still had one."""
        microbatches = self._fetch(active, 1, can_save=True)
        for microbatch in self.step.strategy.pad_evaluation(microbatches):
            self._begin_batch(microbatch)
            _, detached_loss = self._forward(active, microbatches, microbatch)
            self._end_batch(active, microbatch, detached_loss)
        return bool(microbatches)

    def _fetch(self, active: ActivePass, batch_count: int, *, can_save: bool) -> list[Microbatch]:
        """Fetch up to `batch_count` batches. If any rank's loader raises, all save and raise."""
        if self.on_loader_failure is None or not can_save:
            return self._fetch_and_count(active, batch_count)
        communicator = self.step.strategy.communicator
        try:
            if communicator.world_size == 1:
                return self._fetch_and_count(active, batch_count)
            with communicator.propagate_errors():
                return self._fetch_and_count(active, batch_count)
        except CheckpointError:  # The loader's replay found changed data, so nothing is saved.
            raise
        except Exception:
            self.on_loader_failure(active.cursor)
            raise

    def _fetch_and_count(self, active: ActivePass, batch_count: int) -> list[Microbatch]:
        cursor, start_time = active.cursor, time.monotonic()
        batches = cursor.fetch_batches(batch_count)
        if cursor.is_training:
            self.state.data_wait_seconds += time.monotonic() - start_time
        return [
            active.weighting.create_microbatch(*self.task.unwrap_batch(batch, cursor.loader))
            for batch in batches
        ]

    def _begin_batch(self, microbatch: Microbatch) -> None:
        """Move the batch to the device, and fire `on_batch_start`."""
        runner = self.runner
        if self.device_generator is not None:
            reseed_recurrent_dropout(self.device_generator)
        runner.batch = self.transfer(microbatch.batch)
        runner.batch_metrics, runner.output = {}, None
        if not microbatch.is_dummy:
            runner.dataloader_idx = microbatch.dataloader_idx
            for hook in self.hooks.on_batch_start:
                hook(runner)
        if self.packing_guard is not None:
            self.packing_guard.set_batch(runner.batch)

    def _forward(
        self, active: ActivePass, microbatches: list[Microbatch], microbatch: Microbatch
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Return the loss and a detached copy. `microbatch.weight` is final afterwards."""
        runner, weighting = self.runner, active.weighting
        weighting.prepare(microbatches, microbatch, runner.batch)
        if weighting.is_measured:
            loss, tracer = self._forward_measured(active, microbatch)
        else:
            loss, tracer = self.step.forward(runner.batch), None
        if loss is None:
            return None, None
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            actual = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
            raise ValueError(
                f"the loss must be a tensor of one value, the mean over items, but got {actual}"
            )
        weighting.finalize(microbatches, microbatch, loss, tracer, runner.batch_metrics)
        runner.batch_metrics[runner.loss_key] = detached_loss = loss.detach()
        return loss, detached_loss

    def _forward_measured(
        self, active: ActivePass, microbatch: Microbatch
    ) -> tuple[Any, LossTracer | None]:
        """Return the loss, and the tracer that recorded its operations if its count matters."""
        state, spec, batch = self.state, active.weighting.spec, self.runner.batch
        is_training = active.cursor.is_training
        # Manual optimization has finished its backward before a measured count could weight it,
        # and a dummy batch adds nothing to an evaluation.
        is_count_unused = state.is_manual_optimization if is_training else microbatch.is_dummy
        if is_count_unused:
            loss, tracer = self.step.forward(batch), None
        else:
            tracer = LossTracer(batch, spec.count_rows(microbatch.batch))
            if spec.trace_criterion is None:
                self._begin_eager_stance()
            tracing = tracer if spec.trace_criterion is None else spec.trace_criterion(tracer)
            loss = self.step.forward_traced(batch, tracing)
            if loss is not None and not self._has_reported_measuring:
                self._has_reported_measuring = True
                self.progress.log_message(
                    "measuring the loss's item count on every batch of loader "
                    f"{active.cursor.name!r}; those batches run eagerly and more slowly, unless "
                    "you override count_items(batch)"
                )
        if is_training:
            state.is_manual_optimization = loss is None
        return loss, tracer

    def _begin_eager_stance(self) -> None:
        """Disable `torch.compile`, which hides operations from the tracer.

        It stays disabled until after backward, which may recompute checkpointed activations.
        """
        self._eager_stance = ExitStack()
        self._eager_stance.enter_context(torch.compiler.set_stance("force_eager"))

    def _end_eager_stance(self) -> None:
        if self._eager_stance is not None:
            self._eager_stance.close()
            self._eager_stance = None

    def _end_batch(
        self, active: ActivePass, microbatch: Microbatch, detached_loss: torch.Tensor | None
    ) -> None:
        """Run the metrics, fire `on_batch_end`, and add `batch_metrics` to the meter."""
        self._end_eager_stance()
        if microbatch.is_dummy:
            return
        runner, meter, item_count = self.runner, active.meter, microbatch.item_count
        if meter.has_metrics:
            target = self.task.select_target(runner.batch) if meter.needs_target else None
            output = self.task.select_output(runner.output)
            meter.measure(output, target, item_count, runner.batch_metrics, runner.batch)
        for hook in self.hooks.on_batch_end:
            hook(runner)
        meter.add(runner.batch_metrics, item_count, detached_loss)
        progress = self.progress
        counter = progress.trained_items if active.cursor.is_training else progress.evaluated_items
        counter.add(item_count)

    def _end_step(self, meter: Meter, microbatches: list[Microbatch], result: StepResult) -> None:
        """Count the step, advance the schedulers, and fire `on_step_end`."""
        runner, state = self.runner, self.state
        state.step += 1
        if result.grad_norm is not None:
            state.grad_norm = result.grad_norm
            meter.add_grad_norm(result.grad_norm)
        self.schedulers.advance("step")
        if not self.hooks.on_step_end:
            return
        batch_names = set(runner.batch_metrics)
        self.hooks.fire("on_step_end")
        # An entry that the hooks add to `batch_metrics` applies to all microbatches of the step.
        if added := {
            name: x for name, x in runner.batch_metrics.items() if name not in batch_names
        }:
            item_count: ItemCount = sum(microbatch.item_count for microbatch in microbatches)
            meter.add(added, item_count, None)
            meter.commit_pending(keep=True)
