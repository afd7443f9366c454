"""Read and write the safetensors format without copying the data.

The safetensors library is not used, because its loader copies and has no bfloat16 for NumPy. Whatever the format cannot
express goes in a JSON object under the metadata key `tensord`: the other fields of a request or a reply, `masks`, which
names the mask of each masked tensor, and `complex128`, which lists the tensors that are stored as pairs of float64.
"""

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
MAX_FILE_HEADER_BYTES = 100_000_000  # the same limit as in the safetensors library
_SHORT_HEADER_BYTES = 1 << 10

_DTYPES = {
    "BOOL": dtypes.bool_,
    "I8": dtypes.int8, "I16": dtypes.int16, "I32": dtypes.int32, "I64": dtypes.int64,
    "U8": dtypes.uint8, "U16": dtypes.uint16, "U32": dtypes.uint32, "U64": dtypes.uint64,
    "F16": dtypes.float16, "BF16": dtypes.bfloat16, "F32": dtypes.float32, "F64": dtypes.float64,
    "C64": dtypes.complex64,
}  # fmt: skip
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_dumps = json.JSONEncoder(separators=(",", ":")).encode


class _Entry(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    span: slice


class Contents(NamedTuple):
    """A parsed header. It locates the tensors in any body that has the same header and the same length."""

    start: int
    entries: list[_Entry]
    masks: Any

    def tensors(self, body: memoryview) -> dict[str, Array]:
        data = body[self.start :]
        tensors = {name: view_as_array(data[span], dtype, shape) for name, dtype, shape, span in self.entries}
        return tensors if self.masks == {} else _join_masks(tensors, self.masks)


def encode(tensors: Mapping[str, Array], fields: Mapping[str, Any] | str) -> Body:
    """Encode tensors together with `fields`, which is a JSON object or its text."""
    text = fields if isinstance(fields, str) else _dumps(fields) if fields else "{}"
    if any(map(missing.is_masked, tensors.values())):
        tensors, masks = missing.split_all(tensors)
        text = _add_field(text, "masks", masks)
    types = tuple([(name, array.dtype, array.shape) for name, array in tensors.items()])
    is_short = len(text) + 100 * len(types) <= _SHORT_HEADER_BYTES
    head, order, size = (_write_short_header if is_short else _write_header)(types, text)
    return Body(size, ArrayChunks(head, [tensors[name] for name in order]))


def lay_out_file(
    tensors: Mapping[str, tuple[DType, Shape, bool]], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, list[int]]]:
    """Return a file's header, and for each tensor the offsets at which its data and any mask start.

    `tensors` gives each tensor's dtype and shape, and whether it is masked.
    """
    masks = missing.mask_names(tensors, [name for name, (_, _, is_masked) in tensors.items() if is_masked])
    types = {name: (dtype, shape) for name, (dtype, shape, _) in tensors.items()}
    types |= {mask_name: (dtypes.bool_, types[name][1]) for name, mask_name in masks.items()}
    fields = "{}"
    if masks or any(dtype == dtypes.complex128 for dtype, _ in types.values()):
        existing = json_text.parse_object(metadata.get("tensord", "").encode(errors="replace") or b"{}")
        fields = _dumps({**existing, "masks": masks} if masks else existing)
    head, order, _ = _write_header(
        tuple([(name, *dtype_and_shape) for name, dtype_and_shape in types.items()]), fields, metadata
    )
    starts, end = {}, len(head)
    for name in order:
        starts[name], end = end, end + math.prod(types[name][1]) * types[name][0].itemsize
    return head, {name: [starts[name], *([starts[masks[name]]] if name in masks else [])] for name in tensors}


def _add_field(fields: str, field: str, value: Any) -> str:
    """Add a field to the text of a JSON object, without parsing it."""
    return f'{fields[:-1]}{"," * (fields != "{}")}"{field}":{_dumps(value)}}}'


def _write_header(
    types: tuple[tuple[str, DType, Shape], ...], fields: str, metadata: Mapping[str, str] | None = None
) -> tuple[bytes, list[str], int]:
    """Return the header, the order in which the tensors follow it, and the size of the whole body."""
    header: dict[str, Any] = {name: None for name, _, _ in types}
    widest_first = sorted(types, key=lambda tensor: -tensor[1].itemsize)  # so that each one is aligned
    paired, end = [], 0
    for name, source_dtype, shape in widest_first:
        dtype, size = dtypes.native(source_dtype), math.prod(shape) * source_dtype.itemsize
        if dtype == dtypes.complex128:
            dtype, shape = dtypes.float64, (*shape, 2)
            paired.append(name)
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (end, end + size)}
        end += size
    if paired:
        fields = _add_field(fields, "complex128", paired)
    if fields != "{}":
        metadata = {**(metadata or {}), "tensord": fields}
    if metadata:
        header["__metadata__"] = metadata
    text = _dumps(header).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text, [name for name, _, _ in widest_first], 8 + len(text) + end


def decode(body: memoryview, max_header: float = MAX_HEADER_BYTES) -> tuple[dict[str, Array], dict[str, Any]]:
    """Return the tensors, as views of `body` in the header's order, and the JSON fields."""
    contents, fields = read_contents(body, max_header)
    return contents.tensors(body), fields


def header_of(body: memoryview) -> memoryview:
    return body[8 : 8 + _header_length(body, MAX_HEADER_BYTES)]


