"""Lowerings of the ops that create, view and join tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch._prims_common import is_non_overlapping_and_dense_or_false

import tensord as td
from tensord.spec import dtypes
from tensord.spec.errors import MissingKernelError
from tensord.spec.ops.casts import bitcast
from tensord.spec.ops.views import axis_key
from tensord.spec.sizes import statically_equal, wrap_dim
from tensord.spec.tensor import Tensor
from tensord.torch._arrays import dim_order
from tensord.torch._aten.pointwise import converted
from tensord.torch._aten.table import Output, lowers


@lowers("full")
def _full(out: Output, size: Sequence[int], fill_value: Any, **_: Any) -> Tensor:
    value = out.number(fill_value) if statically_equal(math.prod(size), 1) else out.finite_number(fill_value)
    return td.full(tuple(size), value, dtype=out.dtype, device=out.device)


@lowers("full_like zero")
def _full_like(out: Output, x: Tensor, value: Any = 0, **_: Any) -> Tensor:
    return _full(out, x.shape, value)


@lowers("scalar_tensor")
def _scalar_tensor(out: Output, value: Any, **_: Any) -> Tensor:
    return _full(out, (), value)


@lowers("empty.memory_format empty_strided empty_permuted _efficientzerotensor")
def _empty(out: Output, size: Sequence[int], *_: Any, **__: Any) -> Tensor:
    return _full(out, size, 0)


@lowers("new_empty_strided")
def _new_empty(out: Output, x: Tensor, size: Sequence[int], *_: Any, **__: Any) -> Tensor:
    return _full(out, size, 0)


@lowers("arange.start_step")
def _arange(out: Output, start: Any, end: Any, step: Any = 1, **_: Any) -> Tensor:
    """For an integer dtype, truncate the start and step as PyTorch does: after counting, unless it is int64."""
    truncated = (bool, float) if out.dtype == dtypes.int64 else (bool,)
    start, end, step = (int(x) if isinstance(x, truncated) else x for x in (start, end, step))
    if out.dtype in dtypes.INTEGERS and any(isinstance(x, float) for x in (start, end, step)):
        return td.arange(math.ceil((end - start) / step), device=out.device) * int(step) + int(start)
    return td.arange(start, end, step, device=out.device)


@lowers("sym_size.int")
def _size(out: Output, x: Tensor, dim: int) -> int:
    return x.shape[dim]


@lowers("sym_numel")
def _numel(out: Output, x: Tensor) -> int:
    return x.size


@lowers("sym_storage_offset")
def _storage_offset(out: Output, x: Tensor) -> int:
    return int(out.arguments[0].storage_offset())


@lowers("resize")
def _resize(out: Output, x: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Tensor:
    """Keep the leading elements. The new ones have no specified value."""
    if not (out.arguments[0].is_contiguous() and out.examples[0].is_contiguous()):
        raise MissingKernelError("tensord lacks resize_ in a graph for a tensor that is not contiguous")
    count = math.prod(size)
    return td.pad(x.reshape(-1)[:count], [(0, max(count - x.size, 0))]).reshape(tuple(size))


@lowers("view")
def _view(out: Output, x: Tensor, size: Sequence[int]) -> Tensor:
    return td.reshape(x, tuple(size))


@lowers("view.dtype")
def _view_as_dtype(out: Output, x: Tensor, dtype: Any) -> Tensor:
    shape = (*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // out.dtype.itemsize) if x.ndim else ()
    return bitcast(x.reshape(-1), out.dtype).reshape(shape)


@lowers("permute")
def _permute(out: Output, x: Tensor, dims: Sequence[int]) -> Tensor:
    return td.permute_dims(x, tuple(dims))


@lowers("expand")
def _expand(out: Output, x: Tensor, size: Sequence[int], *, implicit: bool = False) -> Tensor:
    shape = tuple([x.shape[dim] if length == -1 else length for dim, length in enumerate(size, -len(size))])
    return x if statically_equal(shape, x.shape) else td.broadcast_to(x, shape)


@lowers("copy fill.Tensor")
def _copy(out: Output, x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return _expand(out, converted(out, source), x.shape)


@lowers("unsqueeze")
def _unsqueeze(out: Output, x: Tensor, dim: int) -> Tensor:
    return td.expand_dims(x, dim)


@lowers("squeeze.dims")
def _squeeze(out: Output, x: Tensor, dims: Sequence[int]) -> Tensor:
    return td.squeeze(x, tuple([dim for dim in dims if x.ndim and statically_equal(x.shape[dim], 1)]))


@lowers("flip")
def _flip(out: Output, x: Tensor, dims: Sequence[int]) -> Tensor:
    return td.flip(x, axis=tuple(dims)) if x.ndim else x


@lowers("diagonal")
def _diagonal(out: Output, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return td.linalg.diagonal(td.moveaxis(x, (dim1, dim2), (-2, -1)), offset=offset)


@lowers("split_with_sizes")
def _split(out: Output, x: Tensor, split_sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    edges = itertools.pairwise(itertools.accumulate(split_sizes, initial=0))
    return [x[axis_key(wrap_dim(dim, x.shape), slice(start, stop))] for start, stop in edges]


@lowers("unfold")
def _unfold(out: Output, x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x[None][:size]
    dim = wrap_dim(dimension, x.shape)
    starts = td.arange(0, x.shape[dim] - size + 1, step, device=out.device)
    return td.moveaxis(x[axis_key(dim, starts[:, None] + td.arange(size, device=out.device))], dim + 1, -1)


def _storage_offsets(out: Output, size: Sequence[int], stride: Sequence[int], start: Any) -> Tensor:
    """Return the offsets of a view's elements. The storage's contents are known only if the operand covers it all."""
    example = out.arguments[0]
    is_whole = example.untyped_storage().nbytes() == example.numel() * example.element_size()
    if not (is_whole and is_non_overlapping_and_dense_or_false(example)):
        raise MissingKernelError("tensord lacks as_strided of a part of a tensor; clone the part first")
    offsets = td.full((), start or 0, device=out.device)
    for count, step in zip(size, stride, strict=True):
        offsets = offsets[..., None] + td.arange(count, device=out.device) * step
    return offsets


@lowers("as_strided")
def _as_strided(
    out: Output, x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: Any = None
) -> Tensor:
    offsets = _storage_offsets(out, size, stride, storage_offset)
    return td.permute_dims(x, dim_order(out.arguments[0])).reshape(math.prod(x.shape))[offsets]


@lowers("as_strided_scatter")
def _as_strided_scatter(
    out: Output, x: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: Any = None
) -> Tensor:
    offsets, order = _storage_offsets(out, size, stride, storage_offset), tuple(dim_order(out.arguments[0]))
    stored = td.permute_dims(x, order)
    written = td.setitem(stored.reshape(-1), (offsets.reshape(-1),), source.reshape(-1)).reshape(stored.shape)
    return td.moveaxis(written, tuple(range(x.ndim)), order)


@lowers("cat")
def _cat(out: Output, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """As in PyTorch, a tensor of shape (0,) can be concatenated with any other."""
    parts = [out.cast(x) for x in tensors if not statically_equal(x.shape, (0,))] or tensors[:1]
    return td.concat(parts, axis=dim) if parts[1:] else parts[0]


@lowers("repeat")
def _repeat(out: Output, x: Tensor, repeats: Sequence[int]) -> Tensor:
    return td.tile(x, tuple(repeats))


@lowers("roll")
def _roll(out: Output, x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    return td.roll(x, tuple(shifts), axis=tuple(dims) or None)


@lowers("tril")
def _tril(out: Output, x: Tensor, diagonal: int = 0) -> Tensor:
    return td.tril(x, k=diagonal)


@lowers("triu")
def _triu(out: Output, x: Tensor, diagonal: int = 0) -> Tensor:
    return td.triu(x, k=diagonal)


@lowers("constant_pad_nd")
def padded(out: Output, x: Tensor, pad: Sequence[int], value: Any = 0) -> Tensor:
    """Pad with a constant. The widths start at the last dim, and a negative width crops."""
    pairs = [*[(0, 0)] * (x.ndim - len(pad) // 2), *reversed(list(zip(pad[::2], pad[1::2], strict=True)))]
    if any(width > 0 for width in pad):
        x = td.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], constant_values=out.number(value))
    return x[(*[slice(max(-before, 0), min(after, 0) or None) for before, after in pairs], ...)]
