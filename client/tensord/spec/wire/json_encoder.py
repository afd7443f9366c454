"""A reply as JSON: nested data, valid for any parser, and written a block at a time."""

import itertools
import json
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import NotAcceptableError
from tensord.spec.sizes import Shape
from tensord.spec.wire import SAFETENSORS

MAX_TEXT_ITEMS = 1 << 26
_BLOCK_ITEMS = 1 << 14
_NOT_FINITE = re.compile(r"NaN|-?Infinity")
_compact = json.JSONEncoder(separators=(",", ":"), default=lambda z: (z.real, z.imag), check_circular=False).encode


def item_count(shape: Shape) -> int:
    """How many numbers and lists a tensor's data has. An empty tensor can have any number of lists."""
    return sum(itertools.accumulate(shape, operator.mul, initial=1))


def count_reply_items(shapes: Iterable[Shape]) -> int:
    """Those of a whole reply in text, within the limit."""
    if (items := sum(map(item_count, shapes))) > MAX_TEXT_ITEMS:
        raise NotAcceptableError(f"as text, a reply holds {MAX_TEXT_ITEMS} items, not {items}; accept {SAFETENSORS}")
    return items


def reply_chunks(outputs: Mapping[str, Array], rest: Mapping[str, Any]) -> Iterator[bytes]:
    yield b'{"outputs":{'
    for position, (name, array) in enumerate(outputs.items()):
        yield b"," * bool(position) + _compact(name).encode() + b":"
        yield from tensor_chunks(array)
    yield b"}," + _compact(rest)[1:].encode() if rest else b"}}"


def tensor_chunks(array: Array) -> Iterator[bytes]:
    yield f'{{"dtype":"{dtypes.NAMES[array.dtype]}","shape":{_compact(array.shape)},"data":'.encode()
    data, mask = missing.split(array)
    yield from _data_chunks(data)
    if mask is not None:
        yield b',"mask":'
        yield from _data_chunks(mask)
    yield b"}"


def _data_chunks(array: Array) -> Iterator[bytes]:
    if item_count(array.shape) <= _BLOCK_ITEMS:
        yield _data(array)
        return
    rows = _BLOCK_ITEMS // item_count(array.shape[1:])
    for begin in range(0, len(array), rows or 1):
        yield b"," if begin else b"["
        if rows:
            yield _data(array[begin : begin + rows])[1:-1]
        else:
            yield from _data_chunks(array[begin])
    yield b"]"


def _data(array: Array) -> bytes:
    text = _compact(array.tolist())
    if "N" in text or "I" in text:
        text = _NOT_FINITE.sub(r'"\g<0>"', text)
    return text.encode()
