"""What every request passes first and last: its id, its tenant, its deadline, and its line in the log."""

import itertools
import logging
import re
import secrets
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensord.spec.errors import InvalidArgumentError, ShuttingDownError, UnauthorizedError, show
from tensord_service import descriptors
from tensord_service.api import console, problems
from tensord_service.api.metrics import Metrics
from tensord_service.api.routes.inference.routes import LIVE, READY
from tensord_service.api.routes.run import LABEL, RunningRoute
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.api.transport.idempotency import KeyLocks
from tensord_service.auth.keys import Keyring
from tensord_service.auth.origins import Origins
from tensord_service.executors import Executor
from tensord_service.scheduler.ticket import LocalTicket

DEFAULT_TENANT = "default"
PROBES = frozenset(("/healthz", "/readyz", LIVE, READY))
PUBLIC = PROBES | {"/openapi.json", *console.ASSETS}
_SECONDS = re.compile(r"[0-9]{1,12}(\.[0-9]{0,20})?([eE]-?[0-9]{1,2})?")
_log = logging.getLogger("tensord")


class Gate:
    """A path needs a key unless it is in `PUBLIC`, so a new route is closed from the start."""

    app: ASGIApp
    labels: dict[object, str]  # the path of each plain route, by its endpoint

    def __init__(self, executor: Executor, metrics: Metrics, *, logs_requests: bool) -> None:
        self._executor, self._scheduler, self._key_locks = executor, executor.scheduler, KeyLocks()
        self._metrics, self._logs_requests = metrics, logs_requests
        keys_file = self._scheduler.settings.keys_file
        self._keyring = Keyring(keys_file.expanduser()) if keys_file else None
        self._origins = Origins(self._scheduler.settings)
        self._ids = map(f"{secrets.token_hex(4)}-{{:x}}".format, itertools.count(secrets.randbits(40)))
        self._running = RunningRoute()
        self.is_draining = False
        self.under_way = 0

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
        self.under_way += 1
        try:
            try:
                if tenant := self._tenant(scope["path"], exchange.headers):
                    exchange.assign_connection(tenant)
                    seconds = self._seconds(exchange.headers.get(b"tensord-deadline"))
                    ticket = exchange.ticket = LocalTicket(self._scheduler, id, tenant, seconds, exchange.is_lost)
                # FastAPI's middleware and router would cost a small call a tenth of its time.
                await (self._running if self._running.takes(scope) else self.app)(scope, receive, send_with_id)
            except Exception as error:
                if not status:
                    await problems.response(scope, error)(scope, receive, send_with_id)
                if not (isinstance(error, problems.EXPECTED) or descriptors.ran_out(error)):
                    raise
        except Exception:  # the caller has had its 500
            _log.exception("The request failed", extra={"fields": {"request_id": id}})
        finally:
            del scope[EXCHANGE]
            exchange.close()
            self.under_way -= 1
            self._record(scope, id, ticket, status, perf_counter() - started)

    def _tenant(self, path: str, headers: dict[bytes, str]) -> str | None:
        if self._keyring is None and path not in PROBES:
            self._origins.require_trusted(headers.get(b"host", ""), headers.get(b"origin"))
        if path in PUBLIC:
            return None
        tenant = DEFAULT_TENANT
        if self._keyring is not None:
            scheme, _, given = headers.get(b"authorization", "").partition(" ")
            if scheme.lower() != "bearer":
                raise UnauthorizedError(
                    "this service needs a key; send Authorization: Bearer KEY, or set TENSORD_API_KEY"
                )
            if (key := self._keyring.find(given.strip())) is None:
                raise UnauthorizedError("the key is unknown, or has been revoked")
            tenant = key.tenant
        if self.is_draining and path != "/metrics":
            raise ShuttingDownError("the service is stopping; try again")
        return tenant

    def _seconds(self, given: str | None) -> float:
        most = self._scheduler.settings.max_request_seconds
        if given is not None and not (_SECONDS.fullmatch(given) and float(given) > 0):
            raise InvalidArgumentError(f"Tensord-Deadline is {show(given)}; use a positive number of seconds")
        return most if given is None else min(float(given), most)

    def _record(self, scope: Scope, id: str, ticket: LocalTicket | None, status: int, seconds: float) -> None:
        """Neither holds any text of the caller's: it could be a key, and labels must be few."""
        route, code = scope.get(LABEL) or self.labels.get(scope.get("endpoint")), scope.get(problems.CODE, "ok")
        route = route or getattr(scope.get("route"), "path_format", "none")
        self._metrics.count(route, scope["method"], status, code, seconds, ticket.waited if ticket else 0)
        if self._logs_requests and scope["path"] not in PROBES and _log.isEnabledFor(logging.INFO):
            facts = {"request_id": id, "tenant": ticket and ticket.tenant, "method": scope["method"], "route": route}
            outcome = {"status": status, "code": code, "seconds": round(seconds, 6)}
            _log.handle(
                _log.makeRecord(_log.name, logging.INFO, "", 0, "request", (), None, extra={"fields": facts | outcome})
            )
