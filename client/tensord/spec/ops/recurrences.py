"""Ops in which each element of the result follows from the one before it along one dim."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, overload

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops import creation, indexing, joining, masks, reductions, views
from tensord.spec.ops.definition import VECTOR, Tag, composite, op_of, primitive
from tensord.spec.ops.elementwise import add, where
from tensord.spec.ops.groups import GroupedRows, positions, series_dim, split_mask, union
from tensord.spec.ops.masks import require_flags
from tensord.spec.ops.rolling import Reduced, guarded_sqrt, result_dtype
from tensord.spec.ops.scans import Carried, carry_type, cummax, cumsum
from tensord.spec.sizes import are_equal, require, with_size
from tensord.spec.tensor import Operand, Tensor, TensorType

__all__ = ["ewm_mean", "ewm_std", "ewm_var", "forward_fill", "linear_scan"]

Statistic: TypeAlias = Literal["mean", "var", "std"]


def _linear_recurrence(a: Tensor, b: Tensor, dim: int, reverse: bool, reset: Tensor | None) -> tuple[TensorType]:
    series_dim(dim, b.shape)
    if a.dtype != b.dtype or not dtypes.is_inexact(b.dtype):
        raise DTypeError(
            f"a is {NAMES[a.dtype]} and b is {NAMES[b.dtype]}, but they need one floating or complex dtype"
        )
    require(are_equal(a.shape, b.shape), lambda: f"a has shape {a.shape}, but b has {b.shape}")
    require_flags("reset", reset, b.shape)
    return (TensorType(b.shape, b.dtype),)


@primitive(_linear_recurrence, Tag.INTERNAL, a=[0.5, 0.5, 2.0, 0.0], b=VECTOR, dim=0)
def linear_recurrence(a: Tensor, b: Tensor, dim: int, *, reverse: bool = False, reset: Tensor | None = None) -> Tensor:
    """Compute `linear_scan` for operands of one shape and one floating or complex dtype, with no masks and no carry."""


def _as_tensors(operands: Sequence[Operand], dtype: DType) -> tuple[Tensor, ...]:
    """Convert operands, of which at least one is a tensor, to tensors of one shape and dtype."""
    device = next(x.device for x in operands if isinstance(x, Tensor))
    tensors = [x if isinstance(x, Tensor) else creation.full((), x, dtype=dtype, device=device) for x in operands]
    return views.broadcast_arrays(*[x.astype(dtype) for x in tensors])


def _resume(a: Tensor, b: Tensor, dim: int, reverse: bool, reset: Tensor | None, carry: Tensor | bool) -> Carried:
    """Run a recurrence in the carry's precision, with the carry's state as an extra first row."""
    expected, dtype, n = carry_type(TensorType(b.shape, b.dtype), dim, carry), b.dtype, b.shape[dim]
    if not isinstance(carry, Tensor):
        carry = creation.zeros(expected.shape, dtype=expected.dtype, device=b.device)
    elif carry._is_masked:
        raise InvalidArgumentError("carry has missing values; pass the carry that an earlier call returned")
    state, index, offset = (carry[views.axis_key(dim, slice(row, row + 1))] for row in range(3))

    def extended(first: Tensor, x: Tensor) -> Tensor:
        return joining.concat((first, views.flip(x, axis=dim) if reverse else x), axis=dim)

    is_fresh = (positions(b, dim) == (n - 1 if reverse else 0)) & (offset == 0)
    starts = extended(offset == 0, is_fresh if reset is None else is_fresh | reset)
    a, b = (extended(state, x.astype(expected.dtype)) for x in (a, b))
    states = linear_recurrence(a, b, dim, reset=starts)
    out, last = states[views.axis_key(dim, slice(1, None))], states[views.axis_key(dim, slice(-1, None))]
    counts = creation.full(with_size(out.shape, dim, 1), n, dtype=dtypes.int64, device=b.device)
    carried = joining.concat((last, index, offset + counts), axis=dim)
    return Carried((views.flip(out, axis=dim) if reverse else out).astype(dtype), carried)


# fmt: off
@overload
def linear_scan(a: Operand, b: Operand, dim: int, *, reverse: bool = False,
                reset: Tensor | None = None, carry: Literal[False] = False) -> Tensor: ...
@overload
def linear_scan(a: Operand, b: Operand, dim: int, *, reverse: bool = False,
                reset: Tensor | None = None, carry: Tensor | Literal[True]) -> Carried: ...
@composite(Tag.RECURRENCE, a=[0.5, 0.5, 2.0, 0.0], b=VECTOR, dim=0)
def linear_scan(a: Operand, b: Operand, dim: int, *, reverse: bool = False,
                reset: Tensor | None = None, carry: Tensor | bool = False) -> Tensor | Carried:
    # fmt: on
    """Return `h`, where `h[t] = a[t] * h[t - 1] + b[t]` along `dim`, and the first `h` is the first `b`.

    `a` and `b` broadcast together, and the result is float64 for bool and integers. Where either is missing, the step
    is skipped and the result is missing. `reverse`, `reset` and `carry` work as in `cumsum`.
    """
    if not (isinstance(a, Tensor) or isinstance(b, Tensor)):
        raise InvalidArgumentError("a and b are both numbers, but one must be a tensor with a dim to move along")
    dtype = dtypes.to_inexact(op_of(add).rule(x1=a, x2=b)[0].dtype)
    (a, a_mask), (b, b_mask) = map(split_mask, _as_tensors((a, b), dtypes.compute_dtype(dtype)))
    dim = series_dim(dim, b.shape)
    reset = GroupedRows(b, dim, None).restarts(reset)
    if (mask := union(a_mask, b_mask)) is not None:
        a, b = where(mask, 1, a), where(mask, 0, b)

    def finish(result: Tensor) -> Tensor:
        return result.astype(dtype) if mask is None else masks.with_mask(result.astype(dtype), mask)

    if carry is False:
        return finish(linear_recurrence(a, b, dim, reverse=reverse, reset=reset))
    out, carry = _resume(a, b, dim, reverse, reset, carry)
    return Carried(finish(out), carry)


def _smoothing_factor(alpha: float | None, span: float | None, half_life: float | None) -> float:
    """Return `alpha` from whichever of the three settings is given."""
    if [alpha, span, half_life].count(None) != 2:
        raise InvalidArgumentError("give exactly one of alpha, span and half_life")
    if span is not None:
        if not 1 <= span < math.inf:
            raise InvalidArgumentError(f"span is {span}, but must be finite and at least 1")
        return 2 / (span + 1)
    if half_life is not None:
        if not 0 < half_life < math.inf:
            raise InvalidArgumentError(f"half_life is {half_life}, but must be finite and above 0")
        return -math.expm1(-math.log(2) / half_life)
    if alpha is None or not 0 < alpha <= 1:
        raise InvalidArgumentError(f"alpha is {alpha}, but must be above 0 and at most 1")
    return alpha


def _weighted_variance(
    x: Tensor, is_present: Tensor, kept: Tensor, share: Tensor, dim: int, solve: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the biased variance, and the factor by which it is too small.

    It follows each value's distance from the mean, and not the mean itself, which would lose digits far from zero.
    """
    latest = cumsum(x, dim, reset=is_present)
    change = where(is_present & (kept != 0), x - joining.roll(latest, 1, axis=dim), 0) + (x - x)  # NaN at an infinity
    from_mean = solve(kept, kept * change)
    from_last_mean = where(is_present & (kept != 0), joining.roll(from_mean, 1, axis=dim), 0) + change
    return solve(kept, kept * share * from_last_mean * from_last_mean), solve(kept * kept, 2 * kept * share)


