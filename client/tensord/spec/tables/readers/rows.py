"""Split the first lines of CSV text into rows, from which its delimiter and its header are found."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tensord.spec.errors import MalformedDataError, show
from tensord.spec.tables import dates, numbers
from tensord.spec.tables.options import check_width

SAMPLE_ROWS, SAMPLE_CELLS = 200, 1 << 18
_SAMPLE_LINES = 1 << 14  # Empty rows count here.
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")
_UNCLOSED = 'a quote is opened and never closed; write a quote inside a cell as ""'
_DELIMITERS = ("\t", ";", "|", ",")  # On a tie the earlier one wins, because a comma may be part of a number.


class Row(NamedTuple):
    line: int
    last_line: int  # later than `line` if a cell has a line break
    cells: list[str]
    follows_empty_row: bool
    unit: str = "line"  # what messages call a row

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return sum(map(bool, self.cells))

    @property
    def is_all_text(self) -> bool:
        """Whether the row could be a header: it has no number, no date, and no marker of a missing value."""
        return all(map(is_text, self.cells))


def is_text(cell: str) -> bool:
    return not cell or (cell_type(cell) == "text" and not numbers.is_missing(cell))


def cell_type(cell: str) -> str:
    if numbers.is_number(cell):
        return "number"
    return "date" if dates.is_date(cell) else "text"


def sample_rows(text: bytes, delimiter: str | None, skip: int, *, strict: bool = True) -> list[Row]:
    """Return the first non-empty rows below the first `skip` lines. Unless `strict`, malformed text just ends them."""
    raw: list[str] = []  # the lines of the row being read

    def lines() -> Iterator[str]:
        for match in itertools.islice(_LINE.finditer(text), min(skip, len(text)), None):
            raw.append(match[0].decode(errors="replace"))
            yield raw[-1]

    rows: list[Row] = []
    line, cell_count, follows_empty_row = skip + 1, 0, False
    try:
        for row in csv.reader(lines(), delimiter=delimiter or "\0", skipinitialspace=True):
            if strict:
                check_width(len(row))
                check_quotes(raw, delimiter, line)
            cells = [cell.strip() for cell in row]
            if delimiter == " " and len(cells) > 1 and cells[0] == "#":  # It starts a comment, and is not a cell.
                cells[:2] = [f"# {cells[1]}"]
            # In a table of one column, an empty cell is written as two quotes, to tell it from an empty row.
            is_empty = not (any(cells) or (delimiter is None and raw[0].strip() == '""'))
            if not is_empty:
                rows.append(Row(line, line + len(raw) - 1, cells, follows_empty_row))
                cell_count += len(cells)
            is_far = line > skip + _SAMPLE_LINES and (bool(rows) or not strict)
            if len(rows) == SAMPLE_ROWS or cell_count > SAMPLE_CELLS or is_far:
                break
            line, follows_empty_row = line + len(raw), is_empty
            raw.clear()
    except csv.Error as error:
        if strict:
            raise MalformedDataError(f"line {line}: {_UNCLOSED if len(raw) > 1 else error}") from None
    return rows


def check_quotes(lines: list[str], delimiter: str | None, line: int) -> None:
    """Raise an error if a row spans several lines because of an unclosed quote, rather than a quoted line break."""
    if len(lines) < 2:
        return
    delimiter = delimiter or "\0"
    try:
        row = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        is_stray = any(cell.startswith((delimiter, "\n")) and delimiter in cell for cell in row)
    except csv.Error:
        is_stray = True
    if is_stray:
        raise MalformedDataError(f"line {line}: {_UNCLOSED}")


def check_last_row(text: bytes, delimiter: str, line: int) -> None:
    """Raise an error if a file's last row ends inside a quote, as it does if the file was cut off."""
    opened, mark = rb'"(?:[^"]++|"")*+', re.escape(delimiter.encode())
    if re.fullmatch(rb'(?:(?:%s"|(?!"))[^%s]*+%s)*+%s' % (opened, mark, mark, opened), text):
        raise MalformedDataError(f"line {line}: a quote is opened and never closed; the file may have been cut off")


def _is_amount(cell: str) -> bool:
    return numbers.is_number(cell) or numbers.unit_of(cell) is not None


def find_delimiter(text: bytes, skip: int) -> str | None:
    """Return the delimiter that gives the longest run of rows of equal width, or None for a table of one column."""
    head = text[: 4 << 20]

    def sample(delimiter: str | None) -> list[Row]:
        return sample_rows(head, delimiter, skip, strict=False)

    def longest_run(delimiter: str) -> int:
        runs = itertools.groupby(len(row.cells) for row in sample(delimiter))
        return max((len(list(run)) for width, run in runs if width > 1), default=0)

    lines = numbers.present(row.cells[0] for row in sample(None) if not row.cells[0].startswith("# "))
    heading = list(itertools.takewhile(lambda line: not _is_amount(line), lines))
    below = lines[len(heading) :]
    is_one_number, is_one_amount = (2 * sum(map(test, below)) > len(below) for test in (numbers.is_number, _is_amount))
    # One column of numbers such as 1,5 has commas too, but none in its header.
    has_tabs = any("\t" in line for line in below)  # Tabs next to an empty cell were stripped.
    if has_tabs or not (is_one_amount and heading and not any(mark in heading[-1] for mark in _DELIMITERS)):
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
