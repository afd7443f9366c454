"""The steps that the statistics are built from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES, DType
from tensord.spec.errors import DTypeError, InvalidArgumentError, TooLargeError, show
from tensord.spec.ops import checks, creation, elementwise, indexing, reductions, sorting
from tensord.spec.ops.definition import MATRIX, VECTOR, Tag, composite, primitive
from tensord.spec.sizes import Shape, Size, are_equal, require
from tensord.spec.tensor import Tensor, TensorType

MAX_BINS = 2**28


class PairMoments(NamedTuple):
    products: Tensor
    squares: Tensor


def require_shape(name: str, x: Tensor, shape: Shape) -> None:
    require(are_equal(x.shape, shape), lambda: f"{name} has shape {x.shape}, but must have shape {shape}")


def require_rank(name: str, x: Tensor, rank: int) -> None:
    if x.ndim != rank:
        raise InvalidArgumentError(f"{name} has shape {x.shape}, but must be a {'vector' if rank == 1 else 'matrix'}")


def require_bin_count(name: str, count: Size, least: int) -> None:
    require(count >= least, lambda: f"{name} is {count}; use {least} or more")
    require(count <= MAX_BINS, lambda: f"{name} is {count}, and there may be at most 2^28 bins", TooLargeError)


def check_range(x: Tensor, name: str, low: float, high: float | None = None) -> Tensor:
    """Return `x` through a step that fails if an element is NaN or is out of bounds. The error names `name`."""
    elementwise.ordered(x.dtype)
    valid, advice = x >= low, f"{low} or more"
    if high is not None:
        valid, advice = valid & (x <= high), f"{low} to {high}"
    return checks.checked(x, valid, f"{name} holds {{}}; use {advice}", values=x)


@composite(Tag.INTERNAL, x=MATRIX, ranks=[[0, 2]])
def order_statistics(x: Tensor, ranks: Tensor, /) -> Tensor:
    """Return the elements that would be at `ranks` in each row of the matrix `x`, if that row were sorted."""
    require_rank("x", x, 2)
    return indexing.take_along_axis(sorting.sort(x, stable=False), ranks)


def _bin_edges(x: Tensor, bins: Size | Tensor, range: Sequence[float] | None) -> tuple[TensorType]:
    dtype = dtypes.to_inexact(elementwise.ordered(x.dtype))
    if isinstance(bins, Tensor):
        if bins.ndim != 1:
            raise InvalidArgumentError(f"bins has shape {bins.shape}, but must be an integer or a vector of edges")
        require(bins.shape[0] > 0, lambda: "bins is empty; give the edges of the bins, or their number")
        return (TensorType(bins.shape, elementwise.ordered(bins.dtype)),)

    require_bin_count("bins", bins, 1)
    if range is not None and not (len(range) == 2 and all(map(math.isfinite, range)) and range[0] <= range[1]):
        raise InvalidArgumentError(f"range is {show(range)}; use two finite numbers, with the lower one first")
    return (TensorType((bins + 1,), dtypes.float32 if dtype == dtypes.bfloat16 else dtype),)


@primitive(_bin_edges, Tag.INTERNAL, x=VECTOR, bins=2)
def bin_edges(x: Tensor, /, bins: Size | Tensor, range: Sequence[float] | None = None) -> Tensor:
    """Return the edges that `numpy.histogram` chooses for `x`. If `bins` has the edges, check that they ascend."""


def total_dtype(weights: Tensor | None) -> DType:
    """Return the dtype of the counts of a histogram, or of the sums of its weights."""
    return dtypes.int64 if weights is None else reductions.summed_dtype(weights.dtype)


@composite(Tag.INTERNAL, x=VECTOR, edges=[1.0, 2.0, 3.0])
def bin_totals(x: Tensor, edges: Tensor, /, weights: Tensor | None = None) -> Tensor:
    """Return the count, or the sum of the weights, of the elements of a vector between each two ascending edges."""
    require_rank("x", x, 1)
    require_rank("edges", edges, 1)
    require(edges.shape[0] > 0, lambda: "edges is empty; give at least one")
    if weights is not None:
        require_shape("weights", weights, x.shape)
    if dtypes.is_inexact(x.dtype) != dtypes.is_inexact(edges.dtype):  # NumPy rounds the integers too.
        x, edges = (y.astype(dtypes.to_inexact(y.dtype)) for y in (x, edges))

    # The first and the last slot take what is outside the edges. The last bin includes its right edge.
    count = edges.shape[0]
    slots = elementwise.where(x == edges[-1], count - 1, sorting.searchsorted(edges, x, side="right"))
    totals = creation.zeros(count + 1, dtype=total_dtype(weights), device=x.device)
    return indexing.scatter_add(totals, 0, slots, 1 if weights is None else weights)[1:count]


def _pair_moments(x: Tensor, present: Tensor, pairs: Tensor, weights: Tensor | None) -> tuple[TensorType, TensorType]:
    require_rank("x", x, 2)
    if not dtypes.is_inexact(x.dtype):
        raise DTypeError(f"x is {NAMES[x.dtype]}, but must be floating or complex")
    square = (x.shape[0], x.shape[0])
    require_shape("present", present, x.shape)
    require_shape("pairs", pairs, square)
    if weights is not None:
        elementwise.ordered(weights.dtype)
        require_shape("weights", weights, x.shape[1:])
    return TensorType(square, x.dtype), TensorType(square, dtypes.real_of(x.dtype))


@primitive(
    _pair_moments,
    Tag.INTERNAL,
    x=MATRIX,
    present=[[True] * 3, [True, False, True]],
    pairs=[[True, True], [False, True]],
)
def pair_moments(x: Tensor, present: Tensor, pairs: Tensor, /, weights: Tensor | None = None) -> PairMoments:
    """Return sums of deviations for each two rows `i` and `j`, over the columns that are `present` in both.

    `products` sums the products of the two rows' deviations from their means over those columns, and `squares` sums the
    squared deviations of row `i`. Both are zero where `pairs[i, j]` is false.
    """
