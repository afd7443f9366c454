"""Convert a mode's report to strict JSON, and merge the reports that one mode made in several requests."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

DEFAULT_TOP = 10  # how many differences the `crosscheck` mode reports by default


def as_json(value: Any) -> Any:
    """Convert a value to plain JSON types. NaN, infinities and complex numbers are written as in a tensor's data."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, Mapping):
        return {str(name): as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return as_json(value.tolist())
    if isinstance(value, complex):
        return [as_json(value.real), as_json(value.imag)]
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)  # "NaN", "Infinity" or "-Infinity"
    return str(value)


def merge(earlier: Any, later: Any) -> Any:
    """Merge two reports: concatenate lists, merge objects and add numbers. For anything else, keep the later value.

    This modifies `earlier` in place.
    """
    if type(earlier) is type(later) is dict:
        earlier.update({name: merge(earlier.get(name), item) for name, item in later.items()})
        return earlier
    if type(earlier) is type(later) is list or {type(earlier), type(later)} <= {int, float}:
        earlier += later
        return earlier
    return later


def largest_differences(differences: list[dict[str, Any]], top: int) -> list[dict[str, Any]]:
    return sorted(differences, key=lambda entry: -float(entry["relative"]))[:top]
