"""Scoring validation results, for the best checkpoint and for plateau schedulers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim.swa_utils import AveragedModel

from core_runner._checkpoint.best import BestTracker, MonitoredMetric
from core_runner._checkpoint.run_state import RunState
from core_runner._distributed.strategy import SingleProcessStrategy
from core_runner._loop.interfaces import RunnerProtocol
from core_runner._metrics.metric import normalize_metrics, split_metrics
from core_runner._models.state_dicts import (
    copy_state_dict,
    find_state_dict_differences,
    get_state_dict,
)
from core_runner._step.schedulers import Schedulers
from core_runner._utils.checks import is_training_loader, require_name


@dataclass(frozen=True, kw_only=True, slots=True)
class ValidationMonitor:
    """Passes the results of `valid_loader` to `best` and `schedulers`.

    Attributes:
        require_metric: `Task.require_metric`.
        may_change_weights: Returns whether the weights may change between a validation and its
            checkpoint.
    """

    runner: RunnerProtocol
    state: RunState
    strategy: SingleProcessStrategy
    best: BestTracker
    schedulers: Schedulers
    require_metric: Callable[[str, str, str], None]
    may_change_weights: Callable[[], bool]
    has_logdir: bool
    load_best_on_end: bool

    def select_metric(self) -> None:
        """Fill in and validate the runner's `valid_loader`, `valid_metric` and direction."""
        runner = self.runner
        if self.best.set_monitored_metric(self._resolve_metric()):
            self.schedulers.reset_plateaus()
        self.schedulers.check_direction(runner.valid_metric, runner.minimize_valid_metric)
        self.state.best_metric = self.best.score

    def _resolve_metric(self) -> MonitoredMetric | None:
        runner = self.runner
        arguments = (runner.valid_loader, runner.valid_metric, runner.minimize_valid_metric)
        is_required = (
            self.load_best_on_end
            or self.schedulers.needs_metric
            or any(value is not None for value in arguments)
        )
        if runner.valid_loader is None:
            runner.valid_loader = _get_default_loader(list(runner.loaders), required=is_required)
            if runner.valid_loader is None:
                return None
        require_name("valid_loader", runner.valid_loader, runner.loaders)
        metric = runner.valid_metric = runner.valid_metric or runner.loss_key
        self.require_metric("valid_metric", metric, runner.valid_loader)
        if runner.minimize_valid_metric is None:
            runner.minimize_valid_metric = _is_minimized(runner, metric)
        minimize = bool(runner.minimize_valid_metric)
        return MonitoredMetric(runner.valid_loader, metric, minimize, is_required)

    def copy_scored_weights(self, loader_name: str) -> Any:
        """Return a copy of the validated weights, or `None` if no copy is needed.

        Call it before `on_loader_end`, where a callback may change both weights and score.
        """
        if loader_name != self.runner.valid_loader or not self.strategy.has_unique_weights:
            return None
        scored_model = self._get_scored_model()
        if self.has_logdir:
            needs_copy = self.may_change_weights() or scored_model is not self.strategy.models.model
        else:
            needs_copy = self.load_best_on_end
        return copy_state_dict(scored_model) if needs_copy else None

    def _get_scored_model(self) -> Any:
        """Return the model, or a compatible copy that a callback assigned to `runner.model`."""
        model, current = self.strategy.models.model, self.runner.model
        if isinstance(current, AveragedModel) and current is not model:
            current = current.module
        if current is model or find_state_dict_differences(model, get_state_dict(current), ""):
            return model
        return current

    def record_result(self, loader_name: str, scored_weights: Any) -> None:
        """Update the best score and the plateau schedulers, if the loader is `valid_loader`."""
        if loader_name != self.runner.valid_loader:
            return
        state = self.state
        metrics = state.epoch_metrics[loader_name]
        score = self.best.update_best_score(metrics, state.epoch, state.step, scored_weights)
        if score is not None:
            state.best_metric = self.best.score
            self.schedulers.observe(score)


def _get_default_loader(names: list[str], *, required: bool) -> str | None:
    evaluated = [name for name in names if not is_training_loader(name)]
    validating = [name for name in evaluated if name.startswith("val")]
    if "valid" in names:
        return "valid"
    if len(validating) == 1:
        return validating[0]
    if required and len(evaluated) != 1:
        raise ValueError(
            "the best checkpoint and plateau schedulers need a validation metric; "
            f"set valid_loader to one of {names}"
        )
    return evaluated[0] if required else None


def _is_minimized(runner: RunnerProtocol, name: str) -> bool:
    functions, objects = split_metrics(normalize_metrics(runner.metrics))
    higher_is_better = getattr({**functions, **objects}.get(name), "higher_is_better", None)
    if higher_is_better is None and name != runner.loss_key:
        raise ValueError(
            f"valid_metric={name!r} does not declare whether its best value is low or high; pass "
            "minimize_valid_metric. The metrics known so far are "
            f"{[runner.loss_key, *functions, *objects]}"
        )
    return not higher_is_better
