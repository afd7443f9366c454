"""The loops of the recurrences and of the sort into groups, as Numba source.

Each function returns a loop and its signature. A recurrence takes a tile as contiguous arrays of [lines, positions],
and `state`, which has each line's state before the tile and is updated to that after it.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord_service.backends.cpu.intrinsics import multiply_add
from tensord_service.backends.cpu.jit import matrix, optional_flags


def linear(dtype: DType, has_resets: bool) -> tuple[Callable[..., None], Any]:
    def loop(a: Array, b: Array, resets: Array, out: Array, state: Array, reverse: bool, is_first_tile: bool) -> None:
        length = b.shape[1]
        for line in range(b.shape[0]):
            h = state[line]
            for k in range(length):
                at, restarts = np.uint64(length - 1 - k if reverse else k), is_first_tile and k == 0
                if has_resets:
                    restarts |= resets[line, at]
                out[line, at] = h = b[line, at] if restarts else a[line, at] * h + b[line, at]
            state[line] = h

    operand, state = matrix(dtype, readonly=True), numba.from_dtype(dtype)[::1]
    return loop, (operand, operand, optional_flags(has_resets), matrix(dtype), state, types.boolean, types.boolean)


def ewm(statistic: str, has_resets: bool, has_masks: bool) -> tuple[Callable[..., None], Any]:
    """The state is the older values' weight, the mean or the latest value, and three numbers for the variance."""
    is_mean, is_root = statistic == "mean", statistic == "std"

    def loop(
        x: Array, resets: Array, masks: Array, out: Array, missing: Array, state: Array, alpha: float, adjust: bool
    ) -> None:
        decay = 1 - alpha
        new_weight, growth = (1.0, decay) if adjust else (alpha, 0.0)
        for line in range(x.shape[0]):
            weight, level, from_mean, biased, factor = state[line]
            for at in range(x.shape[1]):
                if has_resets:
                    if resets[line, at]:
                        weight = level = from_mean = biased = factor = 0.0
                is_present = True
                if has_masks:
                    is_present = not masks[line, at]
                if is_present:
                    value, inverse = x[line, at], 1 / (weight + new_weight)
                    kept, share = weight * inverse, new_weight * inverse
                    if is_mean:
                        if weight == 0:
                            level, factor = value, 1.0
                        elif value != level:  # Rounding must not move the mean of a constant series.
                            level = multiply_add(kept, level, share * value)
                    elif weight == 0:
                        level, from_mean, biased, factor = value, value - value, 0.0, 0.0
                    else:
                        from_last_mean = from_mean + ((value - level) + (value - value))  # NaN at an infinity
                        level, from_mean = value, kept * from_last_mean
                        biased = multiply_add(kept, biased, kept * share * from_last_mean * from_last_mean)
                        factor = kept * kept * factor + 2 * kept * share
                    weight = multiply_add(growth, weight, decay)
                else:
                    weight *= decay

                missing[line, at] = factor == 0
                if is_mean:
                    out[line, at] = level
                else:
                    variance = biased / factor if factor else 0.0
                    out[line, at] = math.sqrt(variance) if is_root else variance
            state[line] = weight, level, from_mean, biased, factor

    operands = matrix(dtypes.float64, readonly=True), optional_flags(has_resets), optional_flags(has_masks)
    outputs = matrix(dtypes.float64), matrix(dtypes.bool_), matrix(dtypes.float64)
    return loop, (*operands, *outputs, types.float64, types.boolean)


def counting_sort() -> tuple[Callable[..., None], Any]:
    """The codes must be in the range that starts at `low` and has `count` values."""

    def loop(codes: Array, low: int, count: int, order: Array, inverse: Array, starts: Array) -> None:
        cursors = np.zeros(count, np.int64)
        for code in codes:
            cursors[np.uint64(code - low)] += 1

        starts[:], start = False, 0
        for group in range(count):
            size, cursors[group] = cursors[group], start
            if size:
                starts[start] = True
            start += size

        for row in range(codes.size):
            slot = np.uint64(codes[row] - low)
            inverse[row] = place = cursors[slot]
            order[np.uint64(place)], cursors[slot] = row, place + 1

    codes = types.Array(types.int64, 1, "C", readonly=True)
    return loop, (codes, types.int64, types.int64, types.int64[::1], types.int64[::1], types.boolean[::1])
