"""Dispatches a run's log calls to all of its loggers."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from core_runner._loggers.files import CSVLogger, TensorBoardLogger
from core_runner._loggers.images import to_uint8_image, validate_image
from core_runner._loggers.large_results import MAX_CHARTED_VALUES, omit_large_results
from core_runner._loggers.tracker import TrackerLogger
from core_runner._utils.checks import as_list


class LoggerGroup:
    """Forwards each call to every logger, and closes them at the end of a `with` block.

    Args:
        loggers: The argument of `train`, or the default.
        optimizers: The argument of `train`.
        enabled: Whether this rank logs.
    """

    def __init__(self, loggers: Any, optimizers: Any, *, enabled: bool) -> None:
        for logger in as_list(loggers):
            if not hasattr(logger, "log_metrics"):
                raise TypeError(f"logger {logger!r} has no log_metrics method")
        self.all = as_list(loggers) if enabled else []
        self.metric_object_names: Collection[str] = ()
        self._optimizers = _index_by_metric_name(optimizers)

    def __enter__(self) -> "LoggerGroup":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with ExitStack() as calls:  # Runs every call, in reverse order, even if one raises.
            for logger in self.all:
                for method in ("close", "log_failure") if failure else ("close",):
                    if hasattr(logger, method):
                        calls.callback(getattr(logger, method))

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        for logger in self.all:
            if hasattr(logger, "log_settings"):
                logger.log_settings(dict(settings))

    def log(
        self,
        metrics: Mapping[str, float],
        *,
        loader: str,
        epoch: int,
        step: int,
        timings: Mapping[str, float],
    ) -> None:
        """Log `metrics`. Only TensorBoard and the trackers get `timings`, which vary by run."""
        for logger in self.all:
            values = (
                dict(metrics)
                if isinstance(logger, CSVLogger)  # It draws no chart for each value.
                else omit_large_results(metrics, self.metric_object_names, MAX_CHARTED_VALUES)
            )
            if isinstance(logger, TensorBoardLogger | TrackerLogger):
                values = {**timings, **values}
            logger.log_metrics(values, loader=loader, epoch=epoch, step=step)

    def log_image(self, name: str, image: torch.Tensor, *, epoch: int, step: int) -> None:
        """Validate the arguments on every rank, and pass them to the loggers that take images."""
        if not isinstance(name, str) or not name:
            raise ValueError(f"the name of an image must be a non-empty string, not {name!r}")
        validate_image(image)
        if loggers := [logger for logger in self.all if hasattr(logger, "log_image")]:
            pixels = to_uint8_image(image)
            for logger in loggers:
                logger.log_image(name, pixels, epoch=epoch, step=step)

    def get_optimizer_metrics(self, grad_norm: float | None) -> dict[str, float]:
        """Return `grad_norm` and the learning rates, to log with a training loader's metrics."""
        values = {} if grad_norm is None else {"grad_norm": grad_norm}
        for name, optimizer in self._optimizers.items() if self.all else ():
            for index, group in enumerate(optimizer.param_groups):
                if group.get("lr") is not None:  # Some optimizers have no learning rate.
                    values[f"{name}/group{index}" if index else name] = float(group["lr"])
        return values


def _index_by_metric_name(optimizers: Any) -> dict[str, Optimizer]:
    if len(members := as_list(optimizers)) == 1:
        return {"lr": members[0]}
    named = optimizers.items() if isinstance(optimizers, Mapping) else enumerate(members)
    return {f"lr/{name}": optimizer for name, optimizer in named}
