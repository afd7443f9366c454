"""The Numba loops of `scatter_add`, over tiles of shape [outer, n, inner] with any strides. The indices are along n.

The indices of cummin and cummax come in runs. So a loop keeps the sum for the current index in double precision, and
checks the bounds and touches `out` only when the index changes. It sets a flag in `status` and stops at an index that
is out of range or, with `must_ascend`, lower than the one before it.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType

OUT_OF_RANGE, NOT_ASCENDING = 0, 1  # The flags in `status`, which the caller unpacks in this order.


def signature(dtype: DType, src_dtype: DType) -> tuple[Any, ...]:
    inputs = [numba.types.Array(each, 3, "A", readonly=True) for each in (numba.int64, numba.from_dtype(src_dtype))]
    return numba.from_dtype(dtype)[:, :, :], *inputs, numba.boolean, numba.uint8[::1]


def along(dtype: DType) -> Callable[..., None]:
    """Return the loop for tiles that have one column."""
    accumulator = dtypes.to_double(dtype).type

    def loop(out: Array, index: Array, src: Array, must_ascend: bool, status: Array) -> None:
        size = out.shape[1]
        for o in range(index.shape[0]):
            i, n, previous = 0, index.shape[1], 0
            while i < n:
                target = index[o, i, 0]
                if target < -size or target >= size:
                    status[OUT_OF_RANGE] = 1
                    return
                if must_ascend and target < previous:
                    status[NOT_ASCENDING] = 1
                    return
                total, previous = accumulator(out[o, target, 0]), target
                # The index is unsigned, so that Numba does not test for a negative one.
                while i < n and index[o, np.uint64(i), 0] == target:
                    total += src[o, np.uint64(i), 0]
                    i += 1
                out[o, target, 0] = total

    return loop


def across(dtype: DType) -> Callable[..., None]:
    """Return the loop for wider tiles. It goes row by row, with a current index and a sum for each column."""
    accumulator = dtypes.to_double(dtype).type

    def loop(out: Array, index: Array, src: Array, must_ascend: bool, status: Array) -> None:
        size, width = out.shape[1], out.shape[2]
        if size == 0:
            status[OUT_OF_RANGE] = 1
            return
        current, totals = np.empty(width, np.int64), np.empty(width, accumulator)
        for o in range(index.shape[0]):
            for j in range(width):
                current[j], totals[j] = 0, out[o, 0, j]
            for i in range(index.shape[1]):
                for j in range(width):
                    target = index[o, i, j]
                    if target != current[j]:
                        if target < -size or target >= size:
                            status[OUT_OF_RANGE] = 1
                            return
                        if must_ascend and target < current[j]:
                            status[NOT_ASCENDING] = 1
                            return
                        out[o, current[j], j] = totals[j]
                        current[j], totals[j] = target, out[o, target, j]
                    totals[j] += src[o, i, j]
            for j in range(width):
                out[o, current[j], j] = totals[j]

    return loop
