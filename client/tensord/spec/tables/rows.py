"""Detect the delimiter of CSV text, and split the text into rows of cells with Python's `csv` module."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tensord.spec.errors import MalformedDataError, TooLargeError, show
from tensord.spec.tables import dates, numbers

MAX_COLUMNS = 1 << 16
SAMPLE_ROWS = 200
_DELIMITERS = ("\t", ";", "|", ",")  # On a tie the earlier one wins, because a comma may be part of a number.


class Row(NamedTuple):
    line: int
    cells: list[str]
    follows_empty_row: bool
    empty_above: int  # how many of the empty rows just above have as many cells as this one

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return sum(map(bool, self.cells))

    @property
    def is_all_text(self) -> bool:
        """Whether the row could be a header: it has no number, no date, and no marker of a missing value."""
        return not any(cell and (cell_type(cell) != "text" or numbers.is_missing(cell)) for cell in self.cells)


def cell_type(cell: str) -> str:
    if numbers.is_number(cell):
        return "number"
    return "date" if dates.is_date(cell) else "text"


def read_rows(text: str, delimiter: str | None, skip: int, *, strict: bool = True) -> Iterator[Row]:
    """Yield the non-empty rows below the first `skip` lines. Unless `strict`, malformed text just ends the rows."""
    raw: list[str] = []  # the lines of the row being read

    def lines() -> Iterator[str]:
        for text_line in itertools.islice(io.StringIO(text, newline=""), min(skip, len(text)), None):
            raw.append(text_line)
            yield text_line

    line = skip + 1
    empty_widths: list[int] = []  # of the empty rows since the last non-empty one
    try:
        for row in csv.reader(lines(), delimiter=delimiter or "\0", skipinitialspace=True):
            if strict and len(row) > MAX_COLUMNS:
                raise TooLargeError(f"line {line} has {len(row)} cells, and a table has at most {MAX_COLUMNS} columns")
            if strict and len(raw) > 1:
                _check_quotes(raw, row, delimiter or "\0")
            cells = [cell.strip() for cell in row]
            if delimiter == " " and len(cells) > 1 and cells[0] == "#":  # It starts a comment, and is not a cell.
                cells[:2] = [f"# {cells[1]}"]
            # In a table of one column, an empty cell is written as two quotes, to tell it from an empty row.
            if any(cells) or (delimiter is None and raw[0].strip() == '""'):
                yield Row(line, cells, bool(empty_widths), empty_widths.count(len(cells)))
                empty_widths.clear()
            else:
                empty_widths.append(len(cells) or 1)
            line += len(raw)
            raw.clear()
    except csv.Error as error:
        if strict:
            raise MalformedDataError(f"line {line}: {error}") from None


def _check_quotes(lines: list[str], row: list[str], delimiter: str) -> None:
    """Raise an error if a row spans several lines because of an unclosed quote, rather than a quoted line break."""
    try:
        next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        is_stray = any(cell.startswith((delimiter, "\r", "\n")) and delimiter in cell for cell in row)
    except csv.Error:
        is_stray = True
    if is_stray:
        raise csv.Error('a quote is opened and never closed; write a quote inside a cell as ""')


def find_delimiter(text: str, skip: int) -> str | None:
    """Return the delimiter that gives the longest run of rows of equal width, or None for a table of one column."""
    head = text[: 4 << 20]

    def sample(delimiter: str | None) -> list[Row]:
        return list(itertools.islice(read_rows(head, delimiter, skip, strict=False), SAMPLE_ROWS))

    def longest_run(delimiter: str) -> int:
        runs = itertools.groupby(len(row.cells) for row in sample(delimiter))
        return max((len(list(run)) for width, run in runs if width > 1), default=0)

    lines = numbers.present(row.cells[0] for row in sample(None) if not row.cells[0].startswith("# "))
    heading = list(itertools.takewhile(lambda line: not numbers.is_number(line), lines))
    is_one_number = 2 * sum(map(numbers.is_number, lines[len(heading) :])) > len(lines) - len(heading)
    # One column of numbers such as 1,5 has commas too, but none in its header.
    has_tabs = any("\t" in line for line in lines[len(heading) :])  # Tabs next to an empty cell were stripped.
    if has_tabs or not (is_one_number and heading and not any(mark in heading[-1] for mark in _DELIMITERS)):
        scores = {delimiter: longest_run(delimiter) for delimiter in _DELIMITERS}
        best = max(scores, key=scores.__getitem__)
        if scores[best] > (len(lines) > 2):
            return best

    spaced = [row for row in sample(" ") if not row.cells[0].startswith("#")]
    widths = {row.filled for row in spaced}
    last = next((row for row in reversed(spaced) if not any(map(numbers.is_missing, row.cells[: row.filled]))), None)
    ends = [row.cells for row in (last, *spaced[-1:]) if row]  # The last row's numbers may all be missing.
    if len(widths) != 1 or widths == {1} or not any(map(numbers.is_number, itertools.chain(*ends))):
        return None
    if is_one_number:
        raise MalformedDataError(
            f"line {spaced[-1].line}, {show(lines[-1])}, could be one number or several; "
            "say which with --delimiter ';' for one, or --delimiter ' ' for several"
        )
    return " "
