"""Parse a table's dates as times for a plot's x axis, if their format is unambiguous."""

import re
from collections.abc import Sequence

import numpy as np

from tensord.spec.dtypes import Array

_DATE = re.compile(
    r"(\d{1,4})([-/.])(\d\d?)\2(\d{1,4})"
    r"(?:[T ](\d\d?)(:\d\d(?::\d\d(?:\.\d{1,6})?)?)\d*(?:Z| ?UTC| ?[+-]\d\d:?\d\d)?)?",
    re.ASCII,
)


def read_times(cells: Sequence[str], series: Sequence[Array]) -> Array | None:
    """Return the time of each row, ignoring time zones. Each item of `series` lists the rows of one series.

    Return None unless the dates of every series are strictly monotonic, since its line would otherwise double back or
    hide rows.
    """
    rows = np.concatenate(series)
    dates = [cells[row] for row in rows.tolist()]
    candidates = []
    for day_first in (False,) if dates[0][:4].isdigit() else (False, True):
        times = np.zeros(len(cells), "datetime64[us]")
        try:
            times[rows] = np.array([_to_iso(cell, day_first) for cell in dates], times.dtype)
        except ValueError:
            continue
        if all(_is_strictly_monotonic(times[part]) for part in series):
            candidates.append(times)
    return candidates[0] if candidates and np.array_equal(candidates[0], candidates[-1]) else None


def _to_iso(cell: str, day_first: bool) -> str:
    if not (match := _DATE.fullmatch(cell)):
        raise ValueError(cell)
    first, _, second, third, hour, rest = match.groups()
    if len(first) == 4:
        year, month, day = first, second, third
    else:
        year, month, day = (third, second, first) if day_first else (third, first, second)
    if len(year) < 4 or not "1000" <= year < "9000":  # For example 9999-12-31 for "never", which an axis cannot show.
        raise ValueError(cell)
    return f"{year}-{month:0>2}-{day:0>2}" + (f"T{hour:0>2}{rest}" if hour else "")


def _is_strictly_monotonic(times: Array) -> bool:
    steps = np.diff(times.view(np.int64))
    return bool((steps > 0).all() or (steps < 0).all())
