"""Decide whether a column is numeric, and convert its cells to numbers."""

import re
from abc import ABC, abstractmethod
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensord.spec import exact
from tensord.spec.dtypes import Array
from tensord.spec.errors import MalformedDataError, show
from tensord.spec.tables import arrays, dates, numbers
from tensord.spec.tables.arrays import ArrowArray
from tensord.spec.tables.cells import Cells
from tensord.spec.tables.labels import DATE_TYPES, Labels, are_missing
from tensord.spec.tables.numbers import Mark, Number
from tensord.spec.tables.options import Budget
from tensord.spec.tables.patterns import Patterns

_CODE = re.compile(r"0[0-9]+")  # a postcode or an account, whose leading zero is part of it
# This keeps most of a column of text out of Python. A number has no letter but that of an exponent between its digits.
_MAY_BE_NUMBER = r"^[^0-9]{0,8}[0-9][^a-df-zA-DF-Z]*[^0-9]{0,16}$|^.?(?i:inf|infinity)$"
_BEFORE_POWER = r"^([^a-zA-Z]*[0-9]\PN{0,8}(?:m|ft|in|yd|mi|/s))"  # as in 5 m2 or 9.8 m/s2
_SECOND_HEADER = " (a table has one header row; --skip passes over lines above it)"
_SAY_MARK = "say which with --decimal . or --decimal ,"
_TEXT_COLUMN_BYTES, _PATTERN_BYTES = 4096, 512  # for the Python objects of a column, and of each pattern that is parsed


class Numbers(NamedTuple):
    """A column's numbers: int64 if that holds them, float32 if they are stored so, or float64. A missing one is 0."""

    values: Array
    is_whole: bool  # whether all are written as integers
    rounded_row: int | None = None  # the first integer that float64 does not hold exactly
    huge_row: int | None = None  # the first integer that int64 does not hold


class Column(ABC):
    """A column of a table. `cells` has its values as the file has them."""

    is_missing: Array

    def __init__(self, name: str, values: ArrowArray, table: Cells) -> None:
        self.name, self.cells, self._table = name, Labels(values), table

    @cached_property
    def sample(self) -> list[str]:
        """About 100 evenly spaced cells that are not missing."""
        rows = np.flatnonzero(~self.is_missing) if self.is_missing.any() else range(len(self.cells))
        return [cell.strip() for cell in self.cells.take(np.array(dates.spread(rows), np.int64))]

    @property
    def marks(self) -> dict[Mark, int]:
        """The decimal marks that some cell requires, each with the index of the first such pattern."""
        return {}

    @abstractmethod
    def why_not_numeric(self) -> str | None:
        """Return the reason to leave this column out of the tensor, or None if it is numeric."""

    @abstractmethod
    def to_numbers(self, requested: Mark | None, file_marks: set[Mark]) -> Numbers:
        """Convert the cells to numbers.

        `requested` is the decimal mark that the user chose, if any, and `file_marks` are those that the table's numeric
        columns require.
        """

    def to_labels(self, reason: str | None, requested: Mark | None, file_marks: set[Mark]) -> Labels:
        """Return the column for the output, given the reason that it is not scanned, which is None if it could be."""
        return self.cells

    def find_undated(self) -> Array:
        """Return which cells of a column of dates are not dates."""
        return self.is_missing

    def missing_markers(self) -> list[str]:
        """Return the first few ways in which a missing value is written."""
        markers: list[str] = Labels(arrays.keep(self.cells.values, self.is_missing)).texts.unique()[:5].to_pylist()
        return markers

    def reject(self, row: int, reason: str) -> NoReturn:
        """Raise an error that names the cell's row and column."""
        subject = show(cell) if (cell := self.cells[row]) else "an empty cell"
        raise MalformedDataError(f"{self._table.place(row)}, column {show(self.name)}: {subject} {reason}")


def make_column(name: str, table: Cells, position: int, budget: Budget) -> Column:
    values = table.columns[position]
    kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if pa.types.is_decimal(kind) or kind == pa.uint64():  # Their digits decide whether they fit int64 or float64.
        return TextColumn(name, values, table, np.ones(len(values), bool), budget)
    if kind == arrays.TEXT:
        return TextColumn(name, values, table, table.stored_numbers.get(position), budget)
    return TypedColumn(name, values, table)


