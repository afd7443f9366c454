"""Read one sheet of an Excel workbook with calamine."""

import contextlib
import io
import itertools
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any
from xml.parsers.expat import ExpatError

import numpy as np
from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from tensord.spec.errors import (
    InvalidArgumentError,
    MalformedDataError,
    TensordError,
    TooLargeError,
    prefix_error,
    show,
)
from tensord.spec.tables import arrays
from tensord.spec.tables.cells import Cells
from tensord.spec.tables.options import Budget, TableOptions
from tensord.spec.tables.readers.layout import Grid, read_body, read_head
from tensord.spec.tables.readers.rows import SAMPLE_CELLS, SAMPLE_ROWS, Row
from tensord.spec.tables.readers.values import BATCH_CELLS, ColumnBuilder
from tensord.spec.tables.readers.xlsx_sizes import Archive

_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, LookupError, ValueError)


@contextlib.contextmanager
def open_sheet(data: bytes | memoryview, options: TableOptions, budget: Budget) -> Iterator[Cells]:
    """Read the sheet that `options` names, or else the first visible one that has cells.

    An error about the sheet, here or in the block, gets the names of the sheets, so that a caller can offer another.
    """
    budget.reserve(2 * len(data))
    with _reading():
        archive = Archive(content := bytes(data), budget)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    visible = [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
    name = None
    try:
        with _reading():
            names = [sheet.name for sheet in worksheets]
            for name in visible if options.sheet is None else [_find_sheet(options.sheet, names)]:
                if archive.reserve_sheet(name):
                    break
            else:
                raise MalformedDataError("the table is empty")
            grid = _read_grid(workbook.get_sheet_by_name(name, load_merged_cells=True))

        table, first_line = read_head(_sample(grid, options.skip or 0), options, None)
        table.details = {"sheet": name, "sheets": visible}
        if options.sheet is None and (others := [other for other in visible if other != name]):
            table.notes.insert(0, f"read the sheet {show(name)}; --sheet chooses another: {_list(others)}")
        read_body(table, _rows_from(grid, first_line), options)
        yield table
    except TensordError as error:
        if name is not None and len(visible) > 1 and isinstance(error, MalformedDataError | TooLargeError):
            error = prefix_error(error, f"sheet {show(name)} (--sheet chooses from {_list(visible)})")
        raise error.with_fields(sheet=name, sheets=visible) from None


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except TensordError:
        raise
    except (*_ARCHIVE_ERRORS, CalamineError, ExpatError, OverflowError) as error:
        raise MalformedDataError(
            f"not a valid xlsx file: {str(error)[:200]}; save it as an Excel workbook without a password"
        ) from None


def _find_sheet(requested: str, names: list[str]) -> str:
    matches = [name for name in names if name.strip().casefold() == requested.strip().casefold()]
    if not matches:
        raise InvalidArgumentError(f"the workbook has no sheet {show(requested)}; it has {_list(names)}")
    return requested if requested in matches else matches[0]


def _list(names: list[str]) -> str:
    return ", ".join(map(show, names[:20]))


def _read_grid(sheet: Any) -> Grid:
    if sheet.start is None:
        raise MalformedDataError("the table is empty")
    top, width, height = sheet.start[0], sheet.width, sheet.height
    builders = [ColumnBuilder(_to_text) for _ in range(width)]
    rows = iter(_with_merged_labels(sheet))
    while batch := list(itertools.islice(rows, BATCH_CELLS // width + 1)):
        for builder, values in zip(builders, zip(*batch, strict=True), strict=True):
            builder.extend(values)
    columns, is_number = zip(*[builder.finish() for builder in builders], strict=True)
    lines, zeros = np.arange(height) + top + 1, np.zeros(height, np.int64)
    return Grid(list(columns), lines, zeros, zeros + width, zeros.astype(bool), None, dict(enumerate(is_number)))


def _with_merged_labels(sheet: Any) -> list[list[Any]]:
    """Return the rows, with a label that is merged down a column in each of them. A number must count only once."""
    rows: list[list[Any]] = sheet.to_python(preserve_errors=True)
    top, left = sheet.start
    for (first, column), (last, last_column) in sheet.merged_cell_ranges:
        if column == last_column and 0 <= first - top < len(rows) and 0 <= column - left < sheet.width:
            label = rows[first - top][column - left]
            for row in range(first - top + 1, min(last - top + 1, len(rows))):
                if label == "" or isinstance(label, int | float) or rows[row][column - left] != "":
                    break
                rows[row][column - left] = label
    return rows


def _to_text(value: Any) -> str:
    if isinstance(value, float):  # A workbook stores every number as a float.
        return str(int(value)) if value.is_integer() and abs(value) <= 2**53 else repr(value)
    if isinstance(value, bool):
        return str(value).upper()
    return value.value if isinstance(value, CellError) else str(value).strip()


def _sample(grid: Grid, skip: int) -> list[Row]:
    is_filled = np.zeros(len(grid.lines), bool)
    for column in grid.columns:
        is_filled |= arrays.lengths(column) > 0
    rows = np.flatnonzero(is_filled & (grid.lines > skip))[: min(SAMPLE_ROWS, SAMPLE_CELLS // len(grid.columns))]
    cells = zip(*[arrays.take(column, rows).to_pylist() for column in grid.columns], strict=True)
    return [
        Row(line, line, list(texts), row > 0 and not is_filled[row - 1], "row")
        for row, line, texts in zip(rows.tolist(), grid.lines[rows].tolist(), cells, strict=True)
    ]


def _rows_from(grid: Grid, line: int) -> Grid:
    rows = slice(line - int(grid.lines[0]), None)
    stored_numbers = {j: flags[rows] for j, flags in grid.stored_numbers.items()}
    per_row = (values[rows] for values in (grid.lines, grid.blank_above, grid.widths, grid.has_extra))
    lines, blank_above, widths, has_extra = per_row
    return Grid([column[rows] for column in grid.columns], lines, blank_above, widths, has_extra, None, stored_numbers)
