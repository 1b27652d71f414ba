"""The retry policy for every remote request of the runner: storage and experiment trackers."""

import errno
import logging
import re
import time
from collections.abc import Callable
from typing import TypeVar

from core_runner._utils.locations import redact_errors, redact_text

T = TypeVar("T")

RETRY_TIMEOUT_SECONDS = 300.0
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.25, 16.0

_PERMANENT_CLASSES = (
    *(FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError),
    *(ValueError, TypeError, LookupError, AttributeError, NotImplementedError, ImportError),
)
_PERMANENT_ERRNOS = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS)
# Of botocore and google-auth; azure-core, paramiko and wandb; wandb; ftplib.
_PERMANENT_CLASS_NAME = re.compile("Credentials|Authentication|UsageError|error_perm")
# gcsfs reports status 403, and Arrow's file systems denied access, as a plain OSError.
_DENIED_MESSAGE = re.compile(r"^Forbidden: |\b(ACCESS_DENIED|PERMISSION_DENIED)\b")
# S3 sends these with status 400 or 409, and documents that the request should be repeated.
_TEMPORARY_S3_CODES = ("RequestTimeout", "OperationAborted", "ConditionalRequestConflict")

_logger = logging.getLogger("core_runner")


def call_with_retry(request: Callable[[], T], url: str, timeout: float | None = None) -> T:
    """Call `request`, and repeat it with exponential backoff after each temporary error.

    The credentials of `url` are redacted in log messages and in the error that is raised.

    Args:
        request: An idempotent request.
        url: Names the service in messages.
        timeout: Seconds from the first failure, since one upload may itself take longer. The
            default is `RETRY_TIMEOUT_SECONDS`.

    Raises:
        OSError: If the errors outlast `timeout`. A permanent error is raised as it is, at once.
    """
    timeout = RETRY_TIMEOUT_SECONDS if timeout is None else timeout
    deadline, delay = None, _FIRST_DELAY_SECONDS
    with redact_errors(url):
        while True:
            try:
                return request()
            except Exception as error:  # Each client has its own classes for an outage.
                if is_permanent_error(error):
                    raise
                deadline = time.monotonic() + timeout if deadline is None else deadline
                if time.monotonic() + delay > deadline:
                    raise OSError(f"{url} has failed for {timeout:g} seconds: {error}") from error
                failure = redact_text(f"{url} failed ({error})", url)
                _logger.warning("%s; trying again in %g s", failure, delay)
            time.sleep(delay)
            delay = min(2 * delay, _MAX_DELAY_SECONDS)


def is_permanent_error(error: BaseException) -> bool:
    """Return whether repeating the request would give the same error.

    An HTTP status decides where there is one: S3, GCS, Azure and MLflow all document 408, 429 and
    5xx as temporary. An unrecognized error, such as a lost connection, counts as temporary.
    """
    for candidate in (error, error.__cause__):  # s3fs translates botocore's error.
        response = getattr(candidate, "response", None)
        if (
            isinstance(response, dict)
            and response.get("Error", {}).get("Code") in _TEMPORARY_S3_CODES
        ):
            return False
        if (status := _find_error_status(candidate)) is not None:
            return status == 501 or (status < 500 and status not in (408, 429))
    return bool(
        isinstance(error, _PERMANENT_CLASSES)
        or getattr(error, "errno", None) in _PERMANENT_ERRNOS
        or _PERMANENT_CLASS_NAME.search(type(error).__name__)
        or _DENIED_MESSAGE.search(str(error))
    )


def _find_error_status(error: object) -> int | None:
    if get_status := getattr(error, "get_http_status_code", None):  # MLflow
        return int(get_status())
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        statuses = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:  # requests, httpx and azure-core; aiohttp; gcsfs
        statuses = [getattr(response, "status_code", None)]
        statuses += [getattr(error, name, None) for name in ("status", "code")]
    return next((x for x in statuses if isinstance(x, int) and 300 <= x < 600), None)
