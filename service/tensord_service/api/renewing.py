"""`POST /v1/leases`."""

import json
from functools import partial

from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.buffers import BufferPool
from tensord.spec.errors import InvalidArgumentError, NotFoundError, to_problem
from tensord.spec.wire import json_text
from tensord.spec.wire.raw import Body
from tensord_service.api.bodies import Exchange
from tensord_service.api.inputs import text
from tensord_service.api.programs import field
from tensord_service.runtime.leases import Leases
from tensord_service.runtime.workers import Workers

MAX_BODY = 1 << 20


class RenewingRoute:
    """One ref that is gone must not cost the others their renewal, so the reply lists it and is still a success."""

    def __init__(self, pool: BufferPool, leases: Leases, workers: Workers) -> None:
        self._pool, self._leases, self._workers = pool, leases, workers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        body = await exchange.receive(MAX_BODY, self._pool)
        # Inline where it can be, so that a renewal does not wait behind long programs.
        reply = await self._workers.run(partial(self._renew, body), may_be_tiny=len(body) <= 64 << 10)
        await exchange.reply(Body.of([reply]), [(b"content-type", wire.JSON.encode())])

    def _renew(self, body: memoryview) -> bytes:
        document = json_text.parse_object(body)
        if document.keys() != {"refs"}:
            raise InvalidArgumentError('the body should be {"refs": [REF, ...]}')
        gone = {}
        for ref in [text("a ref", ref) for ref in field(document, "refs", list)]:
            try:
                self._leases.get(ref)
            except NotFoundError as error:
                gone[ref] = to_problem(error)
        return json.dumps({"expires_in": self._leases.seconds, "gone": gone}).encode()
