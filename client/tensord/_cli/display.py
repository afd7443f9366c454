"""What the command shows. Results go to standard output, and everything else to standard error."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TimeRemainingColumn, TransferSpeedColumn
from rich.table import Table
from rich.text import Text

from tensord._cli.outputs import Result
from tensord.spec.errors import NotAcceptableError
from tensord.spec.tables.results import Column, csv_chunks
from tensord.spec.wire import json_writing

_EDGE_ROWS = 10
_MOST_NAMED = 12
_LONG_BYTES, _LONG_SECONDS = 16 << 20, 1.0


def _printable(text: str) -> str:
    """A file's text must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(text: str) -> None:
    print(f"tensord: {_printable(text)}", file=sys.stderr, flush=True)


def describe_table(report: Mapping[str, Any]) -> None:
    for note in report["notes"]:
        say(note)
    if report["left_out"]:
        say("left out " + ", ".join(f"{name} ({reason})" for name, reason in report["left_out"].items()))
    for warning in report["warnings"]:
        say(f"warning: {warning}")


@contextmanager
def transfer_progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """A bar on the terminal, for a transfer that is large or turns out slow."""
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    tasks: dict[str, TaskID] = {}
    began: dict[str, float] = {}

    def update(direction: str, done: int, total: int | None) -> None:
        if direction not in tasks:
            waited = time.monotonic() - began.setdefault(direction, time.monotonic())
            if (total or done) < _LONG_BYTES and waited < _LONG_SECONDS:
                return
            bars.start()
            tasks[direction] = bars.add_task(direction, total=total)
        bars.update(tasks[direction], completed=done)

    try:
        yield update
    finally:
        if tasks:
            bars.stop()


def print_result(result: Result) -> None:
    """A terminal gets the first and last rows. A pipe gets everything: a table as CSV, and a tensor as JSON."""
    if not sys.stdout.isatty():
        if result.table is None:
            sys.stdout.buffer.writelines(json_writing.reply_chunks(result.outputs, {}))
            sys.stdout.buffer.write(b"\n")
        else:
            sys.stdout.buffer.writelines(csv_chunks(result.columns()))
        sys.stdout.buffer.flush()
        return
    try:
        _print_columns(result.columns())
    except NotAcceptableError:
        for name, array in result.outputs.items():
            print(f"{name}: {array.dtype}, shape {array.shape}\n{np.array2string(array)}")


def _print_columns(columns: list[Column]) -> None:
    console, count = Console(), len(columns[0].values)
    spans = [slice(count)] if count <= 3 * _EDGE_ROWS else [slice(_EDGE_ROWS), slice(count - _EDGE_ROWS, count)]

    def cells(column: Column) -> list[str]:
        first, *rest = [list(map(_printable, column.cells(span))) for span in spans]
        return [_printable(column.name), *first, *(["...", *rest[0]] if rest else [])]

    shown = [(column, cells(column)) for column in columns[: 4 * _MOST_NAMED]]
    numbers = cells(Column("row", np.arange(count)))
    # Columns that do not fit side by side go on in another block below, so that no number is cut short.
    while shown:
        table, room = Table(box=box.SIMPLE_HEAD, pad_edge=False), console.width - max(map(len, numbers)) - 2
        table.add_column("row", justify="right")
        block: list[list[str]] = [numbers]
        while shown and ((room := room - max(Text(cell).cell_len for cell in shown[0][1]) - 3) >= 0 or len(block) == 1):
            column, texts = shown.pop(0)
            table.add_column(Text(texts[0]), justify="left" if column.is_text else "right", overflow="fold")
            block.append(texts)
        for row in list(zip(*block, strict=True))[1:]:
            table.add_row(*map(Text, row))
        console.print(table)
    if len(spans) > 1 or len(columns) > 4 * _MOST_NAMED:
        say(f"this is part of {count} rows and {len(columns)} columns; -o FILE.csv writes them all")


def summarize(result: Result) -> None:
    """For the running extremes of a table's columns: where each ended."""
    table = result.table
    if table is None or "indices" not in result.outputs or result.dim % 2:
        return
    end = 0 if result.reverse else -1
    word = "lowest" if result.op == "cummin" else "highest"
    for j, name in enumerate(table.scanned[:_MOST_NAMED]):
        row = int(result.outputs["indices"][end, j])
        date = f" on {table.others[table.date][row]}," if table.date and table.others[table.date][row] else ""
        say(f"{name}: {word} {result.outputs['values'][end, j]}{date} at row {row}")
