"""All that tensord asks of CuPy for one card, and the search for cards. Nothing else here touches a GPU."""

import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from tensord.spec.dtypes import Array
from tensord.spec.errors import DeviceError, OutOfMemoryError
from tensord_service.backends.cuda.compiler import cached_cubin
from tensord_service.backends.cuda.libraries import load_matching_libraries

T = TypeVar("T")

_OUT_OF_MEMORY = 2  # in the driver's API and the runtime's alike
_INSTALL = "in tensord's checkout run: pip install '.[cuda12]', or '.[cuda13]' for CUDA 13"


class Memory(Protocol):
    """Bytes on a card, which return to its pool when this is dropped."""

    @property
    def ptr(self) -> int: ...


class Driver(Protocol):
    """Copies and launches go on one stream, and return before they are done.

    `compile` is for any thread. All else is for the thread that called `attach`.
    """

    model: str
    multiprocessors: int

    def attach(self) -> None: ...
    def memory(self) -> dict[str, int]: ...
    def free_pooled(self) -> None: ...
    def allocate(self, size: int) -> Memory: ...
    def allocate_pinned(self, size: int) -> Array: ...
    def to_device(self, pinned: Array, memory: Memory, offset: int) -> None: ...
    def to_host(self, pinned: Array, memory: Memory, offset: int) -> None: ...
    def compile(self, source: str) -> bytes: ...

    def launch(self, compiled: bytes, name: str, blocks: int, threads: int, job: bytes) -> None:
        """`job` is the kernel's one parameter, a struct."""

    def mark(self) -> Callable[[], None]:
        """A function that waits for all that is on the stream now."""


class CupyDriver:
    def __init__(self, index: int) -> None:
        import cupy

        self._cupy, self._index = cupy, index
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.model: str = properties["name"].decode()
        self.multiprocessors: int = properties["multiProcessorCount"]
        self._architecture = f"sm_{properties['major']}{properties['minor']}"
        self._modules: dict[bytes, Any] = {}
        self._compiled: dict[str, bytes] = {}

    def attach(self) -> None:
        cuda = self._cupy.cuda
        try:
            cuda.Device(self._index).use()
            self._stream = cuda.Stream(non_blocking=True)
        except (cuda.driver.CUDADriverError, cuda.runtime.CUDARuntimeError) as error:
            raise DeviceError(f"card {self._index} cannot be used now; another program may hold it ({error})") from None
        self._stream.use()

    def memory(self) -> dict[str, int]:
        free, total = self._cupy.cuda.runtime.memGetInfo()
        pooled = self._cupy.get_default_memory_pool().free_bytes()
        return {"total": total, "available": free + pooled, "pooled": pooled}

    def free_pooled(self) -> None:
        self._cupy.get_default_memory_pool().free_all_blocks()

    def allocate(self, size: int) -> Memory:
        memory: Memory = self._cupy.get_default_memory_pool().malloc(size)
        return memory

    def allocate_pinned(self, size: int) -> Array:
        return np.frombuffer(self._with_room(lambda: self._cupy.cuda.alloc_pinned_memory(size)), np.uint8, size)

    def to_device(self, pinned: Array, memory: Any, offset: int) -> None:
        (memory + offset).copy_from_host_async(pinned.ctypes.data, pinned.size, self._stream)

    def to_host(self, pinned: Array, memory: Any, offset: int) -> None:
        (memory + offset).copy_to_host_async(pinned.ctypes.data, pinned.size, self._stream)

    def compile(self, source: str) -> bytes:
        if source not in self._compiled:
            self._compiled[source] = cached_cubin(source, self._architecture)
        return self._compiled[source]

    def launch(self, compiled: bytes, name: str, blocks: int, threads: int, job: bytes) -> None:
        by_value = np.frombuffer(job, [("bytes", np.uint8, len(job))])

        def attempt() -> None:
            if compiled not in self._modules:
                module = self._cupy.cuda.Module()
                module.load(compiled)
                self._modules[compiled] = module
            kernel = self._modules[compiled].get_function(name)
            kernel((blocks,), (threads,), (by_value,))  # on this thread's stream

        self._with_room(attempt)

    def _with_room(self, attempt: Callable[[], T]) -> T:
        """For what takes memory from the driver. The pool gives its idle blocks back only when it runs short itself."""
        cuda = self._cupy.cuda
        for _ in range(2):
            try:
                return attempt()
            except (cuda.driver.CUDADriverError, cuda.runtime.CUDARuntimeError) as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                self.free_pooled()
        raise OutOfMemoryError(f"there is no memory left for the driver of card {self._index}; try again")

    def mark(self) -> Callable[[], None]:
        event = self._cupy.cuda.Event(disable_timing=True)
        event.record(self._stream)
        wait: Callable[[], None] = event.synchronize
        return wait


def find_drivers() -> list[Driver]:
    """One for each card, or an error that says what is missing."""
    if sys.platform == "darwin":
        raise DeviceError("CUDA does not run on macOS")
    load_matching_libraries()
    try:
        import cupy
        from cupy.cuda import nvrtc
    except ImportError as error:
        problem = (
            "CuPy is not installed" if error.name == "cupy" else f"CuPy does not load ({str(error).strip()[:200]})"
        )
        raise DeviceError(f"{problem}; {_INSTALL}") from None
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        missing = "NVIDIA card" if "NoDevice" in str(error) else "NVIDIA driver that is new enough for this CuPy"
        raise DeviceError(f"there is no {missing} ({error})") from None
    try:
        nvrtc.getVersion()
    except (RuntimeError, OSError, ImportError):
        raise DeviceError(f"NVRTC, which compiles the kernels, is not installed; {_INSTALL}") from None
    return [CupyDriver(index) for index in range(count)]
