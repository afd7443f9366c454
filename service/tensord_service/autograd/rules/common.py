"""How a rule is written, and the helpers that rules share.

A rule has a function for each differentiable argument. It gives that argument's cotangent, or None for zeros. The
result may still be broadcast, of another dtype, or complex. A function names what it needs, and the tape keeps no more:

    g       the cotangent of the op's first result
    gs      those of all its results, with None for zeros
    out     the result, or a list of them
    like    the shape, dtype and device of this argument
    likes   all the op's arguments, with only those facts of each tensor
    any argument of the op

A complex cotangent `g` pairs with a change `dz` as `real(g * dz)`, as in JAX. So a holomorphic op has one rule for real
and complex numbers, with no conjugate in it.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from tensord.spec import dtypes
from tensord.spec.dtypes import DType
from tensord.spec.ops import creation, reductions, views
from tensord.spec.sizes import Shape, is_broadcast_size, statically_equal
from tensord.spec.tensor import Tensor

Rules: TypeAlias = dict[str, dict[str, Callable[..., Any]]]


class Like(NamedTuple):
    shape: Shape
    dtype: DType
    device: str

    @classmethod
    def of(cls, x: Tensor) -> "Like":
        return cls(x.shape, x.dtype, x.device)


class Part(NamedTuple):
    """A cotangent that is zero but for `values` at `key`, which holds no tensor."""

    key: tuple[Any, ...]
    values: Tensor


class Derivative:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._names = function, tuple(inspect.signature(function).parameters)
        self.needs = frozenset(self._names) - {"g", "gs", "like"}

    def __call__(self, known: Mapping[str, Any]) -> Any:
        return self._function(*[known[name] for name in self._names])


def widening(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of several steps, which half precision would overflow or cancel in: it sees float32 instead."""

    def widened(value: Any) -> Any:
        if isinstance(value, list):
            return [widened(item) for item in value]
        return value.astype(dtypes.float32) if isinstance(value, Tensor) and value.dtype in dtypes.HALVES else value

    return functools.wraps(function)(lambda *known: function(*map(widened, known)))


def zeros(like: Like | Tensor, shape: Shape | None = None) -> Tensor:
    """A broadcast, which takes no memory."""
    zero = creation.zeros((), dtype=like.dtype, device=like.device)
    return views.broadcast_to(zero, like.shape if shape is None else shape)


def as_tensor(operand: Any, like: Like | Tensor) -> Tensor:
    """An operand, which may have been a Python scalar, in the dtype of `like`."""
    if isinstance(operand, Tensor):
        return operand if operand.dtype == like.dtype else operand.astype(like.dtype)
    return creation.full((), operand, dtype=like.dtype, device=like.device)


def summed_to(x: Tensor, shape: Shape) -> Tensor:
    """The transpose of a broadcast from `shape`."""
    if statically_equal(x.shape, shape):
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [
        dim
        for dim in range(-x.ndim, 0)
        if is_broadcast_size(padded[dim]) and not statically_equal(x.shape[dim], padded[dim])
    ]
    return (reductions.sum(x, axis=axes) if axes else x).reshape(shape)
