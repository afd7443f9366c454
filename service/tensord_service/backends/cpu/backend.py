"""The `cpu` device."""

import mmap
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import psutil

from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array
from tensord.spec.ops import OPS
from tensord_service.backends.cpu import moments, reductions, scan_kernels, scans, scatter
from tensord_service.backends.cpu.arrays import KEYS, NumpyArrays
from tensord_service.backends.cpu.threads import Threads
from tensord_service.dispatch import hooks
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKey
from tensord_service.dispatch.table import Kernel
from tensord_service.dispatch.tensor import Tensor


class CpuBackend:
    name, keys = "cpu", KEYS

    def __init__(self, pool: BufferPool, threads: int | None = None) -> None:
        self.arrays = NumpyArrays(pool, Threads(threads))

    def register(self, dispatcher: Dispatcher) -> None:
        for names, kernel in (
            (scan_kernels.RULES, Kernel("cpu.scan", partial(scans.scan, self.arrays))),
            (reductions.NAMES, Kernel("cpu.reduce", partial(reductions.reduce, self.arrays))),
            (moments.NAMES, Kernel("cpu.moments", partial(moments.run, self.arrays))),
            (("scatter_add",), Kernel("cpu.scatter_add", partial(scatter.scatter_add, self.arrays))),
        ):
            for name in names:
                dispatcher.register(OPS[name], DispatchKey.CPU, kernel)

    def devices(self) -> Sequence[Self]:
        return [self]

    def find(self, name: str) -> Self | None:
        return self if name == self.name else None

    def upload(self, array: Array) -> Tensor:
        size, flags = array.itemsize, array.flags
        if not (flags.aligned and (flags.c_contiguous or not any(stride % size for stride in array.strides))):
            array = array.copy()
        return self.arrays.wrap(array, is_borrowed=True)

    def materialize(self, tensors: Sequence[Tensor]) -> None:
        pass

    def download(self, tensor: Tensor) -> Array:
        array: Array = tensor.data
        return array

    def retain(self, tensor: Tensor) -> Tensor:
        """Copy an input out of its request's body if it is a lesser part of that, which it would keep alive.

        A body in shared memory is copied too, where there is room: private memory has huge pages, and needs no file.
        """
        allocation, array = tensor.allocation, tensor.data
        if not (allocation and allocation.is_borrowed):
            return tensor
        size, is_shared = _body_of(array)
        if not (
            is_worth_copying_out(allocation.size, size) or (is_shared and hooks.request.get().has_free_memory(size))
        ):
            return tensor
        distinct = array[(*[slice(None if stride else 1) for stride in array.strides], ...)]
        copy = self.arrays.wrap(self.arrays.map(_copied, [distinct], distinct.shape, array.dtype, None))
        return copy if copy.shape == array.shape else self.arrays.wrap(np.broadcast_to(copy.data, array.shape), [copy])

    def describe(self) -> dict[str, Any]:
        memory, usage = psutil.virtual_memory(), self.arrays.usage
        figures = {"total": memory.total, "available": memory.available, "pooled": self.arrays.pool.idle_bytes}
        return {
            "name": self.name,
            "threads": self.arrays.threads.count,
            "memory": {**figures, "live": usage.live, "peak": usage.peak},
        }

    def capacity(self) -> None:
        return None

    def trim(self, limit: int) -> int:
        return self.arrays.pool.trim(limit)

    def close(self) -> None:
        self.arrays.threads.close()


def _copied(x: Array, out: Array | None = None) -> Array:
    if out is None:
        return np.array(x)
    out[...] = x
    return out


def is_worth_copying_out(size: int, whole: int) -> bool:
    return 8 * size < 7 * whole


def _body_of(holder: Any) -> tuple[int, bool]:
    """Return the size of what an array is a view of, as far as NumPy sees it, and whether that is shared memory."""
    size = 0
    while (base := holder.obj if isinstance(holder, memoryview) else getattr(holder, "base", None)) is not None:
        size, holder = getattr(holder, "nbytes", size), base
    if isinstance(holder, np.ndarray):
        return holder.nbytes, False
    return len(holder) if isinstance(holder, bytes | bytearray) else size, isinstance(holder, mmap.mmap)
