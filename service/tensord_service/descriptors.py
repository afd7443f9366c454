"""File descriptors: how many the process may have, and how to tell that an error came from having none left."""

import errno
import os
import sqlite3
import sys
from typing import BinaryIO

from tensord.spec.errors import OutOfDescriptorsError

_UNLIMITED = 1 << 16
_PROBES = 8  # more than one, since other threads may have closed a few since the error


def limit() -> int:
    """Return the number of descriptors that this process may have open."""
    if sys.platform == "win32":
        return _UNLIMITED
    import resource

    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _UNLIMITED if soft == resource.RLIM_INFINITY else soft


def take_one() -> BinaryIO | None:
    """Open a file only to hold a descriptor. Return None if there is none left."""
    try:
        return open(os.devnull, "rb", buffering=0)
    except OSError:
        return None


def ran_out(error: BaseException) -> bool:
    """Return whether this error arose because the process, or the system, has no descriptor left."""
    if isinstance(error, ImportError):  # the dynamic loader gives only a message
        return os.strerror(errno.EMFILE) in str(error)
    if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CANTOPEN:  # SQLite does not say why
        probes = [take_one() for _ in range(_PROBES)]
        for probe in filter(None, probes):
            probe.close()
        return None in probes
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


def raise_if_ran_out(error: BaseException) -> None:
    """Raise `OutOfDescriptorsError` if that is an error's real cause. Call this before blaming the disk or a device."""
    if ran_out(error):
        raise shortage() from None


def shortage() -> OutOfDescriptorsError:
    return OutOfDescriptorsError("the service has run out of file descriptors; try again, or raise its `ulimit -n`")
