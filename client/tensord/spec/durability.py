"""Flush files and directories to the disk, so that they survive a loss of power."""

import errno
import os
import sys
from pathlib import Path
from typing import IO, Any

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY)


def sync_file(file: IO[Any]) -> None:
    file.flush()
    _sync(file.fileno())


def sync_directory(path: Path) -> None:
    """Make the creation or renaming of a file durable. This does nothing on Windows, which cannot open a directory."""
    if sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # On macOS, fsync leaves the data in the drive's cache. Some network file systems offer nothing stronger.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        else:
            return
    os.fsync(descriptor)
