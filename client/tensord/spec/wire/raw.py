"""Arrays as plain bytes, without a copy where none is needed."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from tensord.spec import dtypes
from tensord.spec.boxes import boxes
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import MalformedDataError
from tensord.spec.sizes import Shape

_COPY_BYTES = 1 << 20


class Body(NamedTuple):
    """Bytes to send, in chunks that are never joined."""

    size: int
    chunks: Iterable[bytes | memoryview]

    @classmethod
    def from_chunks(cls, chunks: list[bytes]) -> "Body":
        return cls(sum(map(len, chunks)), chunks)


class ArrayChunks:
    """A header, and then arrays. Each reading starts afresh, so a request can be sent again."""

    __slots__ = ("_arrays", "head")

    def __init__(self, head: bytes, arrays: list[Array]) -> None:
        self.head, self._arrays = head, arrays

    def __iter__(self) -> Iterator[bytes | memoryview]:
        return itertools.chain((self.head,), *map(array_chunks, self._arrays))


def array_chunks(array: Array) -> Iterator[memoryview]:
    """An array's elements in row-major order and native byte order. Any other layout is copied a box at a time."""
    if not array.size:
        return
    if array.flags.c_contiguous and array.dtype.isnative:
        yield array.reshape(-1).view(np.uint8).data
        return
    dtype = dtypes.native(array.dtype)
    for box in boxes(array.shape, _COPY_BYTES // array.itemsize):
        yield np.array(array[box.slices], dtype, order="C").reshape(-1).view(np.uint8).data


def check_size(size: int, dtype: DType, shape: Shape) -> None:
    needed = math.prod(shape) * dtype.itemsize
    if needed != size:
        raise MalformedDataError(f"{dtype.name} of shape {shape} needs {needed} bytes, but there are {size}")


def view_as_array(data: memoryview, dtype: DType, shape: Shape, order: Literal["C", "F"] = "C") -> Array:
    """An array that shares `data`, unless those bytes are misaligned, big-endian, or bools other than 0 and 1."""
    array = np.frombuffer(data, dtype)
    if not (array.flags.aligned and dtype.isnative):
        array = array.astype(dtypes.native(dtype))
    elif dtype == dtypes.bool_ and array.view(np.uint8).max(initial=0) > 1:
        array = array.view(np.uint8) != 0
    return array.reshape(shape, order=order)
