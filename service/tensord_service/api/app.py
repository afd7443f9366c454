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
from tensord_service.api.op_route import OpRoute
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.cuda.backend import CudaBackend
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
    runner = Runner([CpuBackend(pool, settings.threads), CudaBackend(pool)])
    ready = asyncio.Event()

    async def compile_common_kernels() -> None:
        try:
            for program in common_programs() if warm_up else ():
                await workers.run(partial(runner.run, program), may_be_tiny=False)
        except Exception:
            _log.exception("A common kernel failed, so the service will not report ready")
        else:
            ready.set()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        compiling = asyncio.create_task(compile_common_kernels())
        try:
            yield
        finally:
            compiling.cancel()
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
    app.router.routes.insert(0, Route("/v1/ops/{op}", OpRoute(settings, pool, runner, workers), methods=["POST"]))
    app.include_router(catalog_routes(runner, ready.is_set))
    problems.install(app)
    return app
