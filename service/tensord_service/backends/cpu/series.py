"""The CPU's kernels for windows, recurrences and groups. Each replaces a definition that makes many passes."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.boxes import Box
from tensord.spec.dtypes import Array, DType, bool_, float64, int64
from tensord.spec.ops import groups, recurrences, rolling
from tensord.spec.ops.definition import Arguments, Op, op_of
from tensord_service.backends.cpu.arrays import NumpyArrays
from tensord_service.backends.cpu.line_tiles import LineTiles
from tensord_service.backends.cpu.scan_plan import MIN_STREAMED_SIZE
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor

_MIN_KEY_RANGE = 1 << 16  # Integer keys within a range this wide, or as wide as their count, are sorted by counting.


def run(arrays: NumpyArrays, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    return [arrays.wrap(result) for result in FUNCTIONS[op](arrays, **op.replace(arguments, arrays.unwrap))]


@functools.cache
def _loop(build: Callable[..., Any], *options: Any) -> Callable[..., None]:
    """Compile the loop that a function of `window_loops` or `recurrence_loops` builds for these options."""
    from tensord_service.backends.cpu import jit  # Numba is slow to import, so the kernels import their loops too.

    function, signature = build(*options)
    return jit.compile_kernel(function, "_".join(map(str, (build.__name__, *options))), signature)


def _widest(dtype: DType) -> DType:
    """Return the 64-bit dtype that holds every value of this one."""
    if dtypes.is_inexact(dtype):
        return dtypes.to_double(dtype)
    return dtype if dtype == dtypes.uint64 else int64


def _window_reduce(
    arrays: NumpyArrays, x: Array, statistic: rolling.Statistic, window: int, dim: int, min_periods: int,
    correction: float, reset: Array | None, mask: Array | None,
) -> list[Array]:  # fmt: skip
    from tensord_service.backends.cpu import window_loops

    dim, dtype = dim % x.ndim, rolling.result_dtype(statistic, x.dtype)
    window, wide = max(min(window, x.shape[dim]), 1), _widest(dtype)
    fewest, has_indices = rolling.fewest_values(statistic, min_periods, correction), statistic in ("min", "max")
    divides, variant = statistic in ("mean", "var", "std"), (reset is not None, mask is not None)
    tiles, loop_dtypes = LineTiles(arrays, x, dim, window), (wide, bool_, int64)[: 2 + has_indices]
    results = [tiles.new_result(each) for each in (dtype, *loop_dtypes[1:])]

    def fill(lines: Box, span: slice) -> None:
        reach = slice(max(span.start - window, 0), span.stop)  # The first windows start in the block before the tile.
        with tiles.writing(results, lines, span, loop_dtypes) as (out, missing, *indices):
            values, counts = tiles.read(x, lines, reach, wide), np.empty(out.shape if divides else (0, 0), int64)
            flags = [tiles.read_flags(each, lines, reach) for each in (reset, mask)]
            _loop(window_loops.count, divides, *variant)(
                *flags, window, span.start - reach.start, fewest, counts, missing
            )
            if has_indices:
                streams = x.size >= MIN_STREAMED_SIZE and np.may_share_memory(out, results[0])
                loop = _loop(window_loops.extremes, statistic == "min", wide, streams, *variant)
                loop(values.view(int64), *flags, window, reach.start, out.view(int64), *indices)
            elif statistic in ("sum", "mean"):
                summed_as = float64 if wide == float64 else int64
                loop = _loop(window_loops.sums, statistic == "mean", summed_as, *variant)
                loop(values.view(summed_as), *flags, window, counts, out.view(summed_as))
            else:
                _loop(window_loops.spreads, statistic == "std", *variant)(
                    values, *flags, window, float(correction), counts, out
                )

    arrays.threads.run(partial(fill, lines, span) for lines in tiles.line_groups() for span in tiles.spans())
    return results


def _ewm_reduce(
    arrays: NumpyArrays, x: Array, statistic: recurrences.Statistic, alpha: float, dim: int, adjust: bool,
    reset: Array | None, mask: Array | None,
) -> list[Array]:  # fmt: skip
    from tensord_service.backends.cpu import recurrence_loops

    loop = _loop(recurrence_loops.ewm, statistic, reset is not None, mask is not None)
    tiles = LineTiles(arrays, x, dim % x.ndim)
    results = [tiles.new_result(dtype) for dtype in (dtypes.to_inexact(x.dtype), bool_)]

    def fill(lines: Box) -> None:
        state = np.zeros((lines.size, 5))
        for span in tiles.spans():
            with tiles.writing(results, lines, span, (float64, bool_)) as outputs:
                flags = [tiles.read_flags(each, lines, span) for each in (reset, mask)]
                loop(tiles.read(x, lines, span, float64), *flags, *outputs, state, float(alpha), adjust)

    arrays.threads.run(partial(fill, lines) for lines in tiles.line_groups())
    return results


def _linear_recurrence(
    arrays: NumpyArrays, a: Array, b: Array, dim: int, reverse: bool, reset: Array | None
) -> list[Array]:
    from tensord_service.backends.cpu import recurrence_loops

    wide, tiles = _widest(b.dtype), LineTiles(arrays, b, dim % b.ndim)
    loop, results = _loop(recurrence_loops.linear, wide, reset is not None), [tiles.new_result(b.dtype)]

    def fill(lines: Box) -> None:
        state = np.zeros(lines.size, wide)
        for number, span in enumerate(tiles.spans()[:: -1 if reverse else 1]):
            with tiles.writing(results, lines, span, (wide,)) as [out]:
                operands = [tiles.read(each, lines, span, wide) for each in (a, b)]
                loop(*operands, tiles.read_flags(reset, lines, span), out, state, reverse, number == 0)

    arrays.threads.run(partial(fill, lines) for lines in tiles.line_groups())
    return results


def _dense_codes(keys: Array) -> tuple[Array, int, int]:
    """Return int64 codes that sort as the keys do, their lowest possible value, and the width of their range."""
    if keys.dtype.kind in "ib" or (keys.dtype.kind == "u" and keys.itemsize < 8):
        low, high = int(keys.min()), int(keys.max())
        if high - low < max(keys.size, _MIN_KEY_RANGE):
            return np.ascontiguousarray(keys, int64), low, high - low + 1
    keys = keys.astype(dtypes.compute_dtype(keys.dtype), copy=False)
    distinct = np.unique(keys)
    return np.searchsorted(distinct, keys), 0, distinct.size


def _group_order(arrays: NumpyArrays, keys: Array, mask: Array | None) -> list[Array]:
    from tensord_service.backends.cpu import recurrence_loops

    results = [arrays.empty(keys.shape, dtype) for dtype in (int64, int64, bool_)]
    if keys.size:
        codes, low, count = _dense_codes(keys)
        codes = codes if mask is None else np.where(mask, count, codes - low)
        _loop(recurrence_loops.counting_sort)(codes, low if mask is None else 0, count + 1, *results)
    return results


FUNCTIONS: dict[Op, Callable[..., list[Array]]] = {
    op_of(rolling.window_reduce): _window_reduce,
    op_of(recurrences.ewm_reduce): _ewm_reduce,
    op_of(recurrences.linear_recurrence): _linear_recurrence,
    op_of(groups.group_order): _group_order,
}
