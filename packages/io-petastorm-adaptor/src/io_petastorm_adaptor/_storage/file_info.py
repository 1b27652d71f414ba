"""The results of listing a storage."""

from typing import NamedTuple

from .request_errors import FileChangedError


class FileInfo(NamedTuple):
    """A file's metadata at the time of listing.

    Attributes:
        path: The path in the file's storage.
        size: The size in bytes.
        version: A timestamp or ETag that a rewrite changes, or None if the listing has none.
        modification_time: In seconds since 1970, or 0 if the storage reports none.
    """

    path: str
    size: int
    version: object = None
    modification_time: float = 0


class DirectoryInfo(NamedTuple):
    """A directory, or a common prefix in an object store."""

    path: str


PathInfo = FileInfo | DirectoryInfo


def create_changed_error(file: FileInfo, change: str = "changed") -> FileChangedError:
    """Return the error for a `file` that has "changed" or "gone" since it was listed."""
    return FileChangedError(
        f"{file.path} has {change} since the loader was built; "
        "build a new loader once the data is complete"
    )
