"""Parse JSON strictly, without losing anything that a tensor could hold, such as the sign of `-0`."""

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


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise MalformedDataError(f"the JSON key {show(key)} is given twice")
    return fields


# A bare NaN or Infinity becomes the string that means the same, so an infinite float can only be an overflow.
_decoder = json.JSONDecoder(parse_constant=str, object_pairs_hook=_reject_duplicate_keys)
_negative_zero_decoder = json.JSONDecoder(
    parse_constant=str,
    object_pairs_hook=_reject_duplicate_keys,
    parse_int=lambda text: NegativeZero() if text == "-0" else int(text),
)
_NEGATIVE_ZERO = re.compile(r"-0(?![.\deE])")
_NON_STRUCTURAL = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\1\1\xff\xff")
_BLOCK_BYTES = 1 << 20


def _check_depth(text: bytes, max_depth: int) -> None:
    """Raise an error if the text is nested too deeply. Counting brackets is quick even where parsing is slow."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks, depth, is_quoted = text.translate(_DEPTH_CHANGES, _NON_STRUCTURAL), 0, False
    for begin in range(0, len(marks) if len(marks) > max_depth else 0, _BLOCK_BYTES):
        changes = np.frombuffer(marks[begin : begin + _BLOCK_BYTES], np.int8)
        quotes = changes == ord('"')
        inside = np.logical_xor.accumulate(quotes) ^ is_quoted
        depths, is_quoted = np.add.accumulate(changes[~(inside | quotes)], dtype=np.int32), bool(inside[-1])
        if depth + depths.max(initial=0) > max_depth:
            raise _too_deep()
        depth += int(depths[-1:].sum())


def _too_deep() -> TooLargeError:
    return TooLargeError(f"the JSON is nested too deeply; the limit is {limits.current.get().json_depth} levels")


def parse(data: bytes | memoryview, *, is_envelope: bool = False) -> Any:
    """Parse JSON text, and enforce the service's limit on its depth.

    Only Python's recursion limit applies in a client, and to an envelope: a document whose parts are parsed and checked
    later.
    """
    if (current := limits.current.get()) is not limits.CEILINGS and not is_envelope and len(data) > current.json_depth:
        _check_depth(bytes(data), current.json_depth)
    try:
        text = str(data, "utf-8-sig")
        return (_negative_zero_decoder if _NEGATIVE_ZERO.search(text) else _decoder).decode(text)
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
