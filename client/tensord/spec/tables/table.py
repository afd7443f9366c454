"""Convert a table's cells to a tensor: choose the columns to scan, and collect notes and warnings for the user."""

import csv
import difflib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, cast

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

_TOTALS_LABEL = re.compile(
    r"(?:grand |sub)?totals?(?: g\w+ral)?:?|sum:?|summe:?|gesamt\w*:?|average:?|mean:?", re.IGNORECASE
)


@dataclass
class Table:
    """A table's numeric columns as one array, with its other columns as text. The op runs on the `scanned` columns."""

    data: Array  # (rows, scanned columns); int64 if every number is written as an integer, else float64; may be masked
    scanned: list[str]
    is_integer: Array  # for each scanned column, whether it holds only integers that fit int64
    other_columns: dict[str, list[str]]
    date: str | None  # the name of the other column that has each row's date
    reasons: dict[str, str]  # why each of the other columns was left out
    notes: list[str]
    groups: Groups | None = None

    def report(self, op: str | None, arguments: Mapping[str, Any], result_notes: Sequence[str] = ()) -> dict[str, Any]:
        """Describe what was read, and warn if `op` is a scan for which the rows are in the wrong order."""
        is_scan = op is not None and "reverse" in OPS[op].parameters
        is_down_rows = is_scan and arguments.get("dim", 0) % 2 == 0
        warnings = [self._date_order_warning(arguments.get("reverse", False))] if is_down_rows else []
        report = {"columns": self.scanned, "left_out": self.reasons, "notes": [*result_notes, *self.notes]}
        if self.groups:
            report["by"] = self.groups.columns
            warnings.append(self.groups.similar_labels_warning())
        return {**report, "warnings": list(filter(None, warnings))}

    def describe_dates(self) -> dict[str, Any] | None:
        """Return the name, the order and the cells of the date column, or None if there is none."""
        if not self.date:
            return None
        cells = self.other_columns[self.date]
        return {"column": self.date, "newest_first": dates.are_newest_first(cells), "cells": cells}

    def _date_order_warning(self, reverse: bool) -> str | None:
        if not self.date:
            return None
        cells, subject = self.other_columns[self.date], f"the dates in {show(self.date)} run newest first"
        if self.groups:
            descending, ascending = self.groups.find_date_orders(cells)
            if ascending:
                orders = f"for {show(descending)}, but oldest first for {show(ascending)}"
                return f"{subject} {orders}; sort the rows by date"
            if reverse or not descending:
                return None
        elif reverse or not dates.are_newest_first(cells):
            return None
        return f"{subject}, so the scan goes back in time; use --reverse to go from the oldest"


def make_table(
    cells: Cells,
    requested: Sequence[str] | None = None,
    decimal: str | None = None,
    by: Sequence[str] | None = None,
    dtype: str | None = None,
) -> Table:
    """Build a `Table` from the `requested` columns, or from all numeric ones. The columns in `by` group the rows.

    `decimal` is the decimal mark, if the user gave one. `dtype` names what the caller will cast the numbers to. If that
    is floating, large integers may be rounded.
    """
    if decimal not in (None, ".", ","):
        raise InvalidArgumentError(f"the decimal mark is . or , and not {show(decimal)}")
    mark = cast(Mark | None, decimal)
    if not cells.names:
        raise MalformedDataError("the table is empty")
    if not cells.row_numbers:
        raise MalformedDataError(f"the table has a header, {show(cells.names)}, but no rows")
    names = _distinct_names(cells.names)
    columns = {
        name: TextColumn(name, column, cells, is_typed=j in cells.typed_columns)
        for j, (name, column) in enumerate(zip(names, cells.columns, strict=True))
    }
    reasons = {name: reason for name, column in columns.items() if (reason := column.why_not_numeric())}
    if not cells.names[0] and any(cells.names):
        reasons.setdefault(names[0], "row names")
    dated = [name for name, reason in reasons.items() if reason == "dates"]
    grouping = [] if by is None else _find_columns(by, names)
    reasons |= dict.fromkeys(grouping, "names the groups")
    # If no column labels the rows, an empty row is a row of missing values. Otherwise it is only a spacer.
    if cells.empty_rows and set(reasons.values()) <= {"empty"}:
        return make_table(cells.with_empty_rows(), requested, decimal, by, dtype)
    file_marks = {used for name, column in columns.items() if name not in reasons for used in column.marks}
    scanned = [name for name in names if name not in reasons] if requested is None else _find_columns(requested, names)
    if both := next((name for name in grouping if name in scanned), None):
        raise InvalidArgumentError(f"{show(both)} names the groups, so it cannot be scanned; take it out of --columns")
    if not scanned:
        listed = ", ".join(f"{show(name)} ({reason})" for name, reason in list(reasons.items())[:10])
        raise MalformedDataError(f"the table has no numeric column; it has {listed}")

    chosen = set(scanned)
    unscanned = {name: column for name, column in columns.items() if name not in chosen}
    dated = [name for name in dated if name in unscanned]
    date = min(dated, key=lambda name: (name in grouping, dates.is_time_of_day(columns[name].present[0])), default=None)
    _reject_totals(columns.values(), columns[date] if date else None, cells)
    may_round = dtype in dtypes.BY_NAME and dtypes.is_inexact(dtypes.from_name(dtype))
    texts = {columns[name]: columns[name].number_texts(mark, file_marks) for name in scanned}
    data, is_integer = _to_array(texts, may_round)
    if any(columns[name].has_missing for name in scanned):
        data = _mask_missing(data, [columns[name] for name in scanned], cells)
    others = {
        name: c.cells if name in reasons else c.normalized_cells(mark, file_marks) for name, c in unscanned.items()
    }
    left_out = {name: reasons.get(name, "not asked for") for name in others}
    groups = Groups([columns[name] for name in grouping]) if grouping else None
    return Table(data, scanned, is_integer, others, date, left_out, cells.notes, groups)


