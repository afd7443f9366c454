"""The standard's linear algebra. The last two dims are a matrix, and any before them a batch. Integers give float64."""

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


def _order(x: Tensor, name: str = "x") -> Size:
    rows, columns = views.matrix_shape(x, name)
    require(rows == columns, lambda: f"{name} has shape {x.shape}, but must be square")
    return rows


def _each(x: Tensor, *shape: Size, dtype: DType | None = None) -> TensorType:
    """A result of this shape for each matrix."""
    return TensorType((*check_kernel_rank(x.shape)[:-2], *shape), to_inexact(x.dtype) if dtype is None else dtype)


def _reals(x: Tensor, *shape: Size) -> TensorType:
    return _each(x, *shape, dtype=real_of(to_inexact(x.dtype)))


def _square(x: Tensor, **settings: object) -> tuple[TensorType]:
    return (_each(x, _order(x), _order(x)),)


@primitive(_square, Tag.FACTORIZATION, x=SQUARE)
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The lower, or upper, triangular factor of a Hermitian positive definite matrix."""


@primitive(_square, Tag.FACTORIZATION, x=SQUARE)
def inv(x: Tensor, /) -> Tensor:
    """The inverse. A singular matrix is an error."""


def _slogdet(x: Tensor) -> tuple[TensorType, TensorType]:
    _order(x)
    return _each(x), _reals(x)


@primitive(lambda x: _slogdet(x)[:1], Tag.FACTORIZATION, x=SQUARE)
def det(x: Tensor, /) -> Tensor:
    """The determinant."""


@primitive(_slogdet, Tag.FACTORIZATION, x=SQUARE)
def slogdet(x: Tensor, /) -> Slogdet:
    """The sign of the determinant, and the logarithm of its magnitude."""


def _solve(x1: Tensor, x2: Tensor) -> tuple[TensorType]:
    order, right = _order(x1, "x1"), x2.shape[-2:]
    require(bool(right) and right[0] == order, lambda: f"x2 has shape {x2.shape}, but needs {order} rows")
    return (TensorType((*broadcast(x1.shape[:-2], x2.shape[:-2]), *right), to_inexact(promote(x1.dtype, x2.dtype))),)


@primitive(_solve, Tag.FACTORIZATION, x1=SQUARE, x2=[1.0, 2.0])
def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The `y` for which `x1 @ y` is `x2`, which is one vector, or matrices. A singular `x1` is an error."""


def _eigh(x: Tensor) -> tuple[TensorType, TensorType]:
    return _reals(x, _order(x)), *_square(x)


@primitive(_eigh, Tag.FACTORIZATION, x=SQUARE)
def eigh(x: Tensor, /) -> Eigen:
    """The eigenvalues of a Hermitian matrix, ascending, and its eigenvectors as columns. Reads the lower triangle."""


@primitive(lambda x: _eigh(x)[:1], Tag.FACTORIZATION, x=SQUARE)
def eigvalsh(x: Tensor, /) -> Tensor:
    """The eigenvalues of a Hermitian matrix, ascending. It reads the lower triangle."""


def _eig(x: Tensor) -> tuple[TensorType, TensorType]:
    order, dtype = _order(x), complex_of(x.dtype)
    return _each(x, order, dtype=dtype), _each(x, order, order, dtype=dtype)


@primitive(_eig, Tag.FACTORIZATION, x=SQUARE)
def eig(x: Tensor, /) -> Eigen:
    """The eigenvalues, in no set order, and the eigenvectors as columns. Both are complex."""


@primitive(lambda x: _eig(x)[:1], Tag.FACTORIZATION, x=SQUARE)
def eigvals(x: Tensor, /) -> Tensor:
    """The eigenvalues, complex and in no set order."""


def _qr(x: Tensor, mode: str) -> tuple[TensorType, TensorType]:
    rows, columns = views.matrix_shape(x)
    inner = rows if mode == "complete" else size_min(rows, columns)
    return _each(x, rows, inner), _each(x, inner, columns)


@primitive(_qr, Tag.FACTORIZATION, x=MATRIX)
def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """`Q`, with orthonormal columns, and an upper triangular `R`, whose product is `x`."""


def _svd(x: Tensor, full_matrices: bool = False) -> tuple[TensorType, ...]:
    rows, columns = views.matrix_shape(x)
    count = size_min(rows, columns)
    left, right = (rows, columns) if full_matrices else (count, count)
    return _each(x, rows, left), _reals(x, count), _each(x, right, columns)


@primitive(_svd, Tag.FACTORIZATION, x=MATRIX)
def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVD:
    """The singular value decomposition. `S` descends."""


@primitive(lambda x: _svd(x)[1:2], Tag.FACTORIZATION, x=MATRIX)
def svdvals(x: Tensor, /) -> Tensor:
    """The singular values, descending."""


def _diagonal(x: Tensor, offset: int) -> tuple[TensorType]:
    rows, columns = views.matrix_shape(x)
    count = size_max(size_min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    return (TensorType((*x.shape[:-2], count), x.dtype),)


@primitive(_diagonal, Tag.VIEW, x=MATRIX)
def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """A view of the main diagonal, or of the one `offset` above it. It cannot be written to."""


@composite(Tag.AUTOCAST_FLOAT32, x=SQUARE)
def trace(x: Tensor, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    """The `sum` of a diagonal."""
    return reductions.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


@composite(x1=[1, 2], x2=[3, 4, 5])
def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The product of each element of one vector with each of another."""
    if (x1.ndim, x2.ndim) != (1, 1):
        raise InvalidArgumentError(f"it takes two vectors, not shapes {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


@composite(x1=[1, 0, 0], x2=[0, 1, 0])
def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of 3 elements along `axis`. The other dims broadcast."""
    dtype = promote(x1.dtype, x2.dtype)
    a, b = (views.moveaxis(x, axis, -1).astype(dtype).astype(dtypes.compute_dtype(dtype)) for x in (x1, x2))
    require((a.shape[-1] == 3) & (b.shape[-1] == 3), lambda: f"axis {axis} must have size 3 in both operands")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return joining.stack(tuple(parts), axis=axis).astype(dtype)


@composite(x=SQUARE, n=3)
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """A square matrix multiplied by itself `n` times. A negative `n` takes the inverse."""
    order = _order(x)
    if n == 0:
        return views.broadcast_to(creation.eye(order, dtype=x.dtype, device=x.device), x.shape)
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
    """How many singular values exceed `rtol` times the largest. The default is eps times the longer side."""
    return reductions.count_nonzero(_is_significant(x, svdvals(reductions.upcast(x)[0]), rtol), axis=-1)


@composite(x=MATRIX)
def pinv(x: Tensor, /, *, rtol: Tensor | float | None = None) -> Tensor:
    """The pseudo-inverse. Singular values count as zero as in `matrix_rank`."""
    x, dtype = reductions.upcast(x)
    u, values, vh = svd(x, full_matrices=False)
    inverted = elementwise.where(_is_significant(x, values, rtol), 1 / values, 0)
    return elementwise.conj((u * inverted[..., None, :]) @ vh).mT.astype(dtype)


@composite(Tag.REDUCTION, x=VECTOR)
def vector_norm(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The `ord`-norm over `axis`. 0 counts the nonzero elements; infinity takes the largest magnitude."""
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
    """Each line is divided by the magnitude that dominates it, so that no power overflows and not all underflow."""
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
    """A matrix norm: `fro`, `nuc`, or 1, 2 or infinity with either sign."""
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
