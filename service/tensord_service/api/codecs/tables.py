"""Read a table from a CSV body, and report its notes and warnings in the reply's headers."""

import re
from collections.abc import Mapping
from typing import Any

from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.tables.cells import CsvOptions, read_cells
from tensord.spec.tables.table import Table, make_table, split_names
from tensord_service.api.codecs.queries import pop_flag

MAX_TABLE_CELLS = 1 << 25

# By default, nginx answers 502 if all the headers of a reply take more than 4096 bytes.
_TOTAL_BYTES = 3000
_LEFT_OUT_BYTES = 1500
_UNSAFE = re.compile(r"[^ -~]")
_SEE_JSON = "a reply in JSON has them all"


def read_table(body: memoryview, options: dict[str, str]) -> Table:
    """Parse a CSV body. The query parameters that describe the table, except `dtype`, are removed from `options`."""
    header, skip, columns = pop_flag(options, "header"), options.pop("skip", None), options.pop("columns", None)
    if skip is not None and not (skip.isdecimal() and len(skip) < 10):
        raise InvalidArgumentError(f"skip is {show(skip)}; use a number of lines")

    layout = CsvOptions(options.pop("delimiter", None), header, None if skip is None else int(skip))
    cells = read_cells(body, layout, MAX_TABLE_CELLS)
    names, dtype = None if columns is None else split_names(columns), options.get("dtype", options.get("arg.dtype"))
    return make_table(cells, names, options.pop("decimal", None), dtype=dtype)


def table_headers(report: Mapping[str, Any], *, with_left_out: bool) -> list[tuple[bytes, bytes]]:
    """Return one header for each warning and note. They hold a user's text, so they are escaped and bounded."""
    notes = list(report["notes"])
    if with_left_out and report["left_out"]:
        notes.insert(0, _describe_left_out(report["left_out"]))
    lines = [(b"tensord-warning", text) for text in report["warnings"]] + [(b"tensord-note", text) for text in notes]

    headers, remaining = [], _TOTAL_BYTES
    for name, text in lines:
        value = _escape(text).encode()
        if (size := len(name) + len(value) + len(": \r\n")) <= remaining:
            headers.append((name, value))
            remaining -= size
    if omitted := len(lines) - len(headers):
        headers.append((b"tensord-note", f"{omitted} more notes do not fit the headers; {_SEE_JSON}".encode()))
    return headers


def _describe_left_out(reasons: Mapping[str, str]) -> str:
    items: list[str] = []
    remaining = _LEFT_OUT_BYTES
    for name, reason in reasons.items():
        item = _escape(f"{show(name)} ({reason})")
        if (remaining := remaining - len(item) - len(", ")) < 0:
            items.append(f"{len(reasons) - len(items)} more columns; {_SEE_JSON}")
            break
        items.append(item)
    return "left out " + ", ".join(items)


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
