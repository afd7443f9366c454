"""The safetensors format, over a memoryview. The library's own loader copies, and lacks bfloat16 for NumPy."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

from tensord.spec import dtypes
from tensord.spec.buffers import ALIGNMENT
from tensord.spec.dtypes import Array
from tensord.spec.errors import DTypeError, MalformedDataError, TooLargeError, naming, show
from tensord.spec.sizes import checked_shape
from tensord.spec.wire import json_text
from tensord.spec.wire.raw import Body, array_chunks, array_over

MAX_HEADER_BYTES = 16 << 20

_DTYPES = {
    "BOOL": dtypes.bool_,
    "I8": dtypes.int8, "I16": dtypes.int16, "I32": dtypes.int32, "I64": dtypes.int64,
    "U8": dtypes.uint8, "U16": dtypes.uint16, "U32": dtypes.uint32, "U64": dtypes.uint64,
    "F16": dtypes.float16, "BF16": dtypes.bfloat16, "F32": dtypes.float32, "F64": dtypes.float64,
    "C64": dtypes.complex64,
}  # fmt: skip
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_compact = json.JSONEncoder(separators=(",", ":")).encode


def encode(tensors: Mapping[str, Array], rest: Mapping[str, Any]) -> Body:
    """`rest` goes under the metadata key `tensord`, as JSON."""
    header: dict[str, Any] = dict.fromkeys(tensors)
    widest_first = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # so that each one is aligned
    paired, end = [], 0
    for name in widest_first:
        array = tensors[name]
        dtype, shape = dtypes.native(array.dtype), array.shape
        if dtype == dtypes.complex128:
            dtype, shape = dtypes.float64, (*shape, 2)
            paired.append(name)
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (end, end + array.nbytes)}
        end += array.nbytes
    if paired:
        rest = {**rest, "complex128": paired}
    if rest:
        header["__metadata__"] = {"tensord": _compact(rest)}
    text = _compact(header).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    head: list[bytes | memoryview] = [len(text).to_bytes(8, "little") + text]
    chunks = itertools.chain(head, *[array_chunks(tensors[name]) for name in widest_first])
    return Body(8 + len(text) + end, chunks)


def decode(body: memoryview) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors, as views of `body` in the header's order, and the JSON rest."""
    length = int.from_bytes(body[:8], "little")
    if length > len(body) - 8:
        raise MalformedDataError(f"not safetensors: it claims a header of {length} bytes, but has {len(body)} in all")
    if length > MAX_HEADER_BYTES:
        raise TooLargeError(f"the safetensors header has {length} bytes; the limit is {MAX_HEADER_BYTES}")
    with naming("safetensors header"):
        header = json_text.parse_object(bytes(body[8 : 8 + length]))
        rest = _rest(header.pop("__metadata__", None))
    paired = rest.pop("complex128", [])
    if not isinstance(paired, list) or not all(isinstance(name, str) and name in header for name in paired):
        raise MalformedDataError(f"the metadata's complex128 must list tensors in the header, not {show(paired)}")

    data, pairs = body[8 + length :], set(paired)
    spans = {name: _span(name, entry) for name, entry in header.items()}
    _check_tiling(spans, len(data))
    tensors = {}
    for name, entry in header.items():
        with naming(f"tensor {show(name)}"):
            tensors[name] = _tensor(entry, data[slice(*spans[name])], is_pair=name in pairs)
    return tensors, rest


def _rest(metadata: object) -> dict[str, Any]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not isinstance(text := metadata.get("tensord", "{}"), str):
        raise MalformedDataError("__metadata__ must map names to strings")
    return json_text.parse_object(text.encode(errors="replace"))


def _span(name: str, entry: object) -> tuple[int, int]:
    match entry:
        case {"dtype": _, "shape": _, "data_offsets": [int(begin), int(end)]} if 0 <= begin <= end:
            return begin, end
    raise MalformedDataError(f"tensor {show(name)} needs dtype, shape and data_offsets [begin, end] in its header")


def _check_tiling(spans: Mapping[str, tuple[int, int]], size: int) -> None:
    reached = 0
    for name, (begin, end) in sorted(spans.items(), key=lambda item: item[1]):
        if begin != reached:
            raise MalformedDataError(
                f"tensor {show(name)} starts at byte {show(begin)}, not {show(reached)}; "
                "tensors may not overlap or leave gaps"
            )
        reached = end
    if reached != size:
        raise MalformedDataError(f"the safetensors header describes {show(reached)} bytes of data, but {size} follow")


def _tensor(entry: Mapping[str, Any], data: memoryview, *, is_pair: bool) -> Array:
    code, sizes = entry["dtype"], entry["shape"]
    if not isinstance(code, str) or code not in _DTYPES:
        raise DTypeError(f"dtype {show(code)} is not supported; use one of {', '.join(_DTYPES)}")
    if not is_pair:
        return array_over(data, _DTYPES[code], checked_shape(sizes))
    if code != "F64" or not isinstance(sizes, list) or sizes[-1:] != [2]:
        raise MalformedDataError("complex128 travels as F64 with a last dim of 2")
    return array_over(data, dtypes.complex128, checked_shape(sizes[:-1]))
