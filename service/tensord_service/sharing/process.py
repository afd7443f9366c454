"""Set up a process that is the service's own. An embedded service leaves its host's as it is."""

import contextlib
import ctypes
import platform
import sys

from tensord_service.backends.cpu.threads import usable_cores

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # glibc's numbers


def prepare() -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A small call takes the global lock several times, from threads that may be running long programs.
    sys.setswitchinterval(0.0005)
    if platform.libc_ver()[0] == "glibc":
        # Left alone, it keeps freed blocks of up to 32 MiB in an arena for each thread, which doubled the memory used.
        options = {_MMAP_THRESHOLD: 4 << 20, _TRIM_THRESHOLD: 32 << 20, _ARENA_MAX: max(usable_cores() // 2, 2)}
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
