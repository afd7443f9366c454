"""How a derivative rule is written, and the helpers that rules share.

A rule has one function for each differentiable argument. The function returns that argument's gradient (also called its
cotangent), or None if it is zero. The backward pass then undoes any broadcasting and converts it to the argument's
dtype. The function's parameter names say what it needs, and the tape saves nothing else:

    g       the gradient of the op's first result
    gs      the gradients of all its results, with None for those that are zero
    out     the op's result, or a list of its results
    like    the shape, dtype and device of this argument, as a `TensorInfo`
    likes   all the op's arguments, with a `TensorInfo` in place of each tensor
    others  the op's argument of that name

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


class TensorInfo(NamedTuple):
    """A tensor's shape, dtype and device. Saving these does not keep the tensor's memory alive."""

    shape: Shape
    dtype: DType
    device: str

    @classmethod
    def of(cls, x: Tensor) -> "TensorInfo":
        return cls(x.shape, x.dtype, x.device)


class SliceGradient(NamedTuple):
    """A gradient that is zero except for `values` at the index `key`, which must contain no tensor."""

    key: tuple[Any, ...]
    values: Tensor


class Derivative:
    """One function of a rule. `needs` has the names of the values that the forward pass must save for it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._names = function, tuple(inspect.signature(function).parameters)
        self.needs = frozenset(self._names) - {"g", "gs", "like"}

    def __call__(self, values: Mapping[str, Any]) -> Any:
        return self._function(*[values[name] for name in self._names])


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a rule's function compute in float32 where half precision would overflow or lose digits."""

    def widened(value: Any) -> Any:
        if isinstance(value, list):
            return [widened(item) for item in value]
        return value.astype(dtypes.float32) if isinstance(value, Tensor) and value.dtype in dtypes.HALVES else value

    return functools.wraps(function)(lambda *values: function(*map(widened, values)))


def zeros(like: TensorInfo | Tensor, shape: Shape | None = None) -> Tensor:
    """Return zeros as a broadcast scalar, which takes no memory."""
    zero = creation.zeros((), dtype=like.dtype, device=like.device)
    return views.broadcast_to(zero, like.shape if shape is None else shape)


def as_tensor(operand: Any, like: TensorInfo | Tensor) -> Tensor:
    """Convert an operand, which may be a Python scalar, to a tensor with the dtype of `like`."""
    if isinstance(operand, Tensor):
        return operand if operand.dtype == like.dtype else operand.astype(like.dtype)
    return creation.full((), operand, dtype=like.dtype, device=like.device)


def summed_to(x: Tensor, shape: Shape) -> Tensor:
    """Sum `x` over the dims along which `shape` was broadcast, as PyTorch's `sum_to_size` does."""
    if statically_equal(x.shape, shape):
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [
        dim
        for dim in range(-x.ndim, 0)
        if is_broadcast_size(padded[dim]) and not statically_equal(x.shape[dim], padded[dim])
    ]
    return (reductions.sum(x, axis=axes) if axes else x).reshape(shape)
