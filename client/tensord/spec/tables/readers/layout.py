"""Find the table in a CSV file or a sheet, leaving out the titles, comments, empty rows and footers around it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from tensord.spec.dtypes import Array
from tensord.spec.errors import MalformedDataError, format_count, show
from tensord.spec.tables import arrays
from tensord.spec.tables.arrays import ArrowArray
from tensord.spec.tables.cells import MAX_NOTES_PER_KIND, Cells
from tensord.spec.tables.options import TableOptions
from tensord.spec.tables.readers.header import find_start, is_header
from tensord.spec.tables.readers.rows import Row, is_text

_COMMENT = r"^#(?: +[^\d\s]|#|$)"  # This does not match values such as #1001 or #DIV/0!


@dataclass
class Grid:
    """The rows below a header, cut or padded to the header's width. Blank lines are not among them."""

    columns: list[ArrowArray]  # text without surrounding spaces
    lines: Array  # each row's first line
    blank_above: Array  # the number of blank lines just above each row
    widths: Array  # the number of cells that each row has in the file
    has_extra: Array  # whether a row has text beyond the header's width
    is_quoted: Array | None = None  # in a file of one column, whether a row is in quotes, and so counts even if empty
    stored_numbers: dict[int, Array] = field(default_factory=dict)  # as in `Cells`


def read_head(sample: Sequence[Row], options: TableOptions, delimiter: str | None) -> tuple[Cells, int]:
    """Find the header among a file's first rows. Return the table without its rows, and the line where they start."""
    if not sample:
        raise MalformedDataError("the table is empty")
    start = find_start(sample) if options.skip is None else 0
    first, *below = sample[start:]
    has_header = is_header(first, below) if options.header is None else options.header

    names = _column_names(first, below, delimiter) if has_header else [""] * len(first.cells)
    table = Cells(names, [], np.zeros(0, np.int64), delimiter, first.unit)
    if start:
        table.note(f"skipped what is above {first.place}, from {show(next(filter(None, sample[0].cells), ''))} on")
    if not has_header and options.header is None:
        table.note(f"{first.place} is read as data, not as a header")
    return table, first.last_line + 1 if has_header else first.line


def _column_names(header: Row, below: list[Row], delimiter: str | None) -> list[str]:
    names = list(header.cells)
    if re.match(_COMMENT, names[0]) and not names[0].startswith("# of "):
        names[0] = names[0].lstrip("# ")
    is_one_short = all(len(row.cells) == len(names) + 1 for row in below)
    has_row_names = is_one_short and 2 * sum(bool(row.cells[-1]) for row in below) > len(below)
    # R writes no header for its row names. In a comma-separated file, an extra cell is more likely a decimal comma.
    return ["", *names] if has_row_names and delimiter != "," else names


def read_body(table: Cells, grid: Grid, options: TableOptions) -> None:
    """Fill the table's columns from the rows below its header."""
    width = len(table.names)
    has_later_cells = grid.has_extra.copy()
    for column in grid.columns[1:]:
        has_later_cells |= arrays.lengths(column) > 0
    is_filled = has_later_cells | (arrays.lengths(grid.columns[0]) > 0)
    if grid.is_quoted is not None:
        is_filled |= grid.is_quoted
    follows_empty_row = grid.blank_above > 0
    follows_empty_row[1:] |= ~is_filled[:-1]

    is_data = is_filled & ~_find_comments(table, grid, has_later_cells)
    spaced_rows = _count_double_spaced(follows_empty_row[is_data])
    footer = _find_footer(table, grid, is_data, has_later_cells, follows_empty_row, spaced_rows) if width > 1 else None
    if footer is not None:
        is_data[footer:] = False
    _check_widths(table, grid, is_data)

    table.row_numbers = grid.lines if is_data.all() else grid.lines[is_data]
    if (follows_empty_row & is_data).any():
        empty_above = _count_empty_above(grid, is_filled, width)[is_data]
        empty_above[0] *= any(table.names)  # Without a header, the table starts at its first value.
        if width == 1 and spaced_rows == len(empty_above) and np.count_nonzero(empty_above) > 1:
            table.note("every row follows an empty line, so those are skipped, and not read as missing values")
        elif empty_above.any():
            table.empty_above = empty_above
    if footer is not None:
        text = grid.columns[0][footer].as_py()
        table.note(f"skipped the text from {table.row_unit} {grid.lines[footer]} on, {show(text)}")

    columns = [arrays.keep(column, is_data) for column in grid.columns]
    # A trailing delimiter makes no column, but in appended rows without a header it may stand for a missing value.
    keeps_all = options.is_appended and not any(table.names)
    kept = [j for j, name in enumerate(table.names) if keeps_all or name or arrays.text_bytes(columns[j])[1].size]
    table.names, table.columns = [table.names[j] for j in kept], [columns[j] for j in kept]
    table.stored_numbers = {k: grid.stored_numbers[j][is_data] for k, j in enumerate(kept) if j in grid.stored_numbers}


