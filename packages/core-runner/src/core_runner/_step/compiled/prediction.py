"""The compiled prediction function."""

from collections.abc import Callable
from typing import Any

from core_runner._loggers.console import ProgressReporter
from core_runner._step.compiled.backend import CallContext
from core_runner._step.compiled.function import CompiledFunction, FallbackLogger
from core_runner._step.compiled.torch_internals.dynamo import apply_tracing_settings


class CompiledPrediction:
    """Calls prediction functions compiled, from the end of a compiled run until the next run."""

    def __init__(self, *, verbose: bool) -> None:
        logger = FallbackLogger(ProgressReporter(enabled=verbose).log_message)
        self._function = CompiledFunction("prediction", logger.log_once)

    def __call__(self, predict: Callable[..., Any], batch: Any, /, **options: Any) -> Any:
        with apply_tracing_settings():
            return self._function(CallContext(), predict, batch, options)
