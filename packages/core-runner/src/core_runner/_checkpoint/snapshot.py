"""Defines what a checkpoint contains, and collects that state from a run's components."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from core_runner._checkpoint.best import BestTracker
from core_runner._checkpoint.config_diff.optimization_state import OptimizationState
from core_runner._checkpoint.run_state import RunState
from core_runner._checkpoint.storage.serialization import encode
from core_runner._data.cursor import LoaderCursor
from core_runner._distributed.strategy import SingleProcessStrategy
from core_runner._metrics.meter import Meter
from core_runner._models.models import Models
from core_runner._step.optimizers import Optimizers
from core_runner._utils import rng
from core_runner._utils.checks import is_stateful


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class PendingRequests(Stateful, Protocol):
    """The work that the loop does at its next step boundary."""

    evaluations: list[str]
    checkpoint: bool


@dataclass(frozen=True, kw_only=True, slots=True)
class Checkpointables:
    """The components whose state a checkpoint stores. `resume.py` loads it back."""

    # Equal on all ranks, and stored once.
    seed: int
    state: RunState
    models: Models
    optimizers: Optimizers
    optimization: OptimizationState
    averaging: Stateful
    precision: Stateful
    best: BestTracker
    requests: PendingRequests
    loggers: Mapping[str, Stateful]

    # Stored for each rank.
    cursors: Mapping[str, LoaderCursor]
    meters: Mapping[str, Meter]
    step: Stateful
    callbacks: Mapping[str, Stateful]
    strategy: SingleProcessStrategy

    def get_top_level_parts(self) -> dict[str, Stateful]:
        """Return the components that own top-level keys of a checkpoint, in loading order."""
        return {
            "the run": self.state,
            "the model": self.models,
            "the averaged weights": self.averaging,
            "the loss scale": self.precision,
            "the best result": self.best,
        }

    def get_loaders(self) -> dict[str, Any]:
        return {name: cursor.loader for name, cursor in self.cursors.items()}

    def get_shared_state(self) -> dict[str, Any]:
        """Return the state that is stored once."""
        state = {"seed": self.seed, "optimization": self.optimization.state_dict()}
        for part in (*self.get_top_level_parts().values(), self.requests):
            state |= part.state_dict()
        state["loggers"] = _get_states(self.loggers)
        if self.optimizers.manual_optimization:
            state["freezing"] = []  # A manual step sets `requires_grad` again in each batch.
        return state

    def get_rank_state(self) -> dict[str, Any]:
        """Return the state that is stored for this rank."""
        state, cursors, rng_state = self.state, self.cursors, rng.get_state(self.models.device)
        if state.active_loader is not None and not cursors[state.active_loader].is_training:
            cursors[state.active_loader].rng_state = rng_state
        return {
            "generators": state.training_rng_state or rng_state,
            "step": self.step.state_dict(),
            "waited": state.data_wait_seconds,
            "loaders": _get_states(cursors),
            "meters": _get_states({x: self.meters[x] for x in cursors if cursors[x].is_open}),
            "callbacks": _get_states(self.callbacks),
            "buffers": self.strategy.get_local_buffers(),
        }

    def get_position(self) -> tuple[Any, ...]:
        """Return a value that changes with each step, pass and epoch, and is equal on all ranks."""
        state, is_open = self.state, [cursor.is_open for cursor in self.cursors.values()]
        return state.step, state.epoch, state.in_epoch, is_open, dict(state.last_result_steps)

    def require_serializable(self) -> None:
        """Raise `TypeError` now for a state that would make the first save fail."""
        parts = {**self.get_top_level_parts(), "the optimization": self.optimization}
        for name, part in {**parts, **self.callbacks}.items():
            encode(part.state_dict(), f"the state of {name}")


def index_stateful_objects(objects: Iterable[Any]) -> dict[str, Any]:
    """Map the key `<class name>.<occurrence>` to each of `objects` that has a state.

    The keys stay valid if a resumed run adds or removes objects of other classes.
    """
    counts: Counter[str] = Counter()
    indexed = {}
    for stateful in filter(is_stateful, objects):
        class_name = type(stateful).__name__
        indexed[f"{class_name}.{counts[class_name]}"] = stateful
        counts[class_name] += 1
    return indexed


def _get_states(parts: Mapping[str, Stateful]) -> dict[str, Any]:
    return {name: part.state_dict() for name, part in parts.items()}
