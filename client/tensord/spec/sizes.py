"""Arithmetic and checks on sizes and shapes, for both plain and symbolic sizes.

An op's shape rule never branches on a size. It uses arithmetic, comparisons joined by `&` and `|`, and the helpers
here, so that it also works for a symbolic size. A rank is always a plain integer. To a type checker, a `SymInt` is an
`int` and a `SymBool` is a `bool`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, TypeAlias

from tensord.spec import limits
from tensord.spec.errors import (
    InvalidArgumentError,
    MalformedDataError,
    OutOfRangeError,
    TensordError,
    TooLargeError,
    show,
)
from tensord.spec.symbolic import values
from tensord.spec.symbolic.guards import guard
from tensord.spec.symbolic.values import SymBool, SymInt, UndecidedError

Size: TypeAlias = Annotated[int, "size"]  # An op's parameter of this type also accepts a symbolic expression.
Condition: TypeAlias = bool
Shape: TypeAlias = tuple[Size, ...]

MAX_RANK = limits.CEILINGS.rank
MAX_KERNEL_RANK = 32  # With more dims, NumPy's sorts and factorizations fail, and its `add.at` crashes.


def require(condition: Condition, message: Callable[[], str], error: type[TensordError] = InvalidArgumentError) -> None:
    """Raise `error` if a condition on sizes is false. If it depends on a symbol, record it as a guard instead."""
    if isinstance(condition, SymBool):
        guard(condition)
    elif not condition:
        raise error(message())


def size_min(a: Size, b: Size) -> Size:
    return values.sym_min(a, b) if isinstance(a, SymInt) or isinstance(b, SymInt) else min(a, b)


def size_max(a: Size, b: Size) -> Size:
    return values.sym_max(a, b) if isinstance(a, SymInt) or isinstance(b, SymInt) else max(a, b)


def size_where(condition: Condition, a: Size, b: Size) -> Size:
    """Return `a if condition else b`, without branching on a symbolic condition."""
    if isinstance(condition, SymBool):
        return values.sym_where(condition, a, b)
    return a if condition else b


def as_float(size: Size) -> float:
    """Convert a size for use as a scalar operand. A symbolic size gives NaN, since only shapes are computed then."""
    return math.nan if isinstance(size, SymInt) else float(size)


def statically_equal(a: object, b: object) -> bool:
    """Return whether two sizes or shapes are known to be equal for all values of their symbols."""
    if values.branch_decider.get() is not None:  # It would answer for only some values.
        return repr(a) == repr(b)
    try:
        return bool(a == b)
    except UndecidedError:
        return False


def are_equal(a: Sequence[Size], b: Sequence[Size]) -> Condition:
    """Return the condition that two shapes are equal, which may be symbolic."""
    equal = len(a) == len(b)
    for one, other in zip(a, b, strict=False):
        equal &= one == other
    return equal


def broadcast(*shapes: Shape, error: type[InvalidArgumentError] = InvalidArgumentError) -> Shape:
    """Return the shape to which all these shapes broadcast, or raise `error`."""
    result = shapes[0] if shapes else ()
    for shape in shapes[1:]:
        if shape and not statically_equal(shape, result):
            rank = max(len(shape), len(result))
            pairs = list(zip(*[(1,) * (rank - len(s)) + s for s in (result, shape)], strict=True))
            sizes = [_broadcast_sizes(a, b) for a, b in pairs]
            if any(size is None for size in sizes):
                raise error(f"the shapes {result} and {shape} do not broadcast: sizes must be equal, or 1")
            result = tuple(sizes)  # type: ignore[arg-type]
    return result


def _broadcast_sizes(a: Size, b: Size) -> Size | None:
    """Return the size to which two sizes broadcast, or None if they cannot."""
    if type(a) is int and type(b) is int:
        if a == 1:
            return b
        return a if b in (a, 1) else None
    a, b = sorted((a, b), key=lambda size: (is_broadcast_size(size), isinstance(size, SymInt), len(str(size))))
    if (fits := _can_broadcast(b, a)) is False:
        return None
    require(fits, str)  # This can only record a guard, so it needs no message.
    return a


def is_broadcast_size(size: Size) -> bool:
    """Return whether broadcasting expands this size: it is 1, or known to be at most 1, like `min(N, 1)`."""
    return (size <= 1) is True if isinstance(size, SymInt) else size == 1


def _can_broadcast(size: Size, target_size: Size) -> Condition:
    """Return the condition that `size` broadcasts to `target_size`.

    As in PyTorch, two symbolic sizes are assumed to be equal. Against a plain number, a symbolic size may also be 1.
    """
    are_symbolic = isinstance(size, SymInt) and isinstance(target_size, SymInt)
    return size == target_size if are_symbolic and not is_broadcast_size(size) else (size == 1) | (size == target_size)


def require_broadcasts_to(name: str, shape: Shape, target: Shape) -> None:
    fits = len(shape) <= len(target)
    for size, target_size in zip(reversed(shape), reversed(target), strict=False):
        fits &= _can_broadcast(size, target_size)
    require(fits, lambda: f"{name} has shape {shape}, which does not broadcast to {target}")


def slice_span(part: slice, size: Size) -> tuple[Size, Size]:
    """Return the start and the length of a slice of a dim of this size. The start is arbitrary if the length is 0."""
    if not values.is_symbolic(size, part.start, part.stop):
        indices = range(*part.indices(size))
        return indices.start, len(indices)
    step = part.step or 1
    # Count from the end that the slice starts at. A bound is clamped only on the side where that matters.
    start, stop = (bound if bound is None or step > 0 else -1 - bound for bound in (part.start, part.stop))
    start = 0 if start is None else size_where(start < 0, size_max(start + size, 0), start)
    stop = size if stop is None else size_where(stop < 0, stop + size, size_min(stop, size))
    span = size_min(size_max(stop - start, 0), size)
    return start if step > 0 else size - 1 - start, (span + abs(step) - 1) // abs(step)


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    """Return the shape with the size of one axis replaced."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def as_tuple(value: int | Sequence[int]) -> tuple[int, ...]:
    return (value,) if isinstance(value, int | SymInt) else tuple(value)


