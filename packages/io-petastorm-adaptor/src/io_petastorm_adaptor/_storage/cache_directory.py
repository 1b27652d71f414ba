"""A size-limited directory of immutable files, which threads and processes share.

A file is named `KEY-INDEX.rows`. It is written under a temporary name and renamed when complete.
It starts with a magic prefix, without which it is never deleted or replaced, and ends with a
checksum, which makes `fsync` unnecessary. All locks are `flock` locks, which the kernel releases
when their process dies:

- `usage` holds the total size. Its lock guards every creation, growth, rename and deletion.
- A temporary file is locked by its writer, and is deleted by the next scan once it is not.
- `KEY.lease` has a shared lock from each user of that key, which prevents its eviction.
"""

import logging
import os
import re
import shutil
import stat
import uuid
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

_MAGIC = b"io-petastorm-adaptor cache file\n"  # Its length keeps the payload 8-byte aligned.
_WORD_BYTES = 8
_FILE_NAME = re.compile(r"([0-9a-f]{32})(?:\.lease|-(\d+)\.rows|-\d+\.[0-9a-f]{32}(\.tmp))")
_MIN_MAPPED_BYTES = 1 << 20  # Smaller files are read, as a process may have few mappings.
_CHECKSUM_BLOCK_BYTES = 512 << 10
_MAX_WRITE_PARTS = 1024  # IOV_MAX on Linux and macOS.
_MAX_SPARE_DISK_BYTES = 1 << 30
_SPARE_DISK_DIVISOR = 20

_FileIdentity = tuple[int, int, int]
_log = logging.getLogger("io_petastorm_adaptor")


class CacheFullError(Exception):
    """A file exceeds the limit, or the disk has rejected a write."""


