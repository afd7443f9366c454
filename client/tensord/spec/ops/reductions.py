"""Reductions. `axis` names the dims to reduce, and None is all of them. `keepdims` leaves those with size 1."""

import math
from collections.abc import Callable

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.errors import DTypeError
from tensord.spec.ops import casts, elementwise, gradients
from tensord.spec.ops.definition import MATRIX, Rule, Tag, composite, primitive
from tensord.spec.promotion import check_cast
from tensord.spec.sizes import Shape, Size, as_float, require, wrap_axes
from tensord.spec.tensor import Axes, Tensor, TensorType

__all__ = ["all", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "min", "prod", "std", "sum", "var"]


def reduced_count(shape: Shape, axis: Axes) -> Size:
    return math.prod([shape[dim] for dim in wrap_axes(axis, len(shape))])


def degrees_of_freedom(shape: Shape, axis: Axes, correction: float) -> float:
    """What a variance divides by."""
    left = as_float(reduced_count(shape, axis)) - correction
    return left if left > 0 else math.nan


def reduced_shape(shape: Shape, axis: Axes, keepdims: bool) -> Shape:
    axes = wrap_axes(axis, len(shape))
    return tuple([1 if dim in axes else size for dim, size in enumerate(shape) if keepdims or dim not in axes])


def summed_dtype(own: DType, asked: DType | None = None) -> DType:
    if asked is None:
        return own if dtypes.is_inexact(own) else dtypes.uint64 if own in dtypes.UNSIGNED else dtypes.int64
    if asked == dtypes.bool_:
        raise DTypeError("dtype bool has no arithmetic; use an integer dtype, or any and all")
    check_cast("x", own, asked)
    return asked


def _reduction(result_dtype: Callable[..., DType], *, needs_elements: bool = False) -> Rule:
    def rule(x: Tensor, axis: Axes, keepdims: bool, **dtype: DType | None) -> tuple[TensorType]:
        result = TensorType(reduced_shape(x.shape, axis, keepdims), result_dtype(x.dtype, *dtype.values()))
        if needs_elements:
            require(reduced_count(x.shape, axis) > 0, lambda: f"shape {x.shape} has no element to choose")
        return (result,)

    return rule


def _position(dtype: DType) -> DType:
    elementwise.ordered(dtype)
    return dtypes.int64


_sums, _truths = _reduction(summed_dtype), _reduction(lambda dtype: dtypes.bool_)
_extremes = _reduction(elementwise.ordered, needs_elements=True)
_positions = _reduction(_position, needs_elements=True)


@primitive(_sums, Tag.REDUCTION, x=MATRIX, axis=0)
def sum(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The sum. bool and signed integers give int64, and unsigned ones uint64. `dtype` casts `x` first."""


@primitive(_sums, Tag.REDUCTION, x=MATRIX, axis=0)
def prod(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """The product. bool and signed integers give int64, and unsigned ones uint64. `dtype` casts `x` first."""


@primitive(_extremes, Tag.REDUCTION, x=MATRIX, axis=0)
def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest element. NaN wins."""


@primitive(_extremes, Tag.REDUCTION, x=MATRIX, axis=0)
def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest element. NaN wins."""


@primitive(_positions, Tag.REDUCTION, Tag.SELECTS_INDEX, x=MATRIX, axis=1)
def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, or of the first NaN. Without an axis, as if `x` were flat."""


@primitive(_positions, Tag.REDUCTION, Tag.SELECTS_INDEX, x=MATRIX, axis=1)
def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, or of the first NaN. Without an axis, as if `x` were flat."""


@primitive(_truths, Tag.REDUCTION, x=[True, False])
def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is nonzero."""


@primitive(_truths, Tag.REDUCTION, x=[True, False])
def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether every element is nonzero."""


@composite(Tag.REDUCTION, x=[0, 2, 3])
def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are nonzero."""
    return sum(x.astype(dtypes.bool_), axis=axis, keepdims=keepdims)


def upcast(x: Tensor) -> tuple[Tensor, DType]:
    """`x` in a dtype for several floating steps in a row, and the dtype to round their result to."""
    dtype = dtypes.to_inexact(x.dtype)
    return x.astype(dtypes.compute_dtype(dtype)), dtype


def accumulator_dtype(x: Tensor) -> DType:
    """The dtype in which a floating-point sum of `x` neither overflows nor loses digits, if its device has one."""
    dtype = dtypes.to_inexact(x.dtype)
    return dtypes.to_double(dtype) if x._has_double_precision else dtypes.compute_dtype(dtype)


@composite(Tag.REDUCTION, x=MATRIX, axis=0)
def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean. Integers give float64, and no elements give NaN."""
    total = sum(x, axis=axis, dtype=accumulator_dtype(x), keepdims=keepdims)
    return (total / reduced_count(x.shape, axis)).astype(dtypes.to_inexact(x.dtype))


def squared_magnitude(x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEXES:
        return elementwise.square(casts.real(x)) + elementwise.square(casts.imag(x))
    return elementwise.square(x)


def normalizing_scale(x: Tensor, axis: Axes) -> Tensor:
    """A power of two for each line along `axis`, which scales it so that its squares neither overflow nor underflow."""
    magnitude = sum(abs(gradients.stop_gradient(x)), axis=axis, keepdims=True)
    limit = -dtypes.finfo(magnitude.dtype).minexp - 1
    exponent = elementwise.clip(elementwise.floor(elementwise.log2(magnitude)), -limit, limit)
    # A line of zeros needs no scale, and a huge one would overflow in its gradient.
    return 2.0 ** -elementwise.where(magnitude == 0, 0, exponent)


def subtract_mean(x: Tensor, axis: Axes) -> Tensor:
    """`x` less its mean along `axis`. The second step removes the rounding error of the first mean."""
    x = x - mean(x, axis=axis, keepdims=True)
    return x - mean(x, axis=axis, keepdims=True)


def scaled_squares(x: Tensor, axis: Axes, keepdims: bool) -> tuple[Tensor, Tensor]:
    """The sum of the squared deviations of `x * scale` from its mean, and that scale."""
    scale = normalizing_scale(x, axis)
    total = sum(squared_magnitude(subtract_mean(x * scale, axis)), axis=axis, keepdims=keepdims)
    return total, scale.reshape(total.shape)


@composite(Tag.REDUCTION, x=MATRIX, axis=1)
def var(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The variance, divided by the count less `correction`. It is NaN where that is not positive."""
    x, dtype = upcast(x)
    total, scale = scaled_squares(x, axis, keepdims)
    return (total / degrees_of_freedom(x.shape, axis, correction) / scale / scale).astype(dtypes.real_of(dtype))


@composite(Tag.REDUCTION, x=MATRIX, axis=1)
def std(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """The standard deviation: the square root of `var`."""
    x, dtype = upcast(x)
    total, scale = scaled_squares(x, axis, keepdims)
    return (elementwise.sqrt(total / degrees_of_freedom(x.shape, axis, correction)) / scale).astype(
        dtypes.real_of(dtype)
    )
