"""Derivative rules for reductions."""

import math

from tensord.spec import dtypes
from tensord.spec.ops import creation, joining, reductions, views
from tensord.spec.ops import elementwise as e
from tensord.spec.ops.scans import cumprod
from tensord.spec.sizes import Shape, with_size, wrap_axes
from tensord.spec.tensor import Axes, Tensor
from tensord_service.autograd.rules.common import Rules, TensorInfo, as_tensor, in_float32


def _keepdims(result: Tensor, shape: Shape, axis: Axes) -> Tensor:
    """Reshape a reduction's result, or its gradient, as if `keepdims` had been true."""
    return result.reshape(reductions.reduced_shape(shape, axis, True))


def _sum(g: Tensor, like: TensorInfo, axis: Axes) -> Tensor:
    if g.dtype in dtypes.FLOATS:  # a cast after the broadcast would fill a whole tensor
        g = as_tensor(g, like)
    return views.broadcast_to(_keepdims(g, like.shape, axis), like.shape)


def product_of_others(x: Tensor) -> Tensor:
    """Return, for each element, the product of the others along the last dim.

    It uses no division, so it is exact where an element is zero.
    """
    ones = creation.ones(with_size(x.shape, x.ndim - 1, 1), dtype=x.dtype, device=x.device)
    before = cumprod(joining.concat((ones, x), axis=-1), -1)[..., :-1]
    return before * cumprod(joining.concat((x, ones), axis=-1), -1, reverse=True)[..., 1:]


@in_float32
def _prod(g: Tensor, x: Tensor, axis: Axes) -> Tensor:
    axes = wrap_axes(axis, x.ndim)
    last = list(range(x.ndim - len(axes), x.ndim))
    moved = views.moveaxis(as_tensor(x, g), axes, last)
    rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], reductions.reduced_count(x.shape, axis))
    return _keepdims(g, x.shape, axis) * views.moveaxis(product_of_others(rows).reshape(moved.shape), last, axes)


def _min_or_max(g: Tensor, x: Tensor, out: Tensor, axis: Axes) -> Tensor:
    """Send the gradient to the extreme elements, and share it evenly among ties."""
    chosen = (x == _keepdims(out, x.shape, axis)) | e.isnan(x)
    count = reductions.sum(chosen, axis=axis, dtype=dtypes.compute_dtype(g.dtype), keepdims=True)
    return e.where(chosen, _keepdims(g, x.shape, axis) / count, 0)


def _over_result(x: Tensor, out: Tensor, axis: Axes) -> Tensor:
    """Divide `x` by the result of its reduction. Where that result is 0, the gradient is taken to be 0.

    This quotient is near 1 at any scale, whereas the reciprocal of the result may overflow or underflow.
    """
    out = _keepdims(out, x.shape, axis)
    return x / e.where(out == 0, math.inf, out)


@in_float32
def _var(g: Tensor, x: Tensor, axis: Axes, correction: float) -> Tensor:
    weight = _keepdims(g, x.shape, axis) * (2 / reductions.degrees_of_freedom(x.shape, axis, correction))
    return weight * e.conj(reductions.subtract_mean(x, axis))


@in_float32
def _std(g: Tensor, x: Tensor, out: Tensor, axis: Axes, correction: float) -> Tensor:
    weight = _keepdims(g, x.shape, axis) / reductions.degrees_of_freedom(x.shape, axis, correction)
    return weight * _over_result(e.conj(reductions.subtract_mean(x, axis)), out, axis)


@in_float32
def _vector_norm(g: Tensor, x: Tensor, out: Tensor, axis: Axes, ord: float) -> Tensor | None:
    if ord == 0:
        return None
    if ord == 2:
        return _keepdims(g, x.shape, axis) * _over_result(e.conj(x), out, axis)
    magnitudes, direction = abs(x), e.conj(e.sign(x))
    if math.isinf(ord):
        return direction * _min_or_max(g, magnitudes, out, axis)
    g, out = _keepdims(g, x.shape, axis), _keepdims(out, x.shape, axis)
    is_cusp = (magnitudes == 0) | (out == 0)
    ratios = e.where(is_cusp, 1, magnitudes) / e.where(out == 0, 1, out)
    return e.where(is_cusp, 0, g * direction * ratios ** (ord - 1))


RULES: Rules = {
    "sum": {"x": _sum},
    "prod": {"x": _prod},
    "max": {"x": _min_or_max},
    "min": {"x": _min_or_max},
    "bincount": {"weights": lambda g, x: g[x.astype(dtypes.int64)]},
    # Decomposing these composites would save many temporaries, or give NaN where the result is 0.
    "var": {"x": _var},
    "std": {"x": _std},
    "linalg.vector_norm": {"x": _vector_norm},
}
