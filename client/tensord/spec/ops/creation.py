"""Ops that create tensors. The default `device` is the request's, or that of `x` for ops such as `zeros_like`."""

import math
from collections.abc import Sequence
from typing import Literal

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops import elementwise, views
from tensord.spec.ops.definition import MATRIX, VECTOR, Tag, composite, primitive
from tensord.spec.promotion import check_cast, check_scalar, common_dtype, promotion_type
from tensord.spec.sizes import Size, new_shape, require, require_broadcasts_to, size_max, statically_equal
from tensord.spec.tensor import Operand, Tensor, TensorType

__all__ = [
    "arange", "empty", "empty_like", "eye", "full", "full_like", "linspace", "meshgrid", "ones", "ones_like", "tril",
    "triu", "zeros", "zeros_like",
]  # fmt: skip


def _full(shape: Size | Sequence[Size], fill_value: Operand, dtype: DType | None, device: str) -> tuple[TensorType]:
    result = TensorType(new_shape(shape), common_dtype(promotion_type(fill_value)) if dtype is None else dtype)
    if isinstance(fill_value, Tensor):
        check_cast("fill_value", fill_value.dtype, result.dtype)
        require_broadcasts_to("fill_value", fill_value.shape, result.shape)
    else:
        check_scalar("fill_value", fill_value, result.dtype)
    return (result,)


@primitive(_full, Tag.FACTORY, shape=[2, 3], fill_value=7)
def full(
    shape: Size | Sequence[Size], fill_value: Operand, *, dtype: DType | None = None, device: str | None = None
) -> Tensor:
    """Return a tensor of this shape in which every element is `fill_value`."""


