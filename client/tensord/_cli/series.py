"""Cut the input and the result of `tensord run` into the series that a plot shows, one to a panel."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensord._cli.outputs import Result
from tensord._cli.timeline import read_times
from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.tables.numbers import is_missing
from tensord.spec.tables.table import Table

MOST = 12


class Series(NamedTuple):
    """Its arrays are in the order of the file, and may have gaps."""

    name: str
    group: str
    places: Array  # each element's row, or its index along the dim
    given: Array
    scanned: Array
    indices: Array | None  # which count as `places` do


class Axis(NamedTuple):
    """Both sequences go by place."""

    name: str
    labels: Sequence[str] | None = None
    times: Array | None = None
    unit: str = "index"  # what a place is

    def where(self, place: int) -> str:
        if self.labels is None or is_missing(self.labels[place]):
            return f"at {self.unit} {place}"
        return f"{'in' if self.unit == 'column' else 'on'} {self.labels[place]}"


class Selection(NamedTuple):
    axis: Axis
    series: list[Series]
    total: int  # of all the series, shown or not


def select(x: Array, result: Result) -> Selection:
    table, values = result.table, next(iter(result.outputs.values()))
    if table is not None and result.dim % 2 == 0:
        axis, series, count = _columns(table, values, result.outputs.get("indices"))
    else:
        axis, series, count = _lines(x, values, result)
    if values.dtype.kind == "c":
        series, count = [part for own in series for part in _parts(own)][:MOST], 2 * count
    return Selection(axis, series, count)


def _columns(table: Table, values: Array, indices: Array | None) -> Selection:
    names, groups, spans = table.scanned[:MOST], table.groups, [("", np.arange(len(values)))]
    if groups:
        spans = [(groups.label(n), groups.rows(n)) for n in range(min(len(groups), MOST // len(names)))]
    series = [
        Series(name, label, rows, table.data[rows, j], values[rows, j], None if indices is None else indices[rows, j])
        for (label, rows), (j, name) in itertools.product(spans, enumerate(names))
    ]
    axis = Axis("row", unit="row")
    if table.date:
        dates = table.other_columns[table.date]
        axis = Axis(table.date, dates, read_times(dates, [rows for _, rows in spans]), "row")
    return Selection(axis, series, len(table.scanned) * (len(groups) if groups else 1))


def _lines(x: Array, values: Array, result: Result) -> Selection:
    """Along one dim of a tensor, or across a table's columns."""
    shape, table = x.shape or (1,), result.table
    dim, indices = result.dim % len(shape), result.outputs.get("indices")
    others, places = shape[:dim] + shape[dim + 1 :], np.arange(shape[dim])
    series = []
    for number in range(min(count := math.prod(others), MOST)):
        at = [int(place) for place in np.unravel_index(number, others)]
        key: tuple[Any, ...] = (*at[:dim], slice(None), *at[dim:]) if x.shape else (None,)
        name = f"x[{', '.join([*map(str, at[:dim]), ':', *map(str, at[dim:])])}]" if at else "x"
        if table is not None:
            name = f"row {number}" + (f", {table.other_columns[table.date][number]}" if table.date else "")
        series.append(Series(name, "", places, x[key], values[key], None if indices is None else indices[key]))
    if table is not None:
        return Selection(Axis("column", table.scanned, unit="column"), series, count)
    return Selection(Axis(f"index along dim {dim}" if others else "index"), series, count)


def _parts(series: Series) -> Iterator[Series]:
    for word, part in (("real", np.real), ("imaginary", np.imag)):
        given, scanned = (missing.rearrange(part, array) for array in (series.given, series.scanned))
        yield series._replace(name=f"{series.name}, {word} part", given=given, scanned=scanned)
