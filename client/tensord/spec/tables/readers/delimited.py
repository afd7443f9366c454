"""Read a CSV file. Its first rows give the delimiter and the header, and pyarrow parses the rest as text."""

import array
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, show
from tensord.spec.tables import arrays
from tensord.spec.tables.arrays import TEXT, ArrowArray
from tensord.spec.tables.cells import Cells
from tensord.spec.tables.options import COLUMN_BYTES, MAX_COLUMNS, Budget, TableOptions, check_width
from tensord.spec.tables.readers.encodings import to_utf8
from tensord.spec.tables.readers.layout import Grid, read_body, read_head, reject_width
from tensord.spec.tables.readers.rows import SAMPLE_CELLS, check_last_row, check_quotes, find_delimiter, sample_rows
from tensord.spec.tables.readers.signatures import check_not_json

_DECLARATION = re.compile(rb'"?sep=(.)"?[\t;|,]*(?=\n)', re.IGNORECASE)  # Excel's first line, such as sep=;
_UNIT_SEPARATOR = "\x1f"  # It stands in for a delimiter that pyarrow does not take.
_BLOCK_BYTES = 1 << 30  # A row must not straddle two of pyarrow's blocks.
_MATCH_BYTES = 256  # `re.sub` holds about 220 bytes for each match
_NEWLINE, _QUOTE = ord("\n"), ord('"')
# The memory that reading takes, from the bytes to the tensor.
_TEXT_COPIES, _CELL_BYTES, _LINE_BYTES, _SAMPLE_CELL_BYTES = 6, 32, 64, 128


def read_csv(data: bytes | memoryview, options: TableOptions, budget: Budget) -> Cells:
    """Parse a CSV file, detecting the delimiter, the first line and the header unless `options` gives them."""
    budget.reserve(_TEXT_COPIES * len(data) + _SAMPLE_CELL_BYTES * min(len(data), SAMPLE_CELLS))
    text = to_utf8(data, options.encoding)
    check_not_json(text)
    delimiter, skip = options.delimiter, options.skip or 0
    if declared := _DECLARATION.match(text):
        delimiter, text = delimiter or declared[1].decode(), text[declared.end() :]
    if delimiter is not None and (len(delimiter := delimiter.replace("\\t", "\t")) != 1 or delimiter in '"\r\n'):
        raise InvalidArgumentError(f"the delimiter must be one character, not {show(delimiter)}")
    delimiter = delimiter or find_delimiter(text, skip)
    line_count = _count(text, "\n") + 1
    cell_count = line_count + (_count(text, delimiter) if delimiter else 0)
    budget.reserve(_LINE_BYTES * line_count + _CELL_BYTES * cell_count)

    sample = sample_rows(text, delimiter, skip)
    table, first_line = read_head(sample, options, delimiter)
    below = [row for row in sample if row.line >= first_line]
    if delimiter is None and (cell := next((row.cells[0] for row in below if "," in row.cells[0]), None)):
        table.note(f"read {show(cell)} as one cell; if it is two, give --delimiter ,")

    [(usual_width, _)] = Counter([len(row.cells) for row in below] or [len(table.names)]).most_common(1)
    grid = _Parser(_without_padding(text, delimiter, budget), first_line, table, budget).parse(usual_width)
    read_body(table, grid, options)
    return table


