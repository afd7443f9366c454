"""The parts of a display, as plain text. `markup.py` writes them as HTML, and the command line to a terminal."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


class Sheet(NamedTuple):
    names: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[str] = ()  # the names of the columns that are set to the right

    @classmethod
    def of(cls, names: Sequence[str], records: Sequence[Mapping[str, str]], numeric: Collection[str] = ()) -> "Sheet":
        """Without the columns that no record fills."""
        filled = [name for name in names if any(record.get(name) for record in records)]
        return cls(filled, [[record.get(name, "") for name in filled] for record in records], numeric)


class Grid(NamedTuple):
    """Numbers, with a label for each row and column."""

    columns: Sequence[str]
    rows: Sequence[tuple[str, Sequence[str]]]


class Facts(NamedTuple):
    pairs: Sequence[tuple[str, str]]


class Listing(NamedTuple):
    title: str
    text: str
    is_open: bool = False  # in a notebook, without a click


class Heading(NamedTuple):
    title: str
    remark: str = ""


Block: TypeAlias = Sheet | Grid | Facts | Listing | Heading


def failure(error: Exception) -> Listing:
    return Listing(type(error).__name__, str(error), is_open=True)


def printable(text: str) -> str:
    """A file's or a service's text must not steer the terminal, or hide or reorder what is beside it."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def byte_size(count: int) -> str:
    """In the units that the service's settings take."""
    for power, unit in enumerate(_UNITS, 1):
        if count >= 1024 and count * 100 < 102_395 << 10 * power:  # or 1023.99 would be rounded to 1024.0
            return f"{count / 1024**power:.1f} {unit}"
    return f"{count} B"


def duration(seconds: float) -> str:
    return f"{seconds * 1000:,.3f} ms"


def listed(sizes: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, sizes))}]"
