"""Arrange an op's results as the columns of a table, next to the columns that were left out."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import NotAcceptableError
from tensord.spec.tables import arrays, numbers
from tensord.spec.tables.arrays import ArrowArray
from tensord.spec.tables.labels import Labels
from tensord.spec.tables.options import MAX_COLUMNS
from tensord.spec.tables.table import Table


@dataclass
class ResultColumn:
    """A column of the output. It holds labels or numbers; if it has `labels` too, the numbers are indices into them."""

    name: str
    values: Array | Labels
    labels: Labels | None = None
    source: str | None = None  # the scanned column that this is a result of

    @property
    def is_text(self) -> bool:
        return self.labels is not None or isinstance(self.values, Labels)

    def cells(self, rows: slice) -> list[str]:
        if isinstance(self.values, Labels):
            return self.values[rows]
        texts = self.numbers_as_text(rows) if self.labels is None else self.labels.texts.take(self.numbers(rows))
        return [text or "" for text in texts.to_pylist()]

    def numbers(self, rows: slice = slice(None)) -> ArrowArray:
        assert not isinstance(self.values, Labels)
        data, mask = missing.split(self.values[rows])
        if data.dtype.kind == "c":
            raise NotAcceptableError("Parquet and Arrow cannot hold complex numbers; use CSV, JSON or safetensors")
        return arrays.from_numpy(data.astype(np.float32) if data.dtype == dtypes.bfloat16 else data, mask)

    def numbers_as_text(self, rows: slice) -> ArrowArray:
        """Return the numbers as text, which is empty where one is missing."""
        assert not isinstance(self.values, Labels)
        data, mask = missing.split(self.values[rows])
        if data.dtype.kind in "iu" or data.dtype in (dtypes.float32, dtypes.float64):
            return Labels(self.numbers(rows)).texts
        # NumPy prints a narrow float with the fewest digits that identify it, whereas Python would print a float64.
        texts = arrays.from_strings(list(map(numbers.spell, data if data.dtype == dtypes.float16 else data.tolist())))
        return texts if mask is None else pc.if_else(arrays.from_numpy(mask), arrays.scalar(""), texts)

    def to_arrow(self) -> ArrowArray:
        if isinstance(self.values, Labels):
            return self.values.typed
        return self.numbers() if self.labels is None else self.labels.typed.take(self.numbers())


def result_columns(
    op: str, outputs: Mapping[str, Array], dim: int, table: Table | None, integers: Mapping[int, Array] | None = None
) -> list[ResultColumn]:
    """Return the output's columns: those that were left out, then one for each scanned column and each output.

    A column of indices is followed by one with the dates, or the column names, that they point to. `integers` has, by
    position, the scanned columns whose results stay integers although the output is float64.
    """
    shape = next(iter(outputs.values())).shape
    if len(shape) > 2 or (len(shape) == 2 and not (shape[0] and 0 < shape[1] <= MAX_COLUMNS)):
        raise NotAcceptableError(f"a result of shape {shape} does not make a table; use JSON or safetensors")
    if table is None:
        if len(shape) < 2:
            return [ResultColumn(name, array.reshape(-1)) for name, array in outputs.items()]
        return [ResultColumn(f"{name}_{j}", array[:, j]) for j in range(shape[1]) for name, array in outputs.items()]

    columns = [ResultColumn(name, cells) for name, cells in table.other_columns.items()]
    column_names = Labels(arrays.from_strings(table.scanned))
    for j, scanned in enumerate(table.scanned):
        for name, array in outputs.items():
            values = (integers or {}).get(j, table.result_column(op, dim, array, j))
            columns.append(ResultColumn(f"{scanned}_{'index' if name == 'indices' else op}", values, source=scanned))
            if name == "indices" and dim % 2:
                columns.append(ResultColumn(f"{scanned}_column", array[:, j], column_names, scanned))
            elif name == "indices" and table.date:
                columns.append(ResultColumn(f"{scanned}_date", array[:, j], table.other_columns[table.date], scanned))
    taken: set[str] = set()
    for column in columns:
        while column.name in taken:
            column.name += "_"
        taken.add(column.name)
    return columns
