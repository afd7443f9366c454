"""A window that slides over `x`, of shape (batch, channels, ...). A setting is a number, or one for each later dim."""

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
_FEW_TAPS = 16  # up to this many slices are faster than a gather
_SIGNAL = [[[3.0, 1.0, 2.0, 5.0]]]


class _Slide(NamedTuple):
    """How the window moves along one dim, of `size` elements without the padding."""

    size: Size
    taps: Size
    stride: int
    padding: int
    dilation: int
    places: Size

    @property
    def margins(self) -> tuple[Size, Size]:
        reach = (self.places - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return self.padding, size_max(reach - self.size - self.padding, self.padding)

    @property
    def is_sliced(self) -> bool:
        """Slices of a symbolic size would each get a long expression for the same length."""
        return not is_symbolic(self.size, self.taps) and self.taps <= _FEW_TAPS

    def slices(self, x: Tensor, axis: int) -> tuple[Tensor, ...]:
        """What each tap sees."""
        length = (self.places - 1) * self.stride + 1
        starts = range(0, self.taps * self.dilation, self.dilation)
        return tuple([x[views.axis_key(axis, slice(start, start + length, self.stride))] for start in starts])

    def gathered(self, x: Tensor, axis: int) -> Tensor:
        """With the dims (taps, places) in place of `axis`."""
        taps, places = (creation.arange(count, device=x.device) for count in (self.taps, self.places))
        return x[views.axis_key(axis, taps[:, None] * self.dilation + places * self.stride)]


def _each(name: str, given: Setting, x: Tensor, least: int) -> tuple[int, ...]:
    dims, values = x.ndim - 2, as_tuple(given)
    if not 1 <= dims <= _MAX_DIMS:
        raise InvalidArgumentError(
            f"x has shape {x.shape}, but needs a batch, channels, and 1 to {_MAX_DIMS} more dims"
        )
    if len(values) not in (1, dims) or not all(least <= value <= _MAX_SETTING for value in values):
        raise InvalidArgumentError(f"{name} is {show(given)}; use {least} to 2^31, once or for each of {dims} dims")
    return values if len(values) == dims else values * dims


def _slides(
    x: Tensor, window: Sequence[Size], stride: Setting, padding: Setting, dilation: Setting, ceil_mode: bool = False
) -> list[_Slide]:
    settings = _each("stride", stride, x, 1), _each("padding", padding, x, 0), _each("dilation", dilation, x, 1)
    slides = []
    for size, taps, step, margin, gap in zip(x.shape[2:], window, *settings, strict=True):
        room = size + 2 * margin - (taps - 1) * gap - 1 + (step - 1) * ceil_mode
        require(
            (room >= 0) & (taps > 0) & (size > 0),
            lambda: f"a window of {tuple(window)} does not fit the dims {x.shape[2:]}, with this padding and dilation",
        )
        places = room // step + 1
        if is_symbolic(taps):  # or, where every symbol is taken to be large, it might be negative
            places = size_max(places, 0)
        if ceil_mode:  # no window starts in the padding at the end
            places = size_min(places, (size + margin + step - 1) // step)
        slides.append(_Slide(size, taps, step, margin, gap, places))
    return slides


def _padded(x: Tensor, slides: Sequence[_Slide], value: Scalar) -> Tensor:
    margins = [slide.margins for slide in slides]
    if all(statically_equal(pair, (0, 0)) for pair in margins):
        return x
    return joining.pad(x, ((0, 0), (0, 0), *margins), constant_values=value)


def _patches(x: Tensor, slides: Sequence[_Slide]) -> Tensor:
    """Of shape (batch, channels, *taps, *places). One dim at a time takes far fewer steps than one tap at a time."""
    dims = len(slides)
    x = _padded(x, slides, 0)[:, :, *[None] * dims]
    for d, slide in reversed(list(enumerate(slides, 2))):
        if not slide.is_sliced:
            x = views.moveaxis(slide.gathered(x, d + dims)[views.axis_key(d, 0)], d + dims - 1, d)
        elif slide.taps > 1:
            x = joining.concat(slide.slices(x, d + dims), axis=d)
        elif slide.stride > 1:
            [x] = slide.slices(x, d + dims)
    return x


@composite(Tag.AUTOCAST_LOW, x=_SIGNAL, weight=[[[1.0, -1.0]]])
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
    """PyTorch's `conv1d`, `conv2d` or `conv3d`, by the dims of `x`. The window is not flipped; the padding is zeros.

    `weight` has shape (output channels, channels / groups, *window), and `bias` one number for each output channel.
    """
    _each("stride", stride, x, 1)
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
    slides = _slides(x, window, stride, padding, dilation)
    dtype = dtypes.to_inexact(common_dtype(*[own.dtype for own in (x, weight, bias) if own is not None]))
    x, weight = (
        own if own.dtype == dtypes.compute_dtype(dtype) else own.astype(dtypes.compute_dtype(dtype))
        for own in (x, weight)
    )

    places, terms = [slide.places for slide in slides], depth * math.prod(window)
    columns = _patches(x, slides).reshape(batch, groups, terms, math.prod(places))
    result = (weight.reshape(groups, filters // groups, terms) @ columns).reshape(batch, filters, *places)
    if bias is not None:
        result = result + bias.reshape(filters, *[1] * len(places))
    return result if result.dtype == dtype else result.astype(dtype)


def _pooling(
    x: Tensor, window: Setting, stride: Setting | None, padding: Setting, dilation: Setting, ceil_mode: bool
) -> list[_Slide]:
    elementwise.ordered(x.dtype)
    taps = _each("window", window, x, 1)
    slides = _slides(x, taps, taps if stride is None else stride, padding, dilation, ceil_mode)
    if any(2 * slide.padding > slide.taps for slide in slides):
        raise InvalidArgumentError(f"padding is {show(padding)}; use at most half of the window, {show(window)}")
    return slides


def _pooled(x: Tensor, slides: Sequence[_Slide], pair: Callable[..., Tensor], whole: Callable[..., Tensor]) -> Tensor:
    for axis, slide in enumerate(slides, 2):
        if slide.is_sliced:
            x = functools.reduce(pair, slide.slices(x, axis))
        else:
            x = whole(slide.gathered(x, axis), axis=axis)
    return casts.contiguous(x)  # the same layout either way, so that an explanation has it right


@composite(x=_SIGNAL, window=2)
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
    """The greatest element in each window, or NaN if it has one. `stride` defaults to `window`.

    With `ceil_mode`, a last window may hang over the end.
    """
    slides = _pooling(x, window, stride, padding, dilation, ceil_mode)
    bits = 8 * x.dtype.itemsize
    lowest = -math.inf if x.dtype in dtypes.FLOATS else -(1 << bits - 1) if x.dtype.kind == "i" else False
    return _pooled(_padded(x, slides, lowest), slides, elementwise.maximum, reductions.max)


@composite(x=_SIGNAL, window=2)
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
    """The mean of each window, which moves as in `max_pool`. The padding counts as zeros, or else not at all."""
    slides = _pooling(x, window, stride, padding, 1, ceil_mode)
    x, dtype = reductions.upcast(x)
    total = _pooled(_padded(x, slides, 0), slides, elementwise.add, reductions.sum)
    if not ceil_mode and (count_include_pad or not any(slide.padding for slide in slides)):
        return (total / float(math.prod([slide.taps for slide in slides]))).astype(dtype)
    counts = creation.ones((), dtype=x.dtype, device=x.device)
    for slide in slides:
        margin = slide.padding * count_include_pad
        starts = creation.arange(slide.places, device=x.device) * slide.stride - slide.padding
        ends = elementwise.minimum(starts + slide.taps, slide.size + margin)
        counts = counts[..., None] * (ends - elementwise.maximum(starts, -margin))
    return (total / counts).astype(dtype)
