"""The loop over epochs and passes, and the requests that it processes between steps."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from core_runner._checkpoint.run_state import RunState
from core_runner._data.cursor import LoaderCursor
from core_runner._distributed.collectives import Communicator
from core_runner._loop.checkpoints import Checkpointer
from core_runner._loop.clock import Clock
from core_runner._loop.finite_checks import FiniteChecker
from core_runner._loop.hooks import Hooks
from core_runner._loop.interfaces import RunnerProtocol
from core_runner._loop.limits import Limits
from core_runner._loop.passes import PassManager
from core_runner._loop.reporter import Reporter
from core_runner._loop.requests import Requests
from core_runner._loop.signals import Interrupted
from core_runner._loop.steps import ActivePass, StepExecutor
from core_runner._loop.validation import ValidationMonitor
from core_runner._metrics.meter import Meter
from core_runner._models.models import Models
from core_runner._step.optimizers import Optimizers
from core_runner._step.schedulers import Schedulers


class _Stopped(BaseException):
    """Exits the loop from a step boundary, and leaves its passes open for a resume."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Loop:
    """The control flow of one call of `train` or `evaluate_loader`.

    Its position is in `state` and `cursors`, never in local variables, so a resumed run executes
    the same code as a new one.
    """

    runner: RunnerProtocol
    state: RunState
    limits: Limits
    communicator: Communicator
    cursors: Mapping[str, LoaderCursor]
    meters: Mapping[str, Meter]
    hooks: Hooks
    requests: Requests
    clock: Clock
    models: Models
    optimizers: Optimizers
    schedulers: Schedulers
    passes: PassManager
    steps: StepExecutor
    validation: ValidationMonitor
    checkpointer: Checkpointer
    finite_checker: FiniteChecker
    reporter: Reporter

    def run(self) -> None:
        """Run until a limit or a stop request. Fire `on_exception` if anything raises."""
        try:
            self._run_experiment()
        except Interrupted:
            raise
        except BaseException as error:
            self.runner.exception = error
            self.hooks.fire("on_exception")
            if isinstance(error, StopIteration):
                raise RuntimeError("a step or a callback raised StopIteration") from error
            raise

    def _run_experiment(self) -> None:
        """Fire the start and end hooks around the epochs, and commit the last checkpoint."""
        state, checkpointer = self.state, self.checkpointer
        state.best_metric = self.validation.best.score
        self.hooks.fire("on_experiment_start")
        with self.passes.track_averages() if self.optimizers.all else nullcontext():
            self._finalize_config()
            with suppress(_Stopped):
                # A resumed run first completes the evaluation that its checkpoint interrupted.
                for cursor in self.cursors.values():
                    if cursor.is_open and cursor.is_requested:
                        self._run_pass(cursor, is_requested=True)
                self._process_requests()
                while state.in_epoch or self.limits.can_begin_epoch():
                    self._run_epoch()

            checkpointer.collect(wait=True)
            self.passes.broadcast_averages()  # Prediction uses them after the run.
            self._fire_experiment_end()
            self._process_requests(is_final=True)
            checkpointer.collect(wait=True)
            with self.communicator.propagate_errors():
                self.finite_checker.check_weights()
            if state.in_epoch:
                self._report_incomplete_epoch()
        if self.validation.load_best_on_end:
            checkpointer.manager.load_best_weights()
        self.reporter.summarize(self.validation.best.describe())

    def _finalize_config(self) -> None:
        """Validate the settings that `on_experiment_start` may change, and resume the RNG state."""
        with self.communicator.propagate_errors():
            self.validation.select_metric()
            self.checkpointer.manager.require_serializable()
        self.passes.restore_training_rng()

    def _fire_experiment_end(self) -> None:
        """Fire `on_experiment_end`, and request a checkpoint if it may have changed any state."""
        hooks = self.hooks
        can_skip_save = (
            hooks.may_change_state_at_end and self.checkpointer.manager.is_at_resumed_position
        )
        previous_checksum = hooks.compute_state_checksum() if can_skip_save else None
        hooks.fire("on_experiment_end")
        if hooks.may_change_state_at_end and (
            previous_checksum is None or previous_checksum != hooks.compute_state_checksum()
        ):
            self.requests.checkpoint = True

    def _report_incomplete_epoch(self) -> None:
        """Report the results of a run that ends within an epoch.

        They are not saved, because an uninterrupted run would not have computed them.
        """
        state, is_at_limit = self.state, self.limits.is_step_limit_reached()
        state.is_closing = True
        for name, cursor in self.cursors.items():
            if cursor.is_open and cursor.is_training:
                self.passes.compute_result(cursor)
                if is_at_limit and state.epoch == 1:  # Later, it may be just one empty batch.
                    self.passes.require_items(cursor)
                self.reporter.log_result(name, self.runner.loader_metrics)
        if is_at_limit:
            with suppress(_Stopped):
                for name in list(state.remaining_loaders):
                    is_evaluated = state.last_result_steps.get(name) == state.step
                    if not self.cursors[name].is_training and not is_evaluated:
                        self._run_pass(self.cursors[name], is_requested=False)
            self.checkpointer.manager.publish_newest_as_best()
        self.reporter.report_epoch()

    def _run_epoch(self) -> None:
        """Run the remaining passes of the open epoch, or else all passes of a new one."""
        state = self.state
        if not state.in_epoch:
            self._begin_epoch()
        while state.remaining_loaders:
            has_saved = self._process_requests()
            cursor = self.cursors[state.remaining_loaders[0]]
            if cursor.is_training and not cursor.is_open and self.limits.is_step_limit_reached():
                self._stop(has_saved=has_saved)
            self._run_pass(cursor, is_requested=False)

        self.limits.require_counted_items()
        state.in_epoch = False
        if state.step:
            self.schedulers.advance("epoch")
        self.hooks.fire("on_epoch_end")
        self.reporter.report_epoch()
        self.requests.checkpoint = True
        self._process_requests()

    def _begin_epoch(self) -> None:
        """Fire `on_epoch_start`, and schedule the loaders that no rank skips."""
        state, names = self.state, list(self.cursors)
        state.epoch += 1
        state.epoch_metrics, state.in_epoch = {}, True
        state.remaining_loaders, state.can_skip_loaders = list(names), True
        self.hooks.fire("on_epoch_start")
        state.can_skip_loaders = False
        skipped = self.communicator.all_reduce_max(
            [x not in state.remaining_loaders for x in names]
        )
        state.remaining_loaders = [x for x, skip in zip(names, skipped, strict=True) if not skip]

    def _run_pass(self, cursor: LoaderCursor, *, is_requested: bool) -> None:
        """Begin or continue the pass of `cursor`, and record its result."""
        state, name = self.state, cursor.name
        first_step = None if cursor.is_open else state.step  # It is unknown for a resumed pass.
        with (
            self.clock.pause() if is_requested else nullcontext(),
            self.passes.enter(cursor, is_requested=is_requested),
            self.reporter.track_pass(cursor),
        ):
            self.passes.begin(cursor, is_requested=is_requested)
            with self.steps.enter_pass(cursor, self.meters[name]) as active:
                if cursor.is_training:
                    # This follows the start hooks, which may configure a dataset.
                    for each in (cursor, *self.cursors.values()):
                        each.verify_history()
                    self._train(active)
                else:
                    self._evaluate(active)
                self.passes.compute_result(cursor)
                self.finite_checker.check_loss()
                self.passes.end(cursor, has_stepped=state.step != first_step)
                scored_weights = self.validation.copy_scored_weights(name)
                self.hooks.fire("on_loader_end")
        self.reporter.log_result(name, state.epoch_metrics[name])
        state.last_result_steps[name] = state.step
        self.validation.record_result(name, scored_weights)

    def _train(self, active: ActivePass) -> None:
        """Run steps until the loader is exhausted, and process requests between them."""
        cursor, log_steps = active.cursor, self.reporter.log_steps
        self.clock.start()
        has_saved = is_accumulating = False
        while True:
            # `max_items` can be reached between two steps of manual optimization.
            is_at_limit = not is_accumulating and self.limits.is_step_limit_reached()
            # A pass that ends exactly at the limit completes, so that its epoch does too.
            if is_at_limit and self.communicator.all_reduce_any(not cursor.has_reached_end()):
                self._stop(has_saved=has_saved)
            result = self.steps.train_step(active, can_save=not is_accumulating)
            if result is None:
                return
            has_saved = False
            if log_steps and result.has_stepped and self.state.step % log_steps == 0:
                self.reporter.log_recent(cursor.name)
            # A checkpoint does not hold the gradients that manual optimization is accumulating.
            is_accumulating = bool(self.optimizers.manual_optimization and not result.has_stepped)
            if not is_accumulating and (self.requests.is_pending or self.clock.is_any_timer_due()):
                has_saved = self._process_requests()

    def _evaluate(self, active: ActivePass) -> None:
        """Evaluate batches until the loader is exhausted on all ranks."""
        # An exhausted rank keeps synchronizing requests, since all ranks save together.
        while True:
            has_batch = self.steps.evaluate_batch(active)
            if has_batch and not self.requests.is_pending and not self.clock.is_any_timer_due():
                continue
            if not self.requests.synchronize(is_busy=has_batch):
                return
            self._process_save_and_stop()

    def _process_requests(self, *, is_final: bool = False) -> bool:
        """Process the requests of all ranks: evaluations, then a checkpoint, then a stop.

        Args:
            is_final: Whether `on_experiment_end` has fired. A stop is then ignored, and each
                evaluation is followed by a checkpoint.

        Returns:
            Whether a checkpoint was saved.
        """
        requests = self.requests
        requests.synchronize()
        while requests.evaluations:
            self.finite_checker.check_loss()
            requests.defer_save_and_stop()
            self._run_pass(self.cursors[requests.evaluations.pop(0)], is_requested=True)
            requests.checkpoint |= is_final
            requests.synchronize()
        requests.restore_deferred()
        requests.checkpoint |= self.validation.best.needs_save
        requests.stop &= not is_final
        return self._process_save_and_stop()

    def _process_save_and_stop(self) -> bool:
        """Save, stop and report as the synchronized requests say. Return whether it saved."""
        requests, manager = self.requests, self.checkpointer.manager
        is_stopping, signal_number = requests.stop, requests.synchronized_signal
        if manager.has_pending_changes:
            is_at_limit = not self.limits.has_steps_left()
            manager.require_step_for_changes(is_at_limit=is_at_limit, is_stopping=is_stopping)
        # Within an evaluation, its cursor has advanced although the run's position has not.
        must_save_at_stop = is_stopping and (
            not manager.is_at_resumed_position or self.state.active_loader is not None
        )
        if is_saving := bool(requests.checkpoint or signal_number or must_save_at_stop):
            requests.checkpoint = requests.stop = False
            self.checkpointer.save()
        self.checkpointer.collect(wait=bool(signal_number))
        if signal_number:
            raise Interrupted(signal_number)
        if is_stopping:
            requests.stop = False
            raise _Stopped
        if self.clock.report_timer.is_due():
            self.clock.report_timer.restart()
            self.finite_checker.check_loss()
            self.reporter.update_progress(self.runner.loss_key)
        return is_saving

    def _stop(self, *, has_saved: bool) -> None:
        """End the run at a limit. Save first, unless a checkpoint already holds this position."""
        if not has_saved and not self.checkpointer.manager.is_at_resumed_position:
            self.checkpointer.save()
        raise _Stopped
