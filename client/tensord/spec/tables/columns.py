"""One column of text: whether it is numeric, and what its numbers are."""

import re
from functools import cached_property
from typing import NoReturn

from tensord.spec.errors import MalformedDataError, show
from tensord.spec.tables import dates, numbers
from tensord.spec.tables.cells import Cells
from tensord.spec.tables.numbers import Mark, Number

_CODE = re.compile(r"0[0-9]+")  # a postcode or an account, whose leading zero is part of it
_WITH_UNIT = re.compile(r"[+-]?[0-9][0-9.,'\s]*[^0-9.,'\s]{1,6}\.?|(?:[A-Z]{3}\s|[A-Z]{1,2}\$\s?)[+-]?[0-9][0-9.,'\s]*")
_COULD_BE_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}(?:[eE].*)?")
_SECOND_HEADER = " (a table has one header row; --skip passes over lines above it)"
_SAY_MARK = "say which with --decimal . or --decimal ,"


class TextColumn:
    def __init__(self, name: str, cells: list[str], table: Cells, *, is_typed: bool) -> None:
        self.name, self.cells, self._table, self._is_typed = name, cells, table, is_typed
        is_clean = numbers.are_plain(cells)
        self.present = cells if is_clean else numbers.present(cells)
        self.has_gaps = len(self.present) < len(cells)
        self.is_plain = is_clean or (self.has_gaps and numbers.are_plain(self.present))

    @cached_property
    def numbers(self) -> dict[str, Number]:
        """The distinct cells that are numbers. A plain column gets by without this."""
        return {cell: number for cell in dict.fromkeys(self.present) if (number := numbers.parse(cell))}

    @cached_property
    def marks(self) -> dict[Mark, str]:
        """The decimal marks that some cell cannot do without, each with the first such cell."""
        if self.is_plain:
            cell = next((cell for cell in self.present if "." in cell and not _COULD_BE_GROUPED.fullmatch(cell)), None)
            return {".": cell} if cell else {}
        found: dict[Mark, str] = {}
        for cell, number in self.numbers.items():
            if not (number.with_point and number.with_comma):
                found.setdefault("." if number.with_point else ",", cell)
        return found

    def not_numeric_because(self) -> str | None:
        if not (cells := self.present):
            return None if any(map(numbers.is_nan, self.cells)) else "empty"
        if self.is_plain:
            if dates.are_numbered_dates(self.name, cells):
                return "dates"
            is_codes = len(set(map(len, cells))) == 1 and len(cells[0]) > 3
            return "codes with leading zeros" if is_codes and any(map(_CODE.fullmatch, cells)) else None
        count = sum(cell in self.numbers for cell in cells)
        if 2 * count >= len(cells):
            return None
        if dates.are_dates(cells):
            return "dates"
        if all(len(cell) < 64 and _WITH_UNIT.fullmatch(cell) for cell in cells):
            return f"numbers with a unit, such as {show(cells[0])}; move the unit to the header to scan them"
        return f"text, though {count} of {len(cells)} cells are numbers" if count else "text"

    def texts(self, asked: Mark | None, shown: set[Mark]) -> list[str]:
        """Each cell as Python would write it, and 0 in a gap. `shown` are the decimal marks that the file shows."""
        for cell in () if self.is_plain else dict.fromkeys(self.present):
            if cell not in self.numbers:
                self.refuse(cell, "is not a number" + (_SECOND_HEADER if cell == self.cells[0] else ""))
        if self.has_gaps and self._table.delimiter == " " and "" in self.cells:
            self.refuse("", "could belong to any column, since spaces set off the cells; write NA in its place")
        mark: Mark = "." if self._is_typed else asked or self._mark(shown)
        if self.is_plain and mark == ".":
            return ["0" if numbers.is_missing(cell) else cell for cell in self.cells] if self.has_gaps else self.cells
        units = {number.unit: cell for cell, number in reversed(self.numbers.items())}
        if len(units.keys() - {""}) > 1 or ("%" in units and "" in units):
            one, other, *_ = units.values()
            self.refuse(one, f"has another unit than {show(other)}")
        if "%" in units:
            self._table.note(
                f"column {show(self.name)} is scanned in percent: 5% counts as 5, not 0.05", "columns in percent"
            )
        plain = {}
        for cell in dict.fromkeys(self.present):
            if cell not in self.numbers or (text := self.numbers[cell].under(mark)) is None:
                self.refuse(cell, f"is not a number with {mark!r} as its decimal mark")
            plain[cell] = text
        return [plain.get(cell, "0") for cell in self.cells]

    def respelled(self, asked: Mark | None, shown: set[Mark]) -> list[str]:
        """A numeric column that only stands beside the results gets their spelling, as far as its own is clear."""
        marks = {asked} if asked else set(self.marks) or shown
        if self._is_typed or len(marks) != 1 or (self.is_plain and "." in marks):
            return self.cells
        [mark] = marks
        plain = {cell: number.under(mark) for cell, number in self.numbers.items() if not number.unit}
        return [plain.get(cell) or cell for cell in self.cells]

    def _mark(self, shown: set[Mark]) -> Mark:
        if len(self.marks) > 1:
            earlier, later = self.marks.values()
            self.refuse(later, f"has another decimal mark than {show(earlier)}")
        if self.marks or shown == {","}:
            return next(iter(self.marks or shown))
        cell = next((cell for cell in self.present if "." in cell or "," in cell), None)
        if cell is None or (number := numbers.parse(cell)) is None:
            return "."

        # Every separator in the column has three digits behind it, so it could set off thousands.
        delimiter = self._table.delimiter
        if delimiter == "," and "," not in shown:
            is_sure, is_likely = "." in cell or bool(shown), True
        elif "." in cell:  # beside whole numbers, as in 990 and 1.100, a point is more likely to set off thousands
            is_likely = all("." in other for other in self.present) and (
                shown == {"."} or (not shown and delimiter != ";")
            )
            is_sure = is_likely and bool(shown)
        else:
            is_sure = is_likely = shown == {"."}
        if not is_likely:
            self.refuse(cell, f"could be {number.with_point} or {number.with_comma}; {_SAY_MARK}")
        if not is_sure:
            note = f"read {show(cell)} as {number.with_point}; if it is {number.with_comma}, give --decimal ,"
            self._table.note(note, "columns whose decimal mark is unclear")
        return "."

    def refuse(self, cell: str, reason: str, row: int | None = None) -> NoReturn:
        place = self._table.row_numbers[self.cells.index(cell) if row is None else row]
        subject = show(cell) if cell else "an empty cell"
        raise MalformedDataError(f"{self._table.row_unit} {place}, column {show(self.name)}: {subject} {reason}")
