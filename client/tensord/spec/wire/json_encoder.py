"""Encode a reply as strict JSON with nested data, in chunks of bounded size."""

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
_dumps = json.JSONEncoder(separators=(",", ":"), default=lambda z: (z.real, z.imag), check_circular=False).encode


def item_count(shape: Shape) -> int:
    """Return how many numbers and lists a tensor's data has in JSON. Even an empty tensor can have many lists."""
    return sum(itertools.accumulate(shape, operator.mul, initial=1))


def count_reply_items(shapes: Iterable[Shape]) -> int:
    """Return the total `item_count` of a reply, or raise an error if it is too large to send as text."""
    if (items := sum(map(item_count, shapes))) > MAX_TEXT_ITEMS:
        raise NotAcceptableError(f"a text reply has at most {MAX_TEXT_ITEMS} items, not {items}; accept {SAFETENSORS}")
    return items


def reply_chunks(outputs: Mapping[str, Array], fields: Mapping[str, Any]) -> Iterator[bytes]:
    """Yield a JSON object with the tensors under `outputs`, followed by the other `fields`."""
    yield b'{"outputs":{'
    for position, (name, array) in enumerate(outputs.items()):
        yield b"," * bool(position) + _dumps(name).encode() + b":"
        yield from tensor_chunks(array)
    yield b"}," + _dumps(fields)[1:].encode() if fields else b"}}"


def tensor_chunks(array: Array) -> Iterator[bytes]:
    yield f'{{"dtype":"{dtypes.NAMES[array.dtype]}","shape":{_dumps(array.shape)},"data":'.encode()
    data, mask = missing.split(array)
    yield from _data_chunks(data)
    if mask is not None:
        yield b',"mask":'
        yield from _data_chunks(mask)
    yield b"}"


def _data_chunks(array: Array) -> Iterator[bytes]:
    if item_count(array.shape) <= _BLOCK_ITEMS:
        yield _encode_block(array)
        return
    rows = _BLOCK_ITEMS // item_count(array.shape[1:])
    for begin in range(0, len(array), rows or 1):
        yield b"," if begin else b"["
        if rows:
            yield _encode_block(array[begin : begin + rows])[1:-1]
        else:
            yield from _data_chunks(array[begin])
    yield b"]"


def _encode_block(array: Array) -> bytes:
    text = _dumps(array.tolist())
    if "N" in text or "I" in text:
        text = _NOT_FINITE.sub(r'"\g<0>"', text)
    return text.encode()
