"""Where a view's elements lie in its base, by NumPy's rules. That decides whether a reshape is a view."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tensord.spec.ops import views
from tensord.spec.ops.indexing import getitem, indexed_dims
from tensord.spec.ops.linalg import diagonal
from tensord.spec.ops.parameters import Key
from tensord.spec.sizes import Shape, Size, is_broadcast_size, size_where, slice_span, statically_equal

# The function of each primitive that only rearranges its operand's elements, and the argument that says how.
VIEW_PARAMETERS: dict[Callable[..., Any], str] = {
    getitem: "key", views.permute_dims: "axes", views.reshape: "shape", views.broadcast_to: "shape", diagonal: "offset",
}  # fmt: skip


class Layout(NamedTuple):
    """Counted in elements."""

    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def contiguous(cls, shape: Shape) -> "Layout":
        return cls(shape, tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))]), 0)

    def after_view(self, function: Callable[..., Any], setting: Any, shape: Shape) -> "Layout | None":
        """The layout after one of the ops in `VIEW_SETTINGS`, or None if that copies."""
        if function is views.reshape:
            return self.reshaped(shape)
        if function is views.broadcast_to:
            return self.broadcast(shape)
        rule = self.indexed if function is getitem else self.diagonal if function is diagonal else self.permuted
        return rule(setting, shape)

    def indexed(self, key: Key, shape: Shape) -> "Layout":
        strides: list[int] = []
        offset = self.offset
        for entry, dims in zip((*key, ...), indexed_dims(self.shape, key), strict=True):
            if entry is None or entry is Ellipsis:
                strides += (0,) if entry is None else self.strides[dims.start : dims.stop]
                continue
            size, stride = self.shape[dims.start], self.strides[dims.start]
            if isinstance(entry, slice):
                start, length = slice_span(entry, size)
                strides.append(stride if (length <= 1) is True else stride * (entry.step or 1))
                offset += 0 if statically_equal(length, 0) else stride * start
            else:
                offset += stride * size_where(entry < 0, entry + size, entry)  # type: ignore[arg-type]
        return Layout(shape, tuple(strides), offset)

    def permuted(self, axes: Shape, shape: Shape) -> "Layout":
        return Layout(shape, tuple([self.strides[axis] for axis in axes]), self.offset)

    def broadcast(self, shape: Shape) -> "Layout":
        own = [0 if is_broadcast_size(size) else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return Layout(shape, (*[0] * (len(shape) - len(own)), *own), self.offset)

    def diagonal(self, offset: int, shape: Shape) -> "Layout":
        *batch, row, column = self.strides
        return Layout(shape, (*batch, row + column), self.offset + (offset * column if offset > 0 else -offset * row))

    def reshaped(self, shape: Shape) -> "Layout | None":
        """None if it takes a copy, or may: a new dim must not straddle two runs of evenly spaced elements."""
        if any(statically_equal(size, 0) for size in shape):
            return Layout(shape, (0,) * len(shape), 0)
        runs: list[tuple[Size, Size]] = []  # sizes and strides, the fastest last
        for size, stride in zip(self.shape, self.strides, strict=True):
            if not statically_equal(size, 1):
                runs.append(
                    (runs.pop()[0] * size if runs and statically_equal(runs[-1][1], size * stride) else size, stride)
                )
        strides, left, stride = [], 1, 1
        for size in reversed(shape):
            if runs and statically_equal(left, 1) and not statically_equal(size, 1):
                left, stride = runs.pop()
            if runs and not statically_equal(
                left % size, 0
            ):  # the last run holds all that is left, whatever its symbols
                return None
            strides.append(stride)
            left, stride = left // size if runs else 1, stride * size
        return Layout(shape, tuple(reversed(strides)), self.offset)
