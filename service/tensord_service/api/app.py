"""Put the application together."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import ASGIApp

from tensord_service.api import console, openapi, problems
from tensord_service.api.metrics import Metrics
from tensord_service.api.middleware.authentication import Gate
from tensord_service.api.routes import tensors
from tensord_service.api.routes.catalog import catalog_routes
from tensord_service.api.routes.explain import ExplainingRoute
from tensord_service.api.routes.inference import routes as inference
from tensord_service.api.routes.leases import RenewingRoute
from tensord_service.api.routes.run import RunningRoute
from tensord_service.api.routes.saved import routes as saved
from tensord_service.executors import TICK_SECONDS, Executor
from tensord_service.executors.factory import create_executor
from tensord_service.settings import Settings

_log = logging.getLogger("tensord")


class Application(FastAPI):
    gate: Gate
    executor: Executor

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        if "Tensor" not in document["components"]["schemas"]:
            openapi.complete(document)
        return document

    def build_middleware_stack(self) -> ASGIApp:
        self.gate.app = super().build_middleware_stack()
        self.gate.labels = {route.endpoint: route.path_format for route in self.routes if isinstance(route, Route)}
        return self.gate


def create_app(settings: Settings, *, is_embedded: bool = False) -> Application:
    """It holds the data directory from now until the end of its lifespan."""
    executor = create_executor(settings, is_embedded=is_embedded)
    metrics = Metrics(executor)
    gate = Gate(executor, metrics, logs_requests=not is_embedded)

    async def tick() -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            try:
                executor.tick()
                executor.scheduler.queue.advance()
            except Exception:
                _log.exception("Looking after the executor failed")

    def status() -> str:
        return "stopping" if gate.is_draining else executor.status()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        executor.start()
        ticking = asyncio.create_task(tick())
        try:
            yield
        finally:
            ticking.cancel()
            executor.close()

    app = Application(
        title="tensord",
        summary="Runs tensor programs that are sent as data.",
        version=version("tensord"),
        lifespan=lifespan,
        docs_url=None,  # FastAPI's own page loads its scripts from another host
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # FastAPI would look for it on each request
    )
    app.gate, app.executor = gate, executor
    # First, since the router tries each route in turn.
    app.router.routes[:0] = [
        Route("/v1/ops/{op}", RunningRoute(), methods=["POST"]),
        Route("/v1/run", RunningRoute(), methods=["POST"]),
        Route("/v1/explain", ExplainingRoute(), methods=["POST"]),
        Route("/v1/leases", RenewingRoute(), methods=["POST"]),
        *inference.routes(status),
        *saved.routes(),
        *tensors.routes(),
    ]
    app.include_router(catalog_routes(executor, metrics, status))
    app.router.routes += console.routes()
    problems.install(app)
    return app
