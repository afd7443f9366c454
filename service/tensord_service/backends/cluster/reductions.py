"""Reductions: each chunk by itself, and then a tree of their results."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef

from tensord.spec import dtypes
from tensord.spec.dtypes import Array, DType
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.sizes import Shape, wrap_axes
from tensord.spec.tensor import TensorType
from tensord_service.backends.cluster.chunks import Index, Lazy, cells, lazy, new_name, ref
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.layers import rechunked
from tensord_service.backends.cluster.tasks import Bench
from tensord_service.kernels.overrides.arrays import cast_summand

_WIDEST = 32  # results that one task joins


class _Reduction(NamedTuple):
    """A partial result is a list: values, and for argmax and argmin their positions in the whole tensor."""

    op: Op
    axes: tuple[int, ...] | None
    dtype: DType

    def of_chunk(self, chunk: Array, first: int) -> list[Array]:
        chunk = np.asarray(chunk)
        if Tag.SELECTS_INDEX in self.op.tags:
            chunk, axis = (chunk.reshape(-1), 0) if self.axes is None else (chunk, self.axes[0])
            [found] = Bench.here.call(self.op.name, x=chunk, axis=axis, keepdims=True)
            return [np.take_along_axis(chunk, found, axis), found + first]
        if "dtype" in self.op.parameters and dtypes.is_inexact(self.dtype):
            with np.errstate(all="ignore"):
                chunk = cast_summand(chunk, self.dtype)
        return self._reduced(chunk, self.axes)

    def of_partials(self, *partials: list[Array]) -> list[Array]:
        stacked = [np.stack([part.reshape(-1) for part in parts]) for parts in zip(*partials, strict=True)]
        if Tag.SELECTS_INDEX not in self.op.tags:
            return self._reduced(stacked[0], 0)
        [found] = Bench.here.call(self.op.name, x=stacked[0], axis=0, keepdims=True)
        return [np.take_along_axis(own, found, 0)[0] for own in stacked]

    def result(self, shape: Shape, *partials: list[Array]) -> Array:
        last = (self.of_partials(*partials) if partials[1:] else partials[0])[-1]
        return Bench.here.call("astype", x=np.asarray(last), dtype=self.dtype)[0].reshape(shape)

    def _reduced(self, x: Array, axis: Any) -> list[Array]:
        dtype = {"dtype": dtypes.to_double(self.dtype)} if "dtype" in self.op.parameters else {}
        return Bench.here.call(self.op.name, x=x, axis=axis, **dtype)


def reduce(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[Lazy]:
    x, [result], name = device.array(arguments["x"]), types, new_name(op.name)
    axes, is_flat = wrap_axes(arguments["axis"], x.ndim), arguments["axis"] is None
    reduction = _Reduction(op, None if is_flat else axes, result.dtype)
    kept = [dim for dim in range(x.ndim) if arguments["keepdims"] or dim not in axes]
    chunks = tuple([(1,) if dim in axes else x.chunks[dim] for dim in kept])
    device.count(3 * x.npartitions)
    layer: dict[Any, Task] = {}

    def add(*work: Any) -> TaskRef:
        key = f"{name}-partial", len(layer)
        layer[key] = Task(key, *work)
        return TaskRef(key)

    partials, before = defaultdict[Index, list[TaskRef]](list), 0
    for cell in cells(x.chunks):
        first = before if is_flat or not axes else cell.starts[axes[0]]
        at = tuple([0 if dim in axes else cell.at[dim] for dim in kept])
        partials[at].append(add(reduction.of_chunk, ref(x, cell.at), first))
        before += cell.size
    for cell in cells(chunks):
        level, width = partials[cell.at], min(max(device.settings.chunk_size // math.prod(cell.shape), 2), _WIDEST)
        while len(level) > width:
            level = [add(reduction.of_partials, *level[n : n + width]) for n in range(0, len(level), width)]
        layer[name, *cell.at] = Task((name, *cell.at), reduction.result, cell.shape, *level)
    return [rechunked(device, lazy(name, layer, [x], chunks, result.dtype))]
