"""The arguments of `Runner.train` that control saving and loading."""

from dataclasses import dataclass
from os import PathLike

from core_runner._utils.checks import require_count


@dataclass(frozen=True, kw_only=True, slots=True)
class CheckpointOptions:
    """`Runner.train` documents each field."""

    logdir: str | PathLike[str] | None = None
    resume: str | PathLike[str] | None = None
    warm_start: str | PathLike[str] | None = None
    grow_embeddings: bool = False
    restart_loaders: bool = False
    keep_checkpoints: int = 1
    save_frozen: bool = True
    background_saves: bool = False
    load_best_on_end: bool = False

    def __post_init__(self) -> None:
        require_count("keep_checkpoints", self.keep_checkpoints)
        if self.resume == "auto" and self.logdir is None:
            raise ValueError('resume="auto" searches the logdir, but logdir is None; pass logdir')
        if self.warm_start is not None and self.resume not in (None, "auto"):
            raise ValueError(
                'warm_start and resume both name a checkpoint; keep one, or pass resume="auto"'
            )
        if self.grow_embeddings and self.resume not in (None, "auto"):
            raise ValueError(
                "grow_embeddings=True applies to warm_start, not to resume; pass the checkpoint "
                "as warm_start"
            )
        if self.restart_loaders and self.resume is None:
            raise ValueError("restart_loaders=True applies only to a resume; pass resume too")

    @property
    def uses_checkpoints(self) -> bool:
        """Whether the run saves or loads any checkpoint."""
        return any(path is not None for path in (self.logdir, self.resume, self.warm_start))
