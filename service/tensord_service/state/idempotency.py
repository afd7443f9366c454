"""Idempotency records of one tenant's requests that kept tensors. Those of requests that store are in the index."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensord_service.dispatch.allocations import Allocation
from tensord_service.state.storage.index import IdempotencyRecord

REF_BYTES = 1024  # what a ref costs beside its tensor's elements, its part of a record included
_RECORD_SECONDS = 3600
_MAX_REVOKED, MAX_KEY_LENGTH = 64, 255
_NAME_BYTES = 64  # what Python takes for a name in a list, beside its characters
_MAX_UNSEEN, _MAX_SEEN = 1 << 15, 1 << 8  # in refs


class IdempotencyKey(NamedTuple):
    """A request's Idempotency-Key, and what tells it from another request with the same."""

    key: str
    fingerprint: str

    def make_record(self, answer: dict[str, Any], fetch: Sequence[str]) -> IdempotencyRecord:
        record = {"fingerprint": self.fingerprint, "answer": answer, "fetch": list(fetch)}
        return IdempotencyRecord(self.key, record, time.time() + _RECORD_SECONDS)


class _Records:
    """The oldest make room, and the newest always stays."""

    def __init__(self, max_refs: int) -> None:
        self.by_key: OrderedDict[str, tuple[IdempotencyRecord, Allocation]] = OrderedDict()
        self.key_of: dict[str, str] = {}  # by ref
        self._max_refs = max_refs

    def add(self, receipt: IdempotencyRecord, fee: Allocation) -> None:
        if receipt.key in self.by_key:
            self.remove(receipt.key)
        self.by_key[receipt.key] = receipt, fee
        self.key_of.update(dict.fromkeys(_refs(receipt.record), receipt.key))
        while len(self.key_of) > self._max_refs and len(self.by_key) > 1:
            self.remove(next(iter(self.by_key)))

    def remove(self, key: str) -> tuple[IdempotencyRecord, Allocation]:
        receipt, fee = self.by_key.pop(key)
        for ref in _refs(receipt.record):
            del self.key_of[ref]
        return receipt, fee

    def sweep(self, now: float) -> None:
        while self.by_key and (oldest := next(iter(self.by_key.values()))[0]).expires <= now:
            self.remove(oldest.key)


class IdempotencyCache:
    """A caller who releases a ref has seen its reply, and will hardly send that request again. So few of those stay."""

    def __init__(self) -> None:
        self._unseen, self._seen = _Records(_MAX_UNSEEN), _Records(_MAX_SEEN)
        self.revoked = deque[str](maxlen=_MAX_REVOKED)
        self._lock = threading.Lock()

    @staticmethod
    def extra_bytes(receipt: IdempotencyRecord | None) -> int:
        """Return the bytes of a record that its refs do not already pay for. They count in the tenant's quota."""
        if receipt is None:
            return 0
        kept = receipt.record["answer"]["kept"]
        size = sum([_NAME_BYTES + len(name.encode()) for name in (*kept, *receipt.record["fetch"])])
        return max(size - REF_BYTES * len(kept), 0)

    def find(self, key: str) -> dict[str, Any] | None:
        with self._lock:
            found = self._unseen.by_key.get(key) or self._seen.by_key.get(key)
        return found[0].record if found and found[0].expires > time.time() else None

    def add(self, receipt: IdempotencyRecord, fee: Allocation) -> None:
        with self._lock:
            self._unseen.add(receipt, fee)

    def revoke(self, key: str) -> list[str]:
        """Return the refs that the request with this key has kept. If it has not yet kept them, it now never will."""
        self.revoked.append(key[: MAX_KEY_LENGTH + 1])
        record = self.find(key)
        return [] if record is None else _refs(record)

    def note_released(self, refs: Iterable[str]) -> None:
        with self._lock:
            for ref in refs:
                if key := self._unseen.key_of.get(ref):
                    receipt, fee = self._unseen.remove(key)
                    if not fee.size:
                        self._seen.add(receipt, fee)

    def sweep(self) -> None:
        with self._lock:
            self._unseen.sweep(time.time())


def _refs(record: dict[str, Any]) -> list[str]:
    return [entry["ref"] for entry in record["answer"]["kept"].values()]
