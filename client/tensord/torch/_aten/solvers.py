"""Lowerings of the LU and Cholesky decompositions, and of the determinants, inverses and solutions that they give.

As in LAPACK, pivots count from 1, and `info` is 0 or the position, counted from 1, at which a factorization failed.
"""

import tensord as td
from tensord.spec import dtypes
from tensord.spec.errors import MissingKernelError
from tensord.spec.ops.linalg import LU, diagonal, lu_factor, partial_cholesky, solve_triangular
from tensord.spec.sizes import Size, broadcast, size_min, statically_equal
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import checked
from tensord.torch._aten.operands import adjoint, identity, require_full_precision
from tensord.torch._aten.table import Output, lowers


@lowers("_linalg_check_errors")
def _check_errors(out: Output, info: Tensor, api_name: str, *, is_matrix: bool = False) -> None:
    if "cholesky" in api_name:
        cause = "the input is not positive-definite (the leading minor of order {} is not positive-definite)"
    else:
        cause = "the input matrix is singular (the diagonal element {} of its factor is zero)"
    out.context.keep(checked(info, info == 0, f"{api_name}: {cause}", "linalg_failed", info))


def _reported(out: Output, info: Tensor, check_errors: bool) -> Tensor:
    if check_errors:
        _check_errors(out, info, out.op._opname)
    return info


def _factorize(x: Tensor, pivot: bool = True) -> LU:
    if not pivot:
        raise MissingKernelError("tensord lacks an LU decomposition without pivoting; use pivot=True")
    return lu_factor(require_full_precision(x))


def _first_zero_pivot(lu: LU) -> Tensor:
    is_zero = diagonal(lu.factors) == 0
    return td.argmax(td.pad(is_zero, [*[(0, 0)] * (is_zero.ndim - 1), (1, 0)]), axis=-1)


@lowers("linalg_lu_factor_ex")
def _lu_factor_ex(out: Output, x: Tensor, *, pivot: bool = True, check_errors: bool = False) -> list[Tensor]:
    lu = _factorize(x, pivot)
    return [lu.factors, lu.pivots + 1, _reported(out, _first_zero_pivot(lu), check_errors)]


def _row_order(pivots: Tensor, rows: Size) -> Tensor:
    """Return the order into which the pivots' swaps put the rows. The swaps are composed in pairs, in a few steps."""
    pivots = checked(pivots, (pivots >= 1) & (pivots <= rows), "pivot {} is not a row's number", values=pivots)
    positions = td.arange(rows, device=pivots.device)
    if statically_equal(pivots.shape[-1], 0):
        return td.broadcast_to(positions, (*pivots.shape[:-1], rows))

    steps, targets = positions[: pivots.shape[-1], None], pivots[..., None].astype(dtypes.int64) - 1
    orders = td.where(positions == steps, targets, td.where(positions == targets, steps, positions))
    while (count := orders.shape[-2]) > 1:
        pairs = td.take_along_axis(orders[..., : count - 1 : 2, :], orders[..., 1::2, :])
        orders = td.concat([pairs, orders[..., count - count % 2 :, :]], axis=-2)
    return orders[..., 0, :]


def _permutation_matrix(order: Tensor) -> Tensor:
    return td.arange(order.shape[-1], device=order.device)[:, None] == order[..., None, :]


def _triangles(factors: Tensor) -> list[Tensor]:
    rows, count = factors.shape[-2], size_min(*factors.shape[-2:])
    ones = td.eye(rows, count, dtype=factors.dtype, device=factors.device)
    return [td.tril(factors[..., :count], k=-1) + ones, td.triu(factors[..., :count, :])]


@lowers("linalg_lu")
def _lu(out: Output, x: Tensor, *, pivot: bool = True) -> list[Tensor]:
    lu = _factorize(x, pivot)
    return [_permutation_matrix(lu.order), *_triangles(lu.factors)]


