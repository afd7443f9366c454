"""Lowerings of the ops that read and write by index."""

from collections.abc import Sequence
from typing import Any

import tensord as td
from tensord.spec import dtypes
from tensord.spec.ops.views import axis_key
from tensord.spec.sizes import wrap_dim
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import non_negative
from tensord.torch._aten.table import Output, lowers


def _dim_key(x: Tensor, dim: int, entry: object) -> Any:
    return axis_key(wrap_dim(dim, x.shape), entry)


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


@lowers("slice.Tensor")
def _slice(out: Output, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return x[_dim_key(x, dim, slice(start, end, step))]


@lowers("select.int")
def _select(out: Output, x: Tensor, dim: int, index: int) -> Tensor:
    return x[_dim_key(x, dim, index)]


@lowers("slice_scatter")
def _slice_scatter(
    out: Output, x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    return td.setitem(x, _dim_key(x, dim, slice(start, end, step)), source)


@lowers("select_scatter")
def _select_scatter(out: Output, x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    return td.setitem(x, _dim_key(x, dim, index), source)


@lowers("diagonal_scatter")
def _diagonal_scatter(out: Output, x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    positions = td.arange(source.shape[-1], device=out.device)
    key = ..., positions + max(-offset, 0), positions + max(offset, 0)
    matrices = td.setitem(td.moveaxis(x, (dim1, dim2), (-2, -1)), key, out.cast(source))
    return td.moveaxis(matrices, (-2, -1), (dim1, dim2))


@lowers("embedding")
def _embedding(out: Output, weight: Tensor, indices: Tensor, *_: Any, **__: Any) -> Tensor:
    return td.take(weight, non_negative(indices), axis=0)


@lowers("index_select")
def _index_select(out: Output, x: Tensor, dim: int, index: Tensor) -> Tensor:
    operand = _at_least_1d(x)
    taken = td.take(operand, non_negative(index.reshape(-1)), axis=dim)
    return taken if x.ndim else taken.reshape(())


def _is_mask(index: Tensor | None) -> bool:
    """Return whether an index is a mask. PyTorch treats uint8 as one too."""
    return index is not None and index.dtype in (dtypes.bool_, dtypes.uint8)


def _key(indices: Sequence[Tensor | None]) -> Any:
    return tuple(
        [slice(None) if x is None else x.astype(dtypes.bool_, copy=False) if _is_mask(x) else x for x in indices]
    )


@lowers("index.Tensor")
def _index(out: Output, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_key(indices)]


@lowers("index_put")
def _index_put(out: Output, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    [first, *rest] = indices
    if _is_mask(first) and not rest and not values.ndim:
        [mask] = _key(indices)
        return td.where(mask[..., *[None] * (x.ndim - first.ndim)], x + values if accumulate else values, x)
    if not accumulate:
        return td.setitem(x, _key(indices), values)
    offsets = td.arange(x.size, device=out.device).reshape(x.shape)[_key(indices)]
    added = td.broadcast_to(values, offsets.shape)
    return td.scatter_add(x.reshape(-1), 0, offsets.reshape(-1), added.reshape(-1)).reshape(x.shape)


def _gather_key(out: Output, x: Tensor, dim: int, index: Tensor) -> Any:
    """Return the key for `gather` or `scatter`. Unlike in `take_along_axis`, `index` may be shorter in any dim."""
    others = [td.arange(size, device=out.device)[:, *[None] * (x.ndim - 1 - d)] for d, size in enumerate(index.shape)]
    others[dim] = non_negative(index)
    return tuple(others)


def _cropped(source: Tensor, index: Tensor) -> Tensor:
    return source[tuple(map(slice, index.shape))]


@lowers("gather")
def _gather(out: Output, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not index.size:
        return td.zeros(index.shape, dtype=out.dtype, device=out.device)
    operand = _at_least_1d(x)
    return operand[_gather_key(out, operand, dim, _at_least_1d(index))].reshape(index.shape)


@lowers("scatter.src scatter.value")
def _scatter(out: Output, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    if not index.size:
        return x
    operand, index = _at_least_1d(x), _at_least_1d(index)
    value = _cropped(_at_least_1d(source), index) if isinstance(source, Tensor) else out.number(source)
    return td.setitem(operand, _gather_key(out, operand, dim, index), value).reshape(x.shape)


@lowers("scatter_add")
def _scatter_add(out: Output, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    if not index.size:
        return x
    operand, index = _at_least_1d(x), _at_least_1d(index)
    index = non_negative(index)
    return td.scatter_add(operand, dim, index, _cropped(_at_least_1d(source), index)).reshape(x.shape)
