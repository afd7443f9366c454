"""Convert a table's cells to a tensor: choose the columns to scan, and collect notes and warnings for the user."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow.compute as pc

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, show
from tensord.spec.ops import OPS
from tensord.spec.tables import arrays, dates
from tensord.spec.tables.cells import Cells
from tensord.spec.tables.columns import Column, Numbers, TextColumn, make_column
from tensord.spec.tables.groups import Groups
from tensord.spec.tables.labels import Labels
from tensord.spec.tables.numbers import Mark
from tensord.spec.tables.options import Budget, TableOptions, runs_along_rows

_TOTALS_LABEL = re.compile(
    r"(?:grand |sub)?totals?(?: g\w+ral)?:?|sum:?|summe:?|gesamt\w*:?|average:?|mean:?", re.IGNORECASE
)
_TOTALS = "looks like a row of totals, which would be scanned as data; remove that row"


@dataclass
class Table:
    """A table's numeric columns as one array, and its other columns. The op runs on the `scanned` columns."""

    data: Array  # (rows, scanned columns); int64 or float32 if every column is, else float64; may be masked
    scanned: list[str]
    is_integer: Array  # for each scanned column, whether it holds only integers that fit int64
    is_float32: Array  # for each scanned column, whether it is float32 in the file, and no other dtype was asked for
    other_columns: dict[str, Labels]
    date: str | None  # the name of the other column that has each row's date
    reasons: dict[str, str]  # why each of the other columns was left out
    notes: list[str]
    groups: Groups | None
    details: dict[str, Any]  # as in `Cells`
    has_header: bool  # if not, the columns' names are made up from their positions

    def report(self, op: str | None, arguments: Mapping[str, Any], result_notes: Sequence[str] = ()) -> dict[str, Any]:
        """Describe what was read, and warn if `op` depends on the order of the rows and that order is wrong."""
        warnings, order_note = [], None
        if op is not None and runs_along_rows(OPS[op]) and arguments.get("dim", 0) % 2 == 0:
            warnings.append(self._date_order_warning(arguments.get("reverse", False), "reverse" in OPS[op].parameters))
            order_note = self._unordered_dates_note()
        report = {
            "columns": self.scanned,
            "left_out": self.reasons,
            "notes": [*result_notes, *self.notes, *filter(None, [order_note])],
            **self.details,
        }
        if self.groups is not None:
            report["by"] = self.groups.columns
            warnings.append(self.groups.similar_labels_warning())
        return {**report, "warnings": list(filter(None, warnings))}

    def to_float64(self) -> None:
        """Cast the numbers, where the user asks for that and no op's `dtype` argument does it."""
        self.data, self.is_integer = self.data.astype(np.float64, copy=False), np.zeros_like(self.is_integer)

    def result_column(self, op: str, dim: int, output: Array, position: int) -> Array:
        """Return one column of an output. One that was widened only because of the other columns is float32 again."""
        column = output[:, position]
        if self.is_float32[position] and column.dtype == np.float64 and dim % 2 == 0 and runs_along_rows(OPS[op]):
            with np.errstate(over="ignore"):
                return column.astype(np.float32)
        return column

    def describe_dates(self) -> dict[str, Any] | None:
        """Return the name, the order and the cells of the date column, or None if there is none."""
        if not self.date:
            return None
        cells = self.other_columns[self.date]
        return {"column": self.date, "newest_first": dates.are_newest_first(cells), "cells": list(cells)}

    def _unordered_dates_note(self) -> str | None:
        if not self.date:
            return None
        cells, subject = self.other_columns[self.date], f"the dates in {show(self.date)} are not in order"
        if self.groups is not None:
            label = self.groups.find_unordered(cells)
            return label and f"{subject} for {show(label)}; sort the rows by date"
        if not dates.are_unordered(cells.take(np.array(dates.rows_to_compare(len(cells))))):
            return None
        return f"{subject}; sort the rows by date or, if they hold several series, name the series' column with --by"

    def _date_order_warning(self, reverse: bool, can_reverse: bool) -> str | None:
        if not self.date:
            return None
        cells, subject = self.other_columns[self.date], f"the dates in {show(self.date)} run newest first"
        if self.groups is not None:
            descending, ascending = self.groups.find_date_orders(cells)
            if ascending:
                orders = f"for {show(descending)}, but oldest first for {show(ascending)}"
                return f"{subject} {orders}; sort the rows by date"
            if reverse or not descending:
                return None
        elif reverse or not dates.are_newest_first(cells):
            return None
        remedy = "use --reverse to go from the oldest" if can_reverse else "sort the rows by date"
        return f"{subject}, so the scan goes back in time; {remedy}"


