"""Read a table from JSON records: a list of objects, or JSON Lines.

pyarrow's JSON reader is not used, because it rounds large integers, rewrites dates, and refuses a column that has both
numbers and a marker such as "NA".
"""

import io
import json
import math
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tensord.spec.errors import MalformedDataError, error_prefix, show
from tensord.spec.tables.cells import Cells
from tensord.spec.tables.options import COLUMN_BYTES, Budget, TableOptions, check_width
from tensord.spec.tables.readers.encodings import to_utf8
from tensord.spec.tables.readers.values import ColumnBuilder
from tensord.spec.wire import json_text

_BATCH_BYTES = 1 << 20
# The memory that reading takes, from the bytes to the tensor.
_TEXT_COPIES, _CELL_BYTES, _OBJECT_BYTES_PER_BYTE = 6, 48, 64


def read_json_lines(data: bytes | memoryview, options: TableOptions, budget: Budget) -> Cells:
    budget.reserve(_TEXT_COPIES * len(data))
    return read_records(_parse_lines(to_utf8(data, options.encoding), budget), "line", budget)


def _parse_lines(text: bytes, budget: Budget) -> Iterator[tuple[list[int], list[Any]]]:
    """Yield batches of line numbers and their records. Blank lines are skipped."""
    file, first, reserved = io.BytesIO(text), 1, 0
    while lines := file.readlines(_BATCH_BYTES):
        size = _OBJECT_BYTES_PER_BYTE * sum(map(len, lines))
        budget.reserve(max(size - reserved, 0))
        numbered = {number: line for number, line in enumerate(lines, first) if not line.isspace()}
        first, reserved = first + len(lines), max(size, reserved)
        records = _parse_together(list(numbered.values()))
        yield list(numbered), records or [_parse_line(number, line) for number, line in numbered.items()]


def _parse_together(lines: list[bytes]) -> list[Any] | None:
    """Parse lines in one call, which is quicker. Return None unless each is one object.

    A random number goes between the lines. It comes back as every second item only if no record spans or shares a line.
    """
    marker = secrets.randbits(59)
    try:
        items = json_text.parse(b"[%s]" % (b",%d," % marker).join(lines))
    except MalformedDataError:
        return None
    records: list[Any] = items[::2]
    is_aligned = len(records) == len(lines) and items[1::2] == [marker] * (len(lines) - 1)
    return records if is_aligned and all(isinstance(record, dict) for record in records) else None


def _parse_line(number: int, line: bytes) -> dict[str, Any]:
    with error_prefix(f"line {number} must be one JSON object"):
        if not isinstance(record := json_text.parse(line.strip()), dict):
            raise MalformedDataError(f"it is {show(record)}")
        return record


def read_records(batches: Iterable[tuple[Sequence[int], list[Any]]], row_unit: str, budget: Budget) -> Cells:
    """Build a table with a column for each field, from batches of row numbers and their records."""
    builders: dict[str, ColumnBuilder] = {}
    row_numbers, row_count, field_count = [np.zeros(0, np.int64)], 0, 0
    for numbers, records in batches:
        new_names = list(dict.fromkeys(name for record in records for name in record if name not in builders))
        width, field_count = len(builders) + len(new_names), field_count + sum(map(len, records))
        check_width(width)
        if width * (row_count + len(records)) > 4 * field_count + 10_000:
            raise MalformedDataError("its records have few fields in common, and do not make a table")
        added_cells = width * len(records) + len(new_names) * row_count
        budget.reserve(_CELL_BYTES * (added_cells + len(records)) + COLUMN_BYTES * len(new_names))

        for name in new_names:
            builders[name] = ColumnBuilder(_to_text)
            builders[name].pad(row_count)
        for name, builder in builders.items():
            builder.extend([record.get(name) for record in records])
        row_numbers.append(np.array(numbers, np.int64))
        row_count += len(records)

    if not builders:
        raise MalformedDataError("its records have no fields" if row_count else "the table is empty")
    columns, is_number = zip(*[builder.finish() for builder in builders.values()], strict=True)
    names = [name.encode(errors="backslashreplace").decode() for name in builders]  # JSON allows half a surrogate pair.
    return Cells(
        names,
        list(columns),
        np.concatenate(row_numbers),
        row_unit=row_unit,
        has_nulls=True,
        stored_numbers=dict(enumerate(is_number)),
    )


def _to_text(value: Any) -> str:
    kind = type(value)
    if kind is str:
        text: str = value.strip()
        return text
    if kind is float and math.isinf(value):  # The parser gives this only for a number that is too large.
        return "1e999"
    if kind is float or kind is int:
        return repr(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)
