"""Ops that combine the elements along `axis`, or all elements if it is None.

With `keepdims`, each reduced dim stays in the result with size 1.
"""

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
    """Return how many elements are combined into each element of the result."""
    return math.prod([shape[dim] for dim in wrap_axes(axis, len(shape))])


def degrees_of_freedom(shape: Shape, axis: Axes, correction: float) -> float:
    """Return the divisor of a variance, or NaN if it is not positive."""
    divisor = as_float(reduced_count(shape, axis)) - correction
    return divisor if divisor > 0 else math.nan


def reduced_shape(shape: Shape, axis: Axes, keepdims: bool) -> Shape:
    axes = wrap_axes(axis, len(shape))
    return tuple([1 if dim in axes else size for dim, size in enumerate(shape) if keepdims or dim not in axes])


def summed_dtype(input_dtype: DType, requested: DType | None = None) -> DType:
    """Return the dtype of a sum or a product, given the op's `dtype` argument."""
    if requested is None:
        if dtypes.is_inexact(input_dtype):
            return input_dtype
        return dtypes.uint64 if input_dtype in dtypes.UNSIGNED else dtypes.int64
    if requested == dtypes.bool_:
        raise DTypeError("dtype bool has no arithmetic; use an integer dtype, or any and all")
    check_cast("x", input_dtype, requested)
    return requested


def _reduction(result_dtype: Callable[..., DType], *, needs_elements: bool = False) -> Rule:
    def rule(x: Tensor, axis: Axes, keepdims: bool, **dtype: DType | None) -> tuple[TensorType]:
        result = TensorType(reduced_shape(x.shape, axis, keepdims), result_dtype(x.dtype, *dtype.values()))
        if needs_elements:
            require(reduced_count(x.shape, axis) > 0, lambda: f"shape {x.shape} has no elements to reduce")
        return (result,)

    return rule


def _index_dtype(dtype: DType) -> DType:
    elementwise.ordered(dtype)
    return dtypes.int64


_sum_rule, _bool_rule = _reduction(summed_dtype), _reduction(lambda dtype: dtypes.bool_)
_min_max_rule = _reduction(elementwise.ordered, needs_elements=True)
_index_rule = _reduction(_index_dtype, needs_elements=True)


