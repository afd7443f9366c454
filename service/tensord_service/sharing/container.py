"""How much memory this process may have."""

import contextlib
from pathlib import Path

import psutil

_OWN_USE = 384 << 20  # the interpreter, the compilers, and the small calls' headroom


def default_memory_limit(root: Path = Path("/")) -> int:
    """Estimates are not exact and the allocator keeps some of what is freed, so a fifth stays aside."""
    whole = min([psutil.virtual_memory().total, *_cgroup_limits(root)])
    return max((whole - _OWN_USE) * 4 // 5, whole // 8)


def _cgroup_limits(root: Path) -> list[int]:
    """Those of our group and the groups above it, in either version. A container may see only the last, as the root."""
    found = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount, file = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
                for level in (own := Path(group.lstrip("/")), *own.parents):
                    with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                        found.append(int((root / "sys/fs/cgroup" / mount / level / file).read_text()))
    return found
