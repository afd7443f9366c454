"""Derivative rules for the ops that only move elements: views, indexing, joining and sorting."""

import itertools
import math
from typing import Any

from tensord.spec import dtypes
from tensord.spec.ops import creation, elementwise, indexing, joining, sorting, views
from tensord.spec.ops.parameters import Key
from tensord.spec.tensor import Tensor
from tensord_service.autograd.rules.common import Rules, SliceGradient, TensorInfo, zeros


def _along_axis(positions: Tensor, axis: int, rank: int) -> Tensor:
    """Reshape positions so that they run along `axis`, and broadcast over the later dims of a tensor of this rank."""
    return positions.reshape(positions.size, *[1] * (rank - 1 - axis))


def gather_backward(g: Tensor, like: TensorInfo, axis: int, positions: Tensor) -> Tensor:
    """Return the gradient of gathering `positions` along one axis. The positions broadcast to the shape of `g`."""
    return indexing.scatter_add(zeros(like), axis, views.broadcast_to(positions, g.shape), g)


def _getitem(g: Tensor, like: TensorInfo, key: Key) -> Tensor | SliceGradient:
    tensors = [entry for entry in key if isinstance(entry, Tensor)]
    if not tensors:
        return SliceGradient(key, g)
    if key[0] is tensors[0] and tensors[0].dtype != dtypes.bool_ and all(entry is Ellipsis for entry in key[1:]):
        rows = g.reshape(tensors[0].size, *like.shape[1:])  # as in an embedding, each index selects a whole row
        return gather_backward(rows, like, 0, _along_axis(tensors[0], 0, rows.ndim))
    # Find each selected element's position in the flattened operand, at a cost proportional to the selection.
    positions = zeros(TensorInfo(g.shape, dtypes.int64, like.device))
    for axis, size in enumerate(like.shape):
        steps = creation.arange(size, device=like.device) * math.prod(like.shape[axis + 1 :])
        positions = positions + views.broadcast_to(_along_axis(steps, axis, len(like.shape)), like.shape)[key]
    flat = like._replace(shape=(math.prod(like.shape),))
    return gather_backward(g.ravel(), flat, 0, positions.ravel()).reshape(like.shape)


def _setitem_value(g: Tensor, key: Key) -> Tensor:
    picked = g[key]
    if not any(isinstance(entry, Tensor) and entry.dtype != dtypes.bool_ for entry in key):
        return picked
    # If several values are written to one position, only the one that remains there gets a gradient.
    numbers = creation.arange(picked.size, device=g.device).reshape(picked.shape)
    is_written = indexing.setitem(zeros(numbers, g.shape), key, numbers)[key] == numbers
    return elementwise.where(is_written, picked, 0)


def _scatter_add_src(g: Tensor, dim: int, index: Tensor) -> Tensor:
    reached = tuple([slice(None if d == dim % g.ndim else size) for d, size in enumerate(index.shape)])
    return indexing.take_along_axis(g[reached], index, axis=dim)


def _concat(g: Tensor, likes: dict[str, Any]) -> list[Tensor]:
    axis, shapes = likes["axis"], [like.shape for like in likes["arrays"]]
    edges = itertools.accumulate([math.prod(shape) if axis is None else shape[axis] for shape in shapes], initial=0)
    parts = [g[views.axis_key((axis or 0) % g.ndim, slice(*pair))] for pair in itertools.pairwise(edges)]
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)] if axis is None else parts


def _repeat(g: Tensor, like: TensorInfo, repeats: Tensor | int, axis: int | None) -> Tensor:
    source, dim = (like._replace(shape=(math.prod(like.shape),)), 0) if axis is None else (like, axis % g.ndim)
    positions = joining.repeat(creation.arange(source.shape[dim], device=g.device), repeats)
    return gather_backward(g, source, dim, _along_axis(positions, dim, g.ndim)).reshape(like.shape)


def _permute_dims(g: Tensor, axes: tuple[int, ...]) -> Tensor:
    return views.permute_dims(g, sorted(range(g.ndim), key=lambda position: axes[position] % g.ndim))


def _diagonal(g: Tensor, like: TensorInfo, offset: int) -> Tensor:
    steps, offset = creation.arange(g.shape[-1], device=g.device), max(min(offset, 2**60), -(2**60))  # within int64
    return indexing.setitem(zeros(like), (..., steps + max(-offset, 0), steps + max(offset, 0)), g)


def _sort(g: Tensor, x: Tensor, axis: int, descending: bool) -> Tensor:
    return gather_backward(g, TensorInfo.of(x), axis, sorting.argsort(x, axis=axis, descending=descending))


RULES: Rules = {
    "reshape": {"x": lambda g, like: g.reshape(like.shape)},
    "permute_dims": {"x": _permute_dims},
    "contiguous": {"x": lambda g: g},
    "check": {"x": lambda g: g},
    "broadcast_to": {"x": lambda g: g},
    "linalg.diagonal": {"x": _diagonal},
    "getitem": {"x": _getitem},
    "setitem": {"x": lambda g, key: indexing.setitem(g, key, 0), "value": _setitem_value},
    "scatter_add": {"x": lambda g: g, "src": _scatter_add_src},
    "concat": {"arrays": _concat},
    "repeat": {"x": _repeat},
    "sort": {"x": _sort},
}
