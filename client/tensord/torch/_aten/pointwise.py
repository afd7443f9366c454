"""Lowerings of the pointwise ops."""

import functools
import math
from collections.abc import Callable
from operator import eq
from typing import Any

import torch

import tensord as td
from tensord.spec import dtypes
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops import OPS
from tensord.spec.ops.casts import make_complex
from tensord.spec.sizes import statically_equal
from tensord.spec.tensor import Tensor
from tensord.torch._arrays import TORCH_DTYPES, dtype_of
from tensord.torch._aten.checks import checked
from tensord.torch._aten.operands import as_tensor
from tensord.torch._aten.table import Output, lowers
from tensord.torch._aten.variables import Variable, apply, satisfies

_BOTH = "{0}.Tensor {0}.Scalar"
# Our name, and PyTorch's overloads. The operands of these are cast to the result's dtype first.
_ARITHMETIC = {
    **{name: name for name in (
        "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "erf", "exp", "expm1", "hypot",
        "log", "log10", "log1p", "log2", "maximum", "minimum", "nextafter", "reciprocal", "rsqrt",
        "sin", "sinh", "sqrt", "tan", "tanh", "ceil", "floor", "round", "trunc",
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
    return _arithmetic(name, out._replace(dtype=dtype_of(torch.result_type(*map(_example, operands)))), *operands)


def _example(x: Any) -> Any:
    """Return an operand in a form that `torch.result_type` takes."""
    if isinstance(x, Tensor):
        return torch.empty([0][: x.ndim], dtype=TORCH_DTYPES[x.dtype], device="meta")
    return x.value if type(x) is Variable else x


for _name, _overloads in _ARITHMETIC.items():
    lowers(_overloads)(functools.partial(_arithmetic, _name))
for _name in _UNCAST:
    lowers(_name)(functools.partial(_uncast, _name))
for _name, _overloads in _COMPARISONS.items():
    lowers(_BOTH.format(_overloads), variables=True)(functools.partial(_comparison, _name))


def _is_one(number: Any) -> bool:
    """Return whether a factor can be left out. A variable never is, so that the steps stay the same when it changes."""
    return type(number) in (int, float) and number == 1


def _factors(out: Output, a: Any, b: Any) -> tuple[Any, Any]:
    """Cast the operands of a product or a quotient. If the result is half precision, a scalar `b` stays float32."""
    is_single = not isinstance(b, Tensor) or (b.dtype != out.dtype and (b.size == 1) is True)
    return (out.widened.cast(out.cast(a)), out.widened.cast(b)) if is_single else (out.cast(a), out.cast(b))


def _terms(out: Output, a: Any, b: Any, alpha: Any) -> tuple[Any, Any]:
    """Return `a` and `alpha * b`. All three are rounded to the result's dtype, but the product is not."""
    if _is_one(alpha):
        return out.cast(a), out.cast(b)
    wide = out.widened
    a, b = wide.cast(out.cast(a)), wide.cast(out.cast(b))
    return a, td.multiply(as_tensor(wide, b), out.finite_number(alpha))


@lowers(_BOTH.format("add"), variables=True)
def _add(out: Output, a: Any, b: Any, alpha: Any = 1) -> Any:
    if out.dtype == dtypes.bool_:
        return td.logical_or(a, b if alpha else b & False)
    return td.add(*_terms(out, a, b, alpha))


@lowers(_BOTH.format("sub"), variables=True)
def _sub(out: Output, a: Any, b: Any, alpha: Any = 1) -> Any:
    return td.subtract(*_terms(out, a, b, alpha))


@lowers(_BOTH.format("rsub"), variables=True)
def _rsub(out: Output, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _sub(out, b, a, alpha)


@lowers(_BOTH.format("mul"), variables=True)
def _mul(out: Output, a: Any, b: Any) -> Any:
    if _is_one(b) and isinstance(a, Tensor):
        return a
    if out.dtype == dtypes.bool_:
        return td.logical_and(a, b)
    return td.multiply(*_factors(out, a, b))


def _add_scaled(name: str, out: Output, x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1) -> Any:
    """Compute `x + value * a * b` or `x + value * a / b`. Half precision is rounded only at the end."""
    wide = out.widened
    x, a, b = (wide.cast(out.cast(operand)) for operand in (x, a, b))
    return x + OPS[name].function(a if _is_one(value) else td.multiply(a, wide.number(value)), b)


lowers("addcmul", variables=True)(functools.partial(_add_scaled, "multiply"))
lowers("addcdiv", variables=True)(functools.partial(_add_scaled, "divide"))


@lowers(_BOTH.format("lerp"), variables=True)
def _lerp(out: Output, start: Tensor, end: Tensor, weight: Any) -> Any:
    """Measure from the nearer end, as PyTorch does, so that a weight of 0 or 1 gives that end exactly."""
    wide = out.widened
    start, end, weight = map(wide.cast, (start, end, weight))
    if isinstance(weight, Tensor):
        is_small = abs(weight) < 0.5
        return td.where(is_small, start, end) + (end - start) * td.where(is_small, weight, weight - 1)
    if satisfies(lambda number: abs(number) < 0.5, weight):
        return start + td.multiply(end - start, weight)
    return end + td.multiply(end - start, apply(lambda number: wide.cast(number) - 1, weight))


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


@lowers("div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar", variables=True)
@lowers("div.Tensor_mode div.Scalar_mode")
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


# PyTorch computes these powers without `pow`. NumPy's `x**3` is also 40 times as slow as `x * x * x`.
_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: td.sqrt,
    -0.5: td.rsqrt,
}


@lowers("pow.Tensor_Scalar", variables=True)
def _pow_by_number(out: Output, x: Tensor, exponent: Any) -> Any:
    if isinstance(exponent, Tensor):  # It is a symbolic size of an exported program.
        return _pow(out, x, exponent)
    x = out.cast(x)
    if not dtypes.is_inexact(out.dtype) and exponent < 0:
        raise InvalidArgumentError("an integer to a negative power is no integer; cast it to a floating dtype")
    if out.dtype == dtypes.bool_:
        return x | (not exponent)
    for special, power in _POWERS.items():
        if (out.dtype != dtypes.float16 or special == 2) and satisfies(functools.partial(eq, special), exponent):
            return power(x)
    exponent = out.number(exponent)
    return td.pow(x, as_tensor(out, exponent) if out.dtype == dtypes.float16 else exponent)


@lowers("pow.Tensor_Tensor pow.Scalar", variables=True)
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


@lowers("fmax fmin")
def _extreme_number(out: Output, a: Tensor, b: Tensor) -> Tensor:
    """Return the larger or the smaller operand, or the other one where an operand is NaN."""
    a, b = out.cast(a), out.cast(b)
    extreme = (td.maximum if out.op._opname == "fmax" else td.minimum)(a, b)
    return td.where(td.isnan(a), b, td.where(td.isnan(b), a, extreme)) if out.dtype in dtypes.FLOATS else extreme


@lowers("round.decimals")
def _round(out: Output, x: Tensor, *, decimals: int) -> Any:
    if out.dtype not in dtypes.FLOATS:
        raise DTypeError(f"it takes a floating tensor, and not {dtypes.NAMES[out.dtype]}; omit decimals")
    x, power = out.widened.cast(x), out.widened.cast(float(f"1e{abs(decimals)}"))
    return td.round(x / power) * power if decimals < 0 else td.round(x * power) / power


@lowers("exp2")
def _exp2(out: Output, x: Tensor) -> Tensor:
    return td.exp(x * math.log(2)) if x.dtype in dtypes.COMPLEXES else td.pow(2.0, out.cast(x))


def _shift_exponent(x: Tensor, count: Tensor) -> Any:
    """Return `x * 2**count` in float64. The power is applied in thirds, because it may overflow where this does not."""
    count = td.clip(count.astype(dtypes.float64), -3000, 3000)
    third = td.trunc(count / 3)
    power = td.pow(2.0, third)
    return x.astype(dtypes.float64) * power * power * td.pow(2.0, count - 2 * third)


@lowers("ldexp.Tensor")
def _ldexp(out: Output, x: Tensor, exponent: Tensor) -> Any:
    if x.dtype in dtypes.FLOATS and not dtypes.is_inexact(exponent.dtype):
        return _shift_exponent(x, exponent)
    return out.cast(x) * _exp2(out, out.cast(exponent))


@lowers("frexp.Tensor")
def _frexp(out: Output, x: Tensor) -> list[Tensor]:
    if x.dtype not in dtypes.FLOATS:
        raise DTypeError(f"it takes a floating tensor, and not {dtypes.NAMES[x.dtype]}")
    is_normal = td.isfinite(x) & (x != 0)
    exponent = td.where(is_normal, td.round(td.log2(abs(x).astype(dtypes.float64))), 0)
    exponent = exponent + (is_normal & (abs(_shift_exponent(x, -exponent)) >= 1))
    return [_shift_exponent(x, -exponent), exponent]


@lowers("nan_to_num")
def _nan_to_num(out: Output, x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    if x.dtype in dtypes.COMPLEXES:
        real = out._replace(dtype=dtypes.real_of(x.dtype))
        return make_complex(*[_nan_to_num(real, part, nan, posinf, neginf) for part in (x.real, x.imag)])
    if x.dtype not in dtypes.FLOATS:
        return x
    largest = float(dtypes.finfo(x.dtype).max)
    high, low = (
        out.cast(limit if given is None else given) for given, limit in ((posinf, largest), (neginf, -largest))
    )
    return td.where(
        td.isnan(x), out.cast(nan or 0), td.where(td.isinf(x), td.where(x > 0, high, as_tensor(out, low)), x)
    )


@lowers("logaddexp")
def _logaddexp(out: Output, a: Tensor, b: Tensor) -> Tensor:
    a, b = out.cast(a), out.cast(b)
    if out.dtype not in dtypes.COMPLEXES:
        return td.logaddexp(a, b)
    is_ascending = a.real < b.real
    low, high = td.where(is_ascending, a, b), td.where(is_ascending, b, a)
    infinite = td.where(low.real < 0, high, td.log(td.exp(a) + td.exp(b)))
    return td.where(td.isinf(low.real), infinite, high + td.log1p(td.exp(low - high)))


@lowers("gcd")
def _gcd(out: Output, a: Tensor, b: Tensor) -> Any:
    """Take as many steps of Euclid's algorithm as the dtype can need, which is 1.44 for each bit."""
    if out.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"it takes integers, and not {dtypes.NAMES[out.dtype]}")
    a, b = out.cast(a), out.cast(b)
    for _ in range(12 * out.dtype.itemsize + 1):
        a, b = td.where(b, b, a), a % b
    return abs(a)


@lowers("lcm")
def _lcm(out: Output, a: Tensor, b: Tensor) -> Any:
    wide = out._replace(dtype=dtypes.int32) if out.dtype.itemsize < 4 else out  # It overflows as in C.
    return abs(wide.cast(out.cast(a) // _gcd(out, a, b)) * wide.cast(out.cast(b)))


@lowers("where.self")
def _where(out: Output, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return td.where(condition, out.cast(a), out.cast(b))


@lowers("masked_fill.Scalar masked_fill.Tensor", variables=True)
def _masked_fill(out: Output, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    if mask.dtype != dtypes.bool_:
        raise DTypeError(f"the mask is {dtypes.NAMES[mask.dtype]}, but must be bool")
    return td.where(mask, out.cast(value) if isinstance(value, Tensor) else out.finite_number(value), x)


@lowers("fill.Scalar", variables=True)
def _fill(out: Output, x: Tensor, value: Any) -> Tensor:
    """PyTorch does not check the value of a tensor that has one element."""
    value = out.number(value) if statically_equal(x.size, 1) else out.finite_number(value)
    return td.broadcast_to(as_tensor(out, value), x.shape)


@lowers("clamp clamp.Tensor clamp_min clamp_min.Tensor", variables=True)
def clamp(out: Output, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = out.cast(x)
    for bound, limit in ((min, td.maximum), (max, td.minimum)):
        if bound is not None:
            x = limit(x, out.cast(bound) if isinstance(bound, Tensor) else out.finite_number(bound))
    return x


@lowers("clamp_max clamp_max.Tensor", variables=True)
def _clamp_max(out: Output, x: Tensor, max: Any) -> Tensor:
    return clamp(out, x, max=max)


@lowers("_to_copy prims::convert_element_type alias clone lift_fresh_copy")
def converted(out: Output, x: Tensor, *_: Any, **__: Any) -> Tensor:
    """Prepare `x` for the cast that `evaluate` applies to every result. Values are immutable, so a copy is free."""
    if x.dtype in dtypes.FLOATS and out.dtype in dtypes.INTEGERS and out.dtype.itemsize < 4:
        return x.astype(dtypes.int64)  # so that 300.0 wraps around in uint8 as in PyTorch, where XLA would clamp it
    return td.real(x) if x.dtype in dtypes.COMPLEXES and out.dtype not in (*dtypes.COMPLEXES, dtypes.bool_) else x


@lowers("_assert_scalar")
def _assert_scalar(out: Output, *_: Any, **__: Any) -> None:
    """Do nothing. The assertion is about sizes, which Dynamo's guards have checked."""
