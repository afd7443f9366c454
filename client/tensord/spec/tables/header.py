"""Where a table starts, below any title, and whether its first row is a header."""

import itertools
from collections import Counter
from collections.abc import Sequence

from tensord.spec.errors import MalformedDataError, show
from tensord.spec.tables import dates, numbers
from tensord.spec.tables.rows import Row, kind

_LONGEST_PREAMBLE = 60
_JUDGED = 20  # values of a column, from which its kind is judged


def find_start(sample: Sequence[Row]) -> int:
    width = Counter(len(row.cells) for row in reversed(sample)).most_common(1)[0][0]
    start = 0
    while start + 1 < len(sample) and _is_title(sample[start], sample[start + 1], width):
        start += 1
    # Facts above a table can be as wide as it is. Then its header is a later row of words, set apart from them.
    for i in range(start + 1, min(len(sample) - 1, _LONGEST_PREAMBLE)):
        above, row, below = sample[i - 1 : i + 2]
        is_set_apart = row.follows_gap or above.cells[0].startswith("#") or above.cells[0].endswith(":")
        is_set_apart |= len(above.cells) != len(row.cells) or (above.is_words and above.filled < row.filled)
        is_named = all(
            name or not (numbers.is_number(cell) or (cell and numbers.is_missing(cell)))
            for name, cell in zip(row.cells[1:], below.cells[1:], strict=False)
        )
        is_header = row.is_words and is_named and 2 * row.filled > below.filled and not row.cells[0].startswith("#")
        if is_set_apart and is_header and not below.is_words and _kinds(below) not in map(_kinds, sample[start:i]):
            start = i

    data_above = [row for row in sample[:start] if not row.is_words]
    if len(data_above) > 2 and len({_kinds(row) for row in data_above}) == 1 and len(data_above[0].cells) > 1:
        line = sample[start].line
        raise MalformedDataError(
            f"another table seems to start on line {line}; remove one, or read the second with --skip {line - 1}"
        )
    return start


def _kinds(row: Row) -> tuple[str, ...]:
    return tuple(map(kind, row.cells))


def _is_title(row: Row, below: Row, width: int) -> bool:
    if len(row.cells) < width:  # R leaves the column of row names without a name, and so may a trailing delimiter
        is_header = len(row.cells) == width - 1 and row.is_words and not below.is_words and not below.follows_gap
        is_sentence = len(row.cells) == 1 and " " in row.cells[0]
        return not is_header or is_sentence or row.cells[0].startswith("#")
    if row.cells[0].startswith("# "):  # NumPy writes its header as a comment
        return below.is_words or below.cells[0].startswith("#") or len(row.cells) != width
    return row.filled == 1 < below.filled and bool(row.cells[0]) and (below.is_words or (row.is_words and width > 2))


def is_header(first: Row, below: Sequence[Row]) -> bool:
    """A header has words where the rows below have numbers or dates."""
    if not below:
        if not first.is_words and any(kind(cell) == "text" for cell in numbers.present(first.cells)):
            _refuse(first, "is the only line (curl's -d joins lines, and --data-binary keeps them), and")
        return first.is_words
    labels = [row.cells[0] for row in below[:_JUDGED]]
    if len(first.cells) > 1 and not first.cells[0] and all(labels) and _are_row_names(labels):
        if dates.are_dates(labels) and not _are_labels(list(filter(numbers.is_number, first.cells))):
            _refuse(first)  # it may be a row whose date is missing
        return True
    numeric = []
    for cell, *cells in zip(
        first.cells, *[itertools.chain(row.cells, itertools.repeat("")) for row in below], strict=False
    ):
        column = list(itertools.islice(itertools.filterfalse(numbers.is_missing, cells), _JUDGED))
        if dates.are_dates(column) and not numbers.is_missing(cell):
            return not dates.is_date(cell)
        if column and 2 * sum(map(numbers.is_number, column)) >= len(column):
            numeric.append((cell, column))
    given = [(cell, column) for cell, column in numeric if numbers.is_number(cell)]
    words = [cell for cell, _ in numeric if not numbers.is_number(cell) and not numbers.is_missing(cell)]
    if (words and not given) or (first.is_words and not numeric):
        return True
    # Alone, NA may be North America, and Na sodium. No two columns have one name.
    marks = [cell for cell, _ in numeric]
    has_value = any(kind(cell) != "text" or numbers.is_nan(cell) for cell in first.cells)
    are_marks_names = marks and not has_value and all(map(str.isalpha, marks)) and len(set(marks)) == len(marks)
    if words or first.is_words or are_marks_names or (given and _could_be_names(given)):
        _refuse(first)
    return False


def _are_row_names(column: list[str]) -> bool:
    is_text = numbers.present(column) and not any(map(numbers.is_number, column))
    return bool(is_text) or column == [str(i) for i in range(len(column))]


def _are_labels(cells: list[str]) -> bool:
    return all(map(dates.is_year, cells)) or cells == [str(i) for i in range(len(cells))]


def _could_be_names(given: list[tuple[str, list[str]]]) -> bool:
    """Years over other numbers, the 0, 1, 2 that pandas writes, or whole numbers over several columns of fractions."""
    if not all(cell.isdecimal() for cell, _ in given):
        return False
    values = [int(cell[:9]) for cell, _ in given]
    if all(dates.is_year(cell) and not any(map(dates.is_year, column)) for cell, column in given):
        return True
    over_fractions = not any(cell.lstrip("-").isdecimal() for _, column in given for cell in column)
    return len(values) > 1 and (
        values == list(range(len(values))) or (over_fractions and values == sorted(set(values)))
    )


def _refuse(row: Row, also: str = "") -> None:
    raise MalformedDataError(
        f"line {row.line}, {show(row.cells)}, {also + ' ' if also else ''}could be a header or data; "
        "say which with --header or --no-header"
    )
