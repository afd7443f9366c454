"""Parse an index that is written as Python writes it between brackets: `-5:,3`, with `...` and `None`."""

import re
from typing import Any

from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.sizes import MAX_RANK

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_CONSTANTS = {"...": "...", "None": None}


def read_index(text: str) -> list[Any]:
    """Return the index in the form that it has in a program's JSON."""
    inside = text.strip()
    inside = inside[1:-1].strip() if inside.startswith("[") and inside.endswith("]") else inside
    items = inside.removesuffix(",").split(",", 2 * MAX_RANK) if inside else []
    return [_read_item(item.strip(), text) for item in items]


def _read_item(item: str, text: str) -> Any:
    if item in _CONSTANTS:
        return _CONSTANTS[item]
    if _INTEGER.fullmatch(item):
        return int(item)
    bounds = [bound.strip() for bound in item.split(":", 3)]
    if len(bounds) not in (2, 3) or not all(bound in ("", "None") or _INTEGER.fullmatch(bound) for bound in bounds):
        raise InvalidArgumentError(f"index is {show(text)}; use integers, slices, ... and None, as in -5:,3")
    return {"slice": [None if bound in ("", "None") else int(bound) for bound in (*bounds, "")[:3]]}
