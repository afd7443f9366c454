"""The task graph of a scan: total each chunk, derive the carries from the totals, and scan each chunk from its carry.

The first and the last stage run on all chunks in parallel. The carries are computed in groups, so that a chunk near the
start of a long line does not wait in memory for the totals at its end.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from dask.task_spec import Task, TaskRef

from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.scans import CARRY_SIZE
from tensord.spec.sizes import wrap_dim
from tensord.spec.tensor import TensorType
from tensord_service.backends.cluster import scan_tasks, tasks
from tensord_service.backends.cluster.chunks import Chunk, DaskArray, chunk_ref, dask_array, iter_chunks, new_name
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.layers import Aligned, layer, rechunked, require_computed, task_call
from tensord_service.dispatch.tensor import Tensor

_MAX_GROUP = 16  # the chunks whose carries one task computes


def scan(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[DaskArray]:
    """Add the tasks of a scan to the graph."""
    x = device.array(arguments["x"])
    dim, reverse, carry = wrap_dim(arguments["dim"], x.shape), arguments["reverse"], arguments["carry"]
    carry_chunks = (*x.chunks[:dim], (CARRY_SIZE,), *x.chunks[dim + 1 :])
    resets = [] if arguments["reset"] is None else [Aligned(device, device.array(arguments["reset"]), x.chunks)]
    initial = [rechunked(device, device.array(carry), carry_chunks)] if isinstance(carry, Tensor) else []
    call = task_call(op, {**arguments, "x": None, "reset": None, "carry": carry is not False, "dim": dim})[0]
    device.count((3 + len(types)) * x.npartitions)

    name, graph = new_name(op.name), dict[Any, Task]()

    def add(key: Any, *work: Any) -> TaskRef:
        graph[key] = Task(key, *work)
        return TaskRef(key)

    offsets = list(enumerate(itertools.accumulate(x.chunks[dim][:-1], initial=0)))[:: -1 if reverse else 1]
    for line in iter_chunks(carry_chunks):
        positions = [(*line.position[:dim], n, *line.position[dim + 1 :]) for n, _ in offsets]
        operands = [(chunk_ref(x, at), resets[0].at(at) if resets else None) for at in positions]
        totals = [
            add((f"{name}-total", *at), scan_tasks.total, call, types[0].dtype, *chunk_operands)
            for at, chunk_operands in zip(positions[:-1], operands, strict=False)
        ]
        carries: Any = (
            add(
                (f"{name}-initial", *line.position),
                scan_tasks.check_initial_carry,
                call,
                chunk_ref(initial[0], line.position),
            )
            if initial
            else None
        )
        width = min(max(device.settings.chunk_size // line.size, 1), _MAX_GROUP)
        for n, at in enumerate(positions):
            if n % width == 1 % width and n:
                carries = add(
                    (f"{name}-carries", *at), scan_tasks.carries, call, carries, *totals[n - 1 : n - 1 + width]
                )
            add((name, *at), scan_tasks.scan_chunk, call, offsets[n][1], carries, max(n - 1, 0) % width, *operands[n])
    results = dask_array(name, graph, [x, *[reset.array for reset in resets], *initial], x.chunks, types[0].dtype)

    def part(position: int, chunk: Chunk) -> Any:
        is_carry = carry is not False and position == len(types) - 1
        at = (*chunk.position[:dim], offsets[-1][0], *chunk.position[dim + 1 :]) if is_carry else chunk.position
        return tasks.part, chunk_ref(results, at), position

    grids = [x.chunks] * len(types) if carry is False else [*[x.chunks] * (len(types) - 1), carry_chunks]
    arrays = [
        layer("part", chunks, result_type.dtype, [results], partial(part, position))
        for position, (chunks, result_type) in enumerate(zip(grids, types, strict=True))
    ]
    if initial:
        require_computed(device, arrays[-1])
    return [rechunked(device, array) for array in arrays]
