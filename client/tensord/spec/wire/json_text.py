"""JSON text to Python values, losing nothing that a tensor could hold."""

import json
import re
from collections import Counter
from typing import Any

import numpy as np

from tensord.spec import limits
from tensord.spec.errors import MalformedDataError, TooLargeError, show


class NegativeZero(int):
    """`-0`, as Go and jq write it: 0 in an integer tensor, and -0.0 in a floating one."""

    def __float__(self) -> float:
        return -0.0


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise MalformedDataError(f"the JSON key {show(key)} is given twice")
    return fields


# A bare NaN or Infinity becomes the string that means the same, so an infinite float can only be an overflow.
_plain = json.JSONDecoder(parse_constant=str, object_pairs_hook=_without_repeats)
_signed = json.JSONDecoder(
    parse_constant=str,
    object_pairs_hook=_without_repeats,
    parse_int=lambda text: NegativeZero() if text == "-0" else int(text),
)
_NEGATIVE_ZERO = re.compile(r"-0(?![.\deE])")
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_STEPS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff")
_BLOCK = 1 << 20


def _require_shallow(text: bytes, most: int) -> None:
    """It counts the brackets outside strings, which is quick even where parsing is not."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks, depth, is_quoted = text.translate(_STEPS, _NO_STRUCTURE), 0, False
    for begin in range(0, len(marks) if len(marks) > most else 0, _BLOCK):
        steps = np.frombuffer(marks[begin : begin + _BLOCK], np.int8)
        quotes = steps == ord('"')
        inside = np.logical_xor.accumulate(quotes) ^ is_quoted
        depths, is_quoted = np.add.accumulate(steps[~(inside | quotes)], dtype=np.int32), bool(inside[-1])
        if depth + depths.max(initial=0) > most:
            raise _too_deep()
        depth += int(depths[-1:].sum())


def _too_deep() -> TooLargeError:
    return TooLargeError(f"the JSON is nested too deeply; the limit is {limits.current.get().json_depth} levels")


def parse(data: bytes | memoryview, *, is_envelope: bool = False) -> Any:
    """A client, and an envelope whose parts are read one level down, rely on Python's own limit on depth."""
    if (own := limits.current.get()) is not limits.CEILINGS and not is_envelope and len(data) > own.json_depth:
        _require_shallow(bytes(data), own.json_depth)
    try:
        text = str(data, "utf-8-sig")
        return (_signed if _NEGATIVE_ZERO.search(text) else _plain).decode(text)
    except json.JSONDecodeError as error:
        raise MalformedDataError(f"not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}") from None
    except UnicodeDecodeError as error:
        raise MalformedDataError(f"not valid JSON: byte {error.start} is not UTF-8") from None
    except RecursionError:
        raise _too_deep() from None
    except MalformedDataError:
        raise
    except ValueError:
        raise MalformedDataError("an integer in the JSON has thousands of digits, and fits no dtype") from None


def parse_object(data: bytes | memoryview, *, is_envelope: bool = False) -> dict[str, Any]:
    value = parse(data, is_envelope=is_envelope)
    if not isinstance(value, dict):
        raise MalformedDataError(f"expected a JSON object of names and values, not {show(value)}")
    return value
