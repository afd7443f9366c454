"""Compile a function with Numba, and keep the machine code in the user's cache directory."""

import contextlib
import functools
import hashlib
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba

from tensord_service.backends.kernel_cache import cache_directory

_lock = threading.Lock()


@functools.cache
def _directory() -> Path | None:
    """Named by this folder's source, because Numba notices a change only in the file of the kernel itself."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return cache_directory(f"cpu-{hashlib.sha256(sources).hexdigest()[:16]}")


def compile_kernel(function: Callable[..., None], name: str, signature: Any) -> Callable[..., None]:
    """`name` is the cache's file name. With one kernel to a file, processes that compile at once cannot mix them up."""
    function.__qualname__ = name
    with _lock:
        directory = _directory()
        try:
            return _compile(function, signature, directory)
        except (OSError, EOFError, pickle.UnpicklingError):  # a full disk, or a cached file that was cut short
            for damaged in directory.rglob(f"*.{name}-*") if directory else ():
                with contextlib.suppress(OSError):
                    damaged.unlink()
            return _compile(function, signature, None)


def _compile(function: Callable[..., None], signature: Any, directory: Path | None) -> Callable[..., None]:
    theirs = numba.config.CACHE_DIR  # an embedded service shares Numba with its host
    numba.config.CACHE_DIR = str(directory)
    try:
        kernel = numba.njit(nogil=True, cache=directory is not None, error_model="numpy")(function)
    finally:
        numba.config.CACHE_DIR = theirs
    kernel.compile(signature)
    kernel.disable_compile()
    return cast(Callable[..., None], kernel)
