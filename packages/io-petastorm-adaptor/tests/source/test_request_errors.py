"""Which errors of each client are retried, and which count as denied access."""

import errno
import types

import pytest

from io_petastorm_adaptor._storage.request_errors import is_access_denied, is_retryable_error
from io_petastorm_adaptor._storage.retry import RetryPolicy, is_retry_timeout


def create_error(name, message="", base=Exception, module="client", cause=None, **attributes):
    error = type(name, (base,), {"__module__": module, **attributes})(message)
    error.__cause__ = cause
    return error


def create_httpx_error(status):
    response = types.SimpleNamespace(status_code=status)
    return create_error("HfHubHTTPError", base=OSError, response=response)


def create_s3fs_error(status, code):
    response = {"ResponseMetadata": {"HTTPStatusCode": status}}
    cause = create_error("ClientError", f"An error occurred ({code})", response=response)
    return create_error("OSError", base=OSError, cause=cause)


def create_delta_error(message):
    return create_error("DeltaError", message, module="_internal")


def create_object_store_error(status):
    return OSError(f"Server returned non-2xx status code\n  \x1b[31m↳\x1b[0m {status} Reason\n")


TEMPORARY_ERRORS = [
    ConnectionResetError(),
    TimeoutError(),
    create_error("ServerDisconnectedError"),
    OSError("AWS Error SLOW_DOWN during UploadPart operation"),
    OSError("AWS Error UNKNOWN (HTTP status 503) during HeadObject operation"),
    OSError("AWS Error UNKNOWN (HTTP status 200) during CompleteMultipartUpload operation"),
    OSError("Azure Error: [ServerBusy] 503 The server is busy"),
    OSError("Azure Error: [] Fail to get a new connection"),
    *map(create_httpx_error, (408, 429, 500, 504)),
    create_s3fs_error(400, "RequestTimeout"),
    create_s3fs_error(409, "OperationAborted"),
    create_error("HttpError", code=503),
    create_object_store_error(502),
    create_delta_error("Error performing GET http://host/t in 3ms - error sending request"),
]
PERMANENT_ERRORS = [
    FileNotFoundError(),
    OSError(errno.ENOSPC, "No space left on device"),
    OSError("AWS Error UNKNOWN (HTTP status 405) during PutObject operation"),
    OSError("Bucket 'typo' not found"),
    OSError("Azure Error: [InvalidResourceName] 400 The specified resource name is invalid"),
    *map(create_httpx_error, (400, 404, 410, 416, 501)),
    create_s3fs_error(301, "PermanentRedirect"),
    create_error("HttpError", code=400),
    create_object_store_error(400),
    create_delta_error("Table version 1 is missing or unavailable for this log operation."),
    create_error("ValidationError", module="pyiceberg.exceptions"),
]
DENIED_ERRORS = [
    PermissionError(),
    OSError("AWS Error ACCESS_DENIED during GetObject operation"),
    OSError("Azure Error: [NoAuthenticationInformation] 401 Server failed to authenticate"),
    OSError("Azure Error: [AccountIsDisabled] 403 The specified account is disabled"),
    OSError("Forbidden: b/bucket/o/a\nThe caller does not have storage.objects.get access"),
    *map(create_httpx_error, (401, 403)),
    create_error("HttpError", code=401),
    create_error("NoCredentialsError"),
    create_delta_error("Error performing GET http://host/t - non-2xx status code: 403 Forbidden"),
]


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        (TEMPORARY_ERRORS, (True, False)),
        (PERMANENT_ERRORS, (False, False)),
        (DENIED_ERRORS, (False, True)),
    ],
    ids=["temporary", "permanent", "denied"],
)
def test_error_classification(errors, expected):
    for error in errors:
        assert (is_retryable_error(error), is_access_denied(error)) == expected, repr(error)


@pytest.fixture
def elapsed_seconds():
    return []


@pytest.fixture
def policy(elapsed_seconds):
    """The default policy, with a clock that sums `elapsed_seconds`, to which delays are added."""
    return RetryPolicy(sleep=elapsed_seconds.append, clock=lambda: sum(elapsed_seconds))


def test_timeout_counts_from_the_first_failure(policy, elapsed_seconds):
    def upload_slowly():
        elapsed_seconds.append(1_000)
        if len(elapsed_seconds) == 1:
            raise ConnectionResetError
        return "uploaded"

    assert policy.call(upload_slowly) == "uploaded"


def test_nested_retries_time_out_once_and_log_no_credentials(policy, elapsed_seconds, caplog):
    def fail_request():
        raise ConnectionError("cannot reach https://user:password@host/a?sig=signature")

    with pytest.raises(ConnectionError) as raised:
        policy.call(lambda: policy.call(fail_request))
    assert is_retry_timeout(raised.value)
    assert 295 <= sum(elapsed_seconds) <= 300
    assert [message.rpartition(" ")[2] for message in caplog.messages] == ["https://***@host/a?***"]
