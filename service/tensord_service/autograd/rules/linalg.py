"""Derivative rules for matrix products and factorizations.

As in PyTorch, a symmetric matrix's gradient is symmetric.
"""

import math
from typing import Any

from tensord.spec import dtypes
from tensord.spec.errors import MissingKernelError
from tensord.spec.ops import creation, indexing, joining, linalg, sorting
from tensord.spec.ops import elementwise as e
from tensord.spec.ops.creation import tril, triu
from tensord.spec.ops.linalg import inv, solve, solve_triangular
from tensord.spec.sizes import size_min, statically_equal
from tensord.spec.symbolic.guards import decide
from tensord.spec.tensor import Tensor
from tensord_service.autograd.rules.common import Rules, TensorInfo, in_float32, zeros
from tensord_service.autograd.rules.reductions import product_of_others


def _as_matrices(g: Tensor, left: int, right: int) -> Tensor:
    """Restore to a product's gradient the dims that `matmul` dropped, given the ranks of its two operands."""
    g = g[..., None] if right == 1 else g
    return g[..., None, :] if left == 1 else g


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _matmul_left(g: Tensor, like: TensorInfo, x2: Tensor) -> Tensor:
    gradient = _as_matrices(g, len(like.shape), x2.ndim) @ (x2[None] if x2.ndim == 1 else x2.mT)
    return gradient[..., 0, :] if len(like.shape) == 1 else gradient


def _matmul_right(g: Tensor, like: TensorInfo, x1: Tensor) -> Tensor:
    g, x1 = _as_matrices(g, x1.ndim, len(like.shape)), x1[None] if x1.ndim == 1 else x1
    gradient = _rows(x1).mT @ _rows(g) if len(like.shape) <= 2 else x1.mT @ g  # one product sums over the batch too
    return gradient[..., 0] if len(like.shape) == 1 else gradient


def _solve_right(g: Tensor, x1: Tensor, likes: dict[str, Any]) -> Tensor:
    return solve(x1.mT, g[..., None])[..., 0] if len(likes["x2"].shape) == 1 else solve(x1.mT, g)


def _solve_left(g: Tensor, x1: Tensor, out: Tensor, likes: dict[str, Any]) -> Tensor:
    right = _solve_right(g, x1, likes)
    return -right[..., None] * out[..., None, :] if len(likes["x2"].shape) == 1 else -right @ out.mT


def _require_real(x: Tensor) -> Tensor:
    if x.dtype in dtypes.COMPLEXES:
        raise MissingKernelError("there is no rule for a complex matrix")
    return x


def _identity(x: Tensor) -> Tensor:
    return creation.eye(x.shape[-1], dtype=dtypes.bool_, device=x.device)


def _diagonal_matrix(values: Tensor) -> Tensor:
    return e.where(_identity(values), values[..., None, :], 0)


def _differences(values: Tensor) -> Tensor:
    """Return the matrix of `values[j] - values[i]`, with ones on the diagonal."""
    return e.where(_identity(values), 1, values[..., None, :] - values[..., None])


