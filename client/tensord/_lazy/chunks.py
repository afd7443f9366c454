"""Upload or download a large tensor in several requests, so that neither end holds a second copy of it."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensord._arrays.conversion import snapshot_of
from tensord._lazy.graph import Value, raise_first_error
from tensord.spec import missing
from tensord.spec.boxes import Box, boxes
from tensord.spec.dtypes import Array, DType
from tensord.spec.sizes import Shape

# The size of a chunk on the `cluster` device, whose tensors may be larger than the API server's memory.
CLUSTER_BYTES = 32 << 20

# The type of `Sender.run`, which makes some values resident and reads one.
Run = Callable[[list[Value], Value | None], Array | None]


def is_large(device: str, nbytes: int) -> bool:
    return device == "cluster" and nbytes > CLUSTER_BYTES


def upload(run: Run, array: Array, dtype: DType, device: Any, max_bytes: int) -> Value:
    """Upload an array in chunks, and join them on the service. The returned value is resident or has failed."""
    session, chunks = device.session, []
    for box in _boxes_with_progress("upload", array.shape, dtype.itemsize + missing.is_masked(array), max_bytes):
        # The chunk is not copied, since the caller waits until it has been sent.
        part = missing.rearrange(operator.itemgetter(box.slices), array)
        chunks.append(Value.from_array(part if part.dtype == dtype else snapshot_of(part, dtype), device))
        run(chunks[-1:], None)
        if chunks[-1].error:
            return chunks[-1]
    flat = session.emit("concat", device, arrays=tuple(chunks), axis=None)
    whole: Value = session.emit("reshape", device, x=flat, shape=array.shape)
    run([whole], None)
    return whole


def download(run: Run, value: Value) -> Array:
    """Download a resident value in chunks, and raise the error of any chunk that fails."""
    data, mask = np.empty(value.shape, value.dtype), None
    for box in _boxes_with_progress("download", value.shape, value.dtype.itemsize, CLUSTER_BYTES):
        chunk = value.device.session.emit("getitem", value.device, x=value, key=box.slices)
        array = run([], chunk)
        raise_first_error([chunk])
        assert array is not None
        data[box.slices], part_mask = missing.split(array)
        if part_mask is not None:
            mask = np.empty(value.shape, bool) if mask is None else mask
            mask[box.slices] = part_mask
    return missing.join(data, mask)


def _boxes_with_progress(direction: str, shape: Shape, itemsize: int, max_bytes: int) -> Iterator[Box]:
    """Yield the region of each chunk, and show a progress bar meanwhile."""
    from tensord._display.progress import transfer_progress

    parts = list(boxes(shape, max_bytes // itemsize))
    with transfer_progress() as progress:
        for box in parts:
            progress(direction, box.flat.start * itemsize, parts[-1].flat.stop * itemsize)
            yield box
