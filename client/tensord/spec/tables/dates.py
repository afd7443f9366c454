"""Recognize a column of dates, and the way it runs. The dates themselves stay the text that they are."""

import itertools
import re
from collections.abc import Sequence
from datetime import datetime

from dateutil import parser

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_LOOKS_LIKE = re.compile(
    rf"\d{{1,4}}([-/.])\d{{1,2}}\1\d{{1,4}}|^\d{{4}}[-/]\d\d?$|^\d\d?/\d{{4}}$|^\d\d?:\d\d|{_MONTH}\W+\d|\d\W+{_MONTH}",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"(?:1[89]|2[01])\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])|[2-5]\d{4}")
_NAME = re.compile(r"(?:^|[\W_])(?:date|datetime|timestamp|datum|fecha)$", re.IGNORECASE)
_SAMPLE = 100


def _parse(cell: str, *, day_first: bool = False) -> datetime | None:
    if len(cell) > 64 or not _LOOKS_LIKE.search(cell):
        return None
    year_first = cell[:4].isdigit()  # nobody writes year, day, month
    try:
        return parser.parse(cell, default=datetime(2000, 1, 1), dayfirst=day_first and not year_first, ignoretz=True)
    except (ValueError, ArithmeticError):
        return None


def is_date(cell: str) -> bool:
    return _parse(cell) is not None


def _spread(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells[:: len(cells) // _SAMPLE + 1] if cell]


def are_dates(cells: Sequence[str]) -> bool:
    sample = _spread(cells)
    if 2 * sum(1 for cell in sample if _LOOKS_LIKE.search(cell[:64])) <= len(sample):
        return False
    return 2 * sum(map(is_date, sample)) > len(sample)


def are_numbered_dates(name: str, cells: Sequence[str]) -> bool:
    """Whether a column of numbers is dates, such as 20131207 or a spreadsheet's day counts. Its name must say so."""
    if _NAME.search(name):
        return True
    return name.lower() in ("day", "month", "period") and all(map(_NUMBERED.fullmatch, _spread(cells)))


def run_newest_first(cells: Sequence[str]) -> bool:
    """Whether the dates fall, and would not rise if day and month were the other way round."""
    sample = _spread(cells)
    if all(cell.replace(".", "", 1).isdecimal() for cell in sample):
        readings = [[float(cell) for cell in sample]]
    else:
        parsed = [[_parse(cell, day_first=flag) for cell in sample] for flag in (False, True)]
        readings = [[(date - datetime.min).total_seconds() for date in dates if date] for dates in parsed]
    trends = [
        sum((b > a) - (b < a) for a, b in itertools.pairwise(times)) / max(len(set(times)) - 1, 1) for times in readings
    ]
    return min(trends) < -0.8 and max(trends) <= 0.8
