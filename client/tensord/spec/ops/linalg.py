"""The linear algebra functions of the Array API standard.

The last two dims of a tensor are a matrix, and any dims before them are a batch. Factorizations and norms of integers
give float64.
"""

import math
from typing import Literal, NamedTuple

from tensord.spec import dtypes
from tensord.spec.dtypes import DType, complex_of, real_of, to_inexact
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops import creation, elementwise, gradients, joining, masks, reductions, views
from tensord.spec.ops.definition import MATRIX, SQUARE, VECTOR, Tag, composite, primitive
from tensord.spec.promotion import promote
from tensord.spec.sizes import (
    Size,
    as_float,
    broadcast,
    check_kernel_rank,
    require,
    size_max,
    size_min,
    statically_equal,
)
from tensord.spec.tensor import Axes, Tensor, TensorType

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matrix_norm", "matrix_power",
    "matrix_rank", "outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals", "trace", "vector_norm",
]  # fmt: skip


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class LU(NamedTuple):
    factors: Tensor
    pivots: Tensor
    order: Tensor


class PartialCholesky(NamedTuple):
    factor: Tensor
    info: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _square_size(x: Tensor, name: str = "x") -> Size:
    rows, columns = views.matrix_shape(x, name)
    require(rows == columns, lambda: f"{name} has shape {x.shape}, but must be square")
    return rows


def _batched(x: Tensor, *shape: Size, dtype: DType | None = None) -> TensorType:
    """Return the type of a result that has this shape for each matrix of `x`."""
    return TensorType((*check_kernel_rank(x.shape)[:-2], *shape), to_inexact(x.dtype) if dtype is None else dtype)


def _batched_real(x: Tensor, *shape: Size) -> TensorType:
    return _batched(x, *shape, dtype=real_of(to_inexact(x.dtype)))


def _square(x: Tensor, **settings: object) -> tuple[TensorType]:
    return (_batched(x, _square_size(x), _square_size(x)),)


@primitive(_square, Tag.FACTORIZATION, x=SQUARE)
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """Return the lower triangular Cholesky factor of each Hermitian positive definite matrix.

    With `upper=True`, the upper triangular factor is returned instead.
    """


@primitive(_square, Tag.FACTORIZATION, x=SQUARE)
def inv(x: Tensor, /) -> Tensor:
    """Return the inverse of each square matrix. A singular matrix is an error."""


def _slogdet(x: Tensor) -> tuple[TensorType, TensorType]:
    _square_size(x)
    return _batched(x), _batched_real(x)


@primitive(lambda x: _slogdet(x)[:1], Tag.FACTORIZATION, x=SQUARE)
def det(x: Tensor, /) -> Tensor:
    """Return the determinant of each square matrix."""


@primitive(_slogdet, Tag.FACTORIZATION, x=SQUARE)
def slogdet(x: Tensor, /) -> Slogdet:
    """Return the sign of each square matrix's determinant, and the natural logarithm of its absolute value."""


def _solve(x1: Tensor, x2: Tensor) -> tuple[TensorType]:
    size, right = _square_size(x1, "x1"), x2.shape[-2:]
    require(bool(right) and right[0] == size, lambda: f"x2 has shape {x2.shape}, but needs {size} rows")
    return (TensorType((*broadcast(x1.shape[:-2], x2.shape[:-2]), *right), to_inexact(promote(x1.dtype, x2.dtype))),)


