"""The counters and the position of a run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from core_runner._utils import rng
from core_runner._utils.item_counter import ItemCounter


@dataclass(slots=True)
class RunState:
    """All of the loop's state, so that a resumed run executes the same code as a new one.

    Each loader's position within its pass is stored separately, by its cursor.
    """

    # Stored once per checkpoint.
    epoch: int = 0
    step: int = 0
    elapsed: float = 0.0
    epoch_metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    in_epoch: bool = False
    remaining_loaders: list[str] = field(default_factory=list)  # Includes the current loader.
    is_manual_optimization: bool = False  # The latest measured training batch returned no loss.
    data_signatures: dict[str, Any] = field(default_factory=dict)  # By loader name.
    has_restart_option: bool = False  # The process was started with `restart_loaders=True`.
    item_counter: ItemCounter = field(default_factory=ItemCounter)  # Over all ranks.
    is_item_count_complete: bool = True  # False if the run began in a release without the count.
    global_batch: dict[str, Any] | None = None  # The size of a step over all ranks.

    # Stored for each rank.
    data_wait_seconds: float = 0.0  # The part of `elapsed` that was spent waiting for batches.
    training_rng_state: rng.State | None = None  # Set while the global generators hold another.

    # Not stored.
    resumed_from: Path | str | None = None
    resumed_position: tuple[Any, ...] | None = None  # If resumed from the newest checkpoint.
    checkpoint_path: Path | str | None = None
    grad_norm: torch.Tensor | None = None
    best_metric: float | None = None
    changed_loaders: set[str] = field(default_factory=set)  # Their data differs from the saved.
    is_new_restart: bool = False  # `restart_loaders` is not a repetition of the saved command.
    active_loader: str | None = None
    can_skip_loaders: bool = False  # True during `on_epoch_start`.
    is_closing: bool = False  # True while an incomplete last epoch is reported. Nothing is saved.
    loss_checked_step: int = 0  # The loss is known to be finite up to this step.
    last_result_steps: dict[str, int] = field(default_factory=dict)  # By loader name.

    @property
    def item_count(self) -> float:
        """The total of `item_counter`, as an `int` unless it has a fractional part."""
        total = self.item_counter.read()
        return int(total) if float(total).is_integer() else total

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "step": self.step,
            "elapsed": self.elapsed,
            "epoch_metrics": self.epoch_metrics,
            "in_epoch": self.in_epoch,
            "remaining": self.remaining_loaders,
            "is_manual_optimization": self.is_manual_optimization,
            "row_digests": self.data_signatures,
            "has_restart_option": self.has_restart_option,
            "item_count": self.item_count,
            "is_item_count_complete": self.is_item_count_complete,
            "global_batch": self.global_batch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = state["epoch"]
        self.step = self.loss_checked_step = state["step"]
        self.elapsed = state["elapsed"]
        self.epoch_metrics = state["epoch_metrics"]
        self.in_epoch = state["in_epoch"]
        self.remaining_loaders = state["remaining"]
        self.is_manual_optimization = state["is_manual_optimization"]
        self.data_signatures = state["row_digests"]
        self.has_restart_option = state["has_restart_option"]
        self.item_counter = ItemCounter(state["item_count"])
        self.is_item_count_complete = state["is_item_count_complete"]
        self.global_batch = state["global_batch"]
