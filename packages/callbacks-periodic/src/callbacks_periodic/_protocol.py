"""The interface that these callbacks require of a runner."""

from collections.abc import Mapping
from typing import Any, Protocol

PROTOCOL_VERSION = 1


class RunnerProtocol(Protocol):
    """The part of the callback protocol that is used here."""

    epoch: int
    num_epochs: int | None
    step: int
    elapsed: float
    valid_loader: str | None
    valid_metric: str | None
    minimize_valid_metric: bool | None

    @property
    def loaders(self) -> Mapping[str, Any]: ...

    @property
    def loader_key(self) -> str | None: ...

    def skip_loader(self, name: str) -> None: ...

    def request_evaluation(self, name: str) -> None: ...


def check_version(runner: object) -> None:
    """Raise unless `runner` implements `PROTOCOL_VERSION`."""
    version = getattr(runner, "protocol_version", None)
    if version == PROTOCOL_VERSION:
        return
    hint = "install core-runner 0.1.0 (the tag core-runner-v0.1.0)"
    if isinstance(version, int) and version > PROTOCOL_VERSION:
        hint += ", or a newer callbacks-periodic"
    raise RuntimeError(
        f"callbacks-periodic needs a runner with protocol_version {PROTOCOL_VERSION}, but "
        f"{type(runner).__name__} has {version!r}; {hint}"
    )


def is_training_loader(name: str) -> bool:
    return name.startswith("train")
