"""Read the `Tensord-Deadline` header."""

import re
from collections.abc import Mapping

from tensord.spec.errors import InvalidArgumentError, show

_SECONDS = re.compile(r"[0-9]{1,12}(\.[0-9]{0,20})?([eE]-?[0-9]{1,2})?")


def read_deadline(headers: Mapping[bytes, str], max_seconds: float) -> float:
    """Return how many seconds a request may take, which is at most `max_seconds`."""
    if (text := headers.get(b"tensord-deadline")) is None:
        return max_seconds
    if not (_SECONDS.fullmatch(text) and float(text) > 0):
        raise InvalidArgumentError(f"Tensord-Deadline is {show(text)}; use a positive number of seconds")
    return min(float(text), max_seconds)