class TypedColumn(Column):
    """A column of Parquet or Arrow that does not hold text. As in pandas, NaN is a missing value."""

    def __init__(self, name: str, values: ArrowArray, table: Cells) -> None:
        super().__init__(name, values, table)
        self._is_categorical = pa.types.is_dictionary(values.type)
        self._values = values.dictionary_decode() if self._is_categorical else values
        if self._values.type == pa.float16():
            self._values = self._values.cast(pa.float32())
        self.is_missing = arrays.to_numpy(self._values.is_null(nan_is_null=True), bool)

    def why_not_numeric(self) -> str | None:
        kind = self._values.type
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            if self.sample and dates.are_numeric_dates(self.name, [cell.removesuffix(".0") for cell in self.sample]):
                return "dates"
            return "categories" if self._is_categorical else None
        if self.is_missing.all():
            return "empty"
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
            return "dates"
        return "booleans" if pa.types.is_boolean(kind) else f"values of type {str(kind)[:60]}"

    def to_numbers(self, requested: Mark | None, file_marks: set[Mark]) -> Numbers:
        kind = self._values.type
        if self.is_missing.all() and not pa.types.is_floating(kind):
            return Numbers(np.zeros(len(self.cells), np.int64), True)
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
            self.reject(int(self.is_missing.argmin()), f"is not a number, but has the type {str(kind)[:60]}")
        floating = np.float32 if kind == pa.float32() else np.float64
        values = arrays.to_numpy(self._values, floating if pa.types.is_floating(kind) else np.int64)
        if self.is_missing.any():
            values = np.where(self.is_missing, 0, values)
        return Numbers(values, False) if pa.types.is_floating(kind) else _integers(values)


