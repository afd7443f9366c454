"""The loop of the moving windows, as Numba source. It follows van Herk's method, as the op's definition does.

For each block, a backward pass over the block before it stores the state of every tail. A forward pass then grows the
head, and joins it to the tail with which the window starts. The loop takes contiguous arrays of [lines, positions]:

    x, resets, masks         the tile, preceded by one block unless `first` is 0; the last two may be None
    out, missing, indices    the results for the tile; `indices` may be None
    first                    the tile's position in the whole line, which is a multiple of the window

A state is a count of present values and three numbers, whose meaning depends on the statistic:

    min, max     the extreme's key, which orders as an integer, and its position
    sum, mean    the sum
    var, std     the first value, the sum of the deviations from it, and the sum of their squares
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord_service.backends.cpu.intrinsics import choose
from tensord_service.backends.cpu.jit import matrix

_LOWEST, _HIGHEST, _INFINITY_BITS = -(2**63), 2**63 - 1, 0x7FF << 52


@register_jitable
def _key(bits: int, is_float: bool, is_unsigned: bool, is_min: bool) -> int:
    """Return an integer that is lower for a better value. NaN is the best of all, and the two zeros are equal."""
    if not is_float:
        key = bits ^ _LOWEST if is_unsigned else bits
        return key if is_min else ~key
    magnitude, sign = bits & _HIGHEST, (bits if is_min else ~bits) >> 63
    return choose(magnitude > _INFINITY_BITS, _LOWEST, (magnitude ^ sign) - sign)  # type: ignore[no-any-return]


def window(statistic: str, dtype: DType, has_resets: bool, has_masks: bool) -> tuple[Callable[..., None], Any]:
    """Return the loop and its signature. Extremes and integer sums see the bits of their elements as int64."""
    is_min, is_extreme = statistic == "min", statistic in ("min", "max")
    is_mean, is_spread, is_root = statistic == "mean", statistic in ("var", "std"), statistic == "std"
    is_float, is_unsigned = dtype == dtypes.float64, dtype == dtypes.uint64
    element = dtypes.float64 if is_float and not is_extreme else dtypes.int64
    zero = element.type(0)

    def loop(
        x: Array, resets: Array, masks: Array, out: Array, missing: Array, indices: Array, first: int, window: int,
        fewest: int, correction: float,
    ) -> None:  # fmt: skip
        lead, length = x.shape[1] - out.shape[1], x.shape[1]
        longest = min(window, out.shape[1])
        counts, tails = np.empty(longest, np.int64), np.empty((3, longest), x.dtype)
        tail_a, tail_b, tail_c = tails[0], tails[1], tails[2]
        for line in range(x.shape[0]):
            values = x[line]
            for start in range(lead, length, window):
                size = min(window, length - start)

                # The window that ends at `start + k` has the tail that begins at `start - window + k + 1`.
                count, a, b, c, is_open = 0, zero, zero, zero, start > 0
                for k in range(window - 1, -1, -1) if is_open else range(size - 1, -1, -1):
                    at = np.uint64(start - window + k)
                    if k < size:
                        slot = np.uint64(k)
                        counts[slot], tail_a[slot] = count, a
                        if is_extreme or is_spread:
                            tail_b[slot] = b
                        if is_spread:
                            tail_c[slot] = c
                    if not is_open:
                        continue
                    if has_resets:
                        is_open = not resets[line, at]
                    if has_masks:
                        if masks[line, at]:
                            continue
                    if is_extreme:
                        key = _key(values[at], is_float, is_unsigned, is_min)
                        wins = (key < a) | (count == 0)
                        a, b = choose(wins, key, a), choose(wins, np.int64(at), b)
                    elif is_spread:
                        a = a if count else values[at]
                        deviation = values[at] - a
                        b, c = b + deviation, c + deviation * deviation
                    else:
                        a += values[at]
                    count += 1

                count, a, b, c, has_tail = 0, zero, zero, zero, True
                for k in range(size):
                    slot, at, target = np.uint64(k), np.uint64(start + k), np.uint64(start + k - lead)
                    if has_resets:
                        if resets[line, at]:
                            count, a, b, c, has_tail = 0, zero, zero, zero, False
                    is_present = True
                    if has_masks:
                        is_present = not masks[line, at]
                    if is_present:
                        if is_extreme:
                            key = _key(values[at], is_float, is_unsigned, is_min)
                            wins = (key <= a) | (count == 0)
                            a, b = choose(wins, key, a), choose(wins, np.int64(at), b)
                        elif is_spread:
                            a = a if count else values[at]
                            deviation = values[at] - a
                            b, c = b + deviation, c + deviation * deviation
                        else:
                            a += values[at]
                        count += 1

                    tail_count = counts[slot] if has_tail else 0
                    total_count = count + tail_count
                    missing[line, target] = is_missing = total_count < fewest
                    if is_missing:
                        out[line, target] = 0
                        if is_extreme:
                            indices[line, target] = 0
                    elif is_extreme:
                        winner = choose((tail_count > 0) & ((tail_a[slot] < a) | (count == 0)), tail_b[slot], b)
                        out[line, target], indices[line, target] = values[np.uint64(winner)], winner + first - lead
                    elif is_spread:
                        total, squares = b, c
                        if tail_count:  # Its sums are converted to the head's first value.
                            step = tail_a[slot] - a if count else 0.0
                            moved = tail_count * step
                            total += tail_b[slot] + moved
                            squares += tail_c[slot] + step * (2 * tail_b[slot] + moved)
                        variance = (squares - total * (total / total_count)) / (total_count - correction)
                        variance = 0.0 if variance < 0 else variance
                        out[line, target] = math.sqrt(variance) if is_root else variance
                    else:
                        total = a + tail_a[slot] if has_tail else a
                        out[line, target] = total / total_count if is_mean else total

    flags = [matrix(dtypes.bool_, readonly=True) if is_given else types.none for is_given in (has_resets, has_masks)]
    results = matrix(element), matrix(dtypes.bool_), matrix(dtypes.int64) if is_extreme else types.none
    return loop, (matrix(element, readonly=True), *flags, *results, *[types.int64] * 3, types.float64)
