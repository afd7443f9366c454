"""Count the memory of live tensors. A tensor and its views share one allocation, which is counted once."""

import threading

# In elements. Allocating a smaller result is quicker than reusing an operand's memory for it.
MIN_DONATED_SIZE = 1 << 11


class MemoryCounter:
    """The bytes that a device, a tenant or a program has allocated now, and the most that it has ever had."""

    def __init__(self) -> None:
        self.live = self.peak = 0
        self._lock = threading.RLock()  # the garbage collector may free a tensor on a thread that holds it

    def add(self, size: int) -> None:
        with self._lock:
            self.live += size
            if self.live > self.peak:
                self.peak = self.live


class Allocation:
    """A block of memory, which is counted until the last reference to this object is gone.

    It is counted by its device's `usage`, and also by the `account` of the program or the tenant that it is charged to.
    Memory that `is_borrowed` is part of a request's body. It is never written, since the request may be run again.
    """

    __slots__ = ("__weakref__", "account", "is_borrowed", "size", "usage")

    def __init__(self, usage: MemoryCounter, size: int, is_borrowed: bool = False) -> None:
        self.usage, self.size, self.is_borrowed = usage, size, is_borrowed
        self.account: MemoryCounter | None = None
        usage.add(size)

    def charge(self, account: MemoryCounter) -> None:
        """Count this memory in `account`, and no longer in the one that it was charged to before."""
        if account is not self.account:
            previous, self.account = self.account, account
            account.add(self.size)
            if previous is not None:
                previous.add(-self.size)

    def __del__(self) -> None:
        self.usage.add(-self.size)
        if self.account is not None:
            self.account.add(-self.size)
