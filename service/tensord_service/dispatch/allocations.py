"""The count of a device's live tensor bytes. A tensor and its views share one allocation, which counts once."""

import threading

MIN_DONATED_SIZE = 1 << 11  # elements; a smaller result is quicker to allocate than to put in an operand's memory


class MemoryCounter:
    def __init__(self) -> None:
        self.live = self.peak = 0
        self._lock = threading.RLock()  # the garbage collector may free a tensor on a thread that holds it

    def add(self, size: int) -> None:
        with self._lock:
            self.live += size
            if self.live > self.peak:
                self.peak = self.live


class Allocation:
    """`is_borrowed` memory is part of a request's body. It is never written, since the request may be run again.

    Beside its device's count, it is in the `account` of the program or the tenant that holds it.
    """

    __slots__ = ("__weakref__", "account", "is_borrowed", "size", "usage")

    def __init__(self, usage: MemoryCounter, size: int, is_borrowed: bool = False) -> None:
        self.usage, self.size, self.is_borrowed = usage, size, is_borrowed
        self.account: MemoryCounter | None = None
        usage.add(size)

    def charge(self, account: MemoryCounter) -> None:
        if account is not self.account:
            earlier, self.account = self.account, account
            account.add(self.size)
            if earlier is not None:
                earlier.add(-self.size)

    def __del__(self) -> None:
        self.usage.add(-self.size)
        if self.account is not None:
            self.account.add(-self.size)