@primitive(_solve, Tag.FACTORIZATION, x1=SQUARE, x2=[1.0, 2.0])
def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the solution `y` of `x1 @ y == x2`. A singular `x1` is an error.

    `x2` is either a single vector or a batch of matrices.
    """


def _lu_factor(x: Tensor) -> tuple[TensorType, ...]:
    rows, columns = views.matrix_shape(x)
    return _batched(x, rows, columns), *[_batched(x, n, dtype=dtypes.int64) for n in (size_min(rows, columns), rows)]


@primitive(_lu_factor, Tag.FACTORIZATION, Tag.INTERNAL, x=SQUARE)
def lu_factor(x: Tensor, /) -> LU:
    """Return the LU decomposition of each matrix with partial pivoting. A singular matrix is not an error.

    `factors` has U, and below the diagonal L, whose own diagonal is 1. Step `i` swaps the rows `i` and `pivots[i]`, so
    that row `i` of `L @ U` is row `order[i]` of `x`.
    """


def _solve_triangular(x1: Tensor, x2: Tensor, upper: bool, unit_diagonal: bool) -> tuple[TensorType]:
    views.matrix_shape(x2, "x2")
    return _solve(x1, x2)


@primitive(_solve_triangular, Tag.FACTORIZATION, Tag.INTERNAL, x1=SQUARE, x2=MATRIX)
def solve_triangular(x1: Tensor, x2: Tensor, /, *, upper: bool = False, unit_diagonal: bool = False) -> Tensor:
    """Return the matrix `y` for which `x1 @ y == x2`, reading only the lower or the `upper` triangle of `x1`.

    With `unit_diagonal`, the diagonal is taken to be 1. A singular `x1` gives infinities or NaN, and not an error.
    """


@primitive(lambda x: (*_square(x), _batched(x, dtype=dtypes.int64)), Tag.FACTORIZATION, Tag.INTERNAL, x=SQUARE)
def partial_cholesky(x: Tensor, /) -> PartialCholesky:
    """Return the lower Cholesky factor of each matrix, and report a failure in `info` instead of raising an error.

    `info` is 0, or the size of the first leading minor that is not positive definite, where the factor ends.
    """


@primitive(_square, Tag.FACTORIZATION, Tag.INTERNAL, x=SQUARE)
def matrix_exp(x: Tensor, /) -> Tensor:
    """Return the exponential of each square matrix. It is all NaN for a matrix that holds NaN or infinity."""


def _eigh(x: Tensor) -> tuple[TensorType, TensorType]:
    return _batched_real(x, _square_size(x)), *_square(x)


@primitive(_eigh, Tag.FACTORIZATION, x=SQUARE)
def eigh(x: Tensor, /) -> Eigen:
    """Return the eigenvalues of each Hermitian matrix in ascending order, and its eigenvectors as columns.

    Only the lower triangle is read.
    """


@primitive(lambda x: _eigh(x)[:1], Tag.FACTORIZATION, x=SQUARE)
def eigvalsh(x: Tensor, /) -> Tensor:
    """Return the eigenvalues of each Hermitian matrix in ascending order. Only the lower triangle is read."""


def _eig(x: Tensor) -> tuple[TensorType, TensorType]:
    size, dtype = _square_size(x), complex_of(x.dtype)
    return _batched(x, size, dtype=dtype), _batched(x, size, size, dtype=dtype)


@primitive(_eig, Tag.FACTORIZATION, x=SQUARE)
def eig(x: Tensor, /) -> Eigen:
    """Return the eigenvalues of each square matrix, in no particular order, and its eigenvectors as columns.

    Both results are complex.
    """


@primitive(lambda x: _eig(x)[:1], Tag.FACTORIZATION, x=SQUARE)
def eigvals(x: Tensor, /) -> Tensor:
    """Return the eigenvalues of each square matrix, as complex numbers in no particular order."""


def _qr(x: Tensor, mode: str) -> tuple[TensorType, TensorType]:
    rows, columns = views.matrix_shape(x)
    inner = rows if mode == "complete" else size_min(rows, columns)
    return _batched(x, rows, inner), _batched(x, inner, columns)


@primitive(_qr, Tag.FACTORIZATION, x=MATRIX)
def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """Return the QR decomposition of each matrix: `Q` has orthonormal columns, and `R` is upper triangular.

    With `mode="complete"`, `Q` is square.
    """


def _svd(x: Tensor, full_matrices: bool = False) -> tuple[TensorType, ...]:
    rows, columns = views.matrix_shape(x)
    count = size_min(rows, columns)
    left, right = (rows, columns) if full_matrices else (count, count)
    return _batched(x, rows, left), _batched_real(x, count), _batched(x, right, columns)


@primitive(_svd, Tag.FACTORIZATION, x=MATRIX)
def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVD:
    """Return the singular value decomposition of each matrix, with the singular values `S` in descending order.

    With `full_matrices`, `U` and `Vh` are square.
    """


@primitive(lambda x: _svd(x)[1:2], Tag.FACTORIZATION, x=MATRIX)
def svdvals(x: Tensor, /) -> Tensor:
    """Return the singular values of each matrix in descending order."""


def _diagonal(x: Tensor, offset: int) -> tuple[TensorType]:
    rows, columns = views.matrix_shape(x)
    count = size_max(size_min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return (TensorType((*x.shape[:-2], count), x.dtype),)


@primitive(_diagonal, Tag.VIEW, x=MATRIX)
def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """Return a read-only view of each matrix's main diagonal, or of the diagonal that is `offset` above it."""


