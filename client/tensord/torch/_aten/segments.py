"""Decompositions of `segment_reduce` and its backward pass, which reduce runs of elements along a dim."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# For each reduction, its name in `scatter_reduce` and its result for no elements.
_REDUCTIONS = {
    "sum": ("sum", 0), "mean": ("sum", 0), "prod": ("prod", 1), "max": ("amax", -math.inf), "min": ("amin", math.inf),
}  # fmt: skip


def _find_segments(data: Tensor, lengths: Tensor | None, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the number of each element's segment, counting from 1, and the length of each segment.

    The elements before the first segment and after the last are in two extra segments, of a nominal length of 0.
    """
    if offsets is None:
        if lengths is None:
            raise RuntimeError("segment_reduce needs either lengths or offsets")
        offsets = functional.pad(lengths.cumsum(-1), (1, 0))
    positions = torch.arange(data.shape[offsets.ndim - 1], device=data.device).expand(*offsets.shape[:-1], -1)
    segments = torch.searchsorted(offsets.contiguous(), positions.contiguous(), right=True)
    trailing = (..., *[None] * (data.ndim - offsets.ndim))
    return segments[trailing].expand(data.shape), functional.pad(offsets.diff(), (1, 1))[trailing]


def _totals(data: Tensor, axis: int, segments: Tensor, count: int, reduce: str, initial: Any = None) -> Tensor:
    name, identity = _REDUCTIONS[reduce]
    shape = (*data.shape[:axis], count, *data.shape[axis + 1 :])
    return data.new_full(shape, identity if initial is None else initial).scatter_reduce(axis, segments, data, name)


def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    segments, sizes = _find_segments(data, lengths, offsets)
    axis %= data.ndim
    if offsets is None and lengths is not None and not unsafe:
        is_valid = (lengths >= 0).all() & (lengths.sum(-1) == data.shape[axis]).all()
        torch._assert_async(is_valid, "lengths must not be negative, and must add up to the size of the dim")
    totals = _totals(data, axis, segments, sizes.shape[axis], reduce, initial)
    if reduce == "mean":
        totals = totals / (sizes if initial is None else sizes.clamp(min=1))
    return totals.narrow(axis, 1, sizes.shape[axis] - 2).contiguous()


def _segment_reduce_backward(
    grad: Tensor,
    output: Tensor,
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    initial: Any = None,
) -> Tensor:
    segments, sizes = _find_segments(data, lengths, offsets)
    axis %= data.ndim

    def spread(x: Tensor) -> Tensor:
        return functional.pad(x, (0, 0) * (data.ndim - 1 - axis) + (1, 1)).gather(axis, segments)

    def over_segment(x: Tensor, reduce: str, initial: Any = None) -> Tensor:
        return _totals(x.to(data.dtype), axis, segments, sizes.shape[axis], reduce, initial).gather(axis, segments)

    if reduce == "mean":
        grad = grad / sizes.narrow(axis, 1, grad.shape[axis]).clamp(min=1)
    grad = spread(grad)
    if reduce in ("max", "min"):
        is_chosen = (data == spread(output)) | data.isnan()
        # PyTorch's kernels share only a positive gradient among ties.
        return torch.where(is_chosen, torch.where(grad > 0, grad / over_segment(is_chosen, "sum"), grad), 0)
    if reduce == "prod":
        is_zero = data == 0
        factors = torch.where(is_zero, 1, data)
        has_other_zero = over_segment(is_zero, "sum") > is_zero
        return torch.where(has_other_zero, 0, grad * over_segment(factors, "prod", initial) / factors)
    return grad


DECOMPOSITIONS = {
    torch.ops.aten.segment_reduce.default: _segment_reduce,
    torch.ops.aten._segment_reduce_backward.default: _segment_reduce_backward,
}
