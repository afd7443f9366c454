"""A CSV table, from its bytes to its report and back to CSV. The first two bytes pick the caller's options."""

import contextlib
import io
import math

import numpy as np
import pyarrow.parquet as pq

from tensord.spec import missing, wire
from tensord.spec.errors import NotAcceptableError
from tensord.spec.tables.options import TableOptions, split_names
from tensord.spec.tables.readers.delimited import read_csv
from tensord.spec.tables.table import make_table
from tests.support.tables import BUDGET, encoded, written

_OPTIONS = {
    "delimiter": [None, None, None, ",", ";", " ", "\\t", "\0"],
    "header": [None, None, True, False],
    "skip": [None, None, None, 1],
    "decimal": [None, None, ".", ","],
    "by": [None, None, None, "g"],
    "columns": [None, None, None, 'a, "b"'],
    "encoding": [None, None, None, "windows-1252"],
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
    "mass;price\n5 kg;USD 3\n1,5 kg;USD 4\n",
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
    given |= {name: given[name] and split_names(given[name]) for name in ("columns", "by")}
    options = TableOptions(**given)
    cells = read_csv(memoryview(data[2:]), options, BUDGET)
    table = make_table(cells, options, BUDGET)

    if table.data.shape == (len(cells.row_numbers), len(cells.columns)) and not options.columns:
        _compare(table, cells)
    check_table(table)


def check_table(table):
    """A table that was read can be described and written."""
    rows = len(table.data)
    assert table.data.shape == (rows, len(table.scanned))
    assert all(len(column) == rows for column in table.other_columns.values())
    table.report("cumsum", {})
    table.report("cumprod", {"dim": 1, "reverse": True})
    with contextlib.suppress(NotAcceptableError):
        outputs = {"values": table.data, "indices": np.zeros(table.data.shape, np.int64)}
        header, *lines = written(table, outputs)
        assert [len(line) for line in lines] == [len(header)] * rows
        assert pq.read_metadata(io.BytesIO(encoded(table, outputs, wire.PARQUET))).num_rows == rows


def _compare(table, cells):
    """A cell that Python reads as a number has that value, unless its point sets off thousands."""
    values, mask = missing.split(table.data)
    for j, column in enumerate(cells.columns):
        for i, cell in enumerate(column.to_pylist()):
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
