"""The single kernel at the Cluster key. It adds one task for each chunk where it can, and otherwise gathers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensord.spec import dtypes
from tensord.spec.ops import checks, creation, elementwise, views
from tensord.spec.ops.definition import Arguments, Op, Tag
from tensord.spec.ops.elementwise import Elementwise
from tensord.spec.tensor import TensorType
from tensord_service.backends import Device, move_to_target
from tensord_service.backends.cluster import gather, manipulation, reductions, scans, tasks
from tensord_service.backends.cluster.chunks import Chunk, DaskArray
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.layers import Aligned, layer, require_computed, task_call
from tensord_service.backends.cluster.shards import PendingWork
from tensord_service.dispatch import tracing
from tensord_service.dispatch.tensor import Tensor
from tensord_service.kernels.promotion import elementwise_casts

Builder = Callable[[ClusterDevice, Op, Arguments, Sequence[TensorType]], Sequence[DaskArray]]

_MAX_GRAPH_OPS = 256  # each new layer copies the list of the layers before it


def run(device: ClusterDevice, host: Device, op: Op, arguments: Arguments) -> Sequence[Tensor]:
    """Add an op's tasks to the program's graph, and return its results, which have not been computed yet."""
    types, pending_work = op.infer(arguments), PendingWork.current()
    if pending_work.ops >= _MAX_GRAPH_OPS:
        device.flush()
    pending_work.ops += 1
    if Tag.CONVERSION in op.tags and types[0].dtype == arguments["x"].dtype:
        results = [arguments["x"]]
    elif (uploads := manipulation.joined_uploads(op, arguments, types[0])) is not None:
        results = [device.spooled(uploads, types[0].shape, types[0].dtype)]
    else:
        build = _builder(op, arguments, types)
        arrays = (build or gather.gather)(device, op, arguments, types)
        results = [device.tensor(array) for array in arrays]
        if tracing.is_active():
            casts = elementwise_casts(op, arguments) if isinstance(op.rule, Elementwise) else []
            tracing.annotate(op, path="sharded" if build else "gathered", chunks=arrays[0].npartitions, casts=casts)
    return move_to_target(results, device, host, arguments.get("device"))


def _builder(op: Op, arguments: Arguments, types: Sequence[TensorType]) -> Builder | None:
    """Return the function that builds the op's tasks chunk by chunk, or None if the op must be gathered."""
    build: Builder | None = None
    if Tag.POINTWISE in op.tags or op.function in (creation.full, views.broadcast_to):
        build = _pointwise
    elif op.function is checks.check:
        return _pointwise if types[0].size else None
    elif op.function is creation.arange:
        build = _arange
    elif Tag.SCAN in op.tags or Tag.SPLITTABLE in op.tags:
        if not (arguments["x"].size and arguments["x"].ndim):
            return None
        build = scans.scan if Tag.SCAN in op.tags else reductions.reduce
    elif not any(isinstance(entry, Tensor) for entry in arguments.get("key", ())):
        build = manipulation.BUILDERS.get(op.name)
    return build if build is None or types[0].size else _empty


def _pointwise(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[DaskArray]:
    (call, operands), [result] = task_call(op, arguments), types
    chunks = device.chunks(result.shape)
    aligned = [Aligned(device, device.array(x), chunks) for x in operands]

    def work(chunk: Chunk) -> Any:
        chunk_call = call.with_arguments(shape=chunk.shape) if "shape" in arguments else call
        return tasks.apply_one, chunk_call, *[x.at(chunk.position) for x in aligned]

    array = layer(op.name, chunks, result.dtype, [x.array for x in aligned], work)
    if op.function is checks.check or (op.function is elementwise.pow and not dtypes.is_inexact(result.dtype)):
        require_computed(device, array)
    return [array]


def _arange(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[DaskArray]:
    [result], (call, _) = types, task_call(op, arguments)

    def work(chunk: Chunk) -> Any:
        return tasks.arange_chunk, call, chunk.starts[0], chunk.shape, result.dtype

    return [layer("arange", device.chunks(result.shape), result.dtype, [], work)]


def _empty(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[DaskArray]:
    [result] = types
    return [
        layer("empty", device.chunks(result.shape), result.dtype, [], lambda _: (np.empty, result.shape, result.dtype))
    ]
