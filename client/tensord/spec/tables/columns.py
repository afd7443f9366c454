"""Decide whether a column of text is numeric, and convert its cells to numbers in Python's notation."""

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
    """A column of a table. `present` has the cells that are not missing; `is_plain` says if `float` reads them."""

    def __init__(self, name: str, cells: list[str], table: Cells, *, is_typed: bool) -> None:
        self.name, self.cells, self._table, self._is_typed = name, cells, table, is_typed
        is_clean = numbers.are_plain(cells)
        self.present = cells if is_clean else numbers.present(cells)
        self.has_missing = len(self.present) < len(cells)
        self.is_plain = is_clean or (self.has_missing and numbers.are_plain(self.present))

    @cached_property
    def numbers(self) -> dict[str, Number]:
        """The distinct cells that are numbers, parsed. A plain column never needs this."""
        return {cell: number for cell in dict.fromkeys(self.present) if (number := numbers.parse(cell))}

    @cached_property
    def marks(self) -> dict[Mark, str]:
        """The decimal marks that some cell requires, each with the first such cell."""
        if self.is_plain:
            cell = next((cell for cell in self.present if "." in cell and not _COULD_BE_GROUPED.fullmatch(cell)), None)
            return {".": cell} if cell else {}
        marks: dict[Mark, str] = {}
        for cell, number in self.numbers.items():
            if not (number.with_point and number.with_comma):
                marks.setdefault("." if number.with_point else ",", cell)
        return marks

    def why_not_numeric(self) -> str | None:
        """Return the reason to leave this column out of the tensor, or None if it is numeric."""
        if not (cells := self.present):
            return None if any(map(numbers.is_nan, self.cells)) else "empty"
        if self.is_plain:
            if dates.are_numeric_dates(self.name, cells):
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

    def number_texts(self, requested: Mark | None, file_marks: set[Mark]) -> list[str]:
        """Return each cell in Python's notation, with "0" for a missing value.

        `requested` is the decimal mark that the user chose, if any, and `file_marks` are those that the table's numeric
        columns require.
        """
        for cell in () if self.is_plain else dict.fromkeys(self.present):
            if cell not in self.numbers:
                self.reject(cell, "is not a number" + (_SECOND_HEADER if cell == self.cells[0] else ""))
        if self.has_missing and self._table.delimiter == " " and "" in self.cells:
            self.reject("", "could belong to any column, since spaces set off the cells; write NA in its place")
        mark: Mark = "." if self._is_typed else requested or self._choose_mark(file_marks)
        if self.is_plain and mark == ".":
            return (
                ["0" if numbers.is_missing(cell) else cell for cell in self.cells] if self.has_missing else self.cells
            )
        units = {number.unit: cell for cell, number in reversed(self.numbers.items())}
        if len(units.keys() - {""}) > 1 or ("%" in units and "" in units):
            one, other, *_ = units.values()
            self.reject(one, f"has another unit than {show(other)}")
        if "%" in units:
            self._table.note(
                f"column {show(self.name)} is scanned in percent: 5% counts as 5, not 0.05", "columns in percent"
            )
        plain = {}
        for cell in dict.fromkeys(self.present):
            if cell not in self.numbers or (text := self.numbers[cell].with_mark(mark)) is None:
                self.reject(cell, f"is not a number with {mark!r} as its decimal mark")
            plain[cell] = text
        return [plain.get(cell, "0") for cell in self.cells]

    def normalized_cells(self, requested: Mark | None, file_marks: set[Mark]) -> list[str]:
        """Return the cells of an unscanned numeric column, in Python's notation if its decimal mark is clear."""
        marks = {requested} if requested else set(self.marks) or file_marks
        if self._is_typed or len(marks) != 1 or (self.is_plain and "." in marks):
            return self.cells
        [mark] = marks
        plain = {cell: number.with_mark(mark) for cell, number in self.numbers.items() if not number.unit}
        return [plain.get(cell) or cell for cell in self.cells]

    def _choose_mark(self, file_marks: set[Mark]) -> Mark:
        """Return the column's decimal mark. Add a note if it is only likely, and raise an error if it is unclear."""
        if len(self.marks) > 1:
            earlier, later = self.marks.values()
            self.reject(later, f"has another decimal mark than {show(earlier)}")
        if self.marks or file_marks == {","}:
            return next(iter(self.marks or file_marks))
        cell = next((cell for cell in self.present if "." in cell or "," in cell), None)
        if cell is None or (number := numbers.parse(cell)) is None:
            return "."

        # Every separator in the column is followed by three digits, so it could be a thousands separator.
        delimiter = self._table.delimiter
        if delimiter == "," and "," not in file_marks:
            is_sure, is_likely = "." in cell or bool(file_marks), True
        elif "." in cell:  # Next to whole numbers, as in 990 and 1.100, a point more likely separates thousands.
            is_likely = all("." in other for other in self.present) and (
                file_marks == {"."} or (not file_marks and delimiter != ";")
            )
            is_sure = is_likely and bool(file_marks)
        else:
            is_sure = is_likely = file_marks == {"."}
        if not is_likely:
            self.reject(cell, f"could be {number.with_point} or {number.with_comma}; {_SAY_MARK}")
        if not is_sure:
            note = f"read {show(cell)} as {number.with_point}; if it is {number.with_comma}, give --decimal ,"
            self._table.note(note, "columns whose decimal mark is unclear")
        return "."

    def reject(self, cell: str, reason: str, row: int | None = None) -> NoReturn:
        """Raise an error that names the cell's row and column."""
        row_number = self._table.row_numbers[self.cells.index(cell) if row is None else row]
        subject = show(cell) if cell else "an empty cell"
        raise MalformedDataError(f"{self._table.row_unit} {row_number}, column {show(self.name)}: {subject} {reason}")
