"""The two loops of every scan, as Numba source. Both see a tile as [outer, rows, width], and scan down its rows.

    x, values, indices   the tile; its last dim has stride 1, and for `along` so have its rows
    resets               None, or a tile of any strides: where it is not 0, the scan restarts
    carry, carry_index   each column's state and its index, which the loop updates to those after the last row
    bases                None, or what each line adds to its indices. With it, every line of the tile has a separate
                         carry, and one whose `carry_index` is negative restarts.
    first                the index of the tile's first row in the whole line
    reverse              scan from the last row to the first
    resume               continue from the carry; without `bases`, only for a tile with one outer entry
    store                false to compute the carry alone
    stream               the results will not fit the cache, so use non-temporal stores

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
MIN_ALIGNED_LENGTH = 256  # In a shorter run, the scalar steps up to an aligned address cost more than streaming saves.


def signature(element: DType, accumulator: DType, segmented: bool, has_bases: bool) -> tuple[Any, ...]:
    def tile(element_type: Any, readonly: bool = False) -> Any:
        return types.Array(element_type, 3, "A", readonly=readonly)

    element_type, integer, flag = numba.from_dtype(element), types.int64, types.boolean
    tiles = tile(element_type, readonly=True), tile(element_type), tile(integer)
    resets = tile(types.uint8, readonly=True) if segmented else types.none
    carries = numba.from_dtype(accumulator)[::1], integer[::1], integer[::1] if has_bases else types.none
    return *tiles, resets, *carries, integer, flag, flag, flag, flag


def along(rule: int, infinity: int, segmented: bool, has_bases: bool) -> Callable[..., None]:
    """Return the loop for tiles of width 1, where each line is contiguous and its state stays in registers."""
    has_indices, is_min = rule in (MIN, MAX), rule == MIN

    def loop(
        x: Array, values: Array, indices: Array, resets: Array, carry: Array, carry_index: Array, bases: Array,
        first: int, reverse: bool, resume: bool, store: bool, stream: bool,
    ) -> None:  # fmt: skip
        n = x.shape[1]
        start, stop, step = (n - 1, -1, -1) if reverse else (0, n, 1)
        stream &= n >= MIN_ALIGNED_LENGTH or n % LANES == 0
        state, index, origin, restarts = carry[0], carry_index[0], first, not resume
        for outer in range(x.shape[0]):
            source, out, out_indices = line = row(x, outer, 0), row(values, outer, 0), row(indices, outer, 0)
            if has_bases:
                state, index, origin = carry[outer], carry_index[outer], first + bases[outer]
                restarts = not resume or index < 0
            if restarts:
                state, index = _seed(rule, source[start]), origin + start
            low, high = _vector_range(out, n, stream)
            k = start
            while k != stop:
                if has_indices:
                    if low <= k < high and (k - low) % LANES == (LANES - 1 if reverse else 0):
                        begin = k
                        if reverse:
                            for j in range(k + 1 - LANES, low - 1, -LANES):
                                if segmented:
                                    if _any_set(row(resets, outer, 0), resets.strides[1], j):
                                        break
                                state, index = lanes_along(
                                    is_min, infinity, True, line, j, origin, store, stream, state, index
                                )
                                k = j - 1
                        else:
                            for j in range(k, high, LANES):
                                if segmented:
                                    if _any_set(row(resets, outer, 0), resets.strides[1], j):
                                        break
                                state, index = lanes_along(
                                    is_min, infinity, False, line, j, origin, store, stream, state, index
                                )
                                k = j + LANES
                        if k != begin:
                            continue
                if segmented:
                    if row(resets, outer, k)[0]:
                        state = _seed(rule, source[k])
                state, index = _advance(rule, infinity, state, index, source[k], origin + k)
                if store:
                    out[k] = state
                    if has_indices:
                        out_indices[k] = index
                k += step
            if has_bases:
                carry[outer], carry_index[outer] = state, index
        if not has_bases:
            carry[0], carry_index[0] = state, index
        fence()

    return loop


def across(rule: int, infinity: int, segmented: bool, has_bases: bool) -> Callable[..., None]:
    """Return the loop for wider tiles. It goes row by row, so it reads memory in order, and columns fill the lanes."""
    has_indices, is_min = rule in (MIN, MAX), rule == MIN

    def loop(
        x: Array, values: Array, indices: Array, resets: Array, carry: Array, carry_index: Array, bases: Array,
        first: int, reverse: bool, resume: bool, store: bool, stream: bool,
    ) -> None:  # fmt: skip
        n, width = x.shape[1], x.shape[2]
        start, stop, step = (n - 1, -1, -1) if reverse else (0, n, 1)
        stream &= width >= MIN_ALIGNED_LENGTH or width % LANES == 0
        for outer in range(x.shape[0]):
            if has_bases:
                state, index = pointer_to(carry, outer * width), pointer_to(carry_index, outer * width)
                base = pointer_to(bases, outer * width)
                carries: Any = (state, index, base)
            else:
                state, index = carries = pointer_to(carry, 0), pointer_to(carry_index, 0)
            if has_bases or not resume:
                source = row(x, outer, start)
                for j in range(width):
                    if not resume or index[j] < 0:
                        state[j], index[j] = _seed(rule, source[j]), first + start
            if has_indices:
                if width < LANES:  # Scan a column at a time, over a few rows that stay in the cache.
                    for begin in range(start, stop, step * NARROW_ROWS):
                        end = max(begin - NARROW_ROWS, stop) if reverse else min(begin + NARROW_ROWS, stop)
                        for j in range(width):
                            best, best_index, origin = state[j], index[j], first + base[j] if has_bases else first
                            for k in range(begin, end, step):
                                element = row(x, outer, k)[j]
                                if segmented:
                                    if row(resets, outer, k)[j * resets.strides[2]]:
                                        best = element
                                if wins(is_min, infinity, element, best):
                                    # The stores keep this a branch, which beats a chain of dependent selects.
                                    state[j], index[j] = best, best_index = element, origin + k
                                if store:
                                    row(values, outer, k)[j], row(indices, outer, k)[j] = best, best_index
                    continue
            for k in range(start, stop, step):
                source, out, out_indices = line = row(x, outer, k), row(values, outer, k), row(indices, outer, k)
                if segmented:
                    flags, spacing = row(resets, outer, k), resets.strides[2]
                    for begin in range(0, width if spacing or flags[0] else 0, LANES):
                        if begin + LANES > width or _any_set(flags, spacing, begin):
                            for j in range(begin, min(begin + LANES, width)):
                                if flags[j * spacing]:
                                    state[j] = _seed(rule, source[j])
                if has_indices:
                    low, high = _vector_range(out, width, stream)
                    for j in range(low, high, LANES):
                        lanes_across(is_min, infinity, line, carries, j, first + k, store, stream)
                    for tail_position in range(width - (high - low)):
                        j = tail_position if tail_position < low else tail_position + (high - low)
                        origin = first + base[j] if has_bases else first
                        best, best_index = _advance(rule, infinity, state[j], index[j], source[j], origin + k)
                        state[j], index[j] = best, best_index
                        if store:
                            out[j], out_indices[j] = best, best_index
                else:  # LLVM vectorizes this by itself.
                    for j in range(width):
                        total, _ = _advance(rule, infinity, state[j], 0, source[j], 0)
                        state[j] = total
                        if store:
                            out[j] = total
        fence()

    return loop


def _any_set(flags: Any, spacing: int, begin: int) -> bool:
    """Whether any of the LANES flags from `begin` on is set."""
    if spacing == 1:
        return any_set(flags, begin)  # type: ignore[no-any-return]
    is_set = False
    for j in range(begin, begin + LANES):
        is_set |= flags[j * spacing] != 0
    return is_set


def _vector_range(out: Any, length: int, stream: bool) -> tuple[int, int]:
    """Return the part of a run to compute with SIMD. When streaming, it starts where `out` is aligned."""
    low = -lane_of(out) % LANES if stream and length >= MIN_ALIGNED_LENGTH else 0
    return low, low + (length - low) // LANES * LANES


def _seed(rule: int, first: Any) -> Any:
    """Return the state before the first element of a line or a segment. `_choose_seed` implements it for Numba."""


def _advance(rule: int, infinity: int, state: Any, index: int, element: Any, position: int) -> Any:
    """Return the state and its index after one more element. `_choose_advance` implements it for Numba."""


def _choose_seed(rule, first):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambdas'
    if rule.literal_value in (MIN, MAX):
        # Seed with the first element, not the dtype's extreme, so that a leading infinity keeps its index.
        return lambda rule, first: first
    identity = {ADD: 0, MULTIPLY: 1, LOG_ADD: -math.inf}[rule.literal_value]
    # The seed needs a type, because Numba would unify a signed 0 and an unsigned sum as a float.
    typed = types.uint64 if isinstance(first, types.Integer) else types.float64
    return lambda rule, first: typed(identity)


def _choose_advance(rule, infinity, state, index, element, position):  # type: ignore[no-untyped-def]
    is_min = rule.literal_value == MIN
    if rule.literal_value in (MIN, MAX):
        return lambda rule, infinity, state, index, element, position: (
            (element, position) if wins(is_min, infinity, element, state) else (state, index)
        )
    if rule.literal_value == ADD:
        return lambda rule, infinity, state, index, element, position: (state + element, index)
    if rule.literal_value == MULTIPLY:
        return lambda rule, infinity, state, index, element, position: (state * element, index)
    log_add = _complex_log_add if isinstance(state, types.Complex) else _log_add
    return lambda rule, infinity, state, index, element, position: (log_add(state, element), index)


def _log_add(a: float, b: float) -> float:
    if a == b:  # The difference of equal infinities would be NaN.
        return a + math.log(2.0)
    return (a if a > b else b) + math.log1p(math.exp(-abs(a - b)))


def _complex_log_add(a: complex, b: complex) -> complex:
    if cmath.isnan(a) or cmath.isnan(b):
        return complex(math.nan, math.nan)
    low, high = (a + 0j, b + 0j) if a.real <= b.real else (b + 0j, a + 0j)
    if low.real == -math.inf:
        return high
    difference = 0.0 if low.real == high.real else low.real - high.real
    ratio = cmath.rect(math.exp(difference), low.imag - high.imag)
    re, im = ratio.real, ratio.imag
    # The real part of log(1 + ratio): log1p keeps a small ratio, and hypot a sum that nearly cancels.
    size = 0.5 * math.log1p(re * (2 + re) + im * im) if difference < -1 else math.log(math.hypot(1 + re, im))
    return high + complex(size, math.atan2(im, 1 + re))


overload(_seed, prefer_literal=True)(_choose_seed)
overload(_advance, prefer_literal=True)(_choose_advance)
register_jitable(_any_set)
register_jitable(_vector_range)
register_jitable(_log_add)
register_jitable(_complex_log_add)
