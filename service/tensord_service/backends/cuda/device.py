"""One card as a device: its worker thread, its memory, and copies through reused pinned buffers."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array, DType
from tensord.spec.errors import OutOfMemoryError
from tensord_service.backends import Device
from tensord_service.backends.cuda.arrays import CupyArrays
from tensord_service.backends.cuda.driver import Driver, Memory
from tensord_service.dispatch.allocations import Allocation, MemoryCounter
from tensord_service.dispatch.keys import DispatchKey, DispatchKeySet
from tensord_service.dispatch.tensor import Tensor
from tensord_service.shapes.meta import ShapeMeta

T = TypeVar("T")

STAGE_BYTES = 8 << 20
_KEYS = DispatchKeySet(DispatchKey.CUDA)


class Storage(NamedTuple):
    """The `data` of a tensor on a card. The tensor's metadata says where its elements lie in `memory`."""

    card: "CudaDevice"
    memory: Memory

    def block_until_ready(self) -> None:
        self.card.run(lambda: self.card.driver.mark()())


class CudaDevice(Device):
    keys = _KEYS

    def __init__(self, name: str, driver: Driver, pool: BufferPool) -> None:
        self.name, self.driver, self._pool = name, driver, pool
        self._worker = ThreadPoolExecutor(1, f"tensord-{name}")
        self._is_attached = False
        self._usage = MemoryCounter()

    @cached_property
    def arrays(self) -> CupyArrays:
        return CupyArrays(self)

    def run(self, work: Callable[[], T]) -> T:
        """Do some work on the card's own thread, in turn with other requests'."""
        return self._worker.submit(self._attached, work).result()

    def _attached(self, work: Callable[[], T]) -> T:
        if not self._is_attached:  # here and not as the thread starts, so that a card that is busy now can serve later
            self.driver.attach()
            self._is_attached = True
        with np.errstate(all="ignore"):
            return work()

    def tensor(self, memory: Memory, dtype: DType, meta: ShapeMeta, shared: Allocation | None = None) -> Tensor:
        allocation = shared or Allocation(self._usage, _span(meta)[1] * dtype.itemsize)
        return Tensor(Storage(self, memory), dtype, meta, self.name, _KEYS, allocation)

    def upload(self, array: Array) -> Tensor:
        """The tensor keeps the array's strides: the bytes that it spans go up as they lie."""
        size = array.itemsize
        if any(stride % size for stride in array.strides):
            array = array.copy()
        strides = tuple(stride // size for stride in array.strides)
        before, count = _span(ShapeMeta(array.shape, strides))
        lowest = array[(*[slice(-1, None) if stride < 0 else slice(1) for stride in strides], ...)]
        spanned = as_strided(lowest.view(f"V{size}"), (count,), (size,), writeable=False).view(np.uint8)
        return self.tensor(self.run(lambda: self.put(spanned)), array.dtype, ShapeMeta(array.shape, strides, before))

    def download(self, tensor: Tensor) -> Array:
        meta, size = tensor.meta, tensor.dtype.itemsize
        before, count = _span(meta)
        spanned = self._pool.take(count * size)
        self.run(lambda: self._get(tensor.data.memory, (meta.storage_offset - before) * size, spanned))
        strides = tuple(stride * size for stride in meta.strides)
        return np.ndarray(meta.sizes, tensor.dtype, spanned, before * size, strides)

    def describe(self) -> dict[str, Any]:
        memory = {**self.run(self.driver.memory), "live": self._usage.live, "peak": self._usage.peak}
        return {"name": self.name, "model": self.driver.model, "memory": memory}

    def capacity(self) -> int:
        return self.run(self.driver.memory)["total"]

    def trim(self, limit: int) -> int:
        """The pool gives back all or nothing."""
        if self.run(self.driver.memory)["pooled"] > limit:
            self.run(self.driver.free_pooled)
        return self.run(self.driver.memory)["pooled"]

    def close(self) -> None:
        self._worker.shutdown()

    # The rest is for the card's own thread.

    def allocate(self, size: int) -> Memory:
        try:
            return self.driver.allocate(size)
        except MemoryError:
            memory = self.driver.memory()
            raise OutOfMemoryError(
                f"{self.name} has no room for {size} more bytes: {memory['available']} of its {memory['total']} are "
                "free; send less, or try again"
            ) from None

    @cached_property
    def _stages(self) -> list[Array]:
        """Two, so that the host fills or empties one while the other is on the bus."""
        return [self.driver.allocate_pinned(STAGE_BYTES) for _ in range(2)]

    def _pieces(self, data: Array) -> list[tuple[int, Array, Array]]:
        """For each piece of `data`: its offset, itself, and as much of its stage."""
        parts = [(begin, data[begin : begin + STAGE_BYTES]) for begin in range(0, data.size, STAGE_BYTES)]
        return [(begin, part, self._stages[i % 2][: part.size]) for i, (begin, part) in enumerate(parts)]

    def put(self, data: Array) -> Memory:
        memory = self.allocate(data.size)
        sent: list[Callable[[], None]] = []
        for begin, part, stage in self._pieces(data):
            if len(sent) == 2:
                sent.pop(0)()
            stage[:] = part
            self.driver.to_device(stage, memory, begin)
            sent.append(self.driver.mark())
        for wait in sent:
            wait()
        return memory

    def _get(self, memory: Memory, offset: int, data: Array) -> None:
        coming: list[tuple[Callable[[], None], Array, Array]] = []

        def take_oldest() -> None:
            wait, part, stage = coming.pop(0)
            wait()
            part[:] = stage

        for begin, part, stage in self._pieces(data):
            if len(coming) == 2:
                take_oldest()
            self.driver.to_host(stage, memory, offset + begin)
            coming.append((self.driver.mark(), part, stage))
        while coming:
            take_oldest()


def _span(meta: ShapeMeta) -> tuple[int, int]:
    """How many elements lie before a tensor's first, and how many it spans in all."""
    if not meta.numel:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(meta.sizes, meta.strides, strict=True)]
    return -sum(reach for reach in reaches if reach < 0), 1 + sum(map(abs, reaches))
