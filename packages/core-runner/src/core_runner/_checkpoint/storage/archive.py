"""Wraps `torch.save` and `torch.load` to write and verify checksums."""

import errno
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from core_runner._utils.errors import CheckpointError

_DIRECTORY_FLAG = 0x10
_SYSTEM_FAILURES = ("DefaultCPUAllocator", "unable to mmap", "unable to open")  # torch's texts.


class CorruptCheckpointError(CheckpointError):
    """A file's content differs from what was written, so a retry cannot succeed."""


def save(value: Any, path: Path) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with path.open("wb") as file:
            torch.save(value, file)
    except RuntimeError as error:
        # After a failed write, torch raises the error of finalizing the archive instead.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def load(path: Path, *, name: object, mmap: bool = False) -> Any:
    """Verify and load `path`, which error messages call `name`."""
    try:
        is_compressed = _verify_checksums(path)
    except Exception as error:
        raise_system_error(error)
        raise CorruptCheckpointError(f"checkpoint {name} is damaged ({error})") from error
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=mmap and not is_compressed)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{name} cannot be loaded without running code: {error}") from error
    except (RuntimeError, ValueError) as error:  # No checksum covers the archive's own headers.
        if any(failure in str(error) for failure in _SYSTEM_FAILURES):
            raise
        raise CorruptCheckpointError(f"checkpoint {name} is damaged ({error})") from error


def raise_system_error(error: Exception) -> None:
    """Re-raise an error from `zipfile` if the storage or memory caused it, not the content."""
    # zipfile reports a failure of its first read as "File is not a zip file".
    cause = error.__context__ if isinstance(error, zipfile.BadZipFile) else error
    # A wrong offset in the file gives EINVAL. Other system errors do not imply corruption.
    if isinstance(cause, (OSError, MemoryError)) and getattr(cause, "errno", 0) != errno.EINVAL:
        raise cause from None


def _verify_checksums(path: Path) -> bool:
    """Verify the checksums, which torch ignores, and return whether the file is compressed."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.external_attr & _DIRECTORY_FLAG and member.file_size:
                # No checksum covers this bit, and torch would leave the tensor uninitialised.
                raise zipfile.BadZipFile(f"{member.filename} is marked as a directory")
        if corrupt_member := archive.testzip():
            raise zipfile.BadZipFile(f"the checksum of {corrupt_member} is wrong")
        return any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist())
