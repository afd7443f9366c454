"""Lowerings of the pointwise ops."""

import functools
import math
from typing import Any

import torch

import tensord as td
from tensord.spec import dtypes
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops import OPS
from tensord.spec.tensor import Tensor
from tensord.torch._arrays import TORCH_DTYPES, dtype_of
from tensord.torch._aten.checks import checked
from tensord.torch._aten.table import Output, lowers

_BOTH = "{0}.Tensor {0}.Scalar"
# Our name, and PyTorch's overloads. The operands of these are cast to the result's dtype first.
_ARITHMETIC = {
    **{name: name for name in (
        "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "erf", "exp", "expm1", "hypot",
        "log", "log10", "log1p", "log2", "logaddexp", "maximum", "minimum", "nextafter", "reciprocal", "rsqrt",
        "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh", "ceil", "floor", "round", "trunc",
    )},
    **{name: _BOTH.format(name) for name in (
        "bitwise_and", "bitwise_or", "bitwise_xor", "copysign",
    )},
    "bitwise_invert": "bitwise_not", "negative": "neg",
    "bitwise_left_shift": "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar " + _BOTH.format("__lshift__"),
    "bitwise_right_shift": "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar " + _BOTH.format("__rshift__"),
}  # fmt: skip
_UNCAST = ("abs", "isinf", "isnan", "signbit", "logical_and", "logical_not", "logical_or", "logical_xor")
_COMPARISONS = {
    "equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
}  # fmt: skip


def _arithmetic(name: str, out: Output, *operands: Any) -> Any:
    return OPS[name].function(*map(out.cast, operands))


def _uncast(name: str, out: Output, *operands: Any) -> Any:
    return OPS[name].function(*operands)


def _comparison(name: str, out: Output, *operands: Any) -> Any:
    examples = [
        torch.empty([0][: x.ndim], dtype=TORCH_DTYPES[x.dtype]) if isinstance(x, Tensor) else x for x in operands
    ]
    return _arithmetic(name, out._replace(dtype=dtype_of(torch.result_type(*examples))), *operands)


for _name, _overloads in _ARITHMETIC.items():
    lowers(_overloads)(functools.partial(_arithmetic, _name))
for _name in _UNCAST:
    lowers(_name)(functools.partial(_uncast, _name))
for _name, _overloads in _COMPARISONS.items():
    lowers(_BOTH.format(_overloads))(functools.partial(_comparison, _name))


def _factors(out: Output, a: Any, b: Any) -> tuple[Any, Any]:
    """Cast the operands of a product or a quotient. If the result is half precision, a scalar `b` stays float32."""
    is_single = not isinstance(b, Tensor) or (b.size == 1 and b.dtype != out.dtype)
    return (out.widened.cast(out.cast(a)), out.widened.cast(b)) if is_single else (out.cast(a), out.cast(b))


def _terms(out: Output, a: Any, b: Any, alpha: Any) -> tuple[Any, Any]:
    """Return `a` and `alpha * b`. All three are rounded to the result's dtype, but the product is not."""
    if alpha == 1:
        return out.cast(a), out.cast(b)
    wide = out.widened
    return wide.cast(out.cast(a)), wide.cast(wide.cast(out.cast(b)) * out.number(alpha))


@lowers(_BOTH.format("add"))
def _add(out: Output, a: Any, b: Any, alpha: Any = 1) -> Any:
    if out.dtype == dtypes.bool_:
        return a | (b & bool(alpha))
    return td.add(*_terms(out, a, b, alpha))


@lowers(_BOTH.format("sub"))
def _sub(out: Output, a: Any, b: Any, alpha: Any = 1) -> Any:
    return td.subtract(*_terms(out, a, b, alpha))


@lowers(_BOTH.format("mul"))
def _mul(out: Output, a: Any, b: Any) -> Any:
    if type(b) in (int, float) and b == 1:
        return a
    if out.dtype == dtypes.bool_:
        return td.logical_and(a, b)
    return td.multiply(*_factors(out, a, b))


def _refuse_zero_divisor(out: Output, divisor: Any) -> Any:
    """Return the divisor, but raise an error for an integer division by zero, as PyTorch does. Our ops would give 0."""
    if dtypes.is_inexact(out.dtype):
        return divisor
    message = "integer division by zero"
    if isinstance(divisor, Tensor):
        return checked(divisor, td.all(divisor), message)
    if not divisor:
        raise InvalidArgumentError(message)
    return divisor


