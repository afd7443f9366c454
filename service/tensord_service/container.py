"""Find how much memory and how many cores this process may use, from the machine and its cgroup (version 1 or 2)."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_RESERVED_BYTES = 384 << 20  # for the interpreter, the compilers, and the headroom of small requests


def default_memory_limit(root: Path = Path("/")) -> int:
    """Return the default of `--memory-limit`.

    A fifth is left unused, because estimates are not exact and the allocator keeps some of what is freed.
    """
    limits = [psutil.virtual_memory().total]
    for folder, version in _cgroups("memory", root):
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int((folder / ("memory.max" if version == 2 else "memory.limit_in_bytes")).read_text()))
    total = min(limits)
    return max((total - _RESERVED_BYTES) * 4 // 5, total // 8)


def usable_cores(root: Path = Path("/")) -> int:
    """Return the cores that the process may run on, or its CPU quota rounded up if that is less."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder, version in _cgroups("cpu", root):
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit
            files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
            if quota > 0 and period > 0:  # -1 is no limit
                limits.append(math.ceil(quota / period))
    return min(limits)


def _cgroups(controller: str, root: Path) -> Iterator[tuple[Path, int]]:
    """Yield the folder and version of this process's cgroup and of each one above it, since all their limits apply.

    Some of the folders may not exist: a container often has its own cgroup mounted as the root.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Version 1 mounts `cpu,cpuacct` under that name, and usually links `cpu` to it.
        mounts = {controller, controllers} if controllers else {""}
        path = Path(group.lstrip("/"))
        for mount in mounts:
            for level in (path, *path.parents):
                yield root / "sys/fs/cgroup" / mount / level, 1 if controllers else 2
