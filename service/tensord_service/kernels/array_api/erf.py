"""The error function, which the standard lacks, from two polynomials."""

import functools
import math

import numpy as np

from tensord_service.kernels.namespace import Namespace, Native

_FLAT_FROM = 6.0  # from here on, erf is 1 in float64
# Taylor's series of erf(x) / x in x^2, for x below 1.
_NEAR = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(19)]


@functools.cache
def _far() -> list[float]:
    """erfc(x) * exp(x^2) for x from 1 to 6, in t = (12 / x - 7) / 5, which goes from 1 to -1."""
    t = np.polynomial.chebyshev.chebpts1(200)
    values = [math.erfc(x) * math.exp(x * x) for x in 12 / (5 * t + 7)]
    fitted = np.polynomial.chebyshev.chebfit(t, values, 23)
    return list(map(float, np.polynomial.chebyshev.cheb2poly(fitted)))


def _polynomial(coefficients: list[float], x: Native) -> Native:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def erf(ns: Namespace, x: Native) -> Native:
    xp, size = ns.xp, ns.xp.abs(x)
    far = xp.where(size > _FLAT_FROM, _FLAT_FROM, size)
    complement = xp.exp(-far * far) * _polynomial(_far(), (12 / far - 7) / 5)
    return xp.where(size < 1, x * _polynomial(_NEAR, x * x), xp.copysign(1 - complement, x))
