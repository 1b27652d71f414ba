"""The `Logger` protocol."""

from collections.abc import Mapping
from typing import Protocol


class Logger(Protocol):
    """The interface of the objects in `train(loggers=...)`. Only rank 0's are called.

    A logger may also have these methods:

    - `log_settings(settings)` gets the run's settings as a flat dict, each time the run starts.
    - `log_image(name, image, *, epoch, step)` gets each image of `Runner.log_image`, as a uint8
      tensor of shape `[channels, height, width]` on the CPU.
    - `state_dict()` and `load_state_dict(state)` let it continue from a checkpoint.
    - `log_failure()` is called if the run ends by an exception or a signal.
    - `close()` is called last.
    """

    def log_metrics(
        self, metrics: Mapping[str, float], *, loader: str, epoch: int, step: int
    ) -> None:
        """Record the metrics of one pass."""
