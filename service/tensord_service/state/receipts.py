"""What one tenant's requests with an Idempotency-Key have kept. Those that store are in the index instead."""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from tensord_service.state.storage.index import Receipt

_ROOM = 1 << 15  # in refs
_ROOM_WHEN_SEEN = 1 << 8


class _Shelf:
    """The oldest make room, and the newest always stays."""

    def __init__(self, room: int) -> None:
        self.by_key: OrderedDict[str, Receipt] = OrderedDict()
        self.by_ref: dict[str, Receipt] = {}
        self._room = room

    def add(self, receipt: Receipt) -> None:
        if expired := self.by_key.get(receipt.key):
            self.remove(expired)
        self.by_key[receipt.key] = receipt
        self.by_ref.update(dict.fromkeys(_refs(receipt), receipt))
        while len(self.by_ref) > self._room and len(self.by_key) > 1:
            self.remove(next(iter(self.by_key.values())))

    def remove(self, receipt: Receipt) -> None:
        del self.by_key[receipt.key]
        for ref in _refs(receipt):
            del self.by_ref[ref]


class Receipts:
    """A caller who releases a ref has seen its reply, and will not send that request again. So few of those stay."""

    def __init__(self) -> None:
        self.under_way: dict[str, asyncio.Event] = {}  # for the event loop alone
        self._unseen, self._seen = _Shelf(_ROOM), _Shelf(_ROOM_WHEN_SEEN)
        self._lock = threading.Lock()

    def find(self, key: str) -> dict[str, Any] | None:
        with self._lock:
            receipt = self._unseen.by_key.get(key) or self._seen.by_key.get(key)
        return receipt.record if receipt and receipt.expires > time.time() else None

    def add(self, receipt: Receipt) -> None:
        with self._lock:
            self._unseen.add(receipt)

    def note_released(self, refs: Iterable[str]) -> None:
        with self._lock:
            for ref in refs:
                if receipt := self._unseen.by_ref.get(ref):
                    self._unseen.remove(receipt)
                    self._seen.add(receipt)


def _refs(receipt: Receipt) -> list[str]:
    return [entry["ref"] for entry in receipt.record["answer"]["kept"].values()]
