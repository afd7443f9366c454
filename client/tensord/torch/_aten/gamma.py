"""Lowerings of the gamma function's family. Each computes in float64, in a number of steps that is fixed."""

import functools
import math
from typing import Any

import numpy as np
import torch

import tensord as td
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.tensor import Tensor
from tensord.torch._aten.approximations import Approximation, polynomial
from tensord.torch._aten.special import lowers_in_double, to_double
from tensord.torch._aten.table import Output, lowers

# The Bernoulli numbers B(2), B(4) and so on. With these, the asymptotic series are precise from _LARGE on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)
_LARGE = 8

# Both take log(x), for x from 1 to _LARGE. The two zeros of lgamma are divided out, so that they stay exact.
_LGAMMA = Approximation(lambda v: v.exp().lgamma() / ((v.exp() - 1) * (v.exp() - 2)), 0, math.log(_LARGE), 22)
_DIGAMMA = Approximation(lambda v: torch.digamma(v.exp()), 0, math.log(_LARGE), 22)


def _stirling_remainder(x: Tensor) -> Any:
    """Return `lgamma(x) - (x - 0.5) * log(x) + x` for a large `x`."""
    coefficients = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]
    return polynomial(coefficients, 1 / (x * x)) / x + math.log(2 * math.pi) / 2


def positive_lgamma(out: Output, x: Tensor) -> Tensor:
    is_small, logarithm = x < 1, td.log(x)
    ratio = _LGAMMA(out, td.where(is_small, td.log1p(x), logarithm))
    moderate = td.where(is_small, ratio * x * (x - 1) - logarithm, ratio * (x - 1) * (x - 2))
    return td.where(x < _LARGE, moderate + 0.0, (x - 0.5) * (logarithm - 1) - 0.5 + _stirling_remainder(x))


def _angle(x: Tensor) -> Any:
    """Return `pi * x`, less a multiple of pi that is subtracted without rounding."""
    return (x - td.round(x)) * math.pi


@lowers_in_double("lgamma")
def _lgamma(out: Output, x: Tensor) -> Tensor:
    positive = positive_lgamma(out, abs(x))
    reflected = math.log(math.pi) - td.log(abs(td.sin(_angle(x)))) - td.log(-x) - positive
    return td.where(x >= 0, positive, td.where(x == td.floor(x), math.inf, reflected))


@lowers_in_double("digamma")
def _digamma(out: Output, x: Tensor) -> Tensor:
    z = td.where(x < 0, 1 - x, x)
    is_small, logarithm, square = z < 1, td.log(z), 1 / (z * z)
    moderate = _DIGAMMA(out, td.where(is_small, td.log1p(z), logarithm)) - td.where(is_small, 1 / z, 0)
    series = polynomial([number / (2 * k) for k, number in enumerate(_BERNOULLI, 1)], square) * square
    positive = td.where(z < _LARGE, moderate, logarithm - 0.5 / z - series)
    return td.where(x < 0, td.where(x == td.floor(x), math.nan, positive - math.pi / td.tan(_angle(x))), positive)


def _positive_zeta(s: Tensor, q: Tensor) -> Any:
    """Sum the first terms of the Hurwitz zeta function, and estimate the rest with the Euler-Maclaurin formula."""
    exponent, start = -s, q + (_LARGE + 2)
    total = functools.reduce(td.add, [(q + k) ** exponent for k in range(_LARGE + 2)])
    power = start**exponent
    rest, derivative = start ** (1 - s) / (s - 1) + power / 2, power * s / start
    for k, number in enumerate(_BERNOULLI, 1):
        rest = rest + derivative * (number / math.factorial(2 * k))
        derivative = derivative * ((s + (2 * k - 1)) / start) * ((s + 2 * k) / start)
    return total + td.where(s == math.inf, 0, rest)


@lowers_in_double("special_zeta special_zeta.other_scalar special_zeta.self_scalar")
def _zeta(out: Output, s: Tensor, q: Tensor) -> Tensor:
    """For a negative `q`, the terms before 0 are the difference of two sums that run the other way."""
    q = td.broadcast_arrays(q, s)[0]
    is_positive, fraction = q > 0, q - td.floor(q)
    starts = td.stack([td.where(is_positive, q, fraction), td.ceil(q) - q, 1 - q])
    after, before, beyond = td.unstack(_positive_zeta(s, td.where(starts > 0, starts, math.nan)))
    negative = td.where(s == td.floor(s), after + (1 - 2 * (s % 2)) * (before - beyond), math.nan)
    value = td.where(is_positive, after, td.where(q == td.floor(q), math.inf, negative))
    return td.where(s == 1, math.inf, td.where(s < 1, math.nan, value))


