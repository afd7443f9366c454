"""Functions of numbers for which JAX's own are not NumPy's, not the standard's, or lose digits."""

import math
from collections.abc import Callable

from jax import lax
from jax import numpy as jnp

from tensord.spec import dtypes
from tensord_service.backends.xla.lowerings.casts import bits
from tensord_service.backends.xla.lowerings.table import Native


def _integer_power(base: Native, exponent: Native) -> Native:
    """JAX's own looks at only six bits of the exponent."""

    def step(_: Native, state: tuple[Native, ...]) -> tuple[Native, ...]:
        total, square, rest = state
        return jnp.where(rest & 1, total * square, total), square * square, rest >> 1

    return lax.fori_loop(0, 8 * base.dtype.itemsize, step, (jnp.ones_like(base), base, exponent), unroll=8)[0]


def _unless_by_zero(function: Callable[..., Native]) -> Callable[..., Native]:
    return lambda a, b: jnp.where(b == 0, 0, function(a, b))


def _remainder(a: Native, b: Native) -> Native:
    rest = lax.rem(a, b)
    return jnp.where(rest == 0, jnp.copysign(rest, b), jnp.where((rest < 0) != (b < 0), rest + b, rest))


def _floor_divide(a: Native, b: Native) -> Native:
    """As Python's, which agrees with the remainder. With an infinity or by zero, it is the quotient itself."""
    rest, quotient = lax.rem(a, b), a / b
    whole = (a - rest) / b
    whole = jnp.where((rest != 0) & ((rest < 0) != (b < 0)), whole - 1, whole)
    floor = jnp.floor(whole)
    floor = jnp.where(whole == 0, jnp.copysign(whole, quotient), jnp.where(whole - floor > 0.5, floor + 1, floor))
    return jnp.where(jnp.isinf(a) | jnp.isinf(b) | (b == 0), quotient, floor)


def _nextafter(a: Native, b: Native) -> Native:
    """On the bits, so that the neighbours of zero are not flushed."""
    raw, other, largest = bits(a, "i"), bits(b, "i"), (1 << 8 * a.dtype.itemsize - 1) - 1
    here, there = (jnp.where(x < 0, -(x & largest), x) for x in (raw, other))
    stepped = jnp.where(here == 0, other & ~largest | 1, jnp.where((here < there) == (here > 0), raw + 1, raw - 1))
    found = lax.bitcast_convert_type(jnp.where(here == there, other, stepped), a.dtype)
    return jnp.where(jnp.isnan(a) | jnp.isnan(b), math.nan, found)


def log1p(x: Native) -> Native:
    """In float64 XLA's own loses two digits near -0.4. There, the logarithm is corrected for the rounding of 1 + x."""
    if x.dtype != dtypes.float64:
        return jnp.log1p(x)
    return jnp.where((x > -0.5) & (x < -0.125), jnp.log(1 + x) * (x / (1 + x - 1)), jnp.log1p(x))


def log_add(a: Native, b: Native) -> Native:
    """Equal infinities have no difference."""
    return jnp.where(a == b, a + math.log(2), jnp.maximum(a, b) + log1p(jnp.exp(-jnp.abs(a - b))))


def _atan(x: Native) -> Native:
    """XLA's own, which it also uses for `atan2(x, 1)`, gives wrong values in vectors of 512 bits."""
    return jnp.arctan2(2 * x, 2)


def _half_exp(size: Native) -> Native:
    """Without overflow on the way. XLA subtracts log 2 from the argument, which costs digits."""
    root = jnp.exp(size / 2)
    return root / 2 * root


def _sinh(x: Native) -> Native:
    return jnp.where(jnp.abs(x) > 20, jnp.copysign(_half_exp(jnp.abs(x)), x), _small_sinh(x))


def _small_sinh(x: Native) -> Native:
    grown = jnp.expm1(jnp.abs(x))
    return jnp.copysign((grown + grown / (grown + 1)) / 2, x)


def _cosh(x: Native) -> Native:
    grown = jnp.exp(jnp.abs(x))
    return jnp.where(jnp.abs(x) > 20, _half_exp(jnp.abs(x)), (grown + 1 / grown) / 2)


def _complex_exp(x: Native) -> Native:
    """With the standard's special cases."""
    found, is_lost = jnp.exp(x), (x.real == -math.inf) & ~jnp.isfinite(x.imag)
    imag = jnp.where(x.imag == 0, x.imag, jnp.where(is_lost, jnp.copysign(0, x.imag), found.imag))
    real = jnp.where((x.real == math.inf) & ~jnp.isfinite(x.imag), math.inf, jnp.where(is_lost, 0, found.real))
    return lax.complex(real, imag)


ON_WHOLE: dict[str, Callable[..., Native]] = {
    "round": lambda x: x,
    "floor_divide": _unless_by_zero(jnp.floor_divide),
    "pow": _integer_power,
    "remainder": _unless_by_zero(jnp.remainder),
}
ON_REAL: dict[str, Callable[..., Native]] = {
    "atan": _atan,
    "atanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    "cosh": _cosh,
    "erf": lax.erf,
    "floor_divide": _floor_divide,
    "log1p": log1p,
    "logaddexp": log_add,
    "nextafter": _nextafter,
    "remainder": _remainder,
    "round": jnp.rint,
    "sinh": _sinh,
}
ON_COMPLEX: dict[str, Callable[..., Native]] = {
    "abs": lambda x: jnp.where(jnp.isinf(x), math.inf, jnp.abs(x)),
    "exp": _complex_exp,
    "round": jnp.rint,
}
