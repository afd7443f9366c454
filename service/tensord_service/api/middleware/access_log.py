"""Record each finished request in the metrics and in the log."""

import logging

from starlette.types import Scope

from tensord_service.api import problems
from tensord_service.api.metrics import Metrics
from tensord_service.api.routes.catalog import PROBES
from tensord_service.api.routes.run import ROUTE_PATH
from tensord_service.scheduler.ticket import Ticket

_log = logging.getLogger("tensord")


class AccessLog:
    """Names a request by its route's pattern. The real path could hold a key, and would make too many labels."""

    route_paths: dict[object, str]  # the pattern of each plain ASGI route, by its endpoint

    def __init__(self, metrics: Metrics, *, writes_log: bool) -> None:
        self._metrics, self._writes_log = metrics, writes_log

    def record(self, scope: Scope, id: str, ticket: Ticket | None, status: int, seconds: float) -> None:
        route = scope.get(ROUTE_PATH) or self.route_paths.get(scope.get("endpoint"))
        route = route or getattr(scope.get("route"), "path_format", "none")
        method, code = scope["method"], scope.get(problems.CODE, "ok")
        self._metrics.count(route, method, status, code, seconds, ticket.waited if ticket else 0)

        if self._writes_log and scope["path"] not in PROBES and _log.isEnabledFor(logging.INFO):
            fields = {"request_id": id, "tenant": ticket and ticket.tenant, "method": method, "route": route}
            fields |= {"status": status, "code": code, "seconds": round(seconds, 6)}
            # Unlike `info`, this does not walk the stack to find the caller.
            _log.handle(_log.makeRecord(_log.name, logging.INFO, "", 0, "request", (), None, extra={"fields": fields}))