@composite(Tag.INTERNAL, x=VECTOR, statistic="mean", alpha=0.5, dim=0)
def ewm_reduce(
    x: Tensor, statistic: Statistic, alpha: float, dim: int, *, adjust: bool = True, reset: Tensor | None = None,
    mask: Tensor | None = None,
) -> Reduced:  # fmt: skip
    """Compute an exponentially weighted statistic, on tensors that have no masks. The `ewm_*` ops are built on this.

    Elements at which `mask` is true are skipped. The result `missing` is true where there are too few others so far,
    and `out` is 0 there.
    """
    dim, dtype = series_dim(dim, x.shape), result_dtype(statistic, x.dtype)
    decay = 1 - _smoothing_factor(alpha, None, None)
    require_flags("reset", reset, x.shape)
    require_flags("mask", mask, x.shape)

    wide, starts = reductions.accumulator_dtype(x), positions(x, dim) == 0
    starts = starts if reset is None else starts | reset
    is_present, starts = views.broadcast_arrays(creation.ones_like(starts) if mask is None else ~mask, starts)
    x, present = where(is_present, x.astype(wide), 0), is_present.astype(wide)

    # Each value takes its share of the total weight, and the values before it keep the rest.
    previous = where(starts, 0, joining.roll(present, 1, axis=dim))
    old_weight = linear_scan(decay if adjust else decay * (1 - previous), decay * previous, dim, reset=starts)
    new_weight = 1.0 if adjust else alpha
    share = present * (new_weight / (old_weight + new_weight))
    kept = where(is_present, old_weight / (old_weight + new_weight), 1)

    def solve(a: Tensor, b: Tensor) -> Tensor:
        return linear_scan(a, b, dim, reset=starts | (kept == 0))  # A forgotten infinity must not become NaN.

    if statistic == "mean":
        result, is_missing = solve(kept, share * x), ~cummax(is_present, dim, reset=starts).values
    else:
        biased, factor = _weighted_variance(x, is_present, kept, share, dim, solve)
        result, is_missing = biased / where(factor > 0, factor, 1), factor <= 0
    result = where(is_missing, 0, result)
    result = guarded_sqrt(result) if statistic == "std" else result
    return Reduced(result.astype(dtype), views.broadcast_to(is_missing, x.shape))


