"""From a table's cells to a tensor: which columns are scanned, and what the caller should know of them."""

import csv
import difflib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from tensord.spec import dtypes, exact, missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, show
from tensord.spec.ops import OPS
from tensord.spec.tables import dates, numbers
from tensord.spec.tables.cells import Cells
from tensord.spec.tables.columns import TextColumn
from tensord.spec.tables.groups import Groups
from tensord.spec.tables.numbers import Mark

_SUMMARY = re.compile(
    r"(?:grand |sub)?totals?(?: g\w+ral)?:?|sum:?|summe:?|gesamt\w*:?|average:?|mean:?", re.IGNORECASE
)


@dataclass
class Table:
    data: Array  # (rows, scanned columns): int64 if every number is written as one, else float64; masked if it has gaps
    scanned: list[str]
    is_integer: Array  # for each scanned column, whether it holds only integers that fit int64
    other_columns: dict[str, list[str]]
    date: str | None  # the one of the others that dates each row
    reasons: dict[str, str]  # why each of the others was left out
    notes: list[str]
    groups: Groups | None = None

    def report(self, op: str | None, arguments: Mapping[str, Any], result_notes: Sequence[str] = ()) -> dict[str, Any]:
        """Describe what was read, and warn if `op` is a scan for which the rows are in the wrong order."""
        is_scan = op is not None and "reverse" in OPS[op].parameters
        is_down_rows = is_scan and arguments.get("dim", 0) % 2 == 0
        warnings = [self._order_of_dates(arguments.get("reverse", False))] if is_down_rows else []
        report = {"columns": self.scanned, "left_out": self.reasons, "notes": [*result_notes, *self.notes]}
        if self.groups:
            report["by"] = self.groups.columns
            warnings.append(self.groups.lookalikes())
        return {**report, "warnings": list(filter(None, warnings))}

    def describe_dates(self) -> dict[str, Any] | None:
        if not self.date:
            return None
        cells = self.other_columns[self.date]
        return {"column": self.date, "newest_first": dates.run_newest_first(cells), "cells": cells}

    def _order_of_dates(self, reverse: bool) -> str | None:
        if not self.date:
            return None
        cells, subject = self.other_columns[self.date], f"the dates in {show(self.date)} run newest first"
        if self.groups:
            back, forward = self.groups.running_back(cells)
            if forward:
                return f"{subject} for {show(back)}, but oldest first for {show(forward)}; sort the rows by date"
            if reverse or not back:
                return None
        elif reverse or not dates.run_newest_first(cells):
            return None
        return f"{subject}, so the scan goes back in time; use --reverse to go from the oldest"


def make_table(
    cells: Cells,
    wanted: Sequence[str] | None = None,
    decimal: str | None = None,
    by: Sequence[str] | None = None,
    dtype: str | None = None,
) -> Table:
    """The columns in `by` group the rows, and stay the text that they are.

    `dtype` names what the caller will cast the numbers to. If that is floating, large integers may be rounded.
    """
    if decimal not in (None, ".", ","):
        raise InvalidArgumentError(f"the decimal mark is . or , and not {show(decimal)}")
    asked: Mark | None = None if decimal is None else "." if decimal == "." else ","
    if not cells.names:
        raise MalformedDataError("the table is empty")
    if not cells.row_numbers:
        raise MalformedDataError(f"the table has a header, {show(cells.names)}, but no rows")
    names = _distinct_names(cells.names)
    columns = {
        name: TextColumn(name, column, cells, is_typed=j in cells.typed_columns)
        for j, (name, column) in enumerate(zip(names, cells.columns, strict=True))
    }
    reasons = {name: reason for name, column in columns.items() if (reason := column.not_numeric_because())}
    if not cells.names[0] and any(cells.names):
        reasons.setdefault(names[0], "row names")
    dated = [name for name, reason in reasons.items() if reason == "dates"]
    grouping = [] if by is None else _find(by, names)
    reasons |= dict.fromkeys(grouping, "names the groups")
    # Where no column labels the rows, an empty one is a row of gaps, and keeps its place. Elsewhere it is a spacer.
    if cells.empty_rows and set(reasons.values()) <= {"empty"}:
        return make_table(cells.with_empty_rows(), wanted, decimal, by, dtype)
    shown = {mark for name, column in columns.items() if name not in reasons for mark in column.marks}
    scanned = [name for name in names if name not in reasons] if wanted is None else _find(wanted, names)
    if both := next((name for name in grouping if name in scanned), None):
        raise InvalidArgumentError(f"{show(both)} names the groups, so it cannot be scanned; take it out of --columns")
    if not scanned:
        found = ", ".join(f"{show(name)} ({reason})" for name, reason in list(reasons.items())[:10])
        raise MalformedDataError(f"the table has no numeric column; it has {found}")

    chosen = set(scanned)
    beside = {name: column for name, column in columns.items() if name not in chosen}
    dated = [name for name in dated if name in beside]
    date = min(dated, key=lambda name: (name in grouping, dates.is_time_of_day(columns[name].present[0])), default=None)
    _refuse_totals(columns.values(), columns[date] if date else None, cells)
    may_round = dtype in dtypes.BY_NAME and dtypes.is_inexact(dtypes.from_name(dtype))
    data, is_integer = _tensor({columns[name]: columns[name].texts(asked, shown) for name in scanned}, may_round)
    if any(columns[name].has_gaps for name in scanned):
        data = _with_gaps(data, [columns[name] for name in scanned], cells)
    others = {name: c.cells if name in reasons else c.respelled(asked, shown) for name, c in beside.items()}
    left_out = {name: reasons.get(name, "not asked for") for name in others}
    groups = Groups([columns[name] for name in grouping]) if grouping else None
    return Table(data, scanned, is_integer, others, date, left_out, cells.notes, groups)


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


