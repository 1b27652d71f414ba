"""Counts the cores that this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def count_usable_cores(root: Path = Path("/")) -> int:
    """Return the cores in the affinity mask, or the cgroup's CPU quota if that is lower."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([core_count, *_read_cpu_quotas(root)])


def _read_cpu_quotas(root: Path) -> Iterator[int]:
    """Yield the quota, rounded up to cores, of each cgroup above this process that has one."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:  # Not Linux.
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_names = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, file_names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container mounts its own cgroup as the root, so the longer paths may not exist.
        cgroup = PurePosixPath(path.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError):
                texts = [(root / mount / directory / name).read_text() for name in file_names]
                quota, period = " ".join(texts).split()
                if quota not in ("max", "-1"):
                    yield -(-int(quota) // int(period))
