"""The directory of compiled kernels, which belongs to the user and not to a service's data directory."""

import functools
import logging
import os
import tempfile
from pathlib import Path

import platformdirs


@functools.cache
def cache_directory(name: str) -> Path | None:
    """Create and return a subdirectory of the kernel cache, or return None if it cannot be written."""
    directory = Path(os.environ.get("TENSORD_CACHE_DIR") or platformdirs.user_cache_path("tensord")) / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        logging.getLogger("tensord").warning("Kernels will not be cached; set TENSORD_CACHE_DIR (%s)", error)
        return None
    return directory
