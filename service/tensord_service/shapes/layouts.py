"""Test sizes and strides for a layout, by PyTorch's rules. No test branches on a size, so sizes may be symbolic."""

from collections.abc import Iterable

from tensord.spec.sizes import Condition, Shape, Size, size_max, size_where

# Dims from the fastest in memory to the slowest.
CHANNELS_LAST = (1, 3, 2, 0)
CHANNELS_LAST_3D = (1, 4, 3, 2, 0)


def is_packed(sizes: Shape, strides: Shape, order: Iterable[int]) -> Condition:
    """Return whether the dims fill memory densely in this order. The stride of a dim of size 1 does not matter."""
    packed: Condition = True
    expected: Size = 1
    for dim in order:
        packed &= (sizes[dim] == 1) | (strides[dim] == expected)
        expected *= sizes[dim]
    return packed


def is_ordered(sizes: Shape, strides: Shape, order: tuple[int, ...]) -> Condition:
    """Return whether the strides increase in this channels-last order, even if the tensor is not dense."""
    channel_stride = strides[order[0]]
    ordered = channel_stride != 0
    spanned: Size = 0
    for dim in order:
        ordered &= (sizes[dim] != 0) & (strides[dim] >= spanned)
        if dim == 0:  # One element in each batch entry fits both formats, and counts as the default one.
            ordered &= spanned != channel_stride
        spanned = strides[dim] * size_max(sizes[dim], 1)
    return ordered


def is_packed_in_some_order(sizes: Shape, strides: Shape) -> Condition:
    """Return whether the tensor is dense in any order of its dims.

    It is if each dim longer than 1 steps over exactly the dims with smaller strides, which needs no sorting to check.
    """
    packed: Condition = True
    for dim, stride in enumerate(strides):
        below: Size = 1
        for other, other_stride in enumerate(strides):
            is_faster = other_stride <= stride if other < dim else other_stride < stride
            below *= size_where(is_faster, size_max(sizes[other], 1), 1)
        packed &= (sizes[dim] < 2) | (stride == below)
    return packed
