"""The retry policy for every remote request of the package."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from .._utils.locations import redact_exception
from .._utils.threads import sleep_unless_cancelled
from .request_errors import is_retryable_error

T = TypeVar("T")

_WARNING_DELAY_SECONDS = 10.0
_TIMED_OUT_ATTRIBUTE = "retries_timed_out"

_logger = logging.getLogger("io_petastorm_adaptor")


@dataclass(frozen=True)
class RetryPolicy:
    """Repeats a request with exponential backoff after each temporary error.

    Attributes:
        timeout_seconds: How long to retry. It counts from the first failure, since one upload may
            itself take longer.
        initial_delay_seconds: The delay after the first failure, which doubles after each attempt.
        max_delay_seconds: The upper bound of the delay.
        client_timeout_seconds: The limit on the retries that Arrow's GCS client makes within one
            attempt. Its default of 15 minutes would exceed `timeout_seconds`.
        sleep: Waits for a number of seconds.
        clock: Returns a monotonic time in seconds.
    """

    timeout_seconds: float = 300.0
    initial_delay_seconds: float = 0.05
    max_delay_seconds: float = 5.0
    client_timeout_seconds: float = 5
    sleep: Callable[[float], object] = sleep_unless_cancelled
    clock: Callable[[], float] = time.monotonic

    def call(self, request: Callable[[], T]) -> T:
        """Return the result of `request`, or raise its last error with all URLs redacted."""
        first_failure_time, delay, has_warned = None, self.initial_delay_seconds, False
        while True:
            try:
                return request()
            except Exception as original_error:
                # After a nested call has timed out, a second timeout would double the wait.
                has_timed_out = is_retry_timeout(original_error)
                is_retryable = not has_timed_out and is_retryable_error(original_error)
                error = redact_exception(original_error)
            if not is_retryable:
                raise error
            failure_time = self.clock()
            if first_failure_time is None:
                first_failure_time = failure_time
            elapsed_seconds = failure_time - first_failure_time
            if elapsed_seconds + delay > self.timeout_seconds:
                vars(error)[_TIMED_OUT_ATTRIBUTE] = True
                raise error
            if elapsed_seconds > _WARNING_DELAY_SECONDS and not has_warned:
                message = "a storage request failed; retrying for up to %.0f s: %s"
                _logger.warning(message, self.timeout_seconds, error)
                has_warned = True
            self.sleep(delay)
            delay = min(2 * delay, self.max_delay_seconds)


_current_policy = ContextVar("retry_policy", default=RetryPolicy())  # noqa: B039 (immutable)


def get_retry_policy() -> RetryPolicy:
    """Return the policy for a storage or source that is being opened, which then keeps it."""
    return _current_policy.get()


@contextmanager
def use_retry_policy(policy: RetryPolicy) -> Iterator[None]:
    """Give `policy` to the storages and sources that are opened inside the block."""
    token = _current_policy.set(policy)
    try:
        yield
    finally:
        _current_policy.reset(token)


def is_retry_timeout(error: BaseException | None) -> bool:
    """Return whether `RetryPolicy.call` timed out with `error` or with one of its causes."""
    return error is not None and (
        _TIMED_OUT_ATTRIBUTE in vars(error) or is_retry_timeout(error.__cause__)
    )