def _count(text: bytes, character: str) -> int:
    """Return an upper bound on how often a character occurs, which is exact if it is ASCII."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == character.encode(errors="replace")[0]))


def _without_padding(text: bytes, delimiter: str | None, budget: Budget) -> bytes:
    """Remove the spaces that pyarrow would misread: those before an opening quote, and repeated delimiting ones."""
    if delimiter != " " and not (b'"' in text and b' "' in text):
        return text
    runs_of_spaces = text.count(b"  ") + text.count(b"\n ") if delimiter == " " else 0
    budget.reserve(_MATCH_BYTES * (text.count(b'"') // 2 + runs_of_spaces))
    cell_start = rb"(?:^|(?<=%s))" % re.escape((delimiter or "\n").encode(errors="replace"))
    quoted = rb' *+("(?:[^"]++|"")*+"?)'
    return re.sub(cell_start + (rb"(?:%s| +)" % quoted if delimiter == " " else quoted), rb"\1", text, flags=re.M)


class _Parser:
    """Parses the rows below the header, and finds the line of each.

    pyarrow takes rows of one width. It hands the others to a callback, which collects them to be parsed by width.
    """

    def __init__(self, text: bytes, first_line: int, table: Cells, budget: Budget) -> None:
        self._table, self._budget, self._first_line = table, budget, first_line
        self._delimiter = delimiter = table.delimiter or _UNIT_SEPARATOR
        if not "\0" < delimiter < "\x80":
            text = text.replace(delimiter.encode(errors="replace"), _UNIT_SEPARATOR.encode())
            self._delimiter = _UNIT_SEPARATOR

        self._bytes = np.frombuffer(text, np.uint8)
        breaks = np.flatnonzero(self._bytes == _NEWLINE)
        # Line i of the body runs from `_starts[i]` up to the line break just before `_starts[i + 1]`.
        self._starts = np.concatenate([[0], breaks + 1, [len(text) + 1]])[first_line - 1 :]
        self._filled_lines = np.flatnonzero(np.diff(self._starts) > 1)

    def parse(self, usual_width: int) -> Grid:
        width, filled = len(self._table.names), self._filled_lines
        if not len(filled):
            nothing = np.zeros(0, np.int64)
            return Grid([arrays.empty_strings(0)] * width, nothing, nothing, nothing, nothing.astype(bool))

        body = self._bytes[self._starts[0] : self._starts[filled[-1] + 1] - 1]
        widths, groups = self._parse_by_width(body, usual_width)
        first_lines, last_lines = self._find_lines(len(widths), widths, groups)
        lines = first_lines + self._first_line
        check_last_row(body[self._starts[first_lines[-1]] - self._starts[0] :].tobytes(), self._delimiter, lines[-1])
        self._reserve_padding(widths, lines, len(body))

        has_extra = np.zeros(len(widths), bool)
        for group_width, columns in groups.items():
            columns[:] = map(self._clean, columns)
            if group_width > width:
                has_extra[widths == group_width] = sum(map(arrays.lengths, columns[width:])) > 0
        blank_above = first_lines - np.concatenate([[0], last_lines[:-1] + 1])
        is_quoted = self._bytes[self._starts[first_lines]] == _QUOTE if self._table.delimiter is None else None
        return Grid(_interleave(groups, widths, width), lines, blank_above, widths, has_extra, is_quoted)

    def _parse_by_width(self, body: Array, usual_width: int) -> tuple[Array, dict[int, list[ArrowArray]]]:
        """Return the width of each row, and for each width, in ascending order, the columns of its rows."""
        other_texts: defaultdict[int, bytearray] = defaultdict(bytearray)
        other_rows, other_widths = array.array("q"), array.array("q")

        def collect(row: Any) -> str:
            other_texts[row.actual_columns] += b"\n" + row.text.encode()
            other_rows.append(row.number - 1)
            other_widths.append(row.actual_columns)
            return "skip"

        groups = {usual_width: self._parse_columns(body, usual_width, collect)}
        widths = np.full(len(groups[usual_width][0]) + len(other_rows), usual_width, np.int32)
        widths[np.asarray(other_rows)] = other_widths
        check_width(max(other_texts, default=0))
        if sum(other_texts) > 4 * MAX_COLUMNS:
            raise MalformedDataError(f"the rows have {len(other_texts)} different lengths, and do not make a table")
        groups |= {width: self._parse_columns(text, width) for width, text in other_texts.items()}
        return widths, dict(sorted(groups.items()))

    def _parse_columns(self, text: Any, width: int, collect: Callable[[Any], str] | None = None) -> list[ArrowArray]:
        self._budget.reserve(COLUMN_BYTES * width)
        names = list(map(str, range(width)))
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(text),
                # With threads, pyarrow does not number the rows that it hands to the callback.
                pyarrow.csv.ReadOptions(use_threads=False, column_names=names, block_size=_BLOCK_BYTES),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=collect
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT), check_utf8=False),
            )
        except pa.ArrowInvalid as error:
            raise MalformedDataError(f"not valid CSV: {str(error)[:200]}") from None
        return list(map(arrays.single_chunk, table.columns))

    def _find_lines(self, count: int, widths: Array, groups: dict[int, list[ArrowArray]]) -> tuple[Array, Array]:
        """Return each row's first and last line in the body. They differ where a quoted cell has a line break."""
        filled = self._filled_lines
        if count == len(filled):
            return filled, filled
        spans = np.ones(count, np.int64)  # in lines that are not blank
        for width, columns in groups.items():
            broken = [column for column in columns if arrays.contains(column, b"\n")]
            spans[widths == width] += sum(arrays.to_numpy(pc.count_substring_regex(c, "\n+"), np.int64) for c in broken)
        ends = np.cumsum(spans)
        first_lines, last_lines = filled[ends - spans], filled[ends - 1]
        for first, last in zip(first_lines[spans > 1], last_lines[spans > 1], strict=True):
            text = self._bytes[self._starts[first] : self._starts[last + 1] - 1].tobytes().decode()
            check_quotes([f"{line}\n" for line in text.split("\n")], self._delimiter, first + self._first_line)
        return first_lines, last_lines

    def _reserve_padding(self, widths: Array, lines: Array, size: int) -> None:
        """Short rows are padded, but a wide header over many of them must not multiply the memory."""
        width = len(self._table.names)
        if (is_short := widths < width).any():
            padding = int((width - widths[is_short]).sum(dtype=np.int64))
            if padding > 4 * size + MAX_COLUMNS:
                reject_width(self._table, lines[is_short.argmax()], widths[is_short.argmax()])
            self._budget.reserve(_CELL_BYTES * padding + COLUMN_BYTES * width)

    def _clean(self, column: ArrowArray) -> ArrowArray:
        if self._table.delimiter not in (None, self._delimiter):
            column = pc.replace_substring(column, self._delimiter, self._table.delimiter.encode(errors="replace"))
        return arrays.trim(column)


def _interleave(groups: dict[int, list[ArrowArray]], widths: Array, width: int) -> list[ArrowArray]:
    """Return `width` columns that have the rows of all the groups in the file's order, with short rows padded."""
    order = np.argsort(np.argsort(widths, kind="stable")) if len(groups) > 1 else None
    columns = []
    for j in range(width):
        parts = [group[j] for group in groups.values() if j < len(group)]
        if short_rows := len(widths) - sum(map(len, parts)):
            parts.insert(0, arrays.empty_strings(short_rows))
        column = parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
        columns.append(column if order is None else arrays.take(column, order))
    return columns
