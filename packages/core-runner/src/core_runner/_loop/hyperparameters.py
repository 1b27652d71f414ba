"""Collecting the settings of a run for the loggers' `log_settings`."""

from collections.abc import Iterator
from typing import Any

from core_runner._checkpoint.config_diff import schedules
from core_runner._checkpoint.config_diff.optimizer_states import (
    get_class_name,
    get_declared_settings,
    is_setting_value,
)
from core_runner._loop.settings import Settings
from core_runner._step.schedulers import Schedulers
from core_runner._utils.locations import redact_text

_ARGUMENTS = (
    "num_epochs",
    "max_steps",
    "accumulate",
    "clip_grad_norm",
    "precision",
    "scheduler_interval",
    "seed",
)
_ARGUMENTS_IF_GIVEN = ("max_items", "batches_per_step")


def collect_hyperparameters(
    settings: Settings, model: Any, schedulers: Schedulers, world_size: int
) -> dict[str, Any]:
    """Return the settings under flat names. Call it before a resume changes the optimizers."""
    values = {name: getattr(settings, name) for name in _ARGUMENTS}
    values |= {name: value for name in _ARGUMENTS_IF_GIVEN if (value := getattr(settings, name))}
    values |= {"world_size": world_size, "model": get_class_name(model)}
    for name, loader in settings.loaders.items():
        if batch_size := getattr(loader, "batch_size", None):
            values[f"{name}.batch_size"] = batch_size
    for name, optimizer in _enumerate_names("optimizer", list(schedulers.optimizers)):
        values[name] = get_class_name(optimizer)
        for index, group in enumerate(optimizer.param_groups):
            prefix = f"{name}.group{index}" if index else name
            values |= {f"{prefix}.{key}": x for key, x in get_declared_settings(group).items()}
    for name, scheduler in _enumerate_names("scheduler", schedulers.members):
        values[name] = get_class_name(scheduler)
        options = schedules.get_scheduler_settings(schedules.get_scheduler_state(scheduler))
        values |= {f"{name}.{key}": value for key, value in options.items()}
    return {name: _to_plain_value(x) for name, x in values.items() if is_setting_value(x)}


def _enumerate_names(prefix: str, objects: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each object with a name, which is numbered only if there are several."""
    for index, each in enumerate(objects):
        yield f"{prefix}{index}" if len(objects) > 1 else prefix, each


def _to_plain_value(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return list(map(_to_plain_value, value))
    if isinstance(value, str):
        return redact_text(value)
    return value.item() if hasattr(value, "item") else value
