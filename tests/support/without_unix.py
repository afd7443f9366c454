"""Run the command line without the calls and modules that Windows lacks. Run this file as `tensord`."""

import asyncio
import mmap
import os
import select
import sys

# These libraries choose their Unix code by the platform's name, so they are loaded first.
import distributed  # noqa: F401
import filelock  # noqa: F401
import numba  # noqa: F401
import psutil  # noqa: F401


def no_signal_handlers(*arguments):
    raise NotImplementedError


for name in ("fchown", "fchmod", "chown", "getgid", "getegid", "fork", "sched_getaffinity", "fdatasync"):
    delattr(os, name)
del select.poll, mmap.MADV_DONTNEED
sys.modules["uvloop"] = None
asyncio.SelectorEventLoop.add_signal_handler = no_signal_handlers

import tensord.__main__  # noqa: E402, F401
