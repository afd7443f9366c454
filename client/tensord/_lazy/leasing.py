"""Keep a client's refs alive in the background, and give back those that nothing holds any more."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from tensord._client import calls
from tensord.spec.errors import TensordError, from_problem

if TYPE_CHECKING:
    from tensord._client.connections import Connection

BATCH = 1000  # refs in one request
_IDLE_SECONDS = 2.0  # a release waits this long for a request to ride on
_LONGEST_SECONDS = 60.0  # between renewals, so that a machine that sleeps has nearly the whole lease ahead of it


class Lease:
    __slots__ = ("_dropped", "ref")

    def __init__(self, ref: str, dropped: deque[str]) -> None:
        self.ref, self._dropped = ref, dropped

    def __del__(self) -> None:
        self._dropped.append(self.ref)  # no lock, since this runs wherever the garbage collector does


class Keeper:
    """Its thread runs only while there are refs."""

    def __init__(self, connect: Callable[[], "Connection"]) -> None:
        self._connect = connect
        self._connection: Connection | None = None
        self._refs: set[str] = set()
        self._dropped: deque[str] = deque()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._interval, self._last_ride = _LONGEST_SECONDS, 0.0

    def lease(self, ref: str, seconds: float) -> Lease:
        with self._lock:
            self._refs.add(ref)
            self._interval = min(seconds / 4, _LONGEST_SECONDS)
            if self._thread is None:
                self._connection = self._connection or self._connect()
                self._thread = threading.Thread(target=self._keep, name="tensord-leases", daemon=True)
                self._thread.start()
        return Lease(ref, self._dropped)

    def take_releases(self, most: int) -> list[str]:
        """For a request to carry. Tell `released` or `put_back` how that went."""
        self._last_ride = time.monotonic()
        with self._lock:
            return [self._dropped.popleft() for _ in range(min(most, len(self._dropped)))]

    def released(self, refs: list[str]) -> None:
        with self._lock:
            self._refs.difference_update(refs)

    def put_back(self, refs: list[str]) -> None:
        self._dropped.extend(refs)

    def release_now(self, most: int = BATCH) -> bool:
        """Whether there was anything to release."""
        any_at_all = False
        while refs := self.take_releases(most):
            any_at_all = True
            try:
                self._release(refs)
            except BaseException:
                self.put_back(refs)
                raise
            self.released(refs)
        return any_at_all

    def renew(self) -> dict[str, TensordError]:
        """Renew every lease. Gives the refs that are gone, each with the reason."""
        with self._lock:
            refs = list(self._refs)
        gone = {}
        for begin in range(0, len(refs), BATCH):
            reply = calls.decode_json(
                self._send(calls.json_request("/v1/leases", {"refs": refs[begin : begin + BATCH]}))
            )
            gone.update({ref: from_problem(problem, problem["status"]) for ref, problem in reply["gone"].items()})
        return gone

    def close(self) -> None:
        """Give every ref back. If the service cannot be reached, the leases run out by themselves."""
        self._closing.set()
        if thread := self._thread:
            thread.join()
        refs, self._refs = list(self._refs), set()
        with contextlib.suppress(TensordError):
            self._release(refs)
        if self._connection:
            self._connection.close()

    def _send(self, request: calls.Request) -> calls.Response:
        assert self._connection is not None
        return self._connection.send(request)

    def _release(self, refs: list[str]) -> None:
        for begin in range(0, len(refs), BATCH):
            calls.decode_json(self._send(calls.json_request("/v1/run", {"release": refs[begin : begin + BATCH]})))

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
