"""Sizes and shapes.

A rule never branches on a size. It uses arithmetic, comparisons joined by `&` and `|`, and the helpers here, so that
it will hold unchanged for a symbolic size. A rank is always a plain integer.
"""

import math
from typing import TypeAlias

from tensord.spec.errors import MalformedDataError, OutOfRangeError, TooLargeError, show

Size: TypeAlias = int
Truth: TypeAlias = bool
Shape: TypeAlias = tuple[Size, ...]

MAX_RANK = 64
# Sizes of 0 count as 1 here. NumPy refuses an array, even an empty one, whose other sizes overflow 64 bits as bytes.
MAX_EXTENT = 2**56


def size_max(a: Size, b: Size) -> Size:
    return max(a, b)


def size_where(condition: Truth, a: Size, b: Size) -> Size:
    return a if condition else b


def extent(shape: Shape) -> Size:
    """The number of elements of a concrete shape, with each size of 0 counted as 1."""
    return math.prod(filter(None, shape))


def wrap_dim(dim: int, shape: Shape) -> int:
    """A dim counted from the front. A 0-d tensor has the one dim 0, as in PyTorch."""
    rank = len(shape) or 1
    if not -rank <= dim < rank:
        raise OutOfRangeError(f"dim {show(dim)} is out of range for shape {shape}; use {-rank} to {rank - 1}")
    return dim % rank


def checked_shape(sizes: object) -> Shape:
    """A shape that came from outside."""
    if not isinstance(sizes, list | tuple) or not all(type(size) is int and size >= 0 for size in sizes):
        raise MalformedDataError(f"shape {show(sizes)} is not a list of sizes, each 0 or more")
    if len(sizes) > MAX_RANK:
        raise TooLargeError(f"a tensor has at most {MAX_RANK} dims, and this one has {len(sizes)}")
    shape = tuple(sizes)
    if extent(shape) > MAX_EXTENT:
        raise TooLargeError(f"shape {show(shape)} is too large: its sizes may multiply to at most 2^56")
    return shape
