"""The two loops of every scan, as Numba source. Both see a tile as [outer, rows, width], and scan down its rows.

    x, values, indices   the tile; its last dim has stride 1, and for `along` so have its rows
    resets               None, or a tile of any strides: where it is not 0, the scan starts afresh
    carry, carry_at      the state of each column, left as it stands after the last row
    bases                None, or what each line adds to its indices. With it, every line of the tile has a carry of
                         its own, and one whose `carry_at` is negative starts afresh.
    first                the index of the tile's first row in the whole line
    reverse              scan from the last row to the first
    resume               start from the carry, not afresh; without `bases`, only for a tile with one outer entry
    store                false to compute the carry alone
    stream               the results will not fit the cache, so write around it

A loop is compiled with or without `resets` and `bases`, so that a plain scan pays for neither. Nothing checks bounds.
"""

import cmath
import math
from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.extending import overload, register_jitable

from tensord.spec.dtypes import Array, DType
from tensord_service.backends.cpu.intrinsics import (
    LANES,
    any_set,
    fence,
    lane_of,
    lanes_across,
    lanes_along,
    pointer_to,
    row,
    wins,
)

MIN, MAX, ADD, MULTIPLY, LOG_ADD = range(5)
NARROW_ROWS = 128
ALIGN_FROM = 256  # in a shorter run, the scalar steps up to an aligned address cost more than streaming saves


def signature(element: DType, wide: DType, segmented: bool, based: bool) -> tuple[Any, ...]:
    def tile(kind: Any, readonly: bool = False) -> Any:
        return types.Array(kind, 3, "A", readonly=readonly)

    kind, whole, flag = numba.from_dtype(element), types.int64, types.boolean
    resets = tile(types.uint8, readonly=True) if segmented else types.none
    carries = numba.from_dtype(wide)[::1], whole[::1], whole[::1] if based else types.none
    return tile(kind, readonly=True), tile(kind), tile(whole), resets, *carries, whole, flag, flag, flag, flag


def along(rule: int, infinity: int, segmented: bool, based: bool) -> Callable[..., None]:
    """For a width of 1: each line lies in one run of memory, and its state stays in registers."""
    indexed, smallest = rule in (MIN, MAX), rule == MIN

    def loop(
        x: Array, values: Array, indices: Array, resets: Array, carry: Array, carry_at: Array, bases: Array,
        first: int, reverse: bool, resume: bool, store: bool, stream: bool,
    ) -> None:  # fmt: skip
        n = x.shape[1]
        start, stop, step = (n - 1, -1, -1) if reverse else (0, n, 1)
        stream &= n >= ALIGN_FROM or n % LANES == 0
        state, at, origin, afresh = carry[0], carry_at[0], first, not resume
        for outer in range(x.shape[0]):
            source, out, out_at = line = row(x, outer, 0), row(values, outer, 0), row(indices, outer, 0)
            if based:
                state, at, origin = carry[outer], carry_at[outer], first + bases[outer]
                afresh = not resume or at < 0
            if afresh:
                state, at = _seed(rule, source[start]), origin + start
            low, high = _vectors(out, n, stream)
            k = start
            while k != stop:
                if indexed:
                    if low <= k < high and (k - low) % LANES == (LANES - 1 if reverse else 0):
                        begin = k
                        if reverse:
                            for j in range(k + 1 - LANES, low - 1, -LANES):
                                if segmented:
                                    if _any_set(row(resets, outer, 0), resets.strides[1], j):
                                        break
                                state, at = lanes_along(
                                    smallest, infinity, True, line, j, origin, store, stream, state, at
                                )
                                k = j - 1
                        else:
                            for j in range(k, high, LANES):
                                if segmented:
                                    if _any_set(row(resets, outer, 0), resets.strides[1], j):
                                        break
                                state, at = lanes_along(
                                    smallest, infinity, False, line, j, origin, store, stream, state, at
                                )
                                k = j + LANES
                        if k != begin:
                            continue
                if segmented:
                    if row(resets, outer, k)[0]:
                        state = _seed(rule, source[k])
                state, at = _advance(rule, infinity, state, at, source[k], origin + k)
                if store:
                    out[k] = state
                    if indexed:
                        out_at[k] = at
                k += step
            if based:
                carry[outer], carry_at[outer] = state, at
        if not based:
            carry[0], carry_at[0] = state, at
        fence()

    return loop


