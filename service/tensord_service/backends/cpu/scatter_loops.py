"""The Numba loops of `scatter_add`, over tiles of [outer, n, inner] with any strides. The positions are along n.

A scan's indices come in runs. So a loop holds the sum for the current position, in double precision, and checks the
bounds and touches `out` only when the position changes. It sets a flag in `status` and stops at a position that is out
of range, or with `must_ascend` at one that is lower than the one before it.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType

OUT_OF_RANGE, NOT_ASCENDING = 0, 1  # the flags in `status`, which the caller unpacks in this order


def signature(dtype: DType, src_dtype: DType) -> tuple[Any, ...]:
    given = [numba.types.Array(kind, 3, "A", readonly=True) for kind in (numba.int64, numba.from_dtype(src_dtype))]
    return numba.from_dtype(dtype)[:, :, :], *given, numba.boolean, numba.uint8[::1]


def along(dtype: DType) -> Callable[..., None]:
    """For tiles of one column."""
    accumulator = dtypes.to_double(dtype).type

    def loop(out: Array, index: Array, src: Array, must_ascend: bool, status: Array) -> None:
        size = out.shape[1]
        for o in range(index.shape[0]):
            i, n, previous = 0, index.shape[1], 0
            while i < n:
                at = index[o, i, 0]
                if at < -size or at >= size:
                    status[OUT_OF_RANGE] = 1
                    return
                if must_ascend and at < previous:
                    status[NOT_ASCENDING] = 1
                    return
                total, previous = accumulator(out[o, at, 0]), at
                while i < n and index[o, np.uint64(i), 0] == at:  # unsigned, so that Numba does not test for wrapping
                    total += src[o, np.uint64(i), 0]
                    i += 1
                out[o, at, 0] = total

    return loop


def across(dtype: DType) -> Callable[..., None]:
    """Row by row, with a position and a sum for each column."""
    accumulator = dtypes.to_double(dtype).type

    def loop(out: Array, index: Array, src: Array, must_ascend: bool, status: Array) -> None:
        size, width = out.shape[1], out.shape[2]
        if size == 0:
            status[OUT_OF_RANGE] = 1
            return
        held, totals = np.empty(width, np.int64), np.empty(width, accumulator)
        for o in range(index.shape[0]):
            for j in range(width):
                held[j], totals[j] = 0, out[o, 0, j]
            for i in range(index.shape[1]):
                for j in range(width):
                    at = index[o, i, j]
                    if at != held[j]:
                        if at < -size or at >= size:
                            status[OUT_OF_RANGE] = 1
                            return
                        if must_ascend and at < held[j]:
                            status[NOT_ASCENDING] = 1
                            return
                        out[o, held[j], j] = totals[j]
                        held[j], totals[j] = at, out[o, at, j]
                    totals[j] += src[o, i, j]
            for j in range(width):
                out[o, held[j], j] = totals[j]

    return loop
