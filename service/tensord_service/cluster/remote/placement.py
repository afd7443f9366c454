"""Which worker a program goes to, from what the API server knows of each."""

import contextlib
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from tensord_service.backends.cluster.connection import WorkerInfo
from tensord_service.cluster.remote.handles import Remote
from tensord_service.dispatch.allocations import MemoryCounter
from tensord_service.state.storage.entries import Entry

_REMEMBERED = 1 << 16  # named tensors whose hosts are known


class Chooser:
    """It knows workers by their addresses."""

    def __init__(self) -> None:
        self.running = Counter[str]()  # programs
        self._kept = defaultdict[str, MemoryCounter](MemoryCounter)
        self._hosts: OrderedDict[str, set[str]] = OrderedDict()  # by file, the workers that it was sent to
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def choosing(
        self, members: Sequence[WorkerInfo], remotes: Iterable[Remote], entries: Iterable[Entry]
    ) -> Iterator[WorkerInfo]:
        """Named tensors only break a tie, or all the programs that read one would queue on one worker."""
        given, named = Counter[str](), Counter[str]()
        for remote in remotes:
            given[remote.host] += remote.size.size

        def rank(own: WorkerInfo) -> tuple[float, ...]:
            at = own.address
            return -given[at], self.running[at] / own.threads, -named[at], self._kept[at].live - own.memory

        with self._lock:
            for entry in entries:
                named.update(dict.fromkeys(self._hosts.get(entry.file, ()), entry.nbytes))
            chosen = min(members, key=rank)
            self.running[chosen.address] += 1
        try:
            yield chosen
        finally:
            with self._lock:
                self.running -= Counter([chosen.address])

    def note_kept(self, remote: Remote, address: str) -> None:
        remote.host = address
        remote.size.charge(self._kept[address])

    def has_named(self, entry: Entry, address: str) -> bool:
        """It may have let go of it since."""
        return address in self._hosts.get(entry.file, ())

    def note_named(self, entries: Iterable[Entry], address: str, present: Collection[str]) -> None:
        with self._lock:
            for entry in entries:
                self._hosts[entry.file] = {own for own in self._hosts.pop(entry.file, ()) if own in present} | {address}
            while len(self._hosts) > _REMEMBERED:
                self._hosts.popitem(last=False)

    def forget(self, entries: Iterable[Entry]) -> list[str]:
        """Gives the files that some worker may have."""
        with self._lock:
            return [entry.file for entry in entries if self._hosts.pop(entry.file, None)]
