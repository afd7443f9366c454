"""The error function, which the standard lacks. It is computed from two polynomials."""

import functools
import math

import numpy as np

from tensord_service.kernels.namespace import Namespace, Native

_SATURATION = 6.0  # From here on, erf is 1 in float64.
# The Taylor series of erf(x) / x in powers of x^2, for x below 1.
_TAYLOR_COEFFICIENTS = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(19)]


@functools.cache
def _tail_coefficients() -> list[float]:
    """Fit a polynomial to erfc(x) * exp(x^2) for x from 1 to 6, in the variable t = (12 / x - 7) / 5."""
    t = np.polynomial.chebyshev.chebpts1(200)
    values = [math.erfc(x) * math.exp(x * x) for x in 12 / (5 * t + 7)]
    fitted = np.polynomial.chebyshev.chebfit(t, values, 23)
    return list(map(float, np.polynomial.chebyshev.cheb2poly(fitted)))


def _polynomial(coefficients: list[float], x: Native) -> Native:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def erf(ns: Namespace, x: Native) -> Native:
    xp, magnitude = ns.xp, ns.xp.abs(x)
    clipped = xp.where(magnitude > _SATURATION, _SATURATION, magnitude)
    complement = xp.exp(-clipped * clipped) * _polynomial(_tail_coefficients(), (12 / clipped - 7) / 5)
    return xp.where(magnitude < 1, x * _polynomial(_TAYLOR_COEFFICIENTS, x * x), xp.copysign(1 - complement, x))
