"""Tracks the best validation result of a run."""

import math
from dataclasses import dataclass, field
from typing import Any

from core_runner._distributed.collectives import Communicator
from core_runner._utils.checks import require_name


@dataclass(frozen=True, slots=True)
class MonitoredMetric:
    """The validation metric that selects the best checkpoint."""

    loader: str
    name: str
    minimize: bool
    is_required: bool = field(default=False, compare=False)  # A result without it is an error.


@dataclass(slots=True)
class BestResult:
    metric: MonitoredMetric
    score: float
    epoch: int
    step: int
    file_name: str | None = None  # None until a checkpoint holds the result.
    has_other_weights: bool = False  # That checkpoint's "scored" differs from its "model".

    def to_dict(self) -> dict[str, Any]:
        """Return the representation that checkpoints store."""
        metric = self.metric
        stored: dict[str, Any] = {
            "goal": {"loader": metric.loader, "metric": metric.name, "minimize": metric.minimize},
            "score": self.score,
            "epoch": self.epoch,
            "step": self.step,
        }
        if self.file_name is not None:
            stored["file"] = self.file_name
        if self.has_other_weights:
            stored["has_other_weights"] = True
        return stored

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "BestResult":
        metric = stored["goal"]
        return cls(
            MonitoredMetric(metric["loader"], metric["metric"], metric["minimize"]),
            stored["score"],
            stored["epoch"],
            stored["step"],
            stored.get("file"),
            stored.get("has_other_weights", False),
        )


class BestTracker:
    """Compares each validation result with the best one so far.

    Attributes:
        result: The best result, or None before the first.
        weights: A copy of the weights that produced `result`, until a checkpoint holds them.
        needs_save: Whether `result` is waiting for its checkpoint.
        retained_files: The best checkpoint from before each `reset`. These are never pruned.
    """

    def __init__(self, communicator: Communicator, *, has_logdir: bool) -> None:
        self._communicator, self._has_logdir = communicator, has_logdir
        self._metric: MonitoredMetric | None = None
        self.result: BestResult | None = None
        self.weights: Any = None
        self.needs_save = False
        self.retained_files: list[str] = []

    @property
    def score(self) -> float | None:
        return None if self.result is None else self.result.score

    @property
    def file_name(self) -> str | None:
        return None if self.result is None else self.result.file_name

    def set_monitored_metric(self, metric: MonitoredMetric | None) -> bool:
        """Set `metric`. Return True if it differs from the stored one, which clears `result`."""
        self._metric = metric
        if metric is None or self.result is None or self.result.metric == metric:
            return False
        self.reset()
        return True

    def reset(self) -> None:
        """Discard the best score, and exempt its checkpoint from pruning."""
        if self.file_name is not None:
            self.retained_files = [*self.retained_files, self.file_name]
        self.result = self.weights = None

    def update_best_score(
        self, metrics: dict[str, float], epoch: int, step: int, weights: Any
    ) -> float | None:
        """Record `metrics` if they are the best so far, and return their score, if any."""
        metric = self._metric
        # Callbacks may have added rank-local values.
        metrics = self._communicator.broadcast_from_rank_zero(metrics)
        if metric is None or not (metric.is_required or metric.name in metrics):
            return None
        require_name("valid_metric", metric.name, metrics)
        score, sign = float(metrics[metric.name]), 1 if metric.minimize else -1
        if sign * score < (math.inf if self.result is None else sign * self.result.score):
            self.result = BestResult(metric, score, epoch, step)
            self.weights, self.needs_save = weights, self._has_logdir
        return score

    def describe(self) -> str | None:
        """Return the best result as text for the closing summary."""
        if (result := self.result) is None:
            return None
        return (
            f"best {result.metric.loader} {result.metric.name} {result.score:.4g} "
            f"in epoch {result.epoch}, step {result.step}"
        )

    def state_dict(self) -> dict[str, Any]:
        result = self.result and self.result.to_dict()
        return {"best": result, "retained_best_files": self.retained_files}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.result = state["best"] and BestResult.from_dict(state["best"])
        self.retained_files = state["retained_best_files"]
