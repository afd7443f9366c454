"""Lowerings of max, average, adaptive and fractional pooling, and of their backward passes."""

import math
from collections.abc import Sequence
from typing import Any

import tensord as td
from tensord.spec import dtypes
from tensord.spec.ops import window_steps, windows
from tensord.spec.ops.views import axis_key
from tensord.spec.sizes import Size, statically_equal, with_size
from tensord.spec.tensor import Tensor
from tensord.torch._aten.checks import checked, in_range
from tensord.torch._aten.table import Output, lowers


def _dims(out: Output) -> int:
    """Return how many dims the window has, which the op's name says."""
    return 3 if "3d" in str(out.op) else 2


def _batched(out: Output, x: Tensor) -> Tensor:
    return x if x.ndim == _dims(out) + 2 else x[None]


def _batched_like(result: Tensor, x: Tensor) -> Tensor:
    return result if result.ndim == x.ndim else result[0]


def _planes(out: Output, x: Tensor) -> Tensor:
    """Flatten the spatial dims, so that the indices of max pooling apply to the last dim."""
    return x.reshape(*x.shape[: -_dims(out)], math.prod(x.shape[-_dims(out) :]))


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
    """The indices have an op of their own, which does not run in inference."""
    settings = {"stride": stride or None, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    ops = td.max_pool, window_steps.max_pool_indices
    return [_batched_like(op(_batched(out, x), kernel_size, **settings), x) for op in ops]


@lowers(
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward adaptive_max_pool2d_backward "
    "adaptive_max_pool3d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward"
)
def _max_pool_backward(out: Output, grad: Tensor, x: Tensor, *settings_and_indices: Any) -> Tensor:
    zeros = _planes(out, td.zeros(x.shape, dtype=out.dtype, device=out.device))
    return td.scatter_add(zeros, -1, _planes(out, settings_and_indices[-1]), _planes(out, grad)).reshape(x.shape)


@lowers("max_unpool2d max_unpool3d")
def _max_unpool(out: Output, x: Tensor, indices: Tensor, output_size: Sequence[int], *_: Any) -> Tensor:
    channels, size = x.shape[: -_dims(out)], math.prod(output_size)
    rows = math.prod(channels)
    columns = in_range(indices, size).reshape(rows, math.prod(x.shape[-_dims(out) :]))
    key = td.arange(rows, device=out.device)[:, None], columns
    zeros = td.zeros((rows, size), dtype=out.dtype, device=out.device)
    return td.setitem(zeros, key, x.reshape(columns.shape)).reshape(*channels, *output_size)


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
    if x.dtype.kind == "i":  # The mean is computed in float64.
        bound = 2**53 // math.prod(list(kernel_size) * (_dims(out) // len(kernel_size)))
        message = "a mean of integers is exact only while its sums stay below 2^53; use smaller numbers, or floats"
        x = checked(x, (x > -bound) & (x < bound), message)
    settings = {"stride": stride or kernel_size, "padding": padding, "ceil_mode": ceil_mode}
    if divisor_override is None:
        pooled = td.avg_pool(_batched(out, x), kernel_size, count_include_pad=count_include_pad, **settings)
    else:
        columns = window_steps.im2col(out.widened.cast(_batched(out, x)), kernel_size, **settings)
        pooled = td.sum(columns, axis=tuple(range(2, 2 + _dims(out)))) / divisor_override
    return _batched_like(pooled, x)


@lowers("avg_pool2d_backward avg_pool3d_backward")
def _avg_pool_backward(
    out: Output,
    grad: Tensor,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    grad, stride = out.widened.cast(_batched(out, grad)), stride or kernel_size
    spatial = windows.pooling_dims(_batched(out, x), kernel_size, stride, padding, 1, ceil_mode)
    shares = grad / (divisor_override or windows.window_counts(grad, spatial, ceil_mode, count_include_pad))

    shape = (*grad.shape[:2], *[dim.window_size for dim in spatial], *grad.shape[2:])
    columns = td.broadcast_to(shares[:, :, *[None] * len(spatial)], shape)
    sizes = [dim.size for dim in spatial]
    return _batched_like(window_steps.col2im(columns, sizes, stride=stride, padding=padding, ceil_mode=ceil_mode), x)


def _divides(count: Size, size: Size) -> bool:
    """Return whether adaptive pooling is known to have windows of one size that do not overlap."""
    return statically_equal(count, 1) or (type(count) is type(size) is int and count > 0 and size % count == 0)


def _adaptive_windows(out: Output, size: Size, count: Size) -> tuple[Tensor, Tensor]:
    """Return the positions in each window, in the shape (count, longest window), and which of them count.

    A shorter window repeats its last position.
    """
    divisor = 1 if statically_equal(count, 0) else count
    numbers = td.arange(count, device=out.device)[:, None]
    starts, ends = numbers * size // divisor, ((numbers + 1) * size + (divisor - 1)) // divisor
    positions = starts + td.arange((size + divisor - 1) // divisor + 1, device=out.device)
    return td.minimum(positions, ends - 1), positions < ends


def _split(x: Tensor, axis: int, count: Size) -> Tensor:
    return x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])


def _along(table: Tensor, x: Tensor, axis: int) -> Tensor:
    """Give a table of windows a dim of size 1 for each dim of `x` after `axis`."""
    return table[..., *[None] * (x.ndim - 1 - axis)]


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_avg_pool(out: Output, x: Tensor, output_size: Sequence[int]) -> Tensor:
    x = out.widened.cast(x)
    for axis, count in enumerate(output_size, x.ndim - len(output_size)):
        if _divides(count, x.shape[axis]):
            x = td.mean(_split(x, axis, count), axis=axis + 1)
        else:
            positions, counts = _adaptive_windows(out, x.shape[axis], count)
            total = td.sum(td.where(_along(counts, x, axis), x[axis_key(axis, positions)], 0), axis=axis + 1)
            x = total / _along(td.sum(counts, axis=1, dtype=x.dtype), x, axis)
    return x


@lowers("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_avg_pool_backward(out: Output, grad: Tensor, x: Tensor) -> Tensor:
    grad = out.widened.cast(grad)
    for axis in range(x.ndim - _dims(out), x.ndim):
        size, count = x.shape[axis], grad.shape[axis]
        if _divides(count, size):
            grad = td.repeat(grad / (size // count), size // count, axis=axis)
            continue

        positions, counts = _adaptive_windows(out, size, count)
        shares = td.expand_dims(grad / _along(td.sum(counts, axis=1, dtype=grad.dtype), x, axis), axis + 1)
        terms = td.where(_along(counts, x, axis), shares, 0).reshape(with_size(grad.shape, axis, positions.size))
        index = td.broadcast_to(_along(positions.reshape(positions.size), x, axis), terms.shape)
        zeros = td.zeros(with_size(grad.shape, axis, size), dtype=grad.dtype, device=out.device)
        grad = td.scatter_add(zeros, axis, index, terms)
    return grad


@lowers("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(out: Output, x: Tensor, output_size: Sequence[int]) -> list[Tensor]:
    keys = window_steps.index_keys(x, len(output_size))
    for axis, count in enumerate(output_size, x.ndim - len(output_size)):
        if _divides(count, x.shape[axis]):
            x, keys = _split(x, axis, count), _split(keys, axis, count)
        else:
            key = axis_key(axis, _adaptive_windows(out, x.shape[axis], count)[0])
            x, keys = x[key], keys[key]
        x, keys = window_steps.max_with_key(x, keys, axis + 1)
    return [x, window_steps.index_of(keys)]


@lowers("fractional_max_pool2d fractional_max_pool3d")
def _fractional_max_pool(
    out: Output, x: Tensor, kernel_size: Sequence[int], output_size: Sequence[int], random_samples: Tensor
) -> list[Tensor]:
    """Each channel has a random number for each dim. In two dims, that of the width comes first."""
    values = _batched(out, x)
    keys = window_steps.index_keys(values, _dims(out))
    samples = random_samples[: values.shape[0], :, :: -1 if _dims(out) == 2 else 1]
    for axis, (window, count) in enumerate(zip(kernel_size, output_size, strict=True), 2):
        starts = _fractional_starts(out, samples[:, :, axis - 2, None], values.shape[axis] - window, count)
        positions = starts[..., None] + td.arange(window, device=out.device)
        positions = _along(positions[:, :, *[None] * (axis - 2)], values, axis)
        values, keys = (td.take_along_axis(td.expand_dims(y, axis), positions, axis=axis + 1) for y in (values, keys))
        values, keys = window_steps.max_with_key(values, keys, axis + 1)
    return [_batched_like(values, x), _batched_like(window_steps.index_of(keys), x)]


def _fractional_starts(out: Output, sample: Tensor, last_start: int, count: int) -> Tensor:
    """Return where each window starts. Each step is rounded to the dtype of `sample`, as in PyTorch's kernel."""
    numbers = td.arange(count, device=out.device)
    step = out.cast(out.cast(last_start) / out.cast(max(count - 1, 1)))
    starts = ((out.cast(numbers) + sample) * step).astype(dtypes.int64) - (sample * step).astype(dtypes.int64)
    return td.where(numbers == count - 1, last_start, starts)
