"""Lowerings of convolution, im2col and their backward passes."""

import math
from collections.abc import Sequence
from typing import Any

import tensord as td
from tensord.spec import dtypes
from tensord.spec.ops import window_steps
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import checked
from tensord.torch._aten.table import Output, lowers


def _per_dim(x: Tensor, *settings: Sequence[int]) -> list[list[int]]:
    return [list(values) * ((x.ndim - 2) // len(values)) for values in settings]


def _extended(x: Tensor, stride: Sequence[int], output_padding: Sequence[int]) -> Tensor:
    """Give the operand of a transposed convolution a zero for each window that fits only in the output padding."""
    stride, output_padding = _per_dim(x, stride, output_padding)
    extra = [width // step for width, step in zip(output_padding, stride, strict=True)]
    return td.pad(x, [(0, width) for width in (0, 0, *extra)]) if any(extra) else x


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
    settings: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if out.dtype in dtypes.INTEGERS:
        rest = stride, padding, dilation, transposed, output_padding, groups
        return _integer_convolution(out._replace(dtype=dtypes.float64), (x, weight, bias), rest)
    if not transposed:
        return td.convolution(x, weight, bias, **settings)

    dims = zip(x.shape[2:], weight.shape[2:], *_per_dim(x, stride, padding, dilation, output_padding), strict=True)
    sizes = [
        (count - 1) * step - 2 * pad + (window - 1) * spacing + 1 + extra
        for count, window, step, pad, spacing, extra in dims
    ]
    x = _extended(x, stride, output_padding)
    if bias is None:
        return window_steps.convolution_backward_input(x, weight, sizes, **settings)
    result = window_steps.convolution_backward_input(out.widened.cast(x), weight, sizes, **settings)
    return result + bias[:, *[None] * len(sizes)]


def _integer_convolution(wide: Output, operands: Sequence[Any], settings: Sequence[Any]) -> Tensor:
    """Compute in float64, and check that no partial sum was too large for it to be exact."""
    floats: list[Any] = [None if x is None else wide.cast(x) for x in operands]
    magnitudes: list[Any] = [None if x is None else abs(x) for x in floats]
    bound = _convolution(wide, *magnitudes, *settings)
    message = "a convolution of integers is exact only while its sums stay below 2^53; use smaller numbers, or floats"
    return checked(_convolution(wide, *floats, *settings), bound < 2**53, message).astype(dtypes.int64)


@lowers("convolution_backward")
def _convolution_backward(
    out: Output,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> list[Tensor | None]:
    settings: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    grads: list[Tensor | None] = [None] * 3
    if output_mask[0] and transposed:
        grads[0] = td.convolution(grad, weight, **settings)[tuple(map(slice, x.shape))]
    elif output_mask[0]:
        grads[0] = window_steps.convolution_backward_input(grad, weight, x.shape[2:], **settings)

    if output_mask[1]:
        operands = (_extended(x, stride, output_padding), grad) if transposed else (grad, x)
        grads[1] = window_steps.convolution_backward_weight(*operands, weight.shape[2:], **settings)
    if output_mask[2]:
        grads[2] = td.sum(grad, axis=(0, *range(2, grad.ndim)))
    return grads


@lowers("im2col")
def _im2col(out: Output, x: Tensor, kernel_size: Sequence[int], dilation: Any, padding: Any, stride: Any) -> Tensor:
    batched = x if x.ndim == 4 else x[None]
    columns = window_steps.im2col(batched, kernel_size, stride=stride, padding=padding, dilation=dilation)
    return columns.reshape(*x.shape[:-3], math.prod(columns.shape[1:4]), math.prod(columns.shape[4:]))


@lowers("col2im")
def _col2im(
    out: Output, x: Tensor, output_size: Any, kernel_size: Sequence[int], dilation: Any, padding: Any, stride: Any
) -> Tensor:
    dims = zip(output_size, kernel_size, stride, padding, dilation, strict=True)
    counts = [(size + 2 * pad - (window - 1) * spacing - 1) // step + 1 for size, window, step, pad, spacing in dims]
    channels = x.shape[-2] // math.prod(kernel_size)
    columns = x.reshape(math.prod(x.shape[:-2]), channels, *kernel_size, *counts)
    image = window_steps.col2im(columns, output_size, stride=stride, padding=padding, dilation=dilation)
    return image if x.ndim == 3 else image[0]
