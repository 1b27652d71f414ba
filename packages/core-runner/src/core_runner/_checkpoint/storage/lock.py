"""An exclusive lock on a `logdir`, which the operating system releases when the process dies.

Each lock belongs to an open file description. A `lockf` lock would belong to the process, which
loses it by closing any descriptor of the file, as copying the `logdir` does.
"""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_open_descriptors: set[int] = set()


@contextmanager
def lock_logdir(lock_file: Path, checkpoint_directory: Path) -> Iterator[bool]:
    """Lock both paths, and yield whether `lock_file` could be locked.

    The lock on `lock_file` also excludes other hosts. The lock on `checkpoint_directory` excludes
    processes on this host even if `lock_file` is deleted or replaced.

    Raises:
        RuntimeError: If another run holds either lock.
    """
    with (
        _acquire_lock(lock_file, os.O_WRONLY | os.O_CREAT, _set_file_lock) as is_locked,
        _acquire_lock(checkpoint_directory, os.O_RDONLY, _set_flock),
    ):
        yield is_locked


@contextmanager
def _acquire_lock(path: Path, flags: int, set_lock: Callable[[int, bool], None]) -> Iterator[bool]:
    descriptor, process_id, is_locked = os.open(path, flags, 0o666), os.getpid(), False
    _open_descriptors.add(descriptor)
    try:
        try:
            set_lock(descriptor, True)
            is_locked = True
        except OSError as error:  # Other errors mean no locks, as on some Lustre and NFS mounts.
            # A held byte-range lock may also give EACCES.
            is_range_conflict = isinstance(error, PermissionError) and set_lock is _set_file_lock
            if isinstance(error, BlockingIOError) or is_range_conflict:
                raise RuntimeError(
                    f"another run is using {path.parent}; end it, or use another logdir"
                ) from None
        yield is_locked
    finally:
        if os.getpid() == process_id:
            _open_descriptors.remove(descriptor)
            if is_locked:  # A child that was just forked may not have closed its copy yet.
                with suppress(OSError):
                    set_lock(descriptor, False)
            os.close(descriptor)


def _set_file_lock(descriptor: int, is_locked: bool) -> None:
    """Prefer Linux's OFD lock, since `flock` is local to a host on some cluster file systems."""
    import fcntl  # Absent on Windows, where training without a `logdir` works.

    if not hasattr(fcntl, "F_OFD_SETLK"):
        _set_flock(descriptor, is_locked)
        return
    lock_type = fcntl.F_WRLCK if is_locked else fcntl.F_UNLCK
    whole_file = struct.pack("hhqqi4x", lock_type, os.SEEK_SET, 0, 0, 0)  # `struct flock`
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole_file)


def _set_flock(descriptor: int, is_locked: bool) -> None:
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN)


def _close_inherited_descriptors() -> None:
    """Prevent loader workers that outlive a killed run from holding its locks."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_descriptors)
