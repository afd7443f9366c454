"""Compile a function with Numba, and keep the machine code in the user's cache directory."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs

_lock = threading.Lock()


@functools.cache
def cache_directory() -> Path | None:
    """Named by this folder's source, because Numba notices a change only in the file of the kernel itself."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = Path(os.environ.get("TENSORD_CACHE_DIR") or platformdirs.user_cache_path("tensord"))
    directory = root / f"cpu-{hashlib.sha256(sources).hexdigest()[:16]}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        logging.getLogger("tensord").warning("Kernels will not be cached; set TENSORD_CACHE_DIR (%s)", error)
        return None
    return directory


def compile_kernel(function: Callable[..., None], name: str, signature: Any) -> Callable[..., None]:
    """`name` is the cache's file name. With one kernel to a file, processes that compile at once cannot mix them up."""
    function.__qualname__ = name
    with _lock:
        directory = cache_directory()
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
