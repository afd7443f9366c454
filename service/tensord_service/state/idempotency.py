"""Idempotency records, which let a repeated request return what its first attempt did.

The record of a request that only keeps tensors is cached in memory, like those tensors. The record of a request that
stores something is in the storage index.
"""

import hashlib
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensord_service.dispatch.allocations import Allocation
from tensord_service.state.storage.entries import IdempotencyRecord

MAX_KEY_LENGTH = 255
REF_BYTES = 1024  # what a ref costs beside its tensor's elements, including its part of a record
_NAME_BYTES = 64  # what Python takes for a name in a list, beside its characters
_RECORD_SECONDS = 3600
_SAMPLE_BYTES = 64 << 10  # from each end of a body, for its fingerprint
_MAX_REVOKED_KEYS = 64
_MAX_UNACKNOWLEDGED_REFS, _MAX_ACKNOWLEDGED_REFS = 1 << 15, 1 << 8


class IdempotencyKey(NamedTuple):
    """A request's Idempotency-Key, with a fingerprint that tells it from another request that has the same key."""

    key: str
    fingerprint: str

    @classmethod
    def for_request(cls, key: str, method: str, path: str, body: memoryview) -> "IdempotencyKey":
        """Fingerprint a request by its method, its path, and the length and both ends of its body.

        Hashing all of a large body would cost as much as receiving it, and this only guards against a mistake.
        """
        digest = hashlib.sha256(repr((method, path, len(body))).encode())
        digest.update(body[:_SAMPLE_BYTES])
        digest.update(body[_SAMPLE_BYTES:][-_SAMPLE_BYTES:])
        return cls(key, digest.hexdigest())

    def make_record(self, answer: dict[str, Any], fetch: Sequence[str]) -> IdempotencyRecord:
        content = {"fingerprint": self.fingerprint, "answer": answer, "fetch": list(fetch)}
        return IdempotencyRecord(self.key, content, time.time() + _RECORD_SECONDS)


class _BoundedRecords:
    """Records that name at most `max_refs` refs in all. The oldest are dropped first, and the newest always stays."""

    def __init__(self, max_refs: int) -> None:
        self.by_key: OrderedDict[str, tuple[IdempotencyRecord, Allocation]] = OrderedDict()
        self.key_by_ref: dict[str, str] = {}
        self._max_refs = max_refs

    def add(self, record: IdempotencyRecord, allocation: Allocation) -> None:
        if record.key in self.by_key:
            self.remove(record.key)
        self.by_key[record.key] = record, allocation
        self.key_by_ref.update(dict.fromkeys(_refs(record.content), record.key))
        while len(self.key_by_ref) > self._max_refs and len(self.by_key) > 1:
            self.remove(next(iter(self.by_key)))

    def remove(self, key: str) -> tuple[IdempotencyRecord, Allocation]:
        record, allocation = self.by_key.pop(key)
        for ref in _refs(record.content):
            del self.key_by_ref[ref]
        return record, allocation

    def sweep(self, now: float) -> None:
        while self.by_key and (oldest := next(iter(self.by_key.values()))[0]).expires <= now:
            self.remove(oldest.key)


class IdempotencyCache:
    """The records of one tenant's requests that kept tensors.

    Releasing a ref acknowledges the reply that named it. The caller is then unlikely to repeat that request, so only a
    few acknowledged records are kept.
    """

    def __init__(self) -> None:
        self._unacknowledged = _BoundedRecords(_MAX_UNACKNOWLEDGED_REFS)
        self._acknowledged = _BoundedRecords(_MAX_ACKNOWLEDGED_REFS)
        self.revoked = deque[str](maxlen=_MAX_REVOKED_KEYS)
        self._lock = threading.Lock()

    @staticmethod
    def extra_bytes(record: IdempotencyRecord | None) -> int:
        """Return the bytes of a record that `REF_BYTES` does not already cover. They count in the tenant's quota."""
        if record is None:
            return 0
        kept = record.content["answer"]["kept"]
        size = sum([_NAME_BYTES + len(name.encode()) for name in (*kept, *record.content["fetch"])])
        return max(size - REF_BYTES * len(kept), 0)

    def find(self, key: str) -> dict[str, Any] | None:
        """Return the content of the record with this key, unless there is none or it has expired."""
        with self._lock:
            entry = self._unacknowledged.by_key.get(key) or self._acknowledged.by_key.get(key)
        return entry[0].content if entry and entry[0].expires > time.time() else None

    def add(self, record: IdempotencyRecord, allocation: Allocation) -> None:
        """Cache a record. `allocation` counts its `extra_bytes` for as long as it is cached."""
        with self._lock:
            self._unacknowledged.add(record, allocation)

    def revoke(self, key: str) -> list[str]:
        """Return the refs that the request with this key has kept. If it has not yet kept them, it now never will."""
        self.revoked.append(key[: MAX_KEY_LENGTH + 1])
        content = self.find(key)
        return [] if content is None else _refs(content)

    def note_released(self, refs: Iterable[str]) -> None:
        """Mark the records of these refs as acknowledged. One that counts against the quota is dropped instead."""
        with self._lock:
            for ref in refs:
                if key := self._unacknowledged.key_by_ref.get(ref):
                    record, allocation = self._unacknowledged.remove(key)
                    if not allocation.size:
                        self._acknowledged.add(record, allocation)

    def sweep(self) -> None:
        """Drop the expired records that may still count against the quota."""
        with self._lock:
            self._unacknowledged.sweep(time.time())


def _refs(content: dict[str, Any]) -> list[str]:
    return [entry["ref"] for entry in content["answer"]["kept"].values()]
