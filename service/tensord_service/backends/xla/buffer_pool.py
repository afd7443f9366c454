"""Large results that nothing holds any more. On the CPU they are donated to later computations, for their outputs.

XLA takes each output from `malloc`, and the first touch of fresh pages costs more than a fused chain of arithmetic.
"""

import threading
from typing import Any

from tensord.spec.tensor import TensorType
from tensord_service.dispatch.allocations import Allocation, MemoryCounter

SPARE_FROM = 1 << 22  # bytes
LIMIT = 1 << 29  # of all that are idle


class Spares:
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
            self.trim(LIMIT - kind.nbytes)  # so that there is room for this kind when it comes back
        return None

    def give(self, kind: TensorType, array: Any) -> None:
        """It only appends, so that it may interrupt the other methods."""
        with self._lock:
            if self.idle_bytes + kind.nbytes <= LIMIT:
                self.idle_bytes += kind.nbytes
                self._idle.append((kind, array))

    def trim(self, limit: int) -> None:
        with self._lock:
            while self._idle and self.idle_bytes > limit:
                kind, _ = self._idle.pop(0)
                self.idle_bytes -= kind.nbytes


class Recycled(Allocation):
    """Whoever can still read the array must hold this."""

    __slots__ = ("_array", "_kind", "_spares")

    def __init__(self, usage: MemoryCounter, spares: Spares, kind: TensorType, array: Any) -> None:
        super().__init__(usage, kind.nbytes)
        self._spares, self._kind, self._array = spares, kind, array

    def __del__(self) -> None:
        super().__del__()
        self._spares.give(self._kind, self._array)
