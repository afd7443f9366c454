"""The loops of the moving windows, as Numba source. They follow van Herk's method, as the op's definition does.

For each block, a backward pass over the block before it stores the state of every tail. A forward pass then grows the
head, and joins it to the tail with which the window starts. The window that ends at position `k` of a block has the
tail that follows position `k` of the block before. The loops take contiguous arrays of [lines, positions]:

    x, resets, masks    the tile, preceded by one block unless it starts the lines; the last two may be None
    out, indices        the results for the tile, which are arbitrary where they are missing
    counts              the number of present values in each window, which `count` fills for a mean or a variance

Each function returns a loop and its signature. Indices are cast to unsigned, so that Numba does not test their sign.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.extending import register_jitable

from tensord.spec.dtypes import Array, DType, bool_, float64, int64, uint64
from tensord_service.backends.cpu.intrinsics import choose, fence, stream
from tensord_service.backends.cpu.jit import matrix, optional_flags

Loop: TypeAlias = tuple[Callable[..., None], Any]

_LOWEST, _HIGHEST, _INFINITY_BITS = -(2**63), 2**63 - 1, 0x7FF << 52
_EPSILON = 2.0**-52


def _operands(dtype: DType, has_resets: bool, has_masks: bool) -> tuple[Any, ...]:
    return matrix(dtype, readonly=True), optional_flags(has_resets), optional_flags(has_masks), types.int64


def count(keeps_counts: bool, has_resets: bool, has_masks: bool) -> Loop:
    """Count the present values in each window, and mark those with too few. `lead` positions precede the tile."""

    def loop(resets: Array, masks: Array, window: int, lead: int, fewest: int, counts: Array, missing: Array) -> None:
        for line in range(missing.shape[0]):
            if has_resets or has_masks:
                total = segment_start = 0
                for at in range(lead + missing.shape[1]):
                    if has_resets:
                        if resets[line, at]:
                            total, segment_start = 0, at
                    if has_masks:
                        total += not masks[line, at]
                        if at - window >= segment_start:
                            total -= not masks[line, np.uint64(at - window)]
                    else:
                        total = min(total + 1, window)
                    if at >= lead:
                        missing[line, np.uint64(at - lead)] = total < fewest
                        if keeps_counts:
                            counts[line, np.uint64(at - lead)] = total
            else:
                for k in range(missing.shape[1]):
                    total = min(lead + k + 1, window)
                    missing[line, k] = total < fewest
                    if keeps_counts:
                        counts[line, k] = total

    return loop, (*_operands(bool_, has_resets, has_masks)[1:], types.int64, types.int64, matrix(int64), matrix(bool_))


def _key(bits: int, is_float: bool, is_unsigned: bool, is_min: bool) -> int:
    """Return an integer that is lower for a better value. NaN is the best of all, and the two zeros are equal."""
    if not is_float:
        key = bits ^ _LOWEST if is_unsigned else bits
        return key if is_min else ~key
    magnitude, sign = bits & _HIGHEST, (bits if is_min else ~bits) >> 63
    return _LOWEST if magnitude > _INFINITY_BITS else (magnitude ^ sign) - sign


def extremes(is_min: bool, dtype: DType, streams: bool, has_resets: bool, has_masks: bool) -> Loop:
    """Find each window's extreme. `x` and `out` hold bits, as int64, and `origin` is the index of the start of `x`.

    The loop is bound by memory, so it `streams` results that would not stay in the cache.
    """
    is_float, is_unsigned = dtype == float64, dtype == uint64

    def loop(x: Array, resets: Array, masks: Array, window: int, origin: int, out: Array, indices: Array) -> None:
        lead, length = x.shape[1] - out.shape[1], x.shape[1]
        keys, tail_keys, tail_winners = (
            np.empty(length, np.int64),
            np.empty(window, np.int64),
            np.empty(window, np.int64),
        )
        for line in range(x.shape[0]):
            values = x[line]
            for at in range(length):
                keys[at] = _key(values[at], is_float, is_unsigned, is_min)

            for start in range(lead, length, window):
                # With masks, a winner of -1 stands for none. Otherwise the first element replaces or equals the seed.
                best, winner, tail_start = _HIGHEST, -1 if has_masks else start - 1, max(start - window, 0)
                tail_keys[np.uint64(window - 1)], tail_winners[np.uint64(window - 1)] = _HIGHEST, -1
                for at in range(start - 1, tail_start, -1):
                    key, slot = keys[np.uint64(at)], np.uint64(at - tail_start - 1)
                    wins = key < best
                    if has_masks:
                        wins = (wins | (winner < 0)) & (not masks[line, np.uint64(at)])
                    best, winner = choose(wins, key, best), choose(wins, at, winner)
                    tail_keys[slot], tail_winners[slot] = best, winner
                    if has_resets:
                        if resets[line, np.uint64(at)]:
                            tail_keys[:slot], tail_winners[:slot] = best, winner
                            break
                if start == 0:
                    tail_keys[:], tail_winners[:] = _HIGHEST, -1

                best, winner, has_tail = _HIGHEST, -1, True
                for k in range(min(window, length - start)):
                    here, target = np.uint64(start + k), np.uint64(start + k - lead)
                    if has_resets:
                        if resets[line, here]:
                            best, winner, has_tail = _HIGHEST, -1, False
                    wins = keys[here] <= best
                    if has_masks:
                        wins &= not masks[line, here]
                    best, winner = choose(wins, keys[here], best), choose(wins, start + k, winner)

                    takes_tail = tail_keys[k] < best
                    if has_masks:
                        takes_tail |= winner < 0
                    chosen = choose(takes_tail & has_tail, tail_winners[k], winner)
                    chosen = max(chosen, 0) if has_masks else chosen
                    if streams:
                        stream(out, line, start + k - lead, values[np.uint64(chosen)])
                        stream(indices, line, start + k - lead, origin + chosen)
                    else:
                        out[line, target], indices[line, target] = values[np.uint64(chosen)], origin + chosen
        fence()

    return loop, (*_operands(int64, has_resets, has_masks), types.int64, matrix(int64), matrix(int64))


def sums(is_mean: bool, dtype: DType, has_resets: bool, has_masks: bool) -> Loop:
    """Add up each window, and for a mean divide by its count. The dtype is float64 or int64."""
    zero = dtype.type(0)

    def loop(x: Array, resets: Array, masks: Array, window: int, counts: Array, out: Array) -> None:
        lead, length = x.shape[1] - out.shape[1], x.shape[1]
        tails = np.empty(window, x.dtype)
        for line in range(x.shape[0]):
            tails[:] = zero
            for start in range(lead, length, window):
                total, tail_start = zero, max(start - window, 0)
                for at in range(start - 1, tail_start, -1):
                    value, slot = x[line, np.uint64(at)], np.uint64(at - tail_start - 1)
                    if has_masks:
                        value = zero if masks[line, np.uint64(at)] else value
                    tails[slot] = total = total + value
                    if has_resets:
                        if resets[line, np.uint64(at)]:
                            tails[:slot] = total
                            break

                total, has_tail = zero, True
                for k in range(min(window, length - start)):
                    here = np.uint64(start + k)
                    value = x[line, here]
                    if has_resets:
                        if resets[line, here]:
                            total, has_tail = zero, False
                    if has_masks:
                        value = zero if masks[line, here] else value
                    total += value
                    out[line, np.uint64(start + k - lead)] = total + tails[k] if has_tail else total
            if is_mean:
                may_be_flat, tolerance = has_masks, window * _EPSILON
                for k in range(out.shape[1]):
                    out[line, k] = mean = out[line, k] / counts[line, k]
                    distance = abs(mean - x[line, np.uint64(lead + k)])
                    may_be_flat |= (distance > 0) & (distance <= tolerance * abs(mean))

                # Rounding must not move the mean of equal values, so count how many in a row equal the latest.
                latest, repeats = zero, 0
                for at in range(length if may_be_flat else 0):
                    is_present = True
                    if has_masks:
                        is_present = not masks[line, at]
                    if is_present:
                        latest, repeats = x[line, at], choose(x[line, at] == latest, repeats + 1, 1)
                    if at >= lead and repeats >= counts[line, np.uint64(at - lead)]:
                        out[line, np.uint64(at - lead)] = latest

    return loop, (*_operands(dtype, has_resets, has_masks), matrix(int64), matrix(dtype))


def spreads(is_root: bool, has_resets: bool, has_masks: bool) -> Loop:
    """Find each window's variance or its root.

    The state of a head or a tail is its count, its first value, and the sums of the deviations from that value and of
    their squares.
    """

    def loop(x: Array, resets: Array, masks: Array, window: int, correction: float, counts: Array, out: Array) -> None:
        lead, length = x.shape[1] - out.shape[1], x.shape[1]
        tails, totals = np.empty((window, 4)), np.empty(out.shape[1])
        for line in range(x.shape[0]):
            tails[:] = 0.0
            for start in range(lead, length, window):
                size = shift = total = squares = 0.0
                tail_start, is_open = max(start - window, 0), True
                for at in range(start - 1, tail_start, -1):
                    is_present = is_open
                    if has_masks:
                        is_present &= not masks[line, np.uint64(at)]
                    if is_present:
                        size, shift, total, squares = _extended(size, shift, total, squares, x[line, np.uint64(at)])
                    slot = np.uint64(at - tail_start - 1)
                    tails[slot, 0], tails[slot, 1], tails[slot, 2], tails[slot, 3] = size, shift, total, squares
                    if has_resets:
                        is_open &= not resets[line, np.uint64(at)]

                size = shift = total = squares = 0.0
                has_tail = True
                for k in range(min(window, length - start)):
                    here, target, is_present = np.uint64(start + k), np.uint64(start + k - lead), True
                    if has_resets:
                        if resets[line, here]:
                            size, total, squares, has_tail = 0.0, 0.0, 0.0, False
                    if has_masks:
                        is_present = not masks[line, here]
                    if is_present:
                        size, shift, total, squares = _extended(size, shift, total, squares, x[line, here])

                    totals[target], out[line, target] = total, squares
                    if has_tail and tails[k, 0]:  # The tail's sums are converted to the head's shift.
                        step = tails[k, 1] - shift if size else 0.0
                        moved = tails[k, 0] * step
                        totals[target] = total + (tails[k, 2] + moved)
                        out[line, target] = squares + (tails[k, 3] + step * (2 * tails[k, 2] + moved))

            for k in range(out.shape[1]):
                variance = (out[line, k] - totals[k] * (totals[k] / counts[line, k])) / (counts[line, k] - correction)
                variance = 0.0 if variance < 0 else variance
                out[line, k] = math.sqrt(variance) if is_root else variance

    return loop, (*_operands(float64, has_resets, has_masks), types.float64, matrix(int64), matrix(float64))


def _extended(
    size: float, shift: float, total: float, squares: float, value: float
) -> tuple[float, float, float, float]:
    """Return the state of a head or a tail with one more value."""
    shift = shift if size else value
    deviation = value - shift
    return size + 1, shift, total + deviation, squares + deviation * deviation


register_jitable(_key)
register_jitable(_extended)
