"""From a table's cells to a tensor: which columns are scanned, and what their numbers are."""

import csv
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, show
from tensord.spec.tables import dates, numbers
from tensord.spec.tables.cells import Cells
from tensord.spec.tables.numbers import Mark, Number

_CODE = re.compile(r"0[0-9]+")  # a postcode or an account, whose leading zero is part of it
_WITH_UNIT = re.compile(r"[+-]?[0-9][0-9.,]*\s?[^0-9.,\s]{1,6}")
_SUMMARY = re.compile(r"(?:grand |sub)?totals?:?|sum:?|summe:?|gesamt:?|average:?", re.IGNORECASE)
_SAY_MARK = "say which with --decimal . or --decimal , (decimal=. or decimal=, over HTTP)"


@dataclass
class Table:
    data: Array  # (rows, scanned columns): int64 if every number is written as an integer, else float64
    scanned: list[str]
    others: dict[str, list[str]]
    date: str | None  # the one of the others that dates each row
    reasons: dict[str, str]  # why each of the others was left out
    notes: list[str]

    def report(self, *, dim: int, reverse: bool) -> dict[str, Any]:
        warnings = []
        if self.date and dim % 2 == 0 and not reverse and dates.run_newest_first(self.others[self.date]):
            warnings.append(
                f"the dates in {show(self.date)} run newest first, so the scan goes back in time; "
                "use --reverse (reverse=true over HTTP) to go from the oldest"
            )
        return {"columns": self.scanned, "left_out": self.reasons, "notes": self.notes, "warnings": warnings}


class _Column:
    def __init__(self, name: str, cells: list[str], table: Cells) -> None:
        self.name, self.cells, self._table = name, cells, table
        self.is_plain = numbers.are_plain(cells)
        distinct = () if self.is_plain else dict.fromkeys(cells)
        self.numbers = {cell: number for cell in distinct if (number := numbers.parse(cell))}

    def marks(self) -> dict[Mark, str]:
        """The decimal marks that some cell cannot do without, each with the first such cell."""
        if self.is_plain:
            pointed = (cell for cell in self.cells if "." in cell)
            cell = next((cell for cell in pointed if (n := numbers.parse(cell)) and not n.with_comma), None)
            return {".": cell} if cell else {}
        found: dict[Mark, str] = {}
        for cell, number in self.numbers.items():
            if not (number.with_point and number.with_comma):
                found.setdefault("." if number.with_point else ",", cell)
        return found

    def not_numeric_because(self) -> str | None:
        if self.is_plain:
            if dates.are_numbered_dates(self.name, self.cells):
                return "dates"
            is_codes = len(set(map(len, self.cells))) == 1 and len(self.cells[0]) > 3
            return "codes with leading zeros" if is_codes and any(map(_CODE.fullmatch, self.cells)) else None
        count = sum(cell in self.numbers for cell in self.cells)
        present = sum(not numbers.is_missing(cell) for cell in self.cells)
        if not present:
            return "empty"
        if 2 * count >= present:
            return None
        if dates.are_dates(self.cells):
            return "dates"
        if all(map(_WITH_UNIT.fullmatch, self.cells)):
            return f"numbers with a unit, such as {show(self.cells[0])}; move the unit to the header to scan them"
        return f"text, though {count} of {present} cells are numbers" if count else "text"

    def texts(self, asked: Mark | None, shown: set[Mark]) -> list[str]:
        """Each cell as Python would write it. `shown` are the decimal marks that the file's columns show."""
        for cell in () if self.is_plain else dict.fromkeys(self.cells):
            if numbers.is_missing(cell):
                self.refuse(cell, "marks a missing value, which a scan cannot take; fill it in or remove the row")
            if cell not in self.numbers:
                self.refuse(cell, "is not a number")
        mark = asked or self._mark(shown)
        if self.is_plain and mark == ".":
            return self.cells
        parsed = self._parsed()
        units = {number.unit: cell for cell, number in reversed(parsed.items())}
        if len(units.keys() - {""}) > 1 or ("%" in units and "" in units):
            one, other, *_ = units.values()
            self.refuse(one, f"has another unit than {show(other)}")
        if "%" in units:
            self._table.notes.append(f"column {show(self.name)} is scanned in percent: 5% counts as 5, not 0.05")
        plain = {}
        for cell in dict.fromkeys(self.cells):
            if cell not in parsed or (text := parsed[cell].under(mark)) is None:
                self.refuse(cell, f"is not a number with {mark!r} as its decimal mark")
            plain[cell] = text
        return [plain[cell] for cell in self.cells]

    def _parsed(self) -> dict[str, Number]:
        if self.is_plain and not self.numbers:
            self.numbers = {cell: number for cell in dict.fromkeys(self.cells) if (number := numbers.parse(cell))}
        return self.numbers

    def _mark(self, shown: set[Mark]) -> Mark:
        own = self.marks()
        if len(own) > 1:
            later, earlier = list(own.values())[::-1]
            self.refuse(later, f"has another decimal mark than {show(earlier)}")
        if own or len(shown) == 1:
            return next(iter(own or shown))
        delimiter = self._table.delimiter
        if self.is_plain and (delimiter != ";" or not any("." in cell for cell in self.cells)) and "," not in shown:
            return "."
        for cell, number in self._parsed().items():
            if number.with_point != number.with_comma:
                if delimiter != "," or shown:
                    self.refuse(cell, f"could be {number.with_point} or {number.with_comma}; {_SAY_MARK}")
                self._table.notes.append(f"read {show(cell)} as {number.with_point}; for a decimal comma, {_SAY_MARK}")
                break
        return "."

    def refuse(self, cell: str, reason: str, row: int | None = None) -> NoReturn:
        place = self._table.places[self.cells.index(cell) if row is None else row]
        subject = show(cell) if cell else "an empty cell"
        raise MalformedDataError(f"{self._table.place} {place}, column {show(self.name)}: {subject} {reason}")


