"""The `Idempotency-Key` header."""

import asyncio
import hashlib

from tensord.spec.errors import InvalidArgumentError, show
from tensord_service.scheduler.ticket import Ticket
from tensord_service.state.idempotency import MAX_KEY_LENGTH, IdempotencyKey

HEADER = b"idempotency-key"
_SAMPLE = 64 << 10
_POLL_SECONDS = 0.05


class KeyLocks:
    """Requests with one key run one after the other, so that a retry finds what the first try did."""

    def __init__(self) -> None:
        self._under_way: set[tuple[str, str]] = set()

    async def acquire(self, ticket: Ticket, key: str) -> None:
        if not (0 < len(key) <= MAX_KEY_LENGTH and key.isascii() and key.isprintable()):
            detail = f"Idempotency-Key is {show(key)}; use 1 to {MAX_KEY_LENGTH} printable ASCII characters"
            raise InvalidArgumentError(detail)
        while (ticket.tenant, key) in self._under_way:
            ticket.raise_if_cancelled()
            await asyncio.sleep(_POLL_SECONDS)
        self._under_way.add((ticket.tenant, key))

    def release(self, ticket: Ticket, key: str) -> None:
        self._under_way.remove((ticket.tenant, key))


def fingerprinted(key: str, method: str, path: str, body: memoryview) -> IdempotencyKey:
    """Hashing all of a large body would cost as much as receiving it, and this only guards against a mistake."""
    digest = hashlib.sha256(repr((method, path, len(body))).encode())
    digest.update(body[:_SAMPLE])
    digest.update(body[_SAMPLE:][-_SAMPLE:])
    return IdempotencyKey(key, digest.hexdigest())
