"""The `Storage` interface, and its implementation for Arrow's remote file systems."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from threading import local
from typing import IO, Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from .._utils.threads import map_in_threads
from .file_info import DirectoryInfo, FileInfo, PathInfo, create_changed_error
from .range_file import open_range_file
from .request_errors import is_access_denied, is_retryable_error
from .retry import get_retry_policy, is_retry_timeout

S = TypeVar("S")
T = TypeVar("T")

_MAX_CONCURRENT_REQUESTS = 64
_UPLOAD_CHUNK_BYTES = 32 << 20
_OBJECT_STORE_TYPES = {"s3", "gcs", "abfs"}


_thread_state = local()  # `Storage.map` sets `max_concurrency` in each of its threads.


class Storage:
    """Lists, reads and writes files through an Arrow file system. All methods are thread-safe.

    The public methods apply `retry_policy`. A subclass overrides `_list`, `_stat` and `_read`, each
    of which makes one attempt.

    Attributes:
        is_remote: Whether requests have a high latency and can fail temporarily. Only then are they
            made concurrently, and retried.
        tail_bytes: How much of a file's end to read for its footer. Most footers fit, and then take
            one request.
    """

    is_remote = True
    tail_bytes = 64 << 10
    _max_handle_count = 20_000

    def __init__(self, filesystem: fs.FileSystem) -> None:
        self.filesystem, self.retry_policy = filesystem, get_retry_policy()
        # Arrow requests an object's size each time it opens one. A cached handle saves that.
        self._caches_handles = get_filesystem_type(filesystem) in _OBJECT_STORE_TYPES
        self._handles: dict[str, pa.NativeFile] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handles": {}}

    def clear_caches(self) -> None:
        """Drop the cached file handles, and the file sizes that they hold."""
        self._handles = {}

    def get_legacy_path(self, path: str) -> str:
        """Return `path` in the form that release 0.2 used. The result may hold a password."""
        return path

    def call_with_retry(self, request: Callable[[], T]) -> T:
        """Return the result of `request`, with retries if the storage is remote."""
        return self.retry_policy.call(request) if self.is_remote else request()

    @property
    def max_concurrency(self) -> int:
        """The number of concurrent requests that `map` may make from the current thread."""
        return max(1, getattr(_thread_state, "max_concurrency", _MAX_CONCURRENT_REQUESTS))

    def map(
        self,
        request: Callable[[S], T],
        items: Sequence[S],
        max_concurrency: int = _MAX_CONCURRENT_REQUESTS,
    ) -> list[T]:
        """Return `request(item)` for each of `items`, computed concurrently on a remote storage.

        Nested calls divide the threads, so the total stays within `_MAX_CONCURRENT_REQUESTS`.
        """
        thread_count = self.max_concurrency
        if not self.is_remote or min(len(items), thread_count) < 2:
            return [request(item) for item in items]

        def call_in_thread(item: S) -> T:
            _thread_state.max_concurrency = thread_count // min(len(items), max_concurrency)
            return request(item)

        return map_in_threads(call_in_thread, items, min(thread_count, max_concurrency))

    def stat(self, path: str) -> PathInfo | None:
        """Return the file or directory at `path`, or None if there is none."""
        return self._call_with_retry_for_path(path, partial(self._stat, path))

    def read_version(self, path: str) -> object:
        """Return a value that any rewrite of the file changes, or None if there is none."""
        file = self.stat(path)
        return (file.size, file.version) if isinstance(file, FileInfo) and file.version else None

    def probe(self, path: str) -> PathInfo | None:
        """Like `stat`, but also return None if access is denied.

        Without permission to list, S3 reports a missing object as denied.
        """
        try:
            return self.stat(path)
        except OSError as error:
            if is_access_denied(error):
                return None
            raise

    def list_children(self, path: str) -> list[PathInfo]:
        """List `path` in one request, or return an empty list if it is not a directory."""
        try:
            return self._list(path)
        except Exception:  # The error for listing a file differs between file systems.
            is_directory = isinstance(self.stat(path), DirectoryInfo)
        return self.list_directory(path, recursive=False) if is_directory else []

    def list_directory(self, directory: str, *, recursive: bool) -> list[PathInfo]:
        """Return the files and subdirectories of `directory`, in no particular order."""
        return self.call_with_retry(partial(self._list, directory, recursive))

    def read(self, file: FileInfo, offset: int, length: int) -> pa.Buffer:
        """Read `length` bytes at `offset` in one request, or fewer at the end of `file`."""
        length = max(0, min(length, file.size - offset))
        request = partial(self._read_or_detect_truncation, file, offset, length)
        data = self._call_with_retry_for_path(file.path, request) if length else b""
        return data if isinstance(data, pa.Buffer) else pa.py_buffer(data)

    def open(self, file: FileInfo) -> pa.NativeFile:
        """Open `file` for Arrow. Each read is retried separately, so decoding errors never are."""
        return open_range_file(partial(self.read, file), file.size)

    def write(self, path: str, data: bytes) -> None:
        """Write a small file atomically. An object becomes visible only once it is complete."""
        self.upload(io.BytesIO(data), path)

    def upload(self, source: IO[bytes], path: str) -> None:
        """Copy `source` to `path`. A failed stream cannot resume, so each attempt restarts."""

        def attempt_upload() -> None:
            source.seek(0)
            stream = self.filesystem.open_output_stream(path, compression=None)
            try:
                with stream:
                    while chunk := source.read(_UPLOAD_CHUNK_BYTES):
                        stream.write(chunk)
                        stream.flush()  # Otherwise chunks for a slow bucket queue up in memory.
            finally:
                # Arrow's destructor tries to complete a failed upload. If a traceback kept the
                # stream, that could restore the object after it has been replaced or deleted.
                del stream

        self.call_with_retry(attempt_upload)

    def _call_with_retry_for_path(self, path: str, request: Callable[[], T]) -> T:
        """Add `path` to a timeout error, which is also re-raised for other files' requests."""
        try:
            return self.call_with_retry(request)
        except Exception as error:
            if is_retry_timeout(error):
                raise ConnectionError(f"{path}: {error}") from error
            raise

    def _list(self, directory: str, recursive: bool = False) -> list[PathInfo]:
        selector = fs.FileSelector(directory, allow_not_found=True, recursive=recursive)
        entries = map(_parse_arrow_entry, self.filesystem.get_file_info(selector))
        return [entry for entry in entries if entry.path != directory]

    def _stat(self, path: str) -> PathInfo | None:
        filesystem_type = self.filesystem.type_name
        if filesystem_type == "s3" and "/" in path and (file := self._stat_by_opening(path)):
            return file
        try:
            info = self.filesystem.get_file_info(path)
        except OSError as error:  # On Azure, Arrow lists even to find a named object.
            if (
                filesystem_type == "abfs"
                and is_access_denied(error)
                and (file := self._stat_by_opening(path))
            ):
                return file
            raise
        return None if info.type == fs.FileType.NotFound else _parse_arrow_entry(info)

    def _stat_by_opening(self, path: str) -> FileInfo | None:
        """Stat `path` by opening it, which needs no permission to list, and cache the handle."""
        with suppress(FileNotFoundError):
            handle = self._cache_handle(path, self.filesystem.open_input_file(path))
            modified = handle.metadata()["Last-Modified"].decode().replace("Z", "+00:00")
            seconds = int(datetime.fromisoformat(modified).timestamp())
            if handle.size():  # An empty object may be a directory marker.
                return FileInfo(path, handle.size(), seconds, seconds)
        return None

    def _read_or_detect_truncation(self, file: FileInfo, offset: int, length: int) -> Any:
        """Raise `FileChangedError` if `file` has shrunk, which clients report as temporary."""
        try:
            return self._read(file, offset, length)
        except Exception as error:
            current_info = self._stat(file.path) if is_retryable_error(error) else None
            if isinstance(current_info, FileInfo) and current_info.size < offset + length:
                raise create_changed_error(file) from None
            raise

    def _read(self, file: FileInfo, offset: int, length: int) -> Any:
        if not self._caches_handles:
            with self.filesystem.open_input_file(file.path) as source:
                return source.read_at(length, offset)
        handle = self._handles.get(file.path)
        if handle is None:
            handle = self._cache_handle(file.path, self.filesystem.open_input_file(file.path))
        try:
            # Unlike `read_at`, this takes its memory from Arrow's pool, and saves page faults.
            return handle.get_stream(offset, length).read_buffer(length)
        except OSError:
            self._handles.pop(file.path, None)
            raise

    def _cache_handle(self, path: str, handle: pa.NativeFile) -> pa.NativeFile:
        if len(self._handles) >= self._max_handle_count:
            self.clear_caches()
        self._handles[path] = handle
        return handle


def get_filesystem_type(filesystem: fs.FileSystem) -> str:
    """Return the `type_name` of `filesystem`, or of the one that it is a subtree of."""
    while isinstance(filesystem, fs.SubTreeFileSystem):
        filesystem = filesystem.base_fs
    return str(filesystem.type_name)


def _parse_arrow_entry(info: fs.FileInfo) -> PathInfo:
    if info.type == fs.FileType.Directory:
        return DirectoryInfo(info.path.rstrip("/"))
    # S3 gives milliseconds in a listing, but whole seconds for one object.
    nanoseconds = info.mtime_ns or 0
    return FileInfo(info.path, info.size, nanoseconds // 10**9 or None, nanoseconds / 10**9)
