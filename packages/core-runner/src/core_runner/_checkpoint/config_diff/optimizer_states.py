"""Keys an optimizer's state by parameter name, so that the order of parameters does not matter.

A named state is torch's optimizer state dict with each parameter's name in place of its index.
"""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from core_runner._checkpoint.config_diff.comparison import (
    Settings,
    find_changed_keys,
    is_equivalent,
)
from core_runner._utils.errors import CheckpointError

ParameterNames = Mapping[torch.Tensor, str]

WARM_START_HINT = (
    "undo that, or pass the checkpoint as warm_start to begin a new run from its weights"
)

_PARAMETER_KEYS = ("params", "param_names")
# By optimizer class, the setting that only initializes its state.
_INITIALIZATION_SETTINGS = {
    "Adagrad": "initial_accumulator_value",
    "LBFGS": "history_size",
    "Rprop": "lr",
}
# By optimizer class and setting, the zero-initialized buffer that exists only while it is enabled.
_OPTIONAL_BUFFERS = {
    "Adam": {"amsgrad": "max_exp_avg_sq"},
    "AdamW": {"amsgrad": "max_exp_avg_sq"},
    "RMSprop": {"centered": "grad_avg", "momentum": "momentum_buffer"},
}


def get_class_name(value: object) -> str:
    return type(value).__name__


def get_group_settings(group: Mapping[str, Any]) -> Settings:
    """Return a parameter group without its parameters."""
    return {key: value for key, value in group.items() if key not in _PARAMETER_KEYS}


def get_declared_settings(group: Settings) -> Settings:
    """Return a group's settings with the script's `lr`, which a scheduler moves to `initial_lr`."""
    settings = get_group_settings(group)
    if "initial_lr" in settings:
        settings["lr"] = settings.pop("initial_lr")
    return settings


def is_setting_value(value: Any) -> bool:
    """Return whether `value` can be a setting. Some optimizers also keep buffers in a group."""
    if isinstance(value, (tuple, list)):
        return all(map(is_setting_value, value))
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return value is None or isinstance(value, (numbers.Number, str))


def get_named_groups(optimizer: Optimizer, names: ParameterNames) -> list[Settings]:
    """Return each group's settings, with the names of its parameters under "params"."""
    return [
        {key: value for key, value in get_group_settings(group).items() if is_setting_value(value)}
        | {"params": [names[parameter] for parameter in group["params"]]}
        for group in optimizer.param_groups
    ]


def list_parameter_keys(groups: Sequence[Settings]) -> list[str]:
    return [key for group in groups for key in group["params"]]


def get_named_state(optimizer: Optimizer, names: ParameterNames) -> dict[str, Any]:
    parameter_names = list_parameter_keys(get_named_groups(optimizer, names))
    return to_named_state(optimizer.state_dict(), parameter_names)


def to_named_state(state: dict[str, Any], parameter_names: list[str]) -> dict[str, Any]:
    indices = list_parameter_keys(state["param_groups"])
    return _replace_keys(state, dict(zip(indices, parameter_names, strict=True)))


def _replace_keys(state: dict[str, Any], new_keys: Mapping[Any, Any]) -> dict[str, Any]:
    return state | {
        "state": {new_keys.get(key, key): value for key, value in state["state"].items()},
        "param_groups": [
            group | {"params": [new_keys[key] for key in group["params"]]}
            for group in state["param_groups"]
        ],
    }


def load_named_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Load a named state whose groups list the same parameters as those of `optimizer`."""
    indices = {name: i for i, name in enumerate(list_parameter_keys(state["param_groups"]))}
    optimizer.load_state_dict(_replace_keys(state, indices))
    for setting, buffer_name in _OPTIONAL_BUFFERS.get(get_class_name(optimizer), {}).items():
        groups = (group for group in optimizer.param_groups if group[setting])
        for parameter in (parameter for group in groups for parameter in group["params"]):
            if (buffers := optimizer.state.get(parameter)) and buffer_name not in buffers:
                buffers[buffer_name] = torch.zeros_like(parameter)


def find_saved_index(
    optimizer: Optimizer,
    names: ParameterNames,
    saved_states: Mapping[int, Settings],
    saved_configs: Sequence[Settings],
) -> int:
    """Return the index of the saved optimizer that trained the parameters of `optimizer`.

    `optimizer` may lack the groups that callbacks added during the saved run.
    """
    class_name = get_class_name(optimizer)
    current = set(list_parameter_keys(get_named_groups(optimizer, names)))
    trained = {
        index: set(list_parameter_keys(state["param_groups"]))
        for index, state in saved_states.items()
        if saved_configs[index]["kind"] == class_name
    }
    for index in trained:
        if set(list_parameter_keys(saved_configs[index]["groups"])) <= current <= trained[index]:
            return index
    closest = max(trained.values(), key=lambda parameters: len(parameters & current))
    added, removed = sorted(current - closest), sorted(closest - current)
    change = f"now also trains {added[:3]}" if added else f"no longer trains {removed[:3]}"
    raise CheckpointError(f"the optimizer {class_name} {change}; {WARM_START_HINT}")


def find_source_groups(
    groups: Sequence[Settings], saved_groups: Sequence[Settings]
) -> list[list[int]]:
    """Return, for each of `groups`, the indices of the saved groups that had its parameters."""
    indices = {name: index for index, group in enumerate(saved_groups) for name in group["params"]}
    return [sorted({indices[x] for x in group["params"] if x in indices}) for group in groups]


def require_applicable_change(class_name: str, old: Settings, new: Settings) -> None:
    """Raise `CheckpointError` if a group has changed in a way that cannot take effect mid-run."""
    if (key := _INITIALIZATION_SETTINGS.get(class_name)) in find_changed_keys(old, new):
        raise CheckpointError(
            f"{class_name}'s {key} was {old[key]} and is now {new[key]}, but it takes effect only "
            f"before the first step; {WARM_START_HINT}"
        )
    if class_name == "LBFGS" and old["params"] != new["params"]:
        raise CheckpointError(f"LBFGS has its parameters in another order; {WARM_START_HINT}")


def join_groups(class_name: str, groups: Sequence[Settings]) -> Settings:
    """Return the settings of a group that replaces `groups`, whose settings must be equal."""
    first, *others = groups
    for other in others:
        for key in first.keys() & other.keys():
            if not is_equivalent(first[key], other[key]):
                raise CheckpointError(
                    f"one group of {class_name} now holds parameters whose {key} had become "
                    f"{first[key]} and {other[key]}; keep them in separate groups"
                )
    return first
