"""Ops that rearrange a tensor's elements without copying them. Only `reshape` may need a copy."""

import math
from collections.abc import Sequence

from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.ops.definition import MATRIX, VECTOR, Tag, composite, primitive
from tensord.spec.ops.parameters import MAX_ITEMS
from tensord.spec.sizes import (
    Size,
    as_tuple,
    broadcast,
    new_shape,
    require,
    require_broadcasts_to,
    statically_equal,
    wrap_axes,
    wrap_axis,
)
from tensord.spec.symbolic.guards import decide
from tensord.spec.tensor import Axes, Tensor, TensorType

__all__ = [
    "broadcast_arrays", "broadcast_to", "expand_dims", "flip", "matrix_transpose", "moveaxis", "permute_dims",
    "reshape", "squeeze", "unstack",
]  # fmt: skip


def matrix_shape(x: Tensor, name: str = "x") -> tuple[Size, Size]:
    if x.ndim < 2:
        raise InvalidArgumentError(f"{name} has shape {x.shape}, and a matrix needs two dims")
    return x.shape[-2], x.shape[-1]


def axis_key(axis: int, entry: object) -> tuple[object, ...]:
    """Return the key that applies `entry` to one non-negative axis, as in `x[:, :, entry, ...]`."""
    return (*[slice(None)] * axis, entry, ...)


def _reshape(x: Tensor, shape: Size | Sequence[Size], copy: bool | None) -> tuple[TensorType]:
    requested = sizes = as_tuple(shape)
    others = [size for size in sizes if type(size) is not int or size != -1]
    if len(others) == len(sizes) - 1:
        known = math.prod(new_shape(others))
        require(known > 0, lambda: f"shape {show(requested)} has no elements, so -1 could be any size")
        sizes = tuple([x.size // known if statically_equal(size, -1) else size for size in sizes])
    sizes = new_shape(sizes)
    require(
        math.prod(sizes) == x.size, lambda: f"the {x.size} elements of shape {x.shape} do not fill {show(requested)}"
    )
    return (TensorType(sizes, x.dtype),)


@primitive(_reshape, Tag.VIEW, x=MATRIX, shape=[3, -1])
def reshape(x: Tensor, /, shape: Size | Sequence[Size], *, copy: bool | None = None) -> Tensor:
    """Return the elements of `x`, in row-major order, in another shape. One size may be -1, and is then inferred.

    In the SDK, the result is a view whenever NumPy's would be. `copy=True` forces a copy, and `copy=False` raises an
    error if a copy is needed.
    """


def _permute_dims(x: Tensor, axes: Sequence[int]) -> tuple[TensorType]:
    order = wrap_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise InvalidArgumentError(f"axes is {show(axes)}, but must name each of the {x.ndim} dims")
    return (TensorType(tuple([x.shape[axis] for axis in order]), x.dtype),)


@primitive(_permute_dims, Tag.VIEW, x=MATRIX, axes=[1, 0])
def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """Return a view with the dims in the order that `axes` gives."""


def _broadcast_to(x: Tensor, shape: Size | Sequence[Size]) -> tuple[TensorType]:
    target = new_shape(shape)
    require_broadcasts_to("x", x.shape, target)
    return (TensorType(target, x.dtype),)


@primitive(_broadcast_to, Tag.VIEW, x=VECTOR, shape=[2, 4])
def broadcast_to(x: Tensor, /, shape: Size | Sequence[Size]) -> Tensor:
    """Return a read-only view of `x` broadcast to `shape`."""


@composite(Tag.VIEW, arrays=[[[1], [2]], [3, 4, 5]])
def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Return a view of each tensor, broadcast to their common shape."""
    shape = broadcast(*[x.shape for x in arrays])
    return tuple([x[...] if statically_equal(x.shape, shape) else broadcast_to(x, shape) for x in arrays])


@composite(Tag.VIEW, x=VECTOR, axis=0)
def expand_dims(x: Tensor, /, axis: int | Sequence[int] = 0) -> Tensor:
    """Return a view with a new dim of size 1 at each position in `axis`."""
    rank = x.ndim + len(as_tuple(axis))
    added, sizes = set(wrap_axes(axis, rank)), iter(x.shape)
    return reshape(x, [1 if position in added else next(sizes) for position in range(rank)])


@composite(Tag.VIEW, x=[VECTOR], axis=0)
def squeeze(x: Tensor, /, axis: Axes = None) -> Tensor:
    """Return a view without the dims in `axis`, which must have size 1. By default, all such dims are removed."""
    dropped = [d for d, size in enumerate(x.shape) if decide(size == 1)] if axis is None else wrap_axes(axis, x.ndim)
    for d in dropped:
        require(x.shape[d] == 1, lambda: f"axis {axis} of shape {x.shape} is not of size 1")
    return reshape(x, [size for d, size in enumerate(x.shape) if d not in dropped])


@composite(Tag.VIEW, x=MATRIX, axis=1)
def flip(x: Tensor, /, *, axis: Axes = None) -> Tensor:
    """Return a view with the elements along `axis` in reverse order. By default, every axis is reversed."""
    flipped = wrap_axes(axis, x.ndim)
    return x[(*[slice(None, None, -1 if d in flipped else None) for d in range(x.ndim)], ...)]


@composite(Tag.VIEW, x=MATRIX, source=0, destination=-1)
def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int], /) -> Tensor:
    """Return a view with the dims in `source` moved to `destination`. The other dims keep their order."""
    sources, destinations = wrap_axes(source, x.ndim), wrap_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise InvalidArgumentError(f"source {show(source)} and destination {show(destination)} differ in length")
    moved, others = dict(zip(destinations, sources, strict=True)), (d for d in range(x.ndim) if d not in sources)
    return permute_dims(x, [moved[d] if d in moved else next(others) for d in range(x.ndim)])


@composite(Tag.VIEW, x=MATRIX)
def matrix_transpose(x: Tensor, /) -> Tensor:
    """Return a view with the last two dims swapped."""
    matrix_shape(x)
    return moveaxis(x, -1, -2)


@composite(Tag.VIEW, x=MATRIX)
def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Return a view of `x` for each index along `axis`, like `torch.unbind`. The elements of a vector are copied."""
    axis = wrap_axis(axis, x.ndim)
    count = x.shape[axis]
    require(count <= MAX_ITEMS, lambda: f"axis {axis} has size {count}, and an op gives at most {MAX_ITEMS} results")
    return tuple([x[axis_key(axis, position) if x.ndim > 1 else position] for position in range(count)])
