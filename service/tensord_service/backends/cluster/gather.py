"""An op that cannot work chunk by chunk: one worker gathers its operands, runs it, and cuts up the results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dask.task_spec import List

from tensord.spec.dtypes import bool_
from tensord.spec.errors import TooLargeError
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.tensor import DependsOnData, TensorType
from tensord_service.backends.cluster import tasks
from tensord_service.backends.cluster.chunks import Cell, Lazy, cells, ref
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.layers import call_of, layer, require_run
from tensord_service.backends.cluster.shards import Backlog
from tensord_service.dispatch import hooks


def gather(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[Lazy]:
    call, operands = call_of(op, arguments)
    known = [kind for kind in types if type(kind) is not DependsOnData]
    fitting = _fitting(device, 2 * sum([x.nbytes for x in operands]) + sum([kind.nbytes for kind in known]))
    if is_eager := bool(fitting) or len(known) < len(types):
        device.flush()
    arrays, caller = [device.array(x) for x in operands], hooks.request.get()
    sponsor = tasks.Sponsor(caller.id, caller.tenant, device.settings.policy)
    parts = [List(*[ref(x, cell.at) for cell in cells(x.chunks)]) for x in arrays]
    device.count(1 + sum([x.npartitions for x in arrays]) // 8)
    # One after another, or they would all wait on a worker at once, each with its operands in memory.
    earlier = [own for own in Backlog.current().checks if not own.ndim][-1:]
    work = tasks.apply_whole, sponsor, call, [x.shape for x in arrays], ref(*earlier) if earlier else None, *parts
    results = layer(op.name.replace(".", "-"), (), bool_, [*arrays, *earlier], lambda _: work)
    if is_eager:
        told = layer("shapes", (), bool_, [results], lambda _: (tasks.shapes_of, ref(results)))
        (results, _), (_, futures) = device.compute([results, told], workers=fitting, allow_other_workers=bool(fitting))
        [shapes] = device.fetch(futures)
    else:
        require_run(device, results)
        shapes = [kind.shape for kind in types]
    return [
        layer("part", device.chunks(shape), kind.dtype, [results], partial(_part, results, position))
        for position, (shape, kind) in enumerate(zip(shapes, types, strict=True))
    ]


def _fitting(device: ClusterDevice, needed: int) -> list[str] | None:
    """The workers that have room, or None if all have. Operands count twice: as chunks, and as one array."""
    settings, members = device.settings, device.link.await_workers()
    rooms = {own.address: settings.tenant_quota(own.memory, settings.policy["memory_quota"]) for own in members}
    if needed > (most := max(rooms.values())):
        raise TooLargeError(
            f"it cannot work chunk by chunk, so one worker would have to hold {needed} bytes, and the largest has room "
            f"for {most}; do it in parts, and concat them"
        ).with_fields(needed=needed, allowed=most)
    return None if needed <= min(rooms.values()) else [address for address, room in rooms.items() if needed <= room]


def _part(results: Lazy, position: int, cell: Cell) -> Any:
    key = tuple([slice(start, start + size) for start, size in zip(cell.starts, cell.shape, strict=True)])
    return tasks.part, ref(results), position, key
