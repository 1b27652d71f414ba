"""Identifies the run that wrote a checkpoint file, from the file's content.

Each checkpoint and `model.best.pth` holds its run's identity as an extra member of the zip
archive, which `torch.load` ignores. The identity therefore survives copies, moves and uploads.
"""

import enum
import hashlib
import json
import struct
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from core_runner._checkpoint.storage.archive import raise_system_error

_PICKLE_MEMBER, _IDENTITY_MEMBER = "archive/data.pkl", "archive/run.json"
_ZIP_SIGNATURE, _FIRST_NAME_OFFSET = b"PK\x03\x04", 30
# What zipfile raises for damaged content. Other errors come from the storage backend.
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(EOFError, OSError, OverflowError, RuntimeError, ValueError),
)


class FileKind(enum.Enum):
    CHECKPOINT = enum.auto()
    SHARD = enum.auto()
    ARCHIVE = enum.auto()  # Any other output of `torch.save`, such as weights.
    TRUNCATED = enum.auto()  # The result of an interrupted write, which cannot be loaded.
    LINK = enum.auto()  # Refers to a numbered checkpoint, and holds no data of its own.
    UNKNOWN = enum.auto()


# The start of a pickled dict whose first key is "format" or "id".
_KINDS_BY_PICKLE_PREFIX = {
    b"\x80\x02}q\x00(X\x06\x00\x00\x00format": FileKind.CHECKPOINT,
    b"\x80\x02}q\x00(X\x02\x00\x00\x00id": FileKind.SHARD,
}


@dataclass(frozen=True, slots=True)
class RunIdentity:
    """A run's ID, and the digests of the files that it inherited.

    A run inherits the checkpoint that it was forked from, and the files that it wrote with a
    release that stored no identity.
    """

    run_id: str
    inherited_digests: frozenset[str] = frozenset()

    @classmethod
    def create(cls) -> "RunIdentity":
        return cls(uuid.uuid4().hex)

    def inherit(self, files: Iterable["FileInfo"]) -> "RunIdentity":
        """Return an identity with the same `run_id` that also owns the intact `files`."""
        digests = {file.digest for file in files if file.digest and not self.owns(file)}
        return RunIdentity(self.run_id, self.inherited_digests | digests)

    def owns(self, file: "FileInfo") -> bool:
        is_writer = file.writer is not None and file.writer.run_id == self.run_id
        return is_writer or file.digest in self.inherited_digests

    def may_replace(self, file: "FileInfo") -> bool:
        """Return whether `file` is this run's, or holds no data that could be lost."""
        return self.owns(file) or file.kind in (FileKind.TRUNCATED, FileKind.LINK)


@dataclass(frozen=True, slots=True)
class FileInfo:
    kind: FileKind
    digest: str | None = None  # Of the members' checksums. None unless the archive is readable.
    writer: RunIdentity | None = None
    link_target: str | None = None


def append_identity(path: Path, identity: RunIdentity) -> None:
    """Add `identity` to the archive at `path`, without rewriting its tensors."""
    content = {"run_id": identity.run_id, "inherited_digests": sorted(identity.inherited_digests)}
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(zipfile.ZipInfo(_IDENTITY_MEMBER), json.dumps(content))


def inspect_file(file: BinaryIO) -> FileInfo:
    """Classify `file` by its first bytes and its zip directory. No tensor is read."""
    header = file.read(_FIRST_NAME_OFFSET + len(_PICKLE_MEMBER))
    if not header:
        return FileInfo(FileKind.TRUNCATED)
    is_our_header = header.startswith(_ZIP_SIGNATURE) and header.endswith(_PICKLE_MEMBER.encode())
    has_directory = False
    try:
        with zipfile.ZipFile(file) as archive:
            # In a truncated file, zipfile can find the directory of an archive inside a tensor.
            if is_our_header and all(member.header_offset for member in archive.infolist()):
                return FileInfo(FileKind.TRUNCATED)
            has_directory = True
            return _inspect_archive(archive)
    except _ZIP_ERRORS as error:
        raise_system_error(error)
        lacks_directory = isinstance(error, zipfile.BadZipFile) and not has_directory
    return FileInfo(FileKind.TRUNCATED if is_our_header and lacks_directory else FileKind.UNKNOWN)


def select_identity(
    resumed: FileInfo, files: Sequence[FileInfo], *, last: FileInfo | None, weights: FileInfo | None
) -> RunIdentity:
    """Return the identity of a run that resumes from `resumed` in a directory with `files`.

    The run continues the directory's run if `resumed` is part of that run's history. Otherwise it
    is a fork, and gets a new identity.

    Args:
        resumed: The checkpoint that the run loads.
        files: The files under the names that a run writes.
        last: The one named `last`.
        weights: The one named `model.best.pth`, if there is also a `best`.
    """
    writers = [file.writer for file in files if file.writer is not None]
    continued = [writer for writer in writers if writer.owns(resumed)]
    for writer in continued:
        if all(map(writer.may_replace, files)):
            return writer
    if resumed not in files:
        return continued[0] if continued else RunIdentity.create().inherit([resumed])
    if resumed.writer is not None:
        return resumed.writer
    # An earlier release wrote `resumed`, or the user has saved it again with `torch.save`.
    identity = writers[0] if writers and resumed == last else RunIdentity.create()
    return identity.inherit(
        file
        for file in files
        if file.writer is None and (file.kind == FileKind.CHECKPOINT or file == weights)
    )


def _inspect_archive(archive: zipfile.ZipFile) -> FileInfo:
    names = archive.namelist()
    pickle_name = next((name for name in names if name.endswith("/data.pkl")), None)
    if pickle_name is None:
        return FileInfo(FileKind.UNKNOWN)
    with archive.open(pickle_name) as member:
        start = member.read(64)
    kinds = (kind for prefix, kind in _KINDS_BY_PICKLE_PREFIX.items() if start.startswith(prefix))
    writer = None
    if _IDENTITY_MEMBER in names:
        content = json.loads(archive.read(_IDENTITY_MEMBER))
        writer = RunIdentity(content["run_id"], frozenset(content["inherited_digests"]))
    checksums = sorted((member.filename, member.CRC) for member in archive.infolist())
    digest = hashlib.sha256(json.dumps(checksums).encode()).hexdigest()[:32]
    return FileInfo(next(kinds, FileKind.ARCHIVE), digest, writer)
