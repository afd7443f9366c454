"""Find the table in a CSV file: its delimiter, its header and its rows. Python's `csv` reads the cells."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tensord.spec.errors import InvalidArgumentError, MalformedDataError, TooLargeError, show
from tensord.spec.tables import dates, numbers

DELIMITERS = ("\t", ";", "|", ",")  # on a tie the earlier wins: a comma may well be part of a number
_SAMPLE_ROWS = 200
_DECLARATION = re.compile(r'"?sep=(.)"?[\t;|,]*\r?$', re.MULTILINE | re.IGNORECASE)  # Excel's


@dataclass
class Cells:
    names: list[str]  # an empty one where the file gives none
    columns: list[list[str]]
    places: list[int]  # each row's number in the file, for messages
    delimiter: str | None = None  # None where the file has one column, and so shows none
    place: str = "line"
    notes: list[str] = field(default_factory=list)


class _Row(NamedTuple):
    line: int
    cells: list[str]
    follows_gap: bool

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def is_text(self) -> bool:
        return not any(numbers.is_number(cell) or dates.is_date(cell) for cell in self.cells)

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("# ") or (self.cells[0].startswith("#") and len(self.filled) == 1)


def read_cells(data: bytes | memoryview, delimiter: str | None, header: bool | None, max_cells: int | None) -> Cells:
    try:
        text = str(data, "utf-8-sig")
    except UnicodeDecodeError as error:
        raise MalformedDataError(f"byte {error.start} is not UTF-8 text; save the table as CSV in UTF-8") from None
    if declared := _DECLARATION.match(text):
        delimiter, text = delimiter or declared[1], text[declared.end() :]
    if delimiter is not None and (len(delimiter := delimiter.replace("\\t", "\t")) != 1 or delimiter in '"\r\n'):
        raise InvalidArgumentError(f"the delimiter must be one character, not {show(delimiter)}")
    delimiter = delimiter or _find_delimiter(text)
    if max_cells is not None:
        _check_count(max(text.count("\n"), text.count("\r")) + text.count(delimiter or "\0"), max_cells)

    rows = _rows(text, delimiter)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise MalformedDataError("the table is empty")
    start = _first_row(sample)
    first = sample[start]
    if header is None:
        header = _is_header(first, sample[start + 1 :])
    table = Cells(first.cells if header else [""] * len(first.cells), [[] for _ in first.cells], [], delimiter)
    if start:
        table.notes.append(f"skipped the text above line {first.line}")
    if not header:
        table.notes.append(f"line {first.line} is read as data, not as a header")
    _fill(table, itertools.chain(sample[start + header :], rows), max_cells)
    return table


def _check_count(count: int, limit: int) -> None:
    if count > limit:
        raise TooLargeError(f"the table has over {limit} cells; send it as safetensors, as `tensord run` does")


def _rows(text: str, delimiter: str | None, *, strict: bool = True) -> Iterator[_Row]:
    """The rows that hold anything."""
    last_line = ""
    lines = ((last_line := line) for line in io.StringIO(text, newline=""))
    reader = csv.reader(lines, delimiter=delimiter or "\0", skipinitialspace=True)
    line, gap = 1, False
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            # In a table of one column, an empty cell is written as two quotes, to tell it from an empty row.
            if any(cells) or (delimiter is None and last_line.strip() == '""'):
                # An unclosed quote swallows the rest of the file into one cell, final line break and all.
                if strict and reader.line_num > line and raw[-1][-1:] in ("\n", "\r") and text.endswith(raw[-1]):
                    raise csv.Error("a quote is opened and never closed")
                yield _Row(line, cells, gap)
            line, gap = reader.line_num + 1, not any(cells)
    except csv.Error as error:
        if strict:
            raise MalformedDataError(f"line {line}: {error}") from None


def _find_delimiter(text: str) -> str | None:
    """The one that gives the longest run of rows of equal width."""
    head = text[: 4 << 20]

    def sample(delimiter: str | None) -> list[_Row]:
        return list(itertools.islice(_rows(head, delimiter, strict=False), _SAMPLE_ROWS))

    def longest_run(delimiter: str) -> int:
        runs = itertools.groupby(len(row.cells) for row in sample(delimiter))
        return max((len(list(run)) for width, run in runs if width > 1), default=0)

    # One column of numbers such as 1,5 has commas too, but none in its header.
    lines = [row.cells[0] for row in sample(None)]
    heading = list(itertools.takewhile(lambda line: not numbers.is_number(line), lines))
    body = lines[len(heading) :]
    has_one_name = heading and not any(mark in heading[-1] for mark in DELIMITERS)
    if has_one_name and 2 * sum(map(numbers.is_number, body)) > len(body):
        return None
    scores = {delimiter: longest_run(delimiter) for delimiter in DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] > (len(lines) > 2) else None


def _first_row(sample: list[_Row]) -> int:
    """Where the table starts, below any title."""
    width = Counter(len(row.filled) for row in reversed(sample)).most_common(1)[0][0]
    for i, (row, below) in enumerate(itertools.pairwise(sample)):
        is_short = len(row.filled) == 1 < width and (len(row.cells) == 1 or row.cells[0] != "") and row.is_text
        is_partial = 2 * len(row.filled) <= width and below.is_text and len(below.filled) > len(row.filled)
        is_set_apart = below.is_text and (below.follows_gap or row.cells[0].endswith(":"))
        is_narrow = len(row.cells) < min(len(below.cells), width) and (below.is_text or len(row.cells) == 1)
        if not (row.is_comment or is_short or is_partial or is_set_apart or is_narrow or _is_preamble(sample, i)):
            return i
    return len(sample) - 1


def _is_preamble(sample: list[_Row], i: int) -> bool:
    """Whether a few lines further down, after a gap, a header starts a table of another width."""
    for row, below in itertools.pairwise(sample[i + 1 : i + 12]):
        if row.follows_gap:
            return row.is_text and not below.is_text and len(row.filled) > len(sample[i].filled)
    return False


def _is_header(first: _Row, below: list[_Row]) -> bool:
    """A header has text where the rows below have numbers or dates."""
    if not below:
        return first.is_text
    numeric = []
    for j, cell in enumerate(first.cells):
        column = [row.cells[j] for row in below[:20] if j < len(row.cells)]
        if dates.are_dates(column):
            return not dates.is_date(cell)
        if 2 * sum(map(numbers.is_number, column)) >= max(len(column), 1) and not numbers.is_missing(cell):
            numeric.append(cell)
    given = [cell for cell in numeric if numbers.is_number(cell)]
    if not given:
        return True
    counts_up = len(given) > 1 and all(map(str.isdecimal, given)) and _could_be_names([int(c[:9]) for c in given])
    if len(given) < len(numeric) or counts_up:
        raise MalformedDataError(
            f"line {first.line}, {show(first.cells)}, could be a header or data; "
            "say which with --header or --no-header (header=true or header=false over HTTP)"
        )
    return False


def _could_be_names(values: list[int]) -> bool:
    """Years in order, or the 0, 1, 2 that pandas writes for columns without names."""
    years = all(1800 <= value <= 2200 for value in values) and values in (sorted(values), sorted(values)[::-1])
    return years or values == list(range(len(values)))


def _fill(table: Cells, rows: Iterator[_Row], max_cells: int | None) -> None:
    width, footer = len(table.names), None
    flat: list[str] = []
    for row in rows:
        cells = row.cells
        if row.follows_gap or footer or len(cells) == 1 < width or cells[0].startswith("#"):
            is_note = (
                width > 1 and not any(cells[1:]) and not numbers.is_number(cells[0]) and not dates.is_date(cells[0])
            )
            if row.is_comment and not numbers.is_missing(cells[0]) and (width > 1 or cells[0].startswith("# ")):
                table.notes.append(f"skipped the comment on line {row.line}")
                continue
            if is_note:
                footer = footer or row
                continue
            if footer:
                raise MalformedDataError(
                    f"line {footer.line}, {show(footer.cells[0])}, interrupts the table; remove it"
                )
        if width == 1 and row.follows_gap and flat:
            table.notes.append(f"skipped the empty row above line {row.line}")
        if len(cells) != width:
            if any(cells[width:]):
                raise MalformedDataError(
                    f"line {row.line} has {len(cells)} cells, but the table has {width} columns; "
                    f"put quotes around a cell that holds {table.delimiter!r}"
                )
            cells = (cells + [""] * width)[:width]
            if max_cells is not None:
                _check_count(len(flat) + width, max_cells)
        flat += cells
        table.places.append(row.line)
    if footer:
        table.notes.append(f"skipped the text from line {footer.line} on")
    del table.notes[10:]
    columns = [(name, flat[j::width]) for j, name in enumerate(table.names)]
    kept = [(name, column) for name, column in columns if name or any(column)]  # a trailing delimiter makes no column
    table.names, table.columns = [name for name, _ in kept], [column for _, column in kept]