def create_private_directory(parent: Path) -> Path:
    """Create and return this user's cache directory in `parent`.

    Its leading underscore hides it from the listing of a dataset.

    Raises:
        OSError: If it cannot be created, or is a link or another user's.
    """
    path = parent / f"_parquet-cache-{os.geteuid()}"
    parent.mkdir(parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(
            f"{path} is a link or belongs to another user; pass another cache_directory"
        )
    return path


class CacheDirectory:
    """The files of one `key` in `path`. They are not evicted until `close`.

    Args:
        key: 32 hexadecimal digits.
        max_bytes: The limit for the files of all keys. None means half of the disk's free space.

    Attributes:
        indices: The files that the last `scan` found, and those published by this object since.
        available_bytes: What could be added, with eviction, at the last `scan`.
    """

    def __init__(self, path: Path, key: str, max_bytes: int | None) -> None:
        self.key, self._path, self._requested_bytes = key, path, max_bytes
        self.indices: set[int] = set()
        self.available_bytes = self._max_bytes = 0
        self._has_warned = False
        self._verified: dict[int, _FileIdentity] = {}
        self._lease: weakref.finalize[Any, Any] | None = None

    def close(self) -> None:
        if self._lease:
            self._lease()

    def scan(self) -> None:
        """Take the lease, delete the files of dead writers, and enforce the limit."""
        self.available_bytes = 0
        with suppress(CacheFullError), self.convert_errors(), self._lock_usage() as usage:
            self._acquire_lease()
            files = self._list_files()
            usage.byte_count = usage.FILE_BYTES + sum(sum(x.values()) for x in files.values())
            disk = shutil.disk_usage(self._path)
            usable_bytes = disk.free + usage.byte_count
            spare_bytes = min(_MAX_SPARE_DISK_BYTES, disk.total // _SPARE_DISK_DIVISOR)
            max_bytes = self._requested_bytes or usable_bytes // 2
            self._max_bytes = min(max_bytes, max(usable_bytes - spare_bytes, usage.byte_count))
            idle_keys = self._find_idle_keys(files)
            self._evict(usage, files, [*idle_keys, self.key], 0)
            idle_bytes = sum(sum(files[key].values()) for key in idle_keys)
            self.available_bytes = self._max_bytes - usage.byte_count + idle_bytes
            matches = filter(None, map(_FILE_NAME.fullmatch, files[self.key]))
            self.indices = {int(match[2]) for match in matches if match[2]}

    def contains(self, index: int) -> bool:
        return index in self.indices or self._get_path(index).exists()

    def read(self, index: int) -> pa.Buffer | None:
        """Return a file's payload, or None if the file is absent. A corrupt file is deleted."""
        path = self._get_path(index)
        with suppress(OSError):
            identity = _get_identity(status := path.stat())
            if self._verified.get(index) == identity or _has_valid_checksum(path):
                self._verified[index] = identity
                open_file = pa.memory_map if status.st_size >= _MIN_MAPPED_BYTES else pa.OSFile
                with open_file(str(path)) as file:
                    return file.read_buffer()[len(_MAGIC) : -_WORD_BYTES]
            with self._lock_usage() as usage:
                usage.byte_count -= status.st_size if _delete_own_file(path) else 0
        self.indices.discard(index)
        return None

    @contextmanager
    def create_file(self, index: int) -> Iterator["CacheFile"]:
        """Yield a temporary file, which is deleted unless it is passed to `publish`."""
        with self.convert_errors(), self._lock_usage():
            file = CacheFile(self._path / f"{self.key}-{index}.{uuid.uuid4().hex}.tmp", index)
        try:
            yield file
        finally:
            if not file.is_published:
                with suppress(OSError), self._lock_usage() as usage:
                    file.path.unlink()
                    usage.byte_count -= file.reserved_bytes
            with suppress(OSError):
                file.stream.close()

    def reserve(self, file: "CacheFile", byte_count: int, headroom_bytes: int = 0) -> bool:
        """Allow `byte_count` more bytes in `file`, if `headroom_bytes` then remain available."""
        size = max(file.reserved_bytes, file.stream.tell() + byte_count + _WORD_BYTES)
        added_bytes = size - file.reserved_bytes
        with self._lock_usage() as usage:
            if usage.byte_count + added_bytes + headroom_bytes > self._max_bytes:
                files = self._list_files()
                self._evict(usage, files, self._find_idle_keys(files), added_bytes + headroom_bytes)
            if usage.byte_count + added_bytes + headroom_bytes > self._max_bytes:
                return False
            file.stream.truncate(size)  # The file's size is the reservation that a scan counts.
            usage.byte_count += added_bytes
            file.reserved_bytes = size
        return True

    def publish(self, file: "CacheFile") -> None:
        """Append the checksum, and rename `file` unless another writer has published its index."""
        with pa.OSFile(str(file.path)) as written:
            file.write([memoryview(_compute_checksum(written, file.stream.tell()))])
        path = self._get_path(file.index)
        with self._lock_usage() as usage:
            if not os.path.lexists(path):
                usage.byte_count -= file.reserved_bytes - file.stream.truncate()
                file.reserved_bytes = file.stream.tell()
                file.path.rename(path)
                file.is_published = True
                self._verified[file.index] = _get_identity(path.stat())
                self.indices.add(file.index)

    @contextmanager
    def convert_errors(self) -> Iterator[None]:
        """Raise `CacheFullError` for an `OSError`, and log the first one."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning("cannot write to %s; reading from the source: %s", self._path, error)
            raise CacheFullError from error

    def _get_path(self, index: int) -> Path:
        return self._path / f"{self.key}-{index}.rows"

    @contextmanager
    def _lock_usage(self) -> Iterator["_Usage"]:
        with _lock_file(self._path / "usage") as descriptor:
            stored = os.pread(descriptor, _WORD_BYTES, len(_MAGIC))
            usage = _Usage(int.from_bytes(stored, "little", signed=True))
            try:
                yield usage
            finally:
                stored = usage.byte_count.to_bytes(_WORD_BYTES, "little", signed=True)
                os.pwrite(descriptor, stored, len(_MAGIC))

    def _acquire_lease(self) -> None:
        import fcntl  # Absent on Windows, where a loader without `cache_directory` works.

        descriptor = _open_own_file(self._path / f"{self.key}.lease")
        self.close()
        self._lease = weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)  # Keys are evicted in the order of their last use.

    def _list_files(self) -> dict[str, dict[str, int]]:
        """Return the size of each file by key and name, after deleting those of dead writers."""
        files: dict[str, dict[str, int]] = defaultdict(dict)
        with os.scandir(self._path) as entries:
            for entry in entries:
                match = _FILE_NAME.fullmatch(entry.name)
                if match and entry.is_file(follow_symlinks=False):
                    path = self._path / entry.name if match[3] else None
                    if not (path and not _is_locked(path) and _delete_own_file(path)):
                        files[match[1]][entry.name] = entry.stat().st_size
        return files

    def _find_idle_keys(self, files: dict[str, dict[str, int]]) -> list[str]:
        """Return the keys without a lease, least recently used first."""
        leases = {key: self._path / f"{key}.lease" for key in files}
        times = {
            key: path.stat().st_mtime if path.name in files[key] else 0
            for key, path in leases.items()
            if path.name not in files[key] or not _is_locked(path)
        }
        return sorted(times, key=times.__getitem__)

    def _evict(
        self, usage: "_Usage", files: dict[str, dict[str, int]], keys: list[str], byte_count: int
    ) -> None:
        """Delete files of `keys`, in that order, until `byte_count` more bytes fit."""
        for key in keys:
            for name in sorted(files[key]):  # The lease sorts last.
                if usage.byte_count + byte_count <= self._max_bytes:
                    return
                if not _is_locked(self._path / name) and _delete_own_file(self._path / name):
                    usage.byte_count -= files[key].pop(name)


class CacheFile:
    """A locked temporary file. Call `CacheDirectory.reserve` before `write`."""

    def __init__(self, path: Path, index: int) -> None:
        import fcntl

        self.path, self.index = path, index
        self.reserved_bytes, self.is_published = 0, False
        try:
            self.stream = os.fdopen(_open_own_file(path), "r+b", buffering=0)
        except OSError:
            path.unlink(missing_ok=True)  # It is new, but a full disk has left it empty.
            raise
        fcntl.flock(self.stream, fcntl.LOCK_EX)
        self.stream.seek(len(_MAGIC))

    def write(self, parts: Iterable[memoryview]) -> None:
        """Append the bytes of `parts`. One large write is faster, and is faster to map later."""
        pending = deque(parts)
        while pending:
            byte_count = os.writev(self.stream.fileno(), list(islice(pending, _MAX_WRITE_PARTS)))
            while pending and len(pending[0]) <= byte_count:
                byte_count -= len(pending.popleft())
            if byte_count:
                pending[0] = pending[0][byte_count:]


class _Usage:
    FILE_BYTES = len(_MAGIC) + _WORD_BYTES

    def __init__(self, byte_count: int) -> None:
        self.byte_count = byte_count


def _open_own_file(path: Path) -> int:
    """Open or create a file with the magic prefix. Raise `OSError` if it has other contents."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        if not (prefix := os.pread(descriptor, len(_MAGIC), 0)):
            os.pwrite(descriptor, _MAGIC, 0)
        elif prefix != _MAGIC:
            raise FileExistsError(f"{path} was not written by the cache; remove it")
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _delete_own_file(path: Path) -> bool:
    """Delete `path` if it is a regular file with the magic prefix, and return whether it was."""
    with suppress(OSError):
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
            is_own = file.read(len(_MAGIC)) == _MAGIC
        if is_own:
            path.unlink()
            return True
    return False


@contextmanager
def _lock_file(path: Path) -> Iterator[int]:
    import fcntl

    descriptor = _open_own_file(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked process may have a copy of it.
        os.close(descriptor)


def _is_locked(path: Path) -> bool:
    import fcntl

    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)
    return False


def _get_identity(status: os.stat_result) -> _FileIdentity:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _compute_checksum(file: pa.NativeFile, byte_count: int) -> bytes:
    """Sum the 64-bit words of the next `byte_count` bytes.

    That detects lost blocks, and costs far less than `zlib.crc32`.
    """
    total, block = byte_count, np.empty(_CHECKSUM_BLOCK_BYTES, np.uint8)
    for start in range(0, byte_count, len(block)):
        size = file.readinto(block[: byte_count - start])
        padded_size = size + -size % _WORD_BYTES
        block[size:padded_size] = 0
        total += int(block[:padded_size].view("<u8").sum())
    return (total % 2**64).to_bytes(_WORD_BYTES, "little")


def _has_valid_checksum(path: Path) -> bool:
    with pa.OSFile(str(path)) as file:
        end = file.size() - _WORD_BYTES
        return bool(end > 0 and _compute_checksum(file, end) == file.read())
