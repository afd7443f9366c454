"""The routes that describe the service: its ops, its modes, its devices and its health."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import BaseModel

from tensord.spec.ops import OPS, find_op
from tensord.spec.ops.definition import Op
from tensord_service.api.metrics import Metrics
from tensord_service.api.schemas import request_schema
from tensord_service.api.transport.exchange import EXCHANGE
from tensord_service.engine.context import RequestContext
from tensord_service.executors import Executor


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
        """The ops."""
        return OpList(ops=[OpSummary(**_summary(op)) for op in OPS.values()])

    @router.get("/v1/ops/{op}")
    async def describe_op(op: str) -> OpDetail:
        """One op's signature, and for each dispatch key that has a kernel, where that comes from."""
        found = find_op(op)
        entries = runner.dispatcher.table(found).entries
        return OpDetail(
            **_summary(found),
            doc=found.doc,
            arguments=request_schema(found)["properties"],
            outputs=list(found.outputs),
            example=dict(found.example),
            dispatch_table={key.name: str(entry) for key, entry in entries.items()},
        )

    @router.get("/v1/modes")
    async def list_modes() -> ModeList:
        """The modes, each with a JSON Schema for each of its settings."""
        return ModeList(
            modes=[
                ModeDetail(name=mode.name, doc=mode.doc, settings=request_schema(mode)["properties"])
                for mode in runner.modes
            ]
        )

    @router.get("/v1/devices")
    async def list_devices(request: Request) -> DeviceList:
        """The devices that work here or on a worker, with their memory in bytes; the workers; and the queue."""
        exchange, scheduler = request.scope[EXCHANGE], executor.scheduler
        described, workers = await exchange.perform(_describe_devices)
        devices = {entry["name"]: entry for entry in scheduler.accounts.add_usage(described, exchange.ticket.tenant)}
        for worker in workers:
            for own in worker["devices"]:
                devices.setdefault(own["name"], {**own}).setdefault("workers", []).append(worker["name"])
        running, waiting = scheduler.queue.counts
        queue = Queue(running=running, waiting=waiting, limit=scheduler.settings.max_queue)
        return DeviceList(devices=list(devices.values()), workers=workers, queue=queue)

    @router.get("/metrics", response_class=PlainTextResponse)
    async def read_metrics() -> PlainTextResponse:
        """For Prometheus."""
        return PlainTextResponse(metrics.text(), media_type="text/plain; version=0.0.4")

    @router.get("/healthz")
    async def health() -> Health:
        """The process is alive."""
        return Health(status="ok")

    @router.get("/readyz", responses={200: {"model": Health}, 503: {"model": Health}})
    async def readiness() -> JSONResponse:
        """The common kernels are compiled, the service is not stopping, and if it has a scheduler, a worker too."""
        if (now := status()) == "ready":
            return JSONResponse({"status": now})
        return JSONResponse({"status": now}, 503, {"Retry-After": "1"})

    return router
