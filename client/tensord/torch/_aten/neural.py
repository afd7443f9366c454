"""Lowerings of matrix products, convolution, pooling and normalization."""

from collections.abc import Sequence
from typing import Any

import tensord as td
from tensord.spec import dtypes
from tensord.spec.errors import MissingKernelError
from tensord.spec.ops.views import axis_key
from tensord.spec.tensor import Tensor
from tensord.torch._aten.manipulation import padded
from tensord.torch._aten.table import Output, lowers


@lowers("mm bmm")
def _matmul(out: Output, a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@lowers("addmm")
def _addmm(out: Output, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """Compute half precision in float32 and round only the sum, since the product alone may overflow."""
    wide = out.widened
    product = wide.cast(a) @ wide.cast(b)
    if alpha != 1:
        product = product * wide.cast(alpha)
    if beta == 0:
        return product
    return product + (wide.cast(bias) if beta == 1 else wide.cast(bias) * wide.cast(beta))


@lowers("_softmax")
def _softmax(out: Output, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return td.softmax(out.cast(x), dim if x.ndim else None)


@lowers("_log_softmax")
def _log_softmax(out: Output, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return td.log_softmax(out.cast(x), dim if x.ndim else None)


@lowers("native_layer_norm")
def _layer_norm(out: Output, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> list[Tensor]:
    """Return the result, the mean and the reciprocal standard deviation. The last two run only if they are used."""
    axes, wide = tuple(range(-len(shape), 0)), x.astype(dtypes.compute_dtype(x.dtype), copy=False)
    moments = td.mean(wide, axis=axes, keepdims=True), td.rsqrt(td.var(wide, axis=axes, keepdims=True) + eps)
    return [td.layer_norm(x, weight, bias, axis=axes, eps=eps), *moments]


@lowers("convolution")
def _convolution(
    out: Output,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if not transposed:
        return td.convolution(x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)
    # A transposed convolution is an ordinary one over `x` with zeros between its elements, with the weight flipped
    # and its channels swapped.
    channels, filters, *window = weight.shape
    stride, padding, dilation, output_padding = (
        list(sizes) * (len(window) // len(sizes)) for sizes in (stride, padding, dilation, output_padding)
    )
    sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], stride, strict=True)]
    dilated = td.zeros((*x.shape[:2], *sizes), dtype=x.dtype, device=out.device)
    dilated = td.setitem(dilated, (..., *[slice(None, None, step) for step in stride]), x)
    margins = [(taps - 1) * spacing - pad for taps, spacing, pad in zip(window, dilation, padding, strict=True)]
    widths = [
        width for margin, extra in zip(margins, output_padding, strict=True) for width in (margin + extra, margin)
    ]
    swapped = td.moveaxis(weight.reshape(groups, channels // groups, filters, *window), 1, 2)
    weight = td.flip(swapped.reshape(groups * filters, channels // groups, *window), axis=tuple(range(2, x.ndim)))
    return td.convolution(padded(out, dilated, widths[::-1]), weight, bias, dilation=dilation, groups=groups)


def _batched(out: Output, x: Tensor) -> Tensor:
    """Add a batch dim if `x` has none. The op's name says how many dims the window has."""
    return x if x.ndim == (5 if "3d" in str(out.op) else 4) else x[None]


@lowers("max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool(
    out: Output,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Tensor]:
    pooled = td.max_pool(
        _batched(out, x), kernel_size, stride=stride or None, padding=padding, dilation=dilation, ceil_mode=ceil_mode
    )
    return [pooled if pooled.ndim == x.ndim else pooled[0]] * 2  # `check_graph` ensures that the indices are unused


@lowers("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(out: Output, x: Tensor, output_size: Sequence[int]) -> list[Tensor]:
    for axis, count in enumerate(output_size, x.ndim - len(output_size)):
        size = x.shape[axis]
        windows = [slice(at * size // count, -(-(at + 1) * size // count)) for at in range(count)]
        x = td.stack([td.max(x[axis_key(axis, window)], axis=axis) for window in windows], axis=axis)
    return [x] * 2


@lowers("avg_pool2d avg_pool3d")
def _avg_pool(
    out: Output,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override is not None:
        raise MissingKernelError("tensord lacks divisor_override; scale the mean instead")
    settings = {"stride": stride or None, "padding": padding, "ceil_mode": ceil_mode}
    pooled = td.avg_pool(_batched(out, x), kernel_size, count_include_pad=count_include_pad, **settings)
    return pooled if pooled.ndim == x.ndim else pooled[0]
