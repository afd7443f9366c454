"""Accurate sums on the CPU, along any axes and in any layout, and statistics that are built from them.

The work is divided according to the tensor alone, so a result has the same bits on any number of cores.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.sizes import MAX_RANK, Shape
from tensord_service.backends.cpu.arrays import NumpyArrays
from tensord_service.kernels.overrides.arrays import cast
from tensord_service.shapes.ordering import stride_order
from tensord_service.shapes.traversal import merged_dims

_MIN_COMPILED_SIZE = 1 << 13  # In elements. Fewer are not worth compiling a loop for.
TASK_SIZE = 1 << 20  # In elements.
MAX_PARTS = 16  # The most parts into which one result's terms are split among the threads.
MAX_RESULTS_PER_TASK = 1 << 13
_WIDE_ROW = 4096  # In results. Narrower tiles of a wide matrix would read memory in short pieces.
_SHORT_LINE = 16  # In elements. Below this, a loop over many results at once is faster.
_NARROW_ROW = 3  # In results. Below this, a loop along each line is faster.
_UNUSED = np.empty(0)


class Terms(NamedTuple):
    """Describes the terms `x * scale - centre`, or their squares. The two arrays have an element for each result."""

    scale: Array
    centre: Array
    is_squared: bool


class Lines(Protocol):
    """Some lines of a tensor, where a line is all the elements that are reduced to one result."""

    @property
    def count(self) -> int:
        """The number of results."""

    def sum(self, terms: Terms | None = None) -> Array:
        """Return the float64 sum of each result's elements, or of terms that are made from them."""


def reduce(
    arrays: NumpyArrays, x: Array, axes: Sequence[int], dtype: DType, statistic: Callable[[Lines], Array]
) -> Array:
    """Compute a statistic of a real tensor over `axes`, which are kept with size 1, and round it once to `dtype`."""
    x = cast(x, dtypes.compute_dtype(x.dtype))
    order, kept_rank, count, length, shape, inverse = _arrangement(x.shape, x.strides, tuple(axes))
    x = x.transpose(order)

    out = arrays.empty((count,), dtype)
    if x.size > _MIN_COMPILED_SIZE:
        _Traversal(arrays, x, kept_rank).fill(out, statistic)
    else:
        matrix = np.ascontiguousarray(x.reshape(count, length), np.float64)
        for first in range(0, count, MAX_RESULTS_PER_TASK):  # Even an empty tensor can have many results.
            rows = slice(first, first + MAX_RESULTS_PER_TASK)
            out[rows] = statistic(_SmallLines(matrix[rows]))
    return out.reshape(shape).transpose(inverse)


@functools.lru_cache(maxsize=1024)
def _arrangement(shape: Shape, strides: Shape, axes: Shape) -> tuple[Shape, int, int, int, Shape, Shape]:
    """Order the dims for the traversal: first the kept ones and then the reduced ones, each as they lie in memory.

    Return that order, the number of kept dims, the number of results and of the terms in each, the results' shape in
    that order, and the order that undoes it.
    """
    kept = [dim for dim in range(len(shape)) if dim not in axes]
    kept = [kept[dim] for dim in stride_order([strides[dim] * (shape[dim] > 1) for dim in kept])]
    order = (*kept, *sorted(axes, key=lambda dim: -abs(strides[dim])))
    sizes, length = [shape[dim] for dim in kept], math.prod([shape[dim] for dim in axes])
    inverse = sorted(range(len(shape)), key=order.__getitem__)
    return order, len(kept), math.prod(sizes), length, (*sizes, *[1] * len(axes)), tuple(inverse)


def reduce_parts(
    arrays: NumpyArrays, x: Array, axes: Sequence[int], dtype: DType, statistic: Callable[[Lines], Array]
) -> Array:
    """Compute a statistic of a complex tensor's real and imaginary parts, as the two parts of a complex result."""
    if x.ndim == MAX_RANK:  # NumPy allows no further dim.
        result = reduce(arrays, x.real, axes, dtype, statistic)
        result.imag = reduce(arrays, x.imag, axes, dtypes.real_of(dtype), statistic)
        return result
    parts = x[..., None].view(dtypes.real_of(x.dtype))
    return reduce(arrays, parts, axes, dtypes.real_of(dtype), statistic).view(dtype)[..., 0]


