"""Stores checkpoints on a file system. A rename commits a file, and a lock excludes other runs."""

import os
import re
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from core_runner._checkpoint.storage.lock import lock_logdir
from core_runner._checkpoint.storage.ownership import FileInfo, FileKind
from core_runner._checkpoint.storage.store import (
    CheckpointStore,
    ResumeSource,
    TakenOverError,
    inspect_content,
)

_TOKEN = re.compile(rb"([0-9a-f]{32})?")
_TEMPORARY_NAME = re.compile(r"\.+[0-9a-f]{32}(\.partial)+")
_RELEASED_TEMPORARY_NAME = re.compile(  # Up to release 0.2.
    r"\.(\d+-step-\d+\.pt|last|best|model\.best\.pth|probe)\.partial"
)


class LocalStore(CheckpointStore):
    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory, self._lock = directory, directory.parent.resolve() / ".lock"
        self._token: str | None = None  # Only where the file system has no locks.

    def get_location(self, name: str = "") -> Path:
        return self._directory / name

    def list_names(self, subdirectory: str = "") -> list[str]:
        directory = self._directory / subdirectory
        if subdirectory and directory.is_symlink():
            return []
        # Not `is_dir`, which from Python 3.14 on returns False if the file system fails.
        with suppress(FileNotFoundError, NotADirectoryError):
            return [path.name for path in directory.iterdir()]
        return []

    def inspect(self, name: str) -> FileInfo:
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            self.fetch(name) as path,
            path.open("rb") as file,
        ):
            return inspect_content(file)
        return FileInfo(FileKind.UNKNOWN)

    def put(self, name: str, write_file: Callable[[Path], object]) -> None:
        path = self._directory / name
        path.parent.mkdir(exist_ok=True)
        partial = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            write_file(partial)
            _fsync_path(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        _fsync_path(path.parent)
        if path.parent != self._directory:
            _fsync_path(self._directory)

    @contextmanager
    def fetch(self, name: str) -> Iterator[Path]:
        if not stat.S_ISREG((self._directory / name).stat().st_mode):
            raise FileNotFoundError(self._directory / name)
        yield self._directory / name

    def link(self, name: str, alias: str) -> None:
        self.copy_to(self, name, alias)

    def is_link(self, alias: str, name: str) -> bool:
        first, second = self._directory / alias, self._directory / name
        return first.exists() and second.exists() and first.samefile(second)

    def delete(self, name: str) -> None:
        (self._directory / name).unlink(missing_ok=True)

    def delete_from(self, subdirectory: str, names: Sequence[str]) -> None:
        for name in names:
            self.delete(f"{subdirectory}/{name}")
        with suppress(OSError):  # It holds other files, or is not a directory.
            (self._directory / subdirectory).rmdir()

    @contextmanager
    def claim(self, source: ResumeSource | None) -> Iterator[int]:
        self._directory.mkdir(parents=True, exist_ok=True)
        with lock_logdir(self._lock, self._directory) as is_locked:
            self._resolve_identity(source)
            self._require_writable()
            # Skip one number, which the previous run may be writing now.
            skipped_count = not is_locked and self._take_over()
            for name in filter(self._is_leftover, self.list_names()):
                self.delete(name)
            yield self._get_highest_number() + 1 + skipped_count

    def _is_leftover(self, name: str) -> bool:
        """Return whether `name` is a temporary file that a killed run did not commit."""
        if _TEMPORARY_NAME.fullmatch(name):
            return self.inspect(name).kind != FileKind.UNKNOWN
        return bool(_RELEASED_TEMPORARY_NAME.fullmatch(name)) and self._is_owned(name)

    def _take_over(self) -> bool:
        """Write a new token to the lock file, and return whether it held an earlier run's."""
        previous_token = self._lock.read_bytes()
        if not _TOKEN.fullmatch(previous_token):
            raise self._create_conflict_error([f"../{self._lock.name}"])
        self._token = uuid.uuid4().hex
        self._lock.write_text(self._token)
        return bool(previous_token)

    def require_claim(self) -> None:
        if self._token and self._lock.read_text() != self._token:
            raise TakenOverError(self._directory.parent)

    def _require_writable(self) -> None:
        probe = self._directory / f".{uuid.uuid4().hex}.partial"
        try:
            probe.touch()
            probe.unlink(missing_ok=True)
        except OSError as error:
            raise type(error)(
                f"no checkpoint can be written to {self._directory} ({error.strerror}); make it "
                "writable, or pass another logdir and this one as resume"
            ) from error


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
