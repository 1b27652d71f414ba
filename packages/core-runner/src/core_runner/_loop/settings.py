"""The validated arguments of one run."""

import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from core_runner._checkpoint.options import CheckpointOptions
from core_runner._distributed.launch import get_rank_and_world_size
from core_runner._utils.checks import is_training_loader, require_count, require_name


@dataclass(kw_only=True, slots=True)
class Settings:
    """The arguments of `Runner.train`, which documents each field."""

    loaders: Mapping[str, Iterable[Any]]
    precision: str
    seed: int
    callbacks: Sequence[Any] | Mapping[str, Any]
    divided: Collection[str]
    verbose: bool
    compile: bool
    cuda_graph: bool = False
    deterministic: bool = False
    optimizer: Any = None
    scheduler: Any = None
    scheduler_interval: str | None = None
    loggers: Any = None
    num_epochs: int | None = None
    max_steps: int | None = None
    max_items: int | None = None
    accumulate: int = 1
    batches_per_step: int | None = None
    clip_grad_norm: float | None = None
    checkpoint: CheckpointOptions = field(default_factory=CheckpointOptions)
    checkpoint_seconds: float | None = None
    log_steps: int | None = None
    ddp_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self._check_loaders()
        require_count("seed", self.seed, minimum=0)
        require_count("accumulate", self.accumulate)
        for name in ("num_epochs", "max_steps", "max_items", "batches_per_step", "log_steps"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        for name in ("clip_grad_norm", "checkpoint_seconds"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise ValueError(f"{name} must be a positive number or None, not {value!r}")
        if self.clip_grad_norm == 0:
            raise ValueError("clip_grad_norm=0 would erase every gradient; None turns clipping off")
        if self.cuda_graph and not self.compile:
            raise ValueError("cuda_graph=True replays the compiled step, so pass compile=True too")
        if self.batches_per_step is not None:
            self._check_batches_per_step(self.batches_per_step)
        if self.num_epochs is None and self.max_steps is None and self.max_items is None:
            self.num_epochs = 1

    @property
    def microbatch_count(self) -> int:
        """The number of batches in one step on each rank."""
        if self.batches_per_step is None:
            return self.accumulate
        return self.batches_per_step // get_rank_and_world_size()[1]

    def list_automatic_options(self) -> list[str]:
        """Return the given options that apply only if `handle_batch` returns the loss."""
        accumulation_name = "batches_per_step" if self.batches_per_step else "accumulate"
        is_given = {
            accumulation_name: self.microbatch_count > 1,
            "clip_grad_norm": self.clip_grad_norm is not None,
            'precision="fp16"': self.precision == "fp16",
        }
        return [name for name in is_given if is_given[name]]

    def _check_batches_per_step(self, batches_per_step: int) -> None:
        _, world_size = get_rank_and_world_size()
        if self.accumulate != 1:
            raise ValueError(
                f"batches_per_step={batches_per_step} replaces accumulate={self.accumulate}; pass "
                "only one of them"
            )
        if batches_per_step % world_size:
            raise ValueError(
                f"batches_per_step must be a multiple of world_size={world_size}, but is "
                f"{batches_per_step}; change it or the number of ranks"
            )

    def _check_loaders(self) -> None:
        if not isinstance(self.loaders, Mapping) or not self.loaders:
            raise TypeError(
                'loaders must map names to loaders, as in {"train": loader}, '
                f"but got {'an empty mapping' if self.loaders == {} else type(self.loaders)}"
            )
        for name, loader in self.loaders.items():
            if not isinstance(name, str) or not isinstance(loader, Iterable):
                raise TypeError(
                    f"loaders must map strings to iterables, but maps {name!r} to {type(loader)}"
                )
        if isinstance(self.divided, str):
            self.divided = [self.divided]
        for name in self.divided:
            require_name("divided", name, self.loaders)

        training = [name for name in self.loaders if is_training_loader(name)]
        if training and not self.optimizer:
            raise ValueError(
                f"loader {training[0]!r} is trained on, but there is no optimizer; pass every "
                "optimizer to train(), also those that handle_batch steps itself"
            )
        limits = [name for name in ("max_steps", "max_items") if getattr(self, name) is not None]
        if not training and (self.optimizer or limits):
            raise ValueError(
                f"there is {'an optimizer' if self.optimizer else limits[0]}, but none of the "
                f"loaders {list(self.loaders)} has a name that starts with 'train'; rename one"
            )
