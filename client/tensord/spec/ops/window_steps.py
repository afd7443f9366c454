"""The ops that training needs besides those in `windows`: backward passes, the indices of maxima, and im2col.

They take the settings of the op in `windows` that they belong to, and `grad` is the gradient of that op's result.
"""

import functools
import math
from collections.abc import Sequence

from tensord.spec import dtypes
from tensord.spec.errors import InvalidArgumentError
from tensord.spec.ops import casts, creation, elementwise, indexing, joining, views, windows
from tensord.spec.ops.definition import Tag, composite
from tensord.spec.ops.windows import SIGNAL, Setting, SpatialDim
from tensord.spec.promotion import common_dtype
from tensord.spec.sizes import Size, are_equal, new_shape, require, size_max, statically_equal, with_size
from tensord.spec.symbolic.values import is_symbolic
from tensord.spec.tensor import Tensor, TensorType

NO_INDEX = 2**62  # It takes the place of an index in the padding, and is larger than any real one.


def _dims_of(
    shape: Sequence[Size], window: Sequence[Size], stride: Setting, padding: Setting, dilation: Setting, ceil_mode: bool
) -> list[SpatialDim]:
    """Return how a window moves over a tensor of this shape."""
    if len(window) != len(shape) - 2:
        raise InvalidArgumentError(f"a window of {tuple(window)} needs a batch, channels and {len(window)} more dims")
    return windows.spatial_dims(
        TensorType(new_shape(shape), dtypes.bool_), window, stride, padding, dilation, ceil_mode
    )


def _require_windows(name: str, sizes: Sequence[Size], spatial: Sequence[SpatialDim]) -> None:
    counts = tuple([dim.output_size for dim in spatial])
    require(are_equal(sizes, counts), lambda: f"{name} has {tuple(sizes)} windows, but these settings give {counts}")


def _pad_axes(x: Tensor, widths: dict[int, tuple[Size, Size]]) -> Tensor:
    """Add zeros before and after some dims. Unlike `pad`, this needs no second tensor of the result's size."""
    for axis, pair in widths.items():
        if not statically_equal(pair, (0, 0)):
            before, after = (creation.zeros(with_size(x.shape, axis, n), dtype=x.dtype, device=x.device) for n in pair)
            x = joining.concat((before, x, after), axis=axis)
    return x


