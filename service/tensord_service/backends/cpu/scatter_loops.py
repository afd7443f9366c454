"""The Numba loops of `scatter_add`, over tiles of [outer, n, inner] with any strides. The positions are along n.

A scan's indices come in runs. So a loop holds the sum for the current position, and checks the bounds and touches `out`
only when the position changes. At one that is out of range it sets `is_wrong` and stops.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from tensord.spec.dtypes import Array, DType


def signature(dtype: DType) -> tuple[Any, ...]:
    element = numba.from_dtype(dtype)
    given = [numba.types.Array(kind, 3, "A", readonly=True) for kind in (numba.int64, element)]
    return element[:, :, :], *given, numba.uint8[::1]


def along() -> Callable[..., None]:
    """For tiles of one column."""

    def loop(out: Array, index: Array, src: Array, is_wrong: Array) -> None:
        size = out.shape[1]
        for o in range(index.shape[0]):
            i, n = 0, index.shape[1]
            while i < n:
                at = index[o, i, 0]
                if at < -size or at >= size:
                    is_wrong[0] = 1
                    return
                total = out[o, at, 0]
                while i < n and index[o, np.uint64(i), 0] == at:  # unsigned, so that Numba does not test for wrapping
                    total += src[o, np.uint64(i), 0]
                    i += 1
                out[o, at, 0] = total

    return loop


def across() -> Callable[..., None]:
    """Row by row, with a position and a sum for each column."""

    def loop(out: Array, index: Array, src: Array, is_wrong: Array) -> None:
        size, width = out.shape[1], out.shape[2]
        if size == 0:
            is_wrong[0] = 1
            return
        held, totals = np.empty(width, np.int64), np.empty(width, out.dtype)
        for o in range(index.shape[0]):
            for j in range(width):
                held[j], totals[j] = 0, out[o, 0, j]
            for i in range(index.shape[1]):
                for j in range(width):
                    at = index[o, i, j]
                    if at != held[j]:
                        if at < -size or at >= size:
                            is_wrong[0] = 1
                            return
                        out[o, held[j], j] = totals[j]
                        held[j], totals[j] = at, out[o, at, j]
                    totals[j] += src[o, i, j]
            for j in range(width):
                out[o, held[j], j] = totals[j]

    return loop
