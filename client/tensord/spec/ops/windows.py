"""Convolution and pooling, which slide a window over a tensor of shape (batch, channels, *spatial dims).

A setting such as `stride` is either one number, or a list with a number for each spatial dim.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from tensord.spec import dtypes
from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.ops import casts, creation, elementwise, joining, reductions, views
from tensord.spec.ops.definition import Tag, composite
from tensord.spec.promotion import Scalar, common_dtype
from tensord.spec.sizes import Size, are_equal, as_tuple, require, size_max, size_min, statically_equal
from tensord.spec.symbolic.values import is_symbolic
from tensord.spec.tensor import Tensor

__all__ = ["avg_pool", "convolution", "max_pool"]

Setting: TypeAlias = int | Sequence[int]

_MAX_DIMS = 8
_MAX_SETTING = 1 << 31
MAX_SLICED_WINDOW = 16  # Up to this size, one slice for each element of the window is faster than a gather.
SIGNAL = [[[3.0, 1.0, 2.0, 5.0]]]


class SpatialDim(NamedTuple):
    """How the window moves along one spatial dim. `size` is the size of that dim before padding."""

    size: Size
    window_size: Size
    stride: int
    padding: int
    dilation: int
    output_size: Size

    @property
    def pad_widths(self) -> tuple[Size, Size]:
        covered = (self.output_size - 1) * self.stride + (self.window_size - 1) * self.dilation + 1
        return self.padding, size_max(covered - self.size - self.padding, self.padding)

    @property
    def is_sliced(self) -> bool:
        """Whether to use `slices` instead of `gather`. With symbolic sizes, each slice would get a long expression."""
        return not is_symbolic(self.size, self.window_size) and self.window_size <= MAX_SLICED_WINDOW

    def slices(self, x: Tensor, axis: int) -> tuple[Tensor, ...]:
        """Return, for each offset in the window, a view of the elements at that offset in every window."""
        length = (self.output_size - 1) * self.stride + 1
        starts = range(0, self.window_size * self.dilation, self.dilation)
        return tuple([x[views.axis_key(axis, slice(start, start + length, self.stride))] for start in starts])

    def gather(self, x: Tensor, axis: int) -> Tensor:
        """Return the elements of every window, with the dims (window_size, output_size) in place of `axis`."""
        return x[views.axis_key(axis, self.positions(x.device))]

    def positions(self, device: str) -> Tensor:
        """Return where each element of each window is in the padded dim, in the shape (window_size, output_size)."""
        offsets, windows = (creation.arange(count, device=device) for count in (self.window_size, self.output_size))
        return offsets[:, None] * self.dilation + windows * self.stride


def per_dim(name: str, setting: Setting, x: Tensor, minimum: int) -> tuple[int, ...]:
    """Check a setting, and return its value for each spatial dim."""
    dims, values = x.ndim - 2, as_tuple(setting)
    if not 1 <= dims <= _MAX_DIMS:
        raise InvalidArgumentError(
            f"x has shape {x.shape}, but needs a batch, channels, and 1 to {_MAX_DIMS} more dims"
        )
    if len(values) not in (1, dims) or not all(minimum <= value <= _MAX_SETTING for value in values):
        raise InvalidArgumentError(f"{name} is {show(setting)}; use {minimum} to 2^31, once or for each of {dims} dims")
    return values if len(values) == dims else values * dims


def spatial_dims(
    x: Tensor, window: Sequence[Size], stride: Setting, padding: Setting, dilation: Setting, ceil_mode: bool = False
) -> list[SpatialDim]:
    settings = (
        per_dim("stride", stride, x, 1),
        per_dim("padding", padding, x, 0),
        per_dim("dilation", dilation, x, 1),
    )
    spatial = []
    for size, window_size, step, pad, spacing in zip(x.shape[2:], window, *settings, strict=True):
        slack = size + 2 * pad - (window_size - 1) * spacing - 1 + (step - 1) * ceil_mode
        require(
            (slack >= 0) & (window_size > 0) & (size > 0),
            lambda: f"a window of {tuple(window)} does not fit the dims {x.shape[2:]}, with this padding and dilation",
        )
        output_size = slack // step + 1
        if is_symbolic(window_size):  # Otherwise its size hint, for which every symbol is large, could be negative.
            output_size = size_max(output_size, 0)
        if ceil_mode:  # no window starts in the padding at the end
            output_size = size_min(output_size, (size + pad + step - 1) // step)
        spatial.append(SpatialDim(size, window_size, step, pad, spacing, output_size))
    return spatial


def pad_windows(x: Tensor, spatial: Sequence[SpatialDim], value: Scalar) -> Tensor:
    pad_widths = [dim.pad_widths for dim in spatial]
    if all(statically_equal(widths, (0, 0)) for widths in pad_widths):
        return x
    return joining.pad(x, ((0, 0), (0, 0), *pad_widths), constant_values=value)


def patches(x: Tensor, spatial: Sequence[SpatialDim]) -> Tensor:
    """Return every window's elements (im2col), in the shape (batch, channels, *window, *output sizes).

    Working on one dim at a time takes far fewer ops than working on one window element at a time.
    """
    dims = len(spatial)
    x = pad_windows(x, spatial, 0)[:, :, *[None] * dims]
    for d, dim in reversed(list(enumerate(spatial, 2))):
        if not dim.is_sliced:
            x = views.moveaxis(dim.gather(x, d + dims)[views.axis_key(d, 0)], d + dims - 1, d)
        elif dim.window_size > 1:
            x = joining.concat(dim.slices(x, d + dims), axis=d)
        elif dim.stride > 1:
            [x] = dim.slices(x, d + dims)
    return x


@composite(Tag.AUTOCAST_LOW, x=SIGNAL, weight=[[[1.0, -1.0]]])
def convolution(
    x: Tensor,
    weight: Tensor,
    /,
    bias: Tensor | None = None,
    *,
    stride: Setting = 1,
    padding: Setting = 0,
    dilation: Setting = 1,
    groups: int = 1,
) -> Tensor:
    """Return the convolution of `x` with `weight`, like PyTorch's `conv1d`, `conv2d` or `conv3d`.

    `weight` has shape (output channels, channels / groups, *window), and `bias` has one number for each output channel.
    As in PyTorch, the window is not flipped, and the padding is zeros.
    """
    per_dim("stride", stride, x, 1)
    if weight.ndim != x.ndim:
        raise InvalidArgumentError(f"weight has shape {weight.shape}, but needs the {x.ndim} dims of x")
    if groups < 1:
        raise InvalidArgumentError(f"groups is {groups}; use 1 or more")
    (batch, channels), (filters, depth, *window) = x.shape[:2], weight.shape
    require(
        (channels == depth * groups) & (filters % groups == 0),
        lambda: f"weight has shape {weight.shape}, which does not fit {channels} channels in {groups} groups",
    )
    if bias is not None:
        require(are_equal(bias.shape, (filters,)), lambda: f"bias has shape {bias.shape}, but needs ({filters},)")
    spatial = spatial_dims(x, window, stride, padding, dilation)
    dtype = dtypes.to_inexact(common_dtype(*[tensor.dtype for tensor in (x, weight, bias) if tensor is not None]))
    compute_dtype = dtypes.compute_dtype(dtype)
    x, weight = (tensor if tensor.dtype == compute_dtype else tensor.astype(compute_dtype) for tensor in (x, weight))

    output_sizes, terms = [dim.output_size for dim in spatial], depth * math.prod(window)
    columns = patches(x, spatial).reshape(batch, groups, terms, math.prod(output_sizes))
    result = (weight.reshape(groups, filters // groups, terms) @ columns).reshape(batch, filters, *output_sizes)
    if bias is not None:
        result = result + bias.reshape(filters, *[1] * len(output_sizes))
    return result if result.dtype == dtype else result.astype(dtype)


def pooling_dims(
    x: Tensor, window: Setting, stride: Setting | None, padding: Setting, dilation: Setting, ceil_mode: bool
) -> list[SpatialDim]:
    elementwise.ordered(x.dtype)
    window_sizes = per_dim("window", window, x, 1)
    spatial = spatial_dims(x, window_sizes, window_sizes if stride is None else stride, padding, dilation, ceil_mode)
    if any(2 * dim.padding > dim.window_size for dim in spatial):
        raise InvalidArgumentError(f"padding is {show(padding)}; use at most half of the window, {show(window)}")
    return spatial


def lowest_value(dtype: dtypes.DType) -> Scalar:
    if dtype in dtypes.SIGNED:
        return -(1 << (8 * dtype.itemsize - 1))
    return -math.inf if dtype in dtypes.FLOATS else False  # False is 0 in any dtype.


def window_counts(x: Tensor, spatial: Sequence[SpatialDim], ceil_mode: bool, count_include_pad: bool) -> Tensor | float:
    """Return the number of elements that each window's mean is taken over, in the dtype of `x`."""
    if not ceil_mode and (count_include_pad or not any(dim.padding for dim in spatial)):
        return float(math.prod([dim.window_size for dim in spatial]))
    counts = creation.ones((), dtype=x.dtype, device=x.device)
    for dim in spatial:
        pad = dim.padding * count_include_pad
        starts = creation.arange(dim.output_size, device=x.device) * dim.stride - dim.padding
        ends = elementwise.minimum(starts + dim.window_size, dim.size + pad)
        counts = counts[..., None] * (ends - elementwise.maximum(starts, -pad)).astype(x.dtype)
    return counts


