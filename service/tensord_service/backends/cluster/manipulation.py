"""Ops that rearrange elements. Each result is split again into the standard chunks of its shape."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import dask.array as da

from tensord.spec.dtypes import DType
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.ops.indexing import indexed_dims
from tensord.spec.ops.joining import concat
from tensord.spec.ops.views import reshape
from tensord.spec.sizes import Shape, wrap_axis
from tensord.spec.tensor import TensorType
from tensord_service.backends.cluster import tasks
from tensord_service.backends.cluster.chunks import Chunk, DaskArray, chunk_ref, iter_chunks, locate_chunks
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.layers import Aligned, layer, rechunked, task_call
from tensord_service.backends.cluster.spool import Uploads
from tensord_service.dispatch import tracing
from tensord_service.dispatch.tensor import Tensor

_MAX_JOINED_UPLOADS = 1 << 16  # bounds the time to read an upload that was joined to itself many times


def joined_uploads(op: Op, arguments: Arguments, result: TensorType) -> Uploads | None:
    """Return the uploads that make up the result if the op only concatenates or reshapes uploads, and otherwise None.

    A large tensor is uploaded in parts in this way. No data moves, and the result can be sent again if a worker dies.
    """
    is_flat_concat = op.function is concat and not wrap_axis(arguments["axis"] or 0, result.ndim)
    if op.function is not reshape and not is_flat_concat:
        return None
    operands = op.operands(arguments)
    if any(x.data.source is None or x.dtype != result.dtype for x in operands):
        return None
    uploads: Uploads = Uploads(*[x.data.source for x in operands]) if operands[1:] else operands[0].data.source
    return uploads if uploads.count <= _MAX_JOINED_UPLOADS else None


def _reshape(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[DaskArray]:
    return [_concat_flat(device, [device.array(arguments["x"])], types[0].shape)]


def _permute_dims(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[DaskArray]:
    x = device.array(arguments["x"])
    device.count(x.npartitions)
    return [rechunked(device, x.transpose([wrap_axis(axis, x.ndim) for axis in arguments["axes"]]) if x.ndim else x)]


def _concat(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[DaskArray]:
    [result], axis = types, arguments["axis"]
    arrays = [_cast(device, device.array(x), result.dtype) for x in arguments["arrays"] if x.size]
    device.count(sum([x.npartitions for x in arrays]))
    if axis is None or (axis := wrap_axis(axis, result.ndim)) == 0:
        return [_concat_flat(device, arrays, result.shape)]
    chunks = device.chunks(result.shape)
    arrays = [rechunked(device, x, (*chunks[:axis], x.chunks[axis], *chunks[axis + 1 :])) for x in arrays]
    return [rechunked(device, da.concatenate(arrays, axis))]


def _getitem(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[DaskArray]:
    x = device.array(arguments["x"])
    taken = x[tuple(map(_as_slice, _selection(x.shape, arguments["key"])[0]))] if x.ndim else x
    device.count(taken.npartitions)
    return [_concat_flat(device, [rechunked(device, taken)], types[0].shape)]


def _setitem(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[DaskArray]:
    x, value = device.array(arguments["x"]), arguments["value"]
    ranges, dims = _selection(x.shape, arguments["key"])
    if not all(ranges):
        return [x]
    # For each dim, and each chunk along it: which chunk of the value is written there, and to which range.
    chunk_ranges = [_ranges_by_chunk(taken, sizes) for taken, sizes in zip(ranges, x.chunks, strict=True)]
    aligned = []
    if isinstance(value, Tensor):
        sizes = dict(zip(reversed(dims), reversed(value.shape), strict=False))
        reshaped = _concat_flat(device, [device.array(value)], tuple([sizes.get(dim, 1) for dim in range(x.ndim)]))
        aligned = [
            Aligned(
                device,
                reshaped,
                tuple([tuple([len(part) for _, part in dim_ranges.values()]) for dim_ranges in chunk_ranges]),
            )
        ]
    call = task_call(
        op, {**arguments, "x": tasks.OperandIndex(0), "value": tasks.OperandIndex(1) if aligned else value}
    )[0]

    def work(chunk: Chunk) -> Any:
        overlaps = [dim_ranges.get(n) for dim_ranges, n in zip(chunk_ranges, chunk.position, strict=True)]
        if len(hits := [hit for hit in overlaps if hit]) < len(overlaps):
            return tasks.detach, chunk_ref(x, chunk.position)
        chunk_call = call.with_arguments(key=tuple([_as_slice(part) for _, part in hits]))
        return tasks.apply_one, chunk_call, chunk_ref(x, chunk.position), *[y.at([n for n, _ in hits]) for y in aligned]

    return [layer("setitem", device.chunks(x.shape), x.dtype, [x, *[y.array for y in aligned]], work)]


def _selection(shape: Shape, key: tuple[Any, ...]) -> tuple[list[range], list[int | None]]:
    """Return the range that a basic index selects in each dim, and the source dim of each result dim (None if new)."""
    ranges, dims = [range(size) for size in shape], list[int | None]()
    for entry, span in zip((*key, ...), indexed_dims(shape, key), strict=True):
        if isinstance(entry, int):
            ranges[span.start] = range(entry % shape[span.start], entry % shape[span.start] + 1)
        else:
            dims += [None] if entry is None else span
            if isinstance(entry, slice):
                ranges[span.start] = ranges[span.start][entry]
    return ranges, dims


def _as_slice(taken: range) -> slice:
    step = taken.step if len(taken) > 1 else 1
    stop = taken[-1] + (1 if step > 0 else -1)
    return slice(taken[0], stop if stop >= 0 else None, step)


def _ranges_by_chunk(taken: range, sizes: Sequence[int]) -> dict[int, tuple[int, range]]:
    """Map each chunk that `taken` touches to the order in which it is touched, and the range within that chunk."""
    edges, ranges = list(itertools.accumulate(sizes, initial=0)), dict[int, tuple[int, range]]()
    while taken:
        n = bisect.bisect_right(edges, taken[0]) - 1
        count = len(range(taken[0], edges[n + 1] if taken.step > 0 else edges[n] - 1, taken.step))
        inside, taken = taken[:count], taken[count:]
        ranges[n] = len(ranges), range(inside.start - edges[n], inside.stop - edges[n], inside.step)
    return ranges


def _concat_flat(device: ClusterDevice, arrays: Sequence[DaskArray], shape: Shape) -> DaskArray:
    """Return the elements of these arrays, in row-major order, as one array of the given shape."""
    if len(arrays) == 1 and arrays[0].shape == shape:
        return arrays[0]
    sources = [(chunk_ref(x, chunk.position), chunk.size) for x in arrays for chunk in iter_chunks(x.chunks)]
    chunks = device.chunks(shape)
    spans_by_chunk = {chunk.position: spans for chunk, spans in locate_chunks([size for _, size in sources], chunks)}

    def work(chunk: Chunk) -> Any:
        spans = spans_by_chunk[chunk.position]
        return (
            tasks.reshaped,
            chunk.shape,
            [range(span.start, span.stop) for span in spans],
            *[sources[span.source][0] for span in spans],
        )

    return layer("reshape", chunks, arrays[0].dtype, arrays, work)


def _cast(device: ClusterDevice, x: DaskArray, dtype: DType) -> DaskArray:
    if x.dtype == dtype:
        return x
    call = tasks.Call(OPS["astype"], {"x": tasks.OperandIndex(0), "dtype": dtype}, tracing.step.get())
    return layer(
        "astype",
        device.chunks(x.shape),
        dtype,
        [x],
        lambda chunk: (tasks.apply_one, call, chunk_ref(x, chunk.position)),
    )


BUILDERS = {
    "reshape": _reshape, "permute_dims": _permute_dims, "concat": _concat, "getitem": _getitem, "setitem": _setitem,
}  # fmt: skip
