"""A CSV table, from its bytes to its report and back to CSV. The first two bytes pick the caller's options."""

import contextlib
import csv
import io
import math

import numpy as np

from tensord.spec import missing
from tensord.spec.errors import NotAcceptableError
from tensord.spec.tables.cells import CsvOptions, read_cells
from tensord.spec.tables.results import csv_chunks, result_columns
from tensord.spec.tables.table import make_table, split_names

_OPTIONS = {
    "delimiter": [None, None, None, ",", ";", " ", "\\t", "\0"],
    "header": [None, None, True, False],
    "skip": [None, None, None, 1],
    "decimal": [None, None, ".", ","],
    "by": [None, None, None, "g"],
    "columns": [None, None, None, 'a, "b"'],
}
_TABLES = [
    "1\n2\n\n3\n",
    "a,b\n1,2.5\n-3,NA\n",
    "date;a;b\n02.01.2024;1.234,5;5%\n01.01.2024;(7,25);6%\n",
    'sep=|\nPrices\n\n# made today\nday|a|b\n"Jan 5, 2020"|$1,000.5|1e3\n"Jan 6, 2020"|$2|inf\n\nSource: us\n',
    "a  b\n1  2\n3  4\n",
    "a;b\nr1;1;2\nr2;3;4\n",
    ",a,b\n0,1,9223372036854775807\n1,2,1\n",
    "year\ta\n2021\t1\n2020\t\n",
    "t,a\n2020Q2,1\n2020Q1,2\nMar-19,3\n2018年3月1日,4\n12:30 PM,5\n2017-01-01T10:00:00+01:00,6\n",
    'code,a,text\n0012,1,"two\nlines"\n0345,2,=1+1\n',
    "month,a\n03.2024,1\n02.2024,2\n",
]
_GROUPED = "g,date,a,b\nx,2020-01-02,1,2\nX,2020-01-01,3,4\nx,2020-01-01,5,\n"
SEEDS = [*[b"\0\0" + text.encode() for text in _TABLES], b"\0\x06" + _GROUPED.encode(), b"\0\x1e" + _GROUPED.encode()]
_CELLS = ["", '""', "NA", "-", ".", "nan", "-inf", "1e999", "1,5", "1.000", "1'000", "1 000", "5-", "\N{EURO SIGN}3"]
_CELLS += ["9007199254740993", "0" * 300, "9" * 400, "\N{SUPERSCRIPT TWO}", "\N{ARABIC-INDIC DIGIT THREE}", "\uff11"]
_CELLS += ["Total", "date", "timestamp", "# a", "a:", "1/2/3", "31/12/1999", "10:11:12.5", "May 1", "2020", "12 kg"]
WORDS = [*_CELLS, "\r\n", "\n\n", "sep=", "\ufeff", "\0", "\N{MINUS SIGN}", "\xa0", " UTC+3", " am", "h", "Z", "\u0130"]


def mutate(data, chance):
    """Change a whole cell, row or column."""
    delimiter = max(b",;\t| ", key=data.count).to_bytes()
    rows = [line.split(delimiter) for line in data[2:].split(b"\n")]
    row, cell = chance.choice(rows), chance.choice([chance.choice(_CELLS).encode(), *chance.choice(rows)[:1]])
    column, action = chance.randrange(len(row)), chance.randrange(6)
    if action == 0:
        rows.insert(chance.randint(0, len(rows)), row)
    elif action == 1:
        rows.remove(row)
    elif action == 2:
        rows = [other[:column] + [cell] * chance.randrange(2) + other[column + 1 :] for other in rows]
    else:
        row[column] = cell * chance.choice([1] * 9 + [20]) + row[column] * (action == 3)
    return data[:2] + b"\n".join(map(delimiter.join, rows))


def check(data):
    choice, given = int.from_bytes(data[:2], "little"), {}
    for name, options in _OPTIONS.items():
        choice, at = divmod(choice, len(options))
        given[name] = options[at]
    cells = read_cells(memoryview(data[2:]), CsvOptions(given["delimiter"], given["header"], given["skip"]), 1 << 25)
    wanted, by = (given[name] and split_names(given[name]) for name in ("columns", "by"))
    table = make_table(cells, wanted, given["decimal"], by)

    rows = len(table.data)
    assert table.data.shape == (rows, len(table.scanned))
    assert all(len(column) == rows for column in table.other_columns.values())
    table.report("cumsum", {})
    table.report("cumprod", {"dim": 1, "reverse": True})
    if len(table.scanned) == len(cells.columns) and rows == len(cells.row_numbers) and not wanted:
        _compare(table, cells)
    with contextlib.suppress(NotAcceptableError):
        outputs = {"values": table.data, "indices": np.zeros(table.data.shape, np.int64)}
        columns = result_columns("cummin", outputs, 0, table)
        written = list(csv.reader(io.StringIO(b"".join(csv_chunks(columns)).decode(), newline="")))
        assert [len(row) for row in written] == [len(columns)] * (rows + 1)


def _compare(table, cells):
    """A cell that Python reads as a number has that value, unless its point sets off thousands."""
    values, mask = missing.split(table.data)
    for j, column in enumerate(cells.columns):
        for i, cell in enumerate(column):
            try:
                number = int(cell) if values.dtype == np.int64 else float(cell)
            except ValueError:
                continue
            assert (mask is not None and mask[i, j]) == math.isnan(number)
            parsed = values[i, j].item()
            assert (
                parsed == number
                or (math.isnan(parsed) and math.isnan(number))
                or parsed == float(cell.replace(".", ""))
            )
