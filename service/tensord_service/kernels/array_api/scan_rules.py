"""How each scan combines the rows of an array of shape [outer, n, inner].

In every function, `starts` is either None or a mask that is true where a segment begins.
"""

import math
from collections.abc import Callable

from tensord.spec import dtypes
from tensord_service.kernels.array_api.prefixes import State, prefixes
from tensord_service.kernels.namespace import Namespace, Native


def extreme_rows(ns: Namespace, x: Native, starts: Native, *, is_min: bool) -> Native:
    """Return the row index of each running extreme. There is no seed value, so a leading infinity keeps its index."""
    xp = ns.xp

    def rule(earlier: State, later: State) -> State:
        a, b = earlier[0], later[0]
        wins = (b <= a if is_min else b >= a) | (b != b)
        return [xp.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    rows = xp.broadcast_to(xp.reshape(ns.arange(x.shape[1]), (1, x.shape[1], 1)), x.shape)
    return prefixes(ns, rule, [ns.widen(x), rows], starts)[1]


def sums(ns: Namespace, x: Native, starts: Native) -> Native:
    if starts is None:
        totals = ns.xp.cumulative_sum(x, axis=1)
    else:
        [totals] = prefixes(ns, lambda a, b: [ns.xp.add(a[0], b[0])], [x], starts)
    return totals + 0 if ns.dtype_of(x) in dtypes.FLOATS else totals  # A sum starts from 0.0, so it is never -0.0.


def _products(ns: Namespace, x: Native, starts: Native) -> Native:
    xp, is_integer = ns.xp, ns.dtype_of(x) == dtypes.int64
    if starts is None:
        products = xp.cumulative_prod(x, axis=1)
        if is_integer or xp.all(xp.isfinite(products) & (products != 0)):
            return products
    if is_integer:
        return prefixes(ns, lambda a, b: [a[0] * b[0]], [x], starts)[0]

    # A partial product can overflow where no running product does, so the exponents are tracked separately.
    def normalize(fraction: Native, exponent: Native) -> State:
        shift = xp.floor(xp.log2(xp.abs(fraction)))
        shift = xp.where(xp.isfinite(shift), shift, 0.0)
        return [_ldexp(ns, fraction, -shift), exponent + shift]

    return _ldexp(ns, *prefixes(ns, lambda a, b: normalize(a[0] * b[0], a[1] + b[1]), normalize(x, 0.0), starts))


def _ldexp(ns: Namespace, x: Native, exponent: Native) -> Native:
    """Compute `x * 2**exponent` in two steps, because the power itself may be outside the range of float64."""
    exponent = ns.xp.clip(exponent, -2046.0, 2046.0)
    half = ns.xp.floor(exponent / 2)
    return ns.xp.where(exponent == 0, x, x * 2.0**half * 2.0 ** (exponent - half))


def _log_sums(ns: Namespace, x: Native, starts: Native) -> Native:
    xp = ns.xp

    def complex_rule(earlier: State, later: State) -> State:
        [a], [b] = earlier, later
        is_ascending = xp.real(a) <= xp.real(b)
        low, high = xp.where(is_ascending, a, b), xp.where(is_ascending, b, a)
        # The `where` also covers equal infinities, whose difference is NaN.
        difference = xp.where(xp.real(low) == xp.real(high), 0.0, xp.real(low) - xp.real(high))
        angle = xp.imag(low) - xp.imag(high)
        real, imag = xp.exp(difference) * xp.cos(angle), xp.exp(difference) * xp.sin(angle)
        log_magnitude = xp.where(
            difference < -1, xp.log1p(real * (2 + real) + imag * imag) / 2, xp.log(xp.hypot(1 + real, imag))
        )
        step = ns.cast(log_magnitude, dtypes.complex128) + ns.cast(xp.atan2(imag, 1 + real), dtypes.complex128) * 1j
        total = xp.where(xp.real(low) == -math.inf, high, xp.add(high, step))
        return [xp.where(xp.isnan(a) | xp.isnan(b), ns.cast(complex(math.nan, math.nan), dtypes.complex128), total)]

    is_complex = ns.dtype_of(x) in dtypes.COMPLEXES
    return prefixes(ns, complex_rule if is_complex else lambda a, b: [xp.logaddexp(a[0], b[0])], [x], starts)[0]


FOLDS: dict[str, Callable[[Namespace, Native, Native], Native]] = {
    "cumsum": sums,
    "cumprod": _products,
    "logcumsumexp": _log_sums,
}
