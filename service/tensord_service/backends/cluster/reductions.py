"""Reductions on the cluster: each chunk is reduced separately, and a tree of tasks combines the partial results."""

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
from tensord_service.backends.cluster.chunks import DaskArray, Index, chunk_ref, dask_array, iter_chunks, new_name
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.layers import rechunked
from tensord_service.backends.cluster.tasks import ChunkRunner
from tensord_service.kernels.overrides.arrays import cast_summand

_MAX_FAN_IN = 32  # the partial results that one task combines


class _Reduction(NamedTuple):
    """The tasks of one reduction.

    A partial result is a list of its values and, for argmax and argmin, their indices in the whole tensor.
    """

    op: Op
    axes: tuple[int, ...] | None
    dtype: DType

    def of_chunk(self, chunk: Array, first: int) -> list[Array]:
        chunk = np.asarray(chunk)
        if Tag.SELECTS_INDEX in self.op.tags:
            chunk, axis = (chunk.reshape(-1), 0) if self.axes is None else (chunk, self.axes[0])
            [indices] = ChunkRunner.current.call(self.op.name, x=chunk, axis=axis, keepdims=True)
            return [np.take_along_axis(chunk, indices, axis), indices + first]
        if "dtype" in self.op.parameters and dtypes.is_inexact(self.dtype):
            with np.errstate(all="ignore"):
                chunk = cast_summand(chunk, self.dtype)
        return self._reduced(chunk, self.axes)

    def of_partials(self, *partials: list[Array]) -> list[Array]:
        stacked = [np.stack([part.reshape(-1) for part in parts]) for parts in zip(*partials, strict=True)]
        if Tag.SELECTS_INDEX not in self.op.tags:
            return self._reduced(stacked[0], 0)
        [indices] = ChunkRunner.current.call(self.op.name, x=stacked[0], axis=0, keepdims=True)
        return [np.take_along_axis(stack, indices, 0)[0] for stack in stacked]

    def result(self, shape: Shape, *partials: list[Array]) -> Array:
        last = (self.of_partials(*partials) if partials[1:] else partials[0])[-1]
        return ChunkRunner.current.call("astype", x=np.asarray(last), dtype=self.dtype)[0].reshape(shape)

    def _reduced(self, x: Array, axis: Any) -> list[Array]:
        dtype = {"dtype": dtypes.to_double(self.dtype)} if "dtype" in self.op.parameters else {}
        return ChunkRunner.current.call(self.op.name, x=x, axis=axis, **dtype)


def reduce(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[DaskArray]:
    """Add the tasks of a reduction to the graph."""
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

    partials, offset = defaultdict[Index, list[TaskRef]](list), 0
    for chunk in iter_chunks(x.chunks):
        first = offset if is_flat or not axes else chunk.starts[axes[0]]
        position = tuple([0 if dim in axes else chunk.position[dim] for dim in kept])
        partials[position].append(add(reduction.of_chunk, chunk_ref(x, chunk.position), first))
        offset += chunk.size
    for chunk in iter_chunks(chunks):
        level, width = (
            partials[chunk.position],
            min(max(device.settings.chunk_size // math.prod(chunk.shape), 2), _MAX_FAN_IN),
        )
        while len(level) > width:
            level = [add(reduction.of_partials, *level[n : n + width]) for n in range(0, len(level), width)]
        layer[name, *chunk.position] = Task((name, *chunk.position), reduction.result, chunk.shape, *level)
    return [rechunked(device, dask_array(name, layer, [x], chunks, result.dtype))]
