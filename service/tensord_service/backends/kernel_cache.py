"""Where compiled kernels are kept: with the user, and not in the service's data directory."""

import functools
import logging
import os
import tempfile
from pathlib import Path

import platformdirs


@functools.cache
def cache_directory(name: str) -> Path | None:
    """None if it cannot be written."""
    directory = Path(os.environ.get("TENSORD_CACHE_DIR") or platformdirs.user_cache_path("tensord")) / name
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        logging.getLogger("tensord").warning("Kernels will not be cached; set TENSORD_CACHE_DIR (%s)", error)
        return None
    return directory
