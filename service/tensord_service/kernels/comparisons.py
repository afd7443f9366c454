"""Exact comparisons of numbers of different dtypes, for every backend.

Promotion may round an operand: int64 2**24 + 1 becomes float32 2**24. Where it would, the functions here rewrite the
comparison as others in which nothing is rounded. A backend's kernels therefore only need to follow the promotion.

A Python float has no dtype. As the Array API standard says, it stands for the nearest number of a floating tensor's
dtype, so that `x == 0.1` finds float32 0.1. It is never rounded to half precision, to zero or to an infinity.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops import OPS, casts, creation
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.ops.elementwise import equal, greater, greater_equal, less, less_equal, not_equal, where
from tensord.spec.promotion import Scalar, promote
from tensord.spec.symbolic.values import SymInt
from tensord.spec.tensor import Tensor
from tensord_service.dispatch.dispatcher import Dispatcher, Rewrite

Comparison: TypeAlias = Callable[[Any, Any], Tensor]

# For each comparison, the one that gives the same result with its operands swapped.
_MIRRORED: dict[Comparison, Comparison] = {
    equal: equal, not_equal: not_equal, less: greater, greater: less, less_equal: greater_equal,
    greater_equal: less_equal,
}  # fmt: skip
_TRUE_IF_LESS = (less, less_equal, not_equal)


def register(dispatcher: Dispatcher) -> None:
    """Register a rewrite for every op that must compare its operands exactly."""
    searches: dict[str, Callable[..., Tensor]] = {"isin": _isin, "searchsorted": _searchsorted}
    for op in OPS.values():
        if Tag.EXACT_COMPARISON in op.tags:
            dispatcher.register_rewrite(op, _unless_exact(searches.get(op.name, _compare)))


def _unless_exact(rewrite: Callable[..., Tensor]) -> Rewrite:
    """Wrap a rewrite so that it applies only to the calls in which promotion would round an operand."""

    def checked(op: Op, arguments: Arguments) -> Callable[[], Tensor] | None:
        x1, x2 = arguments["x1"], arguments["x2"]
        if not isinstance(x1, Tensor):
            x1, x2 = x2, x1
        is_exact = _promotes_exactly(x1.dtype, x2.dtype) if isinstance(x2, Tensor) else _is_exact_scalar(x1.dtype, x2)
        if is_exact:
            return None
        op.infer(arguments)
        return functools.partial(rewrite, op.function, **arguments)

    return checked


@functools.cache
def _promotes_exactly(a: DType, b: DType) -> bool:
    """Whether the dtype to which these two promote holds every value of both."""
    if dtypes.uint64 in (a, b) and (a in dtypes.SIGNED or b in dtypes.SIGNED):
        return False
    common = promote(a, b)
    if not dtypes.is_inexact(common):
        return True
    digits = dtypes.finfo(common).nmant + 1
    return all(8 * dtype.itemsize <= digits for dtype in (a, b) if dtype in dtypes.INTEGERS)


def _is_exact_scalar(dtype: DType, scalar: Scalar) -> bool:
    """Whether a kernel compares this scalar exactly with a tensor of this dtype."""
    if isinstance(scalar, bool | SymInt):
        return True
    if isinstance(scalar, complex):
        return dtypes.is_inexact(dtype) and all(_is_exact_scalar(dtype, part) for part in (scalar.real, scalar.imag))
    if not dtypes.is_inexact(dtype):
        low, high = _integer_range(dtype)
        return isinstance(scalar, int) and low <= scalar <= high
    if isinstance(scalar, int):
        return abs(scalar) <= 1 << 24 or _neighbours(scalar, dtype) == (scalar, scalar)
    smallest, largest = _float_range(dtype)
    return smallest <= abs(scalar) <= largest or scalar == 0 or not math.isfinite(scalar)


@functools.cache
def _integer_range(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype == dtypes.bool_ else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


@functools.cache
def _float_range(dtype: DType) -> tuple[float, float]:
    """Return the least and greatest magnitudes that do not round to zero or infinity in the working dtype."""
    limits = dtypes.finfo(dtypes.compute_dtype(dtype))
    # The margin lets 3.4028235e38 count as the largest float32.
    largest = float(limits.max) * (1 + float(limits.eps) / 8)
    return float(limits.smallest_subnormal) * 0.75, largest


def _neighbours(number: float, dtype: DType) -> tuple[float | None, float | None]:
    """Return the nearest values at or below, and at or above a number, that are exact for a tensor of `dtype`.

    None stands for a neighbour that an integer dtype lacks. Python itself compares integers and floats exactly.
    """
    if not dtypes.is_inexact(dtype):
        low, high = _integer_range(dtype)
        below = math.floor(min(number, high)) if number >= low else None
        above = math.ceil(max(number, low)) if number <= high else None
        return below, above

    scalar_type = dtypes.real_of(dtypes.compute_dtype(dtype)).type
    largest = float(np.finfo(scalar_type).max)
    nearest = scalar_type(float(max(min(number, largest), -largest)))
    with np.errstate(all="ignore"):
        lower = nearest if float(nearest) <= number else np.nextafter(nearest, scalar_type(-math.inf))
        upper = nearest if float(nearest) >= number else np.nextafter(nearest, scalar_type(math.inf))
    return float(lower), float(upper)


def _compare(compare: Comparison, x1: Any, x2: Any) -> Tensor:
    if not isinstance(x1, Tensor):
        return _compare(_MIRRORED[compare], x2, x1)
    if isinstance(x2, complex) or (isinstance(x2, Tensor) and x2.dtype in dtypes.COMPLEXES):
        parts = compare(casts.real(x1), x2.real), compare(casts.imag(x1), x2.imag)
        return parts[0] & parts[1] if compare is equal else parts[0] | parts[1]
    if not isinstance(x2, Tensor):
        return _compare_with_scalar(compare, x1, x2)
    if dtypes.is_inexact(x2.dtype):
        return _compare_integer_with_float(compare, x1, x2)
    if x2.dtype == dtypes.uint64 and x1.dtype in dtypes.SIGNED:
        return where(x1 < 0, compare in _TRUE_IF_LESS, compare(x1.astype(dtypes.uint64), x2))
    return _compare(_MIRRORED[compare], x2, x1)


def _compare_with_scalar(compare: Comparison, x: Tensor, number: float) -> Tensor:
    below, above = _neighbours(number, x.dtype)
    if below is not None and below == above:
        return compare(x, below)
    if compare in (equal, not_equal) or (below is None and above is None):
        return _constant(x, compare is not_equal)

    # No element lies between the neighbours. The one nearer to zero is never subnormal, which a device might flush.
    is_less = compare in (less, less_equal)
    if above is None or (below is not None and number > 0):
        return x <= below if is_less else x > below
    return x < above if is_less else x >= above


def _constant(x: Tensor, value: bool) -> Tensor:
    """Fill a tensor like `x` with `value`. A comparison makes it, so that it has a comparison's usual layout."""
    if dtypes.is_inexact(x.dtype):
        return x != math.nan if value else x == math.nan
    return x == x if value else x != x


