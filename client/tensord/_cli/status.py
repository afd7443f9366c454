"""`tensord status`."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any
from urllib.parse import urlencode

import typer

from tensord._cli import terminal
from tensord._cli.options import AsJson, Url
from tensord._client.service import Service, connect
from tensord._display.blocks import Block, Facts, Sheet, byte_size, counted
from tensord._http import calls
from tensord.spec.errors import NotFoundError, ServiceError, TensordError

_PAGE = 10_000
_FIELDS = ("version", "devices", "workers", "queue", "tensors")
_MEMORY = ("used", "limit", "yours", "quota", "live", "peak")
_ABOUT = {"model": "", "platform": "platform ", "package": "from "}
_REASONS = {
    "compiling": "it is compiling its kernels; if that does not end, see its log",
    "stopping": "it is stopping",
    "no scheduler": "it cannot reach its scheduler",
    "no worker": "it has no worker; start one with `tensord worker`",
}


def status(
    url: Url = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for an answer.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Show whether a service is ready, and how full."""
    with connect(url, timeout=timeout, retries=0) as service:
        found = {"url": _without_password(service.url), "ready": False, "status": None, **dict.fromkeys(_FIELDS)}
        blocks, error = _survey(service, found)
    if as_json:
        terminal.print_json({**found, "error": error and {"code": error.code, "detail": error.detail}})
    elif blocks:
        terminal.print_blocks(blocks)
    if error is not None:
        raise error


def _without_password(url: str) -> str:
    return re.sub(r"^(\w+://)?[^/]*@", r"\1", url)


def _survey(service: Service, found: dict[str, Any]) -> tuple[list[Block], TensordError | None]:
    """It fills in `found` as far as it gets, since a service that wants a key still tells its state and version."""
    failure = None
    try:
        try:
            _ask(service, found)
        except TensordError as error:
            failure = error
        blocks = _blocks(found) if found["status"] else []
    except (LookupError, TypeError, AttributeError, ValueError):
        found.update(dict.fromkeys(("status", *_FIELDS)), ready=False)
        return [], ServiceError(f"the reply from {found['url']} is not tensord's; check the URL")
    if failure is None and not found["ready"]:
        failure = ServiceError(f"the service is not ready: {_REASONS.get(found['status'], found['status'])}")
        failure.code = "not_ready"
    return blocks, failure


def _ask(service: Service, found: dict[str, Any]) -> None:
    def get(target: str) -> dict[str, Any]:
        return service._connection.send_json(target)

    health = service._connection.send(calls.json_request("/readyz"))
    is_unready = health.status == 503 and health.headers.get(b"content-type") == b"application/json"
    state = calls.decode_json(health._replace(status=200) if is_unready else health)["status"]
    found.update(ready=state == "ready", status=str(state))
    with contextlib.suppress(ServiceError, NotFoundError):  # a proxy may hide the API reference
        found["version"] = str(get("/openapi.json")["info"]["version"])
    load = get("/v1/devices")
    found.update({name: load[name] for name in ("devices", "workers", "queue")})
    found["tensors"] = _stored(get)


def _stored(get: Callable[[str], dict[str, Any]]) -> dict[str, int]:
    count, query = 0, {"limit": _PAGE}
    while True:
        page = get(f"/v1/tensors?{urlencode(query)}")
        count += len(page["tensors"])
        if page["next"] is None:
            return {"count": count, "bytes": page["bytes"], "quota": page["quota"]}
        query["after"] = page["next"]


def _blocks(found: Mapping[str, Any]) -> list[Block]:
    facts = [("service", found["url"]), ("status", found["status"])]
    if found["version"]:
        facts.append(("version", found["version"]))
    if queue := found["queue"]:
        facts.append(("queue", f"{queue['running']} running, {queue['waiting']} waiting (limit {queue['limit']})"))
    if stored := found["tensors"]:
        room = f"{byte_size(stored['bytes'])} of {byte_size(stored['quota'])}"
        facts.append(("stored", f"{counted(stored['count'], 'tensor')}, {room}"))
    devices = Sheet.of(("device", *_MEMORY, "about"), list(map(_device, found["devices"] or ())), _MEMORY)
    numeric = ("running", "threads", "memory", "disk")
    workers = Sheet.of(("worker", *numeric, "devices", "state"), list(map(_worker, found["workers"] or ())), numeric)
    return [Facts(facts), devices, workers]


def _device(device: Mapping[str, Any]) -> dict[str, str]:
    """A worker that did not answer in time gives only the name."""
    memory = device.get("memory", {})
    about = [f"{words}{device[field]}" for field, words in _ABOUT.items() if field in device]
    about += [counted(device["threads"], "thread")] if "threads" in device else []
    about += [f"on {counted(len(device['workers']), 'worker')}"] if device.get("workers") else []
    figures = {name: byte_size(memory[name]) for name in _MEMORY if memory.get(name) is not None}
    return {"device": str(device["name"]), **figures, "about": ", ".join(about)}


def _worker(worker: Mapping[str, Any]) -> dict[str, str]:
    return {
        "worker": str(worker["name"]),
        **{name: str(worker[name]) for name in ("running", "threads")},
        **{name: byte_size(worker[name]) for name in ("memory", "disk")},
        "devices": ", ".join(device["name"] for device in worker["devices"]),
        "state": "leaving" if worker.get("leaving") else "",
    }
