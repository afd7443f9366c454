"""The units that may follow a number. Any other letters make an identifier, such as the ticker `7203 JP`."""

import re

CURRENCIES = (
    "AED|AUD|BRL|CAD|CHF|CNY|CZK|DKK|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KRW|MXN|NOK|NZD|PLN|RUB|SAR|SEK|SGD|THB|TRY|TWD"
    "|USD|ZAR"
)
_SYMBOLS = (
    "[nµμumcdk]?m|[nµμumk]?g|[nµμum]?s|[µμumcdh]?[lL]|[µμum]?mol|[µμumk]?(?:A|Ah|V)|[mkMGT]?(?:W|Wh|Wp|VA)"
    "|[kMG]?(?:Hz|J)|[hkMG]?Pa|k?N|Nm|[kM]?[Ω\N{OHM SIGN}]|[kKMGT]i?B|[kKMG]?(?:bit|bps)|[kM]?t|[kMG]?eV"
    "|[pnµμu]F|[nµμum]Sv|m?bar|k?cal|K|h|d|ha|dB[Am]?|mmHg|[°º][CF]?|deg[CF]|[‰℃℉%$€£]"
)
_WORDS = (
    "(?:sec|second|min|minute|hr|hour|day|week|month|yr|year|lb|pound|ton|tonne|gram|kilo|kg|mile|yard|meter|metre"
    "|liter|litre|gallon|acre|byte|volt|watt|amp|ohm|degree|unit|item|piece|pc|point|euro|dollar|cent)s?"
    "|in|inch|inches|ft|feet|yd|mi|km|oz|gal|sqm|sqft|mph|kph|kmh|kwh|mpg|rpm|bpm|fps|ppm|ppb|psi|atm|hp|lux|lx|px|deg"
    "|rad|pts|percent|stk|stück|std|kr|zł|kč|円|元"
)
_FACTOR = rf"(?:{_SYMBOLS}|{CURRENCIES}|(?i:{_WORDS})\.?)[²³23]?"
_UNIT = re.compile(rf"{_FACTOR}(?:[/·]{_FACTOR})*")
_JOINED_LETTERS = "mgshVW"  # Another single letter needs a space before it, or 12A would not be a seat.
_DECADE = re.compile(r"[0-9]{4}s")


def is_unit(unit: str, cell: str) -> bool:
    """Return whether the text at the end of a cell is a unit."""
    is_joined_letter = len(unit) == 1 and unit.isascii() and cell[-2].isdigit()
    if is_joined_letter and (unit not in _JOINED_LETTERS or _DECADE.fullmatch(cell)):
        return False
    return _UNIT.fullmatch(unit) is not None