def across(rule: int, infinity: int, segmented: bool, based: bool) -> Callable[..., None]:
    """For wider tiles: a row at a time, so that memory is read in order and the columns fill the vector lanes."""
    indexed, smallest = rule in (MIN, MAX), rule == MIN

    def loop(
        x: Array, values: Array, indices: Array, resets: Array, carry: Array, carry_at: Array, bases: Array,
        first: int, reverse: bool, resume: bool, store: bool, stream: bool,
    ) -> None:  # fmt: skip
        n, width = x.shape[1], x.shape[2]
        start, stop, step = (n - 1, -1, -1) if reverse else (0, n, 1)
        stream &= width >= ALIGN_FROM or width % LANES == 0
        for outer in range(x.shape[0]):
            if based:
                state, at = pointer_to(carry, outer * width), pointer_to(carry_at, outer * width)
                base = pointer_to(bases, outer * width)
                carries: Any = (state, at, base)
            else:
                state, at = carries = pointer_to(carry, 0), pointer_to(carry_at, 0)
            if based or not resume:
                source = row(x, outer, start)
                for j in range(width):
                    if not resume or at[j] < 0:
                        state[j], at[j] = _seed(rule, source[j]), first + start
            if indexed:
                if width < LANES:  # a column at a time, over a few rows that stay in the cache
                    for begin in range(start, stop, step * NARROW_ROWS):
                        end = max(begin - NARROW_ROWS, stop) if reverse else min(begin + NARROW_ROWS, stop)
                        for j in range(width):
                            best, best_at, origin = state[j], at[j], first + base[j] if based else first
                            for k in range(begin, end, step):
                                element = row(x, outer, k)[j]
                                if segmented:
                                    if row(resets, outer, k)[j * resets.strides[2]]:
                                        best = element
                                if wins(smallest, infinity, element, best):
                                    # The stores keep this a branch, which beats a chain of dependent selects.
                                    state[j], at[j] = best, best_at = element, origin + k
                                if store:
                                    row(values, outer, k)[j], row(indices, outer, k)[j] = best, best_at
                    continue
            for k in range(start, stop, step):
                source, out, out_at = line = row(x, outer, k), row(values, outer, k), row(indices, outer, k)
                if segmented:
                    flags, spacing = row(resets, outer, k), resets.strides[2]
                    for begin in range(0, width if spacing or flags[0] else 0, LANES):
                        if begin + LANES > width or _any_set(flags, spacing, begin):
                            for j in range(begin, min(begin + LANES, width)):
                                if flags[j * spacing]:
                                    state[j] = _seed(rule, source[j])
                if indexed:
                    low, high = _vectors(out, width, stream)
                    for j in range(low, high, LANES):
                        lanes_across(smallest, infinity, line, carries, j, first + k, store, stream)
                    for left in range(width - (high - low)):
                        j = left if left < low else left + (high - low)
                        origin = first + base[j] if based else first
                        best, best_at = _advance(rule, infinity, state[j], at[j], source[j], origin + k)
                        state[j], at[j] = best, best_at
                        if store:
                            out[j], out_at[j] = best, best_at
                else:  # LLVM vectorizes this by itself
                    for j in range(width):
                        total, _ = _advance(rule, infinity, state[j], 0, source[j], 0)
                        state[j] = total
                        if store:
                            out[j] = total
        fence()

    return loop


def _any_set(flags: Any, spacing: int, begin: int) -> bool:
    """Among LANES flags, from `begin` up."""
    if spacing == 1:
        return any_set(flags, begin)  # type: ignore[no-any-return]
    found = False
    for j in range(begin, begin + LANES):
        found |= flags[j * spacing] != 0
    return found


def _vectors(out: Any, length: int, stream: bool) -> tuple[int, int]:
    """The part of a run that is done in vectors. To stream, it starts where `out` is aligned."""
    low = -lane_of(out) % LANES if stream and length >= ALIGN_FROM else 0
    return low, low + (length - low) // LANES * LANES


def _seed(rule: int, first: Any) -> Any:
    """The state before the first element of a line or a segment."""


def _advance(rule: int, infinity: int, state: Any, at: int, element: Any, position: int) -> Any:
    """The state and its index after one more element."""


def _choose_seed(rule, first):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambdas'
    if rule.literal_value in (MIN, MAX):
        # The first element, not the dtype's extreme, so that a leading infinity keeps its index.
        return lambda rule, first: first
    identity = {ADD: 0, MULTIPLY: 1, LOG_ADD: -math.inf}[rule.literal_value]
    # Typed, since Numba would join a signed 0 and an unsigned sum as a float.
    typed = types.uint64 if isinstance(first, types.Integer) else types.float64
    return lambda rule, first: typed(identity)


def _choose_advance(rule, infinity, state, at, element, position):  # type: ignore[no-untyped-def]
    smallest = rule.literal_value == MIN
    if rule.literal_value in (MIN, MAX):
        return lambda rule, infinity, state, at, element, position: (
            (element, position) if wins(smallest, infinity, element, state) else (state, at)
        )
    if rule.literal_value == ADD:
        return lambda rule, infinity, state, at, element, position: (state + element, at)
    if rule.literal_value == MULTIPLY:
        return lambda rule, infinity, state, at, element, position: (state * element, at)
    log_add = _complex_log_add if isinstance(state, types.Complex) else _log_add
    return lambda rule, infinity, state, at, element, position: (log_add(state, element), at)


def _log_add(a: float, b: float) -> float:
    if a == b:  # equal infinities have no difference
        return a + math.log(2.0)
    return (a if a > b else b) + math.log1p(math.exp(-abs(a - b)))


def _complex_log_add(a: complex, b: complex) -> complex:
    if cmath.isnan(a) or cmath.isnan(b):
        return complex(math.nan, math.nan)
    low, high = (a + 0j, b + 0j) if a.real <= b.real else (b + 0j, a + 0j)
    if low.real == -math.inf:
        return high
    gap = 0.0 if low.real == high.real else low.real - high.real
    ratio = cmath.rect(math.exp(gap), low.imag - high.imag)
    re, im = ratio.real, ratio.imag
    # The real part of log(1 + ratio): log1p keeps a small ratio, and hypot a sum that nearly cancels.
    size = 0.5 * math.log1p(re * (2 + re) + im * im) if gap < -1 else math.log(math.hypot(1 + re, im))
    return high + complex(size, math.atan2(im, 1 + re))


overload(_seed, prefer_literal=True)(_choose_seed)
overload(_advance, prefer_literal=True)(_choose_advance)
register_jitable(_any_set)
register_jitable(_vectors)
register_jitable(_log_add)
register_jitable(_complex_log_add)
