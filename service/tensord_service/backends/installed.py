"""The backends of a service."""

from tensord.spec.buffers import BufferPool
from tensord_service.backends import Backend, plug_ins
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.cuda.backend import CudaBackend
from tensord_service.backends.xla.backend import XlaBackend


def backends(pool: BufferPool, threads: int | None = None) -> list[Backend]:
    cpu = CpuBackend(pool, threads)
    return [cpu, CudaBackend(pool), XlaBackend(cpu), *plug_ins.load(cpu)]
