"""Moves and deletions on any storage. Each is retried, and takes its paths literally."""

import glob
import os
import posixpath
from contextlib import suppress
from itertools import count
from typing import Any

import pyarrow as pa
from pyarrow import fs

from .._storage.base import Storage


def move_file(storage: Storage, source_path: str, target_path: str) -> None:
    """Rename a file. On object storage, this is a copy and a deletion."""
    attempt_indices = count()

    def move() -> None:
        is_retry = next(attempt_indices) > 0
        if is_retry and not storage.stat(source_path) and storage.stat(target_path):
            return  # The previous attempt succeeded, but its response was lost.
        filesystem, inner_path = _unwrap_filesystem(storage, source_path)
        if _is_expanded_as_glob(filesystem, inner_path):
            filesystem.cp_file(inner_path, _unwrap_filesystem(storage, target_path)[1])
            filesystem.rm_file(inner_path)
        else:
            storage.filesystem.move(source_path, target_path)

    try:
        storage.call_with_retry(move)
    except pa.ArrowNotImplementedError:  # Azure moves only in Data Lake accounts.
        with storage.call_with_retry(
            lambda: storage.filesystem.open_input_file(source_path)
        ) as source:
            storage.upload(source, target_path)


def delete_file(storage: Storage, path: str) -> None:
    """Delete a file if it exists."""
    filesystem, inner_path = _unwrap_filesystem(storage, path)
    with suppress(FileNotFoundError):
        if _is_expanded_as_glob(filesystem, inner_path):
            storage.call_with_retry(lambda: filesystem.rm_file(inner_path))
        else:
            storage.call_with_retry(lambda: storage.filesystem.delete_file(path))


def delete_directory_if_empty(storage: Storage, path: str) -> None:
    filesystem, inner_path = _unwrap_filesystem(storage, path)
    with suppress(FileNotFoundError):
        if not storage.stat(path) or storage.list_directory(path, recursive=False):
            return
        if _is_expanded_as_glob(filesystem, inner_path):
            storage.call_with_retry(lambda: filesystem.rmdir(inner_path))
        else:
            storage.call_with_retry(lambda: storage.filesystem.delete_dir(path))


def get_local_path(storage: Storage, path: str) -> str | None:
    """Return the operating system's path, if `storage` is the local disk or a wrapper of it."""
    filesystem, path = _unwrap_filesystem(storage, path)
    if isinstance(filesystem, fs.LocalFileSystem) or getattr(filesystem, "local_file", False):
        return path
    return None


def is_symbolic_link(storage: Storage, path: str) -> bool:
    local_path = get_local_path(storage, path)
    return local_path is not None and os.path.islink(local_path)  # noqa: PTH114


def _is_expanded_as_glob(filesystem: Any, path: str) -> bool:
    """fsspec's `rm` and `mv`, which Arrow's wrapper calls, expand globs."""
    return not isinstance(filesystem, fs.FileSystem) and glob.escape(path) != path


def _unwrap_filesystem(storage: Storage, path: str) -> tuple[Any, str]:
    filesystem = storage.filesystem
    while isinstance(filesystem, fs.SubTreeFileSystem):
        filesystem, path = filesystem.base_fs, posixpath.join(filesystem.base_path, path)
    return getattr(getattr(filesystem, "handler", None), "fs", filesystem), path
