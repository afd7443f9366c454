"""Kernels of Gaussian elimination that report no failure, which the standard lacks.

Each splits its matrix in half and recurses, so that nearly all of the work is in matrix products.
"""

from contextlib import suppress

from tensord.spec import dtypes
from tensord.spec.errors import LinAlgError
from tensord.spec.tensor import TensorType
from tensord_service.kernels.array_api import linalg
from tensord_service.kernels.namespace import Function, Namespace, Native


def _substitute(ns: Namespace, a: Native, b: Native, upper: bool, unit_diagonal: bool) -> Native:
    if a.shape[-1] <= 1:
        return b if unit_diagonal or not a.shape[-1] else b / a
    halves = slice(0, a.shape[-1] // 2), slice(a.shape[-1] // 2, a.shape[-1])
    first, second = reversed(halves) if upper else halves
    known = _substitute(ns, a[..., first, first], b[..., first, :], upper, unit_diagonal)
    rest = _substitute(
        ns, a[..., second, second], b[..., second, :] - a[..., second, first] @ known, upper, unit_diagonal
    )
    return ns.xp.concat((rest, known) if upper else (known, rest), axis=-2)


def _solve_triangular(
    ns: Namespace, result: TensorType, x1: Native, x2: Native, upper: bool, unit_diagonal: bool
) -> Native:
    a, b = (ns.widen(ns.cast(x, result.dtype)) for x in (x1, x2))
    solution = _substitute(ns, a, ns.xp.broadcast_to(b, result.shape), upper, unit_diagonal)
    return ns.xp.asarray(solution, copy=True) if a.shape[-1] <= 1 else solution


def _reorder_rows(ns: Namespace, x: Native, order: Native) -> Native:
    return ns.xp.take_along_axis(x, ns.xp.broadcast_to(order[..., None], x.shape), axis=x.ndim - 2)


def _eliminate_column(ns: Namespace, x: Native) -> tuple[Native, Native, Native]:
    """Use the pivot in the first column of a matrix that has only one column or only one row."""
    xp, column = ns.xp, x[..., 0]
    is_complex = ns.dtype_of(x) in dtypes.COMPLEXES
    sizes = xp.abs(xp.real(column)) + xp.abs(xp.imag(column)) if is_complex else xp.abs(column)  # as in LAPACK
    pivot, rows = ns.cast(xp.argmax(sizes, axis=-1, keepdims=True), dtypes.int64), ns.arange(x.shape[-2])
    order = xp.where(rows == 0, pivot, xp.where(rows == pivot, 0, rows))
    x = _reorder_rows(ns, x, order)
    top = x[..., :1, :]
    return xp.where((rows[:, None] == 0) | (top == 0), x, x / xp.where(top == 0, 1, top)), pivot, order


def _lu(ns: Namespace, x: Native) -> tuple[Native, Native, Native]:
    xp, half = ns.xp, min(x.shape[-2:]) // 2
    if not half:
        return _eliminate_column(ns, x)

    left, pivots, order = _lu(ns, x[..., :half])
    right = _reorder_rows(ns, x[..., half:], order)
    top = _substitute(ns, left[..., :half, :], right[..., :half, :], upper=False, unit_diagonal=True)
    corner, later_pivots, later_order = _lu(ns, right[..., half:, :] - left[..., half:, :] @ top)

    blocks = (left[..., :half, :], top), (_reorder_rows(ns, left[..., half:, :], later_order), corner)
    return (
        xp.concat([xp.concat(row, axis=-1) for row in blocks], axis=-2),
        xp.concat((pivots, later_pivots + half), axis=-1),
        xp.concat((order[..., :half], xp.take_along_axis(order, later_order + half, axis=order.ndim - 1)), axis=-1),
    )


def _lu_factor(ns: Namespace, result: TensorType, x: Native) -> tuple[Native, ...]:
    if result.size:
        return _lu(ns, ns.widen(ns.cast(x, result.dtype)))
    *batch, rows, columns = result.shape
    pivots = ns.zeros((*batch, min(rows, columns)), dtypes.int64)
    return ns.zeros(result.shape, result.dtype), pivots, ns.zeros((*batch, rows), dtypes.int64) + ns.arange(rows)


def _adjoint(ns: Namespace, x: Native) -> Native:
    return ns.xp.matrix_transpose(ns.xp.conj(x) if ns.dtype_of(x) in dtypes.COMPLEXES else x)


def _cholesky(ns: Namespace, x: Native) -> tuple[Native, Native]:
    xp, half = ns.xp, x.shape[-1] // 2
    if not half:
        diagonal = xp.real(x) if ns.dtype_of(x) in dtypes.COMPLEXES else x
        is_positive = diagonal > 0
        root = xp.where(is_positive, xp.sqrt(xp.abs(diagonal)), diagonal)
        return ns.cast(root, ns.dtype_of(x)), ns.cast(~is_positive[..., 0, 0], dtypes.int64)

    top, info = _cholesky(ns, x[..., :half, :half])
    side = _substitute(ns, top, _adjoint(ns, x[..., half:, :half]), upper=False, unit_diagonal=False)
    corner, later_info = _cholesky(ns, x[..., half:, half:] - _adjoint(ns, side) @ side)
    blocks = (top, xp.zeros_like(side)), (_adjoint(ns, side), corner)
    factor = xp.concat([xp.concat(row, axis=-1) for row in blocks], axis=-2)
    return factor, xp.where((info == 0) & (later_info > 0), later_info + half, info)


def _partial_cholesky(ns: Namespace, result: TensorType, x: Native) -> tuple[Native, Native]:
    """Try the library's factorization first, which is faster but does not say where it failed."""
    with suppress(LinAlgError):
        factor = linalg.FUNCTIONS["linalg.cholesky"](ns, result, x, upper=False)
        if not ns.xp.any(ns.xp.isnan(factor)):
            return factor, ns.zeros(result.shape[:-2], dtypes.int64)
    return _cholesky(ns, ns.widen(ns.cast(x, result.dtype)))


FUNCTIONS: dict[str, Function] = {
    "linalg.lu_factor": _lu_factor,
    "linalg.partial_cholesky": _partial_cholesky,
    "linalg.solve_triangular": _solve_triangular,
}
