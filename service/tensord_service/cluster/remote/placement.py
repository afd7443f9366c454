"""Choose the worker for a program, from what the API server knows about each one."""

import contextlib
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from tensord_service.backends.cluster.connection import WorkerInfo
from tensord_service.cluster.remote.handles import RemoteData
from tensord_service.dispatch.allocations import MemoryCounter
from tensord_service.state.storage.entries import Entry

_MAX_TRACKED = 1 << 16  # the most named tensors whose workers are remembered


class WorkerSelector:
    """Tracks the programs and tensors on each worker, by the worker's address."""

    def __init__(self) -> None:
        self.running = Counter[str]()  # the number of running programs
        self._kept = defaultdict[str, MemoryCounter](MemoryCounter)
        self._holders: OrderedDict[str, set[str]] = OrderedDict()  # by version, the workers that it was sent to
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def select(
        self, workers: Sequence[WorkerInfo], remotes: Iterable[RemoteData], entries: Iterable[Entry]
    ) -> Iterator[WorkerInfo]:
        """Choose the worker that holds most of the inputs, or else the least busy, and count the program as running.

        Named tensors only break a tie. Otherwise every program that reads one would queue on the same worker.
        """
        resident_bytes, named_bytes = Counter[str](), Counter[str]()
        for remote in remotes:
            resident_bytes[remote.address] += remote.allocation.size

        def rank(worker: WorkerInfo) -> tuple[float, ...]:
            address = worker.address
            return (
                -resident_bytes[address],
                self.running[address] / worker.threads,
                -named_bytes[address],
                self._kept[address].live - worker.memory,
            )

        with self._lock:
            for entry in entries:
                named_bytes.update(dict.fromkeys(self._holders.get(entry.version, ()), entry.nbytes))
            chosen = min(workers, key=rank)
            self.running[chosen.address] += 1
        try:
            yield chosen
        finally:
            with self._lock:
                self.running -= Counter([chosen.address])

    def note_kept(self, remote: RemoteData, address: str) -> None:
        """Record that a kept tensor is now on this worker."""
        remote.address = address
        remote.allocation.charge(self._kept[address])

    def has_named(self, entry: Entry, address: str) -> bool:
        """Return whether a named tensor was sent to this worker, which may have evicted it since."""
        return address in self._holders.get(entry.version, ())

    def note_named(self, entries: Iterable[Entry], address: str, present: Collection[str]) -> None:
        """Record that named tensors were sent to this worker, and forget the workers that are no longer `present`."""
        with self._lock:
            for entry in entries:
                still_present = {holder for holder in self._holders.pop(entry.version, ()) if holder in present}
                self._holders[entry.version] = still_present | {address}
            while len(self._holders) > _MAX_TRACKED:
                self._holders.popitem(last=False)

    def forget(self, entries: Iterable[Entry]) -> list[str]:
        """Forget these named tensors, and return the versions of those that some worker may hold."""
        with self._lock:
            return [entry.version for entry in entries if self._holders.pop(entry.version, None)]
