"""Sizes and shapes.

A rule never branches on a size. It uses arithmetic, comparisons joined by `&` and `|`, and the helpers here, so that
it will hold unchanged for a symbolic size. A rank is always a plain integer.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensord.spec.errors import InvalidArgumentError, MalformedDataError, OutOfRangeError, TooLargeError, show

Size: TypeAlias = int
Truth: TypeAlias = bool
Shape: TypeAlias = tuple[Size, ...]

MAX_RANK = 64
MAX_LOW_RANK = 32  # for some kernels: beyond it NumPy's sorts and factorizations fail, and its `add.at` crashes
# Sizes of 0 count as 1 here. NumPy refuses an array, even an empty one, whose other sizes overflow 64 bits as bytes.
MAX_EXTENT = 2**56


def require(
    condition: Truth, message: Callable[[], str], error: type[InvalidArgumentError] = InvalidArgumentError
) -> None:
    """What a rule demands of sizes."""
    if not condition:
        raise error(message())


def size_min(a: Size, b: Size) -> Size:
    return min(a, b)


def size_max(a: Size, b: Size) -> Size:
    return max(a, b)


def size_where(condition: Truth, a: Size, b: Size) -> Size:
    return a if condition else b


def broadcast(*shapes: Shape, error: type[InvalidArgumentError] = InvalidArgumentError) -> Shape:
    result = shapes[0] if shapes else ()
    for shape in shapes[1:]:
        if shape and shape != result:
            rank = max(len(shape), len(result))
            pairs = list(zip(*[(1,) * (rank - len(s)) + s for s in (result, shape)], strict=True))
            if not all(a == b or 1 in (a, b) for a, b in pairs):
                raise error(f"the shapes {result} and {shape} do not broadcast: sizes must be equal, or 1")
            result = tuple([b if a == 1 else a for a, b in pairs])
    return result


def require_broadcasts_to(name: str, shape: Shape, target: Shape) -> None:
    fits = len(shape) <= len(target)
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        fits &= (size == 1) | (size == wanted)
    require(fits, lambda: f"{name} has shape {shape}, which does not broadcast to {target}")


def slice_length(part: slice, size: Size) -> Size:
    return len(range(*part.indices(size)))


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def as_tuple(given: int | Sequence[int]) -> tuple[int, ...]:
    return (given,) if isinstance(given, int) else tuple(given)


def extent(shape: Shape) -> Size:
    """The number of elements of a concrete shape, with each size of 0 counted as 1."""
    return math.prod(filter(None, shape))


def wrap_dim(dim: int, shape: Shape) -> int:
    """A dim counted from the front. A 0-d tensor has the one dim 0, as in PyTorch."""
    rank = len(shape) or 1
    if not -rank <= dim < rank:
        raise OutOfRangeError(f"dim {show(dim)} is out of range for shape {shape}; use {-rank} to {rank - 1}")
    return dim % rank


def wrap_axis(axis: int, rank: int) -> int:
    """An axis counted from the front. As in the Array API, a 0-d tensor has none."""
    if not -rank <= axis < rank:
        advice = f"use {-rank} to {rank - 1}" if rank else "it has no axes"
        raise OutOfRangeError(f"axis {axis} is out of range for a tensor of {rank} dims; {advice}")
    return axis % rank


def wrap_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front. None is all of them."""
    if axes is None:
        return tuple(range(rank))
    wrapped = tuple([wrap_axis(axis, rank) for axis in as_tuple(axes)])
    if len(set(wrapped)) < len(wrapped):
        raise InvalidArgumentError(f"the axes {show(axes)} name one of them twice")
    return wrapped


def new_shape(sizes: int | Sequence[int]) -> Shape:
    """A shape that an argument asks for."""
    shape = as_tuple(sizes)
    for size in shape:
        require(size >= 0, lambda: f"shape {show(shape)} has a negative size")
    return within_limits(shape)


def checked_shape(sizes: object) -> Shape:
    """A shape that came from outside."""
    if not isinstance(sizes, list | tuple) or not all(type(size) is int and size >= 0 for size in sizes):
        raise MalformedDataError(f"shape {show(sizes)} is not a list of sizes, each 0 or more")
    return within_limits(tuple(sizes))


def low_rank(shape: Shape) -> Shape:
    if len(shape) > MAX_LOW_RANK:
        raise TooLargeError(f"it takes at most {MAX_LOW_RANK} dims, and this tensor has {len(shape)}; reshape it first")
    return shape


def within_limits(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise TooLargeError(f"a tensor has at most {MAX_RANK} dims, and this one has {len(shape)}")
    if extent(shape) > MAX_EXTENT:
        raise TooLargeError(f"shape {show(shape)} is too large: its sizes may multiply to at most 2^56")
    return shape
