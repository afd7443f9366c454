"""Put the application together."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import ASGIApp

from tensord_service.api import console, openapi, problems, tensors
from tensord_service.api.catalog import catalog_routes
from tensord_service.api.explaining import ExplainingRoute
from tensord_service.api.gate import Gate
from tensord_service.api.inference import routes as inference
from tensord_service.api.metrics import Metrics
from tensord_service.api.renewing import RenewingRoute
from tensord_service.api.running import RunningRoute
from tensord_service.api.saved import routes as saved
from tensord_service.engine.core import Engine
from tensord_service.engine.warm_up import common_programs
from tensord_service.engine.workers import Workers
from tensord_service.settings import Settings

_log = logging.getLogger("tensord")
_TICK_SECONDS = 0.25


class Application(FastAPI):
    gate: Gate
    engine: Engine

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
    engine, ready = Engine(settings), asyncio.Event()
    metrics, own = Metrics(engine), Workers(1)  # so that no limit of the operator's fails the warm-up
    gate = Gate(engine, metrics, logs_requests=not is_embedded)

    async def compile_common_kernels() -> None:
        try:
            for program in () if is_embedded else common_programs():
                await own.run(partial(engine.runner.run, program))
        except Exception:
            _log.exception("A common kernel failed, so the service will not report ready")
        else:
            ready.set()

    async def tidy() -> None:
        for tick in itertools.count():
            await asyncio.sleep(_TICK_SECONDS)
            engine.admission.advance()
            if tick % min(settings.lease_seconds, 20) == 0:
                try:
                    await asyncio.to_thread(engine.tidy)
                except Exception:
                    _log.exception("Tidying failed")

    def status() -> str:
        if gate.is_draining or not ready.is_set():
            return "stopping" if gate.is_draining else "compiling"
        return engine.router.link.status if engine.router else "ready"

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(task) for task in (compile_common_kernels(), tidy())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            own.close()
            engine.close()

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
    app.gate, app.engine = gate, engine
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
    app.include_router(catalog_routes(engine, metrics, status))
    app.router.routes += console.routes()
    problems.install(app)
    return app
