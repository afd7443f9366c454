"""Decompositions of `interpolate` that read the same source pixels as PyTorch's CPU kernels, unlike PyTorch's own.

A pixel's position depends on how each step is rounded, so the steps are done in float64 and rounded one by one. Sizes
are compared as tensors, since a branch on a size that varies would make Dynamo compile the function again.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

from tensord.spec.errors import MissingKernelError

aten = torch.ops.aten

_CUBIC_SLOPE = -0.75
_SMALL_OUTPUT = 128  # up to this height plus width, PyTorch uses its channels-last kernel whatever the layout


class _Axis(NamedTuple):
    """One dim to resample. `factor` is the caller's scale factor, if the output size came from one."""

    size: int
    new_size: int
    factor: float | None
    device: torch.device

    def number(self, value: Any) -> Tensor:
        return torch.scalar_tensor(value, dtype=torch.float64, device=self.device)

    def positions(self) -> Tensor:
        return torch.arange(self.new_size, device=self.device).double()

    def grows_by(self, factor: int) -> Tensor:
        return self.number(self.new_size) == self.number(self.size * factor)

    def step(self, dtype: torch.dtype, align_corners: bool = False) -> Tensor:
        """Return the distance in the input between two neighbouring output pixels."""
        if align_corners:
            gaps = self.number(self.new_size - 1)
            step = torch.where(gaps > 0, self.number(self.size - 1) / gaps, 0)
        elif self.factor is not None and self.factor > 0:
            step = self.number(1 / self.factor)
        else:
            step = self.number(self.size) / self.number(self.new_size)
        return _rounded(step, dtype)

    def sources(self, dtype: torch.dtype, align_corners: bool) -> Tensor:
        """Return the position in the input of the centre of each output pixel."""
        dtype = torch.promote_types(dtype, torch.float32)
        step = self.step(dtype, align_corners)
        return _rounded(self.positions() * step if align_corners else (self.positions() + 0.5) * step - 0.5, dtype)

    def nearest(self, is_exact: bool) -> Tensor:
        """Return the position that the channels-last kernel and the backward pass take for each output pixel."""
        if is_exact:
            return (self.positions() + 0.5) * self.step(torch.float32)
        step = torch.where(self.grows_by(1), 1, torch.where(self.grows_by(2), 0.5, self.step(torch.float32)))
        return self.positions() * step

    def pixel(self, source: Tensor) -> Tensor:
        """Return the index of the input pixel at or before each position."""
        return torch.minimum(source.floor(), self.number(self.size - 1)).clamp(min=0).long()


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).double()


def _axes(x: Tensor, sizes: Sequence[int], factors: Sequence[float | None]) -> dict[int, _Axis]:
    factors = [*factors, *[None] * (len(sizes) - len(factors))]
    return {dim: _Axis(x.shape[dim], sizes[dim - 2], factors[dim - 2], x.device) for dim in range(2, x.ndim)}


def _uses_channels_last_kernel(x: Tensor, axes: dict[int, _Axis]) -> Tensor:
    """Return whether PyTorch would use its channels-last kernel, whose pixels and weights differ from the other's."""
    number = axes[2].number
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    is_channels_last = layout is not None and x.is_contiguous(memory_format=layout)
    uses_it = number(x.shape[1] if is_channels_last else 0) > 3
    return uses_it | (number(axes[2].new_size + axes[3].new_size) <= _SMALL_OUTPUT) if x.ndim == 4 else uses_it


def _nearest(is_exact: bool, x: Tensor, sizes: Sequence[int], *factors: float | None) -> Tensor:
    axes, result = _axes(x, sizes, factors), x
    uses_channels_last_kernel = _uses_channels_last_kernel(x, axes)
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    for dim, axis in reversed(axes.items()):
        if is_exact:
            generic = axis.sources(dtype, align_corners=False).clamp(min=0) + 0.5
        else:
            generic = axis.positions() * axis.step(dtype)
        source = torch.where(uses_channels_last_kernel, axis.nearest(is_exact), generic)
        result = result[(*[slice(None)] * dim, axis.pixel(_rounded(source, torch.float32)))]
    return result.contiguous(memory_format=suggest_memory_format(x))


