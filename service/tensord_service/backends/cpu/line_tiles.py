"""Splits tensors of any layout and dtype into tiles for loops that only take contiguous lines of one dtype.

A line runs along the op's dim, and a tile is a range of positions in some lines. A tile that is already contiguous and
of the right dtype is used in place. Any other passes through a buffer that is small enough to stay in the cache.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from tensord.spec.boxes import Box, boxes
from tensord.spec.dtypes import Array, DType
from tensord_service.backends.cpu.arrays import NumpyArrays, significant_strides
from tensord_service.dispatch import hooks
from tensord_service.shapes.ordering import stride_order

TILE_SIZE = 1 << 16  # in elements
_STRIDED_LINES = 32  # If lines are not contiguous, a tile takes so many that it uses the whole of each cache line.


class LineTiles:
    """The tiles of the tensors that have the shape of `x`. Their length along `dim` is a multiple of `unit`."""

    def __init__(self, arrays: NumpyArrays, x: Array, dim: int, unit: int = 1) -> None:
        self._arrays, self._shape, self.length = arrays, x.shape, x.shape[dim]
        self._layout = stride_order(significant_strides(x))
        self._order = [*[d for d in self._layout if d != dim], dim]

        faster_dims = self._layout[self._layout.index(dim) + 1 :]
        interleaved = min(int(np.prod([x.shape[d] for d in faster_dims])), _STRIDED_LINES)
        self._step = -(-max(min(self.length, TILE_SIZE // max(interleaved, 1)), 1) // unit) * unit

    def new_result(self, dtype: DType) -> Array:
        """Allocate a result whose dims are in the same order in memory as those of `x`."""
        result = self._arrays.empty(tuple([self._shape[d] for d in self._layout]), dtype)
        return result.transpose(np.argsort(self._layout))

    def line_groups(self) -> list[Box]:
        """Return the boxes of lines that are processed together."""
        if 0 in self._shape:
            return []
        return list(boxes(tuple([self._shape[d] for d in self._order[:-1]]), max(TILE_SIZE // self._step, 1)))

    def spans(self) -> list[slice]:
        """Return the tiles' ranges along the lines."""
        return [slice(start, min(start + self._step, self.length)) for start in range(0, self.length, self._step)]

    def read(self, x: Array, lines: Box, span: slice, dtype: DType) -> Array:
        """Return a tile of an operand that broadcasts to the shape, as a contiguous array of [lines, positions]."""
        tile = self._tile(x if x.shape == self._shape else np.broadcast_to(x, self._shape), lines, span)
        return np.ascontiguousarray(tile, dtype).reshape(lines.size, -1)

    def read_flags(self, flags: Array | None, lines: Box, span: slice) -> Array | None:
        """Return a tile of an optional bool operand."""
        return None if flags is None else self.read(flags, lines, span, flags.dtype)

    @contextlib.contextmanager
    def writing(
        self, results: Sequence[Array], lines: Box, span: slice, dtypes: Sequence[DType]
    ) -> Iterator[list[Array]]:
        """Yield contiguous arrays of [lines, positions] in these dtypes, whose values then go to the results' tiles."""
        hooks.request.get().check()
        tiles = [self._tile(result, lines, span) for result in results]
        buffers = [
            tile if tile.dtype == dtype and tile.flags.c_contiguous else np.empty(tile.shape, dtype)
            for tile, dtype in zip(tiles, dtypes, strict=True)
        ]
        with np.errstate(all="ignore"):  # Each thread has its own error state.
            yield [buffer.reshape(lines.size, -1) for buffer in buffers]
            for tile, buffer in zip(tiles, buffers, strict=True):
                if buffer is not tile:
                    tile[...] = buffer

    def _tile(self, x: Array, lines: Box, span: slice) -> Array:
        return x.transpose(self._order)[(*lines.slices, span)]
