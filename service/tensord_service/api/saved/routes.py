"""`/v1/programs`."""

import json
from functools import partial

from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tensord.spec.errors import InvalidArgumentError, show
from tensord.spec.names import checked_name
from tensord.spec.program import MAX_SAVED_BYTES
from tensord.spec.wire.raw import Body
from tensord_service.api import idempotency, named
from tensord_service.api.bodies import EXCHANGE, Exchange
from tensord_service.api.decoding import Call, read_options
from tensord_service.api.encoding import content_type
from tensord_service.api.named import Reply
from tensord_service.api.programs import parse_program, require_no_query
from tensord_service.api.running import serve_program
from tensord_service.api.saved.calling import called
from tensord_service.api.saved.signatures import signature_of
from tensord_service.api.versions import read_condition
from tensord_service.engine.context import RequestContext
from tensord_service.engine.transaction import Once
from tensord_service.state.storage.entries import Condition, Saved, representation_etag
from tensord_service.state.storage.store import Store


def routes() -> list[Route]:
    return [
        Route("/v1/programs", named.Listing("programs", Store.programs), methods=["GET"]),
        Route("/v1/programs/{name:text}", _Named(), methods=["GET", "PUT", "DELETE", "POST"]),
    ]


class _Named:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        context, method = exchange.context, scope["method"]
        name = checked_name(named.name_after("/v1/programs/", scope), "saved program")
        condition, key = read_condition(exchange.headers), exchange.headers.get(idempotency.HEADER)
        if method == "POST":
            return await serve_program(scope, exchange, partial(_decode, context, name, condition))
        options = read_options(scope["query_string"])
        if method in ("GET", "HEAD"):
            work = partial(_get, context, name, condition, **named.only(options, "source"))
            return await exchange.reply(*await context.perform(work))
        named.only(options)
        async with idempotency.turn(context, key):
            body = await exchange.receive(most=MAX_SAVED_BYTES) if method == "PUT" else memoryview(b"")
            change = partial(_put, exchange.format) if method == "PUT" else _delete
            reply = await exchange.perform(
                partial(change, context, name, condition, idempotency.once(key, scope, body)), body
            )
            del body
        return await exchange.reply(*reply)


def _decode(
    context: RequestContext, name: str, condition: Condition, query: bytes, media: str, body: memoryview
) -> Call:
    require_no_query(query)
    return Call(called(context, name, *(parse_program(media, body) if body else ({}, {})), condition), None)


def _get(context: RequestContext, name: str, condition: Condition, source: str = "false") -> Reply:
    if source not in ("true", "false"):
        raise InvalidArgumentError(f"source is {show(source)}; use true or false")
    while True:  # until the name holds still
        saved, signature = context.engine.store.program(context.owner, name)
        Condition(condition.match).require(name, saved, "program")
        etag = representation_etag(saved, "source") if source == "true" else saved.etag
        headers = named.version_headers(etag)
        if condition.is_cached(etag):
            return named.held(context, Body.of([])), headers, 304
        if source == "false":
            described = named.json_body(saved.describe() | json.loads(signature))
            return named.held(context, described), [*headers, named.JSON], 200
        context.reserve({context.engine.host: saved.size})
        if found := context.engine.store.source(context.owner, saved):
            return named.held(context, Body.of([found.body])), [*headers, content_type(found.media)], 200


def _put(
    media: str, context: RequestContext, name: str, condition: Condition, once: Once | None, body: memoryview
) -> Reply:
    if once and (record := once.earlier(context, may_be_stored=True)):
        described, is_new = record["answer"], False
    else:
        signature = json.dumps(signature_of(context, *parse_program(media, body)), separators=(",", ":"), default=str)
        saved = Saved.new(name, len(body), signature)
        described = saved.describe() | json.loads(signature)
        context.add_inputs(context.engine.host, 2 * len(body))  # our copy, and SQLite's
        context.reserve({})
        receipt = once.receipt(described) if once else None
        is_new = context.engine.store.save_program(
            context.owner, saved, signature, media, bytes(body), condition, receipt
        )
    headers = [named.JSON, (b"etag", described["etag"].encode())]
    return named.held(context, named.json_body(described)), headers, 201 if is_new else 200


def _delete(context: RequestContext, name: str, condition: Condition, once: Once | None, _: object) -> Reply:
    if not (once and once.earlier(context, may_be_stored=True)):
        context.engine.store.delete_program(context.owner, name, condition, once.receipt({}) if once else None)
    return Body.of([]), [], 204
