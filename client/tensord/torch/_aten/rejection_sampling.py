"""Lowerings of the random ops that need rejection sampling: gamma, Dirichlet, Poisson and binomial.

A program has no loops, so all the attempts are drawn at once along a new first dim, and the first that is accepted is
kept. There are enough attempts that fewer than one element in a billion has none, and falls back to a central value.
"""

import math
from collections.abc import Callable
from typing import Any

import tensord as td
from tensord.spec import dtypes
from tensord.spec.dtypes import float64
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import checked
from tensord.torch._aten.gamma import positive_lgamma
from tensord.torch._aten.random import draw, draw_exponential, draw_normal, require_floating
from tensord.torch._aten.table import Output, lowers

_GAMMA_ATTEMPTS = 8  # Each is accepted with a probability of at least 0.95.
_COUNT_ATTEMPTS = 18  # Each is accepted with a probability of at least 0.7.
# A count whose mean is below this is found by inverting its distribution function, up to `_MAX_INVERTED_COUNT`.
_MIN_REJECTION_MEAN = 10
_MAX_INVERTED_COUNT = 40


def _first_accepted(candidates: Tensor, is_accepted: Tensor, fallback: Tensor) -> Tensor:
    first = td.take_along_axis(candidates, td.argmax(is_accepted, axis=0, keepdims=True), axis=0)[0, ...]
    return td.where(td.any(is_accepted, axis=0), first, fallback)


def _log_of_gamma_draws(out: Output, concentration: Tensor) -> Tensor:
    """Use the method of Marsaglia and Tsang (2000). The logarithm keeps the tiny draws of a small concentration."""
    require_floating(out)
    alpha = concentration.astype(float64)
    shape, is_small = (_GAMMA_ATTEMPTS, *alpha.shape), alpha < 1
    d = td.where(is_small, alpha + 1, alpha) - 1 / 3
    normal = draw_normal(out, shape, float64)
    log_cube = 3 * td.log1p(normal / td.sqrt(9 * d))  # It is NaN for an attempt that must be rejected.
    is_accepted = -draw_exponential(out, shape) < normal * normal / 2 + d * (log_cube - td.expm1(log_cube))

    logarithm = td.log(d) + _first_accepted(log_cube, is_accepted, td.zeros_like(d))
    return td.where(is_small, logarithm - draw_exponential(out, alpha.shape) / alpha, logarithm)


@lowers("_standard_gamma")
def _standard_gamma(out: Output, concentration: Tensor, generator: Any = None) -> Tensor:
    draws = td.exp(_log_of_gamma_draws(out, concentration))
    return td.maximum(draws, float(dtypes.finfo(out.dtype).smallest_normal)).astype(out.dtype)


@lowers("_sample_dirichlet")
def _dirichlet(out: Output, concentration: Tensor, generator: Any = None) -> Tensor:
    """As in PyTorch, no share is exactly 0 or 1, so that its logarithm and that of its complement are finite."""
    shares, limits = td.softmax(_log_of_gamma_draws(out, concentration), axis=-1), dtypes.finfo(out.dtype)
    return td.clip(shares, float(limits.smallest_normal), 1 - float(limits.epsneg)).astype(out.dtype)


def _by_inversion(out: Output, chance_of_zero: Tensor, ratio: Callable[[Tensor], Tensor]) -> Tensor:
    """Draw a small count. `ratio(k)` is the probability of `k` divided by that of `k - 1`."""
    counts = td.arange(_MAX_INVERTED_COUNT, dtype=float64, device=out.device)[:, *[None] * chance_of_zero.ndim]
    totals = td.cumsum(td.cumprod(td.where(counts > 0, ratio(counts), chance_of_zero), 0), 0)
    return td.sum(totals <= draw(out, chance_of_zero.shape, float64), axis=0)


def _by_transformed_rejection(
    out: Output, a: Tensor, b: Tensor, center: Tensor, log_bound: Callable[[Tensor], Tensor]
) -> Tensor:
    """Draw a large count by the method of Hörmann (1993), whose papers give `a`, `b` and `center` for each law.

    `log_bound(k)` is the logarithm of the probability of `k`, relative to the height of the hat function.
    """
    shape = (_COUNT_ATTEMPTS, *center.shape)
    u = draw(out, shape, float64) - 0.5
    margin = 0.5 - abs(u)
    k = td.floor((2 * a / margin + b) * u + center)
    is_accepted = (k >= 0) & (-draw_exponential(out, shape) - td.log(a / (margin * margin) + b) <= log_bound(k))
    return _first_accepted(k, is_accepted, td.floor(center))


@lowers("poisson")
def _poisson(out: Output, rate: Tensor, generator: Any = None) -> Tensor:
    require_floating(out)
    rate = checked(rate, rate >= 0, "a rate is {}; use 0 or more", values=rate).astype(float64)
    b = 0.931 + 2.53 * td.sqrt(rate)

    def log_bound(k: Tensor) -> Tensor:
        return k * td.log(rate) - rate - positive_lgamma(out, k + 1) - td.log(1.1239 + 1.1328 / (b - 3.4))

    small = _by_inversion(out, td.exp(-rate), lambda k: rate / k)
    large = _by_transformed_rejection(out, 0.02483 * b - 0.059, b, rate + 0.43, log_bound)
    return td.where(rate < _MIN_REJECTION_MEAN, small, large).astype(out.dtype)


@lowers("binomial")
def _binomial(out: Output, count: Tensor, prob: Tensor, generator: Any = None) -> Tensor:
    """Count the rarer of the two outcomes."""
    require_floating(out)
    count, prob = td.broadcast_arrays(td.maximum(count.astype(float64), 0), td.clip(prob.astype(float64), 0, 1))
    p = td.minimum(prob, 1 - prob)
    odds, spread, mode = p / (1 - p), td.sqrt(count * p * (1 - p)), td.floor((count + 1) * p)
    b = 1.15 + 2.53 * spread

    def log_weight(k: Tensor) -> Tensor:
        return k * td.log(odds) - positive_lgamma(out, k + 1) - positive_lgamma(out, count - k + 1)

    def log_bound(k: Tensor) -> Tensor:
        return td.where(k <= count, log_weight(k) - log_weight(mode) - td.log((2.83 + 5.1 / b) * spread), -math.inf)

    small = _by_inversion(out, td.exp(count * td.log1p(-p)), lambda k: odds * td.maximum(count - k + 1, 0) / k)
    large = _by_transformed_rejection(out, 0.0248 * b + 0.01 * p - 0.0873, b, count * p + 0.5, log_bound)
    rarer = td.where(count * p < _MIN_REJECTION_MEAN, td.minimum(small, count), large)
    return td.where(prob > 0.5, count - rarer, rarer).astype(out.dtype)
