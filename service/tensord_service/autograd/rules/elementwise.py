"""Derivative rules for elementwise ops and casts. At a tie or a kink, they choose the same gradient as PyTorch."""

import math
from collections.abc import Callable
from typing import Any

from tensord.spec import dtypes
from tensord.spec.ops import casts
from tensord.spec.ops import elementwise as e
from tensord.spec.ops.neural import rsqrt, sigmoid
from tensord.spec.tensor import Tensor
from tensord_service.autograd.rules.common import Rules, as_tensor, in_float32

_IN_FLOAT32 = (
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "erf", "log10", "log2", "reciprocal"),
    *("atan2", "divide", "logaddexp", "pow"),
)


def _identity(g: Tensor) -> Tensor:
    return g


def _zero() -> None:
    return None


def _sign(g: Tensor, x: Tensor, out: Tensor) -> Tensor | None:
    if x.dtype not in dtypes.COMPLEXES:
        return None
    return e.where(x == 0, 0, 1j * casts.imag(g * out) / e.where(x == 0, 1, x))


def _power_base(g: Tensor, x1: Tensor, x2: Any) -> Any:
    if not isinstance(x2, Tensor):
        if x2 == 0:
            return None
        return g * x2 if x2 == 1 else g * (x2 * (x1 if x2 == 2 else x1 ** (x2 - 1)))
    x2 = as_tensor(x2, g)
    return g * x2 * e.where((x2 == 0) & (x1 == 0), 1, x1) ** (x2 - 1)


def _power_exponent(g: Tensor, x1: Any, x2: Tensor, out: Tensor) -> Tensor:
    x1 = as_tensor(x1, g)
    return g * out * e.log(e.where((x1 == 0) & (casts.real(x2) >= 0), 1, x1))


def _split_at_ties(g: Tensor, ties: Tensor, loses: Tensor) -> Tensor:
    """Return an operand's gradient in `maximum` or `minimum`: none where it loses, and half where it ties."""
    return e.where(loses, 0, e.where(ties, g / 2, g))


def _clip(argument: str) -> Callable[..., Tensor]:
    def derivative(g: Tensor, x: Tensor, min: Any, max: Any) -> Tensor:
        low, high = as_tensor(-math.inf if min is None else min, g), as_tensor(math.inf if max is None else max, g)
        if argument == "x":
            return e.where((x >= low) & (x <= high), g, 0)
        if argument == "min":
            return e.where((x < low) & (low <= high), g, 0)
        return e.where((x > high) | (high < low), g, 0)

    return derivative


def _over_squares(g: Tensor, numerator: Any, x1: Any, x2: Any) -> Any:
    """Return `g * numerator / (x1**2 + x2**2)`, without overflow or underflow in the squares."""
    radius = e.hypot(as_tensor(x1, g), as_tensor(x2, g))
    radius = e.where(radius == 0, 1, radius)
    return g * (numerator / radius) / radius


_UNARY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), _zero),
    **dict.fromkeys(("positive", "astype", "to_device", "real", "track"), _identity),
    "abs": lambda g, x: g * e.conj(e.sign(x)),
    "acos": lambda g, x: -g * rsqrt(1 - x * x),
    "acosh": lambda g, x: g * rsqrt(x - 1) * rsqrt(x + 1),
    "asin": lambda g, x: g * rsqrt(1 - x * x),
    "asinh": lambda g, x: g * rsqrt(x * x + 1),
    "atan": lambda g, x: g / (x * x + 1),
    "atanh": lambda g, x: g / (1 - x * x),
    "conj": lambda g: e.conj(g),
    "cos": lambda g, x: -g * e.sin(x),
    "cosh": lambda g, x: g * e.sinh(x),
    "erf": lambda g, x: g * (2 / math.sqrt(math.pi)) * e.exp(-x * x),
    "exp": lambda g, out: g * out,
    "expm1": lambda g, out: g * (out + 1),
    "imag": lambda g, like: g * -1j if like.dtype in dtypes.COMPLEXES else None,
    "log": lambda g, x: g / x,
    "log10": lambda g, x: g / (x * math.log(10)),
    "log1p": lambda g, x: g / (x + 1),
    "log2": lambda g, x: g / (x * math.log(2)),
    "negative": lambda g: -g,
    "reciprocal": lambda g, out: -g * out * out,
    "sign": _sign,
    "sin": lambda g, x: g * e.cos(x),
    "sinh": lambda g, x: g * e.cosh(x),
    "sqrt": lambda g, out: g / (2 * out),
    "square": lambda g, x: g * (2 * x),
    "tan": lambda g, out: g * (1 + out * out),
    "tanh": lambda g, out: g * (1 - out * out),
    # Decomposing these composites would give half the gradient at the kink, or NaN for large inputs.
    "relu": lambda g, out: e.where(out <= 0, 0, g),
    "sigmoid": lambda g, out: g * out * (1 - out),
}
_BINARY: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "add": (_identity, _identity),
    "atan2": (lambda g, x1, x2: _over_squares(g, x2, x1, x2), lambda g, x1, x2: _over_squares(-g, x1, x1, x2)),
    "copysign": (lambda g, x1, out: g * (e.sign(x1) * e.sign(out)), _zero),
    "divide": (lambda g, x2: g / x2, lambda g, x2, out: -g * (out / x2)),
    "floor_divide": (_zero, _zero),
    "hypot": (lambda g, x1, out: g * (x1 / out), lambda g, x2, out: g * (x2 / out)),
    "logaddexp": (
        lambda g, x1, x2: g * sigmoid(x1 - as_tensor(x2, g)),
        lambda g, x1, x2: g * sigmoid(x2 - as_tensor(x1, g)),
    ),
    "maximum": (
        lambda g, x1, x2: _split_at_ties(g, x1 == x2, x1 < x2),
        lambda g, x1, x2: _split_at_ties(g, x1 == x2, x2 < x1),
    ),
    "minimum": (
        lambda g, x1, x2: _split_at_ties(g, x1 == x2, x1 > x2),
        lambda g, x1, x2: _split_at_ties(g, x1 == x2, x2 > x1),
    ),
    "multiply": (lambda g, x2: g * x2, lambda g, x1: g * x1),
    "nextafter": (lambda g, x1, x2: e.where(x1 == x2, 0, g), _zero),
    "pow": (_power_base, _power_exponent),
    "remainder": (_identity, lambda g, x1, x2: -g * (x1 // x2)),
    "subtract": (_identity, lambda g: -g),
}

_WHERE: dict[str, Callable[..., Any]] = {
    "condition": _zero,
    "x1": lambda g, condition: e.where(condition, g, 0),
    "x2": lambda g, condition: e.where(condition, 0, g),
}

RULES: Rules = {
    **{name: {"x": function} for name, function in _UNARY.items()},
    **{name: {"x1": first, "x2": second} for name, (first, second) in _BINARY.items()},
    "where": _WHERE,
    "make_complex": {"real": _identity, "imag": lambda g: -casts.imag(g)},
    "full": {"fill_value": _identity},
    "clip": {name: _clip(name) for name in ("x", "min", "max")},
}
RULES |= {name: {argument: in_float32(function) for argument, function in RULES[name].items()} for name in _IN_FLOAT32}
