"""Classifies the error of a remote request as temporary, permanent or denied.

S3, GCS, Azure and the Hugging Face Hub agree on HTTP statuses: a request may be repeated after 408,
429 and most 5xx. The clients differ in where they report the status, and some report only the
service's error code. An error with neither, such as a lost connection, counts as temporary.
"""

import errno
import gzip
import re
import zlib
from concurrent.futures import CancelledError

import pyarrow as pa


class FileChangedError(OSError):
    """A file was modified or deleted after it was listed."""


_PERMANENT_CLASSES = (
    *(FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError),
    *(ValueError, TypeError, LookupError, AttributeError, RuntimeError, ImportError, MemoryError),
    *(CancelledError, FileChangedError, pa.ArrowException, gzip.BadGzipFile, zlib.error),
)
_PERMANENT_ERRNOS = (errno.EINVAL, errno.ENOSPC, errno.ENOSYS, errno.EROFS)
# Of botocore, google-auth, azure-core, paramiko, ftplib and huggingface_hub.
_DENIED_CLASS_NAME = re.compile("Credentials|Authentication|error_perm|OfflineMode")
# Arrow and deltalake raise a plain OSError for any failure, and quote the service in its message.
_STATUS_IN_MESSAGE = re.compile(
    r"HTTP status (\d{3})"  # Arrow's S3
    r"|\[\w*\] (\d{3}) "  # Arrow's Azure, as "[Code] status"
    r"|non-2xx status code(?:\x1b\[\d+m|\W)*(\d{3}) "  # deltalake, with terminal colours
)
_DENIED_CODE = re.compile(
    "ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|InvalidToken|ExpiredToken"
    "|AuthenticationFailed|AuthorizationFailure|AuthorizationPermissionMismatch|UNAUTHENTICATED"
    "|PERMISSION_DENIED|Unable to locate credentials|401 Unauthorized|403 Forbidden"
    "|Forbidden: "  # gcsfs
)
_PERMANENT_CODE = re.compile(
    "NO_SUCH_BUCKET|NO_SUCH_KEY|RESOURCE_NOT_FOUND|404 Not Found|Bucket '[^']*' not found"
    "|PermanentRedirect|AuthorizationHeaderMalformed|InvalidBucketName|InvalidRange"
    "|InvalidObjectState|INVALID_OBJECT_STATE|InvalidResourceName|InvalidUri|BlobArchived"
    "|EntityTooLarge|InvalidArgument|InvalidRequest|MethodNotAllowed|NotImplemented"
)
# S3 sends these with status 400 or 409, and documents them as retryable.
_TEMPORARY_CODE = re.compile(r"\b(RequestTimeout|OperationAborted|ConditionalRequestConflict)\b")
# deltalake's own exceptions are in `_internal`.
_TABLE_LIBRARIES = ("deltalake", "_internal", "pyiceberg")
_TABLE_REQUEST_FAILURE = re.compile("Error performing [A-Z]+ |ServerError|ServiceUnavailable")


def is_retryable_error(error: BaseException) -> bool:
    """Return whether the same request may succeed later."""
    if isinstance(error, CancelledError | FileChangedError) or is_access_denied(error):
        return False
    message = f"{type(error).__name__}: {error}"
    if _TEMPORARY_CODE.search(f"{message} {error.__cause__}"):
        return True
    if status := get_http_status(error):
        return status in (408, 429) or (status >= 500 and status not in (501, 505))
    if type(error).__module__.partition(".")[0] in _TABLE_LIBRARIES:
        return bool(_TABLE_REQUEST_FAILURE.search(message))
    return not (
        isinstance(error, _PERMANENT_CLASSES)
        or getattr(error, "errno", None) in _PERMANENT_ERRNOS
        or _PERMANENT_CODE.search(str(error))
    )


def is_access_denied(error: BaseException) -> bool:
    """Return whether the request's credentials are missing, invalid or insufficient."""
    return bool(
        isinstance(error, PermissionError)
        or get_http_status(error) in (401, 403)
        or _DENIED_CLASS_NAME.search(type(error).__name__)
        or _DENIED_CODE.search(str(error))
    )


def get_http_status(error: BaseException) -> int | None:
    """Return the unsuccessful HTTP status that `error` or its direct cause reports, if any."""
    for candidate in (error, error.__cause__):
        response = getattr(candidate, "response", None)
        metadata = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        for status in (
            metadata.get("HTTPStatusCode"),  # botocore
            getattr(response, "status_code", None),  # httpx, requests and azure-core
            getattr(candidate, "status", None)
            or getattr(candidate, "code", None),  # aiohttp; gcsfs
        ):
            if isinstance(status, int) and 300 <= status < 600:
                return status
    match = _STATUS_IN_MESSAGE.search(str(error))
    status = int("".join(match.groups(""))) if match else 0
    return status if status >= 300 else None
