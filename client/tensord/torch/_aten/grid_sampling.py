"""A decomposition of `grid_sample` that follows the arithmetic of PyTorch's CPU kernel.

PyTorch's decomposition rounds coordinates differently, so it picks another nearest pixel at a tie. It also reads the
first pixel, with a weight of 0, for every point outside the image, which spreads a NaN or an infinity from there.
"""

import functools

import torch
from torch import Tensor

from tensord.torch._aten.interpolation import cubic_weights

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    image, (batch, channels, height, width) = x.to(dtype), x.shape
    samples = torch.arange(batch, device=x.device).reshape(-1, 1, 1, 1)
    planes = torch.arange(channels, device=x.device).reshape(-1, 1, 1)
    columns, rows = (
        _taps(grid[:, None, :, :, axis].to(dtype), size, mode, padding, align_corners)
        for axis, size in enumerate((width, height))
    )

    def read(row: Tensor, column: Tensor) -> Tensor:
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        row, column = (torch.where(is_inside, position, 0).long() for position in (row, column))
        return torch.where(is_inside, image[samples, planes, row, column], 0)

    terms = [read(row, column) * (down * across) for row, down in rows for column, across in columns]
    return functools.reduce(torch.add, terms).to(x.dtype)


def _taps(grid: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor | int]]:
    """Return the pixels along one dim that make up each sample, as pairs of a position and a weight."""
    # Without `align_corners`, the kernel rounds a product and a sum once. In float64 the product is exact.
    source = (grid + 1) * (size - 1) / 2 if align_corners else ((grid + 1).double() * size / 2 - 0.5).to(grid.dtype)

    if mode == _BICUBIC:
        left = source.floor()
        weights = enumerate(cubic_weights(source - left), -1)
        return [(_padded(left + offset, size, padding, align_corners), weight) for offset, weight in weights]

    source = _padded(source, size, padding, align_corners)
    if mode == _NEAREST:
        return [(source.round(), 1)]
    left = source.floor()
    return [(left, 1 - (source - left)), (left + 1, source - left)]


def _padded(source: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """Map a position outside the image to the position that the padding mode reads."""
    if padding == _ZEROS:
        return source
    if padding == _REFLECTION:
        edge, period = (0.0, 2 * (size - 1)) if align_corners else (-0.5, 2 * size)
        distance = (source - edge).abs() % period
        source = torch.minimum(distance, period - distance) + edge
    return torch.where(source > 0, source, 0).clamp(max=size - 1)  # NaN becomes 0