def make_table(cells: Cells, options: TableOptions, budget: Budget) -> Table:
    """Build a `Table` from the columns that `options` names, or from all numeric ones."""
    if options.decimal not in (None, ".", ","):
        raise InvalidArgumentError(f"the decimal mark is . or , and not {show(options.decimal)}")
    mark, requested = cast(Mark | None, options.decimal), options.columns
    if not cells.names:
        raise MalformedDataError("the table is empty")
    if not len(cells.row_numbers):
        raise MalformedDataError(f"the table has a header, {show(cells.names)}, but no rows")
    names = _distinct_names(cells.names)
    columns = {name: make_column(name, cells, position, budget) for position, name in enumerate(names)}
    reasons = {name: reason for name, column in columns.items() if (reason := column.why_not_numeric())}
    if options.is_appended:
        reasons = {name: reason for name, reason in reasons.items() if reason != "empty"}
    for position, reason in cells.left_out.items():
        if reasons.get(names[position]) != "dates":
            reasons[names[position]] = reason
    if not cells.names[0] and any(cells.names):
        reasons.setdefault(names[0], "row names")
    dated = [name for name, reason in reasons.items() if reason == "dates"]
    grouping = [] if options.by is None else _find_columns(options.by, names)
    reasons |= dict.fromkeys(grouping, "names the groups")
    # If no column labels the rows, an empty row is a row of missing values. Otherwise it is only a spacer.
    if cells.empty_above is not None and set(reasons.values()) <= {"empty"}:
        return make_table(cells.with_empty_rows(), options, budget)

    file_marks = {used for name, column in columns.items() if name not in reasons for used in column.marks}
    has_header, scanned = any(cells.names), [name for name in names if name not in reasons]
    if requested is not None:
        scanned = _find_columns(requested, names)
    elif options.stored_columns and has_header:
        numeric, scanned = scanned, _find_stored_columns(options.stored_columns, names)
        stored = set(scanned)
        for name in numeric:
            if name not in stored and not columns[name].is_missing.all():
                cells.note(f"column {show(name)} is not appended, since the stored tensor lacks it", "such columns")
    if both := next((name for name in grouping if name in scanned), None):
        raise InvalidArgumentError(f"{show(both)} names the groups, so it cannot be scanned; take it out of --columns")
    if not scanned:
        listed = ", ".join(f"{show(name)} ({reason})" for name, reason in list(reasons.items())[:10])
        raise MalformedDataError(f"the table has no numeric column; it has {listed}")

    chosen = set(scanned)
    unscanned = {name: column for name, column in columns.items() if name not in chosen}
    date = min(
        (name for name in dated if name in unscanned),
        key=lambda name: (name in grouping, dates.is_time_of_day(columns[name].sample[0])),
        default=None,
    )
    _reject_totals(columns.values())
    if date is not None:
        _check_dates(columns[date], cells)
    may_round = options.dtype in dtypes.BY_NAME and dtypes.is_inexact(dtypes.from_name(options.dtype))
    converted = {columns[name]: columns[name].to_numbers(mark, file_marks) for name in scanned}
    data, is_integer = _stack(converted, may_round)
    is_float32 = np.array([options.dtype is None and c.values.dtype == np.float32 for c in converted.values()])
    data = _mask_missing(data, [columns[name] for name in scanned], cells)
    others = {
        name: column.to_labels("dates" if name in dated else reasons.get(name), mark, file_marks)
        for name, column in unscanned.items()
    }
    left_out = {name: reasons.get(name, "not asked for") for name in others}
    groups = _group([columns[name] for name in grouping], cells) if grouping else None
    return Table(
        data, scanned, is_integer, is_float32, others, date, left_out, cells.notes, groups, cells.details, has_header
    )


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


