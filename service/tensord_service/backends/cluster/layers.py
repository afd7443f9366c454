"""Ways to add tasks to a program's graph, which the kernels share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from dask.array.rechunk import estimate_graph_size
from dask.task_spec import Task

from tensord.spec.dtypes import DType, bool_
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import Shape
from tensord_service.backends.cluster import tasks
from tensord_service.backends.cluster.chunks import Cell, Chunks, Lazy, cells, chunks_of, lazy, new_name, ref
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.shards import Backlog
from tensord_service.dispatch import tracing
from tensord_service.dispatch.tensor import Tensor


def call_of(op: Op, arguments: Arguments) -> tuple[tasks.Call, list[Tensor]]:
    """The call as a worker makes it, and its distinct operands."""
    operands = {id(x): x for x in op.operands(arguments)}
    slots = {identity: tasks.Slot(position) for position, identity in enumerate(operands)}
    slotted = op.replace(arguments, lambda x: slots[id(x)])
    if "device" in slotted:
        slotted["device"] = "cpu"
    return tasks.Call(op, slotted, tracing.step.get()), list(operands.values())


def layer(kind: str, chunks: Chunks, dtype: DType, sources: Sequence[Lazy], work: Callable[[Cell], Any]) -> Lazy:
    """`work` gives each chunk's function and its arguments."""
    name = new_name(kind)
    made = {(key := (name, *cell.at)): Task(key, *work(cell)) for cell in cells(chunks)}
    return lazy(name, made, sources, chunks, dtype)


def rechunked(device: ClusterDevice, array: Lazy, chunks: Chunks | None = None) -> Lazy:
    """By default, to the chunks of its shape."""
    limit = device.settings.chunk_size
    if (chunks := chunks or chunks_of(array.shape, limit)) == array.chunks:
        return array
    device.count(estimate_graph_size(array.chunks, chunks) + math.prod(map(len, chunks)))
    return array.rechunk(chunks, method="tasks", block_size_limit=limit * array.dtype.itemsize)


class Aligned:
    """An operand that broadcasts to a grid of chunks."""

    def __init__(self, device: ClusterDevice, array: Lazy, chunks: Chunks) -> None:
        own = chunks[len(chunks) - array.ndim :]
        self.array = rechunked(
            device, array, tuple([(1,) if size == 1 else sizes for size, sizes in zip(array.shape, own, strict=True)])
        )
        self._shape: Shape = array.shape

    def at(self, index: Sequence[int]) -> Any:
        own = index[len(index) - len(self._shape) :]
        return ref(self.array, tuple([0 if size == 1 else n for size, n in zip(self._shape, own, strict=True)]))


def require_run(device: ClusterDevice, array: Lazy) -> None:
    """For a step that can fail."""
    device.count(array.npartitions)
    check = layer("check", array.chunks, bool_, [array], lambda cell: (tasks.nothing, ref(array, cell.at)))
    Backlog.current().checks.append(check)
