"""Decompositions of `interpolate` that read the same source pixels as PyTorch's CPU kernels, unlike PyTorch's own.

A pixel's position depends on how each step is rounded, so the steps are done in float64 and rounded one by one. Sizes
are compared as tensors, since a branch on a size that varies would make Dynamo compile the function again.
"""

import functools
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
            step = self.number(self.size - 1) / self.number(self.new_size - 1).clamp(min=1)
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
        positions = axis.positions()
        if is_exact:
            generic = axis.sources(dtype, align_corners=False).clamp(min=0) + 0.5
            channels_last = (positions + 0.5) * axis.step(torch.float32)
        else:
            generic = positions * axis.step(dtype)
            step = torch.where(axis.grows_by(1), 1, torch.where(axis.grows_by(2), 0.5, axis.step(torch.float32)))
            channels_last = positions * step
        source = torch.where(uses_channels_last_kernel, channels_last, generic)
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


def cubic_weights(fraction: Tensor) -> tuple[Tensor, ...]:
    """Return the cubic convolution weights of four adjacent pixels, at `fraction` from the second to the third."""

    def inner(distance: Tensor) -> Tensor:
        return (distance - 1) * ((_CUBIC_SLOPE + 2) * distance * distance - distance - 1)

    def outer(distance: Tensor) -> Tensor:
        return _CUBIC_SLOPE * (distance - 1) * (distance - 2) ** 2

    return outer(1 + fraction), inner(fraction), inner(1 - fraction), outer(2 - fraction)


def _weighted(
    find_taps: Callable[..., list[tuple[Tensor, Tensor]]],
    x: Tensor,
    sizes: Sequence[int],
    align_corners: bool,
    *factors: float | None,
) -> Tensor:
    if not x.is_floating_point():  # PyTorch's fixed-point kernel rounds the weights, and again after each dim
        raise MissingKernelError(f"tensord lacks linear and cubic interpolation of {x.dtype}; convert it with float()")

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


def _by_size_or_factors(resample: Callable[..., Tensor], x: Tensor, sizes: Sequence[int] | None, *rest: Any) -> Tensor:
    """Run `resample` for an op's `vec` overload, whose last argument is a list of scale factors or None."""
    *options, factors = rest
    return resample(x, upsample_compute_output_size(x.shape, sizes, factors), *options, *(factors or ()))


_MODES: dict[str, Callable[..., Tensor]] = {
    **{f"upsample_nearest{dims}d": functools.partial(_nearest, False) for dims in (1, 2, 3)},
    **{f"_upsample_nearest_exact{dims}d": functools.partial(_nearest, True) for dims in (1, 2, 3)},
    "upsample_linear1d": functools.partial(_weighted, _linear_taps),
    "upsample_bilinear2d": functools.partial(_weighted, _linear_taps),
    "upsample_trilinear3d": functools.partial(_weighted, _linear_taps),
    "upsample_bicubic2d": functools.partial(_weighted, _cubic_taps),
}
INTERPOLATIONS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(aten, name).default: mode for name, mode in _MODES.items()},
    **{getattr(aten, name).vec: functools.partial(_by_size_or_factors, mode) for name, mode in _MODES.items()},
}
