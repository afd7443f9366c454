"""Sizes and shapes.

A rule never branches on a size. It uses arithmetic, comparisons joined by `&` and `|`, and the helpers here, so that
it holds unchanged for a symbolic size. A rank is always a plain integer. To a type checker a `SymInt` is an `int`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, TypeAlias

from tensord.spec import limits
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, OutOfRangeError, TooLargeError, show
from tensord.spec.symbolic import values
from tensord.spec.symbolic.guards import guard
from tensord.spec.symbolic.values import SymBool, SymInt, UndecidedError

Size: TypeAlias = Annotated[int, "size"]  # as an op's parameter, it takes an expression too
Condition: TypeAlias = bool
Shape: TypeAlias = tuple[Size, ...]

MAX_RANK = limits.CEILINGS.rank
MAX_KERNEL_RANK = 32  # for some kernels: beyond it NumPy's sorts and factorizations fail, and its `add.at` crashes


def require(
    condition: Condition, message: Callable[[], str], error: type[InvalidArgumentError] = InvalidArgumentError
) -> None:
    """What a rule demands of sizes. Where that depends on a symbol, it becomes a guard."""
    if isinstance(condition, SymBool):
        guard(condition)
    elif not condition:
        raise error(message())


def size_min(a: Size, b: Size) -> Size:
    return values.extreme("Least", a, b) if isinstance(a, SymInt) or isinstance(b, SymInt) else min(a, b)


def size_max(a: Size, b: Size) -> Size:
    return values.extreme("Most", a, b) if isinstance(a, SymInt) or isinstance(b, SymInt) else max(a, b)


def size_where(condition: Condition, a: Size, b: Size) -> Size:
    return values.chosen(condition, a, b) if isinstance(condition, SymBool) else a if condition else b


def as_float(size: Size) -> float:
    """For a scalar operand. Only shapes are made of symbolic sizes, so any float will do for one."""
    return math.nan if isinstance(size, SymInt) else float(size)


def statically_equal(a: object, b: object) -> bool:
    """Whether two sizes or shapes are equal whatever their symbols are."""
    try:
        return bool(a == b)
    except UndecidedError:
        return False


def are_equal(a: Sequence[Size], b: Sequence[Size]) -> Condition:
    equal = len(a) == len(b)
    for one, other in zip(a, b, strict=False):
        equal &= one == other
    return equal


def broadcast(*shapes: Shape, error: type[InvalidArgumentError] = InvalidArgumentError) -> Shape:
    result = shapes[0] if shapes else ()
    for shape in shapes[1:]:
        if shape and not statically_equal(shape, result):
            rank = max(len(shape), len(result))
            pairs = list(zip(*[(1,) * (rank - len(s)) + s for s in (result, shape)], strict=True))
            met = [_met(a, b) for a, b in pairs]
            if any(size is None for size in met):
                raise error(f"the shapes {result} and {shape} do not broadcast: sizes must be equal, or 1")
            result = tuple(met)  # type: ignore[arg-type]
    return result


def _met(a: Size, b: Size) -> Size | None:
    if type(a) is int and type(b) is int:
        return b if a == 1 else a if b in (a, 1) else None
    a, b = sorted((a, b), key=lambda size: (is_broadcast_size(size), isinstance(size, SymInt), len(str(size))))
    if (fits := _fits(b, a)) is False:
        return None
    require(fits, str)
    return a


def is_broadcast_size(size: Size) -> bool:
    """Whether a broadcast repeats this size: it is 1, or like `min(N, 1)` at most that."""
    return (size <= 1) is True if isinstance(size, SymInt) else size == 1


def _fits(size: Size, wanted: Size) -> Condition:
    """Two symbolic sizes are taken to be equal, as in PyTorch. Beside a number, one may also be 1."""
    are_symbolic = isinstance(size, SymInt) and isinstance(wanted, SymInt)
    return size == wanted if are_symbolic and not is_broadcast_size(size) else (size == 1) | (size == wanted)


def require_broadcasts_to(name: str, shape: Shape, target: Shape) -> None:
    fits = len(shape) <= len(target)
    for size, wanted in zip(reversed(shape), reversed(target), strict=False):
        fits &= _fits(size, wanted)
    require(fits, lambda: f"{name} has shape {shape}, which does not broadcast to {target}")


def slice_span(part: slice, size: Size) -> tuple[Size, Size]:
    """Where a slice starts, if it takes anything, and its length."""
    if not values.is_symbolic(size, part.start, part.stop):
        taken = range(*part.indices(size))
        return taken.start, len(taken)
    step = part.step or 1
    # Count from the end that the slice starts at. A bound is clamped only on the side where that matters.
    start, stop = (None if b is None else b if step > 0 else -1 - b for b in (part.start, part.stop))
    start = 0 if start is None else size_where(start < 0, size_max(start + size, 0), start)
    stop = size if stop is None else size_where(stop < 0, stop + size, size_min(stop, size))
    span = size_min(size_max(stop - start, 0), size)
    return start if step > 0 else size - 1 - start, (span + abs(step) - 1) // abs(step)


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def as_tuple(given: int | Sequence[int]) -> tuple[int, ...]:
    return (given,) if isinstance(given, int | SymInt) else tuple(given)


def static_numel(shape: Shape) -> Size:
    """The number of elements of a shape, with each size that is 0 or symbolic counted as 1."""
    return math.prod([size for size in shape if type(size) is int and size])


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
    return check_limits(shape)


def validate_shape(sizes: object) -> Shape:
    """A shape that came from outside."""
    if not isinstance(sizes, list | tuple) or not all(type(size) is int and size >= 0 for size in sizes):
        raise MalformedDataError(f"shape {show(sizes)} is not a list of sizes, each 0 or more")
    return check_limits(tuple(sizes))


def check_kernel_rank(shape: Shape) -> Shape:
    if len(shape) > MAX_KERNEL_RANK:
        raise TooLargeError(
            f"it takes at most {MAX_KERNEL_RANK} dims, and this tensor has {len(shape)}; reshape it first"
        )
    return shape


def check_limits(shape: Shape) -> Shape:
    own = limits.current.get()
    if len(shape) > own.rank:
        raise TooLargeError(f"a tensor has at most {own.rank} dims, and this one has {len(shape)}")
    if static_numel(shape) > own.elements:
        most = f"2^{own.elements.bit_length() - 1}" if own.elements.bit_count() == 1 else own.elements
        raise TooLargeError(f"shape {show(shape)} is too large: its sizes may multiply to at most {most}")
    return shape
