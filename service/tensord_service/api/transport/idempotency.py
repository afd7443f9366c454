"""Run requests with the same `Idempotency-Key` one at a time, so that a retry finds the first attempt's record."""

import asyncio

from tensord.spec.errors import InvalidArgumentError, show
from tensord_service.scheduler.ticket import Ticket
from tensord_service.state.idempotency import MAX_KEY_LENGTH

_POLL_SECONDS = 0.05


class KeyLocks:
    """A lock for each tenant and key. Use it only on the event loop."""

    def __init__(self) -> None:
        self._locked: set[tuple[str, str]] = set()

    async def acquire(self, ticket: Ticket, key: str) -> None:
        """Validate a key, and wait until no other request of the tenant holds it."""
        if not (0 < len(key) <= MAX_KEY_LENGTH and key.isascii() and key.isprintable()):
            detail = f"Idempotency-Key is {show(key)}; use 1 to {MAX_KEY_LENGTH} printable ASCII characters"
            raise InvalidArgumentError(detail)
        while (ticket.tenant, key) in self._locked:
            ticket.raise_if_cancelled()
            await asyncio.sleep(_POLL_SECONDS)
        self._locked.add((ticket.tenant, key))

    def release(self, ticket: Ticket, key: str) -> None:
        self._locked.remove((ticket.tenant, key))