def make_table(cells: Cells, wanted: Sequence[str] | None = None, decimal: str | None = None) -> Table:
    if decimal not in (None, ".", ","):
        raise InvalidArgumentError(f"the decimal mark is . or , and not {show(decimal)}")
    asked: Mark | None = None if decimal is None else "." if decimal == "." else ","
    if not cells.places:
        raise MalformedDataError(f"the table has a header, {show(cells.names)}, but no rows")
    names = _distinct_names(cells.names)
    columns = {name: _Column(name, column, cells) for name, column in zip(names, cells.columns, strict=True)}
    reasons = {name: reason for name, column in columns.items() if (reason := column.not_numeric_because())}
    shown = {mark for name, column in columns.items() if name not in reasons for mark in column.marks()}
    if not cells.names[0] and any(cells.names):
        reasons.setdefault(names[0], "row names")
    _refuse_a_summary_row([columns[name] for name in reasons])

    scanned = [name for name in names if name not in reasons] if wanted is None else _find(wanted, names)
    if not scanned:
        found = ", ".join(f"{show(name)} ({reason})" for name, reason in list(reasons.items())[:10])
        raise MalformedDataError(f"the table has no numeric column; it has {found}")
    data = _tensor({columns[name]: columns[name].texts(asked, shown) for name in scanned})
    chosen = set(scanned)
    others = {name: column.cells for name, column in columns.items() if name not in chosen}
    for name in others.keys() - reasons.keys():
        others[name] = _respelled(columns[name], asked, shown)
    date = next((name for name in others if reasons.get(name) == "dates"), None)
    return Table(
        data, scanned, others, date, {name: reasons.get(name, "not asked for") for name in others}, cells.notes
    )


def split_names(text: str) -> list[str]:
    """A list of columns as it is typed: `a,b`, with quotes around a name that holds a comma."""
    try:
        return next(csv.reader([text], skipinitialspace=True), [])
    except csv.Error:
        raise InvalidArgumentError(f"{show(text)} is not a list of columns, such as A,B") from None


def _distinct_names(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for position, name in enumerate(names, 1):
        name = " ".join(name.split()) or f"column_{position}"
        while name in taken:
            name = f"{name}_{position}"
        taken[name] = None
    return list(taken)


def _find(wanted: Sequence[str], names: list[str]) -> list[str]:
    known = {name.casefold(): name for name in reversed(names)} | {name: name for name in names}
    found: dict[str, None] = {}
    for asked in (" ".join(name.split()) for name in wanted):
        if (name := known.get(asked) or known.get(asked.casefold())) is None:
            near = difflib.get_close_matches(asked[:100], names[:1000], n=1)
            advice = f"did you mean {show(near[0])}?" if near else f"it has {', '.join(map(show, names[:20]))}"
            raise InvalidArgumentError(f"the table has no column {show(asked)}; {advice}")
        found[name] = None
    if not found:
        raise InvalidArgumentError("the list of columns is empty")
    return list(found)


def _refuse_a_summary_row(labels: Sequence[_Column]) -> None:
    for column in labels:
        last = column.cells[-1]
        if _SUMMARY.fullmatch(last) and column.cells.count(last) == 1:
            column.refuse(last, "looks like a row of totals, which would be scanned as data; remove that row")


def _respelled(column: _Column, asked: Mark | None, shown: set[Mark]) -> list[str]:
    """A numeric column that only stands beside the results gets their spelling, as far as its own is clear."""
    marks = {asked} if asked else set(column.marks()) or shown
    if column.is_plain or len(marks) != 1:
        return column.cells
    [mark] = marks
    plain = {cell: number.under(mark) for cell, number in column.numbers.items() if not number.unit}
    return [plain.get(cell) or cell for cell in column.cells]


def _tensor(texts: dict[_Column, list[str]]) -> Array:
    whole = all(text.lstrip("+-").isdigit() for column in texts.values() for text in column)
    data = np.empty((len(next(iter(texts.values()))), len(texts)), np.int64 if whole else np.float64)
    for j, (column, plain) in enumerate(texts.items()):
        wide = np.fromiter(map(float, plain), np.float64, len(plain))
        large = np.flatnonzero(np.abs(wide) >= 2**53).tolist()
        data[:, j] = np.where(np.abs(wide) >= 2**53, 0, wide) if whole else wide
        for row in large:
            text, cell = plain[row], column.cells[row]
            if np.isinf(wide[row]) and "inf" not in text.lower():
                column.refuse(cell, "does not fit float64", row)
            if whole:
                if not -(2**63) <= int(text) < 2**63:
                    column.refuse(cell, "does not fit int64", row)
                data[row, j] = int(text)
            elif text.lstrip("+-").isdigit() and int(text) != int(wide[row]):
                column.refuse(
                    cell, "would be rounded beside decimal numbers; scan the integer columns by themselves", row
                )
    return data
