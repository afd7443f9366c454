"""Ops that build a tensor by joining, repeating or shifting the elements of others."""

import functools
from collections.abc import Sequence
from typing import Literal

from tensord.spec import dtypes
from tensord.spec.dtypes import NAMES
from tensord.spec.errors import DTypeError, InvalidArgumentError, show
from tensord.spec.ops import creation, elementwise, indexing, views
from tensord.spec.ops.definition import MATRIX, VECTOR, Tag, composite, primitive
from tensord.spec.promotion import Scalar, common_dtype
from tensord.spec.sizes import (
    Size,
    are_equal,
    as_tuple,
    new_shape,
    require,
    require_broadcasts_to,
    size_max,
    statically_equal,
    with_size,
    wrap_axis,
)
from tensord.spec.tensor import Axes, DependsOnData, Tensor, TensorType

__all__ = ["concat", "diff", "pad", "repeat", "roll", "stack", "tile"]


def _first(arrays: Sequence[Tensor]) -> Tensor:
    if not arrays:
        raise InvalidArgumentError("arrays is empty; give at least one tensor")
    return arrays[0]


def _concat(arrays: Sequence[Tensor], axis: int | None) -> tuple[TensorType]:
    first, dtype = _first(arrays), common_dtype(*{x.dtype for x in arrays})
    if axis is None:
        return (TensorType((sum(x.size for x in arrays),), dtype),)
    dim = wrap_axis(axis, first.ndim)
    for x in arrays:
        fits = x.ndim == first.ndim and are_equal(with_size(x.shape, dim, 0), with_size(first.shape, dim, 0))
        require(fits, functools.partial("shapes {} and {} differ outside axis {}".format, first.shape, x.shape, dim))
    return (TensorType(with_size(first.shape, dim, sum(x.shape[dim] for x in arrays)), dtype),)


@primitive(_concat, arrays=[[1, 2], [3]])
def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    """Return the tensors concatenated along `axis`. With `axis=None`, they are flattened first."""


@composite(arrays=[[1, 2], [3, 4]])
def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    """Return the tensors, which must all have the same shape, stacked along a new axis."""
    shape = _first(arrays).shape
    for x in arrays:
        require(are_equal(x.shape, shape), functools.partial("the shapes {} and {} differ".format, shape, x.shape))
    return concat(tuple([views.expand_dims(x, axis) for x in arrays]), axis=axis)


def _repeat(x: Tensor, repeats: Tensor | int, axis: int | None) -> tuple[TensorType]:
    shape, dim = ((x.size,), 0) if axis is None else (x.shape, wrap_axis(axis, x.ndim))
    if not isinstance(repeats, Tensor):
        require(repeats >= 0, lambda: f"repeats is {show(repeats)}; use 0 or more")
        return (TensorType(new_shape(with_size(shape, dim, shape[dim] * repeats)), x.dtype),)
    if repeats.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"repeats must be integers, not {NAMES[repeats.dtype]}")
    require_broadcasts_to("repeats", repeats.shape, (shape[dim],))
    return (DependsOnData(x.dtype),)


@primitive(_repeat, Tag.DATA_DEPENDENT_SHAPE, x=[1, 2], repeats=2)
def repeat(x: Tensor, repeats: Tensor | Size, /, *, axis: int | None = None) -> Tensor:
    """Return `x` with each element along `axis` repeated, like `torch.repeat_interleave`.

    `repeats` is one count for all elements, or a vector with a count for each. Without an axis, `x` is flattened first.
    """


@composite(x=[1, 2], repetitions=[2, 2])
def tile(x: Tensor, repetitions: Size | Sequence[Size], /) -> Tensor:
    """Return the whole of `x` repeated along each axis, as many times as `repetitions` says.

    If `x.shape` and `repetitions` differ in length, the shorter one is extended with leading 1s.
    """
    counts = new_shape(repetitions)
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        repeated = views.broadcast_to(views.expand_dims(x, axis), (*x.shape[:axis], count, *x.shape[axis:]))
        x = repeated.reshape(with_size(x.shape, axis, count * x.shape[axis]))
    return x