@composite(Tag.FACTORY, shape=[2, 3])
def zeros(shape: Size | Sequence[Size], *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Return a tensor of this shape filled with zeros. The default dtype is float64."""
    return full(shape, 0.0, dtype=dtype, device=device)


@composite(Tag.FACTORY, shape=[2, 3])
def ones(shape: Size | Sequence[Size], *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Return a tensor of this shape filled with ones. The default dtype is float64."""
    return full(shape, 1.0, dtype=dtype, device=device)


@composite(Tag.FACTORY, shape=[2, 3])
def empty(shape: Size | Sequence[Size], *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Return a tensor of this shape to write into. It holds zeros, since uninitialized memory could leak data."""
    return zeros(shape, dtype=dtype, device=device)


@composite(Tag.FACTORY, x=VECTOR, fill_value=7)
def full_like(x: Tensor, /, fill_value: Operand, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Return a tensor filled with `fill_value` that has the shape of `x`, and by default its dtype and device."""
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype, device=device or x.device)


@composite(Tag.FACTORY, x=VECTOR)
def zeros_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Return a tensor of zeros that has the shape of `x`, and by default its dtype and device."""
    return full_like(x, 0, dtype=dtype, device=device)


@composite(Tag.FACTORY, x=VECTOR)
def ones_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Return a tensor of ones that has the shape of `x`, and by default its dtype and device."""
    return full_like(x, 1, dtype=dtype, device=device)


@composite(Tag.FACTORY, x=VECTOR)
def empty_like(x: Tensor, /, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Return a tensor to write into, with the shape of `x`, and by default its dtype and device. It holds zeros."""
    return zeros_like(x, dtype=dtype, device=device)


def _arange(start: float, stop: float | None, step: float, dtype: DType | None, device: str) -> tuple[TensorType]:
    start, stop = (0, start) if stop is None else (start, stop)
    default_dtype = common_dtype(type(start), type(stop), type(step))
    is_integer = default_dtype == dtypes.int64
    if step == 0 or not (is_integer or all(map(math.isfinite, (start, stop, step, (stop - start) / step)))):
        raise InvalidArgumentError(f"there is no range from {start} to {stop} in steps of {step}")
    count = size_max(-((start - stop) // step) if is_integer else math.ceil((stop - start) / step), 0)  # type: ignore[arg-type]
    dtype = default_dtype if dtype is None else dtype
    if dtype == dtypes.bool_:
        raise DTypeError("dtype bool has no arithmetic; use an integer dtype")
    if not statically_equal(count, 0):
        check_scalar("start", start, dtype)
        check_scalar("the last element", start + (count - 1) * step, dtype)
    return (TensorType(new_shape(count), dtype),)


@primitive(_arange, Tag.FACTORY, start=0, stop=10, step=3)
def arange(
    start: Size | float,
    /,
    stop: Size | float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """Return the numbers from `start` up to but not including `stop`, in steps of `step`.

    If `stop` is omitted, the numbers run from 0 up to `start`.
    """


def _linspace(
    start: complex, stop: complex, num: int, dtype: DType | None, device: str, endpoint: bool
) -> tuple[TensorType]:
    default_dtype = common_dtype(float, type(start), type(stop))
    if dtype is not None:
        check_cast("start or stop", default_dtype, dtype)
        if not dtypes.is_inexact(dtype):
            raise DTypeError(f"dtype {NAMES[dtype]} cannot hold even steps; use a floating dtype, or arange")
    return (TensorType(new_shape(num), default_dtype if dtype is None else dtype),)


@primitive(_linspace, Tag.FACTORY, Tag.HOST_GENERATED, start=0, stop=1, num=5)
def linspace(
    start: complex,
    stop: complex,
    /,
    num: Size,
    *,
    dtype: DType | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """Return `num` evenly spaced numbers from `start` to `stop`. With `endpoint=False`, `stop` is left out."""


def _diagonals(rows: Size, columns: Size, k: int, device: str | None) -> tuple[Tensor, Tensor]:
    """Return the column in which diagonal `k` crosses each row, and the column indices. They broadcast to a matrix."""
    new_shape((rows, columns))
    if type(k) is int:  # No matrix is as large as 2^60, so clamping `k` does not change the result.
        k = max(min(k, 2**60), -(2**60))
    return arange(k, rows + k, device=device)[:, None], arange(columns, device=device)


@composite(Tag.FACTORY, n_rows=3)
def eye(
    n_rows: Size, n_cols: Size | None = None, /, *, k: Size = 0, dtype: DType | None = None, device: str | None = None
) -> Tensor:
    """Return a matrix with ones on diagonal `k` and zeros elsewhere. Diagonal 0 is the main one, and 1 is above it."""
    diagonal, column = _diagonals(n_rows, n_rows if n_cols is None else n_cols, k, device)
    return (column == diagonal).astype(dtypes.float64 if dtype is None else dtype)


@composite(x=MATRIX)
def tril(x: Tensor, /, *, k: Size = 0) -> Tensor:
    """Return the lower triangle of each matrix in `x`: the elements above diagonal `k` are set to zero."""
    diagonal, column = _diagonals(*views.matrix_shape(x), k, x.device)
    return elementwise.where(column <= diagonal, x, False)


@composite(x=MATRIX)
def triu(x: Tensor, /, *, k: Size = 0) -> Tensor:
    """Return the upper triangle of each matrix in `x`: the elements below diagonal `k` are set to zero."""
    diagonal, column = _diagonals(*views.matrix_shape(x), k, x.device)
    return elementwise.where(column >= diagonal, x, False)


@composite(arrays=[[1, 2, 3], [4, 5]])
def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Return the coordinates of every point of a grid, as one tensor for each vector of coordinates in `arrays`.

    With `indexing="ij"`, the grid's axes are in the order of `arrays`. With `"xy"`, the first two are swapped.
    """
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    for x in arrays:
        require(x.ndim == 1, lambda x=x: f"it takes vectors, not shape {x.shape}")  # type: ignore[misc]
    new_shape([x.size for x in arrays])
    reshaped = [
        x.reshape([x.size if other == axis else 1 for other in range(len(axes))])
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return views.broadcast_arrays(*reshaped)
