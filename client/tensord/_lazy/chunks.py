"""A large tensor goes up or comes down in several requests, so that neither end holds a second copy of it."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensord._arrays.conversion import snapshot_of
from tensord._lazy.graph import Value
from tensord.spec import missing
from tensord.spec.boxes import Box, boxes
from tensord.spec.dtypes import Array, DType
from tensord.spec.sizes import Shape

CLUSTER_BYTES = 32 << 20  # of a piece on the device cluster, whose tensors the API server need not have room for

Run = Callable[[list[Value], Value | None], Array | None]  # makes some values resident, and reads one


def is_large(device: str, nbytes: int) -> bool:
    return device == "cluster" and nbytes > CLUSTER_BYTES


def upload(run: Run, array: Array, dtype: DType, device: Any, room: int) -> Value:
    """The result is resident, or has failed."""
    session, pieces = device.session, []
    for box in _shown("upload", array.shape, dtype.itemsize + missing.is_masked(array), room):
        part = missing.rearrange(
            operator.itemgetter(box.slices), array
        )  # sent from where it lies, while the caller waits
        pieces.append(Value.of(part if part.dtype == dtype else snapshot_of(part, dtype), device))
        run(pieces[-1:], None)
        if pieces[-1].error:
            return pieces[-1]
    flat = session.emit("concat", device, arrays=tuple(pieces), axis=None)
    whole: Value = session.emit("reshape", device, x=flat, shape=array.shape)
    run([whole], None)
    return whole


def download(run: Run, value: Value) -> Array | Value:
    """Of a resident value. Gives the array, or the piece that failed."""
    data, mask = np.empty(value.shape, value.dtype), None
    for box in _shown("download", value.shape, value.dtype.itemsize, CLUSTER_BYTES):
        piece: Value = value.device.session.emit("getitem", value.device, x=value, key=box.slices)
        if (found := run([], piece)) is None:
            return piece
        data[box.slices], part_mask = missing.split(found)
        if part_mask is not None:
            mask = np.empty(value.shape, bool) if mask is None else mask
            mask[box.slices] = part_mask
    return missing.join(data, mask)


def _shown(direction: str, shape: Shape, width: int, room: int) -> Iterator[Box]:
    from tensord._display.progress import transfer_progress

    parts = list(boxes(shape, room // width))
    with transfer_progress() as progress:
        for box in parts:
            progress(direction, box.flat.start * width, parts[-1].flat.stop * width)
            yield box
