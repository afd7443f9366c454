"""The limits that shared code checks. A service may set lower ones in `current` while it runs a request."""

from contextvars import ContextVar
from typing import NamedTuple


class Limits(NamedTuple):
    rank: int = 64
    # Sizes of 0 count as 1. NumPy refuses an array, even an empty one, whose other sizes overflow 64 bits as bytes.
    elements: int = 2**56
    steps: int = 1 << 17
    modes: int = 16  # on one stack
    json_depth: int = 512
    expression_length: int = 4096


CEILINGS = Limits()
current = ContextVar("limits", default=CEILINGS)
