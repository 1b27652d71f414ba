"""Building a `Loop` from the arguments of `train`, restoring its state, and cleaning up."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from core_runner._callbacks.averaging import WeightAverager
from core_runner._checkpoint.best import BestTracker
from core_runner._checkpoint.config_diff.optimization_state import OptimizationState
from core_runner._checkpoint.logdir import claim_logdir, create_default_logger
from core_runner._checkpoint.manager import CheckpointManager
from core_runner._checkpoint.run_state import RunState
from core_runner._checkpoint.snapshot import Checkpointables, index_stateful_objects
from core_runner._data.cursor import LoaderCursor
from core_runner._data.fingerprint import require_readable, require_same_order
from core_runner._data.introspection import close_loader
from core_runner._data.sharding import shard_loaders
from core_runner._data.transfer import create_transfer, request_pinned_memory
from core_runner._distributed.collectives import Communicator
from core_runner._distributed.launch import select_cuda_device
from core_runner._distributed.strategy_selection import choose_strategy
from core_runner._loggers import LoggerGroup
from core_runner._loggers.console import ProgressReporter
from core_runner._loggers.files import require_no_foreign_files
from core_runner._loop.checkpoints import Checkpointer
from core_runner._loop.clock import Clock, Timer
from core_runner._loop.finite_checks import FiniteChecker
from core_runner._loop.global_batch import describe_global_batch, describe_global_batch_change
from core_runner._loop.hooks import Hooks
from core_runner._loop.hyperparameters import collect_hyperparameters
from core_runner._loop.interfaces import RunnerProtocol, Task
from core_runner._loop.limits import Limits
from core_runner._loop.loop import Loop
from core_runner._loop.passes import PassManager
from core_runner._loop.reporter import Reporter
from core_runner._loop.requests import Requests
from core_runner._loop.settings import Settings
from core_runner._loop.signals import (
    Interrupted,
    defer_signals,
    exit_by_signal,
    exit_on_second_interrupt,
)
from core_runner._loop.steps import StepExecutor
from core_runner._loop.validation import ValidationMonitor
from core_runner._metrics.meter import Meter
from core_runner._metrics.metric import normalize_metrics, select_loader_metrics, split_metrics
from core_runner._models.models import Models
from core_runner._models.packed_attention import guard_packed_attention
from core_runner._replay.generators import get_global_generators
from core_runner._replay.torchdata import save_worker_generators
from core_runner._step.eager import Step
from core_runner._step.optimizers import Optimizers
from core_runner._step.precision import Precision
from core_runner._step.schedulers import Schedulers
from core_runner._utils import rng
from core_runner._utils.checks import as_list
from core_runner._utils.determinism import use_deterministic_algorithms
from core_runner._utils.errors import CheckpointError


@contextmanager
def open_loop(
    runner: RunnerProtocol,
    task: Task,
    settings: Settings,
    state: RunState,
    averaging: WeightAverager,
) -> Iterator[Loop]:
    """Yield a loop that is ready for its first hook. Re-raise a deferred signal after cleanup."""
    try:
        with ExitStack() as cleanup:
            if settings.deterministic:
                cleanup.enter_context(use_deterministic_algorithms(runner.device))
            builder = _LoopBuilder(runner, task, settings, state, averaging, cleanup)
            loop = builder.build()
            builder.start(loop)
            yield loop
        # A signal may have arrived after the last step boundary.
        if late_signal := int(loop.communicator.all_reduce_max([loop.requests.signal])[0]):
            raise Interrupted(late_signal)
    except Interrupted as interrupted:
        signal_number = interrupted.signal_number
    else:
        return
    exit_by_signal(signal_number)


class _LoopBuilder:
    """Creates the components of a run. Those that need cleaning up register with `cleanup`."""

    def __init__(
        self,
        runner: RunnerProtocol,
        task: Task,
        settings: Settings,
        state: RunState,
        averaging: WeightAverager,
        cleanup: ExitStack,
    ) -> None:
        self.runner, self.task, self.settings, self.state = runner, task, settings, state
        self.averaging, self.cleanup, device = averaging, cleanup, runner.device

        # These validate their arguments, so they precede any collective or file access.
        self.hooks = Hooks(runner, as_list(settings.callbacks))
        self.precision = Precision(settings.precision, device, cache_casts=not task.has_custom_step)
        self.models = Models(runner.model, runner.criterion, device)
        self.optimizers = Optimizers(as_list(settings.optimizer), settings.list_automatic_options())
        self.schedulers = Schedulers(
            as_list(settings.scheduler), settings.scheduler_interval, self.optimizers.all
        )

        cleanup.enter_context(select_cuda_device(device))
        self.communicator = communicator = Communicator(device)
        runner.rank, runner.world_size = communicator.rank, communicator.world_size
        self.seed = communicator.broadcast_from_rank_zero(int(settings.seed))
        self.strategy = choose_strategy(
            self.models, self.optimizers.all, communicator, settings.ddp_options
        )

        self.progress = ProgressReporter(enabled=settings.verbose and communicator.is_rank_zero)
        loggers = settings.loggers
        if loggers is None:
            loggers = create_default_logger(settings.checkpoint)
        self.loggers = LoggerGroup(loggers, settings.optimizer, enabled=communicator.is_rank_zero)
        self.writer = cleanup.enter_context(
            claim_logdir(settings.checkpoint, communicator, self.loggers.all)
        )

        self.cursors = self._create_cursors()
        self.meters = {
            name: Meter(
                select_loader_metrics(runner.metrics, name),
                device,
                communicator,
                defers_batches=cursor.is_training and self.precision.uses_loss_scaling,
            )
            for name, cursor in self.cursors.items()
        }
        self.step = self._create_step()
        self.clock = Clock(
            state,
            communicator,
            has_step_hooks=bool(self.hooks.on_step_end),
            checkpoint_timer=Timer(None if self.writer is None else settings.checkpoint_seconds),
            report_timer=Timer(self.progress.report_seconds),
        )
        self.requests = Requests(
            state, communicator, list(self.cursors), self.clock.checkpoint_timer
        )
        self.best = BestTracker(communicator, has_logdir=self.writer is not None)

    def _create_cursors(self) -> dict[str, LoaderCursor]:
        settings, communicator, device = self.settings, self.communicator, self.runner.device
        sharding = shard_loaders(
            settings.loaders, settings.divided, communicator, self.seed, self.progress.log_message
        )
        loaders = self.cleanup.enter_context(sharding)
        for loader in loaders.values():
            request_pinned_memory(loader, device)
            self.cleanup.enter_context(save_worker_generators(loader))
        has_logdir = self.writer is not None
        return {
            name: LoaderCursor(
                name, loader, self.seed, communicator, device, is_checkpointed=has_logdir
            )
            for name, loader in loaders.items()
        }

    def _create_step(self) -> Step:
        settings, hooks = self.settings, self.hooks
        step = Step(
            self.task.compute_loss,
            self.optimizers,
            self.precision,
            self.strategy,
            settings.clip_grad_norm,
        )
        if not settings.compile:
            return step
        from core_runner._step.compiled.step import create_compiled_step

        has_metrics = any(
            self.meters[name].has_metrics for name, x in self.cursors.items() if x.is_training
        )
        can_fuse_update = (
            settings.microbatch_count == 1 and not hooks.on_batch_end and not has_metrics
        )
        needs_gradients = (
            hooks.has_user_hooks("on_step_end") or self.schedulers.may_read_gradients()
        )
        return self.cleanup.enter_context(
            create_compiled_step(
                step,
                self.runner,
                can_fuse_update=can_fuse_update,
                cuda_graph=settings.cuda_graph,
                needs_gradients=needs_gradients,
                log_message=self.progress.log_message,
            )
        )

    def _create_checkpoint_manager(self) -> CheckpointManager:
        option_names = ("accumulate", "batches_per_step", "clip_grad_norm", "precision")
        options = {name: getattr(self.settings, name) for name in option_names}
        checkpointables = Checkpointables(
            seed=self.seed,
            state=self.state,
            models=self.models,
            optimizers=self.optimizers,
            optimization=OptimizationState(self.models, self.schedulers, options),
            averaging=self.averaging,
            precision=self.precision,
            best=self.best,
            requests=self.requests,
            loggers=index_stateful_objects(self.loggers.all),
            cursors=self.cursors,
            meters=self.meters,
            step=self.step,
            callbacks=self.hooks.stateful,
            strategy=self.strategy,
        )
        return CheckpointManager(
            checkpointables, self.settings.checkpoint, self.writer, self.progress.log_message
        )

    def build(self) -> Loop:
        """Connect the components."""
        runner, settings, state = self.runner, self.settings, self.state
        hooks, averaging, has_logdir = self.hooks, self.averaging, self.writer is not None
        limits = Limits(state, settings.num_epochs, settings.max_steps, settings.max_items)
        finite_checker = FiniteChecker(runner, state, self.models, self.cursors, self.meters)
        checkpointer = Checkpointer(
            manager=self._create_checkpoint_manager(),
            state=state,
            communicator=self.communicator,
            averaging=averaging,
            finite_checker=finite_checker,
            hooks=hooks,
            requests=self.requests,
            clock=self.clock,
            device=runner.device,
        )
        device_generator = get_global_generators(runner.device).get(runner.device.type)
        steps = StepExecutor(
            runner=runner,
            task=self.task,
            state=state,
            step=self.step,
            schedulers=self.schedulers,
            hooks=hooks,
            clock=self.clock,
            progress=self.progress,
            accumulate=settings.microbatch_count,
            transfer=create_transfer(runner.device),
            device_generator=device_generator if settings.deterministic else None,
            packing_guard=self.cleanup.enter_context(guard_packed_attention(self.models.modules())),
            on_loader_failure=checkpointer.save_after_loader_failure if has_logdir else None,
        )
        passes = PassManager(
            runner=runner,
            state=state,
            seed=self.seed,
            strategy=self.strategy,
            optimizers=self.optimizers,
            averaging=averaging,
            meters=self.meters,
            hooks=hooks,
        )
        validation = ValidationMonitor(
            runner=runner,
            state=state,
            strategy=self.strategy,
            best=self.best,
            schedulers=self.schedulers,
            require_metric=self.task.require_metric,
            may_change_weights=lambda: bool(averaging) or hooks.may_change_weights,
            has_logdir=has_logdir,
            load_best_on_end=settings.checkpoint.load_best_on_end,
        )
        reporter = Reporter(
            state=state,
            limits=limits,
            communicator=self.communicator,
            cursors=self.cursors,
            meters=self.meters,
            loggers=self.loggers,
            progress=self.progress,
            accumulate=settings.microbatch_count,
            log_steps=settings.log_steps,
        )
        return Loop(
            runner=runner,
            state=state,
            limits=limits,
            communicator=self.communicator,
            cursors=self.cursors,
            meters=self.meters,
            hooks=hooks,
            requests=self.requests,
            clock=self.clock,
            models=self.models,
            optimizers=self.optimizers,
            schedulers=self.schedulers,
            passes=passes,
            steps=steps,
            validation=validation,
            checkpointer=checkpointer,
            finite_checker=finite_checker,
            reporter=reporter,
        )

    def start(self, loop: Loop) -> None:
        """Bring the components to the state in which the run starts or continues."""
        cleanup, optimizers, communicator = self.cleanup, self.optimizers, self.communicator
        if communicator.world_size > 1:
            cleanup.enter_context(exit_on_second_interrupt())
        if self.writer is not None:
            loaders = [cursor.loader for cursor in self.cursors.values()]
            cleanup.enter_context(defer_signals(self.requests.on_signal, loaders))
        cleanup.push(partial(_close_cursors, self.cursors.values()))
        cleanup.enter_context(self.loggers)

        if optimizers.all:
            # DDP would broadcast only at the first training pass, and only what it wraps.
            self.strategy.broadcast_model(buffers_only=False)
            rng.seed_run(self.seed, communicator.rank, self.runner.device)
            optimizers.move_state_to_parameters()
            optimizers.zero_grad()
        hyperparameters = {}
        if any(hasattr(logger, "log_settings") for logger in self.loggers.all):
            hyperparameters = collect_hyperparameters(
                self.settings, self.models.model, self.schedulers, communicator.world_size
            )
        self._restore(loop.checkpointer.manager)
        self._start_logging(hyperparameters)
        if optimizers.all:
            self.models.record_non_finite_parameters()
            cleanup.enter_context(self.strategy.enter_training(optimizers.all))
            if self.task.has_custom_step:
                cleanup.enter_context(optimizers.track_steps())

    def _restore(self, manager: CheckpointManager) -> None:
        """Apply `resume` or `warm_start`, and validate the loaders' data on all ranks."""
        settings, state, communicator = self.settings, self.state, self.communicator
        manager.restore(
            {name: None if name in settings.divided else x for name, x in settings.loaders.items()},
            self.cleanup,
            valid_loader=self.runner.valid_loader,
            num_epochs=settings.num_epochs,
        )
        if settings.max_items is not None and not state.is_item_count_complete:
            raise CheckpointError(
                f"max_items={settings.max_items} needs the item count of the whole run, but "
                f"{state.resumed_from} continues a run from before items were counted; use "
                "max_steps, or start a new run with warm_start"
            )
        # These follow the restore, since a loader's state may name an earlier set of files.
        loaders = {name: cursor.loader for name, cursor in self.cursors.items()}
        require_readable(loaders, communicator)
        require_same_order(loaders, settings.divided, communicator)
        manager.finish_restore()

        world_size, saved = communicator.world_size, state.global_batch
        current = describe_global_batch(settings.loaders, settings.microbatch_count * world_size)
        state.global_batch = current
        if saved and (message := describe_global_batch_change(saved, current, world_size)):
            self.progress.log_message(message)

    def _start_logging(self, hyperparameters: dict[str, Any]) -> None:
        """Log `hyperparameters`. This follows the restore, so each logger continues its run."""
        self.progress.elapsed_before = self.state.elapsed
        _, metric_objects = split_metrics(normalize_metrics(self.runner.metrics))
        self.progress.metric_object_names = self.loggers.metric_object_names = list(metric_objects)
        with self.communicator.propagate_errors():
            require_no_foreign_files(self.loggers.all)
            self.loggers.log_settings(hyperparameters)


def _close_cursors(cursors: Iterable[LoaderCursor], error_type: object, *_: object) -> None:
    """Close each cursor, and after an exception its loader too, even if one of them raises."""
    with ExitStack() as stack:
        for cursor in cursors:
            if error_type is not None:
                stack.callback(close_loader, cursor.loader)
            stack.callback(cursor.close)
