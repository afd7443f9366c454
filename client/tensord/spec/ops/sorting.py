"""Ops that sort, search and find distinct values. NaN sorts as the largest value, and is not equal to anything."""

from typing import Literal, NamedTuple

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES
from tensord.spec.errors import DTypeError, InvalidArgumentError
from tensord.spec.ops import indexing, views
from tensord.spec.ops.definition import VECTOR, Tag, composite, primitive
from tensord.spec.ops.elementwise import Comparison, ordered
from tensord.spec.sizes import Size, are_equal, check_kernel_rank, require, wrap_axis
from tensord.spec.tensor import DependsOnData, Operand, Tensor, TensorType

__all__ = [
    "argsort", "isin", "nonzero", "searchsorted", "sort", "topk", "unique_all", "unique_counts", "unique_inverse",
    "unique_values",
]  # fmt: skip

# `searchsorted` and `isin` compare values exactly, as `less` and `equal` do.
COMPARISON = Comparison(lambda dtype: dtype)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _sort(x: Tensor, axis: int, descending: bool, stable: bool) -> tuple[TensorType]:
    wrap_axis(axis, x.ndim)
    return (TensorType(check_kernel_rank(x.shape), ordered(x.dtype)),)


@primitive(_sort, x=VECTOR)
def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Return the elements sorted along `axis`, in ascending order unless `descending` is true."""


@primitive(lambda **arguments: (TensorType(_sort(**arguments)[0].shape, dtypes.int64),), x=VECTOR)
def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """Return the indices that sort `x` along `axis`. With `stable`, equal elements keep their order."""


@composite(x=VECTOR, k=2)
def topk(x: Tensor, /, k: Size, *, axis: int = -1, largest: bool = True) -> TopK:
    """Return the `k` largest elements along `axis` in order, and their indices.

    With `largest=False`, the `k` smallest are returned instead. On a tie, the first index wins.
    """
    axis = wrap_axis(axis, x.ndim)
    require((k >= 0) & (k <= x.shape[axis]), lambda: f"k is {k}; use 0 to {x.shape[axis]}")
    indices = argsort(x, axis=axis, descending=largest)[views.axis_key(axis, slice(k))]
    return TopK(indexing.take_along_axis(x, indices, axis=axis), indices)


def _shape(operand: Operand) -> tuple[int, ...]:
    return operand.shape if isinstance(operand, Tensor) else ()


def _searchsorted(x1: Tensor, x2: Operand, side: str, sorter: Tensor | None) -> tuple[TensorType]:
    ordered(COMPARISON.dtypes(x1, x2)[0])
    if x1.ndim != 1:
        raise InvalidArgumentError(f"x1 has shape {x1.shape}, but must be a vector")
    if sorter is not None:
        if sorter.dtype not in dtypes.INTEGERS:
            raise DTypeError(f"sorter must be integers, not {NAMES[sorter.dtype]}")
        require(are_equal(sorter.shape, x1.shape), lambda: f"sorter has shape {sorter.shape}, but x1 has {x1.shape}")
    return (TensorType(_shape(x2), dtypes.int64),)


@primitive(_searchsorted, Tag.EXACT_COMPARISON, x1=[1, 3, 5], x2=[0, 3, 6])
def searchsorted(
    x1: Tensor, x2: Operand, /, *, side: Literal["left", "right"] = "left", sorter: Tensor | None = None
) -> Tensor:
    """Return the index at which each element of `x2` would be inserted into the sorted vector `x1`.

    `side` says whether it goes before or after the elements that equal it. If `x1` is not sorted, `sorter` gives the
    indices that sort it.
    """


def _isin(x1: Operand, x2: Operand, invert: bool) -> tuple[TensorType]:
    return (TensorType(_shape(x1), COMPARISON.dtypes(x1, x2)[1]),)


@primitive(_isin, Tag.EXACT_COMPARISON, x1=[1, 2, 3], x2=[3, 1])
def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """Return a bool tensor that is true where an element of `x1` occurs in `x2`. `invert` negates the result."""


def _nonzero(x: Tensor) -> tuple[TensorType, ...]:
    if not x.ndim:
        raise InvalidArgumentError("x is 0-d, and its element has no position; reshape it to (1,)")
    return (DependsOnData(dtypes.int64),) * x.ndim


@primitive(_nonzero, Tag.DATA_DEPENDENT_SHAPE, x=[[0, 2], [3, 0]])
def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """Return the indices of the nonzero elements in row-major order, as one vector for each dim."""


_COUNTS = DependsOnData(dtypes.int64)


@primitive(lambda x: (DependsOnData(x.dtype),), Tag.DATA_DEPENDENT_SHAPE, x=VECTOR)
def unique_values(x: Tensor, /) -> Tensor:
    """Return the distinct elements of `x` in ascending order."""


@primitive(lambda x: (DependsOnData(x.dtype), _COUNTS), Tag.DATA_DEPENDENT_SHAPE, x=VECTOR)
def unique_counts(x: Tensor, /) -> UniqueCounts:
    """Return the distinct elements of `x` in ascending order, and how often each occurs."""


@primitive(lambda x: (DependsOnData(x.dtype), TensorType(x.shape, dtypes.int64)), Tag.DATA_DEPENDENT_SHAPE, x=VECTOR)
def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """Return the distinct elements of `x` in ascending order, and for each element of `x` its index among them."""


def _unique_all(x: Tensor) -> tuple[TensorType, ...]:
    return DependsOnData(x.dtype), _COUNTS, TensorType(x.shape, dtypes.int64), _COUNTS


@primitive(_unique_all, Tag.DATA_DEPENDENT_SHAPE, x=VECTOR)
def unique_all(x: Tensor, /) -> UniqueAll:
    """Return the results of `unique_inverse` and `unique_counts`, and where each distinct element first occurs.

    `indices` refers to the flattened `x`.
    """
