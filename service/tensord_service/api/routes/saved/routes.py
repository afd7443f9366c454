"""The routes of saved programs, under `/v1/programs`."""

import json
from functools import partial

from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tensord.spec.names import validate_name
from tensord.spec.program import MAX_SAVED_BYTES, Program
from tensord.spec.wire.raw import Body
from tensord_service.api.codecs.preconditions import read_condition
from tensord_service.api.codecs.programs import parse_program, require_no_query
from tensord_service.api.codecs.queries import pop_flag, read_query, require_known_options
from tensord_service.api.codecs.responses import content_type, json_reply
from tensord_service.api.routes import resources
from tensord_service.api.routes.run import serve_program
from tensord_service.api.routes.saved.calls import decode_saved_call
from tensord_service.api.routes.saved.signatures import signature_of
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.engine.context import RequestContext
from tensord_service.engine.disk_space import write_with_room
from tensord_service.engine.pipeline import Reply
from tensord_service.engine.transaction import earlier_record, new_record
from tensord_service.state.storage.conditions import Condition, representation_etag
from tensord_service.state.storage.entries import SavedProgram
from tensord_service.state.storage.store import Store


def routes() -> list[Route]:
    return [
        Route("/v1/programs", resources.Listing("programs", Store.programs), methods=["GET"]),
        Route("/v1/programs/{name:text}", _ProgramRoute(), methods=["GET", "PUT", "DELETE", "POST"]),
    ]


class _ProgramRoute:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        name = validate_name(resources.name_after("/v1/programs/", scope), "saved program")
        method, condition = scope["method"], read_condition(exchange.headers)
        if method == "POST":
            return await serve_program(scope, exchange, partial(_read_call, name, condition))

        options = read_query(scope["query_string"])
        if method in ("GET", "HEAD"):
            require_known_options(options, "source")
            task = partial(_get, name, condition, bool(pop_flag(options, "source")))
            return await exchange.reply(await exchange.run_task(task))

        require_known_options(options)
        if method == "PUT":
            task = partial(_put, format := exchange.body_format(), name, condition)
            reply = await exchange.run_task(task, format, idempotent=True, max_size=MAX_SAVED_BYTES)
        else:
            reply = await exchange.run_task(partial(_delete, name, condition), idempotent=True)
        return await exchange.reply(reply)


def _read_call(
    name: str, condition: Condition, context: RequestContext, query: bytes, media: str, body: memoryview
) -> Program:
    require_no_query(query)
    arrays, document = parse_program(media, body) if body else ({}, {})
    return decode_saved_call(context, name, arrays, document, condition)


def _get(name: str, condition: Condition, with_source: bool, context: RequestContext, body: memoryview) -> Reply:
    while True:  # start again if the program is overwritten meanwhile
        saved, signature = context.engine.store.program(context.tenant, name)
        Condition(condition.match).require(name, saved, "program")
        etag = representation_etag(saved, "source") if with_source else saved.etag
        headers = resources.version_headers(etag)
        if condition.is_cached(etag):
            return Reply(Body.from_chunks([]), headers, 304)
        if not with_source:
            return json_reply(context, saved.describe() | json.loads(signature), *headers)
        context.reserve({context.engine.host: saved.size})
        if source := context.engine.store.source(context.tenant, saved):
            return Reply(Body.from_chunks([source.body]), [*headers, content_type(source.media)])


def _put(media: str, name: str, condition: Condition, context: RequestContext, body: memoryview) -> Reply:
    if earlier := earlier_record(context):
        description, is_new = earlier["answer"], False
    else:
        signature = json.dumps(signature_of(context, *parse_program(media, body)), separators=(",", ":"), default=str)
        saved = SavedProgram.new(name, len(body), signature)
        description = saved.describe() | json.loads(signature)
        context.reserve_overhead(2 * len(body))  # our copy, and SQLite's
        store, record = context.engine.store, new_record(context, description)
        save = partial(store.save_program, context.tenant, saved, signature, media, bytes(body), condition, record)
        is_new = write_with_room(context, save)
    return json_reply(context, description, (b"etag", description["etag"].encode()), status=201 if is_new else 200)


def _delete(name: str, condition: Condition, context: RequestContext, body: memoryview) -> Reply:
    if not earlier_record(context):
        context.engine.store.delete_program(context.tenant, name, condition, new_record(context, {}))
    return Reply(Body.from_chunks([]), [], 204)
