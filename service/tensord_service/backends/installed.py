"""The backends of a service."""

from tensord.spec.buffers import BufferPool
from tensord_service.backends import Backend, plug_ins
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.cuda.backend import CudaBackend
from tensord_service.backends.xla.backend import XlaBackend


def backends(pool: BufferPool, threads: int | None = None) -> list[Backend]:
    return [CpuBackend(pool, threads), CudaBackend(pool), XlaBackend(), *plug_ins.load()]