def _ewm(
    statistic: Statistic, x: Tensor, dim: int, alpha: float, adjust: bool, reset: Tensor | None, by: Tensor | None
) -> Tensor:
    dim = series_dim(dim, x.shape)
    rows = GroupedRows(x, dim, by)
    data, mask = split_mask(rows.sort(x))
    out, is_missing = ewm_reduce(data, statistic, alpha, dim, adjust=adjust, reset=rows.restarts(reset), mask=mask)
    return rows.restore(out, None if mask is None and statistic == "mean" else is_missing)


# fmt: off
@composite(Tag.RECURRENCE, x=VECTOR, dim=0, alpha=0.5)
def ewm_mean(x: Tensor, dim: int, *, alpha: float | None = None, span: float | None = None,
             half_life: float | None = None, adjust: bool = True, reset: Tensor | None = None,
             by: Tensor | None = None) -> Tensor:
    """Return the exponentially weighted mean along `dim`, as pandas' `ewm` does.

    Each step multiplies the older values' weights by `1 - alpha`. Give `alpha` itself, or `span` for
    `alpha = 2 / (span + 1)`, or the `half_life` of a weight in steps. Without `adjust`, the result is the recursion
    `y[t] = (1 - alpha) * y[t - 1] + alpha * x[t]`. The mean restarts wherever `reset` is true, and with `by` each key
    has its own.
    """
    return _ewm("mean", x, dim, _smoothing_factor(alpha, span, half_life), adjust, reset, by)


@composite(Tag.RECURRENCE, x=VECTOR, dim=0, alpha=0.5)
def ewm_var(x: Tensor, dim: int, *, alpha: float | None = None, span: float | None = None,
            half_life: float | None = None, adjust: bool = True, reset: Tensor | None = None,
            by: Tensor | None = None) -> Tensor:
    """Return the unbiased exponentially weighted variance along `dim`, with the weights of `ewm_mean`.

    The result is missing until two values have a weight.
    """
    return _ewm("var", x, dim, _smoothing_factor(alpha, span, half_life), adjust, reset, by)


@composite(Tag.RECURRENCE, x=VECTOR, dim=0, alpha=0.5)
def ewm_std(x: Tensor, dim: int, *, alpha: float | None = None, span: float | None = None,
            half_life: float | None = None, adjust: bool = True, reset: Tensor | None = None,
            by: Tensor | None = None) -> Tensor:
    """Return the exponentially weighted standard deviation along `dim`, which is the root of `ewm_var`."""
    return _ewm("std", x, dim, _smoothing_factor(alpha, span, half_life), adjust, reset, by)
# fmt: on


@composite(Tag.RECURRENCE, x={"data": VECTOR, "mask": [False, True, True, False]}, dim=0)
def forward_fill(
    x: Tensor, dim: int, *, limit: int | None = None, reset: Tensor | None = None, by: Tensor | None = None
) -> Tensor:
    """Replace each missing element with the last present one before it along `dim`.

    A value fills at most `limit` elements, and none from the next true element of `reset` on. With `by`, it fills only
    rows of the same key. NaN is an ordinary value, so use `mask_nans` first to fill it.
    """
    dim = series_dim(dim, x.shape)
    if limit is not None and limit < 1:
        raise InvalidArgumentError(f"limit is {limit}, but must be at least 1, or null for no limit")
    rows = GroupedRows(x, dim, by)
    (data, mask), restarts = split_mask(rows.sort(x)), rows.restarts(reset)
    if mask is None:
        return rows.restore(data)

    has_source, source = cummax(~mask, dim, reset=restarts)
    is_missing = ~has_source if limit is None else ~has_source | (positions(x, dim) - source > limit)
    return rows.restore(indexing.take_along_axis(data, source, axis=dim), is_missing)