def _det(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """Compute the cofactors from the inverse, or from the SVD if the matrix is singular.

    Both branches run on the whole batch, so each gets a well-conditioned placeholder for the matrices that it does not
    handle. A device may round a determinant away from 0 and still find no inverse, so the singular values are checked
    too.
    """
    placeholder = _diagonal_matrix(creation.arange(1, x.shape[-1] + 1, dtype=x.dtype, device=x.device))
    singular_values = linalg.svdvals(e.where(e.isfinite(_require_real(out))[..., None, None], x, placeholder))
    is_negligible = singular_values <= singular_values[..., :1] * (8 * float(dtypes.finfo(x.dtype).eps))
    is_singular = ((out == 0) | is_negligible.any(-1))[..., None, None]
    u, values, vh = linalg.svd(e.where(is_singular, x, placeholder))
    cofactors = linalg.det(u @ vh)[..., None, None] * (u * product_of_others(values)[..., None, :]) @ vh
    regular = out[..., None, None] * inv(e.where(is_singular, placeholder, x)).mT
    return g[..., None, None] * e.where(is_singular, cofactors, regular)


def _slogdet(gs: Any, x: Tensor) -> Any:
    x = _require_real(x)  # the sign of a real determinant has no gradient
    return None if gs[1] is None else gs[1][..., None, None] * inv(x).mT


def _cholesky(g: Tensor, out: Tensor, upper: bool) -> Tensor:
    g, lower = (g.mT, _require_real(out).mT) if upper else (g, _require_real(out))
    inner = tril(lower.mT @ g)
    return solve(lower.mT, solve(lower.mT, (inner + tril(inner, k=-1).mT) / 2).mT)


def _eigh(gs: Any, out: Any) -> Tensor:
    values, vectors = out[0], _require_real(out[1])
    inner = _diagonal_matrix(zeros(values) if gs[0] is None else gs[0])
    if gs[1] is not None:
        rotation = vectors.mT @ gs[1]
        inner = inner + (rotation - rotation.mT) / (2 * _differences(values))
    return vectors @ inner @ vectors.mT


def _eig(gs: Any, out: Any) -> Tensor:
    """Return the gradient for a loss that does not depend on the eigenvectors' phases, which are arbitrary."""
    values, vectors = out
    inner = _diagonal_matrix(zeros(values) if gs[0] is None else gs[0])
    if gs[1] is not None:
        rotation = vectors.mT @ gs[1]
        rotation = rotation - vectors.mT @ e.conj(vectors) * linalg.diagonal(rotation).real[..., None, :]
        inner = inner + e.where(_identity(values), 0, rotation / _differences(values))
    return solve(vectors.mT, inner @ vectors.mT)


def _outside_span(basis: Tensor, g: Tensor, count: int) -> Tensor:
    """Return the part of the gradient that rotates the first `count` columns of `basis` out of their span.

    Any further columns are taken to rotate with those, and not among themselves.
    """
    first, gfirst = basis[..., :count], g[..., :count]
    return gfirst - first @ (first.mT @ gfirst) - basis[..., count:] @ (g[..., count:].mT @ first)


def _svd(gs: Any, out: Any) -> Tensor:
    count = out[1].shape[-1]
    u, values, vh = _require_real(out[0])[..., :count], out[1], out[2][..., :count, :]
    by_column, inner = values[..., None, :], _diagonal_matrix(zeros(values) if gs[1] is None else gs[1])
    outside: Any = 0
    if gs[0] is not None:
        rotation = u.mT @ gs[0][..., :count]
        inner = inner + (rotation - rotation.mT) / _differences(values * values) * by_column
        if not statically_equal(u.shape[-2], count):
            outside = (_outside_span(out[0], gs[0], count) / by_column) @ vh
    if gs[2] is not None:
        rotation = vh @ gs[2][..., :count, :].mT
        inner = inner + by_column.mT * (rotation - rotation.mT) / _differences(values * values)
        if not statically_equal(vh.shape[-1], count):
            outside = u @ (_outside_span(out[2].mT, gs[2].mT, count) / by_column).mT
    gradient: Tensor = u @ inner @ vh + outside
    return gradient


def _qr(gs: Any, out: Any, x: Tensor, mode: str) -> Tensor:
    q, r, (rows, columns) = _require_real(out[0]), out[1], x.shape[-2:]
    if mode == "complete" and decide(rows > columns):
        raise MissingKernelError("the last columns of a complete Q are arbitrary, with no gradient; use mode reduced")
    gq, gr = (zeros(result) if g is None else g for g, result in zip(gs, out, strict=True))
    # Treat a wide matrix as a square one plus extra columns, which R expresses in the basis Q.
    count = size_min(rows, columns)
    gq = gq + x[..., count:] @ gr[..., count:].mT
    inner = triu(gr[..., :count] @ r[..., :count].mT - q.mT @ gq)
    square = solve(r[..., :count], (gq + q @ (inner + triu(inner, k=1).mT)).mT).mT
    return joining.concat((square, q @ gr[..., count:]), axis=-1)


def _pinv(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """Return the gradient at constant rank.

    Unlike the SVD's gradient, it is also valid where singular values repeat.
    """
    left, right = g.mT @ _require_real(out) @ out.mT, out.mT @ out @ g.mT
    return -out.mT @ g @ out.mT + left - x @ (out @ left) + right - right @ out @ x


def _triangular_right(g: Tensor, x1: Tensor, upper: bool, unit_diagonal: bool) -> Tensor:
    return solve_triangular(x1.mT, g, upper=not upper, unit_diagonal=unit_diagonal)


def _triangular_left(g: Tensor, x1: Tensor, out: Tensor, upper: bool, unit_diagonal: bool) -> Tensor:
    gradient = -_triangular_right(g, x1, upper, unit_diagonal) @ out.mT
    return triu(gradient, k=int(unit_diagonal)) if upper else tril(gradient, k=-int(unit_diagonal))


def _lu_factor(gs: Any, out: Any) -> Tensor:
    """Extend both factors with ones to square matrices, so that one formula serves every shape."""
    g, (factors, _, order) = gs[0], out
    rows, columns = factors.shape[-2:]
    resizing = creation.eye(columns, rows, dtype=factors.dtype, device=factors.device)
    extension = _diagonal_matrix(1 - resizing.sum(-1))
    lower, upper = tril(factors @ resizing, k=-1), triu(resizing @ factors) + extension

    inner = tril(g + lower.mT @ tril(g, k=-1), k=-1) + triu(triu(g) @ upper.mT)
    inner = solve_triangular(lower.mT, inner, upper=True, unit_diagonal=True)
    gradient = solve_triangular(upper, inner.mT, upper=True).mT
    return indexing.take_along_axis(gradient, sorting.argsort(order)[..., None], axis=-2)


def _matrix_exp(g: Tensor, x: Tensor) -> Tensor:
    """Take the derivative from a corner of the exponential of a block matrix."""
    size, rows = x.shape[-1], (joining.concat((x.mT, g), axis=-1), joining.concat((zeros(x), x.mT), axis=-1))
    return linalg.matrix_exp(joining.concat(rows, axis=-2))[..., :size, size:]


_FACTORIZATIONS: Rules = {
    "linalg.solve_triangular": {"x1": _triangular_left, "x2": _triangular_right},
    "linalg.lu_factor": {"x": _lu_factor},
    "linalg.partial_cholesky": {"x": lambda gs, out: _cholesky(gs[0], out[0], upper=False)},
    "linalg.matrix_exp": {"x": _matrix_exp},
    "linalg.solve": {"x1": _solve_left, "x2": _solve_right},
    "linalg.inv": {"x": lambda g, out: -out.mT @ g @ out.mT},
    "linalg.det": {"x": _det},
    "linalg.slogdet": {"x": _slogdet},
    "linalg.cholesky": {"x": _cholesky},
    "linalg.eigh": {"x": _eigh},
    "linalg.eigvalsh": {"x": lambda g, x: _eigh((g, None), linalg.eigh(x))},
    "linalg.eig": {"x": _eig},
    "linalg.eigvals": {"x": lambda g, x: _eig((g, None), linalg.eig(x))},
    "linalg.svd": {"x": _svd},
    "linalg.svdvals": {"x": lambda g, x: _svd((None, g, None), linalg.svd(x, full_matrices=False))},
    "linalg.qr": {"x": _qr},
    "linalg.pinv": {"x": _pinv, "rtol": lambda: None},
}
RULES: Rules = {
    "matmul": {"x1": _matmul_left, "x2": _matmul_right},
    **{name: {key: in_float32(function) for key, function in rule.items()} for name, rule in _FACTORIZATIONS.items()},
}
