"""A container that steps several schedulers together."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

_STATE_VERSION = 1


class ParameterSchedulerContainer:
    """Steps, saves and loads several schedulers together, in the order given.

    Args:
        schedulers: Objects with `step`, or a mapping whose values they are. They may belong to
            different optimizers, or schedule something other than a learning rate.

    Examples:
        >>> import torch
        >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
        >>> halve = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        >>> schedulers = ParameterSchedulerContainer([halve, ReduceLROnPlateau(optimizer)])
        >>> optimizer.step()
        >>> schedulers.step(metric=0.3)
        >>> optimizer.param_groups[0]["lr"]
        0.5
    """

    def __init__(self, schedulers: Iterable[Any] | Mapping[Any, Any]) -> None:
        if not isinstance(schedulers, Iterable):
            raise TypeError(f"schedulers is one {type(schedulers).__name__}; pass a list of them")
        members = schedulers.values() if isinstance(schedulers, Mapping) else schedulers
        self.schedulers = tuple(members)
        for index, scheduler in enumerate(self.schedulers):
            if not callable(getattr(scheduler, "step", None)):
                raise TypeError(f"scheduler {index} is {scheduler!r}; it must have `step`")
            if any(scheduler is earlier for earlier in self.schedulers[:index]):
                raise ValueError(f"scheduler {index} is listed twice; pass each one once")
        self._members = [
            (member, isinstance(member, ReduceLROnPlateau), _has_metric_parameter(member))
            for member in self.schedulers
        ]

    @property
    def flattened(self) -> list[Any]:
        """The schedulers. The container has no other state, so a trainer may save them instead."""
        return list(self.schedulers)

    def step(self, epoch: int | None = None, *, metric: float | None = None) -> None:
        """Step each scheduler once.

        Args:
            epoch: Passed on if it is given. torch's own schedulers deprecate that.
            metric: Passed to plateau schedulers, which are skipped while it is `None`, and to any
                `step` that has a keyword of this name.
        """
        epoch_arguments = () if epoch is None else (epoch,)
        for scheduler, is_plateau, takes_metric in self._members:
            if is_plateau:
                if metric is not None:
                    scheduler.step(metric, *epoch_arguments)
            elif takes_metric:
                scheduler.step(*epoch_arguments, metric=metric)
            elif epoch is None:
                scheduler.step()
            else:
                scheduler.step(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the schedulers' types, and the state of each scheduler that has one."""
        states = [s.state_dict() if hasattr(s, "state_dict") else None for s in self.schedulers]
        return {"version": _STATE_VERSION, "types": self._get_type_names(), "states": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore each scheduler.

        Raises:
            ValueError: If the state is for other schedulers. Nothing is changed then.
        """
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"the state has format {state.get('version')}, but this release reads format "
                f"{_STATE_VERSION}; pass the result of state_dict(), or upgrade collation-facade"
            )
        if list(state["types"]) != self._get_type_names():
            raise ValueError(
                f"the state is for the schedulers {state['types']}, not {self._get_type_names()}; "
                "build the same ones in the same order"
            )
        for scheduler, scheduler_state in zip(self.schedulers, state["states"], strict=True):
            if scheduler_state is not None:
                scheduler.load_state_dict(scheduler_state)

    def _get_type_names(self) -> list[str]:
        return [type(scheduler).__name__ for scheduler in self.schedulers]


def _has_metric_parameter(scheduler: Any) -> bool:
    return "metric" in inspect.signature(scheduler.step).parameters