def _find_stored_columns(stored: Sequence[str], names: list[str]) -> list[str]:
    try:
        return _find_columns(stored, names)
    except InvalidArgumentError as error:
        listed = ", ".join(map(show, stored[:20])) + ", ..." * (len(stored) > 20)
        raise InvalidArgumentError(
            f"the tensor was stored from the columns {listed} (to append others in their place, name them with "
            f"columns=), but {error.detail}"
        ) from None


def _reject_totals(columns: Iterable[Column]) -> None:
    """Raise an error if the last row has a label such as "Total", which no other row has."""
    for column in columns:
        if isinstance(column, TextColumn) and _TOTALS_LABEL.fullmatch(cell := column.cells[-1]):
            is_same = arrays.to_numpy(pc.equal(column.cells.texts, arrays.scalar(cell)), bool)
            if np.count_nonzero(is_same) == 1:
                column.reject(len(is_same) - 1, _TOTALS)


def _check_dates(date: Column, cells: Cells) -> None:
    """Add a note if some rows have no date, or raise an error if that makes the last one look like a row of totals."""
    if not len(undated := np.flatnonzero(date.find_undated())):
        return
    last = len(cells.row_numbers) - 1
    # Nobody writes NA beside a total, and a null is such a marker too.
    is_marked = date.is_missing[last] and (cells.has_nulls or date.cells[last])
    if undated[-1] == last and len(undated) <= 3 and not is_marked:
        date.reject(last, f"is no date, so this {_TOTALS}")
    first = cells.place(undated[0])
    if len(undated) == 1:
        cells.note(f"1 row has no date, on {first}; it is scanned like the others")
    else:
        cells.note(f"{len(undated)} rows have no date, the first on {first}; they are scanned like the others")


def _group(columns: Sequence[Column], cells: Cells) -> Groups:
    groups = Groups(columns)
    if count := np.count_nonzero(groups.is_missing):
        # The cell may have meant "as above", as under a spreadsheet's merged cells.
        first = cells.place(int(groups.is_missing.argmax()))
        if count == 1:
            cells.note(f"1 row names no group, on {first}; its results are missing")
        else:
            cells.note(f"{count} rows name no group, the first on {first}; their results are missing")
    return groups


def _mask_missing(data: Array, columns: Sequence[Column], cells: Cells) -> Array:
    """Mask the missing cells, and add a note that lists their markers, since a dash may have been meant as zero."""
    if not (incomplete := [column for column in columns if column.is_missing.any()]):
        return data
    mask = np.stack([column.is_missing for column in columns], axis=1)
    if data.dtype.kind == "f":
        data[mask] = np.nan

    markers = dict.fromkeys(marker for column in incomplete for marker in column.missing_markers())
    empty = "null" if cells.has_schema else "empty"
    written = ", ".join(show(marker) if marker else empty for marker in list(markers)[:5])
    row, j = divmod(int(mask.argmax()), len(columns))
    first = f"{cells.place(row)}, column {show(columns[j].name)}"
    count = np.count_nonzero(mask)
    where = f"on {first}" if count == 1 else f"the first on {first}"
    cells.note(f"read {count} of {mask.size} cell{'s' * (mask.size > 1)} as missing ({written}), {where}")
    return missing.join(data, mask)


def _stack(columns: dict[Column, Numbers], may_round: bool) -> tuple[Array, Array]:
    """Return the columns side by side, and for each whether it holds only integers that fit int64."""
    is_integer = np.array([numbers.values.dtype == np.int64 for numbers in columns.values()])
    if not (is_integer.all() or may_round):
        remedy = "accept the rounding with --dtype float64, or dtype=float64 over REST"
        is_whole = all(numbers.is_whole for numbers in columns.values())
        for column, numbers in columns.items():
            if is_whole and numbers.huge_row is not None:
                column.reject(numbers.huge_row, f"does not fit int64; leave the column out, or {remedy}")
            if not is_whole and numbers.rounded_row is not None:
                reason = f"would be rounded beside decimal numbers; scan the integer columns by themselves, or {remedy}"
                column.reject(numbers.rounded_row, reason)
    return np.stack([numbers.values for numbers in columns.values()], axis=1), is_integer