def _compare_integer_with_float(compare: Comparison, integers: Tensor, floats: Tensor) -> Tensor:
    """Compare in floating point, where rounding keeps the order, and then settle the ties as integers."""
    dtype = dtypes.compute_dtype(floats.dtype)
    if _promotes_exactly(integers.dtype, dtype):
        return compare(integers, floats.astype(dtype))

    rounded = integers.astype(dtype)
    is_out_of_range = rounded >= float(_integer_range(integers.dtype)[1] + 1)
    restored = where(is_out_of_range, 0, rounded).astype(integers.dtype)
    if_tied = where(is_out_of_range, compare in _TRUE_IF_LESS, compare(integers, restored))
    return where(rounded == floats, if_tied, compare(rounded, floats))


def _nearest_in_dtype(x: Tensor, dtype: DType) -> Tensor:
    """Cast `x` so that no value of `dtype` lies between an element and its result. NaN may become the largest value."""
    if x.dtype in dtypes.COMPLEXES:
        x = casts.real(x)
    if dtypes.is_inexact(dtype):
        return x.astype(dtypes.compute_dtype(dtype))
    low, high = _integer_range(dtype)
    is_low, is_inside = x < low, (x >= low) & (x <= high)
    inside = where(is_inside, x, 0).astype(dtype)
    return where(is_inside, inside, where(is_low, low, creation.full((), high, dtype=dtype, device=x.device)))


def _isin(isin: Callable[..., Tensor], x1: Any, x2: Any, invert: bool) -> Tensor:
    if not isinstance(x2, Tensor):
        return (not_equal if invert else equal)(x1, x2)
    if isinstance(x1, Tensor):
        candidates = _nearest_in_dtype(x1, x2.dtype)
        is_found = isin(candidates, x2) & (candidates == x1)
    else:
        is_found = (x2 == x1).any()
    return ~is_found if invert else is_found


def _searchsorted(searchsorted: Callable[..., Tensor], x1: Tensor, x2: Any, side: Any, sorter: Tensor | None) -> Tensor:
    search = functools.partial(searchsorted, x1, sorter=sorter)
    if not isinstance(x2, Tensor):
        below, above = _neighbours(x2, x1.dtype)
        if below is not None and below == above:
            return search(below, side=side)
        if below is not None and (above is None or x2 > 0):
            return search(below, side="right")
        if above is not None:
            return search(above, side="left")
        return search(_integer_range(x1.dtype)[1], side="right")  # NaN sorts last

    candidates = _nearest_in_dtype(x2, x1.dtype)
    goes_left = candidates >= x2 if side == "left" else candidates > x2
    return where(goes_left, search(candidates, side="left"), search(candidates, side="right"))