def _refuse_totals(columns: Iterable[TextColumn], date: TextColumn | None, cells: Cells) -> None:
    reason, last = (
        "looks like a row of totals, which would be scanned as data; remove that row",
        len(cells.row_numbers) - 1,
    )
    for column in columns:
        if _SUMMARY.fullmatch(cell := column.cells[last]) and column.cells.count(cell) == 1:
            column.refuse(cell, reason)
    if date is not None and (date.has_gaps or not date.is_plain):
        is_dated = numbers.is_number if date.is_plain else dates.looks_like_date
        undated = [row for row, cell in enumerate(date.cells) if not is_dated(cell)]
        is_marked = date.cells[last] and numbers.is_missing(date.cells[last])  # nobody writes NA beside a total
        if undated and undated[-1] == last and len(undated) <= 3 and not is_marked:
            date.refuse(date.cells[last], f"is no date, so this {reason}", last)
        if undated:
            place = f"{cells.row_unit} {cells.row_numbers[undated[0]]}"
            cells.note(f"{len(undated)} rows have no date, the first on {place}; they are scanned like the others")


def _with_gaps(data: Array, columns: Sequence[TextColumn], cells: Cells) -> Array:
    """The note names the marks, since one such as a dash may have been meant as zero."""
    mask = np.zeros(data.shape, bool)
    marks: dict[str, None] = {}
    for j, column in enumerate(columns):
        if column.has_gaps:
            mask[:, j] = list(map(numbers.is_missing, column.cells))
            marks |= dict.fromkeys(itertools.compress(column.cells, mask[:, j].tolist()))
    if data.dtype == np.float64:
        data[mask] = np.nan
    row, j = divmod(int(mask.argmax()), len(columns))
    written = ", ".join(show(mark) if mark else "empty" for mark in list(marks)[:5])
    first = f"{cells.row_unit} {cells.row_numbers[row]}, column {show(columns[j].name)}"
    cells.notes.append(f"read {mask.sum()} of {mask.size} cells as missing ({written}), the first on {first}")
    return missing.join(data, mask)


def _tensor(texts: dict[TextColumn, list[str]], may_round: bool) -> tuple[Array, Array]:
    """Return the columns side by side, and for each whether it holds only integers that fit int64."""
    arrays = [_numbers(column, plain) for column, plain in texts.items()]
    is_integer = np.array([array.dtype == np.int64 for array in arrays])
    if not (is_integer.all() or may_round):
        is_whole = all(_is_whole(text) for plain in texts.values() for text in plain)
        for (column, plain), array in zip(texts.items(), arrays, strict=True):
            _refuse_rounding(column, plain, array, is_whole)
    return np.stack(arrays, axis=1), is_integer


def _is_whole(text: str) -> bool:
    return text.lstrip("+-").isdigit()


def _integer(text: str) -> int:
    return int(Decimal(text))  # int refuses thousands of digits, even if they are leading zeros


def _large_rows(array: Array) -> list[int]:
    return np.flatnonzero(np.abs(array, dtype=np.float64) >= exact.FLOAT64_INTEGERS).tolist()


def _numbers(column: TextColumn, plain: list[str]) -> Array:
    """Return the column as int64 if that holds it, and else as float64."""
    floats = np.fromiter(map(float, plain), np.float64, len(plain))
    large = _large_rows(floats)
    for row in large:
        if np.isinf(floats[row]) and "inf" not in plain[row].lower():
            column.refuse(column.cells[row], "does not fit float64", row)
    if not all(map(_is_whole, plain)):
        return floats

    large_integers = [_integer(plain[row]) for row in large]
    if not all(-(2**63) <= integer < 2**63 for integer in large_integers):
        return floats
    floats[large] = 0
    integers = floats.astype(np.int64)
    integers[large] = large_integers
    return integers


def _refuse_rounding(column: TextColumn, plain: list[str], array: Array, is_whole_table: bool) -> None:
    remedy = "accept the rounding with --dtype float64, or dtype=float64 over REST"
    for row in _large_rows(array):
        if not _is_whole(plain[row]):
            continue
        integer = _integer(plain[row])
        if is_whole_table and not -(2**63) <= integer < 2**63:
            column.refuse(column.cells[row], f"does not fit int64; leave the column out, or {remedy}", row)
        if not is_whole_table and float(integer) != integer:
            reason = f"would be rounded beside decimal numbers; scan the integer columns by themselves, or {remedy}"
            column.refuse(column.cells[row], reason, row)
