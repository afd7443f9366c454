"""Find the row at which a table starts, below any title, and decide whether that row is a header."""

import itertools
from collections import Counter
from collections.abc import Sequence

from tensord.spec.errors import MalformedDataError, show
from tensord.spec.tables import dates, numbers
from tensord.spec.tables.readers.rows import Row, cell_type

_MAX_PREAMBLE_ROWS = 60
_SAMPLE_VALUES = 20  # A column's type is judged from this many values.


def find_start(sample: Sequence[Row]) -> int:
    """Return the index of the table's first row, which may be a header, in a sample of the file's rows."""
    width = Counter(len(row.cells) for row in reversed(sample)).most_common(1)[0][0]
    start = 0
    while start + 1 < len(sample) and _is_title(sample[start], sample[start + 1], width):
        start += 1
    # Metadata above a table can be as wide as the table. The header is then a later row of text that stands apart.
    for i in range(start + 1, min(len(sample) - 1, _MAX_PREAMBLE_ROWS)):
        above, row, below = sample[i - 1 : i + 2]
        is_set_apart = row.follows_empty_row or above.cells[0].startswith("#") or above.cells[0].endswith(":")
        is_set_apart |= len(above.cells) != len(row.cells) or (above.is_all_text and above.filled < row.filled)
        is_named = all(
            name or not (numbers.is_number(cell) or (cell and numbers.is_missing(cell)))
            for name, cell in zip(row.cells[1:], below.cells[1:], strict=False)
        )
        is_header = row.is_all_text and is_named and 2 * row.filled > below.filled and not row.cells[0].startswith("#")
        could_be_start = is_set_apart and is_header and not below.is_all_text
        if could_be_start and _cell_types(below) not in map(_cell_types, sample[start:i]):
            start = i

    data_above = [row for row in sample[:start] if not row.is_all_text]
    if len(data_above) > 2 and len({_cell_types(row) for row in data_above}) == 1 and len(data_above[0].cells) > 1:
        first = sample[start]
        raise MalformedDataError(
            f"another table seems to start on {first.place}; remove one, or read it with --skip {first.line - 1}"
        )
    return start


def _cell_types(row: Row) -> tuple[str, ...]:
    return tuple(map(cell_type, row.cells))


def _is_title(row: Row, below: Row, width: int) -> bool:
    if len(row.cells) < width:  # A header may be one cell short, if the rows have R's row names or end in a delimiter.
        is_above_data = not below.is_all_text and not below.follows_empty_row
        is_header = len(row.cells) == width - 1 and row.is_all_text and is_above_data
        is_sentence = len(row.cells) == 1 and " " in row.cells[0]
        return not is_header or is_sentence or row.cells[0].startswith("#")
    if row.cells[0].startswith("# "):  # NumPy writes its header as a comment
        return below.is_all_text or below.cells[0].startswith("#") or len(row.cells) != width
    has_only_first_cell = row.filled == 1 and bool(row.cells[0])
    return has_only_first_cell and below.filled > 1 and (below.is_all_text or (row.is_all_text and width > 2))


def is_header(first: Row, below: Sequence[Row]) -> bool:
    """Return whether the first row has text where the rows below have numbers or dates. Raise an error if unclear."""
    if not below:
        if not first.is_all_text and any(cell_type(cell) == "text" for cell in numbers.present(first.cells)):
            _raise_ambiguous(first, "is the only line (curl's -d joins lines, and --data-binary keeps them), and")
        return first.is_all_text
    labels = [row.cells[0] for row in below[:_SAMPLE_VALUES]]
    if len(first.cells) > 1 and not first.cells[0] and all(labels) and _are_row_names(labels):
        if dates.are_dates(labels) and not _are_labels(list(filter(numbers.is_number, first.cells))):
            _raise_ambiguous(first)  # it may be a row whose date is missing
        return True
    numeric = []
    for cell, *cells in zip(
        first.cells, *[itertools.chain(row.cells, itertools.repeat("")) for row in below], strict=False
    ):
        column = list(itertools.islice(itertools.filterfalse(numbers.is_missing, cells), _SAMPLE_VALUES))
        if dates.are_dates(column) and not numbers.is_missing(cell):
            return not dates.is_date(cell)
        if column and (unit := numbers.unit_of(column[0])) and all(numbers.unit_of(text) == unit for text in column):
            cell, *column = [_without_unit(text, unit) for text in (cell, *column)]
        if column and 2 * sum(map(numbers.is_number, column)) >= len(column):
            numeric.append((cell, column))
    number_cells = [(cell, column) for cell, column in numeric if numbers.is_number(cell)]
    words = [cell for cell, _ in numeric if not numbers.is_number(cell) and not numbers.is_missing(cell)]
    if (words and not number_cells) or (first.is_all_text and not numeric):
        return True
    # A marker of a missing value may be a name: NA for North America, or Na for sodium. Names do not repeat.
    candidates = [cell for cell, _ in numeric]
    has_value = any(cell_type(cell) != "text" or numbers.is_nan(cell) for cell in first.cells)
    are_distinct_words = all(map(str.isalpha, candidates)) and len(set(candidates)) == len(candidates)
    are_markers_names = candidates and not has_value and are_distinct_words
    if (
        words
        or (first.is_all_text and not number_cells)
        or are_markers_names
        or (number_cells and _could_be_names(number_cells))
    ):
        _raise_ambiguous(first)
    return False


def _without_unit(cell: str, unit: str) -> str:
    return cell.replace(unit, "").strip() if numbers.unit_of(cell) == unit else cell


def _are_row_names(column: list[str]) -> bool:
    is_text = numbers.present(column) and not any(map(numbers.is_number, column))
    return bool(is_text) or column == [str(i) for i in range(len(column))]


def _are_labels(cells: list[str]) -> bool:
    return all(map(dates.is_year, cells)) or cells == [str(i) for i in range(len(cells))]


def _could_be_names(number_cells: list[tuple[str, list[str]]]) -> bool:
    """Return whether the numbers in the first row could be column names.

    They could if they are years above other numbers, the 0, 1, 2 that pandas writes, or increasing integers above
    several columns of fractions.
    """
    if not all(cell.isdecimal() for cell, _ in number_cells):
        return False
    values = [int(cell[:9]) for cell, _ in number_cells]
    if all(dates.is_year(cell) and not any(map(dates.is_year, column)) for cell, column in number_cells):
        return True
    over_fractions = not any(cell.lstrip("-").isdecimal() for _, column in number_cells for cell in column)
    return len(values) > 1 and (
        values == list(range(len(values))) or (over_fractions and values == sorted(set(values)))
    )


def _raise_ambiguous(row: Row, also: str = "") -> None:
    raise MalformedDataError(
        f"{row.place}, {show(row.cells)}, {also + ' ' if also else ''}could be a header or data; "
        "say which with --header or --no-header"
    )
