"""Decompositions of `grid_sample` and its backward pass that follow the arithmetic of PyTorch's CPU kernels.

PyTorch's decomposition rounds coordinates differently, so it picks another nearest pixel at a tie. It also reads the
first pixel, with a weight of 0, for every point outside the image, which spreads a NaN or an infinity from there.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensord.torch._aten.interpolation import cubic_slopes, cubic_weights

aten = torch.ops.aten

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Tap(NamedTuple):
    """A pixel along one dim of each sample. `slope` is the derivative of its weight by the grid's coordinate."""

    position: Tensor
    weight: Any
    slope: Any


def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    planes = x.to(torch.promote_types(x.dtype, torch.float32)).flatten(2)
    terms = [
        _read(planes, index, is_inside) * math.prod([tap.weight for tap in taps])
        for index, is_inside, taps in _pixels(x, grid, mode, padding, align_corners)
    ]
    return functools.reduce(torch.add, terms).to(x.dtype).reshape(*x.shape[:2], *grid.shape[1:-1])


def _grid_sample_backward(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, output_mask: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    planes, grad = (y.to(torch.promote_types(x.dtype, torch.float32)).flatten(2) for y in (x, grad))
    x_grad, grid_grads = torch.zeros_like(planes), [0] * (x.ndim - 2)
    for index, is_inside, taps in _pixels(x, grid, mode, padding, align_corners):
        terms = torch.where(is_inside, grad * math.prod([tap.weight for tap in taps]), 0)
        x_grad = x_grad.scatter_add(2, index.expand_as(terms), terms)

        product = (grad * _read(planes, index, is_inside)).sum(1, keepdim=True)
        for dim in range(len(taps)):
            factors = [tap.slope if other == dim else tap.weight for other, tap in enumerate(taps)]
            term = torch.zeros_like(product) if mode == _NEAREST else product * math.prod(factors)
            grid_grads[dim] = grid_grads[dim] + term  # A decomposition must not write in place.

    grid_grad = torch.stack(grid_grads[::-1], -1).reshape(grid.shape).to(grid.dtype)
    return x_grad.reshape(x.shape).to(x.dtype) if output_mask[0] else None, grid_grad


def _read(planes: Tensor, index: Tensor, is_inside: Tensor) -> Tensor:
    return torch.where(is_inside, planes.gather(2, index.expand(-1, planes.shape[1], -1)), 0)


def _pixels(
    x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Iterator[tuple[Tensor, Tensor, Sequence[_Tap]]]:
    """Yield each pixel that makes up the samples: its flat index, whether it is in the image, and its tap in each dim.

    The tensors have the dims (batch, 1, samples).
    """
    sizes = x.shape[2:]
    if mode == _BICUBIC and len(sizes) == 3:
        raise RuntimeError("grid_sampler(): bicubic interpolation only supports 4D input")
    points = grid.to(torch.promote_types(x.dtype, torch.float32)).flatten(1, -2)[:, None]
    sources = [_unnormalized(points[..., -1 - dim], size, len(sizes), align_corners) for dim, size in enumerate(sizes)]
    choices = [_taps(*pair, mode, padding, align_corners) for pair in zip(sources, sizes, strict=True)]

    for taps in itertools.product(*choices):
        bounds = [(tap.position >= 0) & (tap.position < size) for tap, size in zip(taps, sizes, strict=True)]
        is_inside, index = functools.reduce(torch.logical_and, bounds), 0
        for tap, size in zip(taps, sizes, strict=True):
            index = index * size + torch.where(is_inside, tap.position, 0).long()
        yield index, is_inside, taps


def _unnormalized(grid: Tensor, size: int, dims: int, align_corners: bool) -> Tensor:
    """Convert a coordinate from -1 to 1 into a position in pixels."""
    if align_corners:
        return (grid + 1) * (size - 1) / 2
    # The kernel for two dims rounds a product and a sum once. In float64 the product is exact.
    return ((grid + 1).double() * size / 2 - 0.5).to(grid.dtype) if dims == 2 else ((grid + 1) * size - 1) / 2


def _taps(source: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[_Tap]:
    """Return the pixels along one dim that make up each sample."""
    scale = (size - align_corners) / 2
    if mode == _BICUBIC:
        left = source.floor()
        pairs = enumerate(zip(cubic_weights(source - left), cubic_slopes(source - left), strict=True), -1)
        return [
            _Tap(_padded(left + offset, size, padding, align_corners)[0], weight, slope * scale)
            for offset, (weight, slope) in pairs
        ]

    source, slope = _padded(source, size, padding, align_corners)
    if mode == _NEAREST:
        return [_Tap(source.round(), 1, 0)]
    left = source.floor()
    return [_Tap(left, 1 - (source - left), -slope * scale), _Tap(left + 1, source - left, slope * scale)]


def _padded(source: Tensor, size: int, padding: int, align_corners: bool) -> tuple[Tensor, Any]:
    """Map a position outside the image to the position that the padding mode reads. Also return the map's slope."""
    if padding == _ZEROS:
        return source, 1
    slope = torch.ones_like(source)
    if padding == _REFLECTION:
        edge, period = (0.0, 2 * (size - 1)) if align_corners else (-0.5, 2 * size)
        distance = (source - edge).abs() % period
        slope = torch.where((source < edge) ^ (distance > period - distance), -slope, slope)
        source = torch.minimum(distance, period - distance) + edge
    slope = torch.where((source > 0) & (source < size - 1), slope, 0)
    return torch.where(source > 0, source, 0).clamp(max=size - 1), slope  # NaN becomes 0


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.grid_sampler_2d.default: _grid_sample,
    aten.grid_sampler_3d.default: _grid_sample,
    aten.grid_sampler_2d_backward.default: _grid_sample_backward,
    aten.grid_sampler_3d_backward.default: _grid_sample_backward,
}
