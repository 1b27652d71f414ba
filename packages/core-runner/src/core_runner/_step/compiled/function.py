"""Call user code compiled, and fall back to eager execution permanently if tracing fails."""

from collections.abc import Callable
from typing import Any

import torch

from core_runner._step.compiled.backend import CURRENT_CONTEXT, CallContext, GraphBackend
from core_runner._step.compiled.bounds import OutOfBoundsError
from core_runner._step.compiled.interpreter import mark_loss
from core_runner._step.compiled.torch_internals.dynamo import trace_function
from core_runner._step.compiled.torch_internals.errors import TRACING_ERRORS, describe_error

# A compilation takes as long as thousands of steps, so more frequent ones cannot pay off.
_MAX_COMPILATION_COUNT, _MIN_CALLS_PER_COMPILATION = 64, 10


def _call_function(function: Callable[..., Any], batch: Any, options: dict[str, Any]) -> Any:
    return function(batch, **options)


def _call_and_mark_loss(function: Callable[..., Any], batch: Any, _: dict[str, Any]) -> Any:
    loss = function(batch)
    if isinstance(loss, torch.Tensor) and loss.requires_grad and loss.numel() == 1:
        return mark_loss(loss)
    return loss


_TRACED = {
    False: trace_function(_call_function, GraphBackend),
    True: trace_function(_call_and_mark_loss, GraphBackend),
}


class FallbackLogger:
    """Logs each distinct reason why the boolean argument `option` had no effect, once."""

    def __init__(self, log_message: Callable[[str], None], option: str = "compile") -> None:
        self._log_message, self._option, self._logged_messages = log_message, option, set[str]()

    def log_once(self, text: str) -> None:
        if text not in self._logged_messages:
            self._logged_messages.add(text)
            self._log_message(f"{self._option}=True: {text}")


class CompiledFunction:
    """One use of the model: training, evaluation or prediction.

    Attributes:
        eager_reason: Why it has fallen back to eager execution. Checkpoints store this, so that a
            resumed run rounds as the uninterrupted one does.
    """

    def __init__(
        self, name: str, log_once: Callable[[str], None], *, is_training: bool = False
    ) -> None:
        self._name, self._log_once, self._is_training = name, log_once, is_training
        self._call_count = self._compilation_count = 0
        self.eager_reason: str | None = None

    def __call__(
        self,
        context: CallContext,
        function: Callable[..., Any],
        batch: Any,
        options: dict[str, Any],
        eager_function: Callable[..., Any] | None = None,
    ) -> Any:
        """Return `function(batch, **options)`. A fallback calls `eager_function`, if given."""
        reason = self.eager_reason
        if reason is None:
            self._check_compilation_rate()
            token = CURRENT_CONTEXT.set(context)
            try:
                return _TRACED[self._is_training](function, batch, options)
            except TRACING_ERRORS as error:  # Nothing has run yet.
                reason = describe_error(error)
            except OutOfBoundsError:
                function(batch, **options)  # The eager error has the user's traceback.
                raise
            finally:
                CURRENT_CONTEXT.reset(token)
                self._call_count += 1
                self._compilation_count += context.has_compiled
        # A bug in user code also fails tracing. The eager call raises the original error.
        result = (eager_function or function)(batch, **options)
        self.eager_reason = reason
        self._log_once(f"{self._name} stays eager: {reason}")
        return result

    def _check_compilation_rate(self) -> None:
        limit = max(_MAX_COMPILATION_COUNT, self._call_count / _MIN_CALLS_PER_COMPILATION)
        if self._compilation_count >= limit:
            raise RuntimeError(
                f"compile=True had to compile {self._name} {self._compilation_count} times in "
                f"{self._call_count} batches, because it reads a Python value that keeps changing, "
                "such as a dropout rate, a module's counter or a growing list. Run with "
                "TORCH_LOGS=recompiles to see which. Keep that value in a tensor, move the code "
                "to a callback, or pass compile=False; the checkpoints load either way"
            )
