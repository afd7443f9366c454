"""Resident tensors. Each is held under a ref until it is released, or until its lease runs out."""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping

from tensord.spec.errors import NotFoundError, RefExpiredError, RefLostError, show
from tensord_service.dispatch.tensor import Tensor

_REMEMBERED = 1 << 16  # expired refs, which get their own error


class Leases:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._prefix = f"~{secrets.token_urlsafe(6)}"  # tells this start of the service from earlier ones
        self._held: OrderedDict[str, tuple[Tensor, float]] = OrderedDict()  # the first to expire comes first
        self._expired: OrderedDict[str, None] = OrderedDict()
        self._lock = threading.Lock()

    def new_ref(self) -> str:
        """128 random bits: nobody guesses a ref, and none comes twice."""
        return self._prefix + secrets.token_urlsafe(16)

    def get(self, ref: str) -> Tensor:
        """The tensor. Using it renews its lease."""
        with self._lock:
            now = time.monotonic()
            tensor, deadline = self._held.get(ref, (None, now))
            if tensor is None or deadline <= now:
                raise self._why_gone(ref)
            self._held[ref] = tensor, now + self.seconds
            self._held.move_to_end(ref)
            return tensor

    def commit(self, kept: Mapping[str, Tensor], released: Iterable[str]) -> None:
        """A program's whole effect. Releasing a ref that is gone is no error, so a client may send a release again."""
        with self._lock:
            deadline = time.monotonic() + self.seconds
            self._held.update([(ref, (tensor, deadline)) for ref, tensor in kept.items()])
            dropped = [self._held.pop(ref, None) for ref in released]
        del dropped  # outside the lock, since freeing much memory takes time

    def sweep(self) -> None:
        """Free the tensors whose leases have run out."""
        dropped = []
        with self._lock:
            now = time.monotonic()
            while self._held and next(iter(self._held.values()))[1] <= now:
                dropped.append(self._held.popitem(last=False))
                self._expired[dropped[-1][0]] = None
            while len(self._expired) > _REMEMBERED:
                self._expired.popitem(last=False)

    def clear(self) -> None:
        self.commit({}, list(self._held))

    def _why_gone(self, ref: str) -> NotFoundError:
        if ref in self._held or ref in self._expired:
            return RefExpiredError(f"the ref {show(ref)} has expired: it was not renewed for {self.seconds:g} seconds")
        if ref.startswith("~") and len(ref) == len(self.new_ref()) and not ref.startswith(self._prefix):
            return RefLostError(f"the ref {show(ref)} was lost in a restart of the service, or is another service's")
        return NotFoundError(f"there is no ref {show(ref)}; it was released, or never given")
