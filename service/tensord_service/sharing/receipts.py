"""What one tenant's requests with an Idempotency-Key have kept. Those that store are in the index instead."""

import asyncio
import threading
import time
from collections import OrderedDict
from typing import Any

from tensord_service.storage.index import Receipt

_ROOM = 1 << 15  # for receipts and their refs together


class Receipts:
    def __init__(self) -> None:
        self.under_way: dict[str, asyncio.Event] = {}  # for the event loop alone
        self._kept: OrderedDict[str, Receipt] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def find(self, key: str) -> dict[str, Any] | None:
        receipt = self._kept.get(key)
        return receipt.record if receipt and receipt.expires > time.time() else None

    def add(self, receipt: Receipt) -> None:
        """The oldest make room."""
        with self._lock:
            if expired := self._kept.pop(receipt.key, None):
                self._size -= _size(expired)
            self._kept[receipt.key] = receipt
            self._size += _size(receipt)
            while self._size > _ROOM and len(self._kept) > 1:
                self._size -= _size(self._kept.popitem(last=False)[1])


def _size(receipt: Receipt) -> int:
    return 1 + len(receipt.record["answer"].get("kept", ())) + len(receipt.record["outputs"])