def _pool(
    x: Tensor, spatial: Sequence[SpatialDim], combine: Callable[..., Tensor], reduce: Callable[..., Tensor]
) -> Tensor:
    for axis, dim in enumerate(spatial, 2):
        x = functools.reduce(combine, dim.slices(x, axis)) if dim.is_sliced else reduce(dim.gather(x, axis), axis=axis)
    return casts.contiguous(x)  # Both paths must give the same layout, or explain would report a wrong one.


@composite(x=SIGNAL, window=2)
def max_pool(
    x: Tensor,
    /,
    window: Setting,
    *,
    stride: Setting | None = None,
    padding: Setting = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Return the largest element in each window, or NaN if the window has one.

    `stride` defaults to `window`. With `ceil_mode`, the last window may extend past the end.
    """
    spatial = pooling_dims(x, window, stride, padding, dilation, ceil_mode)
    return _pool(pad_windows(x, spatial, lowest_value(x.dtype)), spatial, elementwise.maximum, reductions.max)


@composite(x=SIGNAL, window=2)
def avg_pool(
    x: Tensor,
    /,
    window: Setting,
    *,
    stride: Setting | None = None,
    padding: Setting = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Return the mean of each window. The windows are the same as in `max_pool`.

    The padding counts as zeros, or is left out of the mean with `count_include_pad=False`.
    """
    spatial = pooling_dims(x, window, stride, padding, 1, ceil_mode)
    x, dtype = reductions.upcast(x)
    total = _pool(pad_windows(x, spatial, 0), spatial, elementwise.add, reductions.sum)
    return (total / window_counts(x, spatial, ceil_mode, count_include_pad)).astype(dtype)
