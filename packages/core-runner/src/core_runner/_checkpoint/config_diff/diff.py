"""Compares the configuration of a resumed script with that of the script that saved the run.

`OptimizationState._read_config` defines a configuration. In a scheduler's entry, "owner" is its
optimizer's index, and "timed" is false if the scheduler is driven by a metric.
"""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from core_runner._checkpoint.config_diff.comparison import Change, Settings, find_changed_keys
from core_runner._checkpoint.config_diff.optimizer_states import (
    find_source_groups,
    get_declared_settings,
    get_group_settings,
    require_applicable_change,
)
from core_runner._checkpoint.config_diff.schedules import find_scheduler_changes
from core_runner._step.schedulers import LearningRateTrace

# The entries of a parameter group that its schedule controls.
SCHEDULE_KEYS = {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}

OptimizerIndex = int | None  # None for a scheduler that has no `optimizer` attribute.


class GroupVersions(NamedTuple):
    """The three versions of a parameter group that a merge compares."""

    old: Settings  # As the saving script declared it.
    saved: Settings  # At the checkpoint, after schedulers and callbacks have modified it.
    new: Settings  # As the resuming script declares it.


class ConfigDiff:
    """The differences between two configurations. It modifies neither.

    Args:
        new: The resuming script's configuration.
        saved: The checkpoint's optimization state, with its optimizers in the order of `new`.
        rescheduled: The indices of optimizers whose schedule is already known to have changed.

    Attributes:
        old: The saving script's configuration.
        source_groups: By optimizer and new group, the saved groups that had its parameters.
        saved_scheduler_indices: For each new scheduler, the index of the saved one, or None.
        rescheduled: The indices of the optimizers whose learning rates must be recomputed.
        changes: All differences, for the message to the user.
    """

    def __init__(self, new: Settings, saved: Settings, rescheduled: Collection[int] = ()) -> None:
        self.new, self.saved = new, saved
        self.old: Settings = saved["given"]
        self.optimizer_indices = range(len(new["optimizers"]))
        self.source_groups = [
            find_source_groups(self.get_new_groups(i), saved["optimizers"][i]["param_groups"])
            for i in self.optimizer_indices
        ]
        self.saved_scheduler_indices = self._match_schedulers()
        self.rescheduled = {*rescheduled, *self._find_rescheduled_optimizers()}
        self.changes = [*self._find_schedule_changes(), *self._find_group_changes()]

    @property
    def saved_trace(self) -> LearningRateTrace | None:
        return LearningRateTrace.from_dict(self.saved["trace"]) if self.saved["trace"] else None

    def get_new_groups(self, optimizer_index: int) -> list[Settings]:
        return list(self.new["optimizers"][optimizer_index]["groups"])

    def get_group_versions(self, optimizer_index: int, group_index: int) -> list[GroupVersions]:
        """Return one entry for each saved group that had parameters of the new group."""
        new = self.new["optimizers"][optimizer_index]["groups"][group_index]
        old_groups = self.old["optimizers"][optimizer_index]["groups"]
        saved_groups = self.saved["optimizers"][optimizer_index]["param_groups"]
        return [
            GroupVersions(old_groups[i] if i < len(old_groups) else new, saved_groups[i], new)
            for i in self.source_groups[optimizer_index][group_index]
        ] or [GroupVersions(new, new, new)]

    def has_new_learning_rate(self, optimizer_index: int) -> bool:
        return any(
            SCHEDULE_KEYS.intersection(
                find_changed_keys(get_declared_settings(old), get_declared_settings(new))
            )
            for group_index in range(len(self.source_groups[optimizer_index]))
            for old, _, new in self.get_group_versions(optimizer_index, group_index)
        )

    def is_plateau_removed(self, optimizer_index: OptimizerIndex) -> bool:
        had_plateau, has_plateau = (
            any(x["owner"] == optimizer_index and not x["timed"] for x in config["schedulers"])
            for config in (self.old, self.new)
        )
        return had_plateau and not has_plateau

    def needs_replay(self, optimizer_index: OptimizerIndex) -> bool:
        """Return whether the saved states of that optimizer's schedulers are out of date."""
        indices = self.optimizer_indices if optimizer_index is None else [optimizer_index]
        return optimizer_index in self.rescheduled or any(
            self.has_new_learning_rate(index) or self._is_regrouped(index) for index in indices
        )

    def _is_regrouped(self, optimizer_index: int) -> bool:
        old_groups = self.old["optimizers"][optimizer_index]["groups"]
        pairs = zip(old_groups, self.get_new_groups(optimizer_index), strict=False)
        return any(set(old["params"]) != set(new["params"]) for old, new in pairs)

    def _match_schedulers(self) -> list[int | None]:
        unmatched = {i: (x["kind"], x["owner"]) for i, x in enumerate(self.old["schedulers"])}
        indices = []
        for new in self.new["schedulers"]:
            index = next(
                (i for i, x in unmatched.items() if x == (new["kind"], new["owner"])), None
            )
            indices.append(index)
            if index is not None:
                del unmatched[index]
        return indices

    def _has_new_interval(self) -> bool:
        old, new = self.old["interval"], self.new["interval"]
        return None not in (old, new) and old != new

    def _compare_matched_schedulers(self) -> Iterator[tuple[Settings, list[Change]]]:
        """Yield each scheduler that both scripts have, with the changes to its settings."""
        for new, index in zip(self.new["schedulers"], self.saved_scheduler_indices, strict=True):
            if index is not None:
                old = self.old["schedulers"][index]
                yield new, find_scheduler_changes(new["kind"], old["state"], new["state"])

    def _find_rescheduled_optimizers(self) -> Iterator[OptimizerIndex]:
        if self._has_new_interval():
            yield from (new["owner"] for new in self.new["schedulers"] if new["timed"])
        for new, changes in self._compare_matched_schedulers():
            if changes and new["timed"]:
                yield new["owner"]
        for index in (*self.optimizer_indices, None):
            old_classes, new_classes = (
                _list_scheduler_classes(x, index, only_timed=True) for x in (self.old, self.new)
            )
            if old_classes != new_classes:
                yield index
        for index in self.optimizer_indices:
            if self.saved["cuts"][index] and self.is_plateau_removed(index):
                yield index

    def _find_schedule_changes(self) -> Iterator[Change]:
        if self._has_new_interval():
            yield Change("scheduler_interval", self.old["interval"], self.new["interval"])
        for index in (*self.optimizer_indices, None):
            old, new = (_list_scheduler_classes(x, index) for x in (self.old, self.new))
            if sorted(old) != sorted(new):
                yield Change("the list of schedulers", old, new)
        for _, changes in self._compare_matched_schedulers():
            yield from changes

    def _find_group_changes(self) -> Iterator[Change]:
        for index in self.optimizer_indices:
            class_name, groups = self.new["optimizers"][index]["kind"], self.get_new_groups(index)
            for group_index, group in enumerate(groups):
                suffix = f" in group {group_index}" if len(groups) > 1 else ""
                for versions in self.get_group_versions(index, group_index):
                    require_applicable_change(class_name, versions.old, group)
                    for key, old, new in self._compare_group(index, versions):
                        yield Change(f"{class_name}'s {key}{suffix}", old, new)

    def _compare_group(
        self, optimizer_index: int, versions: GroupVersions
    ) -> list[tuple[str, Any, Any]]:
        old, new = get_declared_settings(versions.old), get_declared_settings(versions.new)
        # A changed schedule function may show only in the first scheduled learning rate.
        if optimizer_index not in self.rescheduled and not find_changed_keys(old, new):
            old, new = get_group_settings(versions.old), get_group_settings(versions.new)
        return [(key, old[key], new[key]) for key in find_changed_keys(old, new)]


def _list_scheduler_classes(
    config: Settings, optimizer_index: OptimizerIndex, *, only_timed: bool = False
) -> list[str]:
    return [
        scheduler["kind"]
        for scheduler in config["schedulers"]
        if scheduler["owner"] == optimizer_index and (scheduler["timed"] or not only_timed)
    ]
