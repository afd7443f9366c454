"""Activation and normalization functions. They compute integers in float64, and half precision in float32."""

import math
from typing import Literal

from tensord.spec.dtypes import DType
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops import creation, elementwise, gradients, reductions
from tensord.spec.ops.definition import MATRIX, VECTOR, Tag, composite
from tensord.spec.sizes import require_broadcasts_to, statically_equal
from tensord.spec.tensor import Axes, Tensor

__all__ = ["gelu", "layer_norm", "log_softmax", "logsumexp", "relu", "rsqrt", "sigmoid", "softmax"]


def _upcast_real(x: Tensor) -> tuple[Tensor, DType]:
    elementwise.ordered(x.dtype)
    return reductions.upcast(x)


@composite(Tag.POINTWISE, x=VECTOR)
def rsqrt(x: Tensor, /) -> Tensor:
    """Return the reciprocal square root of each element, `1 / sqrt(x)`."""
    x, dtype = reductions.upcast(x)
    return elementwise.reciprocal(elementwise.sqrt(x)).astype(dtype)


@composite(Tag.POINTWISE, x=VECTOR)
def sigmoid(x: Tensor, /) -> Tensor:
    """Return the logistic function of each element, `1 / (1 + exp(-x))`."""
    x, dtype = _upcast_real(x)
    return elementwise.reciprocal(1 + elementwise.exp(-x)).astype(dtype)


@composite(Tag.POINTWISE, x=[-1.0, 2.0])
def relu(x: Tensor, /) -> Tensor:
    """Return `maximum(x, 0)` for each element. The result has the dtype of `x`."""
    return elementwise.maximum(x, False)


@composite(Tag.POINTWISE, x=VECTOR)
def gelu(x: Tensor, /, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """Return each element times the standard normal cumulative distribution function of that element.

    With `approximate="tanh"`, the approximation that GPT-2 uses is computed instead.
    """
    x, dtype = _upcast_real(x)
    if approximate == "tanh":
        odd = elementwise.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    else:
        odd = elementwise.erf(x * math.sqrt(0.5))
    return (0.5 * x * (1 + odd)).astype(dtype)


def stabilizing_max(x: Tensor, axis: Axes) -> Tensor:
    """Return the maximum to subtract before `exp`. It cancels out of the result, so it needs no gradient."""
    if statically_equal(reductions.reduced_count(x.shape, axis), 0):
        return creation.zeros(reductions.reduced_shape(x.shape, axis, True), dtype=x.dtype, device=x.device)
    return gradients.stop_gradient(x).max(axis, keepdims=True)


@composite(Tag.AUTOCAST_FLOAT32, Tag.KEEPS_POSITIONS, x=MATRIX)
def softmax(x: Tensor, /, axis: Axes = -1) -> Tensor:
    """Return `exp(x)` scaled to sum to 1 along `axis`, computed without overflow."""
    x, dtype = _upcast_real(x)
    weights = elementwise.exp(x - stabilizing_max(x, axis))
    return (weights / weights.sum(axis, keepdims=True)).astype(dtype)


@composite(Tag.AUTOCAST_FLOAT32, Tag.KEEPS_POSITIONS, x=MATRIX)
def log_softmax(x: Tensor, /, axis: Axes = -1) -> Tensor:
    """Return the logarithm of `softmax(x, axis)`, computed without underflow."""
    x, dtype = _upcast_real(x)
    shifted = x - stabilizing_max(x, axis)
    return (shifted - elementwise.log(elementwise.exp(shifted).sum(axis, keepdims=True))).astype(dtype)


@composite(Tag.REDUCTION, Tag.KEEPS_POSITIONS, x=MATRIX, axis=1)
def logsumexp(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return `log(sum(exp(x)))` along `axis`, computed without overflow."""
    x, dtype = _upcast_real(x)
    shift = stabilizing_max(x, axis)
    shift = elementwise.where(elementwise.isinf(shift), 0, shift)
    total = elementwise.log(elementwise.exp(x - shift).sum(axis, keepdims=keepdims))
    return (total + shift.reshape(total.shape)).astype(dtype)


@composite(Tag.AUTOCAST_FLOAT32, Tag.KEEPS_POSITIONS, x=MATRIX)
def layer_norm(
    x: Tensor, /, weight: Tensor | None = None, bias: Tensor | None = None, *, axis: Axes = -1, eps: float = 1e-5
) -> Tensor:
    """Return `x` normalized to mean 0 and variance 1 over `axis`, then multiplied by `weight` and added to `bias`.

    `eps` is added to the variance. A floating `x` keeps its dtype, whatever the dtypes of `weight` and `bias` are.
    """
    if not eps >= 0:
        raise InvalidArgumentError(f"eps is {eps}; use 0 or more")
    x, dtype = _upcast_real(x)
    result = reductions.subtract_mean(x, axis) / elementwise.hypot(x.std(axis, keepdims=True), math.sqrt(eps))
    for name, parameter, apply in (("weight", weight, elementwise.multiply), ("bias", bias, elementwise.add)):
        if parameter is not None:
            require_broadcasts_to(name, parameter.shape, x.shape)
            result = apply(result, parameter)
    return result.astype(dtype)
