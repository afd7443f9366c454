"""Activations and normalizations. Integers give float64, and half precision is computed in float32."""

import math
from typing import Literal

from tensord.spec.dtypes import DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops import creation, elementwise, gradients, reductions
from tensord.spec.ops.definition import MATRIX, VECTOR, Tag, composite
from tensord.spec.sizes import require_broadcasts_to, statically_equal
from tensord.spec.tensor import Axes, Tensor

__all__ = ["gelu", "layer_norm", "log_softmax", "logsumexp", "relu", "rsqrt", "sigmoid", "softmax"]


def _widened(x: Tensor) -> tuple[Tensor, DType]:
    elementwise.ordered(x.dtype)
    return reductions.upcast(x)


@composite(Tag.POINTWISE, x=VECTOR)
def rsqrt(x: Tensor, /) -> Tensor:
    """`1 / sqrt(x)`."""
    x, dtype = reductions.upcast(x)
    return elementwise.reciprocal(elementwise.sqrt(x)).astype(dtype)


@composite(Tag.POINTWISE, x=VECTOR)
def sigmoid(x: Tensor, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    x, dtype = _widened(x)
    return elementwise.reciprocal(1 + elementwise.exp(-x)).astype(dtype)


@composite(Tag.POINTWISE, x=[-1.0, 2.0])
def relu(x: Tensor, /) -> Tensor:
    """`maximum(x, 0)`."""
    return elementwise.maximum(x, False)


@composite(Tag.POINTWISE, x=VECTOR)
def gelu(x: Tensor, /, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x` times the normal distribution function at `x`, or its approximation by `tanh`, which GPT-2 uses."""
    x, dtype = _widened(x)
    if approximate == "tanh":
        odd = elementwise.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    else:
        odd = elementwise.erf(x * math.sqrt(0.5))
    return (0.5 * x * (1 + odd)).astype(dtype)


def _peak(x: Tensor, axis: Axes) -> Tensor:
    """A shift that cancels out, so it needs no gradient."""
    if statically_equal(reductions.reduced_count(x.shape, axis), 0):
        return creation.zeros(reductions.reduced_shape(x.shape, axis, True), dtype=x.dtype, device=x.device)
    return gradients.stop_gradient(x).max(axis, keepdims=True)


@composite(Tag.AUTOCAST_FLOAT32, Tag.KEEPS_POSITIONS, x=MATRIX)
def softmax(x: Tensor, /, axis: Axes = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`, without overflow."""
    x, dtype = _widened(x)
    weights = elementwise.exp(x - _peak(x, axis))
    return (weights / weights.sum(axis, keepdims=True)).astype(dtype)


@composite(Tag.AUTOCAST_FLOAT32, Tag.KEEPS_POSITIONS, x=MATRIX)
def log_softmax(x: Tensor, /, axis: Axes = -1) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    x, dtype = _widened(x)
    shifted = x - _peak(x, axis)
    return (shifted - elementwise.log(elementwise.exp(shifted).sum(axis, keepdims=True))).astype(dtype)


@composite(Tag.REDUCTION, Tag.KEEPS_POSITIONS, x=MATRIX, axis=1)
def logsumexp(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `axis`, without overflow."""
    x, dtype = _widened(x)
    peak = _peak(x, axis)
    peak = elementwise.where(elementwise.isinf(peak), 0, peak)
    total = elementwise.log(elementwise.exp(x - peak).sum(axis, keepdims=keepdims))
    return (total + peak.reshape(total.shape)).astype(dtype)


@composite(Tag.AUTOCAST_FLOAT32, Tag.KEEPS_POSITIONS, x=MATRIX)
def layer_norm(
    x: Tensor, /, weight: Tensor | None = None, bias: Tensor | None = None, *, axis: Axes = -1, eps: float = 1e-5
) -> Tensor:
    """`x` scaled to mean 0 and variance 1 over `axis`, then times `weight`, plus `bias`. It keeps the dtype of `x`."""
    if not eps >= 0:
        raise InvalidArgumentError(f"eps is {eps}; use 0 or more")
    x, dtype = _widened(x)
    result = reductions.subtract_mean(x, axis) / elementwise.hypot(x.std(axis, keepdims=True), math.sqrt(eps))
    for name, given, apply in (("weight", weight, elementwise.multiply), ("bias", bias, elementwise.add)):
        if given is not None:
            require_broadcasts_to(name, given.shape, x.shape)
            result = apply(result, given)
    return result.astype(dtype)