@lowers("div.Tensor_mode div.Scalar_mode div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar")
def _div(out: Output, a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    a, b = _factors(out, a, b)
    if rounding_mode is None:
        return td.divide(a, b)
    if rounding_mode == "floor":
        return _floor_divide(out, a, b)
    return td.trunc(a / b) if dtypes.is_inexact(out.dtype) else (a - _fmod(out, a, b)) // b


def _floor_divide(out: Output, a: Any, b: Any) -> Any:
    """Divide and round down. For an infinite operand, follow Python as PyTorch does, and not the Array API."""
    quotient = td.floor_divide(a, _refuse_zero_divisor(out, b))
    if not dtypes.is_inexact(out.dtype):
        return quotient
    is_just_below_zero = (abs(b) == math.inf) & (a * b < 0)
    return td.where((abs(a) == math.inf) & (b != 0), math.nan, td.where(is_just_below_zero, -1, quotient))


@lowers(_BOTH.format("remainder"))
def _remainder(out: Output, a: Any, b: Any) -> Tensor:
    a, b = out.cast(a), out.cast(b)
    return td.remainder(a, _refuse_zero_divisor(out, b))


@lowers(_BOTH.format("fmod"))
def _fmod(out: Output, a: Any, b: Any) -> Tensor:
    a, b = out.cast(a), out.cast(b)
    if dtypes.is_inexact(out.dtype):
        return td.copysign(abs(a) % abs(b), a)
    rest = _remainder(out, a, b)  # the absolute value of the lowest integer would overflow
    return td.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


@lowers("pow.Tensor_Scalar")
def _pow_by_number(out: Output, x: Tensor, exponent: Any) -> Any:
    """Use the same special cases for the exponent as PyTorch. NumPy's `x**3` is 40 times as slow as `x * x * x`."""
    x = out.cast(x)
    if exponent == 2:
        return x * x
    if out.dtype != dtypes.float16:
        if exponent == 3:
            return x * x * x
        if exponent in (0.5, -0.5):
            return td.sqrt(x) if exponent > 0 else td.rsqrt(x)
        return td.pow(x, out.number(exponent))
    return _pow(out, x, td.full((), out.number(exponent), dtype=out.dtype, device=out.device))


@lowers("pow.Tensor_Tensor pow.Scalar")
def _pow(out: Output, x: Any, exponent: Tensor) -> Any:
    x, exponent = out.cast(x), out.cast(exponent)
    if out.dtype not in dtypes.SIGNED:
        return td.pow(x, exponent)
    # A negative power of an integer is truncated to 0, unless the integer is 1 or -1.
    is_negative = exponent < 0
    power = td.pow(x, td.where(is_negative, exponent & 1, exponent))
    return td.where(is_negative & (x != 1) & (x != -1), 0, power)


@lowers("sign")
def _sign(out: Output, x: Tensor) -> Any:
    """Return the sign, which for NaN is 0, as in PyTorch."""
    return x if out.dtype == dtypes.bool_ else out.cast(x > 0) - out.cast(x < 0)


@lowers("where.self")
def _where(out: Output, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return td.where(condition, out.cast(a), out.cast(b))


@lowers("clamp clamp.Tensor")
def _clamp(out: Output, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = out.cast(x)
    for bound, limit in ((min, td.maximum), (max, td.minimum)):
        if bound is not None:
            x = limit(x, out.cast(bound) if isinstance(bound, Tensor) else out.number(bound))
    return x


@lowers("hardtanh")
def _hardtanh(out: Output, x: Tensor, min_val: Any = -1, max_val: Any = 1) -> Tensor:
    return _clamp(out, x, min_val, max_val)


@lowers("leaky_relu")
def _leaky_relu(out: Output, x: Tensor, negative_slope: float = 0.01) -> Tensor:
    x = out.widened.cast(x)
    return td.where(x > 0, x, x * negative_slope)


@lowers("elu")
def _elu(out: Output, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    x = out.widened.cast(x)
    return td.where(x > 0, x * scale, td.expm1(x * input_scale) * (alpha * scale))


@lowers("gelu")
def _gelu(out: Output, x: Tensor, *, approximate: Any = "none") -> Tensor:
    return td.gelu(x, approximate=approximate)


@lowers("relu")
def _relu(out: Output, x: Tensor) -> Tensor:
    """Use a primitive, which unlike our `relu` composite may overwrite its operand."""
    return td.maximum(x, False)


@lowers("_to_copy prims::convert_element_type alias clone lift_fresh_copy")
def converted(out: Output, x: Tensor, *_: Any, **__: Any) -> Tensor:
    """Prepare `x` for the cast that `evaluate` applies to every result. Values are immutable, so a copy is free."""
    if x.dtype in dtypes.FLOATS and out.dtype in dtypes.INTEGERS and out.dtype.itemsize < 4:
        return x.astype(dtypes.int64)  # so that 300.0 wraps around in uint8 as in PyTorch, where XLA would clamp it
    return td.real(x) if x.dtype in dtypes.COMPLEXES and out.dtype not in (*dtypes.COMPLEXES, dtypes.bool_) else x


@lowers("_assert_scalar")
def _assert_scalar(out: Output, *_: Any, **__: Any) -> None:
    """Do nothing. The assertion is about sizes, which Dynamo's guards have checked."""
