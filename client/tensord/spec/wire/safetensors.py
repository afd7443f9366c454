"""The safetensors format, over a memoryview. The library's own loader copies, and lacks bfloat16 for NumPy."""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tensord.spec import dtypes, missing
from tensord.spec.buffers import ALIGNMENT
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import DTypeError, MalformedDataError, TooLargeError, error_prefix, show
from tensord.spec.sizes import Shape, validate_shape
from tensord.spec.wire import json_text
from tensord.spec.wire.raw import ArrayChunks, Body, check_size, view_as_array

MAX_HEADER_BYTES = 16 << 20
MAX_FILE_HEADER_BYTES = 100_000_000  # the library's own limit
_SHORT_HEADER_BYTES = 1 << 10

_DTYPES = {
    "BOOL": dtypes.bool_,
    "I8": dtypes.int8, "I16": dtypes.int16, "I32": dtypes.int32, "I64": dtypes.int64,
    "U8": dtypes.uint8, "U16": dtypes.uint16, "U32": dtypes.uint32, "U64": dtypes.uint64,
    "F16": dtypes.float16, "BF16": dtypes.bfloat16, "F32": dtypes.float32, "F64": dtypes.float64,
    "C64": dtypes.complex64,
}  # fmt: skip
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_compact = json.JSONEncoder(separators=(",", ":")).encode


class _Entry(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    span: slice


class Contents(NamedTuple):
    """Where the tensors are, in any body that has the same header and length."""

    start: int
    entries: list[_Entry]
    masks: Any

    def tensors(self, body: memoryview) -> dict[str, Array]:
        data = body[self.start :]
        tensors = {name: view_as_array(data[span], dtype, shape) for name, dtype, shape, span in self.entries}
        return tensors if self.masks == {} else _with_masks_joined(tensors, self.masks)


def encode(tensors: Mapping[str, Array], rest: Mapping[str, Any] | str) -> Body:
    """`rest`, an object or its JSON text, goes under the metadata key `tensord`."""
    text = rest if isinstance(rest, str) else _compact(rest) if rest else "{}"
    if any(map(missing.is_masked, tensors.values())):
        tensors, masks = missing.split_all(tensors)
        text = _extended(text, "masks", masks)
    types = tuple([(name, array.dtype, array.shape) for name, array in tensors.items()])
    is_short = len(text) + 100 * len(types) <= _SHORT_HEADER_BYTES
    head, order, size = (_write_short_header if is_short else _write_header)(types, text)
    return Body(size, ArrayChunks(head, [tensors[name] for name in order]))


def lay_out_file(
    tensors: Mapping[str, tuple[DType, Shape, bool]], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, list[int]]]:
    """For tensors of these dtypes and shapes, masked or not: a header, and the byte where each and its mask start."""
    stand_ins = {name: missing.join(np.zeros(0), np.zeros(0, bool)) for name, kind in tensors.items() if kind[2]}
    masks = missing.split_all({**dict.fromkeys(tensors, np.zeros(0)), **stand_ins})[1]
    types = {name: (dtype, shape) for name, (dtype, shape, _) in tensors.items()}
    types |= {own: (dtypes.bool_, types[name][1]) for name, own in masks.items()}
    rest = "{}"
    if masks or any(dtype == dtypes.complex128 for dtype, _ in types.values()):
        given = json_text.parse_object(metadata.get("tensord", "").encode(errors="replace") or b"{}")
        rest = _compact({**given, "masks": masks} if masks else given)
    head, order, _ = _write_header(tuple([(name, *kind) for name, kind in types.items()]), rest, metadata)
    starts, end = {}, len(head)
    for name in order:
        starts[name], end = end, end + math.prod(types[name][1]) * types[name][0].itemsize
    return head, {name: [starts[name], *([starts[masks[name]]] if name in masks else [])] for name in tensors}


def _extended(rest: str, field: str, value: Any) -> str:
    return f'{rest[:-1]}{"," * (rest != "{}")}"{field}":{_compact(value)}}}'


def _write_header(
    types: tuple[tuple[str, DType, Shape], ...], rest: str, metadata: Mapping[str, str] | None = None
) -> tuple[bytes, list[str], int]:
    """The header, the order in which the tensors follow it, and the size of it all."""
    header: dict[str, Any] = {name: None for name, _, _ in types}
    widest_first = sorted(types, key=lambda tensor: -tensor[1].itemsize)  # so that each one is aligned
    paired, end = [], 0
    for name, given, shape in widest_first:
        dtype, size = dtypes.native(given), math.prod(shape) * given.itemsize
        if dtype == dtypes.complex128:
            dtype, shape = dtypes.float64, (*shape, 2)
            paired.append(name)
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (end, end + size)}
        end += size
    if paired:
        rest = _extended(rest, "complex128", paired)
    if rest != "{}":
        metadata = {**(metadata or {}), "tensord": rest}
    if metadata:
        header["__metadata__"] = metadata
    text = _compact(header).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, [name for name, _, _ in widest_first], 8 + len(text) + end


