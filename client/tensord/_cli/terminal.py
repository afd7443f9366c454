"""Write blocks and JSON to standard output. Nothing is wrapped or cut, so a line can be copied or searched."""

import json
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import typer
from rich.cells import cell_len

from tensord._display.blocks import Block, Facts, Listing, Sheet, printable

_WIDEST = 40  # a longer cell pushes on the rest of its own row alone


def print_json(document: Any) -> None:
    typer.echo(json.dumps(document, indent=2))


def print_blocks(blocks: Iterable[Block]) -> None:
    text = "\n\n".join(filter(None, ("\n".join(_lines(block)) for block in blocks)))
    encoding = sys.stdout.encoding or "utf-8"
    typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def _lines(block: Block) -> Iterator[str]:
    match block:
        case Sheet(names, rows, numeric) if rows:
            head, *body = _aligned([names, *rows], [j for j, name in enumerate(names) if name in numeric])
            yield from (typer.style(head, bold=True), *body)
        case Facts(pairs):
            yield from _aligned(pairs)
        case Listing(title, text):
            yield from (typer.style(printable(title), bold=True), *map(printable, text.rstrip("\n").split("\n")))


def _aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> Iterator[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max([n for n in map(cell_len, own) if n <= _WIDEST], default=0) for own in zip(*cells, strict=True)]
    for row in cells:
        padded = [(cell, " " * (width - cell_len(cell))) for cell, width in zip(row, widths, strict=True)]
        yield "  ".join(pad + cell if j in right else cell + pad for j, (cell, pad) in enumerate(padded)).rstrip()