def read_contents(body: memoryview, max_header: float = MAX_HEADER_BYTES) -> tuple[Contents, dict[str, Any]]:
    """Parse the header, and return where the tensors are, and the JSON fields."""
    start = 8 + (length := _header_length(body, max_header))
    read = _read_short_header if length <= _SHORT_HEADER_BYTES else _read_header
    entries, text = read(bytes(body[8:start]), len(body) - start)
    fields = json_text.parse_object(text) if text else {}
    fields.pop("complex128", None)
    return Contents(start, entries, fields.pop("masks", {})), fields


def open_file(body: memoryview) -> tuple[dict[str, Array], dict[str, str]]:
    """Return a file's tensors and its metadata. Unlike `decode`, this reads no data, so the views may be misaligned."""
    length = _header_length(body, MAX_FILE_HEADER_BYTES)
    head, data = bytes(body[8 : 8 + length]), body[8 + length :]
    entries, text = _read_header(head, len(data))
    metadata = json_text.parse_object(head).get("__metadata__") or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise MalformedDataError("safetensors header: __metadata__ must map names to strings")
    tensors = {name: np.frombuffer(data[span], dtype).reshape(shape) for name, dtype, shape, span in entries}
    fields = json_text.parse_object(text) if text else {}
    if fields.keys() & {"masks", "complex128"}:  # The returned tensors express these themselves.
        fields.pop("complex128", None)
        tensors = _join_masks(tensors, fields.pop("masks", {}))
        del metadata["tensord"]
        metadata |= {"tensord": _dumps(fields)} if fields else {}
    return tensors, metadata


def _header_length(body: memoryview, maximum: float) -> int:
    length = int.from_bytes(body[:8], "little")
    if length > len(body) - 8:
        raise MalformedDataError(f"not safetensors: it claims a header of {length} bytes, but has {len(body)} in all")
    if length > maximum:
        raise TooLargeError(f"the safetensors header has {length} bytes; the limit is {maximum}")
    return length


def _join_masks(tensors: dict[str, Array], masks: Any) -> dict[str, Array]:
    if not isinstance(masks, dict) or not all(type(n) is str and n in tensors for n in (*masks, *masks.values())):
        raise MalformedDataError(f"the metadata's masks must map tensors in the header to others, not {show(masks)}")
    for name, mask_name in masks.items():
        if (
            mask_name in masks
            or tensors[mask_name].dtype != dtypes.bool_
            or tensors[mask_name].shape != tensors[name].shape
        ):
            raise MalformedDataError(
                f"the mask of {show(name)} must be a BOOL tensor of its shape, with no mask itself"
            )
    used = set(masks.values())
    return {n: missing.join(x, tensors[masks[n]]) if n in masks else x for n, x in tensors.items() if n not in used}


def _read_header(text: bytes, data_size: int) -> tuple[list[_Entry], bytes]:
    """Check a header against the size of the data, and return its entries and the text of the JSON fields."""
    with error_prefix("safetensors header"):
        header = json_text.parse_object(text, is_envelope=True)
        metadata = header.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict) or not isinstance(metadata.get("tensord", ""), str):
            raise MalformedDataError("__metadata__ must map names to strings")
        fields = metadata.get("tensord", "").encode(errors="replace")
        may_have_pairs = b"complex128" in fields or b"\\u" in fields  # This avoids parsing a long program twice.
        paired = json_text.parse_object(fields).get("complex128", []) if may_have_pairs else []
    if not isinstance(paired, list) or not all(isinstance(name, str) and name in header for name in paired):
        raise MalformedDataError(f"the metadata's complex128 must list tensors in the header, not {show(paired)}")

    spans, pairs = {name: _read_offsets(name, entry) for name, entry in header.items()}, set(paired)
    _check_offsets(spans, data_size)
    entries = []
    for name, (begin, end) in spans.items():
        with error_prefix(f"tensor {show(name)}"):
            dtype, shape = _read_type(header[name], is_pair=name in pairs)
            check_size(end - begin, dtype, shape)
        entries.append(_Entry(name, dtype, shape, slice(begin, end)))
    return entries, fields


# Calls tend to repeat their shapes, and in a small call the header takes more time than the data.
_write_short_header = functools.lru_cache(maxsize=256)(_write_header)
_read_short_header = functools.lru_cache(maxsize=256)(_read_header)


def _read_offsets(name: str, entry: object) -> tuple[int, int]:
    match entry:
        case {"dtype": _, "shape": _, "data_offsets": [int(begin), int(end)]} if 0 <= begin <= end:
            return begin, end
    raise MalformedDataError(f"tensor {show(name)} needs dtype, shape and data_offsets [begin, end] in its header")


def _check_offsets(spans: Mapping[str, tuple[int, int]], size: int) -> None:
    """Raise an error unless the tensors cover the data exactly, with no overlap and no unused bytes."""
    position = 0
    for name, (begin, end) in sorted(spans.items(), key=lambda item: item[1]):
        if begin != position:
            raise MalformedDataError(
                f"tensor {show(name)} starts at byte {show(begin)}, not {show(position)}; "
                "tensors may not overlap or leave gaps"
            )
        position = end
    if position != size:
        raise MalformedDataError(f"the safetensors header describes {show(position)} bytes of data, but {size} follow")


def _read_type(entry: Mapping[str, Any], *, is_pair: bool) -> tuple[DType, Shape]:
    code, sizes = entry["dtype"], entry["shape"]
    if not isinstance(code, str) or code not in _DTYPES:
        raise DTypeError(f"dtype {show(code)} is not supported; use one of {', '.join(_DTYPES)}")
    if not is_pair:
        return _DTYPES[code], validate_shape(sizes)
    if code != "F64" or not isinstance(sizes, list) or sizes[-1:] != [2]:
        raise MalformedDataError("complex128 travels as F64 with a last dim of 2")
    return dtypes.complex128, validate_shape(sizes[:-1])
