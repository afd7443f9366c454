"""Elementwise ops. Operands broadcast, and meet in one dtype."""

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


def _any(dtype: DType) -> DType:
    return dtype


def _numeric(dtype: DType) -> DType:
    if dtype == dtypes.bool_:
        raise DTypeError("bool has no such arithmetic; use the logical ops, or cast with astype")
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
    """The family's rule. `operand` takes the common dtype to the one to compute in, and `result` takes that on."""

    def __init__(self, operand: Callable[[DType], DType], result: Callable[[DType], DType] = _any) -> None:
        self._operand, self._result = operand, result
        self._by_kinds = functools.cache(self._find)

    def _find(self, *kinds: DType | type) -> tuple[DType, DType]:
        computed = self._operand(common_dtype(*kinds))
        return computed, self._result(computed)

    def dtypes(self, x1: Any, x2: Any = False) -> tuple[DType, DType]:
        """The dtype to compute in, and the result's. False stands for no operand, since it promotes nothing."""
        one: Any = type(x1)
        two: Any = type(x2)
        computed, result = self._by_kinds(
            one if one in SCALAR_DTYPES else x1.dtype, two if two in SCALAR_DTYPES else x2.dtype
        )
        if one is int and not fits(x1, computed):
            check_scalar("x1", x1, computed)
        if two is int and not fits(x2, computed):
            check_scalar("x2", x2, computed)
        return computed, result

    def __call__(self, x: Any = None, x1: Any = None, x2: Any = None) -> tuple[TensorType]:
        if x is not None:
            return (TensorType(x.shape, self._by_kinds(x.dtype, bool)[1]),)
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
    """The rule of an exact comparison, which takes any two numbers, even those that no one dtype holds."""

    def __init__(self, operand: Callable[[DType], DType]) -> None:
        super().__init__(operand, _bool)

    def dtypes(self, x1: Any, x2: Any = False) -> tuple[DType, DType]:
        return self._by_kinds(promotion_type(x1), promotion_type(x2))

    def _find(self, *kinds: DType | type) -> tuple[DType, DType]:
        tensors = [kind for kind in kinds if not isinstance(kind, type)]
        if dtypes.uint64 in tensors and any(dtype in dtypes.SIGNED for dtype in tensors):
            return dtypes.uint64, dtypes.bool_
        return super()._find(*kinds)


def _comparison(operand: Callable[[DType], DType]) -> Callable[[F], F]:
    return primitive(Comparison(operand), Tag.POINTWISE, Tag.EXACT_COMPARISON, x1=[1, 2, 3], x2=2)


def _unary(operand: Callable[[DType], DType], result: Callable[[DType], DType] = _any) -> Callable[[F], F]:
    return primitive(Elementwise(operand, result), Tag.POINTWISE, x=[1, 2, 3] if operand is _bits else [0.25, 0.5, 1.0])


def _binary(operand: Callable[[DType], DType], result: Callable[[DType], DType] = _any) -> Callable[[F], F]:
    return primitive(Elementwise(operand, result), Tag.POINTWISE, x1=[1, 2, 3], x2=2)


@_unary(_any, dtypes.real_of)
def abs(x: Tensor, /) -> Tensor:
    """The absolute value, or a complex number's magnitude."""


@_unary(dtypes.to_inexact)
def acos(x: Tensor, /) -> Tensor:
    """The inverse cosine."""


@_unary(dtypes.to_inexact)
def acosh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic cosine."""


@_binary(_any)
def add(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 + x2`. Integers wrap on overflow."""


@_unary(dtypes.to_inexact)
def asin(x: Tensor, /) -> Tensor:
    """The inverse sine."""


@_unary(dtypes.to_inexact)
def asinh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic sine."""


@_unary(dtypes.to_inexact)
def atan(x: Tensor, /) -> Tensor:
    """The inverse tangent."""


@_binary(real_floating)
def atan2(x1: Operand, x2: Operand, /) -> Tensor:
    """The angle of the point (`x2`, `x1`), from -pi to pi."""


@_unary(dtypes.to_inexact)
def atanh(x: Tensor, /) -> Tensor:
    """The inverse hyperbolic tangent."""


@_binary(_bits)
def bitwise_and(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 & x2`."""


@_unary(_bits)
def bitwise_invert(x: Tensor, /) -> Tensor:
    """`~x`."""


@_binary(_integer)
def bitwise_left_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 << x2`. A count that is negative, or past the dtype's width, shifts every bit out."""


@_binary(_bits)
def bitwise_or(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 | x2`."""


@_binary(_integer)
def bitwise_right_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >> x2`, which keeps the sign. A count that is negative, or past the dtype's width, shifts every bit out."""


@_binary(_bits)
def bitwise_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ^ x2`."""


@_unary(ordered)
def ceil(x: Tensor, /) -> Tensor:
    """The smallest whole number that is not less than `x`."""


@_unary(_any)
def conj(x: Tensor, /) -> Tensor:
    """The complex conjugate."""


@_binary(real_floating)
def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""


@_unary(dtypes.to_inexact)
def cos(x: Tensor, /) -> Tensor:
    """The cosine."""


@_unary(dtypes.to_inexact)
def cosh(x: Tensor, /) -> Tensor:
    """The hyperbolic cosine."""


@_binary(dtypes.to_inexact)
def divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 / x2`. Integers give float64."""


@_comparison(_any)
def equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 == x2`."""


