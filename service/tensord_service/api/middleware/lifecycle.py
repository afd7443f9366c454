"""The outermost middleware, which sets up every request and cleans up after it."""

import itertools
import logging
import secrets
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensord.spec.errors import ShuttingDownError
from tensord_service import descriptors
from tensord_service.api import problems
from tensord_service.api.middleware.access_log import AccessLog
from tensord_service.api.middleware.deadlines import read_deadline
from tensord_service.api.routes.run import RunRoute
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.api.transport.idempotency import KeyLocks
from tensord_service.auth.authenticator import Authenticator
from tensord_service.executors import Executor
from tensord_service.scheduler.ticket import LocalTicket

_log = logging.getLogger("tensord")


class LifecycleMiddleware:
    """Gives a request its id, its `Exchange` and its ticket, runs its route, and turns any error into a reply."""

    app: ASGIApp

    def __init__(self, executor: Executor, authenticator: Authenticator, access_log: AccessLog) -> None:
        self._executor, self._scheduler = executor, executor.scheduler
        self._authenticator, self.access_log = authenticator, access_log
        self._key_locks, self._run_route = KeyLocks(), RunRoute()
        self._ids = map(f"{secrets.token_hex(4)}-{{:x}}".format, itertools.count(secrets.randbits(40)))
        self.is_draining = False  # whether the service is stopping, and so refuses new requests
        self.in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, id, status, ticket = perf_counter(), next(self._ids), 0, None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if "status" in message:
                status, message["headers"] = message["status"], [*message["headers"], (b"x-request-id", id.encode())]
            await send(message)

        exchange = scope[EXCHANGE] = Exchange(self._executor, self._key_locks, scope, receive, send_with_id)
        self.in_flight += 1
        try:
            try:
                if tenant := self._authenticator.authenticate(scope["path"], exchange.headers):
                    if self.is_draining and scope["path"] != "/metrics":
                        raise ShuttingDownError("the service is stopping; try again")
                    exchange.assign_connection(tenant)
                    seconds = read_deadline(exchange.headers, self._scheduler.settings.max_request_seconds)
                    ticket = exchange.ticket = LocalTicket(self._scheduler, id, tenant, seconds, exchange.is_lost)

                # The hot routes bypass FastAPI's middleware and router, which would add a tenth to a small call.
                handler = self._run_route if self._run_route.match(scope) else self.app
                await handler(scope, receive, send_with_id)
            except Exception as error:
                if not status:
                    await problems.response(scope, error)(scope, receive, send_with_id)
                if not (isinstance(error, problems.EXPECTED) or descriptors.ran_out(error)):
                    raise
        except Exception:  # the caller has already been sent a 500
            _log.exception("The request failed", extra={"fields": {"request_id": id}})
        finally:
            del scope[EXCHANGE]
            exchange.close()
            self.in_flight -= 1
            self.access_log.record(scope, id, ticket, status, perf_counter() - started)
