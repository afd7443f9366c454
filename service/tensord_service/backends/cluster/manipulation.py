"""Ops that move elements and compute none. Each result is cut anew into the chunks of its shape."""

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
from tensord_service.backends.cluster.chunks import Cell, Lazy, cells, recut, ref
from tensord_service.backends.cluster.device import ClusterDevice
from tensord_service.backends.cluster.layers import Aligned, call_of, layer, rechunked
from tensord_service.backends.cluster.spool import Runs
from tensord_service.dispatch import tracing
from tensord_service.dispatch.tensor import Tensor

_MOST_RUNS = 1 << 16  # so that joining an upload to itself again and again does not make it ever slower to read


def runs_of_uploads(op: Op, arguments: Arguments, result: TensorType) -> Runs | None:
    """An upload in pieces is joined and reshaped. That moves nothing, and the result can be sent again as well."""
    is_end_to_end = op.function is concat and not wrap_axis(arguments["axis"] or 0, result.ndim)
    if op.function is not reshape and not is_end_to_end:
        return None
    operands = op.operands(arguments)
    if any(x.data.source is None or x.dtype != result.dtype for x in operands):
        return None
    runs: Runs = Runs(*[x.data.source for x in operands]) if operands[1:] else operands[0].data.source
    return runs if runs.count <= _MOST_RUNS else None


def _reshape(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[Lazy]:
    return [_end_to_end(device, [device.array(arguments["x"])], types[0].shape)]


def _permute_dims(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[Lazy]:
    x = device.array(arguments["x"])
    device.count(x.npartitions)
    return [rechunked(device, x.transpose([wrap_axis(axis, x.ndim) for axis in arguments["axes"]]) if x.ndim else x)]


def _concat(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[Lazy]:
    [result], axis = types, arguments["axis"]
    arrays = [_cast(device, device.array(x), result.dtype) for x in arguments["arrays"] if x.size]
    device.count(sum([x.npartitions for x in arrays]))
    if axis is None or (axis := wrap_axis(axis, result.ndim)) == 0:
        return [_end_to_end(device, arrays, result.shape)]
    chunks = device.chunks(result.shape)
    arrays = [rechunked(device, x, (*chunks[:axis], x.chunks[axis], *chunks[axis + 1 :])) for x in arrays]
    return [rechunked(device, da.concatenate(arrays, axis))]


def _getitem(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[Lazy]:
    x = device.array(arguments["x"])
    taken = x[tuple(map(_as_slice, _selection(x.shape, arguments["key"])[0]))] if x.ndim else x
    device.count(taken.npartitions)
    return [_end_to_end(device, [rechunked(device, taken)], types[0].shape)]


def _setitem(device: ClusterDevice, op: Op, arguments: Arguments, types: Sequence[TensorType]) -> list[Lazy]:
    x, value = device.array(arguments["x"]), arguments["value"]
    ranges, dims = _selection(x.shape, arguments["key"])
    if not all(ranges):
        return [x]
    # For each dim, by chunk: the value's chunk that goes there, and where in it.
    places = [_places(own, sizes) for own, sizes in zip(ranges, x.chunks, strict=True)]
    aligned = []
    if isinstance(value, Tensor):
        sizes = dict(zip(reversed(dims), reversed(value.shape), strict=False))
        lined_up = _end_to_end(device, [device.array(value)], tuple([sizes.get(dim, 1) for dim in range(x.ndim)]))
        aligned = [Aligned(device, lined_up, tuple([tuple([len(part) for _, part in own.values()]) for own in places]))]
    call = call_of(op, {**arguments, "x": tasks.Slot(0), "value": tasks.Slot(1) if aligned else value})[0]

    def work(cell: Cell) -> Any:
        found = [own.get(n) for own, n in zip(places, cell.at, strict=True)]
        if len(hits := [own for own in found if own]) < len(found):
            return tasks.owning, ref(x, cell.at)
        own = call.with_(key=tuple([_as_slice(part) for _, part in hits]))
        return tasks.apply_one, own, ref(x, cell.at), *[y.at([n for n, _ in hits]) for y in aligned]

    return [layer("setitem", device.chunks(x.shape), x.dtype, [x, *[y.array for y in aligned]], work)]


def _selection(shape: Shape, key: tuple[Any, ...]) -> tuple[list[range], list[int | None]]:
    """What a key without tensors takes of each dim; and for each dim of the result, its source or None."""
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


def _places(taken: range, sizes: Sequence[int]) -> dict[int, tuple[int, range]]:
    """By chunk, in the order in which `taken` meets them: that order's position, and what it takes of the chunk."""
    edges, found = list(itertools.accumulate(sizes, initial=0)), dict[int, tuple[int, range]]()
    while taken:
        n = bisect.bisect_right(edges, taken[0]) - 1
        count = len(range(taken[0], edges[n + 1] if taken.step > 0 else edges[n] - 1, taken.step))
        inside, taken = taken[:count], taken[count:]
        found[n] = len(found), range(inside.start - edges[n], inside.stop - edges[n], inside.step)
    return found


def _end_to_end(device: ClusterDevice, arrays: Sequence[Lazy], shape: Shape) -> Lazy:
    """The elements of these, in row-major order, in another shape."""
    if len(arrays) == 1 and arrays[0].shape == shape:
        return arrays[0]
    runs = [(ref(x, cell.at), cell.size) for x in arrays for cell in cells(x.chunks)]
    chunks = device.chunks(shape)
    pieces = {cell.at: own for cell, own in recut([size for _, size in runs], chunks)}

    def work(cell: Cell) -> Any:
        own = pieces[cell.at]
        return tasks.reshaped, cell.shape, [range(p.start, p.stop) for p in own], *[runs[p.run][0] for p in own]

    return layer("reshape", chunks, arrays[0].dtype, arrays, work)


def _cast(device: ClusterDevice, x: Lazy, dtype: DType) -> Lazy:
    if x.dtype == dtype:
        return x
    call = tasks.Call(OPS["astype"], {"x": tasks.Slot(0), "dtype": dtype}, tracing.step.get())
    return layer("astype", device.chunks(x.shape), dtype, [x], lambda cell: (tasks.apply_one, call, ref(x, cell.at)))


BUILDERS = {
    "reshape": _reshape, "permute_dims": _permute_dims, "concat": _concat, "getitem": _getitem, "setitem": _setitem,
}  # fmt: skip
