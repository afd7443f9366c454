"""The routes that describe the service: its ops, its modes, its devices and its health."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import BaseModel

from tensord.spec.ops import OPS, find_op
from tensord.spec.ops.definition import Op
from tensord_service.api.metrics import Metrics
from tensord_service.api.routes.inference.routes import LIVE, READY
from tensord_service.api.schemas import request_schema
from tensord_service.api.transport.exchange import EXCHANGE
from tensord_service.engine.context import RequestContext
from tensord_service.executors import Executor

PROBES = frozenset(("/healthz", "/readyz", LIVE, READY))  # the health checks, which need no key and are not logged


class OpSummary(BaseModel):
    name: str
    signature: str
    summary: str


class OpList(BaseModel):
    ops: list[OpSummary]


class OpDetail(OpSummary):
    doc: str
    arguments: dict[str, Any]
    outputs: list[str]
    example: dict[str, Any]
    dispatch_table: dict[str, str]


class ModeDetail(BaseModel):
    name: str
    doc: str
    settings: dict[str, Any]


class ModeList(BaseModel):
    modes: list[ModeDetail]


class Queue(BaseModel):
    running: int
    waiting: int
    limit: int


class DeviceList(BaseModel):
    devices: list[dict[str, Any]]
    workers: list[dict[str, Any]]
    queue: Queue


class Health(BaseModel):
    status: str


def _summary(op: Op) -> dict[str, Any]:
    return {"name": op.name, "signature": op.plain_signature, "summary": op.doc.partition("\n")[0]}


def _describe_devices(context: RequestContext, body: memoryview) -> tuple[Any, list[dict[str, Any]]]:
    router = context.engine.router
    return context.engine.describe_devices(), router.describe(context.tenant) if router else []


def catalog_routes(executor: Executor, metrics: Metrics, status: Callable[[], str]) -> APIRouter:
    router, runner = APIRouter(tags=["service"]), executor.runner

    @router.get("/v1/ops")
    async def list_ops() -> OpList:
        """List the ops."""
        return OpList(ops=[OpSummary(**_summary(op)) for op in OPS.values()])

    @router.get("/v1/ops/{op}")
    async def describe_op(op: str) -> OpDetail:
        """Describe an op: its signature, an example, and which kernel serves it at each dispatch key."""
        definition = find_op(op)
        entries = runner.dispatcher.table(definition).entries
        return OpDetail(
            **_summary(definition),
            doc=definition.doc,
            arguments=request_schema(definition)["properties"],
            outputs=list(definition.outputs),
            example=dict(definition.example),
            dispatch_table={key.name: str(entry) for key, entry in entries.items()},
        )

    @router.get("/v1/modes")
    async def list_modes() -> ModeList:
        """List the modes, with a JSON Schema for each of their settings."""
        return ModeList(
            modes=[
                ModeDetail(name=mode.name, doc=mode.doc, settings=request_schema(mode)["properties"])
                for mode in runner.modes
            ]
        )

    @router.get("/v1/devices")
    async def list_devices(request: Request) -> DeviceList:
        """List the available devices with their memory in bytes, the Dask workers, and the state of the queue."""
        exchange, scheduler = request.scope[EXCHANGE], executor.scheduler
        local_devices, workers = await exchange.run_task(_describe_devices)
        devices = {
            entry["name"]: entry for entry in scheduler.accounts.add_usage(local_devices, exchange.ticket.tenant)
        }
        for worker in workers:
            for device in worker["devices"]:
                devices.setdefault(device["name"], {**device}).setdefault("workers", []).append(worker["name"])
        running, waiting = scheduler.queue.counts
        queue = Queue(running=running, waiting=waiting, limit=scheduler.settings.max_queue)
        return DeviceList(devices=list(devices.values()), workers=workers, queue=queue)

    @router.get("/metrics", response_class=PlainTextResponse)
    async def read_metrics() -> PlainTextResponse:
        """Return the service's metrics in Prometheus's text format."""
        return PlainTextResponse(metrics.text(), media_type="text/plain; version=0.0.4")

    @router.get("/healthz")
    async def health() -> Health:
        """Check that the process is alive."""
        return Health(status="ok")

    @router.get("/readyz", responses={200: {"model": Health}, 503: {"model": Health}})
    async def readiness() -> JSONResponse:
        """Check that the common kernels are compiled, the service is not stopping, and any cluster has a worker."""
        if (state := status()) == "ready":
            return JSONResponse({"status": state})
        return JSONResponse({"status": state}, 503, {"Retry-After": "1"})

    return router