def _overlap_add(x: Tensor, dim: SpatialDim, axis: int) -> Tensor:
    """Add up the windows along `axis`, whose elements are along dim 2. The result lacks dim 2, and is still padded."""
    stride, count = dim.stride, dim.output_size
    others = x.shape[:2] + x.shape[3:]
    runs = -(-dim.window_size // stride)
    if is_symbolic(dim.size, dim.window_size) or dim.dilation > 1 or runs > windows.MAX_SLICED_WINDOW:
        terms = views.moveaxis(x, 2, axis - 1).reshape(with_size(others, axis - 1, dim.window_size * count))
        index = dim.positions(x.device).reshape(dim.window_size * count, *[1] * (x.ndim - 1 - axis))
        shape = with_size(others, axis - 1, dim.size + sum(dim.pad_widths))
        total = creation.zeros(shape, dtype=x.dtype, device=x.device)
        return indexing.scatter_add(total, axis - 1, views.broadcast_to(index, terms.shape), terms)

    # Cut the windows into runs of `stride` elements. The same run of all windows fills the dim without overlap.
    def shifted(run: int) -> Tensor:
        part = x[:, :, run * stride : (run + 1) * stride]
        return _pad_axes(part, {2: (0, stride - part.shape[2]), axis: (run, runs - 1 - run)})

    total = views.moveaxis(functools.reduce(elementwise.add, map(shifted, range(runs))), 2, axis)
    return total.reshape(with_size(others, axis - 1, (count + runs - 1) * stride))


def _fold(x: Tensor, spatial: Sequence[SpatialDim]) -> Tensor:
    axis = len(spatial) + 1  # Each step removes a dim of the window, which moves the next spatial dim here.
    for dim in spatial:
        x = _overlap_add(x, dim, axis + 1)
        end = dim.padding + dim.size
        x = _pad_axes(x, {axis: (0, size_max(end - x.shape[axis], 0))})[views.axis_key(axis, slice(dim.padding, end))]
    return casts.contiguous(x)


@composite(Tag.INTERNAL, x=SIGNAL, window=2)
def im2col(
    x: Tensor,
    /,
    window: Setting,
    *,
    stride: Setting = 1,
    padding: Setting = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Return the elements of every window, in the shape (batch, channels, *window, *numbers of windows)."""
    spatial = windows.spatial_dims(x, windows.per_dim("window", window, x, 1), stride, padding, dilation, ceil_mode)
    return casts.contiguous(windows.patches(x, spatial))


@composite(Tag.INTERNAL, x=[SIGNAL], sizes=[4])
def col2im(
    x: Tensor,
    /,
    sizes: Sequence[Size],
    *,
    stride: Setting = 1,
    padding: Setting = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Add each element of `x` at the position that `im2col` takes it from, in zeros with these spatial `sizes`."""
    dims = len(sizes)
    if x.ndim != 2 + 2 * dims:
        raise InvalidArgumentError(f"x has shape {x.shape}, but needs a batch, channels and {2 * dims} more dims")
    spatial = _dims_of((*x.shape[:2], *sizes), x.shape[2 : 2 + dims], stride, padding, dilation, ceil_mode)
    _require_windows("x", x.shape[2 + dims :], spatial)
    [wide], dtype = _promoted(x)
    return _fold(wide, spatial).astype(dtype, copy=False)


def _promoted(*tensors: Tensor) -> tuple[list[Tensor], dtypes.DType]:
    """Return the operands in the dtype to compute in, and the dtype of the result."""
    dtype = dtypes.to_inexact(common_dtype(*[x.dtype for x in tensors]))
    return [x.astype(dtypes.compute_dtype(dtype), copy=False) for x in tensors], dtype


def _require_groups(groups: int, *channels: Size) -> None:
    if groups < 1:
        raise InvalidArgumentError(f"groups is {groups}; use 1 or more")
    for count in channels:
        require(count % groups == 0, functools.partial("{} channels do not fit {} groups".format, count, groups))


@composite(Tag.INTERNAL, grad=SIGNAL, weight=[[[1.0, -1.0]]], sizes=[5])
def convolution_backward_input(
    grad: Tensor,
    weight: Tensor,
    /,
    sizes: Sequence[Size],
    *,
    stride: Setting = 1,
    padding: Setting = 0,
    dilation: Setting = 1,
    groups: int = 1,
) -> Tensor:
    """Return the gradient of the `x` of a `convolution`, which has the spatial `sizes`.

    This is also the transposed convolution of `grad`.
    """
    windows.per_dim("stride", stride, grad, 1)
    fits = weight.ndim == grad.ndim and weight.shape[0] == grad.shape[1]
    require(fits, lambda: f"weight has shape {weight.shape}, which does not fit a grad of shape {grad.shape}")
    (batch, filters, *counts), (_, depth, *window) = grad.shape, weight.shape
    _require_groups(groups, filters)
    spatial = _dims_of((batch, filters, *sizes), window, stride, padding, dilation, False)
    _require_windows("grad", counts, spatial)
    (grad, weight), dtype = _promoted(grad, weight)

    if all(dim.stride == 1 for dim in spatial):
        # Without a stride, this is a convolution with the flipped weight, which takes fewer passes than col2im.
        swapped = views.moveaxis(weight.reshape(groups, filters // groups, depth, *window), 1, 2)
        flipped = views.flip(swapped, axis=tuple(range(3, swapped.ndim)))
        weight = flipped.reshape(groups * depth, filters // groups, *window)
        reaches = [(dim.window_size - 1) * dim.dilation for dim in spatial]
        grad = _pad_axes(grad, {axis: (reach, reach) for axis, reach in enumerate(reaches, 2)})
        inside = [
            slice(dim.padding, dim.padding + dim.size + reach) for dim, reach in zip(spatial, reaches, strict=True)
        ]
        result = windows.convolution(grad[:, :, *inside], weight, dilation=dilation, groups=groups)
    else:
        rows = weight.reshape(groups, filters // groups, depth * math.prod(window))
        columns = rows.mT @ grad.reshape(batch, groups, filters // groups, math.prod(counts))
        result = _fold(columns.reshape(batch, groups * depth, *window, *counts), spatial)
    return result.astype(dtype, copy=False)


@composite(Tag.INTERNAL, grad=[[[1.0, 0.0, 2.0]]], x=SIGNAL, window=[2])
def convolution_backward_weight(
    grad: Tensor,
    x: Tensor,
    /,
    window: Sequence[Size],
    *,
    stride: Setting = 1,
    padding: Setting = 0,
    dilation: Setting = 1,
    groups: int = 1,
) -> Tensor:
    """Return the gradient of the weight of a `convolution` of `x`. `window` is the weight's shape after two dims."""
    spatial = _dims_of(x.shape, window, stride, padding, dilation, False)
    fits = grad.ndim == x.ndim and grad.shape[0] == x.shape[0]
    require(fits, lambda: f"grad has shape {grad.shape}, which does not fit an x of shape {x.shape}")
    (batch, filters, *counts), channels = grad.shape, x.shape[1]
    _require_groups(groups, filters, channels)
    _require_windows("grad", counts, spatial)
    (grad, x), dtype = _promoted(grad, x)

    # With the batch as one more spatial dim, the product sums over it, and no gradient for each sample is made.
    columns = windows.patches(views.moveaxis(x, 0, 1)[None], [SpatialDim(batch, 1, 1, 0, 1, batch), *spatial])
    terms = batch * math.prod(counts)
    rows = views.moveaxis(grad, 0, 1).reshape(groups, filters // groups, terms)
    result = rows @ columns.reshape(groups, channels // groups * math.prod(window), terms).mT
    return result.reshape(filters, channels // groups, *window).astype(dtype, copy=False)


def index_keys(x: Tensor, dims: int) -> Tensor:
    """Return each element's flat index within the last `dims` dims of `x`, or its complement `~index` for a NaN.

    Among equal maxima, the smallest key is then that of the first one, or of the last NaN, which PyTorch selects.
    """
    sizes = x.shape[x.ndim - dims :]
    index = creation.arange(math.prod(sizes), device=x.device).reshape(sizes)
    return elementwise.where(elementwise.isnan(x), ~index, index)


def max_with_key(x: Tensor, keys: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the maxima along `axis`, and the smallest key of the elements that are equal to them."""
    highest = x.max(axis, keepdims=True)
    key = elementwise.where((x == highest) | (keys < 0), keys, NO_INDEX).min(axis)
    return highest.reshape(key.shape), key


def index_of(keys: Tensor) -> Tensor:
    return elementwise.maximum(keys, ~keys)


@composite(Tag.INTERNAL, x=SIGNAL, window=2)
def max_pool_indices(
    x: Tensor,
    /,
    window: Setting,
    *,
    stride: Setting | None = None,
    padding: Setting = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Return the flat index within its channel of each result of `max_pool`: the first maximum, or the last NaN."""
    spatial = windows.pooling_dims(x, window, stride, padding, dilation, ceil_mode)
    keys = windows.pad_windows(index_keys(x, len(spatial)), spatial, NO_INDEX)
    x = windows.pad_windows(x, spatial, windows.lowest_value(x.dtype))
    for axis, dim in enumerate(spatial, 2):
        if dim.is_sliced:
            x, keys = max_with_key(joining.stack(dim.slices(x, axis)), joining.stack(dim.slices(keys, axis)), 0)
        else:
            x, keys = max_with_key(dim.gather(x, axis), dim.gather(keys, axis), axis)
    return casts.contiguous(index_of(keys))
