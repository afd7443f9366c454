"""Read a CSV file as named columns of text, leaving out any titles, comments and footers around the table."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensord.spec.errors import InvalidArgumentError, MalformedDataError, TooLargeError, show
from tensord.spec.tables.header import find_start, is_header
from tensord.spec.tables.rows import SAMPLE_ROWS, Row, find_delimiter, read_rows

_DECLARATION = re.compile(r'"?sep=(.)"?[\t;|,]*(?=[\r\n])', re.IGNORECASE)  # Excel's first line, such as sep=;
_COMMENT = re.compile(r"#(?: +[^\d\s]|#|$)")  # This does not match values such as #1001 or #DIV/0!
_MAX_NOTES_PER_KIND = 5


class CsvOptions(NamedTuple):
    """How to read a CSV file. An option that is None is detected from the file."""

    delimiter: str | None = None
    header: bool | None = None
    skip: int | None = None  # the number of lines above the table


@dataclass
class Cells:
    """A table as text, column by column, with notes for the user on how it was read."""

    names: list[str]  # "" for a column that has no name
    columns: list[list[str]]
    row_numbers: list[int]  # each row's number in the file, for messages
    delimiter: str | None = None  # None if the file has only one column
    row_unit: str = "line"  # what messages call a row
    notes: list[str] = field(default_factory=list)
    note_counts: Counter[str | None] = field(default_factory=Counter)
    typed_columns: frozenset[int] = frozenset()  # the columns of JSON numbers, whose decimal mark is a point
    empty_rows: dict[int, int] = field(default_factory=dict)  # by a row's index, the empty rows dropped above it

    def with_empty_rows(self) -> "Cells":
        """Return a copy in which the empty rows between other rows are restored."""
        row_numbers = [
            line - k for row, line in enumerate(self.row_numbers) for k in range(self.empty_rows.get(row, 0), -1, -1)
        ]
        by_number = (dict(zip(self.row_numbers, column, strict=True)) for column in self.columns)
        columns = [[cells.get(line, "") for line in row_numbers] for cells in by_number]
        return replace(self, columns=columns, row_numbers=row_numbers, empty_rows={})

    def note(self, text: str, kind: str | None = None) -> None:
        """Add a note. Those of one `kind` are limited, so that a note for each line does not bury the others."""
        self.note_counts[kind] += 1
        if kind is None or self.note_counts[kind] <= _MAX_NOTES_PER_KIND:
            self.notes.append(text)
        elif self.note_counts[kind] == _MAX_NOTES_PER_KIND + 1:
            self.notes.append(f"there are more {kind}, which are not listed")


def read_cells(data: bytes | memoryview, options: CsvOptions, max_cells: int | None = None) -> Cells:
    """Parse a CSV file, detecting the delimiter, the first line and the header unless `options` gives them."""
    try:
        text = str(data, "utf-8-sig")
    except UnicodeDecodeError as error:
        raise MalformedDataError(f"byte {error.start} is not UTF-8 text; save the table as CSV in UTF-8") from None
    if "\n\0" in text or "\r\0" in text:  # UTF-16 without a BOM may be valid UTF-8, but would be misread.
        raise MalformedDataError("the text is not UTF-8, and looks like UTF-16; save the table as CSV in UTF-8")
    delimiter, skip = options.delimiter, options.skip or 0
    if declared := _DECLARATION.match(text):
        delimiter, text = delimiter or declared[1], text[declared.end() :]
    if delimiter is not None and (len(delimiter := delimiter.replace("\\t", "\t")) != 1 or delimiter in '"\r\n'):
        raise InvalidArgumentError(f"the delimiter must be one character, not {show(delimiter)}")
    delimiter = delimiter or find_delimiter(text, skip)
    if max_cells and max(text.count("\n"), text.count("\r")) + text.count(delimiter or "\0") > max_cells:
        raise TooLargeError(f"the table has over {max_cells} cells; send it as safetensors, as `tensord run` does")

    rows = read_rows(text, delimiter, skip)
    sample = list(itertools.islice(rows, SAMPLE_ROWS))
    if not sample:
        raise MalformedDataError("the table is empty")
    start = find_start(sample) if options.skip is None else 0
    first, *below = sample[start:]
    header = is_header(first, below) if options.header is None else options.header

    table = Cells(_column_names(first, below, delimiter) if header else [""] * len(first.cells), [], [], delimiter)
    if start:
        table.note(f"skipped what is above line {first.line}, from {show(sample[0].cells[0])} on")
    if not header and options.header is None:
        table.note(f"line {first.line} is read as data, not as a header")
    if delimiter is None and (cell := next((row.cells[0] for row in below if "," in row.cells[0]), None)):
        table.note(f"read {show(cell)} as one cell; if it is two, give --delimiter ,")
    max_padded_cells = min(4 * len(text), max_cells or 4 * len(text))
    _read_body(table, itertools.chain(sample[start + header :], rows), max_padded_cells)
    return table


def _column_names(header: Row, below: list[Row], delimiter: str | None) -> list[str]:
    names = list(header.cells)
    if _COMMENT.match(names[0]) and not names[0].startswith("# of "):
        names[0] = names[0].lstrip("# ")
    is_one_short = all(len(row.cells) == len(names) + 1 for row in below)
    has_row_names = is_one_short and 2 * sum(bool(row.cells[-1]) for row in below) > len(below)
    # R writes no header for its row names. In a comma-separated file, an extra cell is more likely a decimal comma.
    return ["", *names] if has_row_names and delimiter != "," else names


def _read_body(table: Cells, rows: Iterable[Row], max_padded_cells: int) -> None:
    """Fill the table's columns from the rows below the header, skipping comments and any footer."""
    width, footer = len(table.names), None
    flat: list[str] = []
    is_double_spaced, is_padded = True, False  # Double spaced: an empty row precedes each row but the first.
    for row in rows:
        cells = row.cells
        is_spaced_comment = table.delimiter == " " and cells[0].startswith("# ")
        if is_spaced_comment or (_COMMENT.match(cells[0]) and (len(cells) != width or not any(cells[1:]))):
            table.note(f"skipped the comment on line {row.line}", "comments")
            continue
        is_set_apart = row.follows_empty_row and not (is_double_spaced and len(table.row_numbers) > 1)
        if (is_set_apart or footer or len(cells) == 1) and width > 1 and not any(cells[1:]) and row.is_all_text:
            footer = footer or row
            continue
        if footer:
            raise MalformedDataError(f"line {footer.line}, {show(footer.cells[0])}, interrupts the table; remove it")
        if not row.follows_empty_row:
            is_double_spaced = is_double_spaced and not flat
        elif row.empty_above and len(cells) >= width:
            table.empty_rows[len(table.row_numbers)] = row.empty_above
        if len(cells) != width:
            # Short rows are padded, but a wide header over many of them must not multiply the memory.
            if any(cells[width:]) or len(flat) > max_padded_cells:
                raise MalformedDataError(
                    f"line {row.line} has {len(cells)} cells, but the table has {width} columns; put quotes around "
                    f"a cell that holds {table.delimiter!r}, or say with --skip how many lines are above the table"
                )
            if not is_padded and (is_padded := any(table.names[len(cells) :])):
                table.note(
                    f"line {row.line} has {len(cells)} of {width} cells; a short row's last cells count as empty"
                )
            cells = (cells + [""] * width)[:width]
        flat += cells
        table.row_numbers.append(row.line)
    if not any(table.names):  # without a header, the table starts at its first value
        table.empty_rows.pop(0, None)
    if width == 1 and is_double_spaced and len(table.empty_rows) > 1:
        table.note("every row follows an empty line, so those are skipped, and not read as missing values")
        table.empty_rows.clear()
    if footer:
        table.note(f"skipped the text from line {footer.line} on, {show(footer.cells[0])}")
    columns = [(name, flat[j::width]) for j, name in enumerate(table.names)]
    kept = [(name, column) for name, column in columns if name or any(column)]  # a trailing delimiter makes no column
    table.names, table.columns = [name for name, _ in kept], [column for _, column in kept]