@composite(Tag.AUTOCAST_FLOAT32, x=SQUARE)
def trace(x: Tensor, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    """Return the sum of each matrix's main diagonal, or of the one `offset` above it. Dtypes are as in `sum`."""
    return reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


@composite(x1=[1, 2], x2=[3, 4, 5])
def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Return the outer product of two vectors: the matrix whose element `[i, j]` is `x1[i] * x2[j]`."""
    if (x1.ndim, x2.ndim) != (1, 1):
        raise InvalidArgumentError(f"it takes two vectors, not shapes {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


@composite(x1=[1, 0, 0], x2=[0, 1, 0])
def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """Return the cross product of the vectors of 3 elements along `axis`. The other dims are broadcast."""
    dtype = promote(x1.dtype, x2.dtype)
    a, b = (views.moveaxis(x, axis, -1).astype(dtype).astype(dtypes.compute_dtype(dtype)) for x in (x1, x2))
    require((a.shape[-1] == 3) & (b.shape[-1] == 3), lambda: f"axis {axis} must have size 3 in both operands")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return joining.stack(tuple(parts), axis=axis).astype(dtype)


@composite(x=SQUARE, n=3)
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """Return each square matrix raised to the integer power `n`. A negative `n` gives a power of the inverse."""
    size = _square_size(x)
    if n == 0:
        return views.broadcast_to(creation.eye(size, dtype=x.dtype, device=x.device), x.shape)
    dtype, x = to_inexact(x.dtype) if n < 0 else x.dtype, x.astype(dtypes.compute_dtype(x.dtype))
    result = x = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result.astype(dtype)


def _is_significant(x: Tensor, values: Tensor, rtol: Tensor | float | None) -> Tensor:
    if rtol is None:
        rtol = as_float(size_max(*views.matrix_shape(x))) * float(dtypes.finfo(values.dtype).eps)
    return values > values[..., :1] * (rtol[..., None] if isinstance(rtol, Tensor) else rtol)


@composite(x=MATRIX)
def matrix_rank(x: Tensor, /, *, rtol: Tensor | float | None = None) -> Tensor:
    """Return the rank of each matrix: the number of singular values that exceed `rtol` times the largest.

    `rtol` defaults to the dtype's machine epsilon times the length of the matrix's longer side.
    """
    return reductions.count_nonzero(_is_significant(x, svdvals(reductions.upcast(x)[0]), rtol), axis=-1)


@composite(x=MATRIX)
def pinv(x: Tensor, /, *, rtol: Tensor | float | None = None) -> Tensor:
    """Return the pseudo-inverse of each matrix. `rtol` decides which singular values count, as in `matrix_rank`."""
    x, dtype = reductions.upcast(x)
    u, values, vh = svd(x, full_matrices=False)
    inverted = elementwise.where(_is_significant(x, values, rtol), 1 / values, 0)
    return elementwise.conj((u * inverted[..., None, :]) @ vh).mT.astype(dtype)


@composite(Tag.REDUCTION, x=VECTOR)
def vector_norm(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """Return the vector norm of order `ord` over `axis`, which by default is all dims.

    Order 0 counts the nonzero elements, infinity gives the largest magnitude, and negative infinity the smallest.
    """
    x, dtype = reductions.upcast(x)
    if ord == 2:
        scale = reductions.normalizing_scale(x, axis)
        norm = elementwise.sqrt(reductions.squared_magnitude(x * scale).sum(axis, keepdims=keepdims))
        norm = norm / scale.reshape(norm.shape)
    elif ord == 0:
        norm = reductions.count_nonzero(x, axis=axis, keepdims=keepdims)
    elif math.isinf(ord):
        norm = (reductions.max if ord > 0 else reductions.min)(abs(x), axis=axis, keepdims=keepdims)
    else:
        norm = _power_norm(abs(x), axis, keepdims, ord)
    return norm.astype(real_of(dtype))


def _power_norm(magnitudes: Tensor, axis: Axes, keepdims: bool, ord: float) -> Tensor:
    """Return a p-norm. The magnitudes are first divided by the dominant one, to avoid overflow and underflow."""
    if ord == 1 or statically_equal(reductions.reduced_count(magnitudes.shape, axis), 0):
        return (magnitudes**ord).sum(axis, keepdims=keepdims) ** (1 / ord)
    dominant = (reductions.max if ord > 0 else reductions.min)(
        gradients.stop_gradient(magnitudes), axis=axis, keepdims=True
    )
    unit = masks.filled(elementwise.where((dominant > 0) & (dominant < math.inf), dominant, 1), 1)
    norm = ((magnitudes / unit) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)
    return norm * unit.reshape(norm.shape)


@composite(Tag.AUTOCAST_FLOAT32, x=MATRIX)
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro") -> Tensor:
    """Return a norm of each matrix. `ord` is `fro` (Frobenius), `nuc` (nuclear), or 1, 2 or infinity of either sign."""
    views.matrix_shape(x)
    x, dtype = reductions.upcast(x)
    if ord in ("fro", None):
        norm = vector_norm(x, axis=(-2, -1))
    elif isinstance(ord, str):
        norm = svdvals(x).sum(-1)
    elif ord is not None and abs(ord) in (1, 2, math.inf):
        sizes = svdvals(x) if abs(ord) == 2 else abs(x).sum(-2 if abs(ord) == 1 else -1)
        norm = sizes.max(-1) if ord > 0 else sizes.min(-1)
    else:
        raise InvalidArgumentError(f"ord is {ord}; use 'fro', 'nuc', or 1, 2 or infinity with either sign")
    return (norm[..., None, None] if keepdims else norm).astype(dtypes.real_of(dtype))
