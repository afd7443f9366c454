"""Track the strides and offset of a view by NumPy's rules. They decide whether a reshape is a view or a copy."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tensord.spec.ops import views
from tensord.spec.ops.indexing import getitem, indexed_dims
from tensord.spec.ops.linalg import diagonal
from tensord.spec.ops.parameters import Key
from tensord.spec.sizes import Shape, Size, is_broadcast_size, size_where, slice_span, statically_equal

# The functions of the view primitives, each with the name of the parameter that describes the view.
VIEW_PARAMETERS: dict[Callable[..., Any], str] = {
    getitem: "key", views.permute_dims: "axes", views.reshape: "shape", views.broadcast_to: "shape", diagonal: "offset",
}  # fmt: skip


class Layout(NamedTuple):
    """The shape, strides and storage offset of a tensor. Strides and offset count elements, not bytes."""

    shape: Shape
    strides: Shape
    offset: int

    @classmethod
    def contiguous(cls, shape: Shape) -> "Layout":
        return cls(shape, tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))]), 0)

    def after_view(self, function: Callable[..., Any], argument: Any, shape: Shape) -> "Layout | None":
        """Return the layout of the result of an op in `VIEW_PARAMETERS`, or None if the op has to copy.

        `argument` is the value of the parameter that is listed there, and `shape` is the shape of the result.
        """
        if function is views.reshape:
            return self.reshaped(shape)
        if function is views.broadcast_to:
            return self.broadcast(shape)
        if function is getitem:
            return self.indexed(argument, shape)
        return self.diagonal(argument, shape) if function is diagonal else self.permuted(argument, shape)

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
        strides = [
            0 if is_broadcast_size(size) else stride for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        return Layout(shape, (*[0] * (len(shape) - len(strides)), *strides), self.offset)

    def diagonal(self, offset: int, shape: Shape) -> "Layout":
        *batch, row, column = self.strides
        return Layout(shape, (*batch, row + column), self.offset + (offset * column if offset > 0 else -offset * row))

    def reshaped(self, shape: Shape) -> "Layout | None":
        """Return the layout after a reshape, or None if the reshape needs a copy or, with symbolic sizes, may need one.

        Neighbouring dims whose elements are evenly spaced form a run. No new dim may span two runs.
        """
        if any(statically_equal(size, 0) for size in shape):
            return Layout(shape, (0,) * len(shape), 0)
        runs: list[tuple[Size, Size]] = []  # the size and stride of each, the innermost last
        for size, stride in zip(self.shape, self.strides, strict=True):
            if statically_equal(size, 1):
                continue
            extends_run = runs and statically_equal(runs[-1][1], size * stride)
            runs.append((runs.pop()[0] * size if extends_run else size, stride))

        strides, remaining, stride = [], 1, 1
        for size in reversed(shape):
            if runs and statically_equal(remaining, 1) and not statically_equal(size, 1):
                remaining, stride = runs.pop()
            # The outermost run needs no check: it holds all the remaining elements, whatever its symbols are.
            if runs and not statically_equal(remaining % size, 0):
                return None
            strides.append(stride)
            remaining, stride = remaining // size if runs else 1, stride * size
        return Layout(shape, tuple(reversed(strides)), self.offset)
