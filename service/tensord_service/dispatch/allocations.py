"""The count of a device's live tensor bytes. A tensor and its views share one allocation, which counts once."""

import threading

SPARE_FROM = 1 << 11  # elements; a smaller result is quicker to allocate than to put in an operand's memory


class Usage:
    def __init__(self) -> None:
        self.live = self.peak = 0
        self._lock = threading.RLock()  # the garbage collector may free a tensor on a thread that holds it

    def add(self, size: int) -> None:
        with self._lock:
            self.live += size
            if self.live > self.peak:
                self.peak = self.live


class Allocation:
    """`is_borrowed` memory is part of a request's body. It is never written, since the request may be run again."""

    __slots__ = ("__weakref__", "is_borrowed", "size", "usage")

    def __init__(self, usage: Usage, size: int, is_borrowed: bool = False) -> None:
        self.usage, self.size, self.is_borrowed = usage, size, is_borrowed
        usage.add(size)

    def __del__(self) -> None:
        self.usage.add(-self.size)
