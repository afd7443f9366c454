"""Split the input and the result of `tensord run` into the series that a plot shows, one in each panel."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensord._cli.outputs import Result
from tensord._cli.timeline import read_times
from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.tables.numbers import is_missing

if TYPE_CHECKING:
    from tensord.spec.tables.table import Table

MAX_SERIES = 12


class Series(NamedTuple):
    """One series and its scan. The arrays are in the order of the file, and may have missing values."""

    name: str
    group: str
    positions: Array  # Each element's row, or its index along the dim.
    inputs: Array
    scanned: Array
    indices: Array | None  # The indices of `cummin` or `cummax`, in the same terms as `positions`.


class Axis(NamedTuple):
    """The x axis of a plot. `labels` and `times` are indexed by position."""

    name: str
    labels: Sequence[str] | None = None
    times: Array | None = None
    unit: str = "index"  # The word for a position.

    def describe(self, position: int) -> str:
        if self.labels is None or is_missing(self.labels[position]):
            return f"at {self.unit} {position}"
        return f"{'in' if self.unit == 'column' else 'on'} {self.labels[position]}"


class Selection(NamedTuple):
    axis: Axis
    series: list[Series]
    total: int  # The number of series, including those that are not shown.


def select(x: Array, result: Result) -> Selection:
    table, values = result.table, next(iter(result.outputs.values()))
    if table is not None and result.dim % 2 == 0:
        axis, series, count = _select_columns(table, result.op, values, result.outputs.get("indices"))
    else:
        axis, series, count = _select_along_dim(x, values, result)
    if values.dtype.kind == "c":
        series, count = [part for one_series in series for part in _complex_parts(one_series)][:MAX_SERIES], 2 * count
    return Selection(axis, series, count)


def _select_columns(table: "Table", op: str, values: Array, indices: Array | None) -> Selection:
    names, groups, spans = table.scanned[:MAX_SERIES], table.groups, [("", np.arange(len(values)))]
    if groups:
        spans = [(groups.label(n), groups.rows(n)) for n in range(min(len(groups), MAX_SERIES // len(names)))]
    columns = [table.result_column(op, 0, values, j) for j in range(len(names))]
    series = [
        Series(name, label, rows, table.data[rows, j], columns[j][rows], None if indices is None else indices[rows, j])
        for (label, rows), (j, name) in itertools.product(spans, enumerate(names))
    ]
    axis = Axis("row", unit="row")
    if table.date:
        dates = list(table.other_columns[table.date])
        axis = Axis(table.date, dates, read_times(dates, [rows for _, rows in spans]), "row")
    return Selection(axis, series, len(table.scanned) * (len(groups) if groups else 1))


def _select_along_dim(x: Array, values: Array, result: Result) -> Selection:
    """Return the series that run along one dim of a tensor, or across a table's columns."""
    shape, table = x.shape or (1,), result.table
    dim, indices = result.dim % len(shape), result.outputs.get("indices")
    others, positions = shape[:dim] + shape[dim + 1 :], np.arange(shape[dim])
    series = []
    for number in range(min(count := math.prod(others), MAX_SERIES)):
        at = [int(position) for position in np.unravel_index(number, others)]
        key: tuple[Any, ...] = (*at[:dim], slice(None), *at[dim:]) if x.shape else (None,)
        name = f"x[{', '.join([*map(str, at[:dim]), ':', *map(str, at[dim:])])}]" if at else "x"
        if table is not None:
            name = f"row {number}" + (f", {table.other_columns[table.date][number]}" if table.date else "")
        series.append(Series(name, "", positions, x[key], values[key], None if indices is None else indices[key]))
    if table is not None:
        return Selection(Axis("column", table.scanned, unit="column"), series, count)
    return Selection(Axis(f"index along dim {dim}" if others else "index"), series, count)


def _complex_parts(series: Series) -> Iterator[Series]:
    for word, part in (("real", np.real), ("imaginary", np.imag)):
        inputs, scanned = (missing.rearrange(part, array) for array in (series.inputs, series.scanned))
        yield series._replace(name=f"{series.name}, {word} part", inputs=inputs, scanned=scanned)
