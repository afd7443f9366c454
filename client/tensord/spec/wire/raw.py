"""Convert between arrays and raw bytes, copying only where it is necessary."""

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
    """The bytes of a request or a reply, as chunks that are written one after another and never concatenated."""

    size: int
    chunks: Iterable[bytes | memoryview]

    @classmethod
    def from_chunks(cls, chunks: list[bytes]) -> "Body":
        return cls(sum(map(len, chunks)), chunks)


class ArrayChunks:
    """A header followed by the bytes of arrays. It can be iterated more than once, so a request can be retried."""

    __slots__ = ("_arrays", "head")

    def __init__(self, head: bytes, arrays: list[Array]) -> None:
        self.head, self._arrays = head, arrays

    def __iter__(self) -> Iterator[bytes | memoryview]:
        return itertools.chain((self.head,), *map(array_chunks, self._arrays))


def array_chunks(array: Array) -> Iterator[memoryview]:
    """Yield an array's bytes in row-major order and native byte order. Other layouts are copied in small blocks."""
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
    """Return a view of `data`, or a copy if the bytes are misaligned, big-endian, or bools other than 0 and 1."""
    array = np.frombuffer(data, dtype)
    if not (array.flags.aligned and dtype.isnative):
        array = array.astype(dtypes.native(dtype))
    elif dtype == dtypes.bool_ and array.view(np.uint8).max(initial=0) > 1:
        array = array.view(np.uint8) != 0
    return array.reshape(shape, order=order)
