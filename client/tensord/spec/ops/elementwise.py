"""Ops that work on each element separately. Their operands are broadcast, and promoted to a common dtype."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError
from tensord.spec.ops.definition import VECTOR, Tag, composite, primitive
from tensord.spec.promotion import SCALAR_DTYPES, check_scalar, common_dtype, fits, promotion_type
from tensord.spec.sizes import broadcast, statically_equal
from tensord.spec.tensor import Operand, Tensor, TensorType

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "conj", "copysign", "cos",
    "cosh", "divide", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "greater", "greater_equal", "hypot",
    "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative", "nextafter", "not_equal",
    "positive", "pow", "reciprocal", "remainder", "round", "sign", "signbit", "sin", "sinh", "sqrt", "square",
    "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip

F = TypeVar("F", bound=Callable[..., Any])


# Each function below maps the operands' common dtype to the dtype to compute in, or rejects it.


def _any(dtype: DType) -> DType:
    return dtype


def _numeric(dtype: DType) -> DType:
    if dtype == dtypes.bool_:
        raise DTypeError("bool does not support this arithmetic; use the logical ops, or cast with astype")
    return dtype


def ordered(dtype: DType) -> DType:
    if dtype in dtypes.COMPLEXES:
        raise DTypeError(f"it takes real numbers, and {NAMES[dtype]} has no order; use abs, real or imag first")
    return dtype


def _real_numeric(dtype: DType) -> DType:
    return _numeric(ordered(dtype))


def real_floating(dtype: DType) -> DType:
    return dtypes.to_inexact(ordered(dtype))


def _bits(dtype: DType) -> DType:
    if dtypes.is_inexact(dtype):
        raise DTypeError(f"it takes integers or bool, not {NAMES[dtype]}")
    return dtype


def _integer(dtype: DType) -> DType:
    return _numeric(_bits(dtype))


def _bool(dtype: DType) -> DType:
    return dtypes.bool_


class Elementwise:
    """The shape rule of an elementwise op.

    `operand` maps the operands' common dtype to the dtype to compute in, and `result` maps that to the result's dtype.
    """

    def __init__(self, operand: Callable[[DType], DType], result: Callable[[DType], DType] = _any) -> None:
        self._operand, self._result = operand, result
        self._cached_dtypes = functools.cache(self._resolve_dtypes)

    def _resolve_dtypes(self, *types: DType | type) -> tuple[DType, DType]:
        computed = self._operand(common_dtype(*types))
        return computed, self._result(computed)

    def dtypes(self, x1: Any, x2: Any = False) -> tuple[DType, DType]:
        """Return the dtype to compute in and the result's dtype. The default of `x2` does not affect promotion."""
        type1: Any = type(x1)
        type2: Any = type(x2)
        computed, result = self._cached_dtypes(
            type1 if type1 in SCALAR_DTYPES else x1.dtype, type2 if type2 in SCALAR_DTYPES else x2.dtype
        )
        if type1 is int and not fits(x1, computed):
            check_scalar("x1", x1, computed)
        if type2 is int and not fits(x2, computed):
            check_scalar("x2", x2, computed)
        return computed, result

    def __call__(self, x: Any = None, x1: Any = None, x2: Any = None) -> tuple[TensorType]:
        if x is not None:
            return (TensorType(x.shape, self._cached_dtypes(x.dtype, bool)[1]),)
        if type(x2) in SCALAR_DTYPES:
            shape = x1.shape
        elif type(x1) in SCALAR_DTYPES:
            shape = x2.shape
        else:
            shape = (
                x1.shape
                if x1.shape is x2.shape or statically_equal(x1.shape, x2.shape)
                else broadcast(x1.shape, x2.shape)
            )
        return (TensorType(shape, self.dtypes(x1, x2)[1]),)


