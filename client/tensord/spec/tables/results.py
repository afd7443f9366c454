"""Arrange an op's results as a table, next to the columns that were left out, and write that table as CSV."""

import csv
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import NotAcceptableError
from tensord.spec.tables import numbers
from tensord.spec.tables.rows import MAX_COLUMNS
from tensord.spec.tables.table import Table

_BLOCK_CELLS = 1 << 15
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass
class Column:
    """A column of the output. It holds text or numbers; if it has `labels`, the numbers are indices into them."""

    name: str
    values: Array | Sequence[str]
    labels: Sequence[str] | None = None
    source: str | None = None  # the scanned column that this is a result of

    @property
    def is_text(self) -> bool:
        return self.labels is not None or not isinstance(self.values, np.ndarray)

    def cells(self, rows: slice) -> Sequence[str]:
        values = self.values[rows]
        if not isinstance(values, np.ndarray):
            return values
        data, mask = missing.split(values)
        if mask is None:
            return self._texts(data)
        present = iter(self._texts(data[~mask]))
        return ["" if is_missing else next(present) for is_missing in mask.tolist()]

    def _texts(self, values: Array) -> list[str]:
        if self.labels is not None:
            return [self.labels[index] for index in values.tolist()]
        # NumPy prints a narrow float with the fewest digits that identify it, whereas Python would print a float64.
        texts = map(str, values if values.dtype in (dtypes.float16, dtypes.float32) else values.tolist())
        return [_NOT_FINITE.get(text, text) for text in texts]


def result_columns(
    op: str, outputs: Mapping[str, Array], dim: int, table: Table | None, integers: Mapping[int, Array] | None = None
) -> list[Column]:
    """Return the output's columns: those that were left out, then one for each scanned column and each output.

    A column of indices is followed by one with the dates, or the column names, that they point to. `integers` has, by
    position, the scanned columns whose results stay integers although the output is float64.
    """
    shape = next(iter(outputs.values())).shape
    if len(shape) > 2 or (len(shape) == 2 and not (shape[0] and 0 < shape[1] <= MAX_COLUMNS)):
        raise NotAcceptableError(f"a result of shape {shape} does not make a table; use JSON or safetensors")
    if table is None:
        if len(shape) < 2:
            return [Column(name, array.reshape(-1)) for name, array in outputs.items()]
        return [Column(f"{name}_{j}", array[:, j]) for j in range(shape[1]) for name, array in outputs.items()]

    columns = [Column(name, cells) for name, cells in table.other_columns.items()]
    for j, scanned in enumerate(table.scanned):
        for name, array in outputs.items():
            values = (integers or {}).get(j, array[:, j])
            columns.append(Column(f"{scanned}_{'index' if name == 'indices' else op}", values, source=scanned))
            if name == "indices" and dim % 2:
                columns.append(Column(f"{scanned}_column", array[:, j], table.scanned, scanned))
            elif name == "indices" and table.date:
                columns.append(Column(f"{scanned}_date", array[:, j], table.other_columns[table.date], scanned))
    taken: set[str] = set()
    for column in columns:
        while column.name in taken:
            column.name += "_"
        taken.add(column.name)
    return columns


def csv_chunks(columns: Sequence[Column]) -> Iterator[bytes]:
    height = _BLOCK_CELLS // len(columns) + 1
    blocks = (
        zip(*[_csv_cells(column, slice(begin, begin + height)) for column in columns], strict=True)
        for begin in range(0, len(columns[0].values), height)
    )
    for rows in itertools.chain([[tuple(_escape_formula(column.name) for column in columns)]], blocks):
        text = io.StringIO()
        csv.writer(text).writerows(rows)
        yield text.getvalue().encode(errors="backslashreplace")


def _csv_cells(column: Column, rows: slice) -> Sequence[str]:
    return list(map(_escape_formula, column.cells(rows))) if column.is_text else column.cells(rows)


def _escape_formula(text: str) -> str:
    """Put an apostrophe before text that starts like a formula, so that a spreadsheet does not run it."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) and not numbers.are_plain([text]) else text