def static_numel(shape: Shape) -> Size:
    """Return the number of elements of a shape, with each size that is 0 or symbolic counted as 1."""
    return math.prod([size for size in shape if type(size) is int and size])


def wrap_dim(dim: int, shape: Shape) -> int:
    """Check a dim and make it non-negative. As in PyTorch, a 0-d tensor accepts the dims 0 and -1."""
    rank = len(shape) or 1
    if not -rank <= dim < rank:
        raise OutOfRangeError(f"dim {show(dim)} is out of range for shape {shape}; use {-rank} to {rank - 1}")
    return dim % rank


def wrap_axis(axis: int, rank: int) -> int:
    """Check an axis and make it non-negative. As in the Array API, a 0-d tensor has no axes."""
    if not -rank <= axis < rank:
        advice = f"use {-rank} to {rank - 1}" if rank else "it has no axes"
        raise OutOfRangeError(f"axis {axis} is out of range for a tensor of {rank} dims; {advice}")
    return axis % rank


def wrap_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Check that axes are valid and distinct, and make them non-negative. None means all axes."""
    if axes is None:
        return tuple(range(rank))
    wrapped = tuple([wrap_axis(axis, rank) for axis in as_tuple(axes)])
    if len(set(wrapped)) < len(wrapped):
        raise InvalidArgumentError(f"the axes {show(axes)} name the same dim twice")
    return wrapped


def new_shape(sizes: int | Sequence[int]) -> Shape:
    """Check the shape that an op's argument asks for, and return it as a tuple."""
    shape = as_tuple(sizes)
    for size in shape:
        require(size >= 0, lambda: f"shape {show(shape)} has a negative size")
    return check_limits(shape)


def validate_shape(sizes: object) -> Shape:
    """Check a shape that was read from a request or a file, and return it as a tuple."""
    if not isinstance(sizes, list | tuple) or not all(type(size) is int and size >= 0 for size in sizes):
        raise MalformedDataError(f"shape {show(sizes)} is not a list of sizes, each 0 or more")
    return check_limits(tuple(sizes))


def check_kernel_rank(shape: Shape) -> Shape:
    """Return the shape, or raise an error if it has more dims than sorts, factorizations and `scatter_add` take."""
    if len(shape) > MAX_KERNEL_RANK:
        raise TooLargeError(
            f"it takes at most {MAX_KERNEL_RANK} dims, and this tensor has {len(shape)}; reshape it first"
        )
    return shape


def check_limits(shape: Shape) -> Shape:
    """Return the shape, or raise an error if it has more dims or elements than the current limits allow."""
    allowed = limits.current.get()
    if len(shape) > allowed.rank:
        raise TooLargeError(f"a tensor has at most {allowed.rank} dims, and this one has {len(shape)}")
    if static_numel(shape) > allowed.elements:
        maximum = f"2^{allowed.elements.bit_length() - 1}" if allowed.elements.bit_count() == 1 else allowed.elements
        raise TooLargeError(f"shape {show(shape)} is too large: its sizes may multiply to at most {maximum}")
    return shape
