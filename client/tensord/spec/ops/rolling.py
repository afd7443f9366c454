"""Statistics of a window that moves along one dim, and ends at each element in turn."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops import creation, gradients, indexing, joining, reductions, views
from tensord.spec.ops.definition import Tag, composite
from tensord.spec.ops.elementwise import isfinite, isnan, sqrt, where
from tensord.spec.ops.groups import GroupedRows, positions, series_dim, split_mask
from tensord.spec.ops.masks import require_flags
from tensord.spec.ops.scans import Extremes, cummax, cummin, cumsum
from tensord.spec.tensor import Tensor

__all__ = ["rolling_max", "rolling_mean", "rolling_min", "rolling_std", "rolling_sum", "rolling_var"]

Statistic: TypeAlias = Literal["min", "max", "sum", "mean", "var", "std"]

_SERIES = [3.0, 1.0, 4.0, 1.0, 5.0]
_MAX_WINDOW = 2**60  # No dim is longer.


class Reduced(NamedTuple):
    out: Tensor
    missing: Tensor


class ReducedExtremes(NamedTuple):
    values: Tensor
    missing: Tensor
    indices: Tensor


def result_dtype(statistic: str, dtype: DType) -> DType:
    """Return the dtype of a moving statistic of elements of this dtype."""
    if dtype in dtypes.COMPLEXES:
        raise DTypeError(f"x is {NAMES[dtype]}, but must be real; take its real and imaginary parts separately")
    if statistic in ("min", "max") or dtype in dtypes.FLOATS or (statistic == "sum" and dtype == dtypes.uint64):
        return dtype
    return dtypes.int64 if statistic == "sum" else dtypes.float64


def fewest_values(statistic: Statistic, min_periods: int, correction: float) -> int:
    """Return how many present values a window needs to have a result. Only a sum has one for an empty window."""
    if statistic in ("var", "std"):
        return max(min_periods, 1, min(math.floor(correction) + 1, _MAX_WINDOW))
    return max(min_periods, int(statistic != "sum"))


def guarded_sqrt(variance: Tensor) -> Tensor:
    """Return the square root, with a gradient of 0 at 0, as `std` has."""
    return where(variance == 0, 0, sqrt(where(variance == 0, 1, variance)))


def _check_settings(window: int, min_periods: int, correction: float) -> None:
    if not 1 <= window <= _MAX_WINDOW:
        raise InvalidArgumentError(f"window is {window}, but must be from 1 to 2^60")
    if not 0 <= min_periods <= window:
        raise InvalidArgumentError(f"min_periods is {min_periods}, but must be from 0 to the window, {window}")
    if not 0 <= correction < math.inf:
        raise InvalidArgumentError(f"correction is {correction}, but must be a finite number that is not negative")


class _Blocks:
    """Van Herk's method, which splits a dim into blocks that are as long as the window.

    Every window then consists of the tail of one block and the head of the next. A forward scan within the blocks
    reduces all heads, and a reverse scan all tails. Nothing is ever subtracted, so a value that has left the window
    leaves no trace.
    """

    def __init__(self, x: Tensor, window: int, dim: int, reset: Tensor | None, mask: Tensor | None) -> None:
        self.dim, self._window, self.position = dim, window, positions(x, dim)
        self.starts, self.ends = self.position % window == 0, self.position % window == window - 1
        self.has_tail = (self.position >= window) & ~self.ends
        self.in_head = creation.ones_like(self.starts) if mask is None else ~mask
        self.in_tail = self.in_head = views.broadcast_arrays(self.in_head, self.starts)[0]
        if reset is not None:
            reset, self.in_head, _ = views.broadcast_arrays(reset, self.in_head, self.starts)
            self.has_tail = self.has_tail & ~cummax(reset, dim, reset=self.starts).values
            precedes_reset = joining.roll(reset, -1, axis=dim) & ~self.ends
            self.in_tail = self.in_head & ~cummax(precedes_reset, dim, reverse=True, reset=self.ends).values
            self.starts = self.starts | reset

    def heads(self, x: Tensor) -> Tensor:
        """Return the sums of the heads."""
        return cumsum(x, self.dim, reset=self.starts)

    def tails(self, x: Tensor) -> Tensor:
        """Return the sums of the tails, each at its first element."""
        return cumsum(x, self.dim, reverse=True, reset=self.ends)

    def aligned(self, tails: Tensor, empty: float = 0) -> Tensor:
        """Move each tail's result to the end of its window. A window without a tail gets `empty`."""
        return where(self.has_tail, joining.roll(tails, self._window - 1, axis=self.dim), empty)

    def counts(self) -> tuple[Tensor, Tensor]:
        """Return the number of present values in each window's head, and in its tail."""
        return self.heads(self.in_head), self.aligned(self.tails(self.in_tail))


def _sums(x: Tensor, blocks: _Blocks) -> Tensor:
    return blocks.heads(where(blocks.in_head, x, 0)) + blocks.aligned(blocks.tails(where(blocks.in_tail, x, 0)))


