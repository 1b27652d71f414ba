"""What the loop requires of a runner."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

from core_runner._loss.weighting import LossSpec

PrecisionName = Literal["fp32", "bf16", "fp16"]


class RunnerProtocol(Protocol):
    """The public attributes of `Runner` that the loop reads, or sets for callbacks."""

    device: torch.device
    rank: int
    world_size: int
    model: Any
    criterion: Any
    metrics: Any
    loss_key: str
    precision: PrecisionName
    valid_loader: str | None
    valid_metric: str | None
    minimize_valid_metric: bool | None

    loader_key: str | None
    is_train_loader: bool
    is_requested_evaluation: bool
    loader_metrics: dict[str, float]
    dataloader_idx: int
    batch: Any
    output: Any
    batch_metrics: dict[str, Any]
    exception: BaseException | None

    @property
    def loaders(self) -> Mapping[str, Iterable[Any]]: ...


@dataclass(frozen=True, kw_only=True, slots=True)
class Task:
    """The functions that give batches their meaning, which differ between runner classes.

    Attributes:
        unwrap_batch: Maps a loader's item and the loader to the batch that `handle_batch` takes,
            and the batch's `dataloader_idx`.
        configure_loss: Returns the context of a pass, which yields how its loss is counted.
        compute_loss: Maps a batch on the device to its loss, or to `None`.
        select_output: Maps `runner.output` to the output that metrics get.
        select_target: Maps a batch to the target that metrics get.
        require_metric: Raises if the named loader certainly does not produce a metric. It takes
            the argument's name, the metric's name and the loader's name.
        has_custom_step: Whether the user overrides `handle_batch`.
    """

    unwrap_batch: Callable[[Any, Any], tuple[Any, int]]
    configure_loss: Callable[[], AbstractContextManager[LossSpec]]
    compute_loss: Callable[[Any], Any]
    select_output: Callable[[Any], Any]
    select_target: Callable[[Any], Any]
    require_metric: Callable[[str, str, str], None]
    has_custom_step: bool
