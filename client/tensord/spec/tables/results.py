"""An op's results as a table, beside the columns that were left out, and that table as CSV."""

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
    """Text, or numbers, or the text in `labels` that the numbers point at."""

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
        # NumPy gives a narrow float the fewest digits that tell it apart; Python would give it a double's.
        texts = map(str, values if values.dtype in (dtypes.float16, dtypes.float32) else values.tolist())
        return [_NOT_FINITE.get(text, text) for text in texts]


def result_columns(
    op: str, outputs: Mapping[str, Array], dim: int, table: Table | None, integers: Mapping[int, Array] | None = None
) -> list[Column]:
    """Each scanned column gives one column for each output. An index is followed by the date or column it names.

    `integers` has, by position, the scanned columns whose results stay integers although the output is float64.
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
        zip(*[_as_written(column, slice(begin, begin + height)) for column in columns], strict=True)
        for begin in range(0, len(columns[0].values), height)
    )
    for rows in itertools.chain([[tuple(_defused(column.name) for column in columns)]], blocks):
        text = io.StringIO()
        csv.writer(text).writerows(rows)
        yield text.getvalue().encode(errors="backslashreplace")


def _as_written(column: Column, rows: slice) -> Sequence[str]:
    return list(map(_defused, column.cells(rows))) if column.is_text else column.cells(rows)


def _defused(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula. A leading apostrophe keeps it text."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) and not numbers.are_plain([text]) else text
