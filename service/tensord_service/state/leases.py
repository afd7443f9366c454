"""One tenant's resident tensors. Each is held under a ref until it is released, or until its lease runs out."""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping

from tensord.spec.errors import NotFoundError, QuotaError, RefExpiredError, RefLostError, show
from tensord_service.dispatch.tensor import Tensor

_REMEMBERED = 1 << 16  # expired refs, which get their own error
_REMEMBERED_GENERATIONS = 256


class Generation:
    """One worker process of a tenant. A ref begins with its generation's tag, so it tells why its tensor is gone."""

    def __init__(self, start: str, ended: dict[str, str | None]) -> None:
        self.start = start  # which tells this start of the service from earlier ones
        self.tag = start + secrets.token_urlsafe(3)
        self.ended = ended  # by the tag of each earlier one, why it was lost, or None if it exited with no tensors

    @classmethod
    def first(cls) -> "Generation":
        return cls("~" + secrets.token_urlsafe(3), {})

    def successor(self) -> "Generation":
        return Generation(self.start, dict(list(self.ended.items())[-_REMEMBERED_GENERATIONS:]))

    def note_ended(self, reason: str | None) -> None:
        self.ended[self.tag] = reason


class Leases:
    def __init__(self, seconds: float, most: int, generation: Generation) -> None:
        self.seconds, self._most, self._generation = seconds, most, generation
        self._held: OrderedDict[str, tuple[Tensor, float, object]] = OrderedDict()  # the first to expire comes first
        self._expired: OrderedDict[str, str | None] = OrderedDict()  # or were lost, with the reason
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._held)

    def new_ref(self) -> str:
        """128 random bits: nobody guesses a ref, and none comes twice."""
        return self._generation.tag + secrets.token_urlsafe(16)

    def get(self, ref: str) -> Tensor:
        """The tensor. Using it renews its lease."""
        with self._lock:
            now = time.monotonic()
            tensor, deadline, fee = self._held.get(ref, (None, now, None))
            if tensor is None or deadline <= now:
                raise self._why_gone(ref)
            self._held[ref] = tensor, now + self.seconds, fee
            self._held.move_to_end(ref)
            return tensor

    def require_capacity(self, count: int, released: Collection[str]) -> None:
        if len(self._held) + count - len({ref for ref in released if ref in self._held}) > self._most:
            raise QuotaError(f"a tenant may hold {self._most} refs, and this one has {len(self._held)}; release some")

    def commit(self, kept: Mapping[str, tuple[Tensor, object]], released: Collection[str]) -> None:
        """Each tensor comes with something to hold beside it. Releasing a ref that is gone is no error."""
        with self._lock:
            deadline = time.monotonic() + self.seconds
            self._held.update([(ref, (tensor, deadline, fee)) for ref, (tensor, fee) in kept.items()])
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

    def mark_lost(self, ref: str, reason: str) -> None:
        """A caller does not release a ref that is lost, so what is left of its tensor is let go now."""
        with self._lock:
            if dropped := self._held.pop(ref, None):
                self._expired[ref] = reason
        del dropped

    def clear(self) -> None:
        self.commit({}, list(self._held))

    def _why_gone(self, ref: str) -> NotFoundError:
        if reason := self._expired.get(ref):
            return RefLostError(reason)
        generation, tag = self._generation, ref[: len(self._generation.tag)]
        if reason := generation.ended.get(tag):
            return RefLostError(f"the ref {show(ref)} was lost: the tenant's worker process {reason}")
        if ref in self._held or ref in self._expired or tag in generation.ended:
            return RefExpiredError(f"the ref {show(ref)} has expired: it was not renewed for {self.seconds:g} seconds")
        is_a_ref = ref.startswith("~") and len(ref) == len(self.new_ref())
        if is_a_ref and not ref.startswith(generation.start):
            return RefLostError(f"the ref {show(ref)} was lost in a restart of the service, or is another service's")
        return NotFoundError(f"there is no ref {show(ref)}; it was released, or never given")