@lowers("polygamma")
def _polygamma(out: Output, n: int, x: Tensor) -> Any:
    if n < 0:
        raise InvalidArgumentError(f"n is {n}; use 0 or more")
    x = to_double(out, x)
    if n == 0:
        return _digamma(out, x)
    order = td.full((), n + 1.0, dtype=x.dtype, device=x.device)
    if n == 1:
        positive = _positive_zeta(order, td.where(x < 0, 1 - x, x))
        return td.where(x < 0, td.square(math.pi / td.sin(_angle(x))) - positive, positive)
    factorial = float(math.factorial(n)) if n <= 170 else math.inf
    return _zeta(out, order, x) * (factorial if n % 2 else -factorial)


_SERIES_LIMIT, _SERIES_TERMS = 3, 28
_QUADRATURE_NODES = 32
_NEGLIGIBLE_EXPONENT = 38  # exp(-38) is below the precision of float64.


def _gamma_density(out: Output, a: Tensor, x: Tensor) -> Tensor:
    """Return `x**a * exp(-x) / gamma(a)`. For a large `a`, the large terms of its logarithm are cancelled by hand."""
    excess = (x - a) / a
    logarithm = td.where(excess < -0.5, td.log(x / a), td.log1p(excess))
    large = a * (logarithm - excess) + td.log(a) / 2 - _stirling_remainder(a)
    return td.exp(td.where(a < _LARGE, a * td.log(x) - x - positive_lgamma(out, a), large))


def _tail_integral(a: Tensor, x: Tensor, direction: Tensor) -> Any:
    """Integrate `t**a * exp(-t)`, relative to its value at `x`, over `log(t)` from `x` away from its peak at `a`."""

    def decay(u: Tensor) -> Any:
        return x * (td.expm1(u) - u) + (x - a) * u

    # Newton's method finds where the integrand has become negligible.
    end = direction * td.minimum(td.sqrt(2 * _NEGLIGIBLE_EXPONENT / x), _NEGLIGIBLE_EXPONENT / abs(x - a))
    for _ in range(4):
        end = end - (decay(end) - _NEGLIGIBLE_EXPONENT) / (x * td.expm1(end) + (x - a))
    nodes, weights = (values.tolist() for values in np.polynomial.legendre.leggauss(_QUADRATURE_NODES))
    terms = [td.exp(-decay(end * ((node + 1) / 2))) * weight for node, weight in zip(nodes, weights, strict=True)]
    return functools.reduce(td.add, terms) * abs(end) / 2


def _near_gamma(out: Output, a: Tensor, x: Tensor, *, is_upper: bool) -> Any:
    """Sum the power series of the incomplete gamma function, in a form that is also precise for a tiny `a`."""
    series: Any = 0.0
    for k in range(_SERIES_TERMS, 0, -1):
        series = (series + 1 / (a + k)) * x / -k
    log_factorial = td.where(a < 1, _LGAMMA(out, td.log1p(a)) * a * (a - 1), positive_lgamma(out, a + 1))
    exponent = a * td.log(x) - log_factorial
    leading = td.exp(exponent)
    return -td.expm1(exponent) - leading * a * series if is_upper else leading * (1 + a * series)


def _incomplete_gamma(out: Output, a: Tensor, x: Tensor, *, is_upper: bool) -> Tensor:
    out = out._replace(dtype=a.dtype)  # The terms cancel, so the polynomials need all their precision.
    tail = _gamma_density(out, a, x) * _tail_integral(a, x, td.where(x > a, 1.0, -1.0))
    far = td.where((x > a) == is_upper, tail, 1 - tail)
    value = td.where(x <= _SERIES_LIMIT, _near_gamma(out, a, x, is_upper=is_upper), far)

    is_all_below, is_all_above = (a == 0) | (x == math.inf), (x == 0) | (a == math.inf)
    value = td.where(is_all_below, float(not is_upper), td.where(is_all_above, float(is_upper), value))
    is_undefined = ((a == x) & ((a == 0) | (a == math.inf))) | (a < 0) | (x < 0)
    return td.where(is_undefined | td.isnan(a) | td.isnan(x), math.nan, value)


lowers_in_double("igamma")(functools.partial(_incomplete_gamma, is_upper=False))
lowers_in_double("igammac")(functools.partial(_incomplete_gamma, is_upper=True))
