"""The tensors that a tenant keeps. Each is held under a ref until it is released, or until its lease expires."""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping

from tensord.spec.errors import NotFoundError, QuotaError, RefExpiredError, RefLostError, show
from tensord_service.dispatch.tensor import Tensor
from tensord_service.state.storage.holds import Hold

_REMEMBERED_REFS = 1 << 16  # so many expired refs are remembered, to report them as expired and not as unknown
_REMEMBERED_GENERATIONS = 256
_SEPARATOR = ":"  # in the ref of a hold, before its version and before its device


class Generation:
    """The lifetime of one worker process of a tenant.

    A ref begins with its generation's tag, so that an error can say whether a crash or a restart lost its tensor.
    """

    def __init__(self, start: str, ended: dict[str, str | None]) -> None:
        self.start = start  # a random prefix that tells this start of the service from earlier ones
        self.tag = start + secrets.token_urlsafe(3)
        self.ended = ended  # why each earlier generation ended, by its tag; None if it exited holding no tensors

    @classmethod
    def first(cls) -> "Generation":
        return cls("~" + secrets.token_urlsafe(3), {})

    def successor(self) -> "Generation":
        return Generation(self.start, dict(list(self.ended.items())[-_REMEMBERED_GENERATIONS:]))

    def note_ended(self, reason: str | None) -> None:
        self.ended[self.tag] = reason


class Leases:
    """One tenant's leased tensors, by ref. Any thread may call its methods."""

    def __init__(self, seconds: float, max_refs: int, generation: Generation) -> None:
        self.seconds, self._max_refs, self._generation = seconds, max_refs, generation
        # Each ref's tensor, expiry time and overhead, in the order of expiry.
        self._active: OrderedDict[str, tuple[Tensor | Hold, float, object]] = OrderedDict()
        self._expired: OrderedDict[str, str | None] = OrderedDict()  # None, or why the tensor was lost
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._active)

    def new_ref(self, kept: Tensor | Hold | None = None) -> str:
        """Return a ref with 128 random bits, so that it can be neither guessed nor repeated.

        The ref of a hold also has its version and its device, from which it can be restored if the lease is lost.
        """
        ref = self._generation.tag + secrets.token_urlsafe(16)
        return _SEPARATOR.join([ref, kept.entry.version, kept.device]) if isinstance(kept, Hold) else ref

    def get(self, ref: str) -> Tensor | Hold:
        """Return a ref's tensor, and renew its lease."""
        with self._lock:
            now = time.monotonic()
            tensor, deadline, overhead = self._active.get(ref, (None, now, None))
            if tensor is None or deadline <= now:
                raise self._missing_ref_error(ref)
            self._active[ref] = tensor, now + self.seconds, overhead
            self._active.move_to_end(ref)
            return tensor

    def require_capacity(self, count: int, released: Collection[str]) -> None:
        """Raise `QuotaError` if adding `count` refs, after releasing these, would exceed the tenant's limit."""
        if len(self._active) + count - len({ref for ref in released if ref in self._active}) > self._max_refs:
            raise QuotaError(
                f"a tenant may hold {self._max_refs} refs, and this one has {len(self._active)}; release some"
            )

    def commit(self, kept: Mapping[str, tuple[Tensor | Hold, object]], released: Collection[str]) -> None:
        """Add some refs and release others, in one step. Releasing a ref that is gone is not an error.

        Each new tensor comes with its overhead: an allocation that counts the ref's own memory while the lease lasts.
        """
        with self._lock:
            deadline = time.monotonic() + self.seconds
            self._active.update([(ref, (tensor, deadline, overhead)) for ref, (tensor, overhead) in kept.items()])
            dropped = [self._active.pop(ref, None) for ref in released]
        del dropped  # outside the lock, since freeing much memory takes time

    def sweep(self) -> None:
        """Free the tensors whose leases have expired."""
        dropped = []
        with self._lock:
            now = time.monotonic()
            while self._active and next(iter(self._active.values()))[1] <= now:
                dropped.append(self._active.popitem(last=False))
                self._expired[dropped[-1][0]] = None
            while len(self._expired) > _REMEMBERED_REFS:
                self._expired.popitem(last=False)

    def mark_lost(self, ref: str, reason: str) -> None:
        """Record why a ref's data was lost, and free what is left of it, since the caller will not release it."""
        with self._lock:
            if dropped := self._active.pop(ref, None):
                self._expired[ref] = reason
        del dropped

    def clear(self) -> None:
        self.commit({}, list(self._active))

    def _missing_ref_error(self, ref: str) -> NotFoundError:
        """Return the error that says why a ref has no tensor."""
        if reason := self._expired.get(ref):
            return RefLostError(reason)
        generation, tag = self._generation, ref[: len(self._generation.tag)]
        if reason := generation.ended.get(tag):
            return RefLostError(f"the ref {show(ref)} was lost: the tenant's worker process {reason}")
        if ref in self._active or ref in self._expired or tag in generation.ended:
            return RefExpiredError(f"the ref {show(ref)} has expired: it was not renewed for {self.seconds:g} seconds")
        is_a_ref = ref.startswith("~") and len(ref.partition(_SEPARATOR)[0]) == len(self.new_ref())
        if is_a_ref and not ref.startswith(generation.start):
            return RefLostError(f"the ref {show(ref)} was lost in a restart of the service, or is another service's")
        return NotFoundError(f"there is no ref {show(ref)}; it was released, or never given")


def held_by(ref: str) -> tuple[str, str] | None:
    """Return the version and the device in the ref of a hold, or None for any other ref."""
    fields = ref.split(_SEPARATOR, 2)
    return (fields[1], fields[2]) if len(fields) == 3 and ref.isascii() else None