class Comparison(Elementwise):
    """The shape rule of an exact comparison. It accepts any two numbers, even if no single dtype holds both."""

    def __init__(self, operand: Callable[[DType], DType]) -> None:
        super().__init__(operand, _bool)

    def dtypes(self, x1: Any, x2: Any = False) -> tuple[DType, DType]:
        return self._cached_dtypes(promotion_type(x1), promotion_type(x2))

    def _resolve_dtypes(self, *types: DType | type) -> tuple[DType, DType]:
        tensors = [item for item in types if not isinstance(item, type)]
        if dtypes.uint64 in tensors and any(dtype in dtypes.SIGNED for dtype in tensors):
            return dtypes.uint64, dtypes.bool_
        return super()._resolve_dtypes(*types)


def _comparison(operand: Callable[[DType], DType]) -> Callable[[F], F]:
    return primitive(Comparison(operand), Tag.POINTWISE, Tag.EXACT_COMPARISON, x1=[1, 2, 3], x2=2)


def _unary(operand: Callable[[DType], DType], result: Callable[[DType], DType] = _any) -> Callable[[F], F]:
    return primitive(Elementwise(operand, result), Tag.POINTWISE, x=[1, 2, 3] if operand is _bits else [0.25, 0.5, 1.0])


def _binary(operand: Callable[[DType], DType], result: Callable[[DType], DType] = _any) -> Callable[[F], F]:
    return primitive(Elementwise(operand, result), Tag.POINTWISE, x1=[1, 2, 3], x2=2)


@_unary(_any, dtypes.real_of)
def abs(x: Tensor, /) -> Tensor:
    """Return the absolute value of each element, or its magnitude if it is complex."""


@_unary(dtypes.to_inexact)
def acos(x: Tensor, /) -> Tensor:
    """Return the inverse cosine of each element, in radians."""


@_unary(dtypes.to_inexact)
def acosh(x: Tensor, /) -> Tensor:
    """Return the inverse hyperbolic cosine of each element."""


