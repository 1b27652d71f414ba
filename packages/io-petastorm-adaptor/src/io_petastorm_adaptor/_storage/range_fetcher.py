"""Schedules the requests for remote byte ranges, and verifies that their files are unchanged."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from functools import partial
from threading import Lock
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from .._utils.threads import ThreadPool
from .base import Storage
from .byte_ranges import Range, RemoteRangeReader, count_range_bytes, split_ranges
from .file_info import FileInfo
from .retry import is_retry_timeout

T = TypeVar("T")
_Task = tuple[Future[Any], Callable[[], Any]]

# Arrow's S3 client has 25 connections, and assigns them to waiting threads in no fixed order.
MAX_CONCURRENT_REQUESTS = 24
_MIN_REQUESTS_IN_LIMIT = 16
_FIRST_REQUEST_BYTES = 1 << 20
_REQUEST_GROWTH_DIVISOR = 8  # Requests grow by this fraction of all bytes requested so far.


class VersionedFiles(Protocol):
    """Files whose version is known from an earlier listing."""

    storage: Storage

    def read_contents(self, file: FileInfo) -> pa.Buffer:
        """Return the whole file, with at most one request."""

    def check_unchanged(self, file: FileInfo) -> None:
        """Raise `FileChangedError` if the file differs from the listed version."""


class Download(ABC):
    """Byte ranges of one file that are fetched ahead of their use, and are used together.

    The attributes other than `file` are the state of the `RangeFetcher`.
    """

    def __init__(self, file: FileInfo) -> None:
        self.file = file
        self.planning: Future[None] | None = None
        self.ranges: list[Range] | None = None
        self.is_taken = False
        self.pending_count = 0
        self.check: Future[None] | None = None

    @abstractmethod
    def find_ranges(self) -> list[Range]:
        """Return the ranges to fetch. Any thread may call this, and it may make a request."""


class RangeFetcher:
    """Makes all requests of one pass in one thread pool. Any thread may call it.

    `Storage.read` retries each request. After the first retry timeout, all other requests fail
    immediately. Fetched bytes may be decoded at once, but their rows may be delivered only after
    the checks from `verify_reads` have succeeded.

    Args:
        max_bytes: No download starts ahead of its use while earlier downloads hold this much.
    """

    def __init__(
        self, files: VersionedFiles, max_bytes: int, thread_count: int = MAX_CONCURRENT_REQUESTS
    ) -> None:
        self.is_remote, self._files = files.storage.is_remote, files
        self._pool = ThreadPool(thread_count if self.is_remote else 0)
        self._process_id, self._is_closed, self._lock = os.getpid(), False, Lock()
        self._retry_timeout: Exception | None = None
        # Footers and checks take precedence: they are short, and other work waits for them.
        self._urgent_tasks: deque[_Task] = deque()
        self._read_tasks: deque[_Task] = deque()

        self._max_bytes = self._available_bytes = max_bytes
        self._requested_bytes = 0
        self._released_sizes: deque[int] = deque()  # Not yet added to `_available_bytes`.
        self._unplanned: deque[Download] = deque()
        self._unrequested: deque[Download] = deque()
        self._responses: dict[Download, list[Future[pa.Buffer]]] = {}
        self._planning_locks: dict[FileInfo, Lock] = {}

        self._unchecked_files: set[FileInfo] = set()  # Read outside a download since their check.
        self._file_checks: dict[FileInfo, Future[None]] = {}  # The last checks for such reads.
        # Has each file with a running check, and the check that follows it, if one was requested.
        self._next_checks: dict[FileInfo, Future[None] | None] = {}

    def close(self) -> None:
        """Cancel all requests. This takes no lock, because the garbage collector may call it."""
        self._is_closed = True
        self._pool.cancel()
        while task := self._pop_task():
            task[0].cancel()
        for check in filter(None, self._next_checks.copy().values()):
            check.cancel()
        self._pool.close()
        self._responses.clear()  # An iterator or a traceback may keep the fetcher alive.

    def check_running(self) -> None:
        """Raise `CancelledError` after `close`, or in a forked process."""
        if self._is_closed or os.getpid() != self._process_id:
            raise CancelledError

    @contextmanager
    def fail_fast_after_outage(self) -> Iterator[None]:
        """Re-raise the first retry timeout, so that queued requests fail immediately."""
        if self._retry_timeout is not None:
            raise self._retry_timeout
        try:
            yield
        except Exception as error:
            if is_retry_timeout(error):
                self._retry_timeout = error
            raise

    def fetch_range(self, file: FileInfo, byte_range: Range) -> Future[pa.Buffer]:
        """Start one request, regardless of `max_bytes`."""
        return self._submit(self._read_tasks, partial(self._read_range, file, byte_range, None))

    def open_reader(
        self, file: FileInfo, ranges: Iterable[Range], lookahead_bytes: int | None
    ) -> RemoteRangeReader:
        """Return a reader for `ranges` whose requests this fetcher makes."""
        return RemoteRangeReader(partial(self.fetch_range, file), ranges, lookahead_bytes)

    def prefetch(self, download: Download) -> None:
        """Queue `download`. Downloads start in this order, as `max_bytes` allows."""
        with self._lock:
            self._unplanned.append(download)
            self._advance_downloads()

    @contextmanager
    def take(self, download: Download) -> Iterator[list[pa.Buffer]]:
        """Wait for the bytes of `download`. They count against `max_bytes` until the block ends."""
        with self._lock:
            download.is_taken = True
        if download.planning:
            download.planning.result()
        else:
            self._plan_download(download)
        with self._lock:
            if download not in self._responses:
                self._request_download(download)
            self._advance_downloads()
        if (responses := self._responses.pop(download, None)) is None:
            raise CancelledError
        buffers = [response.result() for response in responses]
        del responses
        try:
            yield buffers
        finally:  # This takes no lock, because the garbage collector may close a reader.
            self._released_sizes.append(count_range_bytes(download.ranges or ()))
        with self._lock:
            self._advance_downloads()

    def record_read(self, file: FileInfo) -> None:
        """Make the next `verify_reads` for `file` check it again."""
        with self._lock:
            self._unchecked_files.add(file)

    def verify_reads(self, file: FileInfo, download: Download | None) -> list[Future[None]]:
        """Return checks that fail if `file` had changed during a completed read or `download`."""
        if not self.is_remote:
            self._files.check_unchanged(file)
            self.record_read(file)
            return []
        with self._lock:
            if file in self._unchecked_files:
                self._unchecked_files.remove(file)
                self._file_checks[file] = self._request_check(file)
            checks = self._file_checks.get(file), download.check if download else None
        return [check for check in checks if check]

    def verify_local_files(self) -> None:
        """Raise `FileChangedError` if a local file changed after being read."""
        for file in () if self.is_remote else list(self._unchecked_files):
            self._files.check_unchanged(file)

    def _advance_downloads(self) -> None:
        """Request planned downloads while bytes are available, and plan the following ones."""
        while self._released_sizes:
            self._available_bytes += self._released_sizes.popleft()
        queue = self._unrequested
        while (
            queue
            and queue[0].ranges is not None
            and (queue[0].is_taken or self._available_bytes > 0)
        ):
            if not (download := queue.popleft()).is_taken:
                self._request_download(download)
        while self._unplanned and len(queue) < MAX_CONCURRENT_REQUESTS:
            if not (download := self._unplanned.popleft()).is_taken:
                plan = partial(self._plan_download, download)
                download.planning = self._submit(self._urgent_tasks, plan)
                queue.append(download)

    def _plan_download(self, download: Download) -> None:
        # The lock makes downloads of one file share the request for its footer.
        with self._planning_locks.setdefault(download.file, Lock()), self.fail_fast_after_outage():
            ranges = download.find_ranges()
        with self._lock:
            download.ranges = ranges
            if download.is_taken:  # A reader waits for it, so it precedes the prefetched ones.
                self._request_download(download)
            self._advance_downloads()

    def _request_download(self, download: Download) -> None:
        """Request `download.ranges`. The first requests are short, so decoding starts early."""
        file, ranges = download.file, download.ranges or []
        request_bytes = _FIRST_REQUEST_BYTES + self._requested_bytes // _REQUEST_GROWTH_DIVISOR
        requests = split_ranges(
            ranges, min(request_bytes, self._max_bytes // _MIN_REQUESTS_IN_LIMIT + 1)
        )
        self._available_bytes -= count_range_bytes(ranges)
        self._requested_bytes += count_range_bytes(ranges)
        download.pending_count = len(requests)
        reads = [partial(self._read_range, file, request, download) for request in requests]
        # A whole file in one response has one version, which its footer shows without a check.
        if requests == [(0, file.size)]:
            reads = [partial(self._read_file, file)]
        self._responses[download] = [self._submit(self._read_tasks, read) for read in reads]

    def _read_file(self, file: FileInfo) -> pa.Buffer:
        with self.fail_fast_after_outage():
            return self._files.read_contents(file)

    def _read_range(
        self, file: FileInfo, byte_range: Range, download: Download | None
    ) -> pa.Buffer:
        with self.fail_fast_after_outage():
            data = self._files.storage.read(file, byte_range[0], byte_range[1] - byte_range[0])
        with self._lock:
            if download is None:
                self._unchecked_files.add(file)
            else:
                download.pending_count -= 1
                if not download.pending_count:
                    download.check = self._request_check(file)
        return data

    def _request_check(self, file: FileInfo) -> Future[None]:
        """Return a check that starts after this call. Callers share it while another one runs."""
        if file not in self._next_checks:
            self._next_checks[file] = None
            return self._submit(self._urgent_tasks, partial(self._check_file, file))
        self._next_checks[file] = check = self._next_checks[file] or Future()
        if self._is_closed:
            check.cancel()
        return check

    def _check_file(self, file: FileInfo) -> None:
        try:
            with self.fail_fast_after_outage():
                self._files.check_unchanged(file)
        finally:
            with self._lock:
                if next_check := self._next_checks.pop(file):
                    self._next_checks[file] = None
                    self._submit(self._urgent_tasks, partial(self._check_file, file), next_check)

    def _submit(
        self, queue: deque[_Task], function: Callable[[], T], future: Future[T] | None = None
    ) -> Future[T]:
        """Queue `function`. Its future is cancelled if the pool has shut down."""
        future = future or Future()
        queue.append((future, function))
        try:
            self._pool.submit(self._run_tasks)
        except CancelledError:
            future.cancel()
        if self._is_closed:
            future.cancel()
        return future

    def _pop_task(self) -> _Task | None:
        for queue in self._urgent_tasks, self._read_tasks:
            with suppress(IndexError):
                return queue.popleft()
        return None

    def _run_tasks(self) -> None:
        while task := self._pop_task():
            future, function = task
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)
