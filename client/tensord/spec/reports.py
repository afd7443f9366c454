"""A mode's report: as strict JSON, and joined with the same mode's from another request."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

DEFAULT_TOP = 10  # differences in a report of `crosscheck`, by default


def as_json(value: Any) -> Any:
    """Numbers that JSON lacks are written as in a tensor's data."""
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
        return value if math.isfinite(value) else "NaN" if math.isnan(value) else f"{'-' * (value < 0)}Infinity"
    return str(value)


def merge(earlier: Any, later: Any) -> Any:
    """Lists join, objects merge and numbers add; of anything else, the later stays. `earlier` is used up."""
    if type(earlier) is type(later) is dict:
        earlier.update({name: merge(earlier.get(name), item) for name, item in later.items()})
        return earlier
    if type(earlier) is type(later) is list or {type(earlier), type(later)} <= {int, float}:
        earlier += later
        return earlier
    return later


def largest_differences(differences: list[dict[str, Any]], top: int) -> list[dict[str, Any]]:
    return sorted(differences, key=lambda entry: -float(entry["relative"]))[:top]
