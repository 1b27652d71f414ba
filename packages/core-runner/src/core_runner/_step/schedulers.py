"""Stepping the schedulers, and recording what a replay of their schedule needs."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, MultiplicativeLR, ReduceLROnPlateau

LearningRates = list[list[float]]  # By optimizer and parameter group.


def accepts_metric(scheduler: Any) -> bool:
    return "metric" in inspect.signature(scheduler.step).parameters


def _flatten_containers(schedulers: Iterable[Any]) -> Iterator[Any]:
    """Yield `schedulers`, with each container that has `flattened` replaced by its members."""
    for each in schedulers:
        if hasattr(each, "flattened"):
            yield from _flatten_containers(each.flattened)
        else:
            yield each


def _find_plateaus(schedulers: Iterable[Any]) -> Iterator[ReduceLROnPlateau]:
    """Yield each `ReduceLROnPlateau`, also from containers with `flattened` or `schedulers`."""
    for each in schedulers:
        if isinstance(each, ReduceLROnPlateau):
            yield each
        yield from _find_plateaus(getattr(each, "flattened", getattr(each, "schedulers", ())))


def _may_call_user_code(scheduler: Any) -> bool:
    """Return whether `scheduler`, or one that it contains, has a custom class or function."""
    return (
        not type(scheduler).__module__.startswith("torch.")
        or isinstance(scheduler, LambdaLR | MultiplicativeLR | CyclicLR)
        or any(map(_may_call_user_code, getattr(scheduler, "_schedulers", ())))
    )


@dataclass
class LearningRateTrace:
    """Samples of the learning rates that a schedule produced, keyed by its advance count.

    Attributes:
        samples: The latest learning rates, and earlier ones at geometrically growing intervals.
        imposed: The learning rates after a plateau reduction that followed that advance.
        closed: Whether recording has stopped, because a callback set a learning rate that the
            schedule builds on. A replay could not reproduce later samples.
        kept: The key of the newest permanent sample.
    """

    samples: dict[int, LearningRates] = field(default_factory=dict)
    imposed: dict[int, LearningRates] = field(default_factory=dict)
    closed: bool = False
    kept: int = 0

    def add(self, count: int, rates: LearningRates) -> None:
        if count - 1 != self.kept:
            self.samples.pop(count - 1, None)
        self.samples[count] = rates
        if count > self.kept * 1.05:
            self.kept = count

    def get_learning_rates_after(self, count: int) -> LearningRates | None:
        """Return the learning rates from which advance `count + 1` starts, if recorded."""
        return self.imposed.get(count) or self.samples.get(count)

    def to_dict(self) -> dict[str, Any]:
        """Return the representation that checkpoints store."""
        return {
            "samples": copy.deepcopy(self.samples),
            "imposed": copy.deepcopy(self.imposed),
            "closed": self.closed,
            "kept": self.kept,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "LearningRateTrace":
        return cls(stored["samples"], stored["imposed"], stored["closed"], stored["kept"])


class Schedulers:
    """The schedulers of a run.

    Attributes:
        members: The schedulers, with containers flattened.
        plateaus: Each `ReduceLROnPlateau`, at any depth.
        pending_metric: The validation score that the next advance passes as `metric`.
        counts: The number of completed steps and epochs.
        reductions: For each optimizer, the `counts` and the factor of each plateau reduction.
        trace: Recorded only if a user's function hides the settings of the schedule.
    """

    def __init__(
        self, schedulers: list[Any], interval: str | None, optimizers: Sequence[Optimizer]
    ) -> None:
        self.all, self.interval, self.optimizers = schedulers, interval, optimizers
        self._top_level_plateaus = [
            each for each in schedulers if isinstance(each, ReduceLROnPlateau)
        ]
        self._interval_schedulers = [
            (x, accepts_metric(x)) for x in schedulers if x not in self._top_level_plateaus
        ]
        if interval not in ("step", "epoch") and (
            self._interval_schedulers or interval is not None
        ):
            raise ValueError(
                f'scheduler_interval must be "step" or "epoch", not {interval!r}; it sets whether '
                "the scheduler advances after each optimizer step or after each epoch"
            )
        if interval is not None and not schedulers:
            raise ValueError(f"scheduler_interval is {interval!r}, but there is no scheduler")
        self.members = list(_flatten_containers(schedulers))
        self.plateaus = list(_find_plateaus(schedulers))
        self.needs_metric = bool(self.plateaus)
        self.pending_metric: float | None = None
        self.counts = {"step": 0, "epoch": 0}
        self.reductions: list[list[tuple[dict[str, int], float]]] = [[] for _ in optimizers]
        self.trace: LearningRateTrace | None = None
        self._is_recursive = not all(
            isinstance(each, LambdaLR | ReduceLROnPlateau) for each in self.members
        )

    def check_direction(self, metric: str | None, minimize: bool | None) -> None:
        """Raise if a plateau scheduler's `mode` contradicts the direction of `metric`."""
        for scheduler in self.plateaus:
            if (scheduler.mode == "min") != minimize:
                raise ValueError(
                    f"ReduceLROnPlateau has mode={scheduler.mode!r}, but {metric!r} is "
                    f"{'minimized' if minimize else 'maximized'}; change its mode"
                )

    def may_read_gradients(self) -> bool:
        """Return whether a scheduler may run user code between an update and `zero_grad`."""
        return self.interval == "step" and any(map(_may_call_user_code, self.members))

    def find_optimizer_index(self, scheduler: Any) -> int | None:
        """Return the index of the optimizer of `scheduler`, or `None` if it is unknown."""
        optimizer = getattr(scheduler, "optimizer", None)
        return next((i for i, each in enumerate(self.optimizers) if each is optimizer), None)

    def get_learning_rates(self) -> LearningRates:
        return [[float(group["lr"]) for group in x.param_groups] for x in self.optimizers]

    def observe(self, metric: float) -> None:
        """Step the plateau schedulers with a validation score, and keep it for the next advance."""
        self.pending_metric = metric
        with self._record_reductions():
            for scheduler in self._top_level_plateaus:
                scheduler.step(metric)

    def reset_plateaus(self) -> None:
        """Reset the plateau schedulers, since scores on different data are not comparable."""
        self.pending_metric = None
        for plateau in self.plateaus:
            plateau.best, plateau.num_bad_epochs = plateau.mode_worse, 0
            plateau.cooldown_counter = 0

    def advance(self, interval: str) -> None:
        """Count a completed `"step"` or `"epoch"`, and step the schedulers of that interval."""
        count = self.counts[interval] = self.counts[interval] + 1
        if interval != self.interval:
            return
        trace = self.trace
        if trace is not None and not trace.closed and self._is_recursive:
            trace.closed = self.get_learning_rates() != trace.get_learning_rates_after(count - 1)
        metric, self.pending_metric = self.pending_metric, None
        if metric is None:
            self.step_interval_schedulers(None)
        else:
            with self._record_reductions():
                self.step_interval_schedulers(metric)
        if trace is not None and not trace.closed and count not in trace.imposed:
            trace.add(count, self.get_learning_rates())

    def step_interval_schedulers(self, metric: float | None) -> None:
        for scheduler, takes_metric in self._interval_schedulers:
            if takes_metric:
                scheduler.step(metric=metric)
            else:
                scheduler.step()

    @contextmanager
    def _record_reductions(self) -> Iterator[None]:
        """Record each learning rate reduction that a plateau scheduler makes in the block."""
        active = [(x, x.best, x.last_epoch) for x in self.plateaus if not x.in_cooldown]
        candidates = [each for each in active if each[0].num_bad_epochs >= each[0].patience]
        yield
        for plateau, best, last_epoch in candidates:
            optimizer_index = self.find_optimizer_index(plateau)
            if (
                plateau.last_epoch > last_epoch
                and plateau.best == best
                and optimizer_index is not None
            ):
                self.reductions[optimizer_index].append((dict(self.counts), plateau.factor))
                if self.trace is not None and not self.trace.closed:
                    self.trace.imposed[self.counts[self.interval or "step"]] = (
                        self.get_learning_rates()
                    )