class _SmallLines:
    """Lines that are too small to be worth compiling a loop for. NumPy adds each contiguous row pairwise."""

    def __init__(self, matrix: Array) -> None:
        self._matrix, self.count = matrix, len(matrix)

    def sum(self, terms: Terms | None = None) -> Array:
        values = self._matrix
        if terms is not None:
            values = values * terms.scale[:, None] - terms.centre[:, None]
            values = values * values if terms.is_squared else values
        totals: Array = np.add.reduce(values, 1)
        return totals


class _Traversal:
    """Runs the compiled loops over a tensor whose first `kept_rank` dims are kept and whose others are reduced."""

    def __init__(self, arrays: NumpyArrays, x: Array, kept_rank: int) -> None:
        self._threads, self._dtype = arrays.threads, x.dtype
        self._length = math.prod(x.shape[kept_rank:])
        self._is_along, dims, kept, reduced = _loop_order(x.shape, x.strides, x.itemsize, kept_rank)
        self._layout = *_storage(x, dims), kept, reduced

    def fill(self, out: Array, statistic: Callable[[Lines], Array]) -> None:
        step = min(max(TASK_SIZE // self._length, 1 if self._is_along else _WIDE_ROW), MAX_RESULTS_PER_TASK)

        def fill_from(first: int) -> None:
            results = out[first : first + step]
            with np.errstate(all="ignore"):  # Each thread has its own error state.
                results[...] = statistic(_LargeLines(self, first, len(results)))

        self._threads.run(functools.partial(fill_from, first) for first in range(0, len(out), step))

    def sum(self, first: int, count: int, terms: Terms | None) -> Array:
        loop, length = _loop(self._dtype, self._is_along, terms is not None), self._length
        settings = terms or (_UNUSED, _UNUSED, False)
        parts = max(min(count * length // TASK_SIZE, length // _SHORT_LINE, MAX_PARTS), 1)
        sums = np.empty((parts, count))
        self._threads.run(
            functools.partial(
                loop, *self._layout, first, length * n // parts, length * (n + 1) // parts, *settings, out
            )
            for n, out in enumerate(sums)
        )
        totals: Array = np.add.reduce(sums) if parts > 1 else sums[0]
        return totals


class _LargeLines:
    def __init__(self, traversal: _Traversal, first: int, count: int) -> None:
        self._traversal, self._first, self.count = traversal, first, count

    def sum(self, terms: Terms | None = None) -> Array:
        return self._traversal.sum(self._first, self.count, terms)


@functools.lru_cache(maxsize=256)
def _loop_order(shape: Shape, strides: Shape, itemsize: int, kept_rank: int) -> tuple[bool, Any, Array, Array]:
    """Return whether to loop along each line, the (size, stride) pairs, and those of the kept and the reduced dims."""
    dims = [(size, stride // itemsize) for size, stride in zip(shape, strides, strict=True)]
    kept, reduced = merged_dims(dims[:kept_rank]), merged_dims(dims[kept_rank:])

    (width, kept_stride), (line, reduced_stride) = kept[-1], reduced[-1]
    if width < _NARROW_ROW or (min(width, line) < _SHORT_LINE and kept_stride != 1):
        is_along = line >= width
    else:
        is_along = abs(reduced_stride) < abs(kept_stride) or kept_stride == 0
    return is_along, dims, np.array(kept).T.copy(), np.array(reduced).T.copy()


def _storage(x: Array, dims: Sequence[tuple[int, int]]) -> tuple[Array, int]:
    """Return the memory that `x` spans as a vector, and the position of the first element of `x` in it."""
    if x.flags.c_contiguous:
        return x.reshape(-1), 0
    ascending = x[tuple([slice(None, None, -1 if stride < 0 else 1) for _, stride in dims])]
    span = 1 + sum([(size - 1) * abs(stride) for size, stride in dims])
    origin = sum([(size - 1) * -stride for size, stride in dims if stride < 0])
    return np.lib.stride_tricks.as_strided(ascending, (span,), (x.itemsize,)), origin


@functools.cache
def _loop(dtype: DType, is_along: bool, is_centred: bool) -> Callable[..., None]:
    from tensord_service.backends.cpu import jit, sum_loops  # Numba is slow to import.

    build_loop = sum_loops.along if is_along else sum_loops.across
    name = f"sum_{dtype.name}_{build_loop.__name__}{'_centred' if is_centred else ''}"
    return jit.compile_kernel(build_loop(dtype, is_centred), name, sum_loops.signature(dtype))
