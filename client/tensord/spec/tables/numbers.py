"""Parse numbers as people write them: with either decimal mark, thousands separators, currencies or units."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from tensord.spec.tables import units

Mark: TypeAlias = Literal[".", ","]

MISSING = {
    "", "na", "n/a", "n.a.", "n.a", "<na>", "na_real_", "na_integer_", "nat", "none", "nil", "missing", "undefined",
    "nan", "-nan", "+nan", "-nan(ind)", "1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan",  # NaN, as C libraries print it
    "null", "(null)", "[null]", "<null>", "\\n",  # databases
    "#n/a", "#na", "#n/a n/a", "#nv", "#n/d", "#n/b", "#null!", "(blank)",  # spreadsheets, in several languages
    ".", "..", "...", ":", "?", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}",  # statistics packages and offices
}  # fmt: skip
PLAIN = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")  # Python's own notation
_INFINITY = re.compile(r"[+-]?(?:inf|infinity)", re.IGNORECASE | re.ASCII)
_UNIT = "[%$\xa2-\xa5\u20a0-\u20c0\uffe0\uffe1\uffe5\uffe6]"  # percent, and the currency signs
_FORMATTED = re.compile(
    rf"(?P<sign>[+-]?)(?:(?P<before>{_UNIT})\s*(?P<inner>[+-]?))?"
    rf"(?P<digits>[0-9.,](?:[0-9.,'\s]*[0-9.,])?)(?P<exponent>[eE][+-]?[0-9]+)?(?P<trailing>-?)\s?(?P<after>{_UNIT})?"
)
_IN_BRACKETS = re.compile(rf"({_UNIT})?\s*\((.*)\)\s?({_UNIT})?")
_UNIT_AFTER = re.compile(r"(?P<number>.*[0-9])\s*(?P<unit>(?:[^\W\d_]|[°‰℃℉])(?:[^\W\d_]|[/·°.$%]){0,11}[23]?)")
# Other capitals before a number, as in INV 1001, make an identifier.
_CURRENCY_BEFORE = re.compile(rf"(?P<unit>[A-Z]{{1,2}}\$|kr\.?|Rs\.?|Fr\.|{units.CURRENCIES})\s*(?P<number>.+)")
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_TO_ASCII = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_TO_ASCII |= {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}  # full-width forms


def _digits_pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}(?P<sep>[{other}'\s])(?:(?:[0-9]{{3}}(?P=sep))*|(?:[0-9]{{2}}(?P=sep))*)[0-9]{{3}}"
    return re.compile(rf"(?=.*[0-9])(?P<whole>[0-9]*|{grouped})(?:[{mark}](?P<fraction>[0-9]*))?")


_DIGITS = {".": _digits_pattern(".", ","), ",": _digits_pattern(",", ".")}


class Number(NamedTuple):
    """A cell in Python's notation, as read with each decimal mark. A reading is None if the cell rules it out."""

    with_point: str | None
    with_comma: str | None
    unit: str = ""

    def with_mark(self, mark: Mark) -> str | None:
        return self.with_point if mark == "." else self.with_comma


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_nan(cell: str) -> bool:
    """Return whether the cell is NaN. That implies a numeric column, whereas NA could be a name."""
    return cell.lstrip("+-") in ("nan", "NaN", "NAN")


def present(cells: Iterable[str]) -> list[str]:
    """Return the cells that are not missing values."""
    return [cell for cell in cells if cell.lower() not in MISSING]


def is_number(cell: str) -> bool:
    return parse(cell) is not None


def is_plain(cell: str) -> bool:
    return PLAIN.fullmatch(cell) is not None


def spell(number: complex) -> str:
    """Return a number as it is written in a table."""
    text = str(number)
    return _NOT_FINITE.get(text, text)


def unit_of(cell: str) -> str | None:
    """Return the unit of a cell such as `5 kg`, or None if it is not such a cell."""
    return quantity.unit if (quantity := parse_quantity(cell)) else None


def parse_quantity(cell: str) -> Number | None:
    """Return the readings of a number that has the name of a unit or a currency, or None if the cell is not one."""
    if len(cell) >= 64:
        return None
    after = _UNIT_AFTER.fullmatch(cell)
    if not (parts := after if after and units.is_unit(after["unit"], cell) else _CURRENCY_BEFORE.fullmatch(cell)):
        return None
    number = parse(parts["number"].strip())
    return number._replace(unit=parts["unit"]) if number and not number.unit else None


def parse(cell: str) -> Number | None:
    """Return the readings of a cell as a number, or None if it is not one."""
    if len(cell) > 400:  # The largest float64, written out, has 309 digits.
        text = cell.removeprefix("+")
        return Number(text, None if "." in text else text) if is_plain(cell) else None
    cell = cell.translate(_TO_ASCII)
    if _INFINITY.fullmatch(cell):
        return Number(cell, cell)
    if brackets := _IN_BRACKETS.fullmatch(cell):  # as accountants write a negative number
        cell = "-" + "".join(brackets.groups(""))
    if not (parts := _FORMATTED.fullmatch(cell)):
        return None
    sign = parts["sign"] + (parts["inner"] or "") + parts["trailing"]
    readings = [_to_python_notation(parts["digits"], mark) for mark in _DIGITS]
    if len(sign) > 1 or not any(readings):
        return None
    with_point, with_comma = (text and sign.strip("+") + text + (parts["exponent"] or "") for text in readings)
    return Number(with_point, with_comma, (parts["before"] or "") + (parts["after"] or ""))


def _to_python_notation(digits: str, mark: str) -> str | None:
    if not (parts := _DIGITS[mark].fullmatch(digits)):
        return None
    whole = parts["whole"].replace(parts["sep"], "") if parts["sep"] else parts["whole"]
    return whole if parts["fraction"] is None else f"{whole}.{parts['fraction']}"
