"""Setting up one pass over a loader, and validating it when it ends."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import torch

from core_runner._callbacks.averaging import WeightAverager
from core_runner._checkpoint.run_state import RunState
from core_runner._data.cursor import LoaderCursor
from core_runner._distributed.strategy import SingleProcessStrategy
from core_runner._loop.hooks import Hooks
from core_runner._loop.interfaces import RunnerProtocol
from core_runner._loss.count_rules import has_only_ignored_labels
from core_runner._metrics.meter import Meter
from core_runner._models.models import set_modes, use_mode
from core_runner._step.optimizers import Optimizers
from core_runner._utils import rng

# The runner's attributes that describe a pass. A requested evaluation restores them afterwards.
_PASS_ATTRIBUTES = (
    "loader_key",
    "is_train_loader",
    "is_requested_evaluation",
    "dataloader_idx",
    "batch",
    "output",
    "batch_metrics",
    "loader_metrics",
)


@dataclass(frozen=True, kw_only=True, slots=True)
class PassManager:
    """Switches the runner, the modules, the weights and the generators between passes."""

    runner: RunnerProtocol
    state: RunState
    seed: int
    strategy: SingleProcessStrategy
    optimizers: Optimizers
    averaging: WeightAverager
    meters: Mapping[str, Meter]
    hooks: Hooks

    def track_averages(self) -> AbstractContextManager[None]:
        """Return the context of a run that trains, in which averaged weights are maintained."""
        return self.averaging.track_training(self.strategy.models.model, self.optimizers.all)

    def broadcast_averages(self) -> None:
        """Give all ranks rank 0's averaged buffers."""
        self.strategy.broadcast_tensors(self.averaging.get_buffer_averages())

    def restore_training_rng(self) -> None:
        """Move the generator states that a checkpoint supplied into the global generators."""
        if self.state.training_rng_state is not None:
            rng.set_state(self.state.training_rng_state, self.runner.device)
            self.state.training_rng_state = None

    @contextmanager
    def enter(self, cursor: LoaderCursor, *, is_requested: bool) -> Iterator[None]:
        """Configure everything for training or evaluating `cursor`, and restore it afterwards."""
        runner, state, models = self.runner, self.state, self.strategy.models
        with ExitStack() as stack:
            stack.callback(setattr, state, "active_loader", state.active_loader)
            for name in ("model", "criterion", *(_PASS_ATTRIBUTES if is_requested else ())):
                stack.callback(setattr, runner, name, getattr(runner, name))

            state.active_loader = runner.loader_key = cursor.name
            runner.is_train_loader = cursor.is_training
            runner.is_requested_evaluation, runner.loader_metrics = is_requested, {}
            if cursor.is_training:
                stack.enter_context(self.strategy.enter_training_pass())
                runner.model, runner.criterion = self.strategy.get_training_modules()
            else:
                stack.enter_context(self.strategy.enter_evaluation_pass())
                self.broadcast_averages()
                stack.enter_context(self.averaging.use_averaged_weights())
                stack.enter_context(self._use_evaluation_rng(cursor))
                runner.model, runner.criterion = models.model, models.criterion
            stack.enter_context(use_mode(models.roots, training=cursor.is_training))
            stack.enter_context(torch.set_grad_enabled(cursor.is_training))
            yield

    @contextmanager
    def _use_evaluation_rng(self, cursor: LoaderCursor) -> Iterator[None]:
        """Give an evaluation its own random stream, so that it cannot affect training."""
        device, rank = self.runner.device, self.strategy.communicator.rank
        self.state.training_rng_state = training_state = rng.get_state(device)
        if cursor.is_open and cursor.rng_state is not None:
            rng.set_state(cursor.rng_state, device)
        else:
            rng.seed_all(rng.derive_seed(self.seed, rank, cursor.name), device)
        try:
            yield
        finally:
            cursor.rng_state = rng.get_state(device) if cursor.is_open else None
            rng.set_state(training_state, device)
            self.state.training_rng_state = None

    def begin(self, cursor: LoaderCursor, *, is_requested: bool) -> None:
        """Open a pass and fire `on_loader_start`, or restore the modes of a resumed pass."""
        models = self.strategy.models
        if cursor.is_open:
            set_modes(models.roots, cursor.module_modes)
            return
        cursor.begin_pass(self.state.epoch, is_requested=is_requested)
        self.meters[cursor.name].reset()
        self.hooks.fire("on_loader_start")
        cursor.module_modes = models.get_modes()

    def compute_result(self, cursor: LoaderCursor) -> None:
        """Set `loader_metrics` and the loader's `epoch_metrics`. This is a collective."""
        result = self.meters[cursor.name].compute_result()
        self.runner.loader_metrics = self.state.epoch_metrics[cursor.name] = result

    def end(self, cursor: LoaderCursor, *, has_stepped: bool) -> None:
        """Validate and close a pass whose loader is exhausted. Call `compute_result` first."""
        if not self.strategy.communicator.all_reduce_any(cursor.position > 0):
            raise ValueError(
                f"loader {cursor.name!r} gave no batch in epoch {self.state.epoch}; it is empty, "
                "or it is an exhausted iterator: pass an iterable that can be iterated again"
            )
        if cursor.is_training:
            if not has_stepped:
                self.optimizers.refuse_pass_without_step(cursor.name)
            self.require_items(cursor)
        cursor.end_pass()
        if not cursor.is_requested:
            self.state.remaining_loaders.remove(cursor.name)

    def require_items(self, cursor: LoaderCursor) -> None:
        """Raise on all ranks if the training pass of the latest result had no items."""
        runner = self.runner
        # An unmeasured mean whose denominator is clamped counts rows, but is exactly zero.
        has_masked_loss = runner.loader_metrics.get(runner.loss_key) == 0 and (
            self.strategy.communicator.all_reduce_any(has_only_ignored_labels(runner.batch))
        )
        if has_masked_loss or not self.meters[cursor.name].has_items:
            raise ValueError(
                f"loader {cursor.name!r} had no items to train on in epoch {self.state.epoch}: "
                "every label is ignored (-100), or every mask, weight or count is 0; check how "
                "the labels and masks are built"
            )
