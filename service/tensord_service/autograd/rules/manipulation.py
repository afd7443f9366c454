"""Rules for the ops that only move elements: views, indexing, joining and sorting."""

import itertools
import math
from typing import Any

from tensord.spec import dtypes
from tensord.spec.ops import creation, elementwise, indexing, joining, sorting, views
from tensord.spec.ops.parameters import Key
from tensord.spec.tensor import Tensor
from tensord_service.autograd.rules.common import Like, Part, Rules, zeros


def _lined_up(positions: Tensor, axis: int, rank: int) -> Tensor:
    return positions.reshape(positions.size, *[1] * (rank - 1 - axis))


def gathered_back(g: Tensor, like: Like, axis: int, positions: Tensor) -> Tensor:
    """The transpose of taking `positions`, which broadcast to `g`, along one axis."""
    return indexing.scatter_add(zeros(like), axis, views.broadcast_to(positions, g.shape), g)


def _getitem(g: Tensor, like: Like, key: Key) -> Tensor | Part:
    tensors = [entry for entry in key if isinstance(entry, Tensor)]
    if not tensors:
        return Part(key, g)
    if key[0] is tensors[0] and tensors[0].dtype != dtypes.bool_ and all(entry is Ellipsis for entry in key[1:]):
        rows = g.reshape(tensors[0].size, *like.shape[1:])  # an embedding's: one position serves a whole row
        return gathered_back(rows, like, 0, _lined_up(tensors[0], 0, rows.ndim))
    # Each selected element's position in the flattened operand, at a cost that follows the selection.
    positions = zeros(Like(g.shape, dtypes.int64, like.device))
    for axis, size in enumerate(like.shape):
        steps = creation.arange(size, device=like.device) * math.prod(like.shape[axis + 1 :])
        positions = positions + views.broadcast_to(_lined_up(steps, axis, len(like.shape)), like.shape)[key]
    flat = like._replace(shape=(math.prod(like.shape),))
    return gathered_back(g.ravel(), flat, 0, positions.ravel()).reshape(like.shape)


def _set_value(g: Tensor, key: Key) -> Tensor:
    picked = g[key]
    if not any(isinstance(entry, Tensor) and entry.dtype != dtypes.bool_ for entry in key):
        return picked
    # Of the values written to one position, only the one that stayed counts.
    numbers = creation.arange(picked.size, device=g.device).reshape(picked.shape)
    stayed = indexing.setitem(zeros(numbers, g.shape), key, numbers)[key] == numbers
    return elementwise.where(stayed, picked, 0)


def _scattered(g: Tensor, dim: int, index: Tensor) -> Tensor:
    reached = tuple([slice(None if d == dim % g.ndim else size) for d, size in enumerate(index.shape)])
    return indexing.take_along_axis(g[reached], index, axis=dim)


def _concat(g: Tensor, likes: dict[str, Any]) -> list[Tensor]:
    axis, shapes = likes["axis"], [like.shape for like in likes["arrays"]]
    edges = itertools.accumulate([math.prod(shape) if axis is None else shape[axis] for shape in shapes], initial=0)
    parts = [g[views.axis_key((axis or 0) % g.ndim, slice(*pair))] for pair in itertools.pairwise(edges)]
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)] if axis is None else parts


def _repeat(g: Tensor, like: Like, repeats: Tensor | int, axis: int | None) -> Tensor:
    source, dim = (like._replace(shape=(math.prod(like.shape),)), 0) if axis is None else (like, axis % g.ndim)
    positions = joining.repeat(creation.arange(source.shape[dim], device=g.device), repeats)
    return gathered_back(g, source, dim, _lined_up(positions, dim, g.ndim)).reshape(like.shape)


def _permute_dims(g: Tensor, axes: tuple[int, ...]) -> Tensor:
    return views.permute_dims(g, sorted(range(g.ndim), key=lambda position: axes[position] % g.ndim))


def _diagonal(g: Tensor, like: Like, offset: int) -> Tensor:
    steps, offset = creation.arange(g.shape[-1], device=g.device), max(min(offset, 2**60), -(2**60))  # within int64
    return indexing.setitem(zeros(like), (..., steps + max(-offset, 0), steps + max(offset, 0)), g)


def _sort(g: Tensor, x: Tensor, axis: int, descending: bool) -> Tensor:
    return gathered_back(g, Like.of(x), axis, sorting.argsort(x, axis=axis, descending=descending))


RULES: Rules = {
    "reshape": {"x": lambda g, like: g.reshape(like.shape)},
    "permute_dims": {"x": _permute_dims},
    "contiguous": {"x": lambda g: g},
    "broadcast_to": {"x": lambda g: g},
    "linalg.diagonal": {"x": _diagonal},
    "getitem": {"x": _getitem},
    "setitem": {"x": lambda g, key: indexing.setitem(g, key, 0), "value": _set_value},
    "scatter_add": {"x": lambda g: g, "src": _scattered},
    "concat": {"arrays": _concat},
    "repeat": {"x": _repeat},
    "sort": {"x": _sort},
}
