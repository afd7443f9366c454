"""Read a view of a row-major tensor from its files, and skip the blocks that hold none of its elements."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensord.spec.buffers import aligned_empty
from tensord.spec.dtypes import Array, DType
from tensord.spec.layouts import Layout
from tensord_service.state.storage.blocks import BLOCK_BYTES, BlockReader


class Extent(NamedTuple):
    """A run of a tensor's bytes, and where it starts in a file. Without a reader, the bytes are zeros."""

    reader: BlockReader | None
    start: int
    size: int


def read_view(extents: Sequence[Extent], dtype: DType, layout: Layout) -> Array:
    """Return the view with this layout, which comes from basic indexing, of the tensor that the extents make up."""
    out = aligned_empty(math.prod(layout.shape), dtype).reshape(layout.shape)
    if out.size:
        _fill(extents, out, layout.strides, layout.offset)
    return out


def bytes_to_read(layout: Layout, itemsize: int) -> int:
    """Estimate how many bytes `read_view` reads for a view, given that it reads whole blocks."""
    total, span = BLOCK_BYTES, 1
    for size, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        span += max(size - 1, 0) * abs(stride)
        total = min(total * size, span * itemsize + BLOCK_BYTES)
    return total


def _fill(extents: Sequence[Extent], out: Array, strides: Sequence[int], offset: int) -> None:
    """Read a view into `out`, halving it until each piece is contiguous on disk or spans at most a block."""
    itemsize, dims = out.itemsize, [dim for dim, size in enumerate(out.shape) if size > 1]
    reaches = [(out.shape[dim] - 1) * strides[dim] for dim in dims]
    first = offset + sum([reach for reach in reaches if reach < 0])
    span = 1 + sum(map(abs, reaches))

    if span == out.size and first == offset:
        _read_range(extents, offset * itemsize, out.reshape(-1).view(np.uint8).data)
    elif span * itemsize <= BLOCK_BYTES:
        covering = np.empty(span * itemsize, np.uint8)
        _read_range(extents, first * itemsize, covering.data)
        byte_strides = [stride * itemsize for stride in strides]
        out[...] = np.ndarray(out.shape, out.dtype, covering, (offset - first) * itemsize, byte_strides)
    else:
        half = out.shape[dims[0]] // 2
        front, back = np.split(out, [half], dims[0])
        _fill(extents, front, strides, offset)
        _fill(extents, back, strides, offset + half * strides[dims[0]])


def _read_range(extents: Sequence[Extent], position: int, out: memoryview) -> None:
    for reader, start, size in extents:
        count = min(max(size - position, 0), len(out))
        if reader is None:
            np.frombuffer(out[:count], np.uint8).fill(0)
        else:
            reader.read_into(start + position, out[:count])
        position, out = max(position - size, 0), out[count:]