def split_names(text: str) -> list[str]:
    """Split a comma-separated list of column names. A name that contains a comma must be quoted."""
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


def _find_columns(requested: Sequence[str], names: list[str]) -> list[str]:
    """Return the table's names for the requested columns. An exact match wins over one that ignores case."""
    known = {name.casefold(): name for name in reversed(names)} | {name: name for name in names}
    matches: dict[str, None] = {}
    for query in (" ".join(name.split()) for name in requested):
        if (name := known.get(query) or known.get(query.casefold())) is None:
            near = difflib.get_close_matches(query[:100], names[:1000], n=1)
            advice = f"did you mean {show(near[0])}?" if near else f"it has {', '.join(map(show, names[:20]))}"
            raise InvalidArgumentError(f"the table has no column {show(query)}; {advice}")
        matches[name] = None
    if not matches:
        raise InvalidArgumentError("the list of columns is empty")
    return list(matches)


def _reject_totals(columns: Iterable[TextColumn], date: TextColumn | None, cells: Cells) -> None:
    """Raise an error if the last row looks like a row of totals, and add a note if some rows have no date."""
    reason, last = (
        "looks like a row of totals, which would be scanned as data; remove that row",
        len(cells.row_numbers) - 1,
    )
    for column in columns:
        if _TOTALS_LABEL.fullmatch(cell := column.cells[last]) and column.cells.count(cell) == 1:
            column.reject(cell, reason)
    if date is not None and (date.has_missing or not date.is_plain):
        is_dated = numbers.is_number if date.is_plain else dates.looks_like_date
        undated = [row for row, cell in enumerate(date.cells) if not is_dated(cell)]
        is_marked = date.cells[last] and numbers.is_missing(date.cells[last])  # nobody writes NA beside a total
        if undated and undated[-1] == last and len(undated) <= 3 and not is_marked:
            date.reject(date.cells[last], f"is no date, so this {reason}", last)
        if undated:
            location = f"{cells.row_unit} {cells.row_numbers[undated[0]]}"
            cells.note(f"{len(undated)} rows have no date, the first on {location}; they are scanned like the others")


def _mask_missing(data: Array, columns: Sequence[TextColumn], cells: Cells) -> Array:
    """Mask the missing cells, and add a note that lists their markers, since a dash may have been meant as zero."""
    mask = np.zeros(data.shape, bool)
    markers: dict[str, None] = {}
    for j, column in enumerate(columns):
        if column.has_missing:
            mask[:, j] = list(map(numbers.is_missing, column.cells))
            markers |= dict.fromkeys(itertools.compress(column.cells, mask[:, j].tolist()))
    if data.dtype == np.float64:
        data[mask] = np.nan
    row, j = divmod(int(mask.argmax()), len(columns))
    written = ", ".join(show(marker) if marker else "empty" for marker in list(markers)[:5])
    first = f"{cells.row_unit} {cells.row_numbers[row]}, column {show(columns[j].name)}"
    cells.notes.append(f"read {mask.sum()} of {mask.size} cells as missing ({written}), the first on {first}")
    return missing.join(data, mask)


def _to_array(texts: dict[TextColumn, list[str]], may_round: bool) -> tuple[Array, Array]:
    """Return the columns side by side, and for each whether it holds only integers that fit int64."""
    arrays = [_column_to_array(column, plain) for column, plain in texts.items()]
    is_integer = np.array([array.dtype == np.int64 for array in arrays])
    if not (is_integer.all() or may_round):
        is_whole = all(_is_whole(text) for plain in texts.values() for text in plain)
        for (column, plain), array in zip(texts.items(), arrays, strict=True):
            _reject_rounding(column, plain, array, is_whole)
    return np.stack(arrays, axis=1), is_integer


def _is_whole(text: str) -> bool:
    return text.lstrip("+-").isdigit()


def _integer(text: str) -> int:
    return int(Decimal(text))  # int refuses thousands of digits, even if they are leading zeros


def _large_rows(array: Array) -> list[int]:
    return np.flatnonzero(np.abs(array, dtype=np.float64) >= exact.FLOAT64_INTEGERS).tolist()


def _column_to_array(column: TextColumn, plain: list[str]) -> Array:
    """Return the column as int64 if that holds it, and else as float64."""
    floats = np.fromiter(map(float, plain), np.float64, len(plain))
    large = _large_rows(floats)
    for row in large:
        if np.isinf(floats[row]) and "inf" not in plain[row].lower():
            column.reject(column.cells[row], "does not fit float64", row)
    if not all(map(_is_whole, plain)):
        return floats

    large_integers = [_integer(plain[row]) for row in large]
    if not all(-(2**63) <= integer < 2**63 for integer in large_integers):
        return floats
    floats[large] = 0
    integers = floats.astype(np.int64)
    integers[large] = large_integers
    return integers


def _reject_rounding(column: TextColumn, plain: list[str], array: Array, is_whole_table: bool) -> None:
    remedy = "accept the rounding with --dtype float64, or dtype=float64 over REST"
    for row in _large_rows(array):
        if not _is_whole(plain[row]):
            continue
        integer = _integer(plain[row])
        if is_whole_table and not -(2**63) <= integer < 2**63:
            column.reject(column.cells[row], f"does not fit int64; leave the column out, or {remedy}", row)
        if not is_whole_table and float(integer) != integer:
            reason = f"would be rounded beside decimal numbers; scan the integer columns by themselves, or {remedy}"
            column.reject(column.cells[row], reason, row)
