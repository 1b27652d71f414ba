"""Validating callbacks and looking up their hooks, once per run."""

from collections.abc import Callable
from typing import Any

from core_runner._checkpoint.snapshot import index_stateful_objects
from core_runner._replay.checksums import compute_checksum
from core_runner._utils.checks import is_package_function, is_stateful, require_name

_HOOK_NAMES = (
    "on_experiment_start",
    "on_epoch_start",
    "on_loader_start",
    "on_batch_start",
    "on_batch_end",
    "on_step_end",
    "on_loader_end",
    "on_epoch_end",
    "on_checkpoint",
    "on_experiment_end",
    "on_exception",
)


class Hooks:
    """The hooks of the runner and of `callbacks`, in calling order.

    Attributes:
        stateful: The callbacks that have a state, by their keys in a checkpoint.
        may_change_state_at_end: Whether a stateful callback has `on_experiment_end`.
        may_change_weights: Whether a user's hook runs between a validation and its checkpoint.
    """

    def __init__(self, runner: Any, callbacks: list[Any]) -> None:
        self._runner, self.has_callbacks = runner, bool(callbacks)
        self.callbacks = [runner, *callbacks]  # A subclass of the runner may have hooks too.
        for callback in self.callbacks:
            _validate_callback(callback, needs_hook=callback is not runner)
        self._hooks: dict[str, list[Callable[[Any], object]]] = {
            name: [hook for x in self.callbacks if callable(hook := getattr(x, name, None))]
            for name in _HOOK_NAMES
        }
        self.on_batch_start = self._hooks["on_batch_start"]
        self.on_batch_end = self._hooks["on_batch_end"]
        self.on_step_end = self._hooks["on_step_end"]
        self.stateful = index_stateful_objects(self.callbacks)
        self.may_change_state_at_end = any(
            hasattr(callback, "on_experiment_end") for callback in self.stateful.values()
        )
        self.may_change_weights = self.has_user_hooks(
            "on_loader_end", "on_epoch_end", "on_experiment_end"
        )

    def has_user_hooks(self, *names: str) -> bool:
        """Return whether any hook named in `names` is defined outside this package."""
        return not all(is_package_function(hook) for name in names for hook in self._hooks[name])

    def compute_state_checksum(self) -> int:
        return compute_checksum([callback.state_dict() for callback in self.stateful.values()])

    def fire(self, name: str) -> None:
        for hook in self._hooks[name]:
            hook(self._runner)


def _validate_callback(callback: Any, *, needs_hook: bool) -> None:
    if isinstance(callback, type):
        raise TypeError(f"callbacks holds the class {callback.__name__}; pass an instance of it")
    names = [x for x in dir(callback) if x.startswith("on_") and callable(getattr(callback, x))]
    for name in names:
        require_name(f"a method of {type(callback).__name__}", name, _HOOK_NAMES)
    if needs_hook and not names and not is_stateful(callback):
        raise TypeError(f"callback {callback!r} has none of the methods {list(_HOOK_NAMES)}")