def reject_width(table: Cells, line: int, width: int) -> NoReturn:
    cells, columns = format_count(width, "cell"), format_count(len(table.names), "column")
    raise MalformedDataError(
        f"line {line} has {cells}, but the table has {columns}; put quotes around "
        f"a cell that holds {table.delimiter!r}, or say with --skip how many lines are above the table"
    )


def _find_comments(table: Cells, grid: Grid, has_later_cells: Array) -> Array:
    first = grid.columns[0]
    if not arrays.contains(first, b"#"):
        return np.zeros(len(first), bool)
    is_comment: Array = arrays.matches(first, _COMMENT) & ((grid.widths != len(table.names)) | ~has_later_cells)
    if table.delimiter == " ":
        is_comment |= arrays.matches(first, "^#(?: |$)")
    for line in grid.lines[is_comment][: MAX_NOTES_PER_KIND + 1]:
        table.note(f"skipped the comment on {table.row_unit} {line}", "comments")
    return is_comment


def _count_double_spaced(follows_empty_row: Array) -> int:
    """Return the number of rows at the start of the table that have empty rows between them."""
    return len(follows_empty_row) if follows_empty_row[1:].all() else 1 + int(follows_empty_row[1:].argmin())


def _find_footer(
    table: Cells, grid: Grid, is_data: Array, has_later_cells: Array, follows_empty_row: Array, spaced_rows: int
) -> int | None:
    """Return the row where a footer starts: text in the first cell alone, on a short line or below an empty row."""
    is_alone = is_data & ~has_later_cells
    if not is_alone.any():
        return None
    rows_above = np.cumsum(is_data) - is_data
    is_set_apart = follows_empty_row & ~((rows_above > 1) & (rows_above <= spaced_rows))
    candidates = np.flatnonzero(is_alone & (is_set_apart | (grid.widths == 1))).tolist()
    first = grid.columns[0]
    if (footer := next((row for row in candidates if is_text(first[row].as_py())), None)) is None:
        return None

    rest = footer + np.flatnonzero(is_data[footer:])
    if has_later_cells[rest].any() or not all(is_text(first[row].as_py()) for row in rest.tolist()):
        place, text = f"{table.row_unit} {grid.lines[footer]}", first[footer].as_py()
        raise MalformedDataError(f"{place}, {show(text)}, interrupts the table; remove it")
    return int(footer)


def _check_widths(table: Cells, grid: Grid, is_data: Array) -> None:
    """Raise an error if a row has too many cells, and add a note if one has too few."""
    if (is_long := grid.has_extra & is_data).any():
        reject_width(table, grid.lines[is_long.argmax()], grid.widths[is_long.argmax()])
    named = max((j + 1 for j, name in enumerate(table.names) if name), default=0)
    if (is_short := (grid.widths < named) & is_data).any():
        line, width = grid.lines[is_short.argmax()], grid.widths[is_short.argmax()]
        table.note(f"line {line} has {width} of {len(table.names)} cells; a short row's last cells count as empty")


def _count_empty_above(grid: Grid, is_filled: Array, width: int) -> Array:
    """Return for each full row the number of empty rows just above it that have as many cells. A blank line has one."""
    filled = np.flatnonzero(is_filled)
    end = filled[-1] + 1
    next_filled = filled[np.cumsum(is_filled[:end]) - is_filled[:end]]
    widths = grid.widths[next_filled]
    counts = (~is_filled[:end] & (grid.widths[:end] == widths)) + grid.blank_above[:end] * (widths == 1)
    totals: Array = np.bincount(next_filled, counts, len(is_filled)).astype(np.int64)
    return totals * (grid.widths >= width)
