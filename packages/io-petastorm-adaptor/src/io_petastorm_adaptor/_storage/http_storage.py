"""The storage for HTTP and HTTPS URLs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from .file_info import FileInfo, PathInfo
from .fsspec_storage import FsspecStorage, parse_fsspec_entry
from .request_errors import get_http_status, is_retryable_error

_ERROR_CLASS_BY_STATUS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}


class HttpStorage(FsspecStorage):
    """Reads URLs with range requests.

    A path is a URL without its user information and query, so no message can leak credentials.
    `urls` maps each path to its full URL.
    """

    def __init__(self, filesystem: Any, urls: Mapping[str, str]) -> None:
        super().__init__(filesystem)
        self._urls = urls
        self._is_signed = any("?" in url for url in urls.values())
        self._authorities = {urlsplit(path).netloc: urlsplit(urls[path]).netloc for path in urls}

    def get_legacy_path(self, path: str) -> str:
        return self._get_url(path).partition("?")[0]

    def list_children(self, path: str) -> list[PathInfo]:
        return []

    def probe(self, path: str) -> PathInfo | None:
        """Skip the request if URLs are signed: a signature is valid for one path only."""
        return None if self._is_signed else super().probe(path)

    def _stat(self, path: str) -> PathInfo | None:
        with suppress(FileNotFoundError), _translate_http_errors(path):
            return parse_fsspec_entry(path, self.fsspec.info(self._get_url(path)))
        return None

    def _read(self, file: FileInfo, offset: int, length: int) -> Any:
        with _translate_http_errors(file.path):
            data = self.fsspec.cat_file(self._get_url(file.path), start=offset, end=offset + length)
        # A server may ignore the Range header, and send the whole file.
        return data[offset : offset + length] if len(data) == file.size else data

    def _get_url(self, path: str) -> str:
        """Return the full URL of `path`. A path outside `urls` uses the credentials of its host."""
        host = urlsplit(path).netloc
        return self._urls.get(path) or path.replace(host, self._authorities.get(host, host), 1)


@contextmanager
def _translate_http_errors(path: str) -> Iterator[None]:
    """Replace fsspec's error by one without credentials, whose class reflects the HTTP status.

    fsspec raises `FileNotFoundError` for any failure of `info`, with the actual error as its cause.
    """
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
        status = get_http_status(cause) if cause else 404
        is_retryable = cause is not None and is_retryable_error(cause)
        error_class = (
            ConnectionError if is_retryable else _ERROR_CLASS_BY_STATUS.get(status or 0, ValueError)
        )
        reason = f"HTTP status {status}" if status else type(cause).__name__
        replacement = error_class(f"the request for {path} failed with {reason}")
        try:
            raise replacement from None
        finally:
            replacement.__context__ = None  # The original holds the URL with its credentials.
