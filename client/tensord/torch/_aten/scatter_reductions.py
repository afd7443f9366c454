"""Lowerings of the ops that combine all the values that are scattered to one position."""

from typing import Any

import tensord as td
from tensord.spec import dtypes
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops.views import axis_key
from tensord.spec.sizes import with_size, wrap_dim
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import non_negative
from tensord.torch._aten.indexing import at_least_1d, cropped, gather_key, index_of_each_element, summable
from tensord.torch._aten.table import Output, lowers

_SYNONYMS = {"add": "sum", "multiply": "prod", "max": "amax", "min": "amin"}
# For each reduction that is not a sum, its scan and the function that combines two values.
_SCANS: dict[str, Any] = {
    "prod": (td.cumprod, td.multiply),
    "amax": (lambda *args, **kwargs: td.cummax(*args, **kwargs).values, td.maximum),
    "amin": (lambda *args, **kwargs: td.cummin(*args, **kwargs).values, td.minimum),
}


@lowers("scatter_add scatter_reduce.two scatter.reduce scatter.value_reduce")
def _scatter_reduce(
    out: Output, x: Tensor, dim: int, index: Tensor, source: Any, reduce: str = "sum", *, include_self: bool = True
) -> Tensor:
    reduce = _SYNONYMS.get(reduce, reduce)
    if reduce not in ("sum", "mean", *_SCANS):
        raise InvalidArgumentError(f"reduce is {reduce!r}; use sum, prod, mean, amax or amin")
    if not index.size:
        return x

    operand, index = summable(at_least_1d(x)), non_negative(at_least_1d(index))
    if not isinstance(source, Tensor):
        source = td.full(index.shape, out.number(source), dtype=out.dtype, device=out.device)
    source, dim = summable(cropped(at_least_1d(source), index)), wrap_dim(dim, operand.shape)
    if reduce == "sum" and include_self:
        return td.scatter_add(operand, dim, index, source).reshape(x.shape)

    counts = td.scatter_add(td.zeros(operand.shape, dtype=dtypes.int64, device=out.device), dim, index, 1)
    if reduce in _SCANS:
        scan, combine = _SCANS[reduce]
        totals = _scanned_totals(out, scan, operand, dim, index, source)
        totals = combine(operand, totals) if include_self else totals
    else:
        totals = td.scatter_add(operand if include_self else td.zeros_like(operand), dim, index, source)
    if reduce == "mean":
        divisors = td.maximum(counts + include_self, 1)
        totals = totals / divisors if dtypes.is_inexact(out.dtype) else totals // divisors
    return td.where(counts > 0, totals, operand).reshape(x.shape)


def _scanned_totals(out: Output, scan: Any, like: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Sort the values by their index, and scan each run of equal indices. A run's total is at its last element."""
    order = td.argsort(index, axis=dim)
    index, source = (td.take_along_axis(x, order, axis=dim) for x in (index.astype(dtypes.int64), source))
    outside = td.full(with_size(index.shape, dim, 1), -1, device=out.device)
    changes = td.diff(index, axis=dim, prepend=outside, append=outside) != 0
    is_first, is_last = changes[axis_key(dim, slice(-1))], changes[axis_key(dim, slice(1, None))]

    size = like.shape[dim]
    totals = td.zeros(with_size(like.shape, dim, size + 1), dtype=like.dtype, device=out.device)
    key = gather_key(out, dim, td.where(is_last, index, size))  # An extra position takes the partial results.
    return td.setitem(totals, key, scan(source, dim, reset=is_first))[axis_key(dim, slice(size))]


@lowers("index_reduce")
def _index_reduce(
    out: Output, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    source = at_least_1d(source)
    index = index_of_each_element(index.reshape(-1), dim, source)
    return _scatter_reduce(out, x, dim, index, source, reduce, include_self=include_self)
