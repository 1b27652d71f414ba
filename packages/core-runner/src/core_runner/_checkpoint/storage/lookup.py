"""Resolves a path or URL to a checkpoint store."""

import os
from pathlib import Path

from core_runner._checkpoint.storage.local_store import LocalStore
from core_runner._checkpoint.storage.remote_store import RemoteStore
from core_runner._checkpoint.storage.store import CheckpointStore
from core_runner._utils.locations import resolve_location


def create_store(directory: Path | str) -> CheckpointStore:
    """Return the store of a local `Path`, or of a URL that is given as a string."""
    return LocalStore(directory) if isinstance(directory, Path) else RemoteStore(directory)


def create_logdir_store(logdir: str | os.PathLike[str]) -> CheckpointStore:
    """Return the store of `logdir/checkpoints`."""
    root = resolve_location(logdir, "logdir")
    return create_store(root / "checkpoints" if isinstance(root, Path) else f"{root}/checkpoints")


def find_checkpoints(path: str | os.PathLike[str]) -> tuple[CheckpointStore, list[str]]:
    """Return a store and the names of the checkpoints that `path` refers to, newest first.

    `path` is a checkpoint, a directory of checkpoints, or a `logdir`.
    """
    location = resolve_location(path, "the checkpoint's path")
    for store in (create_logdir_store(location), create_store(location)):
        if names := store.list_checkpoints():
            return store, names
    if isinstance(location, Path):
        if location.is_dir():
            raise FileNotFoundError(
                f'{location} holds no checkpoint; resume="auto" starts a new run in that case'
            )
        return LocalStore(location.parent), [location.name]
    directory, _, name = location.rpartition("/")
    return RemoteStore(directory), [name]
