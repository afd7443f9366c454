"""Recognize a column of dates, and the way it runs. The dates themselves stay the text that they are."""

import itertools
import re
from collections.abc import Sequence
from datetime import datetime

from dateutil import parser

from tensord.spec.tables import numbers

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = re.compile(r"\d\d?:\d\d")
_LOOKS_LIKE = re.compile(
    rf"\d{{1,4}}([-/.])\d{{1,2}}\1\d{{1,4}}|^\d{{4}}[-/]\d\d?$|^\d\d?/\d{{4}}$|^{_TIME.pattern}"
    rf"|{_MONTH}\W+\d|\d\W+{_MONTH}|^\d{{4}}\W?Q[1-4]$|^\d{{4}}年",
    re.IGNORECASE,
)
_RESPELLINGS = [  # what dateutil would refuse, or take for something else
    (re.compile(r"^(\d{4})\W?Q([1-4])$", re.IGNORECASE), r"\1-\2-01"),
    (re.compile(rf"^({_MONTH})-(\d\d)$", re.IGNORECASE), r"1 \1 '\2"),
    (re.compile(r"[年月](?=\d)"), "-"),
    (re.compile(r"[年月日]"), " "),
]
_YEAR = r"(?:1[89]|2[01])\d\d"
_MONTH_AND_YEAR = re.compile(rf"(0[1-9]|1[0-2])\.({_YEAR})")
_NUMBERED = [  # names, and the numbers that are dates under them
    (r"(?<!to)(?:^|[\W_])(?:date|datum|fecha)\W*$", r"[1-9]\d{3,}(?:\.\d+)?"),
    (r"(?:^|[\W_])(?:datetime|timestamp)\W*$", r"[\d.]+"),
    (r"^(?:day|month|period)$", rf"{_YEAR}[01]\d(?:[0-3]\d)?|[2-5]\d{{4}}"),
    (r"^(?:year|jahr|année|año)$", _YEAR),
]
_SAMPLE = 100


def looks_like_date(cell: str) -> bool:
    """A quick look, with no parsing."""
    return len(cell) <= 64 and _LOOKS_LIKE.search(cell) is not None


def is_time_of_day(cell: str) -> bool:
    return _TIME.match(cell) is not None


def is_year(cell: str) -> bool:
    return re.fullmatch(_YEAR, cell) is not None


def _parse(cell: str, *, day_first: bool = False) -> datetime | None:
    if not looks_like_date(cell):
        return None
    for pattern, spelling in _RESPELLINGS:
        cell = pattern.sub(spelling, cell)
    year_first = cell[:4].isdigit()  # nobody writes year, day, month
    try:
        return parser.parse(cell, default=datetime(2000, 1, 1), dayfirst=day_first and not year_first, ignoretz=True)
    except (ValueError, ArithmeticError):
        return None


def is_date(cell: str) -> bool:
    return _parse(cell) is not None


def _spread(cells: Sequence[str]) -> list[str]:
    return numbers.present(cells[:: len(cells) // _SAMPLE + 1])


def are_dates(cells: Sequence[str]) -> bool:
    sample = _spread(cells)
    if 2 * sum(map(looks_like_date, sample)) <= len(sample):
        return False
    return 2 * sum(map(is_date, sample)) > len(sample)


def are_numbered_dates(name: str, cells: Sequence[str]) -> bool:
    """Whether a column of numbers is dates: 03.2024, or under a name that says so, 20131207 or a count of days."""
    sample = _spread(cells)
    if all(map(_MONTH_AND_YEAR.fullmatch, sample)) and any(cell[0] == "0" for cell in sample):
        return True
    return any(
        re.search(names, name, re.IGNORECASE) and all(re.fullmatch(values, cell) for cell in sample)
        for names, values in _NUMBERED
    )


def run_newest_first(cells: Sequence[str]) -> bool:
    """Whether the dates fall, and would not rise if day and month were the other way round."""
    sample = _spread(cells)
    if all(map(_MONTH_AND_YEAR.fullmatch, sample)):
        sample = [cell[3:] + cell[:2] for cell in sample]
    if all(cell.replace(".", "", 1).isdecimal() for cell in sample):
        readings = [[float(cell) for cell in sample]]
    else:
        parsed = [[_parse(cell, day_first=flag) for cell in sample] for flag in (False, True)]
        readings = [[(date - datetime.min).total_seconds() for date in dates if date] for dates in parsed]
    trends = [
        sum((b > a) - (b < a) for a, b in itertools.pairwise(times)) / max(len(set(times)) - 1, 1) for times in readings
    ]
    return min(trends) < -0.8 and max(trends) <= 0.8