@_unary(real_floating)
def erf(x: Tensor, /) -> Tensor:
    """The error function."""


@_unary(dtypes.to_inexact)
def exp(x: Tensor, /) -> Tensor:
    """e to the power `x`."""


@_unary(dtypes.to_inexact)
def expm1(x: Tensor, /) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""


@_unary(ordered)
def floor(x: Tensor, /) -> Tensor:
    """The largest whole number that is not greater than `x`."""


@_binary(_real_numeric)
def floor_divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 // x2`. An integer divided by 0 gives 0."""


@_comparison(ordered)
def greater(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 > x2`."""


@_comparison(ordered)
def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >= x2`."""


@_binary(real_floating)
def hypot(x1: Operand, x2: Operand, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow."""


@_unary(_any, _bool)
def isfinite(x: Tensor, /) -> Tensor:
    """Whether an element is neither infinite nor NaN."""


@_unary(_any, _bool)
def isinf(x: Tensor, /) -> Tensor:
    """Whether an element is infinite."""


@_unary(_any, _bool)
def isnan(x: Tensor, /) -> Tensor:
    """Whether an element is NaN."""


@_comparison(ordered)
def less(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 < x2`."""


@_comparison(ordered)
def less_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 <= x2`."""


@_unary(dtypes.to_inexact)
def log(x: Tensor, /) -> Tensor:
    """The natural logarithm."""


@_unary(dtypes.to_inexact)
def log1p(x: Tensor, /) -> Tensor:
    """`log(1 + x)`, accurate near 0."""


@_unary(dtypes.to_inexact)
def log2(x: Tensor, /) -> Tensor:
    """The logarithm to base 2."""


@_unary(dtypes.to_inexact)
def log10(x: Tensor, /) -> Tensor:
    """The logarithm to base 10."""


@_binary(real_floating)
def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""


@_binary(_bool)
def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether both are nonzero."""


@_unary(_bool)
def logical_not(x: Tensor, /) -> Tensor:
    """Whether an element is zero."""


@_binary(_bool)
def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether either is nonzero."""


@_binary(_bool)
def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """Whether exactly one is nonzero."""


@_binary(ordered)
def maximum(x1: Operand, x2: Operand, /) -> Tensor:
    """The larger of the two. NaN wins."""


@_binary(ordered)
def minimum(x1: Operand, x2: Operand, /) -> Tensor:
    """The smaller of the two. NaN wins."""


@_binary(_any)
def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 * x2`. Integers wrap on overflow."""


@_unary(_numeric)
def negative(x: Tensor, /) -> Tensor:
    """`-x`."""


@_binary(real_floating)
def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The next floating value after `x1` in the direction of `x2`."""


@_comparison(_any)
def not_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 != x2`."""


@_unary(_numeric)
def positive(x: Tensor, /) -> Tensor:
    """`+x`."""


@_binary(_numeric)
def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ** x2`. An integer to a negative integer power is an error."""


@_unary(dtypes.to_inexact)
def reciprocal(x: Tensor, /) -> Tensor:
    """`1 / x`."""


@_binary(_real_numeric)
def remainder(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 % x2`, with the sign of `x2`. An integer's remainder by 0 is 0."""


@_unary(_any)
def round(x: Tensor, /) -> Tensor:
    """The nearest whole number. A half goes to the even one."""


@_unary(_numeric)
def sign(x: Tensor, /) -> Tensor:
    """-1, 0 or 1; for a complex number, `x / abs(x)`."""


@_unary(real_floating, _bool)
def signbit(x: Tensor, /) -> Tensor:
    """Whether the sign bit is set, as it is in -0.0."""


@_unary(dtypes.to_inexact)
def sin(x: Tensor, /) -> Tensor:
    """The sine."""


@_unary(dtypes.to_inexact)
def sinh(x: Tensor, /) -> Tensor:
    """The hyperbolic sine."""


@_unary(dtypes.to_inexact)
def sqrt(x: Tensor, /) -> Tensor:
    """The principal square root."""


@_unary(_numeric)
def square(x: Tensor, /) -> Tensor:
    """`x * x`."""


@_binary(_numeric)
def subtract(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 - x2`. Integers wrap on overflow."""


@_unary(dtypes.to_inexact)
def tan(x: Tensor, /) -> Tensor:
    """The tangent."""


@_unary(dtypes.to_inexact)
def tanh(x: Tensor, /) -> Tensor:
    """The hyperbolic tangent."""


@_unary(ordered)
def trunc(x: Tensor, /) -> Tensor:
    """The nearest whole number towards zero."""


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
    """`x1` where `condition` is nonzero, and `x2` elsewhere."""


@composite(Tag.POINTWISE, x=VECTOR, min=1.5, max=2.5)
def clip(x: Tensor, /, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """Each element moved into the range from `min` to `max`.

    The result has the dtype of `x`, unless that is an integer and a bound is floating. Any NaN gives NaN.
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
