"""Lowerings of the activation functions and their backward ops. Half precision is computed in float32."""

import math
from typing import Any

import tensord as td
from tensord.spec import dtypes
from tensord.spec.tensor import Tensor
from tensord.torch._aten.operands import conjugate
from tensord.torch._aten.pointwise import clamp
from tensord.torch._aten.table import Output, lowers

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@lowers("hardtanh")
def _hardtanh(out: Output, x: Tensor, min_val: Any = -1, max_val: Any = 1) -> Tensor:
    return clamp(out, x, min_val, max_val)


@lowers("leaky_relu")
def _leaky_relu(out: Output, x: Tensor, negative_slope: float = 0.01) -> Tensor:
    x = out.widened.cast(x)
    return td.where(x > 0, x, x * negative_slope)


@lowers("elu")
def _elu(out: Output, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    x = out.widened.cast(x)
    return td.where(x > 0, x * scale, td.expm1(x * input_scale) * (alpha * scale))


@lowers("gelu")
def _gelu(out: Output, x: Tensor, *, approximate: Any = "none") -> Tensor:
    return td.gelu(x, approximate=approximate)


@lowers("relu")
def _relu(out: Output, x: Tensor) -> Tensor:
    """Use a primitive, which unlike our `relu` composite may overwrite its operand."""
    return td.maximum(x, False)


@lowers("threshold")
def _threshold(out: Output, x: Tensor, threshold: Any, value: Any) -> Tensor:
    return td.where(out.widened.cast(x) <= out.widened.cast(threshold), out.number(value), out.cast(x))


@lowers("threshold_backward")
def _threshold_backward(out: Output, gradient: Tensor, x: Tensor, threshold: Any) -> Tensor:
    wide = out.widened if threshold else out
    return td.where(wide.cast(x) <= wide.cast(threshold), 0, gradient)


@lowers("hardshrink_backward softshrink_backward")
def _shrink_backward(out: Output, gradient: Tensor, x: Tensor, lambd: Any) -> Tensor:
    return td.where(abs(x) <= out.cast(lambd), 0, gradient)


@lowers("gelu_backward")
def _gelu_backward(out: Output, gradient: Tensor, x: Tensor, *, approximate: str = "none") -> Any:
    gradient, x = out.widened.cast(gradient), out.widened.cast(x)
    square = x * x
    if approximate == "tanh":
        odd = td.tanh(x * (square * (_GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE))
        density = (1 - odd * odd) * (square * (1.5 * _GELU_SCALE * _GELU_CUBIC) + 0.5 * _GELU_SCALE)
    else:
        odd = td.erf(x * math.sqrt(0.5))
        density = td.exp(square * -0.5) * (0.5 * _GELU_SCALE)
    return gradient * (odd * 0.5 + 0.5 + x * density)


@lowers("sigmoid")
def _sigmoid(out: Output, x: Tensor) -> Tensor:
    x = out.cast(x)
    return td.reciprocal(1 + td.exp(-x)) if x.dtype in dtypes.COMPLEXES else td.sigmoid(x)


@lowers("sigmoid_backward")
def _sigmoid_backward(out: Output, gradient: Tensor, y: Tensor) -> Any:
    y = conjugate(out.widened.cast(y))
    return out.widened.cast(gradient) * (1 - y) * y


@lowers("tanh_backward")
def _tanh_backward(out: Output, gradient: Tensor, y: Tensor) -> Any:
    y = conjugate(out.widened.cast(y))
    return out.widened.cast(gradient) * (1 - y * y)


@lowers("silu")
def _silu(out: Output, x: Tensor) -> Any:
    x = out.widened.cast(x)
    return x / (1 + td.exp(-x))


@lowers("silu_backward")
def _silu_backward(out: Output, gradient: Tensor, x: Tensor) -> Any:
    x = out.widened.cast(x)
    sigmoid = _sigmoid(out.widened, x)
    return out.widened.cast(gradient) * sigmoid * conjugate(1 + x * (1 - sigmoid))
