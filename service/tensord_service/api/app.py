"""Put the application together."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from starlette.routing import Route

from tensord.spec.buffers import BufferPool
from tensord_service.api import openapi, problems
from tensord_service.api.catalog import catalog_routes
from tensord_service.api.explaining import ExplainingRoute
from tensord_service.api.renewing import RenewingRoute
from tensord_service.api.running import RunningRoute
from tensord_service.backends import installed
from tensord_service.runtime.runner import Runner
from tensord_service.runtime.warm_up import common_programs
from tensord_service.runtime.workers import Workers
from tensord_service.settings import Settings

_log = logging.getLogger("tensord")


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        if "Tensor" not in document["components"]["schemas"]:
            openapi.add_ops(document)
        return document


def create_app(settings: Settings, *, warm_up: bool = True) -> FastAPI:
    pool, workers = BufferPool(settings.pool_size), Workers()
    runner = Runner(installed.backends(pool, settings.threads), settings.lease_seconds)
    runner.modes.load_plug_ins()
    ready = asyncio.Event()

    async def compile_common_kernels() -> None:
        try:
            for program in common_programs() if warm_up else ():
                await workers.run(partial(runner.run, program), may_be_tiny=False)
        except Exception:
            _log.exception("A common kernel failed, so the service will not report ready")
        else:
            ready.set()

    async def sweep_leases() -> None:
        while True:
            await asyncio.sleep(min(settings.lease_seconds / 4, 5))
            await asyncio.to_thread(runner.leases.sweep)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(task) for task in (compile_common_kernels(), sweep_leases())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            workers.close()
            runner.close()
            pool.close()

    app = _Application(
        title="tensord",
        summary="Runs tensor programs that are sent as data.",
        version=version("tensord"),
        lifespan=lifespan,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # FastAPI would look for it on each request
    )
    # First, since the router tries each route in turn.
    running = RunningRoute(settings, pool, runner, workers)
    app.router.routes[:0] = [
        Route("/v1/ops/{op}", running, methods=["POST"]),
        Route("/v1/run", running, methods=["POST"]),
        Route("/v1/explain", ExplainingRoute(settings, pool, runner, workers), methods=["POST"]),
        Route("/v1/leases", RenewingRoute(pool, runner.leases, workers), methods=["POST"]),
    ]
    app.include_router(catalog_routes(runner, ready.is_set))
    problems.install(app)
    return app
