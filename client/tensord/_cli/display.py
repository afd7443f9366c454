"""Print the results and messages of the CLI. Results go to standard output, and everything else to standard error."""

import itertools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tensord._cli.outputs import Result
from tensord._display.blocks import printable
from tensord.spec import missing, wire
from tensord.spec.errors import NotAcceptableError, format_count
from tensord.spec.ops import OPS, scans
from tensord.spec.tables.numbers import is_missing
from tensord.spec.wire import json_encoder

if TYPE_CHECKING:
    from tensord.spec.tables.results import ResultColumn

_EDGE_ROWS = 10
_MAX_SUMMARY_LINES, _MAX_COLUMNS = 12, 48


def say(text: str) -> None:
    """Print a message to standard error."""
    print(f"tensord: {printable(text)}", file=sys.stderr, flush=True)


def describe_table(report: Mapping[str, Any]) -> None:
    for note in report["notes"]:
        say(note)
    if report["left_out"]:
        say("left out " + ", ".join(f"{name} ({reason})" for name, reason in report["left_out"].items()))
    for warning in report["warnings"]:
        say(f"warning: {warning}")


def print_result(result: Result) -> None:
    """Print the first and last rows to a terminal, or everything to a pipe: a table as CSV, and a tensor as JSON."""
    if not sys.stdout.isatty():
        if result.table is None:
            sys.stdout.buffer.writelines(json_encoder.reply_chunks(result.outputs, {}))
            sys.stdout.buffer.write(b"\n")
        else:
            sys.stdout.buffer.writelines(result.table_chunks(wire.CSV))
        sys.stdout.buffer.flush()
        return
    try:
        _print_columns(result.columns())
    except NotAcceptableError:
        for name, array in result.outputs.items():
            print(f"{name}: {array.dtype}, shape {array.shape}\n{array}")


def _print_columns(columns: list["ResultColumn"]) -> None:
    from tensord.spec.tables.results import ResultColumn  # pyarrow is slow to import.

    console, count = Console(), len(columns[0].values)
    spans = [slice(count)] if count <= 3 * _EDGE_ROWS else [slice(_EDGE_ROWS), slice(count - _EDGE_ROWS, count)]

    def cells(column: "ResultColumn") -> list[Text]:
        first, *rest = [column.cells(span) for span in spans]
        return [Text(printable(cell)) for cell in (column.name, *first, *(["...", *rest[0]] if rest else []))]

    def width(block: list["ResultColumn"]) -> int:
        return sum(max(cell.cell_len for cell in cells(column)) + 3 for column in block)

    # Columns that do not fit the terminal go in another table below, so that no number is cut short. A column of
    # indices stays next to its dates.
    numbers = ResultColumn("row", np.arange(count))
    blocks = [[numbers]]
    for _, grouped in itertools.groupby(columns[:_MAX_COLUMNS], lambda column: column.source or column.name):
        group = list(grouped)
        if len(blocks[-1]) > 1 and width(blocks[-1] + group) > console.width:
            blocks.append([numbers])
        blocks[-1] += group
    for block in blocks:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        names, *rows = zip(*map(cells, block), strict=True)
        for name, column in zip(names, block, strict=True):
            table.add_column(name, justify="left" if column.is_text else "right", overflow="fold")
        for row in rows:
            table.add_row(*row)
        console.print(table)
    if len(spans) > 1 or len(columns) > _MAX_COLUMNS:
        size = f"{format_count(count, 'row')} and {format_count(len(columns), 'column')}"
        say(f"this is part of {size}; -o FILE.csv writes them all")


def summarize(result: Result) -> None:
    """Print each column's final lowest or highest value and its row, by group, for `cummin` or `cummax` of a table."""
    table = result.table
    if table is None or OPS[result.op].function not in (scans.cummin, scans.cummax) or result.dim % 2:
        return
    groups, (_, mask) = table.groups, missing.split(table.data)
    spans = {"": np.arange(len(table.data))}
    if groups is not None:
        shown = range(min(len(groups), max(_MAX_SUMMARY_LINES // len(table.scanned), 1)))
        spans = {f" for {groups.label(group)}": groups.rows(group) for group in shown}
    word = "lowest" if OPS[result.op].function is scans.cummin else "highest"
    for (j, name), (group, rows) in itertools.product(enumerate(table.scanned[:_MAX_SUMMARY_LINES]), spans.items()):
        present = rows if mask is None else rows[~mask[rows, j]]
        if not len(present):
            say(f"{name}{group}: every value is missing")
            continue
        last = present[0 if result.reverse else -1]
        row = int(result.outputs["indices"][last, j])
        day = table.other_columns[table.date][row] if table.date else ""
        date = "" if is_missing(day) else f" on {day},"
        [value] = table.result_column(result.op, 0, result.outputs["values"][last : last + 1], j)
        say(f"{name}{group}: {word} {value!s}{date} at row {row}")
    if groups and len(groups) > len(spans):
        say(f"that is {len(spans)} of {len(groups)} groups; the result has them all")