@primitive(_sum_rule, Tag.REDUCTION, Tag.SPLITTABLE, x=MATRIX, axis=0)
def sum(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """Return the sum of the elements along `axis`.

    The result is int64 for bool and signed integers, and uint64 for unsigned ones. `dtype` casts `x` first.
    """


@primitive(_sum_rule, Tag.REDUCTION, Tag.SPLITTABLE, x=MATRIX, axis=0)
def prod(x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False) -> Tensor:
    """Return the product of the elements along `axis`.

    The result is int64 for bool and signed integers, and uint64 for unsigned ones. `dtype` casts `x` first.
    """


@primitive(_min_max_rule, Tag.REDUCTION, Tag.SPLITTABLE, x=MATRIX, axis=0)
def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the largest element along `axis`, or NaN if there is a NaN among them."""


@primitive(_min_max_rule, Tag.REDUCTION, Tag.SPLITTABLE, x=MATRIX, axis=0)
def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the smallest element along `axis`, or NaN if there is a NaN among them."""


@primitive(_index_rule, Tag.REDUCTION, Tag.SPLITTABLE, Tag.SELECTS_INDEX, x=MATRIX, axis=1)
def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the index of the first largest element along `axis`, or that of the first NaN.

    Without an axis, the result is an index into the flattened tensor.
    """


@primitive(_index_rule, Tag.REDUCTION, Tag.SPLITTABLE, Tag.SELECTS_INDEX, x=MATRIX, axis=1)
def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the index of the first smallest element along `axis`, or that of the first NaN.

    Without an axis, the result is an index into the flattened tensor.
    """


@primitive(_bool_rule, Tag.REDUCTION, Tag.SPLITTABLE, x=[True, False])
def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return whether any element along `axis` is nonzero."""


@primitive(_bool_rule, Tag.REDUCTION, Tag.SPLITTABLE, x=[True, False])
def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return whether every element along `axis` is nonzero."""


@composite(Tag.REDUCTION, x=[0, 2, 3])
def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the number of nonzero elements along `axis`."""
    return sum(x.astype(dtypes.bool_), axis=axis, keepdims=keepdims)


def upcast(x: Tensor) -> tuple[Tensor, DType]:
    """Return `x` in the floating dtype to compute in, and the dtype to which the final result should be rounded."""
    dtype = dtypes.to_inexact(x.dtype)
    return x.astype(dtypes.compute_dtype(dtype)), dtype


def accumulator_dtype(x: Tensor) -> DType:
    """Return the dtype in which to sum `x` as floats: double precision, if its device supports that."""
    dtype = dtypes.to_inexact(x.dtype)
    return dtypes.to_double(dtype) if x._has_double_precision else dtypes.compute_dtype(dtype)


@composite(Tag.REDUCTION, x=MATRIX, axis=0)
def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the arithmetic mean along `axis`. It is float64 for integers, and NaN if there are no elements."""
    total = sum(x, axis=axis, dtype=accumulator_dtype(x), keepdims=keepdims)
    return (total / reduced_count(x.shape, axis)).astype(dtypes.to_inexact(x.dtype))


def squared_magnitude(x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEXES:
        return elementwise.square(casts.real(x)) + elementwise.square(casts.imag(x))
    return elementwise.square(x)


def normalizing_scale(x: Tensor, axis: Axes) -> Tensor:
    """Return, for each slice along `axis`, a power of two that keeps its squares from overflowing or underflowing."""
    magnitude = sum(abs(gradients.stop_gradient(x)), axis=axis, keepdims=True)
    limit = -dtypes.finfo(magnitude.dtype).minexp - 1
    exponent = elementwise.clip(elementwise.floor(elementwise.log2(magnitude)), -limit, limit)
    # A slice of zeros needs no scale, and a huge scale would overflow in the backward pass.
    return 2.0 ** -elementwise.where(magnitude == 0, 0, exponent)


def subtract_mean(x: Tensor, axis: Axes) -> Tensor:
    """Return `x` minus its mean along `axis`. A second subtraction removes the rounding error of the first mean."""
    x = x - mean(x, axis=axis, keepdims=True)
    return x - mean(x, axis=axis, keepdims=True)


def scaled_squares(x: Tensor, axis: Axes, keepdims: bool) -> tuple[Tensor, Tensor]:
    """Return the sum of the squared deviations of `x * scale` from its mean, and that `normalizing_scale`."""
    scale = normalizing_scale(x, axis)
    total = sum(squared_magnitude(subtract_mean(x * scale, axis)), axis=axis, keepdims=keepdims)
    return total, scale.reshape(total.shape)


@composite(Tag.REDUCTION, x=MATRIX, axis=1)
def var(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """Return the variance along `axis`: the sum of squared deviations, divided by the count minus `correction`.

    The result is NaN if that divisor is not positive.
    """
    x, dtype = upcast(x)
    total, scale = scaled_squares(x, axis, keepdims)
    return (total / degrees_of_freedom(x.shape, axis, correction) / scale / scale).astype(dtypes.real_of(dtype))


@composite(Tag.REDUCTION, x=MATRIX, axis=1)
def std(x: Tensor, /, *, axis: Axes = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    """Return the standard deviation along `axis`, which is the square root of `var`."""
    x, dtype = upcast(x)
    total, scale = scaled_squares(x, axis, keepdims)
    return (elementwise.sqrt(total / degrees_of_freedom(x.shape, axis, correction)) / scale).astype(
        dtypes.real_of(dtype)
    )
