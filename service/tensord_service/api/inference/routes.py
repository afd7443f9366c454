"""`/v2`."""

import posixpath
import re
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.errors import InvalidArgumentError, NotFoundError, TensordError, show
from tensord.spec.names import name_from_path
from tensord_service.api import media, named
from tensord_service.api.bodies import EXCHANGE, HEADED, Exchange
from tensord_service.api.inference import models, replies
from tensord_service.api.inference.requests import read_request
from tensord_service.api.named import Reply
from tensord_service.api.programs import blame_step
from tensord_service.engine.context import RequestContext
from tensord_service.engine.transaction import Run

LIVE, READY = "/v2/health/live", "/v2/health/ready"
# A name's own slashes come unquoted from Triton's clients. Where that is ambiguous, a caller can quote them.
_MODEL = re.compile(rb"(?s).*?/v2/models/(.+?)(?:/versions/([^/]*))?(?:/(ready|config|infer))?")


def routes(status: Callable[[], str]) -> list[Route]:
    server = {
        "name": "tensord",
        "version": version("tensord"),
        "extensions": ["binary_tensor_data", "model_configuration", "parameters"],
    }
    return [
        Route("/v2/models/{path:text}", _Model(), methods=["GET", "POST"]),
        Route("/v2/repository/index", _Index(), methods=["POST"]),
        Route("/v2", _Fact(lambda: (server, 200)), methods=["GET"]),
        Route(LIVE, _Fact(lambda: ({"live": True}, 200)), methods=["GET"]),
        # The protocol has a 4xx for false.
        Route(
            READY,
            _Fact(
                lambda: (
                    ({"ready": True}, 200) if (now := status()) == "ready" else ({"ready": False, "error": now}, 400)
                )
            ),
            methods=["GET"],
        ),
    ]


class _Fact:
    def __init__(self, answer: Callable[[], tuple[dict[str, Any], int]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        document, status = self._answer()
        await scope[EXCHANGE].reply(named.json_body(document), [named.JSON], status)


class _Index:
    """Every model is ready, so the body, which may ask for only those, is not read."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _describe(
            scope[EXCHANGE],
            lambda context: [{"name": own, "version": "1", "state": "READY"} for own in models.names(context)],
        )


class _Model:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        if not (match := _MODEL.fullmatch(named.raw_path(scope))):
            raise HTTPException(404)
        name, action = name_from_path(named.unquoted(match[1])), match[3]
        _require_version(name, None if match[2] is None else named.unquoted(match[2]))
        if (action == b"infer") != (scope["method"] == "POST"):
            raise HTTPException(405, headers={"allow": "POST" if action == b"infer" else "GET, HEAD"})
        if action == b"infer":
            await exchange.reply(*await _infer(exchange, name))
        elif action == b"ready":
            await _describe(exchange, lambda context: {"name": models.metadata(context, name)["name"], "ready": True})
        else:
            await _describe(exchange, partial(models.configuration if action else models.metadata, name=name))


def _require_version(name: str, version: str | None) -> None:
    if version not in (None, "1"):
        raise NotFoundError(f"the model {show(name)} has no version {show(version)}; each has only 1")


def _intended_model(in_path: str, in_body: str | None) -> str:
    """The path names the model, as on KServe's own server, unless it is what normalising the body's name gives.

    KServe's client does not quote a name, so it sends `x/../y` to the path of `y`, and a proxy may merge slashes.
    """
    if in_body and posixpath.normpath(f"./{in_body}") == posixpath.normpath(f"./{in_path}"):
        return in_body
    return in_path


async def _describe(exchange: Exchange, describe: Callable[[RequestContext], Any]) -> None:
    context = exchange.context
    body = await context.perform(lambda: named.held(context, named.json_body(describe(context))))
    await exchange.reply(body, [named.JSON])


async def _infer(exchange: Exchange, name: str) -> Reply:
    given = exchange.headers.get(b"inference-header-content-length")
    if given is not None and not (given.isascii() and given.isdecimal() and len(given) < 19):
        raise InvalidArgumentError(
            f"Inference-Header-Content-Length is {show(given)}; use the bytes of the body's JSON"
        )
    head = None if given is None else int(given)
    body = await exchange.receive(given=wire.JSON if head is None else HEADED, head=head or 0)
    encoding = media.reply_encoding(exchange.headers.get(b"accept-encoding", ""))
    return await exchange.perform(partial(_work, exchange.context, name, head, encoding), body)


def _work(context: RequestContext, name: str, head: int | None, encoding: str, body: memoryview) -> Reply:
    request = read_request(body, head)
    name = _intended_model(name, request.model_name)
    _require_version(name, request.model_version or None)
    if request.seconds:
        context.shorten(request.seconds)
    program = models.program_for(context, name, request)
    try:
        run = Run(context, program, is_text=request.wants_only_text)
    except TensordError as error:
        raise blame_step(error, program) from None
    reply, headers = replies.encode_reply(context, name, request, run.outcome)
    held = max(run.reply_bytes, reply.size * (not all(request.outputs.values())))
    if encoding and reply.size <= replies.MAX_COMPRESSED:
        reply = replies.compressed(context, reply, encoding)
        headers, held = [*headers, (b"content-encoding", encoding.encode())], reply.size
    context.keep_only(held)
    return reply, [*headers, (b"vary", b"accept-encoding")], 200
