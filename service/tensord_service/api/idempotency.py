"""The `Idempotency-Key` header."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator

from tensord.spec.errors import InvalidArgumentError, show
from tensord_service.scheduler.ticket import Ticket
from tensord_service.state.receipts import IdempotencyKey

HEADER = b"idempotency-key"
_LONGEST, _SAMPLE = 255, 64 << 10


class KeyLocks:
    """Requests with one key run one after the other, so that a retry finds what the first try did."""

    def __init__(self) -> None:
        self._under_way: dict[tuple[str, str], asyncio.Event] = {}

    @contextlib.asynccontextmanager
    async def holding(self, ticket: Ticket, key: str) -> AsyncIterator[None]:
        if not (0 < len(key) <= _LONGEST and key.isascii() and key.isprintable()):
            detail = f"Idempotency-Key is {show(key)}; use 1 to {_LONGEST} printable ASCII characters"
            raise InvalidArgumentError(detail)
        while earlier := self._under_way.get((ticket.tenant, key)):
            ticket.require_wanted()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(earlier.wait(), 0.1)
        ended = self._under_way[ticket.tenant, key] = asyncio.Event()
        try:
            yield
        finally:
            del self._under_way[ticket.tenant, key]
            ended.set()


def fingerprinted(key: str, method: str, path: str, body: memoryview) -> IdempotencyKey:
    """Hashing all of a large body would cost as much as receiving it, and this only guards against a mistake."""
    digest = hashlib.sha256(repr((method, path, len(body))).encode())
    digest.update(body[:_SAMPLE])
    digest.update(body[_SAMPLE:][-_SAMPLE:])
    return IdempotencyKey(key, digest.hexdigest())
