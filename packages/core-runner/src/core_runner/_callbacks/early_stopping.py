"""Stops a run when a metric no longer improves."""

import math
from typing import Any

from core_runner._utils.checks import require_count, require_name


class EarlyStoppingCallback:
    """Stop the run after `patience` evaluations in a row without improvement.

    Epochs in which the loader does not run are not counted, and NaN is never an improvement.
    A run that stopped this way stays stopped when resumed, unless `patience` is raised or
    the loader's rows or the metric have changed.

    Args:
        patience: How many evaluations may fail to improve.
        loader_key: The loader whose passes are the evaluations.
        metric_key: The name of the monitored metric.
        minimize: Whether lower is better.
        min_delta: The change that an improvement must exceed.

    Example:
        >>> stopping = EarlyStoppingCallback(3, "valid", "loss", minimize=True)
    """

    def __init__(
        self,
        patience: int,
        loader_key: str,
        metric_key: str,
        minimize: bool,
        min_delta: float = 1e-6,
    ) -> None:
        require_count("patience", patience)
        if not isinstance(minimize, bool):
            raise TypeError(f"minimize must be True or False, not {minimize!r}")
        if not min_delta >= 0:
            raise ValueError(f"min_delta must not be negative, but is {min_delta!r}")
        self.patience, self.loader_key, self.metric_key = patience, loader_key, metric_key
        self.minimize, self.min_delta = minimize, min_delta
        self._best_score, self._bad_evaluation_count, self._has_stopped = math.inf, 0, False
        self._saved_metric: list[Any] | None = None  # The metric of a loaded state.

    def _get_monitored_metric(self) -> list[Any]:
        return [self.loader_key, self.metric_key, self.minimize]

    def on_experiment_start(self, runner: Any) -> None:
        require_name("loader_key", self.loader_key, runner.loaders)
        runner._require_metric("metric_key", self.metric_key, self.loader_key)
        has_new_metric = self._saved_metric not in (None, self._get_monitored_metric())
        has_new_data = self.loader_key in runner._state.changed_loaders
        if runner.resumed_from is None or has_new_metric or has_new_data:
            self._best_score, self._bad_evaluation_count, self._has_stopped = math.inf, 0, False
        elif self._has_stopped:
            self.on_epoch_end(runner)

    def on_loader_end(self, runner: Any) -> None:
        if runner.loader_key != self.loader_key:
            return
        require_name("metric_key", self.metric_key, runner.loader_metrics)
        score = runner.loader_metrics[self.metric_key] * (1 if self.minimize else -1)
        if score < self._best_score - self.min_delta:
            self._best_score, self._bad_evaluation_count = score, 0
        else:
            self._bad_evaluation_count += 1
        if runner.is_requested_evaluation:  # A regular evaluation lets its epoch finish.
            self.on_epoch_end(runner)

    def on_epoch_end(self, runner: Any) -> None:
        self._has_stopped = self._bad_evaluation_count >= self.patience
        if self._has_stopped:
            runner.request_stop()

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self._best_score,
            "failures": self._bad_evaluation_count,
            "stopped": self._has_stopped,
            "watched": self._get_monitored_metric(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best_score, self._bad_evaluation_count = state["best"], state["failures"]
        self._has_stopped, self._saved_metric = state["stopped"], state.get("watched")
