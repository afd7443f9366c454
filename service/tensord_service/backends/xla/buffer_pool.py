"""Large results that nothing holds any more. On the CPU they are donated to later computations, for their outputs.

XLA takes each output from `malloc`, and the first touch of fresh pages costs more than a fused chain of arithmetic.
"""

import threading
from typing import Any

from tensord.spec.tensor import TensorType
from tensord_service.dispatch.allocations import Allocation, MemoryCounter

MIN_POOLED_BYTES = 1 << 22  # bytes
MAX_IDLE_BYTES = 1 << 29  # of all that are idle


class OutputPool:
    def __init__(self) -> None:
        self.idle_bytes = 0
        self._idle: list[tuple[TensorType, Any]] = []  # the oldest first
        self._lock = threading.RLock()  # the garbage collector may free a tensor on a thread that holds it

    def take(self, kind: TensorType) -> Any:
        """An array of this shape and dtype, or None. It holds an earlier request's values."""
        with self._lock:
            for position in reversed(range(len(self._idle))):
                own = self._idle[position][0]
                if (own.shape, own.dtype) == (kind.shape, kind.dtype):
                    self.idle_bytes -= kind.nbytes
                    return self._idle.pop(position)[1]
            self.trim(MAX_IDLE_BYTES - kind.nbytes)  # so that there is room for this kind when it comes back
        return None

    def give(self, kind: TensorType, array: Any) -> None:
        """It only appends, so that it may interrupt the other methods."""
        with self._lock:
            if self.idle_bytes + kind.nbytes <= MAX_IDLE_BYTES:
                self.idle_bytes += kind.nbytes
                self._idle.append((kind, array))

    def trim(self, limit: int) -> None:
        with self._lock:
            while self._idle and self.idle_bytes > limit:
                kind, _ = self._idle.pop(0)
                self.idle_bytes -= kind.nbytes


class PooledAllocation(Allocation):
    """Whoever can still read the array must hold this."""

    __slots__ = ("_array", "_kind", "_output_pool")

    def __init__(self, usage: MemoryCounter, output_pool: OutputPool, kind: TensorType, array: Any) -> None:
        super().__init__(usage, kind.nbytes)
        self._output_pool, self._kind, self._array = output_pool, kind, array

    def __del__(self) -> None:
        super().__del__()
        self._output_pool.give(self._kind, self._array)
