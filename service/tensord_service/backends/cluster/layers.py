"""Helpers that add layers of tasks to a program's graph."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from dask.array.rechunk import estimate_graph_size
from dask.task_spec import Task

from tensord.spec.dtypes import DType, bool_
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import Shape
from tensord_service.backends.cluster import tasks
from tensord_service.backends.cluster.chunks import (
    Chunk,
    Chunks,
    DaskArray,
    chunk_ref,
    chunk_sizes,
    dask_array,
    iter_chunks,
    new_name,
)
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.shards import PendingWork
from tensord_service.dispatch import tracing
from tensord_service.dispatch.tensor import Tensor


def task_call(op: Op, arguments: Arguments) -> tuple[tasks.Call, list[Tensor]]:
    """Return the call in the form that a worker runs, and its distinct operands."""
    operands = {id(x): x for x in op.operands(arguments)}
    slots = {identity: tasks.OperandIndex(position) for position, identity in enumerate(operands)}
    slotted = op.replace(arguments, lambda x: slots[id(x)])
    if "device" in slotted:
        slotted["device"] = "cpu"
    return tasks.Call(op, slotted, tracing.step.get()), list(operands.values())


def layer(
    kind: str, chunks: Chunks, dtype: DType, sources: Sequence[DaskArray], work: Callable[[Chunk], Any]
) -> DaskArray:
    """Return an array with one task for each chunk. `work` returns a chunk's function and its arguments."""
    name = new_name(kind)
    graph = {(key := (name, *chunk.position)): Task(key, *work(chunk)) for chunk in iter_chunks(chunks)}
    return dask_array(name, graph, sources, chunks, dtype)


def rechunked(device: ClusterDevice, array: DaskArray, chunks: Chunks | None = None) -> DaskArray:
    """Return the array with these chunks, which default to the standard chunks of its shape."""
    limit = device.settings.chunk_size
    if (chunks := chunks or chunk_sizes(array.shape, limit)) == array.chunks:
        return array
    device.count(estimate_graph_size(array.chunks, chunks) + math.prod(map(len, chunks)))
    return array.rechunk(chunks, method="tasks", block_size_limit=limit * array.dtype.itemsize)


class Aligned:
    """An operand that has been rechunked so that it broadcasts to a grid of chunks."""

    def __init__(self, device: ClusterDevice, array: DaskArray, chunks: Chunks) -> None:
        trailing = chunks[len(chunks) - array.ndim :]
        self.array = rechunked(
            device,
            array,
            tuple([(1,) if size == 1 else sizes for size, sizes in zip(array.shape, trailing, strict=True)]),
        )
        self._shape: Shape = array.shape

    def at(self, index: Sequence[int]) -> Any:
        """Return a reference to the operand's chunk that broadcasts to this position of the grid."""
        trailing = index[len(index) - len(self._shape) :]
        return chunk_ref(
            self.array, tuple([0 if size == 1 else n for size, n in zip(self._shape, trailing, strict=True)])
        )


def require_computed(device: ClusterDevice, array: DaskArray) -> None:
    """Make sure that a step which can fail is run, even if nothing reads its result."""
    device.count(array.npartitions)
    check = layer(
        "check", array.chunks, bool_, [array], lambda chunk: (tasks.discard, chunk_ref(array, chunk.position))
    )
    PendingWork.current().checks.append(check)