@composite(x=VECTOR, shift=1)
def roll(x: Tensor, /, shift: Size | Sequence[Size], *, axis: Axes = None) -> Tensor:
    """Return `x` with its elements shifted by `shift` along `axis`. Those that pass the end reappear at the start.

    Without an axis, `x` is flattened, rolled, and restored to its shape.
    """
    if axis is None:
        return roll(x.ravel(), sum(as_tuple(shift)), axis=0).reshape(x.shape)
    axes = as_tuple(axis)
    shifts = shift if isinstance(shift, Sequence) else (shift,) * len(axes)
    if len(shifts) != len(axes):
        raise InvalidArgumentError(f"shift {show(shift)} and axis {show(axis)} differ in length")
    totals: dict[int, int] = {}
    for one_axis, steps in zip(axes, shifts, strict=True):
        dim = wrap_axis(one_axis, x.ndim)
        totals[dim] = totals.get(dim, 0) + steps
    for dim, steps in totals.items():
        cut = -steps % size_max(x.shape[dim], 1)
        x = concat((x[views.axis_key(dim, slice(cut, None))], x[views.axis_key(dim, slice(cut))]), axis=dim)
    return x


def _widths(pad_width: int | Sequence[int | Sequence[int]], rank: int) -> list[tuple[int, ...]]:
    """Return the padding before and after each dim."""
    items = list(pad_width) if isinstance(pad_width, Sequence) else [pad_width]
    is_flat = not any(isinstance(item, Sequence) for item in items)
    pairs = [as_tuple(item) for item in ([items] if is_flat and items else items)]  # type: ignore[arg-type]
    fits = len(pairs) in (1, rank)
    for pair in pairs:
        fits &= len(pair) in (1, 2) and (pair[0] >= 0) & (pair[-1] >= 0)
    advice = f"use a width, a pair of them, or a pair for each of the {rank} dims"
    require(fits, lambda: f"pad_width is {show(pad_width)}; {advice}")
    return [(pair[0], pair[-1]) for pair in (pairs if len(pairs) == rank else pairs * rank)]


@composite(x=MATRIX, pad_width=[[0, 0], [1, 2]])
def pad(
    x: Tensor,
    /,
    pad_width: Size | Sequence[Size | Sequence[Size]],
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    *,
    constant_values: Scalar = 0,
) -> Tensor:
    """Return `x` with elements added before and after each dim, like `numpy.pad`.

    `pad_width` is one width, one (before, after) pair, or a pair for each dim.
    """
    widths = _widths(pad_width, x.ndim)
    if mode == "constant":
        shape = [before + size + after for (before, after), size in zip(widths, x.shape, strict=True)]
        inside = tuple([slice(before, before + size) for (before, _), size in zip(widths, x.shape, strict=True)])
        return indexing.setitem(creation.full(shape, constant_values, dtype=x.dtype, device=x.device), inside, x)
    for axis, ((before, after), size) in enumerate(zip(widths, x.shape, strict=True)):
        if not statically_equal(before + after, 0):
            require(size > 0, lambda: f"mode {mode!r} has nothing to pad an empty dim with")
            indices = creation.arange(-before, size + after, device=x.device)
            if mode == "reflect":
                indices = size - 1 - abs(indices % size_max(2 * size - 2, 1) - (size - 1))
            x = indexing.take(
                x, elementwise.clip(indices, 0, size - 1) if mode == "edge" else indices % size, axis=axis
            )
    return x


@composite(x=VECTOR)
def diff(
    x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """Return the differences between neighbouring elements along `axis`, applied `n` times.

    `prepend` and `append` are joined to `x` first. For bool, the result is true where the neighbours differ.
    """
    axis = wrap_axis(axis, x.ndim)
    if not 0 <= n <= 1000:
        raise InvalidArgumentError(f"n is {n}; use 0 to 1000")
    if prepend is not None or append is not None:
        parts = [part for part in (prepend, x, append) if part is not None]
        edge = with_size(x.shape, axis, 1)
        x = concat(tuple([part if part.ndim else views.broadcast_to(part, edge) for part in parts]), axis=axis)
    for _ in range(n):
        later, earlier = x[views.axis_key(axis, slice(1, None))], x[views.axis_key(axis, slice(-1))]
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return x
