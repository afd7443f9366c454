"""The building blocks of a display, as plain text. `markup.py` renders them as HTML, and the CLI for a terminal."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


class TextTable(NamedTuple):
    names: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[str] = ()  # The names of the right-aligned columns.

    @classmethod
    def from_records(
        cls, names: Sequence[str], records: Sequence[Mapping[str, str]], numeric: Collection[str] = ()
    ) -> "TextTable":
        """Build a table from one dict for each row, leaving out the columns that are empty in every row."""
        filled = [name for name in names if any(record.get(name) for record in records)]
        return cls(filled, [[record.get(name, "") for name in filled] for record in records], numeric)


class Grid(NamedTuple):
    """Numbers, with a label for each row and column."""

    columns: Sequence[str]
    rows: Sequence[tuple[str, Sequence[str]]]


class KeyValues(NamedTuple):
    pairs: Sequence[tuple[str, str]]


class Listing(NamedTuple):
    """Preformatted text under a title."""

    title: str
    text: str
    is_open: bool = False  # Whether a notebook shows it expanded.


class Heading(NamedTuple):
    title: str
    remark: str = ""


Block: TypeAlias = TextTable | Grid | KeyValues | Listing | Heading


def error_block(error: Exception) -> Listing:
    return Listing(type(error).__name__, str(error), is_open=True)


def printable(text: str) -> str:
    """Escape control characters, so that text from a file or a service cannot control the terminal or hide output."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def byte_size(count: int) -> str:
    """Format a number of bytes in the binary units that the service's settings accept."""
    for power, unit in enumerate(_UNITS, 1):
        if count >= 1024 and count * 100 < 102_395 << 10 * power:  # Otherwise 1023.99 would print as 1024.0.
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count} B"


def format_ms(seconds: float) -> str:
    return f"{seconds * 1000:,.3f} ms"


def format_list(sizes: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, sizes))}]"
