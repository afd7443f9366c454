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
from tensord.spec.errors import InvalidArgumentError, NotFoundError, show
from tensord.spec.names import name_from_path
from tensord_service.api.codecs import media
from tensord_service.api.codecs.bodies import HEADED
from tensord_service.api.routes import resources
from tensord_service.api.routes.inference import models, replies
from tensord_service.api.routes.inference.requests import read_request
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.engine import pipeline
from tensord_service.engine.context import RequestContext
from tensord_service.engine.pipeline import DecodedRequest, Reply
from tensord_service.engine.runner import Outcome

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
        await scope[EXCHANGE].reply(Reply(resources.json_body(document), [resources.JSON], status))


class _Index:
    """Every model is ready, so the body, which may ask for only those, is not read."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await scope[EXCHANGE].reply(await scope[EXCHANGE].perform(_list_models))


class _Model:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        if not (match := _MODEL.fullmatch(resources.raw_path(scope))):
            raise HTTPException(404)
        name, action = name_from_path(resources.unquoted(match[1])), match[3]
        _require_version(name, None if match[2] is None else resources.unquoted(match[2]))
        if (action == b"infer") != (scope["method"] == "POST"):
            raise HTTPException(405, headers={"allow": "POST" if action == b"infer" else "GET, HEAD"})
        reply = _infer(exchange, name) if action == b"infer" else exchange.perform(partial(_describe, name, action))
        await exchange.reply(await reply)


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


def _list_models(context: RequestContext, body: memoryview) -> Reply:
    listed = [{"name": name, "version": "1", "state": "READY"} for name in models.names(context)]
    return resources.json_reply(context, listed)


def _describe(name: str, action: bytes | None, context: RequestContext, body: memoryview) -> Reply:
    described = (models.configuration if action == b"config" else models.metadata)(context, name)
    return resources.json_reply(context, {"name": name, "ready": True} if action == b"ready" else described)


async def _infer(exchange: Exchange, name: str) -> Reply:
    given = exchange.headers.get(b"inference-header-content-length")
    if given is not None and not (given.isascii() and given.isdecimal() and len(given) < 19):
        raise InvalidArgumentError(
            f"Inference-Header-Content-Length is {show(given)}; use the bytes of the body's JSON"
        )
    head = None if given is None else int(given)
    encoding = media.reply_encoding(exchange.headers.get(b"accept-encoding", ""))
    task = partial(pipeline.run, partial(_decode, name, head, encoding))
    return await exchange.perform(task, wire.JSON if head is None else HEADED, head=head or 0)


def _decode(name: str, head: int | None, encoding: str, context: RequestContext, body: memoryview) -> DecodedRequest:
    request = read_request(body, head)
    name = _intended_model(name, request.model_name)
    _require_version(name, request.model_version or None)
    if request.seconds:
        context.ticket.shorten_deadline(request.seconds)
        context.check()

    def encode(outcome: Outcome, effects: object) -> Reply:
        reply, headers = replies.encode_reply(context, name, request, outcome)
        if encoding and reply.size <= replies.MAX_COMPRESSED:
            reply = replies.compressed(context, reply, encoding)
            headers.append((b"content-encoding", encoding.encode()))
        return Reply(reply, [*headers, (b"vary", b"accept-encoding")])

    return DecodedRequest(models.program_for(context, name, request), encode, request.wants_only_text)
