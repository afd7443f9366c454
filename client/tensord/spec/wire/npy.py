"""Read and write NumPy's npy format. An object array is rejected by its header, so no pickle is ever loaded."""

import io
import re

import numpy as np
from numpy.lib import format as npy_format

from tensord.spec import dtypes, missing
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import DTypeError, MalformedDataError, NotAcceptableError, show
from tensord.spec.sizes import validate_shape
from tensord.spec.wire.raw import ArrayChunks, Body, check_size, view_as_array

_MAX_HEADER_BYTES = 10_000  # the same limit as in NumPy
_LENGTH_BYTES = {b"\1\0": 2, b"\2\0": 4, b"\3\0": 4}  # by version

# The header is parsed here because NumPy hands it to Python's compiler, whose warnings let a caller write to the log.
_SIZE = r"(?:0|[1-9][0-9]{0,30})L?"  # Python 2 wrote an L after a long integer.
_FIELDS = {
    "descr": r"""'[^'\\\n]*'|"[^"\\\n]*"|\[.*\]""",
    "fortran_order": "True|False",
    "shape": rf"\( *(?:(?:{_SIZE} *, *)+(?:{_SIZE} *)?)?\)",
}
_FIELD = re.compile(r""" *(['"])(descr|fortran_order|shape)\1 *: *""")
_VALUES = {name: re.compile(rf"({pattern}) *(?:,|\Z)") for name, pattern in _FIELDS.items()}
_SIMPLE_DTYPE = re.compile(r"[<>|=]?[?A-Zb-z][a-z]*[0-9]{0,4}(?:\[[A-Za-z]+\])?")  # NumPy warns of the code "a".


def decode(body: memoryview) -> Array:
    """Return the array in an npy file, as a view of `body` if possible."""
    start = bytes(body[:8])
    if start[:6] != npy_format.MAGIC_PREFIX or (width := _LENGTH_BYTES.get(start[6:])) is None:
        raise MalformedDataError(f"not a valid npy file of version 1, 2 or 3: it starts with {show(start)}")
    length = int.from_bytes(body[8 : 8 + width], "little")
    if length > (maximum := min(_MAX_HEADER_BYTES, max(len(body) - 8 - width, 0))):
        raise MalformedDataError(f"not a valid npy file: it claims a header of {length} bytes, but may have {maximum}")
    fields = _read_header(str(body[8 + width : 8 + width + length], "latin-1"))
    dtype, shape = _dtype(fields["descr"]), validate_shape(list(map(int, re.findall("[0-9]+", fields["shape"]))))
    data = body[8 + width + length :]
    check_size(len(data), dtype, shape)
    return view_as_array(data, dtype, shape, "F" if fields["fortran_order"] == "True" else "C")


def _read_header(header: str) -> dict[str, str]:
    """Return the text of each field's value, by the field's name."""
    stripped = re.sub(r"[\t\r\n]", " ", header).strip(" ")
    text = stripped[1:-1].rstrip(" ") if stripped[:1] + stripped[-1:] == "{}" else ""
    fields: dict[str, str] = {}
    position = 0
    while (name := _FIELD.match(text, position)) and (value := _VALUES[name[2]].match(text, name.end())):
        fields[name[2]], position = value[1], value.end()
    if position < len(text) or len(fields) < len(_FIELDS):
        raise MalformedDataError(
            f"not a valid npy file: its header has {show(text[position:].lstrip() or stripped)}, "
            "and should be like {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}"
        )
    return fields


def _dtype(descr: str) -> DType:
    """Return the dtype that `descr` describes, in the file's byte order."""
    name = descr if descr[0] == "[" else descr[1:-1]
    try:
        dtype = np.dtype(name) if _SIMPLE_DTYPE.fullmatch(name) else None
    except (TypeError, ValueError):
        dtype = None
    if dtype is None:
        raise DTypeError(f"an array of dtype {show(name)} is not a tensor; use one of {', '.join(dtypes.BY_NAME)}")
    dtypes.native(dtype)  # This raises an error for an unsupported dtype.
    return dtype


def check_writable(array: Array) -> None:
    if array.dtype == dtypes.bfloat16:
        raise NotAcceptableError("NumPy's files have no bfloat16; use safetensors or JSON, or give a dtype")
    if missing.is_masked(array):
        raise NotAcceptableError("NumPy's files have no mask; use safetensors or JSON")


def encode(array: Array) -> Body:
    check_writable(array)
    head = io.BytesIO()
    npy_format.write_array_header_1_0(head, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape})
    return Body(head.tell() + array.nbytes, ArrayChunks(head.getvalue(), [array]))
