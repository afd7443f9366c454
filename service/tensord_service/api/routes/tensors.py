"""The routes of named tensors, under `/v1/tensors`. Reading or writing one runs a program like any other."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, TensordError
from tensord.spec.names import validate_name
from tensord.spec.ops import OPS
from tensord.spec.program import Program, Ref, Step
from tensord.spec.wire import json_text, npy, safetensors
from tensord.spec.wire.raw import Body
from tensord_service.api.codecs import media
from tensord_service.api.codecs.indexes import read_index
from tensord_service.api.codecs.inputs import Inputs
from tensord_service.api.codecs.preconditions import read_condition
from tensord_service.api.codecs.queries import read_query, require_known_options
from tensord_service.api.codecs.responses import JSON_CONTENT_TYPE, content_type, encode_tensor, json_body
from tensord_service.api.codecs.tables import read_table, table_budget, table_headers
from tensord_service.api.routes import resources
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.engine import pipeline, tensor_registry
from tensord_service.engine.context import RequestContext
from tensord_service.engine.pipeline import DecodedRequest, Reply
from tensord_service.engine.runner import Outcome
from tensord_service.engine.transaction import earlier_record, new_record
from tensord_service.state.storage.entries import Condition, representation_etag
from tensord_service.state.storage.store import Store


def routes() -> list[Route]:
    return [
        Route("/v1/tensors", resources.Listing("tensors", Store.page), methods=["GET"]),
        Route("/v1/tensors/{name:text}", _TensorRoute(), methods=["GET", "PUT", "DELETE"]),
    ]


class _TensorRoute:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        name, condition = validate_name(resources.name_after("/v1/tensors/", scope)), read_condition(exchange.headers)
        options = read_query(scope["query_string"])
        if scope["method"] in ("PUT", "POST") and (charset := exchange.table_charset()):
            options.setdefault("encoding", charset)
        try:
            if scope["method"] == "PUT":
                decode = partial(_decode_put, format := exchange.body_format(), name, condition, options)
                reply = await exchange.run_task(partial(pipeline.run, decode), format, idempotent=True)
            elif scope["method"] == "DELETE":
                require_known_options(options)
                reply = await exchange.run_task(partial(_delete, name, condition), idempotent=True)
            else:
                reply_format = media.reply_format(exchange.headers.get(b"accept", ""))
                require_known_options(options, "index")
                decode = partial(_decode_get, name, condition, reply_format, options.get("index"))
                reply = await exchange.run_task(partial(pipeline.run, decode))
        except TensordError as error:
            raise error.with_fields(step=None, input=None) from None
        await exchange.reply(reply)


def _decode_get(
    name: str, condition: Condition, reply_format: str, index: str | None, context: RequestContext, body: memoryview
) -> DecodedRequest:
    entry = tensor_registry.entry_of(context, name)
    etag = representation_etag(entry, repr((reply_format, index)))
    headers = resources.version_headers(etag)
    Condition(condition.match).require(name, entry)
    # No body is ever sent under the version's own ETag, so a caller who gives it asks only whether that has changed.
    if condition.is_cached(etag, entry.etag):
        return DecodedRequest(Program({}, [], []), lambda *_: Reply(Body.from_chunks([]), headers, 304), False)

    def encode(outcome: Outcome, effects: object) -> Reply:
        [array] = outcome.outputs.values()
        return Reply(encode_tensor(context, name, array, reply_format), [*headers, content_type(reply_format)])

    steps, op = [], OPS["getitem"]
    if index is not None:
        steps.append(Step(op, op.convert(op.complete({"x": "whole", "key": read_index(index)}), str), ["part"]))
    program = Program({"whole": Ref(name)}, steps, ["part" if steps else "whole"])
    return DecodedRequest(program, encode, reply_format == wire.JSON)


def _decode_put(
    format: str, name: str, condition: Condition, options: dict[str, str], context: RequestContext, body: memoryview
) -> DecodedRequest:
    inputs, report, options = Inputs(), None, dict(options)
    if format == wire.SAFETENSORS:
        if len(tensors := safetensors.decode(body)[0]) != 1:
            raise MalformedDataError(f"a name holds one tensor, and the body has {len(tensors)}; see `tensord push`")
        inputs.add("x", *tensors.values())
    elif format in wire.TABLES:
        if "by" in options:
            raise InvalidArgumentError("a stored tensor has no groups; leave out by")
        table = read_table(body, format, options, table_budget(context))
        inputs.add("x", table.data)
        report = table.report(None, {})
    else:
        inputs.add("x", npy.decode(body) if format == wire.NPY else json_text.parse(body))
    require_known_options(options)

    def encode(outcome: Outcome, effects: Mapping[str, Any]) -> Reply:
        entry = effects["stored"]["x"]
        headers = [JSON_CONTENT_TYPE, (b"etag", entry["etag"].encode())]
        if report is not None:
            entry = {**entry, "table": report}
            headers += table_headers(report, with_left_out=False)
        return Reply(json_body(entry), headers, 201)

    return DecodedRequest(Program(inputs.sources, [], [], store={"x": name}), encode, False, condition)


def _delete(name: str, condition: Condition, context: RequestContext, body: memoryview) -> Reply:
    if not earlier_record(context):
        context.engine.unload(context.engine.store.delete(context.tenant, name, condition, new_record(context, {})))
    return Reply(Body.from_chunks([]), [], 204)
