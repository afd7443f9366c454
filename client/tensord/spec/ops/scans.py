"""Scans: each result element combines all the elements up to it along one dim."""

from collections.abc import Callable
from typing import NamedTuple

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError
from tensord.spec.ops.definition import Rule, Tensor, TensorType, primitive
from tensord.spec.sizes import wrap_dim


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _scan(result_dtype: Callable[[DType, DType | None], DType], *, indexed: bool = False) -> Rule:
    def rule(x: Tensor, dim: int, reverse: bool, dtype: DType | None) -> tuple[TensorType, ...]:
        wrap_dim(dim, x.shape)
        if x.dtype in dtypes.COMPLEXES and dtype is not None and dtype not in dtypes.COMPLEXES:
            raise DTypeError(f"dtype {NAMES[dtype]} would drop the imaginary parts of x, which is {NAMES[x.dtype]}")
        values = TensorType(x.shape, result_dtype(x.dtype, dtype))
        return (values, TensorType(x.shape, dtypes.int64)) if indexed else (values,)

    return rule


def _ordered(own: DType, asked: DType | None) -> DType:
    dtype = own if asked is None else asked
    if dtype in dtypes.COMPLEXES:
        subject = "x" if asked is None else "dtype"
        raise DTypeError(f"{subject} is {NAMES[dtype]}, and complex numbers have no order; use a real dtype")
    return dtype


def _widened(own: DType, asked: DType | None) -> DType:
    if asked is None:
        return own if dtypes.is_inexact(own) or own == dtypes.uint64 else dtypes.int64
    if asked == dtypes.bool_:
        raise DTypeError("dtype bool has no arithmetic; use an integer dtype, or cummax and cummin for any and all")
    return asked


def _inexact(own: DType, asked: DType | None) -> DType:
    if asked is None:
        return own if dtypes.is_inexact(own) else dtypes.float64
    if not dtypes.is_inexact(asked):
        raise DTypeError(f"dtype {NAMES[asked]} cannot hold a logarithm; use a floating or complex dtype")
    return asked


@primitive(_scan(_ordered, indexed=True), example={"x": [3, 1, 2, 1], "dim": 0})
def cummin(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None) -> Extremes:
    """The running minimum along `dim`, and the index at which each was found.

    On a tie the last index wins. NaN wins and stays, and a later NaN moves the index. `reverse` scans from the far
    end; indices still point into `x`. `dtype` casts `x` before the scan.
    """


@primitive(_scan(_ordered, indexed=True), example={"x": [1, 3, 2, 3], "dim": 0})
def cummax(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None) -> Extremes:
    """The running maximum along `dim`, and the index at which each was found.

    On a tie the last index wins. NaN wins and stays, and a later NaN moves the index. `reverse` scans from the far
    end; indices still point into `x`. `dtype` casts `x` before the scan.
    """


@primitive(_scan(_widened), example={"x": [[1, 2, 3], [4, 5, 6]], "dim": 1})
def cumsum(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None) -> Tensor:
    """The running sum along `dim`.

    bool and integers give int64, but uint64 stays; integers wrap on overflow. Floats accumulate in double precision.
    `reverse` scans from the far end. `dtype` casts `x` before the scan, and is the result's dtype.
    """


@primitive(_scan(_widened), example={"x": [1.5, 2.0, 0.5], "dim": 0})
def cumprod(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None) -> Tensor:
    """The running product along `dim`.

    bool and integers give int64, but uint64 stays; integers wrap on overflow. Floats accumulate in double precision.
    `reverse` scans from the far end. `dtype` casts `x` before the scan, and is the result's dtype.
    """


@primitive(_scan(_inexact), example={"x": [0.0, 0.0, "-Infinity", 1.0], "dim": 0})
def logcumsumexp(x: Tensor, dim: int, *, reverse: bool = False, dtype: DType | None = None) -> Tensor:
    """The logarithm of the running sum of `exp(x)` along `dim`, computed without overflow.

    bool and integers give float64. `reverse` scans from the far end. `dtype` casts `x` before the scan, and is the
    result's dtype.
    """
