"""Write blocks and JSON to standard output. Nothing is wrapped or truncated, so lines can be copied and searched."""

import json
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import typer
from rich.cells import cell_len

from tensord._display.blocks import Block, KeyValues, Listing, TextTable, printable

_MAX_COLUMN_WIDTH = 40  # A longer cell shifts the rest of its row, and does not widen the column.


def print_json(document: Any) -> None:
    typer.echo(json.dumps(document, indent=2))


def print_blocks(blocks: Iterable[Block]) -> None:
    text = "\n\n".join(filter(None, ("\n".join(_lines(block)) for block in blocks)))
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def _lines(block: Block) -> Iterator[str]:
    match block:
        case TextTable(names, rows, numeric) if rows:
            head, *body = _aligned([names, *rows], [j for j, name in enumerate(names) if name in numeric])
            yield from (typer.style(head, bold=True), *body)
        case KeyValues(pairs):
            yield from _aligned(pairs)
        case Listing(title, text):
            yield from (typer.style(printable(title), bold=True), *map(printable, text.rstrip("\n").split("\n")))


def _aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> Iterator[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [
        max([n for n in map(cell_len, column) if n <= _MAX_COLUMN_WIDTH], default=0)
        for column in zip(*cells, strict=True)
    ]
    for row in cells:
        padded = [(cell, " " * (width - cell_len(cell))) for cell, width in zip(row, widths, strict=True)]
        yield "  ".join(pad + cell if j in right else cell + pad for j, (cell, pad) in enumerate(padded)).rstrip()
