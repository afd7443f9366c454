"""The `Idempotency-Key` header."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator

from starlette.types import Scope

from tensord.spec.errors import InvalidArgumentError, show
from tensord_service.engine.context import RequestContext
from tensord_service.engine.transaction import Once

HEADER = b"idempotency-key"
_LONGEST, _SAMPLE = 255, 64 << 10


@contextlib.asynccontextmanager
async def turn(context: RequestContext, key: str | None) -> AsyncIterator[None]:
    """Requests with one key run one after the other, so that a retry finds what the first try did."""
    if key is None:
        yield
        return
    if not (0 < len(key) <= _LONGEST and key.isascii() and key.isprintable()):
        raise InvalidArgumentError(f"Idempotency-Key is {show(key)}; use 1 to {_LONGEST} printable ASCII characters")
    under_way = context.tenant.receipts.under_way
    while earlier := under_way.get(key):
        context.require_wanted()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(earlier.wait(), 0.1)
    own = under_way[key] = asyncio.Event()
    try:
        yield
    finally:
        del under_way[key]
        own.set()


def once(key: str | None, scope: Scope, body: memoryview) -> Once | None:
    """Hashing all of a large body would cost as much as receiving it, and this only guards against a mistake."""
    if key is None:
        return None
    digest = hashlib.sha256(repr((scope["method"], scope["path"], len(body))).encode())
    digest.update(body[:_SAMPLE])
    digest.update(body[_SAMPLE:][-_SAMPLE:])
    return Once(key, digest.hexdigest())
