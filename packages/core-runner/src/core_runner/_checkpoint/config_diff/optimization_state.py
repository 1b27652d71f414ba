"""Saves and restores the optimizers and schedulers, with the configuration that created them."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from core_runner._checkpoint.config_diff import optimizer_states, schedules
from core_runner._checkpoint.config_diff.comparison import (
    Change,
    Settings,
    find_changed_keys,
    is_equivalent,
    merge_three_way,
)
from core_runner._checkpoint.config_diff.diff import ConfigDiff
from core_runner._checkpoint.config_diff.merge import StateMerger
from core_runner._checkpoint.config_diff.optimizer_states import WARM_START_HINT, get_class_name
from core_runner._checkpoint.config_diff.schedule_functions import find_function_changes
from core_runner._models.models import Models
from core_runner._models.parameters import get_parameters
from core_runner._step.schedulers import LearningRateTrace, Schedulers
from core_runner._utils.errors import CheckpointError

# A script may call `train` again with objects that the first call has advanced. This maps a call's
# first optimizer to the configuration at the start and at the end of that call.
_PREVIOUS_CALLS: WeakKeyDictionary[Optimizer, tuple[Settings, Settings]] = WeakKeyDictionary()

# Maps a parameter, its saved state and its parameter group to the state to load.
StateConverter = Callable[[torch.Tensor, dict[str, Any], Settings], dict[str, Any]]


class OptimizationState:
    """The "optimization" entry of a checkpoint. On a resume, the script's changes override it.

    An external tensor is one that an optimizer trains although no model or criterion contains it.

    Args:
        schedulers: The run's schedulers, which also list its optimizers.
        options: The arguments of `train` that affect a step.

    Attributes:
        config: The settings that the script declared, set by `record_config`.
        changes: The differences between `config` and that of the loaded checkpoint.
        resumed_step: The step of that checkpoint.
    """

    def __init__(self, models: Models, schedulers: Schedulers, options: Settings) -> None:
        self.models, self.schedulers, self.optimizers = models, schedulers, schedulers.optimizers
        self.config: Settings = {}
        self.changes: list[Change] = []
        self.resumed_step = 0
        self._options = options
        self._external_tensors: list[torch.Tensor] = []
        # The loaded state, and the function changes that `finish_loading` has yet to confirm.
        self._unconfirmed: tuple[Settings, dict[int, Change]] | None = None

    @contextmanager
    def record_config(self) -> Iterator[None]:
        """Record `config` before training modifies it. The block must enclose the whole run."""
        self._external_tensors = self._find_external_tensors()
        self.config = self._read_config()
        if self._should_trace():
            self.schedulers.trace = LearningRateTrace({0: self.schedulers.get_learning_rates()})
        try:
            yield
        finally:
            if self.optimizers:
                _PREVIOUS_CALLS[self.optimizers[0]] = (self.config, self._read_config())

    def get_parameter_names(self) -> dict[torch.Tensor, str]:
        external = enumerate(self._find_external_tensors())
        names = {tensor: f"<tensor {index} outside the model>" for index, tensor in external}
        return names | {x: name for name, x in self.models.named_parameters().items()}

    def _get_loss_weights(self) -> dict[str, torch.Tensor]:
        """Return the class weights of torch's losses, which are settings although buffers."""
        losses = [x for x in self.models.modules() if type(x).__module__ == "torch.nn.modules.loss"]
        return {
            f"{get_class_name(loss)}'s {name}" + (f" in loss {index}" if losses[1:] else ""): buffer
            for index, loss in enumerate(losses)
            for name, buffer in loss.named_buffers()
        }

    def _find_external_tensors(self) -> list[torch.Tensor]:
        internal = set(self.models.parameters())
        external = (x for x in get_parameters(self.optimizers) if x not in internal)
        return list(dict.fromkeys([*self._external_tensors, *external]))

    def _read_config(self) -> Settings:
        schedulers, names = self.schedulers, self.get_parameter_names()
        loss_weights = {name: buffer.cpu() for name, buffer in self._get_loss_weights().items()}
        config = {
            "options": self._options | loss_weights,
            "outside": [f"{tuple(x.shape)} {x.sum().item()}" for x in self._external_tensors],
            "optimizers": [
                {"kind": get_class_name(x), "groups": optimizer_states.get_named_groups(x, names)}
                for x in self.optimizers
            ],
            "interval": schedulers.interval,
            "schedulers": [
                {
                    "kind": get_class_name(scheduler),
                    "owner": schedulers.find_optimizer_index(scheduler),
                    "timed": not schedules.is_metric_driven(scheduler),
                    "state": schedules.get_scheduler_state(scheduler),
                }
                for scheduler in schedulers.members
            ],
        }
        return copy.deepcopy(config)

    def _should_trace(self) -> bool:
        """Trace a schedule function, unless reading `lr` would synchronize with the device."""
        values = [group.get("lr") for x in self.optimizers for group in x.param_groups]
        return all(lr is not None and getattr(lr, "is_cpu", True) for lr in values) and any(
            schedules.has_schedule_function(x["state"]) for x in self.config["schedulers"]
        )

    def _check_containers(self, saved_class_names: set[str]) -> None:
        """Refuse a container without `flattened` whose members the checkpoint stores separately."""
        for scheduler in self.schedulers.members:
            name = get_class_name(scheduler)
            member_names = map(get_class_name, getattr(scheduler, "schedulers", ()))
            if name not in saved_class_names and saved_class_names.intersection(member_names):
                raise CheckpointError(
                    f"the checkpoint stores the members of {name}, which has no `flattened` "
                    "attribute that lists them; add that attribute, or for "
                    "ParameterSchedulerContainer install collation-facade 0.3 or later"
                )

    def state_dict(self) -> Settings:
        schedulers, names = self.schedulers, self.get_parameter_names()
        return {
            "given": self.config,
            "optimizers": [optimizer_states.get_named_state(x, names) for x in self.optimizers],
            "outside": [tensor.detach() for tensor in self._find_external_tensors()],
            "schedulers": list(map(schedules.get_scheduler_state, schedulers.members)),
            "unused_metric": schedulers.pending_metric,
            "counts": schedulers.counts,
            "cuts": schedulers.reductions,
            "trace": schedulers.trace and schedulers.trace.to_dict(),
        }

    def load_state_dict(self, state: Settings) -> None:
        """Restore `state`. Call `finish_loading` after all other components are restored."""
        old, new = ([x["kind"] for x in c["optimizers"]] for c in (state["given"], self.config))
        if sorted(old) != sorted(new):
            raise CheckpointError(f"the optimizers were {old} and are now {new}; {WARM_START_HINT}")
        self._check_containers({x["kind"] for x in state["given"]["schedulers"]})
        self._load_external_tensors(state)
        if self.optimizers and (previous_call := _PREVIOUS_CALLS.get(self.optimizers[0])):
            initial_config, final_config = previous_call
            if is_equivalent(initial_config, state["given"]):
                self.config = merge_three_way(self.config, final_config, initial_config)
        saved, self.resumed_step = self._reorder_optimizers(state), state["counts"]["step"]
        self._merge_and_load(saved, {})
        self._unconfirmed = (saved, self._find_function_changes(saved))

    def finish_loading(self) -> None:
        """Apply changed schedule functions and changed loss weights."""
        saved, function_changes = self._unconfirmed or ({}, {})
        self._unconfirmed = None
        # A function that reads the state of a callback or of the runner now gives other values.
        if function_changes and self._find_function_changes(saved) == function_changes:
            self._merge_and_load(saved, function_changes)
        for name, buffer in self._get_loss_weights().items():
            if any(change.subject == name for change in self.changes):
                buffer.copy_(self.config["options"][name])

    def _find_function_changes(self, saved: Settings) -> dict[int, Change]:
        return find_function_changes(self.schedulers, ConfigDiff(self.config, saved))

    def _merge_and_load(self, saved: Settings, function_changes: Mapping[int, Change]) -> None:
        schedulers = self.schedulers
        schedulers.pending_metric, schedulers.counts = saved["unused_metric"], dict(saved["counts"])
        schedulers.reductions = copy.deepcopy(saved["cuts"])
        diff = ConfigDiff(self.config, saved, function_changes)
        merger = StateMerger(schedulers, diff)
        merger.drop_outdated_reductions()
        merged_groups = list(map(merger.merge_groups, diff.optimizer_indices))
        scheduler_states = list(merger.merge_scheduler_states())
        if schedulers.trace is not None:
            schedulers.trace = merger.merge_trace()

        tensors = {name: tensor for tensor, name in self.get_parameter_names().items()}
        for optimizer, state, groups in zip(
            self.optimizers, saved["optimizers"], merged_groups, strict=True
        ):
            # The hooks that added these groups do not fire again.
            for group in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [tensors[name] for name in group["params"]]})
            optimizer_states.load_named_state(optimizer, state | {"param_groups": groups})
        schedules.load_scheduler_states(schedulers.members, scheduler_states)

        old, new = diff.old["options"], diff.new["options"]
        option_changes = [Change(key, old[key], new[key]) for key in find_changed_keys(old, new)]
        self.changes = [*diff.changes, *function_changes.values(), *option_changes]

    def _load_external_tensors(self, state: Settings) -> None:
        """Load the external tensors. They have no names, so their initial values identify them."""
        old, new = state["given"]["outside"], self.config["outside"]
        if old != new and sorted(old) == sorted(new):
            pairs = sorted(zip(new, self._external_tensors, strict=True), key=lambda pair: pair[0])
            order = sorted(range(len(old)), key=old.__getitem__)
            self._external_tensors = [pairs[order.index(index)][1] for index in range(len(old))]
            self.config = self._read_config()
        old_shapes = [tuple(tensor.shape) for tensor in state["outside"]]
        new_shapes = [tuple(tensor.shape) for tensor in self._external_tensors]
        if old_shapes != new_shapes:
            raise CheckpointError(
                f"the parameters outside the model had shapes {old_shapes} "
                f"and now have {new_shapes}"
            )
        for tensor, value in zip(self._external_tensors, state["outside"], strict=True):
            tensor.detach().copy_(value)

    def _reorder_optimizers(self, state: Settings) -> Settings:
        """Return `state` with its per-optimizer entries in the order of the run's optimizers."""
        config, unmatched = state["given"], dict(enumerate(state["optimizers"]))
        order, names = [], self.get_parameter_names()
        for x in self.optimizers:
            order.append(
                optimizer_states.find_saved_index(x, names, unmatched, config["optimizers"])
            )
            del unmatched[order[-1]]

        def reorder(values: list[Any]) -> list[Any]:
            return [values[index] for index in order]

        new_indices = {saved_index: index for index, saved_index in enumerate(order)}
        schedulers = [x | {"owner": new_indices.get(x["owner"])} for x in config["schedulers"]]
        trace = state["trace"] and state["trace"] | {
            key: {count: reorder(values) for count, values in state["trace"].get(key, {}).items()}
            for key in ("samples", "imposed")
        }
        config = config | {"optimizers": reorder(config["optimizers"]), "schedulers": schedulers}
        return state | {
            "given": config,
            "optimizers": reorder(state["optimizers"]),
            "cuts": reorder(state["cuts"]),
            "trace": trace,
        }

    def load_parameter_states(self, state: Settings, convert: StateConverter) -> None:
        """Load each parameter's buffers, such as Adam's moments, from an optimizer of its class."""
        self._load_external_tensors(state)
        names = self.get_parameter_names()
        for optimizer in self.optimizers:
            saved_states: dict[str, Any] = {}
            for config, saved in zip(
                state["given"]["optimizers"], state["optimizers"], strict=True
            ):
                # The history of LBFGS is valid for one objective only.
                if config["kind"] == get_class_name(optimizer) != "LBFGS":
                    saved_states |= saved["state"]
            current = optimizer_states.get_named_state(optimizer, names)
            current["state"] |= {
                names[parameter]: convert(parameter, saved_states[names[parameter]], group)
                for group in optimizer.param_groups
                for parameter in group["params"]
                if names[parameter] in saved_states
            }
            optimizer_states.load_named_state(optimizer, current)