def _linear_taps(axis: _Axis, dtype: torch.dtype, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """Return the input pixels that make up each output pixel, as pairs of an index and a weight."""
    source = torch.where(axis.grows_by(1), axis.positions(), axis.sources(dtype, align_corners).clamp(min=0))
    left = axis.pixel(_rounded(source, torch.float32))
    right = torch.where(axis.grows_by(1), left, axis.pixel(left.double() + 1))
    fraction = _rounded((source - left).clamp(0, 1), dtype)
    return [(left, 1 - fraction), (right, fraction)]


def _cubic_taps(axis: _Axis, dtype: torch.dtype, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """Return the taps of cubic convolution, in the form of `_linear_taps`."""
    source = axis.sources(dtype, align_corners)
    left = torch.minimum(_rounded(source, torch.float32).floor(), axis.number(axis.size - 1))
    weights = cubic_weights((source - left).clamp(0, 1))
    return [(axis.pixel(left + offset), weight) for offset, weight in enumerate(weights, -1)]


def _inner_cubic(distance: Tensor, slope: float = _CUBIC_SLOPE) -> Tensor:
    return (distance - 1) * ((slope + 2) * distance * distance - distance - 1)


def _outer_cubic(distance: Tensor, slope: float = _CUBIC_SLOPE) -> Tensor:
    return slope * (distance - 1) * (distance - 2) ** 2


def cubic_weights(fraction: Tensor) -> tuple[Tensor, ...]:
    """Return the cubic convolution weights of four adjacent pixels, at `fraction` from the second to the third."""
    return _outer_cubic(1 + fraction), _inner_cubic(fraction), _inner_cubic(1 - fraction), _outer_cubic(2 - fraction)


def cubic_slopes(fraction: Tensor) -> tuple[Tensor, ...]:
    """Return the derivatives of `cubic_weights`."""

    def inner(distance: Tensor) -> Tensor:
        return (3 * (_CUBIC_SLOPE + 2) * distance - 2 * (_CUBIC_SLOPE + 3)) * distance

    def outer(distance: Tensor) -> Tensor:
        return _CUBIC_SLOPE * (distance - 2) * (3 * distance - 4)

    return outer(1 + fraction), inner(fraction), -inner(1 - fraction), -outer(2 - fraction)


class _Filter(NamedTuple):
    """The weight of a pixel by its distance, which is 0 from `radius` on."""

    radius: int
    weight: Callable[[Tensor], Tensor]


_FILTERS = {
    "bilinear": _Filter(1, lambda distance: 1 - distance),
    "bicubic": _Filter(2, lambda d: torch.where(d < 1, _inner_cubic(d, -0.5), _outer_cubic(d, -0.5))),
    "lanczos": _Filter(3, lambda distance: distance.sinc() * (distance / 3).sinc()),
}


def _filtered_taps(kind: _Filter, axis: _Axis, dtype: torch.dtype, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Return the indices and weights of antialiasing, which widens the filter when the image shrinks.

    Both have the dims (output pixels, taps).
    """
    step = axis.step(torch.promote_types(dtype, torch.float32), align_corners)
    stretch, centres = step.clamp(min=1), (axis.positions()[:, None] + 0.5) * step
    largest_step = axis.size // torch.sym_max(axis.new_size - 1, 1) + 1  # An exported size must be an integer.
    if axis.factor:
        largest_step = torch.sym_max(largest_step, math.ceil(1 / axis.factor))
    count = torch.sym_min(2 * kind.radius * largest_step + 1, axis.size)

    positions = (centres - kind.radius * stretch + 0.5).floor().clamp(min=0) + torch.arange(count, device=axis.device)
    distances = (positions + 0.5 - centres).abs() / stretch
    weights = torch.where((distances < kind.radius) & (positions < axis.size), kind.weight(distances), 0)
    total = weights.sum(1, keepdim=True)
    return axis.pixel(positions), weights / torch.where(total == 0, 1, total)


def _require_floats(x: Tensor) -> None:
    if not x.is_floating_point():  # PyTorch's fixed-point kernel rounds the weights, and again after each dim
        raise MissingKernelError(f"tensord lacks linear and cubic interpolation of {x.dtype}; convert it with float()")


def _scaled(x: Tensor, dim: int, weights: Tensor) -> Tensor:
    """Multiply the dims `dim` and `dim + 1` by a table of weights. A weight of 0 hides even a NaN."""
    weights = weights.to(x.dtype)[(..., *[None] * (x.ndim - dim - 2))]
    return torch.where(weights == 0, 0, x * weights)


def _antialiased(kind: _Filter, x: Tensor, sizes: Sequence[int], align_corners: bool, *factors: float | None) -> Tensor:
    _require_floats(x)
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    for dim, axis in reversed(_axes(x, sizes, factors).items()):
        if axis.size != axis.new_size:
            index, weights = _filtered_taps(kind, axis, x.dtype, align_corners)
            result = _scaled(result[(*[slice(None)] * dim, index)], dim, weights).sum(dim + 1)
    return result.to(x.dtype).clone(memory_format=suggest_memory_format(x))


def _weighted(
    find_taps: Callable[..., list[tuple[Tensor, Tensor]]],
    x: Tensor,
    sizes: Sequence[int],
    align_corners: bool,
    *factors: float | None,
) -> Tensor:
    _require_floats(x)
    dtype = torch.promote_types(x.dtype, torch.float32)
    axes, result = _axes(x, sizes, factors), x.to(dtype)
    for dim, axis in reversed(axes.items()):
        taps = [(index, weight.to(x.dtype).to(dtype)) for index, weight in find_taps(axis, x.dtype, align_corners)]
        if find_taps is _linear_taps and dtype != x.dtype:  # the channels-last kernel keeps its weights in float32
            is_wide = _uses_channels_last_kernel(x, axes)
            pairs = zip(find_taps(axis, dtype, align_corners), taps, strict=True)
            taps = [(index, torch.where(is_wide, wide.to(dtype), rounded)) for (index, wide), (_, rounded) in pairs]

        shape = (-1, *[1] * (x.ndim - 1 - dim))
        terms = [result[(*[slice(None)] * dim, index)] * weight.reshape(shape) for index, weight in taps]
        result = functools.reduce(torch.add, terms)
    return result.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def add_along(terms: Tensor, dim: int, index: Tensor, size: int) -> Tensor:
    """Return the gradient of indexing a dim of this size by the vector `index`."""
    zeros = terms.new_zeros((*terms.shape[:dim], size, *terms.shape[dim + 1 :]))
    return zeros.scatter_add(dim, index[(..., *[None] * (terms.ndim - 1 - dim))].expand_as(terms), terms)


def _backward(find_taps: Callable[..., Any], grad: Tensor, sizes: Sequence[int], shape: Any, *rest: Any) -> Tensor:
    """Spread each output pixel's gradient over its taps. `rest` is `align_corners` and the scale factors."""
    result = grad.to(torch.promote_types(grad.dtype, torch.float32))
    align_corners, *factors = (*rest, None, None, None)
    for dim in range(2, grad.ndim):
        axis = _Axis(shape[dim], sizes[dim - 2], factors[dim - 2], grad.device)
        taps = find_taps(axis, result.dtype, align_corners)
        index, weights = [torch.stack(each, 1) for each in zip(*taps, strict=True)] if type(taps) is list else taps
        terms = _scaled(result.unsqueeze(dim + 1), dim, weights).flatten(dim, dim + 1)
        result = add_along(terms, dim, index.flatten(), axis.size)
    return result.to(grad.dtype)


def _nearest_backward(is_exact: bool, grad: Tensor, sizes: Sequence[int], shape: Any, *factors: Any) -> Tensor:
    result = grad.to(torch.promote_types(grad.dtype, torch.float32))
    for dim, factor in zip(range(2, grad.ndim), (*factors, None, None, None), strict=False):
        axis = _Axis(shape[dim], sizes[dim - 2], factor, grad.device)
        result = add_along(result, dim, axis.pixel(_rounded(axis.nearest(is_exact), torch.float32)), axis.size)
    return result.to(grad.dtype)


def _by_size_or_factors(resample: Callable[..., Tensor], x: Tensor, sizes: Sequence[int] | None, *rest: Any) -> Tensor:
    """Run `resample` for an op's `vec` overload, whose last argument is a list of scale factors or None."""
    *options, factors = rest
    return resample(x, upsample_compute_output_size(x.shape, sizes, factors), *options, *(factors or ()))


_NEAREST = {
    f"{name}{dims}d": is_exact
    for name, is_exact in (("upsample_nearest", False), ("_upsample_nearest_exact", True))
    for dims in (1, 2, 3)
}
_TAPS = {
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _linear_taps),
    "upsample_bicubic2d": _cubic_taps,
}
_ANTIALIASED = {f"_upsample_{name}2d_aa": kind for name, kind in _FILTERS.items()}

_MODES: dict[str, Callable[..., Tensor]] = {
    **{name: functools.partial(_nearest, is_exact) for name, is_exact in _NEAREST.items()},
    **{name: functools.partial(_weighted, find_taps) for name, find_taps in _TAPS.items()},
}
# These replace decompositions that PyTorch applies before it consults our table.
INTERPOLATIONS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(aten, name).default: mode for name, mode in _MODES.items()},
    **{getattr(aten, name).vec: functools.partial(_by_size_or_factors, mode) for name, mode in _MODES.items()},
}

_OTHERS: dict[str, Callable[..., Tensor]] = {
    **{name: functools.partial(_antialiased, kind) for name, kind in _ANTIALIASED.items()},
    **{f"{name}_backward": functools.partial(_nearest_backward, is_exact) for name, is_exact in _NEAREST.items()},
    **{f"{name}_backward": functools.partial(_backward, find_taps) for name, find_taps in _TAPS.items()},
    **{
        f"{name}_backward": functools.partial(_backward, functools.partial(_filtered_taps, kind))
        for name, kind in _ANTIALIASED.items()
    },
}
DECOMPOSITIONS = {getattr(aten, name).default: function for name, function in _OTHERS.items()}
