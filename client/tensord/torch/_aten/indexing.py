"""Lowerings of the ops that read and write by index."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import tensord as td
from tensord.spec import dtypes
from tensord.spec.ops.indexing import selected_shape
from tensord.spec.ops.statistic_steps import require_shape
from tensord.spec.ops.views import axis_key
from tensord.spec.sizes import require, require_broadcasts_to, with_size, wrap_dim
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import non_negative
from tensord.torch._aten.table import Output, lowers


def _dim_key(x: Tensor, dim: int, entry: object) -> Any:
    return axis_key(wrap_dim(dim, x.shape), entry)


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


@lowers("slice.Tensor")
def _slice(out: Output, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    end = None if (end == sys.maxsize) is True else end  # PyTorch's open end would clutter a symbolic size.
    return x[_dim_key(x, dim, slice(start, end, step))]


@lowers("narrow_copy")
def _narrow(out: Output, x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return _slice(out, _slice(out, x, dim, start), dim, 0, length)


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


@lowers("index_select")
def _index_select(out: Output, x: Tensor, dim: int, index: Tensor) -> Tensor:
    operand = at_least_1d(x)
    taken = td.take(operand, non_negative(index.reshape(-1)), axis=dim)
    return taken if x.ndim else taken.reshape(())


def _require_slices(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Return `source` with at least one dim, after checking that it has one slice of `x` for each index."""
    source, shape = at_least_1d(source), with_size(x.shape, wrap_dim(dim, x.shape), index.size)
    require_shape("source", source, shape)
    return source


@lowers("index_add")
def _index_add(out: Output, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    operand = at_least_1d(x)
    source = _require_slices(operand, dim, index, source)
    if alpha != 1:
        source = summable(source) * out.cast(alpha)
    return add_along(operand, dim, non_negative(index.reshape(-1)), source).reshape(x.shape)


@lowers("index_copy")
def _index_copy(out: Output, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    operand = at_least_1d(x)
    source = _require_slices(operand, dim, index, source)
    return td.setitem(operand, _dim_key(operand, dim, non_negative(index.reshape(-1))), source).reshape(x.shape)


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(out: Output, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    operand, value = at_least_1d(x), out.cast(value) if isinstance(value, Tensor) else out.number(value)
    return td.setitem(operand, _dim_key(operand, dim, index.reshape(-1)), value).reshape(x.shape)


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


def summable(x: Tensor) -> Tensor:
    """Convert bools to integers. When their sum is cast back, it is true if any of them was."""
    return x.astype(dtypes.int64) if x.dtype == dtypes.bool_ else x


def index_of_each_element(positions: Tensor, dim: int, slices: Tensor) -> Tensor:
    """Broadcast a vector with a position for each slice along `dim` to the shape of `slices`."""
    return td.broadcast_to(positions[:, *[None] * (slices.ndim - 1 - wrap_dim(dim, slices.shape))], slices.shape)


def add_along(x: Tensor, dim: int, positions: Tensor, slices: Tensor) -> Tensor:
    """Return `x` with each of `slices` added at its position along `dim`."""
    return td.scatter_add(summable(x), dim, index_of_each_element(positions, dim, slices), slices)


@lowers("index_put _index_put_impl")
def _index_put(
    out: Output, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    key = _key(indices)
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if len(dims) == 1 and _is_mask(indices[dims[0]]):
        return _put_by_mask(x, key[: dims[0] + 1], values, accumulate)
    if not accumulate:
        return td.setitem(x, key, values)
    if any(map(_is_mask, indices)):  # The number of elements that the masks select has to be read.
        offsets = td.arange(x.size, device=out.device).reshape(x.shape)[key]
        return _accumulate(x.reshape(-1), [0], [offsets], values).reshape(x.shape)
    return _accumulate(x, dims, [indices[dim] for dim in dims], values)


def _put_by_mask(x: Tensor, key: Any, values: Tensor, accumulate: bool) -> Tensor:
    """Write by a key of whole slices and then one mask. Values that are the same for all it selects need no count."""
    selected_shape(x.shape, key)  # This checks the mask's shape, which `where` would broadcast.
    mask = key[-1]
    rest = x.shape[len(key) - 1 + mask.ndim :]
    if values.ndim <= len(rest):
        require_broadcasts_to("values", values.shape, rest)
        return td.where(mask[..., *[None] * len(rest)], summable(x) + values if accumulate else values, x)
    return summable(x) + td.setitem(td.zeros_like(x), key, values) if accumulate else td.setitem(x, key, values)


def _accumulate(x: Tensor, dims: Sequence[int], indices: Sequence[Tensor], values: Tensor) -> Tensor:
    """Add values at integer indices. The indexed dims are merged into one, so that whole rows are added."""
    front = tuple(range(len(dims)))
    moved = td.moveaxis(x, tuple(dims), front)
    sizes, rest = moved.shape[: len(dims)], moved.shape[len(dims) :]
    positions: Any = indices[0]
    if len(dims) > 1:
        positions = 0
        for size, index in zip(sizes, indices, strict=True):  # The look-up checks an index, and wraps a negative one.
            positions = positions * size + td.take(td.arange(size, device=x.device), index[None])[0, ...]

    # The dims of the indices replace the indexed dims if those are adjacent, and otherwise come first.
    start, rank = dims[0] if dims[-1] - dims[0] < len(dims) else 0, positions.ndim
    shape = (*rest[:start], *positions.shape, *rest[start:])
    require_broadcasts_to("values", values.shape, (1,) * (values.ndim - len(shape)) + shape)
    rows = td.broadcast_to(values.reshape(values.shape[max(values.ndim - len(shape), 0) :]), shape)
    rows = td.moveaxis(rows, tuple(range(start, start + rank)), tuple(range(rank))).reshape(positions.size, *rest)
    totals = add_along(moved.reshape(math.prod(sizes), *rest), 0, positions.reshape(-1), rows)
    return td.moveaxis(totals.reshape(moved.shape), front, tuple(dims))


@lowers("put")
def _put(out: Output, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    require(index.size == source.size, lambda: f"index has {index.size} elements, but source has {source.size}")
    return _index_put(out, x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


def gather_key(out: Output, dim: int, index: Tensor) -> Any:
    """Return the key for `gather` or `scatter`. Unlike in `take_along_axis`, `index` may be shorter in any dim."""
    key = [td.arange(size, device=out.device)[:, *[None] * (index.ndim - 1 - d)] for d, size in enumerate(index.shape)]
    key[dim] = non_negative(index)
    return tuple(key)


def cropped(source: Tensor, index: Tensor) -> Tensor:
    return source[tuple(map(slice, index.shape))]


@lowers("gather")
def _gather(out: Output, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not index.size:
        return td.zeros(index.shape, dtype=out.dtype, device=out.device)
    operand = at_least_1d(x)
    return operand[gather_key(out, dim, at_least_1d(index))].reshape(index.shape)


@lowers("scatter.src scatter.value")
def _scatter(out: Output, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    if not index.size:
        return x
    operand, index = at_least_1d(x), at_least_1d(index)
    value = cropped(at_least_1d(source), index) if isinstance(source, Tensor) else out.number(source)
    return td.setitem(operand, gather_key(out, dim, index), value).reshape(x.shape)
