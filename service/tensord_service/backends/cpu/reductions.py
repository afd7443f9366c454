"""Reductions on the CPU. A large tensor is cut into slabs, which the threads reduce, and their results are combined.

The cut depends on the tensor alone, so a result has the same bits on any number of cores.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.dtypes import Array
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import wrap_axes
from tensord_service.backends.cpu import sums
from tensord_service.backends.cpu.arrays import NumpyArrays
from tensord_service.backends.defaults.arrays import cast, summand
from tensord_service.dispatch.keys import DispatchKeySet
from tensord_service.dispatch.tensor import Tensor

UFUNCS = {
    "sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum, "any": np.logical_or,
    "all": np.logical_and,
}  # fmt: skip
NAMES = (*UFUNCS, "argmax", "argmin")
SLAB_SIZE = 1 << 19  # elements, at least
MAX_SLABS = 32
_THINNEST = 16  # along a reduced dim: the slabs' results must be far fewer than the elements


def reduce(arrays: NumpyArrays, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
    [result] = op.infer(arguments)
    x: Array = arguments["x"].data
    axes = wrap_axes(arguments["axis"], x.ndim)
    if op.name not in UFUNCS and arguments["axis"] is None:
        x, axes = x.reshape(-1), (0,)
    if op.name in ("sum", "prod") and dtypes.is_inexact(result.dtype):
        x = summand(x, result.dtype)
        if op.name == "sum":
            add = sums.reduce_parts if x.dtype in dtypes.COMPLEXES else sums.reduce
            return (arrays.wrap(add(arrays, x, axes, result.dtype, lambda lines: lines.sum()).reshape(result.shape)),)
    accumulator = dtypes.double(result.dtype) if op.name == "prod" else dtypes.working(result.dtype)
    reduced = _reducer(op.name, axes, accumulator)
    cut = _cut(x, axes)
    if cut is None:
        total = reduced(x)
    else:
        dim, edges = cut
        parts: list[Any] = [None] * (len(edges) - 1)

        def reduce_slab(position: int) -> None:
            with np.errstate(all="ignore"):
                parts[position] = reduced(x[(*[slice(None)] * dim, slice(*edges[position : position + 2]))])

        arrays.threads.run(partial(reduce_slab, position) for position in range(len(parts)))
        if dim not in axes:
            total = np.concatenate(parts, dim)
        elif op.name in UFUNCS:
            total = reduced(np.concatenate(parts, dim))
        else:
            positions = np.concatenate([part + edge for part, edge in zip(parts, edges, strict=False)], dim)
            total = np.take_along_axis(positions, reduced(np.take_along_axis(x, positions, dim)), dim)
    return (arrays.wrap(cast(total, result.dtype).reshape(result.shape)),)


def _reducer(name: str, axes: tuple[int, ...], dtype: dtypes.DType) -> Callable[[Array], Array]:
    if name in UFUNCS:
        return partial(UFUNCS[name].reduce, axis=axes, dtype=dtype, keepdims=True)
    return lambda x: getattr(cast(x, dtypes.working(x.dtype)), name)(axes[0], keepdims=True)


def _cut(x: Array, axes: tuple[int, ...]) -> tuple[int, list[int]] | None:
    """The slowest dim in memory that is long enough, and the slabs' edges along it."""
    if x.size >= 2 * SLAB_SIZE:
        for dim in sorted(range(x.ndim), key=lambda dim: -abs(x.strides[dim])):
            size = x.shape[dim]
            count = min(x.size // SLAB_SIZE, MAX_SLABS, size // _THINNEST if dim in axes else size)
            if count > 1:
                return dim, [size * position // count for position in range(count + 1)]
    return None