@_binary(_any)
def add(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the elementwise sum `x1 + x2`. Integers wrap around on overflow."""


@_unary(dtypes.to_inexact)
def asin(x: Tensor, /) -> Tensor:
    """Return the inverse sine of each element, in radians."""


@_unary(dtypes.to_inexact)
def asinh(x: Tensor, /) -> Tensor:
    """Return the inverse hyperbolic sine of each element."""


@_unary(dtypes.to_inexact)
def atan(x: Tensor, /) -> Tensor:
    """Return the inverse tangent of each element, in radians."""


@_binary(real_floating)
def atan2(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the angle of each point whose y coordinate is `x1` and whose x coordinate is `x2`, from -pi to pi."""


@_unary(dtypes.to_inexact)
def atanh(x: Tensor, /) -> Tensor:
    """Return the inverse hyperbolic tangent of each element."""


@_binary(_bits)
def bitwise_and(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the elementwise bitwise AND, `x1 & x2`."""


@_unary(_bits)
def bitwise_invert(x: Tensor, /) -> Tensor:
    """Return the elementwise bitwise NOT, `~x`."""


@_binary(_integer)
def bitwise_left_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1 << x2`, the bits of each element shifted left.

    A count that is negative, or at least the dtype's width, shifts every bit out.
    """


@_binary(_bits)
def bitwise_or(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the elementwise bitwise OR, `x1 | x2`."""


@_binary(_integer)
def bitwise_right_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `x1 >> x2`, the bits of each element shifted right. The sign is preserved.

    A count that is negative, or at least the dtype's width, shifts every bit out.
    """


@_binary(_bits)
def bitwise_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the elementwise bitwise exclusive OR, `x1 ^ x2`."""


@_unary(ordered)
def ceil(x: Tensor, /) -> Tensor:
    """Return each element rounded up to a whole number."""


@_unary(_any)
def conj(x: Tensor, /) -> Tensor:
    """Return the complex conjugate of each element."""


@_binary(real_floating)
def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the magnitude of each element of `x1` with the sign of the matching element of `x2`."""


@_unary(dtypes.to_inexact)
def cos(x: Tensor, /) -> Tensor:
    """Return the cosine of each element, which is an angle in radians."""


@_unary(dtypes.to_inexact)
def cosh(x: Tensor, /) -> Tensor:
    """Return the hyperbolic cosine of each element."""


@_binary(dtypes.to_inexact)
def divide(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the elementwise quotient `x1 / x2`. Dividing integers gives float64."""


@_comparison(_any)
def equal(x1: Operand, x2: Operand, /) -> Tensor:
    """Return a bool tensor that is true where `x1 == x2`."""


@_unary(real_floating)
def erf(x: Tensor, /) -> Tensor:
    """Return the error function of each element."""


@_unary(dtypes.to_inexact)
def exp(x: Tensor, /) -> Tensor:
    """Return the exponential of each element."""


@_unary(dtypes.to_inexact)
def expm1(x: Tensor, /) -> Tensor:
    """Return `exp(x) - 1` for each element, computed accurately near 0."""


@_unary(ordered)
def floor(x: Tensor, /) -> Tensor:
    """Return each element rounded down to a whole number."""


@_binary(_real_numeric)
def floor_divide(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the elementwise quotient rounded down, `x1 // x2`. Dividing an integer by 0 gives 0."""


@_comparison(ordered)
def greater(x1: Operand, x2: Operand, /) -> Tensor:
    """Return a bool tensor that is true where `x1 > x2`."""


@_comparison(ordered)
def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """Return a bool tensor that is true where `x1 >= x2`."""


@_binary(real_floating)
def hypot(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `sqrt(x1**2 + x2**2)` elementwise, without overflow in the squares."""


@_unary(_any, _bool)
def isfinite(x: Tensor, /) -> Tensor:
    """Return a bool tensor that is true where an element is neither infinite nor NaN."""


@_unary(_any, _bool)
def isinf(x: Tensor, /) -> Tensor:
    """Return a bool tensor that is true where an element is infinite."""


@_unary(_any, _bool)
def isnan(x: Tensor, /) -> Tensor:
    """Return a bool tensor that is true where an element is NaN."""


@_comparison(ordered)
def less(x1: Operand, x2: Operand, /) -> Tensor:
    """Return a bool tensor that is true where `x1 < x2`."""


@_comparison(ordered)
def less_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """Return a bool tensor that is true where `x1 <= x2`."""


@_unary(dtypes.to_inexact)
def log(x: Tensor, /) -> Tensor:
    """Return the natural logarithm of each element."""


@_unary(dtypes.to_inexact)
def log1p(x: Tensor, /) -> Tensor:
    """Return `log(1 + x)` for each element, computed accurately near 0."""


@_unary(dtypes.to_inexact)
def log2(x: Tensor, /) -> Tensor:
    """Return the base-2 logarithm of each element."""


@_unary(dtypes.to_inexact)
def log10(x: Tensor, /) -> Tensor:
    """Return the base-10 logarithm of each element."""


@_binary(real_floating)
def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """Return `log(exp(x1) + exp(x2))` elementwise, computed without overflow."""


@_binary(_bool)
def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    """Return a bool tensor that is true where both operands are nonzero."""


@_unary(_bool)
def logical_not(x: Tensor, /) -> Tensor:
    """Return a bool tensor that is true where an element is zero."""


@_binary(_bool)
def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    """Return a bool tensor that is true where at least one operand is nonzero."""


@_binary(_bool)
def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """Return a bool tensor that is true where exactly one operand is nonzero."""


@_binary(ordered)
def maximum(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the larger of each pair of elements, or NaN if either is NaN."""


@_binary(ordered)
def minimum(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the smaller of each pair of elements, or NaN if either is NaN."""


@_binary(_any)
def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the elementwise product `x1 * x2`. Integers wrap around on overflow."""


@_unary(_numeric)
def negative(x: Tensor, /) -> Tensor:
    """Return the negation of each element, `-x`."""


@_binary(real_floating)
def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the next floating-point value after each element of `x1`, in the direction of `x2`."""


@_comparison(_any)
def not_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """Return a bool tensor that is true where `x1 != x2`."""


@_unary(_numeric)
def positive(x: Tensor, /) -> Tensor:
    """Return the elements unchanged, as `+x` does."""


@_binary(_numeric)
def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the elementwise power `x1 ** x2`. Raising an integer to a negative integer power is an error."""


@_unary(dtypes.to_inexact)
def reciprocal(x: Tensor, /) -> Tensor:
    """Return the reciprocal of each element, `1 / x`."""


@_binary(_real_numeric)
def remainder(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the elementwise remainder `x1 % x2`, which has the sign of `x2`. An integer modulo 0 gives 0."""


@_unary(_any)
def round(x: Tensor, /) -> Tensor:
    """Return each element rounded to the nearest whole number. A tie is rounded to the even one."""


@_unary(_numeric)
def sign(x: Tensor, /) -> Tensor:
    """Return -1, 0 or 1 according to the sign of each element. A nonzero complex number gives `x / abs(x)`."""


@_unary(real_floating, _bool)
def signbit(x: Tensor, /) -> Tensor:
    """Return a bool tensor that is true where the sign bit is set, which includes -0.0."""


@_unary(dtypes.to_inexact)
def sin(x: Tensor, /) -> Tensor:
    """Return the sine of each element, which is an angle in radians."""


@_unary(dtypes.to_inexact)
def sinh(x: Tensor, /) -> Tensor:
    """Return the hyperbolic sine of each element."""


@_unary(dtypes.to_inexact)
def sqrt(x: Tensor, /) -> Tensor:
    """Return the principal square root of each element."""


@_unary(_numeric)
def square(x: Tensor, /) -> Tensor:
    """Return the square of each element, `x * x`."""


@_binary(_numeric)
def subtract(x1: Operand, x2: Operand, /) -> Tensor:
    """Return the elementwise difference `x1 - x2`. Integers wrap around on overflow."""


@_unary(dtypes.to_inexact)
def tan(x: Tensor, /) -> Tensor:
    """Return the tangent of each element, which is an angle in radians."""


@_unary(dtypes.to_inexact)
def tanh(x: Tensor, /) -> Tensor:
    """Return the hyperbolic tangent of each element."""


@_unary(ordered)
def trunc(x: Tensor, /) -> Tensor:
    """Return each element rounded towards zero to a whole number."""


def _where(condition: Tensor, x1: Operand, x2: Operand) -> tuple[TensorType]:
    dtype = common_dtype(promotion_type(x1), promotion_type(x2))
    shapes = [condition.shape]
    for name, operand in (("x1", x1), ("x2", x2)):
        if isinstance(operand, Tensor):
            shapes.append(operand.shape)
        else:
            check_scalar(name, operand, dtype)
    return (TensorType(broadcast(*shapes), dtype),)


@primitive(_where, Tag.POINTWISE, condition=[True, False, True], x1=[1, 2, 3], x2=0)
def where(condition: Tensor, x1: Operand, x2: Operand, /) -> Tensor:
    """Return the elements of `x1` where `condition` is nonzero, and those of `x2` elsewhere."""


@composite(Tag.POINTWISE, x=VECTOR, min=1.5, max=2.5)
def clip(x: Tensor, /, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """Return `x` with each element clamped to the range from `min` to `max`. Either bound may be omitted.

    The result has the dtype of `x`, unless that is an integer dtype and a bound is floating. It is NaN wherever `x` or
    a bound is NaN.
    """
    dtype, clipped = ordered(x.dtype), x
    for bound, limit, side in ((min, maximum, -1), (max, minimum, 1)):
        is_beyond_the_dtype = type(bound) is int and side * bound > 0 and not fits(bound, clipped.dtype)
        if bound is not None and not is_beyond_the_dtype:
            clipped = limit(clipped, bound)
    if dtype in dtypes.INTEGERS and clipped.dtype in dtypes.INTEGERS and clipped.dtype != dtype:
        limits = np.iinfo(dtype)  # a bound of a wider dtype must not wrap around
        clipped = minimum(maximum(clipped, limits.min), limits.max)
    return clipped.astype(dtype) if dtypes.is_inexact(dtype) == dtypes.is_inexact(clipped.dtype) else clipped
