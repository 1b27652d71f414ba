"""Detects a changed schedule function, such as that of `LambdaLR`, which state dicts omit.

The new schedule is replayed, and its learning rates are compared with the checkpoint's trace.
"""

from core_runner._checkpoint.config_diff.comparison import (
    Change,
    Settings,
    find_changed_keys,
    is_equivalent,
)
from core_runner._checkpoint.config_diff.diff import ConfigDiff
from core_runner._checkpoint.config_diff.schedules import (
    get_scheduler_settings,
    has_schedule_function,
    replay_schedule,
)
from core_runner._step.schedulers import LearningRates, LearningRateTrace, Schedulers
from core_runner._utils.errors import CheckpointError


def find_function_changes(schedulers: Schedulers, diff: ConfigDiff) -> dict[int, Change]:
    """Return, by optimizer index, the last traced learning rate that the replay does not match."""
    trace, config = diff.saved_trace, diff.new
    with_function = {x["owner"] for x in config["schedulers"] if has_schedule_function(x["state"])}
    candidates = {
        index
        for index in diff.optimizer_indices
        if {index, None} & with_function
        and index not in diff.rescheduled
        and not diff.has_new_learning_rate(index)
    }
    if trace is None or not trace.samples or not candidates or schedulers.trace is None:
        return {}
    overrides = {
        count: [[old[0] for old in groups if old] for groups in _map_to_new_groups(diff, values)]
        for count, values in trace.imposed.items()
    }
    try:
        replay = replay_schedule(schedulers, config, max([*trace.samples, *overrides]), overrides)
    except CheckpointError:
        return {}  # The function reads state that exists only during training.
    members = zip(config["schedulers"], diff.saved_scheduler_indices, replay.states, strict=True)
    for member, saved_index, replayed in members:
        saved = None if saved_index is None else diff.saved["schedulers"][saved_index]
        if saved is not None and member["timed"] and _is_modified(saved, replayed or {}, trace):
            candidates.discard(member["owner"])
    return {
        index: Change(f"the learning rate after {config['interval']} {count}", old, new)
        for count in sorted(trace.samples)
        for index, groups in enumerate(_map_to_new_groups(diff, trace.samples[count]))
        for old_values, new in zip(groups, replay.trace.samples[count][index], strict=True)
        for old in old_values
        if index in candidates and not is_equivalent(old, new)
    }


def _map_to_new_groups(diff: ConfigDiff, saved: LearningRates) -> list[list[list[float]]]:
    """Return, by optimizer and new group, the learning rates that its parameters had in `saved`."""
    return [
        [[values[i] for i in sources if i < len(values)] for sources in diff.source_groups[index]]
        for index, values in enumerate(saved)
    ]


def _is_modified(saved: Settings, replayed: Settings, trace: LearningRateTrace) -> bool:
    """Return whether a callback modified the scheduler itself, which a replay does not repeat."""
    settings = map(get_scheduler_settings, (saved, replayed))
    base_lrs = (sorted(map(float, x.get("base_lrs", ()))) for x in (saved, replayed))
    has_other_count = not trace.closed and saved.get("last_epoch") != replayed.get("last_epoch")
    return has_other_count or bool(find_changed_keys(*settings)) or not is_equivalent(*base_lrs)
