"""Rules for reductions."""

import math

from tensord.spec import dtypes
from tensord.spec.ops import creation, joining, reductions, views
from tensord.spec.ops import elementwise as e
from tensord.spec.ops.scans import cumprod
from tensord.spec.sizes import Shape, with_size, wrap_axes
from tensord.spec.tensor import Axes, Tensor
from tensord_service.autograd.rules.common import Like, Rules, as_tensor, widening


def _kept(result: Tensor, shape: Shape, axis: Axes) -> Tensor:
    return result.reshape(reductions.reduced_shape(shape, axis, True))


def _sum(g: Tensor, like: Like, axis: Axes) -> Tensor:
    if g.dtype in dtypes.FLOATS:  # a cast after the broadcast would fill a whole tensor
        g = as_tensor(g, like)
    return views.broadcast_to(_kept(g, like.shape, axis), like.shape)


def product_of_others(x: Tensor) -> Tensor:
    """For each element, that of the others along the last dim. It divides by nothing, so it is exact at a zero."""
    ones = creation.ones(with_size(x.shape, x.ndim - 1, 1), dtype=x.dtype, device=x.device)
    before = cumprod(joining.concat((ones, x), axis=-1), -1)[..., :-1]
    return before * cumprod(joining.concat((x, ones), axis=-1), -1, reverse=True)[..., 1:]


@widening
def _prod(g: Tensor, x: Tensor, axis: Axes) -> Tensor:
    axes = wrap_axes(axis, x.ndim)
    last = list(range(x.ndim - len(axes), x.ndim))
    moved = views.moveaxis(as_tensor(x, g), axes, last)
    lines = moved.reshape(*moved.shape[: x.ndim - len(axes)], reductions.reduced_count(x.shape, axis))
    return _kept(g, x.shape, axis) * views.moveaxis(product_of_others(lines).reshape(moved.shape), last, axes)


def _extreme(g: Tensor, x: Tensor, out: Tensor, axis: Axes) -> Tensor:
    """Ties share the gradient evenly."""
    chosen = (x == _kept(out, x.shape, axis)) | e.isnan(x)
    count = reductions.sum(chosen, axis=axis, dtype=dtypes.compute_dtype(g.dtype), keepdims=True)
    return e.where(chosen, _kept(g, x.shape, axis) / count, 0)


def _over_result(x: Tensor, out: Tensor, axis: Axes) -> Tensor:
    """`x` over the result of its reduction. At the cusp where that is 0, the gradient is 0.

    This quotient is near 1 at any scale, whereas the reciprocal of the result may overflow or underflow.
    """
    out = _kept(out, x.shape, axis)
    return x / e.where(out == 0, math.inf, out)


@widening
def _var(g: Tensor, x: Tensor, axis: Axes, correction: float) -> Tensor:
    weight = _kept(g, x.shape, axis) * (2 / reductions.degrees_of_freedom(x.shape, axis, correction))
    return weight * e.conj(reductions.subtract_mean(x, axis))


@widening
def _std(g: Tensor, x: Tensor, out: Tensor, axis: Axes, correction: float) -> Tensor:
    weight = _kept(g, x.shape, axis) / reductions.degrees_of_freedom(x.shape, axis, correction)
    return weight * _over_result(e.conj(reductions.subtract_mean(x, axis)), out, axis)


@widening
def _vector_norm(g: Tensor, x: Tensor, out: Tensor, axis: Axes, ord: float) -> Tensor | None:
    if ord == 0:
        return None
    if ord == 2:
        return _kept(g, x.shape, axis) * _over_result(e.conj(x), out, axis)
    sizes, direction = abs(x), e.conj(e.sign(x))
    if math.isinf(ord):
        return direction * _extreme(g, sizes, out, axis)
    g, out = _kept(g, x.shape, axis), _kept(out, x.shape, axis)
    is_cusp = (sizes == 0) | (out == 0)
    return e.where(is_cusp, 0, g * direction * (e.where(is_cusp, 1, sizes) / e.where(out == 0, 1, out)) ** (ord - 1))


RULES: Rules = {
    "sum": {"x": _sum},
    "prod": {"x": _prod},
    "max": {"x": _extreme},
    "min": {"x": _extreme},
    # Composites whose bodies would keep many temporaries, or give NaN where the result is 0.
    "var": {"x": _var},
    "std": {"x": _std},
    "linalg.vector_norm": {"x": _vector_norm},
}