def decode(body: memoryview, max_header: float = MAX_HEADER_BYTES) -> tuple[dict[str, Array], dict[str, Any]]:
    """The tensors, as views of `body` in the header's order, and the JSON rest."""
    contents, rest = read_contents(body, max_header)
    return contents.tensors(body), rest


def header_of(body: memoryview) -> memoryview:
    return body[8 : 8 + _header_length(body, MAX_HEADER_BYTES)]


def read_contents(body: memoryview, max_header: float = MAX_HEADER_BYTES) -> tuple[Contents, dict[str, Any]]:
    start = 8 + (length := _header_length(body, max_header))
    read = _read_short_header if length <= _SHORT_HEADER_BYTES else _read_header
    entries, text = read(bytes(body[8:start]), len(body) - start)
    rest = json_text.parse_object(text) if text else {}
    rest.pop("complex128", None)
    return Contents(start, entries, rest.pop("masks", {})), rest


def open_file(body: memoryview) -> tuple[dict[str, Array], dict[str, str]]:
    """Like `decode`, but it touches no data, so the views may be misaligned. It gives the file's own metadata."""
    length = _header_length(body, MAX_FILE_HEADER_BYTES)
    head, data = bytes(body[8 : 8 + length]), body[8 + length :]
    entries, text = _read_header(head, len(data))
    metadata = json_text.parse_object(head).get("__metadata__") or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise MalformedDataError("safetensors header: __metadata__ must map names to strings")
    tensors = {name: np.frombuffer(data[span], dtype).reshape(shape) for name, dtype, shape, span in entries}
    rest = json_text.parse_object(text) if text else {}
    if rest.keys() & {"masks", "complex128"}:  # these now show in the tensors
        rest.pop("complex128", None)
        tensors = _with_masks_joined(tensors, rest.pop("masks", {}))
        del metadata["tensord"]
        metadata |= {"tensord": _compact(rest)} if rest else {}
    return tensors, metadata


def _header_length(body: memoryview, most: float) -> int:
    length = int.from_bytes(body[:8], "little")
    if length > len(body) - 8:
        raise MalformedDataError(f"not safetensors: it claims a header of {length} bytes, but has {len(body)} in all")
    if length > most:
        raise TooLargeError(f"the safetensors header has {length} bytes; the limit is {most}")
    return length


def _with_masks_joined(tensors: dict[str, Array], masks: Any) -> dict[str, Array]:
    if not isinstance(masks, dict) or not all(type(n) is str and n in tensors for n in (*masks, *masks.values())):
        raise MalformedDataError(f"the metadata's masks must map tensors in the header to others, not {show(masks)}")
    for name, own in masks.items():
        if own in masks or tensors[own].dtype != dtypes.bool_ or tensors[own].shape != tensors[name].shape:
            raise MalformedDataError(
                f"the mask of {show(name)} must be a BOOL tensor of its shape, with no mask itself"
            )
    used = set(masks.values())
    return {n: missing.join(x, tensors[masks[n]]) if n in masks else x for n, x in tensors.items() if n not in used}


def _read_header(text: bytes, data_size: int) -> tuple[list[_Entry], bytes]:
    with error_prefix("safetensors header"):
        header = json_text.parse_object(text, is_envelope=True)
        metadata = header.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict) or not isinstance(metadata.get("tensord", ""), str):
            raise MalformedDataError("__metadata__ must map names to strings")
        rest = metadata.get("tensord", "").encode(errors="replace")
        may_have_pairs = b"complex128" in rest or b"\\u" in rest  # a long program is worth parsing only once
        paired = json_text.parse_object(rest).get("complex128", []) if may_have_pairs else []
    if not isinstance(paired, list) or not all(isinstance(name, str) and name in header for name in paired):
        raise MalformedDataError(f"the metadata's complex128 must list tensors in the header, not {show(paired)}")

    spans, pairs = {name: _span(name, entry) for name, entry in header.items()}, set(paired)
    _check_tiling(spans, data_size)
    entries = []
    for name, (begin, end) in spans.items():
        with error_prefix(f"tensor {show(name)}"):
            dtype, shape = _type(header[name], is_pair=name in pairs)
            check_size(end - begin, dtype, shape)
        entries.append(_Entry(name, dtype, shape, slice(begin, end)))
    return entries, rest


# Calls tend to repeat their shapes, and a header costs a small call more than its data does.
_write_short_header = functools.lru_cache(maxsize=256)(_write_header)
_read_short_header = functools.lru_cache(maxsize=256)(_read_header)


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


def _type(entry: Mapping[str, Any], *, is_pair: bool) -> tuple[DType, Shape]:
    code, sizes = entry["dtype"], entry["shape"]
    if not isinstance(code, str) or code not in _DTYPES:
        raise DTypeError(f"dtype {show(code)} is not supported; use one of {', '.join(_DTYPES)}")
    if not is_pair:
        return _DTYPES[code], validate_shape(sizes)
    if code != "F64" or not isinstance(sizes, list) or sizes[-1:] != [2]:
        raise MalformedDataError("complex128 travels as F64 with a last dim of 2")
    return dtypes.complex128, validate_shape(sizes[:-1])
