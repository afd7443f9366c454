"""A pool of large output buffers that are no longer in use. On the CPU, they are donated to later computations.

XLA takes each output from `malloc`, and touching fresh pages costs more than a fused chain of arithmetic.
"""

import threading
from typing import Any

from tensord.spec.tensor import TensorType
from tensord_service.dispatch.allocations import Allocation, MemoryCounter

MIN_POOLED_BYTES = 1 << 22
MAX_IDLE_BYTES = 1 << 29


class OutputPool:
    def __init__(self) -> None:
        self.idle_bytes = 0
        self._idle: list[tuple[TensorType, Any]] = []  # The oldest comes first.
        self._lock = threading.RLock()  # The garbage collector may free a tensor on a thread that holds the lock.

    def take(self, tensor_type: TensorType) -> Any:
        """Return an idle array of this shape and dtype, or None. The array holds an earlier request's values."""
        with self._lock:
            for position in reversed(range(len(self._idle))):
                idle_type = self._idle[position][0]
                if (idle_type.shape, idle_type.dtype) == (tensor_type.shape, tensor_type.dtype):
                    self.idle_bytes -= tensor_type.nbytes
                    return self._idle.pop(position)[1]
            # Free enough to pool an array of this type when it is returned.
            self.trim(MAX_IDLE_BYTES - tensor_type.nbytes)
        return None

    def give(self, tensor_type: TensorType, array: Any) -> None:
        """Return an array to the pool. This only appends, so it is safe to call from the garbage collector."""
        with self._lock:
            if self.idle_bytes + tensor_type.nbytes <= MAX_IDLE_BYTES:
                self.idle_bytes += tensor_type.nbytes
                self._idle.append((tensor_type, array))

    def trim(self, limit: int) -> None:
        with self._lock:
            while self._idle and self.idle_bytes > limit:
                tensor_type, _ = self._idle.pop(0)
                self.idle_bytes -= tensor_type.nbytes


class PooledAllocation(Allocation):
    """An allocation that returns its array to the pool when it is freed. Every reader of the array must hold it."""

    __slots__ = ("_array", "_output_pool", "_tensor_type")

    def __init__(self, usage: MemoryCounter, output_pool: OutputPool, tensor_type: TensorType, array: Any) -> None:
        super().__init__(usage, tensor_type.nbytes)
        self._output_pool, self._tensor_type, self._array = output_pool, tensor_type, array

    def __del__(self) -> None:
        super().__del__()
        self._output_pool.give(self._tensor_type, self._array)
