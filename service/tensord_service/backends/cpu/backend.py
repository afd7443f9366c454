"""The `cpu` device."""

from collections.abc import Sequence
from typing import Any, Self

import psutil

from tensord.spec import ops
from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array
from tensord.spec.ops.definition import Arguments, Op
from tensord.spec.sizes import wrap_dim
from tensord_service.backends.cpu import scan_kernels, scan_plan
from tensord_service.backends.cpu.threads import Threads
from tensord_service.dispatch import notes
from tensord_service.dispatch.dispatcher import Dispatcher
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.table import Kernel
from tensord_service.dispatch.tensor import Tensor
from tensord_service.shapes.meta import ShapeMeta

_KEYS = DispatchKeySet(DispatchKey.CPU)


class CpuBackend:
    name = "cpu"

    def __init__(self, pool: BufferPool, threads: int | None = None) -> None:
        self._pool = pool
        self._threads = Threads(threads)

    def register(self, dispatcher: Dispatcher) -> None:
        for name in scan_kernels.RULES:
            dispatcher.register(ops.OPS[name], DispatchKey.CPU, Kernel("cpu.scan", self._scan))

    def devices(self) -> Sequence[Self]:
        return [self]

    def find(self, name: str) -> Self | None:
        return self if name == self.name else None

    def upload(self, array: Array) -> Tensor:
        size, flags = array.itemsize, array.flags
        if not (flags.aligned and (flags.c_contiguous or not any(stride % size for stride in array.strides))):
            array = array.copy()
        meta = ShapeMeta(array.shape, tuple([stride // size for stride in array.strides]))
        return Tensor(array, array.dtype, meta, self.name, _KEYS)

    def download(self, tensor: Tensor) -> Array:
        array: Array = tensor.data
        return array

    def describe(self) -> dict[str, Any]:
        memory = psutil.virtual_memory()
        return {
            "name": self.name,
            "threads": self._threads.count,
            "memory": {"total": memory.total, "available": memory.available, "pooled": self._pool.idle_bytes},
        }

    def close(self) -> None:
        self._threads.close()

    def _scan(self, op: Op, keys: DispatchKeySet, arguments: Arguments) -> Sequence[Tensor]:
        x: Tensor = arguments["x"]
        dtype = op.infer(arguments)[0].dtype
        kernel = scan_kernels.kernel_for(op.name, dtype)
        dim = wrap_dim(arguments["dim"], x.shape)
        scan = scan_plan.Scan(kernel, x.data, x.meta, dim, dtype, arguments["reverse"], self._pool)
        scan.run(self._threads)
        if notes.wanted():
            notes.add(op, path=scan.path, casts=scan.casts())
        return [self.upload(result) for result in scan.results]