def _means(x: Tensor, blocks: _Blocks, count: Tensor) -> Tensor:
    """Return each window's mean. If all its values are equal, that is exactly their value, as in pandas."""
    mean, dim, is_present = _sums(x, blocks) / _at_least_one(count).astype(x.dtype), blocks.dim, blocks.in_head
    latest = cumsum(where(is_present, x, 0), dim, reset=is_present)
    is_new = is_present & (latest != joining.roll(latest, 1, axis=dim))
    is_flat = cumsum(views.broadcast_to(is_present, x.shape), dim, reset=is_new) >= count
    return mean + gradients.stop_gradient(where(is_flat & isfinite(mean), latest - mean, 0))


def _shifted_sums(x: Tensor, is_present: Tensor, scan: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the first present value of each head or tail, and the sums of its deviations from that and their squares.

    Since that value is in the window, the sums do not cancel, however far the data is from zero.
    """
    shift = scan(where(is_present & (scan(is_present) == 1), gradients.stop_gradient(x), 0))
    deviations = where(is_present, x - shift, 0)
    return shift, scan(deviations), scan(deviations * deviations)


def _squared_deviations(x: Tensor, blocks: _Blocks, head_count: Tensor, tail_count: Tensor) -> Tensor:
    """Return each window's sum of squared deviations from its mean."""
    shift, total, squares = _shifted_sums(x, blocks.in_head, blocks.heads)
    tail_shift, tail_total, tail_squares = map(blocks.aligned, _shifted_sums(x, blocks.in_tail, blocks.tails))

    # The tail's sums are converted to the head's shift.
    step = where((head_count > 0) & (tail_count > 0), tail_shift - shift, 0)
    moved = tail_count.astype(x.dtype) * step
    total, squares = total + (tail_total + moved), squares + (tail_squares + step * (2 * tail_total + moved))
    result = squares - total * (total / _at_least_one(head_count + tail_count).astype(x.dtype))
    return where(result < 0, 0, result)


def _at_least_one(count: Tensor) -> Tensor:
    return where(count > 0, count, 1)


def _extreme_indices(x: Tensor, blocks: _Blocks, is_min: bool) -> Tensor:
    """Return the index of each window's extreme. On a tie, the last one wins, and NaN wins over any number."""
    scan, dim = cummin if is_min else cummax, blocks.dim
    lowest, highest = dtypes.bounds(x.dtype)
    worst = creation.full((), highest if is_min else lowest, dtype=x.dtype, device=x.device)
    head, head_index = scan(where(blocks.in_head, x, worst), dim, reset=blocks.starts)
    tail = scan(where(blocks.in_tail, x, worst), dim, reverse=True, reset=blocks.ends).values

    def beats(earlier: Tensor, later: Tensor) -> Tensor:
        return (earlier < later if is_min else earlier > later) | (isnan(earlier) & ~isnan(later))

    # In a reverse scan the first index wins a tie, so find the nearest element that beats all later ones instead.
    is_record = blocks.ends | beats(tail, joining.roll(tail, -1, axis=dim))
    tail_index = cummin(where(is_record, blocks.position, _MAX_WINDOW), dim, reverse=True).values
    tail = blocks.aligned(tail, False)
    takes_tail = blocks.has_tail & beats(tail, head)

    # If nothing beats the filler, all present values equal it, and the last of those wins.
    last_present = cummax(blocks.in_head, dim).indices
    return where(takes_tail, blocks.aligned(tail_index), where(head == worst, last_present, head_index))


@composite(Tag.INTERNAL, x=_SERIES, statistic="sum", window=2, dim=0)
def window_reduce(
    x: Tensor, statistic: Statistic, window: int, dim: int, *, min_periods: int = 1, correction: float = 1,
    reset: Tensor | None = None, mask: Tensor | None = None,
) -> Reduced | ReducedExtremes:  # fmt: skip
    """Compute a statistic of each moving window, on tensors that have no masks. The `rolling_*` ops are built on this.

    Elements at which `mask` is true are skipped. The result `missing` is true where a window has too few others, and
    the remaining results are unspecified there.
    """
    dim, dtype = series_dim(dim, x.shape), result_dtype(statistic, x.dtype)
    _check_settings(window, min_periods, correction)
    require_flags("reset", reset, x.shape)
    require_flags("mask", mask, x.shape)

    blocks = _Blocks(x, window, dim, reset, mask)
    head_count, tail_count = blocks.counts()
    count = head_count + tail_count
    is_missing = views.broadcast_to(count < fewest_values(statistic, min_periods, correction), x.shape)
    if statistic in ("min", "max"):
        indices = where(is_missing, 0, _extreme_indices(gradients.stop_gradient(x), blocks, statistic == "min"))
        return ReducedExtremes(indexing.take_along_axis(x, indices, axis=dim), is_missing, indices)

    x = x.astype(reductions.accumulator_dtype(x) if dtype in dtypes.FLOATS else dtype)
    if statistic == "sum":
        result = _sums(x, blocks)
    elif statistic == "mean":
        result = _means(x, blocks, count)
    else:
        divisor = count.astype(x.dtype) - correction
        result = _squared_deviations(x, blocks, head_count, tail_count) / where(divisor > 0, divisor, 1)
    return Reduced((guarded_sqrt(result) if statistic == "std" else result).astype(dtype), is_missing)


def _rolling(
    statistic: Statistic, x: Tensor, window: int, dim: int, min_periods: int | None, reset: Tensor | None,
    by: Tensor | None, correction: float = 1,
) -> list[Tensor]:  # fmt: skip
    """Return a moving statistic, followed by its indices if it has any."""
    dim, min_periods = series_dim(dim, x.shape), window if min_periods is None else min_periods
    rows = GroupedRows(x, dim, by)
    data, mask = split_mask(rows.sort(x))
    results = window_reduce(
        data, statistic, window, dim, min_periods=min_periods, correction=correction, reset=rows.restarts(reset),
        mask=mask,
    )  # fmt: skip
    can_be_missing = mask is not None or fewest_values(statistic, min_periods, correction) > 1
    is_missing = results.missing if can_be_missing else None
    return [rows.restore(results[0], is_missing), *[rows.restore_indices(x, is_missing) for x in results[2:]]]


# fmt: off
@composite(Tag.WINDOW, Tag.SELECTS_INDEX, x=_SERIES, window=3, dim=0)
def rolling_min(x: Tensor, window: int, dim: int, *, min_periods: int | None = None, reset: Tensor | None = None,
                by: Tensor | None = None) -> Extremes:
    """Return the minimum of the last `window` elements along `dim`, and the index at which it was found.

    On a tie, the last index wins. A window that holds a NaN gives NaN, with the index of its last NaN.

    The result is missing where the window has fewer than `min_periods` present values, which is `window` by default.
    A window does not reach back past an element at which `reset` is true. With `by`, it holds only rows of one key.
    """
    return Extremes(*_rolling("min", x, window, dim, min_periods, reset, by))


@composite(Tag.WINDOW, Tag.SELECTS_INDEX, x=_SERIES, window=3, dim=0)
def rolling_max(x: Tensor, window: int, dim: int, *, min_periods: int | None = None, reset: Tensor | None = None,
                by: Tensor | None = None) -> Extremes:
    """Return the maximum of the last `window` elements along `dim`, and the index at which it was found.

    On a tie, the last index wins. A window that holds a NaN gives NaN, with the index of its last NaN.

    The result is missing where the window has fewer than `min_periods` present values, which is `window` by default.
    A window does not reach back past an element at which `reset` is true. With `by`, it holds only rows of one key.
    """
    return Extremes(*_rolling("max", x, window, dim, min_periods, reset, by))


@composite(Tag.WINDOW, x=_SERIES, window=3, dim=0)
def rolling_sum(x: Tensor, window: int, dim: int, *, min_periods: int | None = None, reset: Tensor | None = None,
                by: Tensor | None = None) -> Tensor:
    """Return the sum of the last `window` elements along `dim`. Its dtype is that of `cumsum`.

    The result is missing where the window has fewer than `min_periods` present values, which is `window` by default.
    A window does not reach back past an element at which `reset` is true. With `by`, it holds only rows of one key.
    """
    return _rolling("sum", x, window, dim, min_periods, reset, by)[0]


@composite(Tag.WINDOW, x=_SERIES, window=3, dim=0)
def rolling_mean(x: Tensor, window: int, dim: int, *, min_periods: int | None = None, reset: Tensor | None = None,
                 by: Tensor | None = None) -> Tensor:
    """Return the mean of the last `window` elements along `dim`. It is float64 for bool and integers.

    The result is missing where the window has fewer than `min_periods` present values, which is `window` by default.
    A window does not reach back past an element at which `reset` is true. With `by`, it holds only rows of one key.
    """
    return _rolling("mean", x, window, dim, min_periods, reset, by)[0]


@composite(Tag.WINDOW, x=_SERIES, window=3, dim=0)
def rolling_var(x: Tensor, window: int, dim: int, *, min_periods: int | None = None, correction: float = 1,
                reset: Tensor | None = None, by: Tensor | None = None) -> Tensor:
    """Return the variance of the last `window` elements along `dim`, with their count less `correction` as the divisor.

    The result is missing where that divisor is not positive, or where the window has fewer than `min_periods` present
    values, which is `window` by default. A window does not reach back past an element at which `reset` is true. With
    `by`, it holds only rows of one key.
    """
    return _rolling("var", x, window, dim, min_periods, reset, by, correction)[0]


@composite(Tag.WINDOW, x=_SERIES, window=3, dim=0)
def rolling_std(x: Tensor, window: int, dim: int, *, min_periods: int | None = None, correction: float = 1,
                reset: Tensor | None = None, by: Tensor | None = None) -> Tensor:
    """Return the standard deviation of the last `window` elements along `dim`, which is the root of `rolling_var`."""
    return _rolling("std", x, window, dim, min_periods, reset, by, correction)[0]
# fmt: on
