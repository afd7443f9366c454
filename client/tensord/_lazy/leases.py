"""Keep a client's refs alive in the background, and give back those that nothing holds any more."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from tensord.spec.errors import TensordError, from_problem

if TYPE_CHECKING:
    from tensord._http.connections import Connection

BATCH = 1000  # refs in one request
_IDLE_SECONDS = 2.0  # a release waits this long for a request to ride on
_LONGEST_SECONDS = 60.0  # between renewals, so that a machine that sleeps has nearly the whole lease ahead of it
_TIMEOUT, _CLOSING_SECONDS = 20.0, 3.0


class Lease:
    """A ref is given back once nothing holds its lease."""

    __slots__ = ("__weakref__", "ref")

    def __init__(self, ref: str) -> None:
        self.ref = ref


Refs: TypeAlias = dict[weakref.ref[Lease], str]
Connect: TypeAlias = Callable[[float, int, float | None], "Connection"]  # of a timeout, retries and a deadline


class Keeper:
    """Its thread runs only while there are refs. It does not retry a request, since its next turn does that."""

    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._connection: Connection | None = None
        self._refs: Refs = {}
        self._dropped: set[weakref.ref[Lease]] = set()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._interval, self._last_ride = _LONGEST_SECONDS, 0.0
        self._last_release = -math.inf

    def lease(self, ref: str, seconds: float) -> Lease:
        lease = Lease(ref)
        with self._lock:
            # The callback runs no Python code, in which Ctrl-C would be swallowed and the ref never given back.
            self._refs[weakref.ref(lease, self._dropped.add)] = ref
            self._interval = min(seconds / 4, _LONGEST_SECONDS) if seconds < math.inf else self._interval
            if self._thread is None:
                self._connection = self._connection or self._connect(_TIMEOUT, 0, None)
                self._thread = threading.Thread(target=self._keep, name="tensord-leases", daemon=True)
                self._thread.start()
        return lease

    def due(self, most: int) -> Refs:
        """Refs for a request to give back. They stay due until `released` is told, and releasing twice is harmless."""
        self._last_ride = time.monotonic()
        with self._lock:
            return {lease: self._refs[lease] for lease in list(self._dropped)[:most]}

    def released(self, refs: Refs) -> None:
        with self._lock:
            self._dropped.difference_update(refs)
            for lease in refs:
                self._refs.pop(lease, None)
                self._last_release = time.monotonic()

    def release_now(self, leaving: int = 0) -> None:
        """Release until at most `leaving` refs are due. If the service cannot take them now, they stay due."""
        while len(self._dropped) > leaving:
            refs = self.due(BATCH)
            try:
                _release(self._connection, list(refs.values()))
            except TensordError:
                return
            self.released(refs)

    def reclaim_memory(self, since: float) -> bool:
        """Release what is due. Gives whether any thread has released a ref since that monotonic time."""
        self.release_now()
        return self._last_release >= since

    def renew(self) -> dict[str, TensordError]:
        """Renew every lease. Gives the refs that are gone, each with the reason."""
        with self._lock:
            refs = list(self._refs.values())
        gone = {}
        for begin in range(0, len(refs), BATCH):
            reply = _post(self._connection, "/v1/leases", {"refs": refs[begin : begin + BATCH]})
            gone.update({ref: from_problem(problem, problem["status"]) for ref, problem in reply["gone"].items()})
        return gone

    def close(self) -> None:
        """Give every ref back. If the service cannot be reached, the leases run out by themselves."""
        self._closing.set()
        with self._lock:
            refs, thread = list(self._refs.values()), self._thread
        with contextlib.suppress(TensordError):
            if refs:
                with contextlib.closing(self._connect(_CLOSING_SECONDS, 2, _CLOSING_SECONDS)) as brief:
                    _release(brief, refs)
            if thread:  # not if the service is silent, and the thread may be waiting for it
                thread.join(_CLOSING_SECONDS)
        if self._connection:
            self._connection.close()

    def _keep(self) -> None:
        renewed = time.time()  # the wall clock, since the monotonic one stands still while the machine sleeps
        while not self._closing.wait(min(self._interval, _IDLE_SECONDS) / 2):
            with contextlib.suppress(TensordError):  # the next turn tries again
                if not 0 <= time.time() - renewed < self._interval:
                    started = time.time()
                    self.renew()
                    renewed = started
                if time.monotonic() - self._last_ride >= _IDLE_SECONDS:
                    self.release_now()
            with self._lock:
                if not self._refs:
                    self._thread = None
                    return


def _post(connection: "Connection | None", target: str, document: dict[str, list[str]]) -> dict[str, Any]:
    assert connection is not None  # there is one from the first lease on
    return connection.send_json(target, document)


def _release(connection: "Connection | None", refs: list[str]) -> None:
    for begin in range(0, len(refs), BATCH):
        _post(connection, "/v1/run", {"release": refs[begin : begin + BATCH]})
