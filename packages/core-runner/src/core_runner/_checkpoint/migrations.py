"""Converts the checkpoints of earlier releases to the current format.

Format 1 stored optimizers by position, without parameter names or the script's configuration.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from core_runner._checkpoint.config_diff.comparison import Change, Settings, find_changed_keys
from core_runner._checkpoint.config_diff.optimization_state import OptimizationState
from core_runner._checkpoint.config_diff.optimizer_states import (
    WARM_START_HINT,
    get_class_name,
    get_declared_settings,
    to_named_state,
)
from core_runner._checkpoint.config_diff.schedules import find_scheduler_changes
from core_runner._step.schedulers import LearningRates
from core_runner._utils.errors import CheckpointError


def migrate_checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint of any released format with all the keys of the current one.

    For format 1, "optimization" is None: `migrate_optimization` needs the run's optimizers.
    """
    if stored["format"] == 1:  # It had no shards, omitted no weights, and stored no step state.
        rank_states = [state | {"step": {}} for state in stored["ranks"]]
        stored = stored | {"shards": None, "frozen": {}, "optimization": None, "ranks": rank_states}
    added_after_release_0_2 = {
        "is_manual_optimization": False,
        "row_digests": {},
        "has_restart_option": False,
        "retained_best_files": [],
        "item_count": 0,
        "is_item_count_complete": stored["step"] == 0,
    }
    if "global_batch" not in stored:
        stored = stored | {"global_batch": _derive_global_batch(stored)}
    return added_after_release_0_2 | stored


def _derive_global_batch(stored: dict[str, Any]) -> dict[str, Any] | None:
    """Return the size of a step in release 0.2, which stored `accumulate` but no batch size."""
    if stored["optimization"] is None:
        return None
    accumulate = stored["optimization"]["given"]["options"]["accumulate"]
    return {"batch_count": accumulate * len(stored["ranks"]), "row_counts": {}}


def migrate_optimization(checkpoint: Settings, optimization: OptimizationState) -> Settings:
    """Build the "optimization" entry of a format 1 checkpoint, assuming an unchanged script."""
    _require_same_classes("optimizers", checkpoint["kinds"]["optimizers"], optimization.optimizers)
    config, names, optimizers = optimization.config, optimization.get_parameter_names(), []
    model_names = [names[parameter] for parameter in optimization.models.parameters()]
    for index, saved in enumerate(checkpoint["optimizers"]):
        groups = [group["params"] for group in config["optimizers"][index]["groups"]]
        for optimizer_index, group_index, parameter_indices in checkpoint["added_groups"]:
            if (optimizer_index, group_index) == (index, len(groups)):
                groups.append([model_names[i] for i in parameter_indices])
        old, new = [len(group["params"]) for group in saved["param_groups"]], list(map(len, groups))
        if old != new:
            raise CheckpointError(f"an optimizer had groups of {old} parameters and now has {new}")
        optimizers.append(to_named_state(saved, [name for group in groups for name in group]))
    states = [state for _, state in _list_schedulers(checkpoint)]
    counts = {"step": checkpoint["step"], "epoch": checkpoint["epoch"] - checkpoint["in_epoch"]}
    count = counts[config["interval"] or "step"]
    return {
        "given": config,
        "optimizers": optimizers,
        "outside": checkpoint["other_parameters"],
        "schedulers": states,
        "unused_metric": checkpoint["unused_metric"],
        "counts": counts,
        "cuts": [[] for _ in optimizers],
        "trace": optimization.schedulers.trace and _create_trace(config, optimizers, states, count),
    }


def _create_trace(
    config: Settings, optimizers: list[Settings], scheduler_states: list[Any], count: int
) -> Settings:
    """Start a trace at `count`. Only a sole `LambdaLR` shows what its function last returned."""
    sample: LearningRates = [[] for _ in optimizers]
    timed = [x for x in zip(config["schedulers"], scheduler_states, strict=False) if x[0]["timed"]]
    indices = [scheduler["owner"] for scheduler, _ in timed]
    for scheduler, state in timed:
        index = scheduler["owner"]
        if scheduler["kind"] == "LambdaLR" and None not in indices and indices.count(index) == 1:
            sample[index] = list(map(float, state["_last_lr"]))
    current = [[float(group["lr"]) for group in x["param_groups"]] for x in optimizers]
    return {"samples": {count: sample}, "imposed": {count: current}, "closed": False, "kept": count}


def require_same_schedulers(checkpoint: Settings, optimization: OptimizationState) -> None:
    """Raise unless a format 1 checkpoint has the run's scheduler classes, in the same order."""
    class_names = [class_name for class_name, _ in _list_schedulers(checkpoint)]
    _require_same_classes("schedulers", class_names, optimization.schedulers.members)


def _require_same_classes(subject: str, old: list[str], objects: Iterable[Any]) -> None:
    if old != (new := list(map(get_class_name, objects))):
        raise CheckpointError(f"the {subject} were {old} and are now {new}; {WARM_START_HINT}")


def _list_schedulers(checkpoint: Settings) -> Iterator[tuple[str, Any]]:
    """Yield each scheduler's class name and state, with containers replaced by their members."""

    def flatten(class_names: Iterable[str], states: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        for class_name, state in zip(class_names, states, strict=True):
            if class_name == "ParameterSchedulerContainer":  # Format 1 stored only this name.
                yield from flatten(state["types"], state["states"])
            else:
                yield class_name, state

    return flatten(checkpoint["kinds"]["schedulers"], checkpoint["schedulers"])


def find_ignored_settings(state: Settings) -> Iterator[Change]:
    """Yield the script's settings that the result of `migrate_optimization` overrides."""
    for config, saved in zip(state["given"]["optimizers"], state["optimizers"], strict=True):
        for new_group, old_group in zip(config["groups"], saved["param_groups"], strict=False):
            scheduled_keys = ("momentum", "betas") if "base_momentum" in old_group else ()
            old, new = get_declared_settings(old_group), get_declared_settings(new_group)
            for key in find_changed_keys(old, new):
                if key not in scheduled_keys:
                    yield Change(f"{config['kind']}'s {key}", old[key], new[key])
    for config, saved in zip(state["given"]["schedulers"], state["schedulers"], strict=True):
        yield from find_scheduler_changes(config["kind"], saved, config["state"])
