"""NumPy's npy format, over a memoryview. An object array is refused by its header, so no pickle is ever read."""

import io
import itertools

from numpy.lib import format as npy_format

from tensord.spec import dtypes, gaps
from tensord.spec.dtypes import Array
from tensord.spec.errors import MalformedDataError, NotAcceptableError
from tensord.spec.sizes import checked_shape
from tensord.spec.wire.raw import Body, array_chunks, array_over, check_size

_MAX_HEADER_BYTES = 10_000  # NumPy's own limit


def decode(body: memoryview) -> Array:
    head = io.BytesIO(body[: _MAX_HEADER_BYTES + 12])
    try:
        major, _ = npy_format.read_magic(head)
        if major not in (1, 2, 3):
            raise ValueError(f"version {major} is unknown")
        read_header = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(head)
    except Exception as error:  # the header is a Python literal, and its parser fails in many ways
        raise MalformedDataError(f"not a valid npy file: {str(error)[:120]}") from None
    dtypes.native(dtype)
    data = body[head.tell() :]
    check_size(len(data), dtype, checked_shape(shape))
    return array_over(data, dtype, shape, "F" if fortran_order else "C")


def check_writable(array: Array) -> None:
    if array.dtype == dtypes.bfloat16:
        raise NotAcceptableError("NumPy's files have no bfloat16; use safetensors or JSON, or give a dtype")
    if gaps.is_masked(array):
        raise NotAcceptableError("NumPy's files have no mask; use safetensors or JSON")


def encode(array: Array) -> Body:
    check_writable(array)
    head = io.BytesIO()
    npy_format.write_array_header_1_0(head, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape})
    first: list[bytes | memoryview] = [head.getvalue()]
    return Body(head.tell() + array.nbytes, itertools.chain(first, array_chunks(array)))
