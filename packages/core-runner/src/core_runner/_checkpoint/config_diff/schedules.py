"""Reads schedulers' settings, and replays a schedule from its start."""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import SWALR

from core_runner._checkpoint.config_diff.comparison import (
    Change,
    Settings,
    find_changed_keys,
    flatten_settings,
)
from core_runner._checkpoint.config_diff.optimizer_states import WARM_START_HINT, get_group_settings
from core_runner._step.schedulers import (
    LearningRates,
    LearningRateTrace,
    Schedulers,
    accepts_metric,
)
from core_runner._utils.errors import CheckpointError

# The entries of a scheduler's state that record its progress or copy the groups' learning rates.
_NON_SETTING_KEY = re.compile(
    r"(^|\.)(last_epoch|_step_count|_last_lr|base_lrs|_is_initial|_get_lr_called_within_step"
    r"|T_cur|T_i|best|mode_worse|num_bad_epochs|cooldown_counter|default_min_lr|verbose)$"
)


def get_scheduler_state(scheduler: Any) -> Settings | None:
    """Return a copy of the scheduler's state dict, or None if it has no `state_dict`."""
    if not hasattr(scheduler, "state_dict"):
        return None
    state: Settings = copy.deepcopy(scheduler.state_dict())
    if isinstance(scheduler, SWALR) and (anneal := state.pop("anneal_func", None)):
        # Older torch stores the function, which cannot be serialized. Newer torch stores this key.
        state["_anneal_strategy"] = "cos" if "cos" in anneal.__name__ else "linear"
    return state


def load_scheduler_states(schedulers: Sequence[Any], states: Sequence[Settings | None]) -> None:
    for scheduler, state in zip(schedulers, states, strict=True):
        if state is not None:
            scheduler.load_state_dict(copy.deepcopy(state))  # Some schedulers modify the dict.


def get_scheduler_settings(state: Settings | None) -> Settings:
    entries = flatten_settings(state or {})
    return {key: value for key, value in entries if not _NON_SETTING_KEY.search(key)}


def is_metric_driven(scheduler: Any) -> bool:
    """Return whether `scheduler` depends on a metric, so that it cannot be replayed."""
    return isinstance(scheduler, ReduceLROnPlateau) or accepts_metric(scheduler)


def has_schedule_function(state: Settings | None) -> bool:
    """Return whether the schedule may depend on a function, which its state dict omits."""
    return any("lr_lambdas" in key or "scale_fn" in key for key in get_scheduler_settings(state))


def find_scheduler_changes(
    class_name: str, old_state: Settings | None, new_state: Settings | None
) -> list[Change]:
    old, new = get_scheduler_settings(old_state), get_scheduler_settings(new_state)
    keys = find_changed_keys(old, new)
    # In a sequence of schedulers, a nested key that only one side has means other members.
    keys += sorted(key for key in old.keys() ^ new.keys() if "." in key and "._" not in key)
    return [Change(f"{class_name}'s {key.lstrip('_')}", old.get(key), new.get(key)) for key in keys]


@dataclass
class ReplayResult:
    """The state that a schedule would have reached if it had applied from the first step.

    Attributes:
        groups: The settings of each optimizer's groups.
        states: The state of each of `Schedulers.members`.
        trace: The learning rates during the replay.
    """

    groups: list[list[Settings]]
    states: list[Settings | None]
    trace: LearningRateTrace


def replay_schedule(
    schedulers: Schedulers,
    config: Settings,
    step_count: int,
    overrides: Mapping[int, LearningRates] | None = None,
) -> ReplayResult:
    """Step the schedulers `step_count` times from `config`, and then restore their state.

    Args:
        overrides: By count, the learning rates to set after that step. If it is None, the
            recorded reductions of `ReduceLROnPlateau` are applied again instead.
    """
    trace, reductions = LearningRateTrace(), defaultdict(list)
    for optimizer_index, recorded in enumerate(schedulers.reductions if overrides is None else ()):
        for counts, factor in recorded:
            reductions[counts[schedulers.interval or "step"]].append((optimizer_index, factor))
    with _rewind_temporarily(schedulers, config), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*`optimizer.step", UserWarning)
        for count in range(step_count + 1):
            if count:
                _step_schedulers(schedulers, count)
            if schedulers.trace is not None:
                trace.add(count, schedulers.get_learning_rates())
            if overrides and count in overrides:
                _set_learning_rates(schedulers, overrides[count])
            for optimizer_index, factor in reductions.get(count, ()):
                _reduce_learning_rates(schedulers, optimizer_index, factor)
                if schedulers.trace is not None:
                    trace.imposed[count] = schedulers.get_learning_rates()
        return ReplayResult(
            [list(map(_copy_settings, x.param_groups)) for x in schedulers.optimizers],
            list(map(get_scheduler_state, schedulers.members)),
            trace,
        )


def _step_schedulers(schedulers: Schedulers, count: int) -> None:
    try:
        schedulers.step_interval_schedulers(None)
    except Exception as error:  # A schedule may run the user's code.
        raise CheckpointError(
            f"the run has come further than the script's schedule, whose step {count} fails "
            f"with {error!r}; lengthen the schedule, or {WARM_START_HINT}"
        ) from error


def _reduce_learning_rates(schedulers: Schedulers, optimizer_index: int, factor: float) -> None:
    for plateau in schedulers.plateaus:
        if schedulers.find_optimizer_index(plateau) == optimizer_index:
            for group, min_lr in zip(plateau.optimizer.param_groups, plateau.min_lrs, strict=False):
                group["lr"] = min(group["lr"], max(group["lr"] * factor, min_lr))
            return


def _set_learning_rates(schedulers: Schedulers, learning_rates: LearningRates) -> None:
    for optimizer, values in zip(schedulers.optimizers, learning_rates, strict=True):
        for group, value in zip(optimizer.param_groups, values, strict=False):
            is_tensor = isinstance(group["lr"], torch.Tensor)
            group["lr"] = group["lr"].fill_(value) if is_tensor else value


def _copy_settings(group: Settings) -> Settings:
    return copy.deepcopy(get_group_settings(group))


@contextmanager
def _rewind_temporarily(schedulers: Schedulers, config: Settings) -> Iterator[None]:
    """Give the optimizers' groups and the schedulers the settings of `config` inside the block."""
    optimizers, members = schedulers.optimizers, schedulers.members
    original_groups = [optimizer.param_groups for optimizer in optimizers]
    original_states = list(map(get_scheduler_state, members))
    try:
        for optimizer, optimizer_config in zip(optimizers, config["optimizers"], strict=True):
            pairs = zip(optimizer.param_groups, optimizer_config["groups"], strict=False)
            optimizer.param_groups = [
                _copy_settings(initial) | {"params": group["params"]} for group, initial in pairs
            ]
        load_scheduler_states(members, [member["state"] for member in config["schedulers"]])
        yield
    finally:
        for optimizer, groups in zip(optimizers, original_groups, strict=True):
            optimizer.param_groups = groups
        load_scheduler_states(members, original_states)
