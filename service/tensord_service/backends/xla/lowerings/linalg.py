"""Products, factorizations and Fourier transforms. Where a factorization fails, JAX gives NaN, and a check says so."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from jax import lax
from jax import numpy as jnp
from jax.scipy.linalg import solve_triangular

from tensord.spec import dtypes
from tensord.spec.errors import LinAlgError
from tensord_service.backends.xla.lowerings.casts import cast, working
from tensord_service.backends.xla.lowerings.reductions import double_sum
from tensord_service.backends.xla.lowerings.table import Lowering, Native, Site, from_array_api
from tensord_service.kernels.accumulation import accurate_matmul, is_dot_product


def _matmul(at: Site, x1: Native, x2: Native) -> Native:
    a, b = (working(cast(x, dtypes.int64 if at.dtype == dtypes.bool_ else at.dtype)) for x in (x1, x2))
    if not a.size:
        return jnp.zeros(at.shape, at.dtype)
    # Without its simplifier, XLA copies an operand just to move a dim of size 1.
    a, b = (x.reshape(x.shape[-2:]) if set(x.shape[:-2]) == {1} else x for x in (a, b))
    if not dtypes.is_inexact(at.dtype):
        return jnp.matmul(a, b).reshape(at.shape)
    if is_dot_product(a.shape, b.shape) and math.prod(at.shape) * a.shape[-1] <= a.size + b.size:
        # XLA's own dot product adds the terms one after another.
        terms = jnp.atleast_2d(a) * jnp.atleast_2d(b.mT if b.ndim > 1 else b)
        return double_sum(terms, [terms.ndim - 1], dtypes.to_double(at.dtype)).reshape(at.shape)
    return accurate_matmul(jnp, a, b, at.shape)


def _double(x: Native) -> Native:
    """As in NumPy, so that the same matrices are singular."""
    return cast(x, dtypes.complex128 if x.dtype in dtypes.COMPLEXES else dtypes.float64)


def _fail_if(at: Site, has_failed: Native, detail: str) -> None:
    at.check(partial(_refuse, detail), has_failed.any())


def _refuse(detail: str, has_failed: bool) -> None:
    if has_failed:
        raise LinAlgError(detail)


def _cholesky(at: Site, x: Native, upper: bool) -> Native:
    if not x.size:
        return x
    x = _double(x)
    factor = lax.linalg.cholesky(x.mT.conj() if upper else x, symmetrize_input=False)
    # A NaN in x spreads from its own place on. Only a failure reaches the first element from elsewhere.
    _fail_if(at, jnp.isnan(factor[..., 0, 0]) & ~jnp.isnan(x[..., 0, 0]), "a matrix is not positive definite")
    return factor.mT.conj() if upper else factor


def _pivots(lu: Native) -> Native:
    return jnp.diagonal(lu, axis1=-2, axis2=-1)


def _solved(at: Site, a: Native, b: Native) -> Native:
    """`b` is a matrix, with all the batch dims."""
    if not (a.size and b.size):
        return b
    lu, _, order = lax.linalg.lu(a)
    _fail_if(at, _pivots(lu) == 0, "a matrix is singular")
    lu, order = jnp.broadcast_to(lu, (*b.shape[:-1], b.shape[-2])), jnp.broadcast_to(order, b.shape[:-1])
    b = solve_triangular(lu, jnp.take_along_axis(b, order[..., None], -2), lower=True, unit_diagonal=True)
    return solve_triangular(lu, b, lower=False)


def _solve(at: Site, x1: Native, x2: Native) -> Native:
    a, b = (_double(cast(x, at.dtype)) for x in (x1, x2))
    b = jnp.broadcast_to(b, at.shape)
    return _solved(at, a, b[..., None])[..., 0] if x2.ndim == 1 else _solved(at, a, b)


def _inv(at: Site, x: Native) -> Native:
    x = _double(x)
    return _solved(at, x, jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape))


def _slogdet(at: Site, x: Native) -> tuple[Native, Native]:
    if not x.size:
        return jnp.ones(at.shape), jnp.zeros(at.shape)
    lu, swaps, _ = lax.linalg.lu(_double(x))
    pivots = _pivots(lu)
    signs = jnp.where(swaps == jnp.arange(x.shape[-1]), 1, -1) * jnp.sign(pivots)
    is_singular = (pivots == 0).any(-1)
    return jnp.where(is_singular, 0, signs.prod(-1)), jnp.where(is_singular, -jnp.inf, jnp.log(jnp.abs(pivots)).sum(-1))


def _det(at: Site, x: Native) -> Native:
    sign, logarithm = _slogdet(at, x)
    return sign * jnp.exp(logarithm)


def _iterating(function: Callable[..., Any]) -> Lowering:
    def trace(at: Site, x: Native, **settings: Any) -> Any:
        x = _double(x)
        is_finite = jnp.isfinite(x)
        _fail_if(at, ~is_finite, "x holds NaN or infinity")
        results = function(jnp.where(is_finite, x, 0), **settings)  # on those, LAPACK may never return
        _fail_if(at, jnp.isnan(results[0]), "it did not converge")
        return results

    return Lowering(trace, can_fail=lambda arguments: True)


def _eigh(x: Native) -> list[Native]:
    return [*lax.linalg.eigh(x, symmetrize_input=False)][::-1]


LOWERINGS = {
    "matmul": Lowering(_matmul),
    "linalg.cholesky": Lowering(_cholesky, can_fail=lambda arguments: True),
    "linalg.inv": Lowering(_inv, can_fail=lambda arguments: True),
    "linalg.solve": Lowering(_solve, can_fail=lambda arguments: True),
    "linalg.det": Lowering(_det),
    "linalg.slogdet": Lowering(_slogdet),
    "linalg.qr": Lowering(lambda at, x, mode: jnp.linalg.qr(_double(x), mode)),
    "linalg.eigh": _iterating(_eigh),
    "linalg.eigvalsh": _iterating(lambda x: _eigh(x)[:1]),
    "linalg.eig": _iterating(jnp.linalg.eig),
    "linalg.eigvals": _iterating(lambda x: [jnp.linalg.eigvals(x)]),
    "linalg.svd": _iterating(jnp.linalg.svd),
    "linalg.svdvals": _iterating(lambda x: [jnp.linalg.svdvals(x)]),
    **{f"fft.{name}": from_array_api(f"fft.{name}") for name in ("fft", "ifft", "rfft", "irfft")},
}
