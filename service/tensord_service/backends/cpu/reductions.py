"""Reductions on the CPU.

A large tensor is split along one dim into slices, called slabs. The threads reduce the slabs, and then those partial
results are combined. The split depends only on the tensor, so a result has the same bits on any number of cores. It
also has the same bits if a fused group computes each slab just before it is reduced.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.ops import reductions
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.sizes import Shape, wrap_axes
from tensord.spec.tensor import TensorType
from tensord_service.backends.cpu import sums
from tensord_service.backends.cpu.arrays import NumpyArrays
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.overrides.arrays import cast, cast_summand

UFUNCS = {
    "sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum, "any": np.logical_or,
    "all": np.logical_and,
}  # fmt: skip
NAMES = (*UFUNCS, "argmax", "argmin")
SLAB_SIZE = 1 << 19  # The fewest elements in a slab.
MAX_SLABS = 16
_MIN_SLAB_LENGTH = 16  # Along a reduced dim, so that there are far fewer partial results than elements.
_SUM = methodcaller("sum")


class Split(NamedTuple):
    """How a tensor is split into slabs: along `dim`, at the indices `edges`."""

    dim: int
    edges: list[int]
    is_outermost: bool  # Whether each slab of a dense tensor is dense too.


def reduce(arrays: NumpyArrays, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    return Reduction(arrays, op, arguments, op.infer(arguments)[0])([arguments["x"]])


class Reduction:
    """The kernel of one reduction, for an operand of one dtype and shape."""

    def __init__(self, arrays: NumpyArrays, op: Op, arguments: Arguments, result: TensorType) -> None:
        self._arrays, self._name, self._dtype, self._shape = arrays, op.name, result.dtype, result.shape
        self._returns_index = Tag.SELECTS_INDEX in op.tags
        self._is_flat = self._returns_index and arguments["axis"] is None
        self._axes = (0,) if self._is_flat else wrap_axes(arguments["axis"], arguments["x"].ndim)
        self._rounds_terms = "dtype" in arguments and dtypes.is_inexact(result.dtype)
        self._is_accurate_sum = self._rounds_terms and op.function is reductions.sum
        self._accumulator = (dtypes.to_double if self._rounds_terms else dtypes.compute_dtype)(result.dtype)

    def __call__(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        x: Array = operands[0].data.reshape(-1) if self._is_flat else operands[0].data
        split = self.choose_split(x.shape, x.strides)
        if split is None or (self._is_accurate_sum and not split.is_outermost):
            return self._wrap(self._reduce_array(self._terms(x), self._dtype))
        if not self._returns_index:
            return self.reduce_slabs(split, x.__getitem__)

        parts = zip(self._partial_results(split, x.__getitem__), split.edges, strict=False)
        if split.dim not in self._axes:
            return self._wrap(np.concatenate([part for part, _ in parts], split.dim))
        positions = np.concatenate([part + edge for part, edge in parts], split.dim)
        best = self._reduce_array(np.take_along_axis(x, positions, split.dim), self._dtype)
        return self._wrap(np.take_along_axis(positions, best, split.dim))

    def choose_split(self, shape: Shape, strides: Shape) -> Split | None:
        """Choose the slowest dim in memory that is long enough, and the slabs' edges along it."""
        if (elements := math.prod(shape)) < 2 * SLAB_SIZE:
            return None
        long_dims = [dim for dim, size in enumerate(shape) if size > 1]
        for rank, dim in enumerate(sorted(long_dims, key=lambda dim: -abs(strides[dim]))):
            size = shape[dim]
            count = min(elements // SLAB_SIZE, MAX_SLABS, size // _MIN_SLAB_LENGTH if dim in self._axes else size)
            if count > 1:
                return Split(dim, [size * position // count for position in range(count + 1)], rank == 0)
        return None

    def reduce_slabs(self, split: Split, read: Callable[[tuple[slice, ...]], Array]) -> Sequence[Tensor]:
        """Reduce a tensor of which `read` returns one slab at a time. The op must not be argmin or argmax."""
        parts = np.concatenate(self._partial_results(split, read), split.dim)
        return self._wrap(self._reduce_array(parts, self._dtype) if split.dim in self._axes else parts)

    def _partial_results(self, split: Split, read: Callable[[tuple[slice, ...]], Array]) -> list[Array]:
        parts: list[Any] = [None] * (len(split.edges) - 1)
        dtype = self._accumulator if split.dim in self._axes else self._dtype

        def reduce_slab(position: int) -> None:
            with np.errstate(all="ignore"):
                slab = read((*[slice(None)] * split.dim, slice(*split.edges[position : position + 2])))
                parts[position] = self._reduce_array(self._terms(slab), dtype)

        self._arrays.threads.run(partial(reduce_slab, position) for position in range(len(parts)))
        return parts

    def _terms(self, x: Array) -> Array:
        terms: Array = cast_summand(x, self._dtype) if self._rounds_terms else x
        return terms

    def _reduce_array(self, x: Array, sum_dtype: DType) -> Any:
        """Reduce one array without splitting it. The reduced dims are kept with size 1."""
        if self._is_accurate_sum:
            add = sums.reduce_parts if x.dtype.kind == "c" else sums.reduce
            return add(self._arrays, x, self._axes, sum_dtype, _SUM)
        if self._returns_index:
            return getattr(cast(x, dtypes.compute_dtype(x.dtype)), self._name)(self._axes[0], keepdims=True)
        return UFUNCS[self._name].reduce(x, self._axes, self._accumulator, keepdims=True)

    def _wrap(self, total: Array) -> Sequence[Tensor]:
        return (self._arrays.wrap(cast(total, self._dtype).reshape(self._shape)),)
