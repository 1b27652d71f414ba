"""Stores checkpoints at a URL. An upload commits a file, and a link is a file holding a name."""

import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from core_runner._checkpoint.storage.ownership import FileInfo, FileKind
from core_runner._checkpoint.storage.store import (
    LAST,
    CheckpointStore,
    ResumeSource,
    TakenOverError,
    inspect_content,
)
from core_runner._utils.locations import redact_text
from core_runner._utils.remote import RemoteDirectory

_OWNER = ".owner"
_OWNER_CONTENT = re.compile(r"([0-9a-f]{32} \d*)?")  # A token, and the first checkpoint number.


class RemoteStore(CheckpointStore):
    def __init__(self, url: str) -> None:
        super().__init__()
        self._remote, self._token = RemoteDirectory(url), ""

    def get_location(self, name: str = "") -> str:
        return f"{self._remote.url}/{name}".rstrip("/")

    def list_names(self, subdirectory: str = "") -> list[str]:
        return self._remote.list_names(subdirectory)

    def inspect(self, name: str) -> FileInfo:
        with suppress(FileNotFoundError, IsADirectoryError):
            return self._remote.read_with(name, inspect_content)
        return FileInfo(FileKind.UNKNOWN)

    def may_have_partial_upload(self) -> bool:
        # Unlike an object store, a file server exposes an interrupted upload.
        return LAST not in self.list_names()

    def put(self, name: str, write_file: Callable[[Path], object]) -> None:
        with _create_temporary_path() as path:
            write_file(path)
            self._remote.upload(path, name)

    @contextmanager
    def fetch(self, name: str) -> Iterator[Path]:
        with _create_temporary_path() as path:
            self._remote.download(name, path)
            yield path

    def link(self, name: str, alias: str) -> None:
        self._remote.write_line(alias, name)

    def is_link(self, alias: str, name: str) -> bool:
        return self._remote.read_line(alias) == name

    def delete(self, name: str) -> None:
        self._remote.delete(name)

    def delete_from(self, subdirectory: str, names: Sequence[str]) -> None:
        self._remote.delete(*(f"{subdirectory}/{name}" for name in names))
        self._remote.remove_if_empty(subdirectory)

    @contextmanager
    def claim(self, source: ResumeSource | None) -> Iterator[int]:
        """Take over the directory, since no lock could distinguish a killed run from a live one."""
        self._resolve_identity(source)
        owner = self._remote.read_line(_OWNER) or ""
        if not _OWNER_CONTENT.fullmatch(owner):
            raise self._create_conflict_error([_OWNER])
        previous_number = owner.partition(" ")[2]
        self._token = uuid.uuid4().hex
        self._remote.write_line(_OWNER, f"{self._token} {previous_number}")
        number = self._get_highest_number() + 1
        if previous_number.isdecimal():
            # Skip one number, which the previous run may be uploading now.
            number = max(number, int(previous_number)) + 1
        self._remote.write_line(_OWNER, f"{self._token} {number}")
        yield number

    def require_claim(self) -> None:
        if not (self._remote.read_line(_OWNER) or "").startswith(self._token):
            raise TakenOverError(redact_text(self._remote.url))


@contextmanager
def _create_temporary_path() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="core-runner-") as directory:
        yield Path(directory, "checkpoint")
