"""Run an op that cannot work chunk by chunk: one worker gathers its operands, runs it, and splits the results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dask.task_spec import List

from tensord.spec.dtypes import bool_
from tensord.spec.errors import TooLargeError
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.tensor import DependsOnData, TensorType
from tensord_service.backends.cluster import tasks
from tensord_service.backends.cluster.chunks import Chunk, DaskArray, chunk_ref, iter_chunks
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.layers import layer, require_computed, task_call
from tensord_service.backends.cluster.shards import PendingWork
from tensord_service.dispatch import hooks


def gather(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[DaskArray]:
    """Add the tasks of a gathered op.

    They run immediately if a result's shape depends on data, or if only some of the workers have enough memory.
    """
    call, operands = task_call(op, arguments)
    known = [result_type for result_type in types if type(result_type) is not DependsOnData]
    # The operands count twice, as chunks and as whole arrays.
    workers = _workers_with_memory(
        device, 2 * sum([x.nbytes for x in operands]) + sum([result_type.nbytes for result_type in known])
    )
    if is_eager := bool(workers) or len(known) < len(types):
        device.flush()
    arrays, caller = [device.array(x) for x in operands], hooks.request.get()
    requester = tasks.Requester(caller.id, caller.tenant, device.settings.policy)
    parts = [List(*[chunk_ref(x, chunk.position) for chunk in iter_chunks(x.chunks)]) for x in arrays]
    device.count(1 + sum([x.npartitions for x in arrays]) // 8)
    # Gathered ops run one after another. Otherwise all of them would wait on a worker with their operands in memory.
    earlier = [check for check in PendingWork.current().checks if not check.ndim][-1:]
    work = (
        tasks.apply_whole,
        requester,
        call,
        [x.shape for x in arrays],
        chunk_ref(*earlier) if earlier else None,
        *parts,
    )
    results = layer(op.name.replace(".", "-"), (), bool_, [*arrays, *earlier], lambda _: work)
    if is_eager:
        shapes_task = layer("shapes", (), bool_, [results], lambda _: (tasks.shapes_of, chunk_ref(results)))
        (results, _), (_, futures) = device.compute(
            [results, shapes_task], workers=workers, allow_other_workers=bool(workers)
        )
        [shapes] = device.fetch(futures)
    else:
        require_computed(device, results)
        shapes = [result_type.shape for result_type in types]
    return [
        layer("part", device.chunks(shape), result_type.dtype, [results], partial(_part, results, position))
        for position, (shape, result_type) in enumerate(zip(shapes, types, strict=True))
    ]


def _workers_with_memory(device: ClusterDevice, needed: int) -> list[str] | None:
    """Return the addresses of the workers that can hold this many bytes, or None if all of them can."""
    settings, workers = device.settings, device.link.await_workers()
    limits = {
        worker.address: settings.tenant_quota(worker.memory, settings.policy["memory_quota"]) for worker in workers
    }
    if needed > (largest := max(limits.values())):
        raise TooLargeError(
            f"it cannot work chunk by chunk, so one worker would have to hold {needed} bytes, and the largest has room "
            f"for {largest}; do it in parts, and concat them"
        ).with_fields(needed=needed, allowed=largest)
    return None if needed <= min(limits.values()) else [address for address, limit in limits.items() if needed <= limit]


def _part(results: DaskArray, position: int, chunk: Chunk) -> Any:
    key = tuple([slice(start, start + size) for start, size in zip(chunk.starts, chunk.shape, strict=True)])
    return tasks.part, chunk_ref(results), position, key
