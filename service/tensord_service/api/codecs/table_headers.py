"""Put a table's notes and warnings in reply headers, for the formats that have no other place for them."""

import re
from collections.abc import Mapping
from typing import Any

from tensord.spec.errors import show

# By default, nginx answers 502 if all the headers of a reply take more than 4096 bytes.
_TOTAL_BYTES = 3000
_LEFT_OUT_BYTES = 1500
_UNSAFE = re.compile(r"[^ -~]")
_SEE_JSON = "a reply in JSON has them all"


def table_headers(report: Mapping[str, Any], *, with_left_out: bool) -> list[tuple[bytes, bytes]]:
    """Return one header for each warning and note. They hold a user's text, so they are escaped and bounded."""
    notes = list(report["notes"])
    if with_left_out and report["left_out"]:
        notes.insert(0, _describe_left_out(report["left_out"]))
    lines = [(b"tensord-warning", text) for text in report["warnings"]] + [(b"tensord-note", text) for text in notes]

    headers, room = [], _TOTAL_BYTES
    for name, text in lines:
        value = _escape(text).encode()
        if (size := len(name) + len(value) + len(": \r\n")) <= room:
            headers.append((name, value))
            room -= size
    if omitted := len(lines) - len(headers):
        headers.append((b"tensord-note", f"{omitted} more notes do not fit the headers; {_SEE_JSON}".encode()))
    return headers


def _describe_left_out(reasons: Mapping[str, str]) -> str:
    items: list[str] = []
    room = _LEFT_OUT_BYTES
    for name, reason in reasons.items():
        item = _escape(f"{show(name)} ({reason})")
        if (room := room - len(item) - len(", ")) < 0:
            items.append(f"{len(reasons) - len(items)} more columns; {_SEE_JSON}")
            break
        items.append(item)
    return "left out " + ", ".join(items)


def _escape(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
