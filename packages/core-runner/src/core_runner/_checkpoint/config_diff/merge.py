"""Merges a checkpoint's optimization state with the changes of the resuming script."""

from collections.abc import Iterator
from functools import cached_property

from core_runner._checkpoint.config_diff.comparison import (
    Settings,
    find_changed_keys,
    merge_three_way,
)
from core_runner._checkpoint.config_diff.diff import SCHEDULE_KEYS, ConfigDiff, GroupVersions
from core_runner._checkpoint.config_diff.optimizer_states import (
    WARM_START_HINT,
    get_group_settings,
    join_groups,
    list_parameter_keys,
)
from core_runner._checkpoint.config_diff.schedules import ReplayResult, replay_schedule
from core_runner._step.schedulers import LearningRateTrace, Schedulers
from core_runner._utils.errors import CheckpointError

_MOMENTUM_KEYS = {"momentum", "betas"}  # A cyclic schedule also sets these.


class StateMerger:
    """Unchanged settings keep their saved values. The others come from replaying the new schedule.

    Args:
        schedulers: The run's schedulers, with the checkpoint's counts and reductions loaded.
    """

    def __init__(self, schedulers: Schedulers, diff: ConfigDiff) -> None:
        self._schedulers, self._diff = schedulers, diff

    @cached_property
    def _replay(self) -> ReplayResult:
        schedulers = self._schedulers
        step_count = schedulers.counts[schedulers.interval] if schedulers.interval else 0
        return replay_schedule(schedulers, self._diff.new, step_count)

    def drop_outdated_reductions(self) -> None:
        """Clear an optimizer's plateau reductions if its `lr` is new or its plateau is removed."""
        for index in self._diff.optimizer_indices:
            if self._diff.has_new_learning_rate(index) or self._diff.is_plateau_removed(index):
                self._schedulers.reductions[index] = []

    def merge_groups(self, optimizer_index: int) -> list[Settings]:
        """Return an optimizer's parameter groups, followed by those that callbacks had added."""
        diff = self._diff
        class_name = diff.new["optimizers"][optimizer_index]["kind"]
        new_groups, groups = diff.get_new_groups(optimizer_index), []
        for group_index, group in enumerate(new_groups):
            merged = [
                self._merge_group(optimizer_index, group_index, versions)
                for versions in diff.get_group_versions(optimizer_index, group_index)
            ]
            groups.append(join_groups(class_name, merged) | {"params": group["params"]})
        declared_names = set(list_parameter_keys(new_groups))
        return groups + [
            get_group_settings(saved) | {"params": added_names}
            for saved in diff.saved["optimizers"][optimizer_index]["param_groups"]
            if (added_names := [name for name in saved["params"] if name not in declared_names])
        ]

    def _merge_group(
        self, optimizer_index: int, group_index: int, versions: GroupVersions
    ) -> Settings:
        old, saved, new = map(get_group_settings, versions)
        settings, changed_keys = new | saved, set(find_changed_keys(old, new))
        is_rescheduled = bool(
            {optimizer_index, None} & self._diff.rescheduled or changed_keys & SCHEDULE_KEYS
        )
        if not changed_keys and not is_rescheduled:
            return settings
        replayed = self._replay.groups[optimizer_index][group_index]
        if is_rescheduled:  # Every key that the old or the new schedule sets counts as changed.
            settings = {key: value for key, value in settings.items() if key not in SCHEDULE_KEYS}
            changed_keys |= SCHEDULE_KEYS | set(find_changed_keys(new, replayed))
            changed_keys |= _MOMENTUM_KEYS if "base_momentum" in old | new else set()
        return settings | {key: replayed[key] for key in changed_keys if key in replayed}

    def merge_scheduler_states(self) -> Iterator[Settings | None]:
        """Yield the state of each scheduler of the resuming script."""
        diff = self._diff
        for index, new in enumerate(diff.new["schedulers"]):
            saved_index, optimizer_index = diff.saved_scheduler_indices[index], new["owner"]
            if saved_index is not None and not new["timed"]:
                yield self._merge_plateau_state(saved_index, new["state"])
            elif saved_index is not None and not diff.needs_replay(optimizer_index):
                yield diff.saved["schedulers"][saved_index]
            elif optimizer_index is not None and self._has_added_groups(optimizer_index):
                raise CheckpointError(
                    f"the schedule of {new['kind']} has changed, but cannot be replayed for the "
                    f"parameter groups that were added during the run; {WARM_START_HINT}"
                )
            else:
                yield self._replay.states[index]

    def _has_added_groups(self, optimizer_index: int) -> bool:
        declared_count = len(self._diff.get_new_groups(optimizer_index))
        return len(self.merge_groups(optimizer_index)) > declared_count

    def _merge_plateau_state(self, saved_index: int, new: Settings | None) -> Settings | None:
        old = self._diff.old["schedulers"][saved_index]["state"]
        if "mode" in find_changed_keys(old or {}, new or {}):
            return new  # The saved best result is for the opposite direction.
        merged: Settings = merge_three_way(new, old, self._diff.saved["schedulers"][saved_index])
        return merged

    def merge_trace(self) -> LearningRateTrace:
        """Return the learning rates that the schedule now in effect has produced so far."""
        diff = self._diff
        if diff.changes or any(map(diff.needs_replay, diff.optimizer_indices)):
            return self._replay.trace
        return diff.saved_trace or LearningRateTrace(closed=True)
