"""`POST /v1/explain`."""

import json
from functools import partial

from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.buffers import BufferPool
from tensord.spec.errors import TensordError
from tensord.spec.symbolic.guards import Guards
from tensord.spec.wire.raw import Body
from tensord_service.api import bodies, media
from tensord_service.api.programs import blame_step, decode_program
from tensord_service.api.symbols import Open
from tensord_service.runtime.explaining import Explainer
from tensord_service.runtime.runner import Runner
from tensord_service.runtime.workers import Workers
from tensord_service.settings import Settings


class ExplainingRoute:
    def __init__(self, settings: Settings, pool: BufferPool, runner: Runner, workers: Workers) -> None:
        self._limits, self._pool, self._runner, self._workers = bodies.limits(settings), pool, runner, workers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = bodies.Exchange(scope, receive, send)
        given = media.body_format(*[exchange.headers.get(name, "") for name in (b"content-type", b"content-encoding")])
        body = await exchange.receive(self._limits[given], self._pool)
        reply = await self._workers.run(partial(self._work, scope["query_string"], given, body), may_be_tiny=False)
        await exchange.reply(reply, [(b"content-type", wire.JSON.encode())])

    def _work(self, query: bytes, given: str, body: memoryview) -> Body:
        guards = Guards()
        with guards.collecting():
            program = decode_program(self._runner.leases.get, query, given, body, Open).program
            try:
                document = Explainer(self._runner, program, guards).explain()
            except TensordError as error:
                raise blame_step(error, program) from None
        return Body.of([json.dumps(document, separators=(",", ":"), default=str).encode()])
