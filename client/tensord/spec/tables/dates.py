"""Recognize a column of dates, and whether they are in ascending or descending order. Dates are kept as text."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from dateutil import parser

from tensord.spec.tables import numbers

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = re.compile(r"\d\d?:\d\d")
_DATE_PATTERN = re.compile(
    rf"\d{{1,4}}([-/.])\d{{1,2}}\1\d{{1,4}}|^\d{{4}}[-/]\d\d?$|^\d\d?/\d{{4}}$|^{_TIME.pattern}"
    rf"|{_MONTH}\W+\d|\d\W+{_MONTH}|^\d{{4}}\W?Q[1-4]$|^\d{{4}}年",
    re.IGNORECASE,
)
_REWRITES = [  # for the forms that dateutil would reject or misread
    (re.compile(r"^(\d{4})\W?Q([1-4])$", re.IGNORECASE), r"\1-\2-01"),
    (re.compile(rf"^({_MONTH})-(\d\d)$", re.IGNORECASE), r"1 \1 '\2"),
    (re.compile(r"[年月](?=\d)"), "-"),
    (re.compile(r"[年月日]"), " "),
]
_YEAR = r"(?:1[89]|2[01])\d\d"
_MONTH_AND_YEAR = re.compile(rf"(0[1-9]|1[0-2])\.({_YEAR})")
_EPOCH_SECONDS = r"(?:1\d|2[01])\d{8}"  # from 2001 to 2039; a smaller number may well be a duration
_NUMERIC_DATES = [  # patterns for a column's name, and for the numbers that are dates in such a column
    (r"(?<!to)(?:^|[\W_])(?:date|datum|fecha)\W*$", r"[1-9]\d{3,}(?:\.\d+)?"),
    (r"(?:^|[\W_])(?:datetime|timestamp)\W*$", r"[\d.]+"),
    (r"^time$", rf"{_EPOCH_SECONDS}(?:\.\d+)?|(?:{_EPOCH_SECONDS}|[1-9]\d{{8}})(?:\d{{3}}){{1,3}}(?:\.\d+)?"),
    (r"^(?:day|month|period)$", rf"{_YEAR}[01]\d(?:[0-3]\d)?|[2-5]\d{{4}}"),
    (r"^(?:year|jahr|année|año)$", _YEAR),
]
_SAMPLE_SIZE, _FIRST_ROWS = 100, 20


def looks_like_date(cell: str) -> bool:
    """Return whether the cell matches a pattern for dates. This is much quicker than `is_date`."""
    return len(cell) <= 64 and _DATE_PATTERN.search(cell) is not None


def is_time_of_day(cell: str) -> bool:
    return _TIME.match(cell) is not None


def is_year(cell: str) -> bool:
    return re.fullmatch(_YEAR, cell) is not None


def _parse(cell: str, *, day_first: bool = False) -> datetime | None:
    if not looks_like_date(cell):
        return None
    with contextlib.suppress(ValueError, OverflowError):  # The offset keeps times in order when the clocks go back.
        time = datetime.fromisoformat(cell)
        return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    for pattern, replacement in _REWRITES:
        cell = pattern.sub(replacement, cell)
    year_first = cell[:4].isdigit()  # nobody writes year, day, month
    try:
        return parser.parse(cell, default=datetime(2000, 1, 1), dayfirst=day_first and not year_first, ignoretz=True)
    except (ValueError, ArithmeticError):
        return None


def is_date(cell: str) -> bool:
    return _parse(cell) is not None


def spread(items: Any) -> Any:
    """Return about 100 evenly spaced items of a sequence or an array."""
    return items[:: len(items) // _SAMPLE_SIZE + 1]


def _sample(cells: Sequence[str]) -> list[str]:
    return numbers.present(spread(cells))


def are_dates(cells: Sequence[str]) -> bool:
    sample = _sample(cells)
    if 2 * sum(map(looks_like_date, sample)) <= len(sample):
        return False
    return 2 * sum(map(is_date, sample)) > len(sample)


def are_numeric_dates(name: str, cells: Sequence[str]) -> bool:
    """Return whether a numeric column holds dates: 03.2024 or, if its name suggests it, 20131207 or a day count."""
    sample = _sample(cells)
    if all(map(_MONTH_AND_YEAR.fullmatch, sample)) and any(cell[0] == "0" for cell in sample):
        return True
    return any(
        re.search(names, name, re.IGNORECASE) and all(re.fullmatch(values, cell) for cell in sample)
        for names, values in _NUMERIC_DATES
    )


def are_newest_first(cells: Sequence[str]) -> bool:
    """Return whether the dates descend, and would not ascend if day and month were swapped."""
    trends = [sum(_steps(times)) / max(len(set(times)) - 1, 1) for times in _readings(_sample(cells))]
    return min(trends) < -0.8 and max(trends) <= 0.8


def rows_to_compare(count: int) -> list[int]:
    """Return evenly spaced rows and the first few. The former alone can keep step with dates that restart."""
    return sorted({*spread(range(count)), *range(min(count, _FIRST_ROWS)), count - 1})


def are_unordered(cells: Sequence[str]) -> bool:
    """Return whether the dates go both forward and back, whichever of day and month comes first."""
    dated = [cell for cell in numbers.present(cells) if not is_time_of_day(cell)]  # Those restart at midnight.
    return all({1, -1} <= set(_steps(times)) for times in _readings(dated))


def _readings(cells: list[str]) -> list[list[float]]:
    """Return the dates as numbers, once for each way to read them."""
    if all(map(_MONTH_AND_YEAR.fullmatch, cells)):
        cells = [cell[3:] + cell[:2] for cell in cells]
    if all(cell.replace(".", "", 1).isdecimal() for cell in cells):
        return [[float(cell) for cell in cells]]
    parsed = [[_parse(cell, day_first=flag) for cell in cells] for flag in (False, True)]
    return [[(date - datetime.min).total_seconds() for date in dates if date] for dates in parsed]


def _steps(times: list[float]) -> list[int]:
    return [(b > a) - (b < a) for a, b in itertools.pairwise(times)]
