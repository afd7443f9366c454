"""Kernels of the matrix product and the factorizations.

The standard does not say how a factorization fails, so these kernels handle both an exception and NaN results.
"""

import math
from contextlib import nullcontext
from typing import Any

from tensord.spec import dtypes
from tensord.spec.errors import LinAlgError
from tensord.spec.ops import OPS
from tensord.spec.tensor import TensorType
from tensord_service.dispatch import hooks
from tensord_service.kernels.accumulation import accurate_matmul
from tensord_service.kernels.namespace import Function, Namespace, Native

_TAYLOR_TERMS = 18  # The next term of the exponential of 1 is below the precision of float64.
_DIVERGED = "it did not converge"
_FAILURES = {
    "cholesky": "a matrix is not positive definite",
    **dict.fromkeys(("inv", "solve"), "a matrix is singular"),
    **dict.fromkeys(("svd", "svdvals", "eig", "eigvals", "eigh", "eigvalsh"), _DIVERGED),
}


def _are_finite(ns: Namespace, *arrays: Native) -> bool:
    return all(ns.xp.all(ns.xp.isfinite(x)) for x in arrays)


def _factorization(name: str) -> Function:
    """Return the kernel that calls the library's `linalg` function `name`, and raises `LinAlgError` if that fails."""
    tensors, is_iterative = OPS[f"linalg.{name}"].tensor_parameters, _FAILURES.get(name) is _DIVERGED

    def function(ns: Namespace, result: TensorType, **arguments: Any) -> Any:
        dtype = dtypes.to_inexact(ns.dtype_of(arguments["x"])) if "x" in arguments else result.dtype
        operands = [ns.widen(ns.cast(arguments.pop(parameter), dtype)) for parameter in tensors]
        if is_iterative and not _are_finite(ns, *operands):
            raise LinAlgError("x holds NaN or infinity")  # LAPACK may never return on such input.
        try:
            with ns.raising_linalg_errors() if name in _FAILURES else nullcontext():
                output = getattr(ns.xp.linalg, name)(*operands, **arguments)
        except Exception as error:
            if name in _FAILURES and "LinAlgError" in type(error).__name__:
                raise LinAlgError(_FAILURES[name]) from None
            raise
        results = tuple(output) if isinstance(output, tuple) else (output,)
        may_have_failed = name in _FAILURES and not ns.raises_on_failure
        if may_have_failed and not _are_finite(ns, *results) and _are_finite(ns, *operands):
            raise LinAlgError(_FAILURES[name])
        return results

    return function


def _matmul(ns: Namespace, result: TensorType, x1: Native, x2: Native) -> Native:
    a, b = ns.to_sum_dtype(x1, result.dtype), ns.to_sum_dtype(x2, result.dtype)
    return accurate_matmul(ns.xp, a, b, result.shape) if dtypes.is_inexact(result.dtype) else ns.xp.matmul(a, b)


def _diagonal(ns: Namespace, result: TensorType, x: Native, offset: int) -> Native:
    """Take the diagonal as a strided slice, so that the library needs no `linalg` extension."""
    if not result.size:
        return ns.zeros(result.shape, result.dtype)
    *batch, rows, columns = x.shape
    first, step = offset if offset >= 0 else -offset * columns, columns + 1
    return ns.xp.reshape(x, (*batch, rows * columns))[..., first : first + step * (result.shape[-1] - 1) + 1 : step]


def _cholesky(ns: Namespace, result: TensorType, x: Native, upper: bool) -> Native:
    """Factorize using only the lower triangle of `x`, even when the upper factor is asked for."""
    [lower] = _factorization("cholesky")(ns, result, x=x)
    lower = ns.xp.conj(lower) if upper and result.dtype in dtypes.COMPLEXES else lower
    return ns.xp.matrix_transpose(lower) if upper else lower


def _matrix_exp(ns: Namespace, result: TensorType, x: Native) -> Native:
    """Halve each matrix until its norm is at most 1, sum the Taylor series, and square the sum as many times."""
    if not result.size:
        return ns.zeros(result.shape, result.dtype)
    xp = ns.xp
    x, dtype = ns.prepare_accumulation(x, result.dtype)
    x = ns.cast(x, dtype)
    norms = xp.max(xp.sum(xp.abs(x), axis=-2, keepdims=True), axis=-1, keepdims=True)
    is_finite = xp.isfinite(norms)
    halvings = xp.ceil(xp.log2(xp.where(is_finite & (norms > 1), norms, 1)))
    x = xp.where(is_finite, x, 0) * 2**-halvings

    # The identity is added last. Otherwise it would round away the small elements of a matrix that also has large ones.
    excess = x / _TAYLOR_TERMS
    for n in range(_TAYLOR_TERMS - 1, 0, -1):
        excess = (x + x @ excess) / n
    positions = ns.arange(x.shape[-1])
    is_diagonal = positions[:, None] == positions
    ones = xp.broadcast_to(ns.cast(is_diagonal, dtype), x.shape)
    for count in range(int(xp.max(halvings))):
        hooks.request.get().check()  # The number of squarings depends on the data, so the plan cannot know it.
        # An element that decays would cancel against its 1, so it takes that 1 back once it is far from it.
        moved = xp.where(xp.abs(excess) > 0.5, ones, 0)
        excess, ones = excess + moved, ones - moved
        weights = xp.sum(ones, axis=-1, keepdims=True) + xp.sum(ones, axis=-2, keepdims=True)
        excess = xp.where(halvings > count, excess @ excess + weights * excess, excess)
    return xp.where(is_finite, excess + ones, math.nan)


FUNCTIONS: dict[str, Function] = {
    **{f"linalg.{name}": _factorization(name) for name in (*_FAILURES, "det", "slogdet", "qr")},
    "matmul": _matmul,
    "linalg.cholesky": _cholesky,
    "linalg.matrix_exp": _matrix_exp,
    "linalg.diagonal": _diagonal,
}