class TextColumn(Column):
    """A column of text. `stored_numbers` marks the cells that the file has as numbers, whose notation is known."""

    def __init__(
        self, name: str, values: ArrowArray, table: Cells, stored_numbers: Array | None, budget: Budget
    ) -> None:
        super().__init__(name, values, table)
        texts = arrays.trim(self.cells.texts) if table.has_schema else values
        self._patterns = Patterns(texts, stored_numbers)
        if arrays.matches(self._patterns.distinct, f"{_BEFORE_POWER}1$").any():
            self._patterns = Patterns(_with_superscripts(texts), stored_numbers)
        self._is_present = ~are_missing(self._patterns.distinct)  # for each pattern
        is_complete = self._is_present.all()
        self.is_missing = np.zeros(len(values), bool) if is_complete else ~self._is_present[self._patterns.indices]
        is_candidate = self._is_present & arrays.matches(self._patterns.distinct, _MAY_BE_NUMBER)
        budget.reserve(_TEXT_COLUMN_BYTES + _PATTERN_BYTES * int(np.count_nonzero(is_candidate)))
        self._candidates = self._patterns.select(is_candidate)
        self._may_all_be_numbers = len(self._candidates) == np.count_nonzero(self._is_present)
        self._is_plain = self._may_all_be_numbers and all(map(numbers.is_plain, self._candidates.values()))

    @cached_property
    def _numbers(self) -> dict[int, Number]:
        """The patterns that are numbers, parsed. Those with a unit count if all the others are numbers, and are few."""
        parsed = {}
        for index, pattern in self._candidates.items():
            if number := numbers.parse(pattern):
                is_stored = self._patterns.is_marked[index]
                parsed[index] = number._replace(with_comma=number.with_point) if is_stored else number
        if not self._may_all_be_numbers or self._are_most(parsed):
            return parsed

        quantities = {}
        for index, pattern in self._candidates.items():
            if not (number := parsed.get(index) or numbers.parse_quantity(pattern)):
                return parsed
            quantities[index] = number
        return parsed if dates.are_dates(self.sample) else quantities

    @cached_property
    def _units(self) -> dict[str, int]:
        """Each unit, or "" for none, with the index of its first pattern."""
        units: dict[str, int] = {}
        for index, number in self._numbers.items():
            units.setdefault(number.unit, index)
        return units

    @cached_property
    def _named_unit(self) -> str | None:
        return next((unit for unit in self._units if not numbers.is_number(f"1{unit}")), None)

    @cached_property
    def marks(self) -> dict[Mark, int]:
        marks: dict[Mark, int] = {}
        for index, number in self._numbers.items():
            if not (number.with_point and number.with_comma):
                marks.setdefault("." if number.with_point else ",", index)
        return marks

    def why_not_numeric(self) -> str | None:
        if not self._is_present.any():
            is_numeric = self._patterns.is_marked.any() or any(map(numbers.is_nan, self._patterns.distinct.to_pylist()))
            return None if is_numeric else "empty"
        if self._is_plain and dates.are_numeric_dates(self.name, self.sample):
            return "dates"
        if not self._are_most(self._numbers):
            if dates.are_dates(self.sample):
                return "dates"
            count, total = self._count(self._numbers), np.count_nonzero(~self.is_missing)
            predicate = "is a number" if count == 1 else "are numbers"
            return f"text, though {count} of {total} cells {predicate}" if count else "text"

        patterns = self._candidates.values()
        if (self._is_plain or self._named_unit) and len(lengths := set(map(len, patterns))) == 1 and min(lengths) > 3:
            digits = (pattern.removesuffix(self._named_unit or "") for pattern in patterns)
            if any(map(_CODE.fullmatch, digits)):
                return "codes with leading zeros"
        if self._named_unit and len(self._units) > 1:
            one, other, *_ = (show(self._example(index)) for index in self._units.values())
            return f"numbers in different units, such as {one} and {other}"
        if self._table.has_schema and not self._patterns.is_marked.any() and not any(self._units):
            return "categories" if pa.types.is_dictionary(self.cells.values.type) else "numbers stored as text"
        return None

    def to_numbers(self, requested: Mark | None, file_marks: set[Mark]) -> Numbers:
        is_wrong = self._is_present.copy()
        is_wrong[list(self._numbers)] = False
        if is_wrong.any():
            row = self._patterns.first_row(int(is_wrong.argmax()))
            self.reject(row, "is not a number" + (_SECOND_HEADER if row == 0 else ""))
        if self._table.delimiter == " " and (is_empty := arrays.lengths(self.cells.values) == 0).any():
            reason = "could belong to any column, since spaces set off the cells; write NA in its place"
            self.reject(int(is_empty.argmax()), reason)
        mark = requested or self._choose_mark(file_marks)
        self._check_units()

        templates = {}
        for index, number in self._numbers.items():
            if (template := number.with_mark(mark)) is None:
                self.reject(self._patterns.first_row(index), f"is not a number with {mark!r} as its decimal mark")
            templates[index] = template
        return self._convert(templates)

    def to_labels(self, reason: str | None, requested: Mark | None, file_marks: set[Mark]) -> Labels:
        """Write numbers in Python's notation if their decimal mark is clear, and say which types the text may have."""
        values = self.cells.values
        if self._table.has_schema or reason not in (None, "dates"):
            return self.cells
        if reason == "dates":
            return Labels(values, DATE_TYPES)

        marks = {requested} if requested else set(self.marks) or file_marks
        if all(number.with_point == number.with_comma for number in self._numbers.values()):
            marks = {"."}
        if len(marks) != 1:
            return self.cells
        [mark] = marks
        readings = {index: number.with_mark(mark) for index, number in self._numbers.items() if not number.unit}
        templates = {index: text for index, text in readings.items() if text is not None}
        is_rewritten = arrays.from_numpy(self._patterns.rows_of(list(templates)))
        values = pc.replace_with_mask(values, is_rewritten, self._patterns.rewrite(templates))
        return Labels(values, [pa.int64() if all(map(_is_whole, templates.values())) else pa.float64()])

    def find_undated(self) -> Array:
        return (
            self.is_missing
            if self._is_plain
            else ~self._patterns.rows_where(lambda p: dates.looks_like_date(p.strip()))
        )

    def _count(self, parsed: dict[int, Number]) -> int:
        return int(np.count_nonzero(self._patterns.rows_of(list(parsed)))) if parsed else 0

    def _are_most(self, parsed: dict[int, Number]) -> bool:
        """Return whether at least half of the cells that are not missing have one of these patterns."""
        if len(parsed) == np.count_nonzero(self._is_present):
            return True
        return 2 * self._count(parsed) >= int(np.count_nonzero(~self.is_missing))

    def _example(self, index: int) -> str:
        return self.cells[self._patterns.first_row(index)].strip()

    def _check_units(self) -> None:
        """Raise an error if the cells have different units, and add a note if a unit is dropped from them."""
        units, name = self._units, show(self.name)
        may_be_bare = not (self._named_unit or "%" in units)  # A currency's sign is often on the first row alone.
        if len(units.keys() - {""} if may_be_bare else units) > 1:
            earlier, later, *_ = (index for unit, index in units.items() if unit or not may_be_bare)
            self.reject(self._patterns.first_row(later), f"has another unit than {show(self._example(earlier))}")
        if "%" in units:
            self._table.note(f"column {name} is scanned in percent: 5% counts as 5, not 0.05", "columns in percent")
        if self._named_unit:
            self._table.note(f"column {name} is read as numbers in {show(self._named_unit)}", "columns with a unit")

    def _choose_mark(self, file_marks: set[Mark]) -> Mark:
        """Return the column's decimal mark. Add a note if it is only likely, and raise an error if it is unclear."""
        if len(self.marks) > 1:
            earlier, later = self.marks.values()
            self.reject(
                self._patterns.first_row(later), f"has another decimal mark than {show(self._example(earlier))}"
            )
        if self.marks or file_marks == {","}:
            return next(iter(self.marks or file_marks))
        index = next((index for index, number in self._numbers.items() if number.with_point != number.with_comma), None)
        if index is None:
            return "."

        # Every separator in the column is followed by three digits, so it could be a thousands separator.
        delimiter, has_point = self._table.delimiter, "." in (self._numbers[index].with_point or "")
        if delimiter == "," and "," not in file_marks:
            is_sure, is_likely = has_point or bool(file_marks), True
        elif has_point:  # Next to whole numbers, as in 990 and 1.100, a point more likely separates thousands.
            is_likely = all("." in (number.with_point or "") for number in self._numbers.values()) and (
                file_marks == {"."} or (not file_marks and delimiter != ";")
            )
            is_sure = is_likely and bool(file_marks)
        else:
            is_sure = is_likely = file_marks == {"."}

        cell = self._example(index)
        number = numbers.parse(cell) or numbers.parse_quantity(cell)
        assert number is not None
        if not is_likely:
            self.reject(
                self._patterns.first_row(index), f"could be {number.with_point} or {number.with_comma}; {_SAY_MARK}"
            )
        if not is_sure:
            note = f"read {show(cell)} as {number.with_point}; if it is {number.with_comma}, give --decimal ,"
            self._table.note(note, "columns whose decimal mark is unclear")
        return "."

    def _convert(self, templates: dict[int, str]) -> Numbers:
        """Convert the cells, given each pattern in Python's notation."""
        texts = self._patterns.rewrite(templates)
        whole = [index for index, template in templates.items() if _is_whole(template)]
        is_whole = len(whole) == len(templates)
        if is_whole:
            try:
                return _integers(self._with_missing(arrays.to_numpy(texts, np.int64)))
            except pa.ArrowInvalid:  # An integer is too large.
                pass

        values = self._with_missing(arrays.to_numpy(texts, np.float64))
        if not (is_large := np.abs(values) >= exact.FLOAT64_INTEGERS).any():
            return Numbers(values, is_whole)
        has_digits = self._patterns.rows_of([index for index, text in templates.items() if "inf" not in text.lower()])
        if (overflows := np.isinf(values) & has_digits).any():
            self.reject(int(overflows.argmax()), "does not fit float64")

        is_large &= self._patterns.rows_of(whole)
        large_texts = arrays.keep(texts, is_large[~self.is_missing]).to_pylist()
        # int refuses thousands of digits, even if they are leading zeros.
        integers = list(zip(np.flatnonzero(is_large).tolist(), map(int, map(Decimal, large_texts)), strict=True))
        rounded_row = next((row for row, integer in integers if float(integer) != integer), None)
        huge_row = next((row for row, integer in integers if not -(2**63) <= integer < 2**63), None)
        return Numbers(values, is_whole, rounded_row, huge_row)

    def _with_missing(self, present: Array) -> Array:
        if len(present) == len(self.cells):
            return present
        values = np.zeros(len(self.cells), present.dtype)
        values[~self.is_missing] = present
        return values


def _with_superscripts(texts: ArrowArray) -> ArrowArray:
    """Write m2 as m², since a pattern does not tell one digit from another, and all its digits are the number's."""
    for digit, superscript in ("2²", "3³"):
        texts = pc.replace_substring_regex(texts, f"{_BEFORE_POWER}{digit}$", rf"\1{superscript}")
    return texts


def _is_whole(text: str) -> bool:
    return text.lstrip("+-").isdigit()


def _integers(values: Array) -> Numbers:
    if max(int(values.max()), -int(values.min())) <= exact.FLOAT64_INTEGERS:
        return Numbers(values, True)
    floats = values.astype(np.float64)
    is_rounded = np.where(floats < 2.0**63, floats, 0).astype(np.int64) != values
    return Numbers(values, True, int(is_rounded.argmax()) if is_rounded.any() else None)