@lowers("lu_unpack")
def _lu_unpack(
    out: Output, factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> list[Tensor]:
    nothing = td.zeros(0, device=out.device)
    permutation = _permutation_matrix(_row_order(pivots, factors.shape[-2])) if unpack_pivots else nothing
    return [permutation, *(_triangles(factors) if unpack_data else [nothing, nothing])]


def _reorder_rows(x: Tensor, order: Tensor) -> Tensor:
    shape = (*broadcast(x.shape[:-2], order.shape[:-1]), *x.shape[-2:])
    return td.take_along_axis(td.broadcast_to(x, shape), td.broadcast_to(order[..., None], shape), axis=-2)


def _substitute(factors: Tensor, order: Tensor, b: Tensor, *, left: bool = True, is_adjoint: bool = False) -> Tensor:
    """Solve `A @ x = b`, or `x @ A = b`, where `A` is the matrix with this LU decomposition, or its adjoint."""
    if not left:
        return adjoint(_substitute(factors, order, adjoint(b), is_adjoint=not is_adjoint))
    if is_adjoint:
        factors = adjoint(factors)
        x = solve_triangular(factors, solve_triangular(factors, b), upper=True, unit_diagonal=True)
        return _reorder_rows(x, td.argsort(order))
    return solve_triangular(factors, solve_triangular(factors, _reorder_rows(b, order), unit_diagonal=True), upper=True)


@lowers("linalg_lu_solve")
def _lu_solve(
    out: Output, factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    return _substitute(factors, _row_order(pivots, factors.shape[-2]), b, left=left, is_adjoint=adjoint)


@lowers("_linalg_solve_ex")
def _solve(out: Output, a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> list[Tensor]:
    lu, is_vector = _factorize(a), b.ndim == 1 or b.shape == a.shape[:-1]
    x = _substitute(lu.factors, lu.order, b[..., None] if is_vector else b, left=left)
    info = _reported(out, _first_zero_pivot(lu), check_errors)
    return [x[..., 0] if is_vector else x, lu.factors, lu.pivots + 1, info]


@lowers("linalg_inv_ex")
def _inv(out: Output, x: Tensor, *, check_errors: bool = False) -> list[Tensor]:
    lu = _factorize(x)
    return [_substitute(lu.factors, lu.order, identity(x)), _reported(out, _first_zero_pivot(lu), check_errors)]


def _signed_pivots(out: Output, x: Tensor) -> tuple[Tensor, LU]:
    """Return numbers whose product is the determinant, and the decomposition that the backward pass expects.

    That is the decomposition of the transpose if the matrix is real and contiguous.
    """
    lu = _factorize(x.mT if out.arguments[0].is_contiguous() and x.dtype in dtypes.FLOATS else x)
    values = diagonal(lu.factors)
    return td.where(lu.pivots == td.arange(x.shape[-1], device=x.device), values, -values), lu


@lowers("_linalg_det")
def _det(out: Output, x: Tensor) -> list[Tensor]:
    values, lu = _signed_pivots(out, x)
    return [td.prod(values, axis=-1), lu.factors, lu.pivots + 1]


@lowers("_linalg_slogdet")
def _slogdet(out: Output, x: Tensor) -> list[Tensor]:
    values, lu = _signed_pivots(out, x)
    signs = td.sign(values) if x.dtype in dtypes.COMPLEXES else td.where(td.isnan(values), 0, td.sign(values))
    return [td.prod(signs, axis=-1), td.log(abs(values)).sum(-1), lu.factors, lu.pivots + 1]


@lowers("linalg_solve_triangular")
def _solve_triangular(
    out: Output, a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    require_full_precision(a)
    if left:
        return solve_triangular(a, b, upper=upper, unit_diagonal=unitriangular)
    return solve_triangular(a.mT, b.mT, upper=not upper, unit_diagonal=unitriangular).mT


@lowers("triangular_solve")
def _triangular_solve(
    out: Output, b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> list[Tensor]:
    x = _solve_triangular(out, a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return [x, td.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))]


@lowers("linalg_cholesky_ex")
def _cholesky_ex(out: Output, x: Tensor, *, upper: bool = False, check_errors: bool = False) -> list[Tensor]:
    factor, info = partial_cholesky(require_full_precision(x.mT if upper else x))
    return [factor.mT if upper else factor, _reported(out, info, check_errors)]


@lowers("cholesky")
def _cholesky(out: Output, x: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_ex(out, x, upper=upper, check_errors=True)[0]


@lowers("cholesky_solve _cholesky_solve_helper")
def _cholesky_solve(out: Output, b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = require_full_precision(adjoint(factor) if upper else factor)
    return solve_triangular(adjoint(lower), solve_triangular(lower, b), upper=True)


@lowers("cholesky_inverse")
def _cholesky_inverse(out: Output, factor: Tensor, upper: bool = False) -> Tensor:
    message = "cholesky_inverse: the factor has a zero on its diagonal, so the matrix has no inverse"
    factor = checked(factor, diagonal(factor) != 0, message, "linalg_failed")
    return _cholesky_solve(out, identity(factor), factor, upper)
