"""`/v1/tensors`: named tensors. To write or read one is a program like any other."""

from functools import partial

from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, TensordError, show
from tensord.spec.names import checked_name
from tensord.spec.ops import OPS
from tensord.spec.program import Program, Ref, Step
from tensord.spec.wire import json_text, npy, safetensors
from tensord.spec.wire.raw import Body
from tensord_service.api import idempotency, media, named
from tensord_service.api.bodies import EXCHANGE, Exchange
from tensord_service.api.decoding import read_options, read_table
from tensord_service.api.encoding import content_type, encode_tensor
from tensord_service.api.indexes import read_index
from tensord_service.api.inputs import Inputs
from tensord_service.api.named import Reply
from tensord_service.api.table_headers import table_headers
from tensord_service.api.versions import read_condition
from tensord_service.engine import holdings, transaction
from tensord_service.engine.context import RequestContext
from tensord_service.engine.transaction import Once, Run
from tensord_service.state.storage.entries import Condition, representation_etag
from tensord_service.state.storage.store import Store


def routes() -> list[Route]:
    return [
        Route("/v1/tensors", named.Listing("tensors", Store.page), methods=["GET"]),
        Route("/v1/tensors/{name:text}", _Named(), methods=["GET", "PUT", "DELETE"]),
    ]


class _Named:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        context, name = exchange.context, checked_name(named.name_after("/v1/tensors/", scope))
        options = read_options(scope["query_string"])
        condition, key = read_condition(exchange.headers), exchange.headers.get(idempotency.HEADER)
        try:
            if scope["method"] in ("GET", "HEAD"):
                wanted = media.reply_format(exchange.headers.get(b"accept", ""))
                work = partial(_get, context, name, condition, wanted, **named.only(options, "index"))
                reply = await context.perform(work)
            else:
                async with idempotency.turn(context, key):
                    body = await exchange.receive() if scope["method"] == "PUT" else memoryview(b"")
                    change = partial(_put, exchange.format) if scope["method"] == "PUT" else _delete
                    work = partial(change, context, name, condition, options, idempotency.once(key, scope, body))
                    reply = await exchange.perform(work, body)
                    del body
        except TensordError as error:
            raise error.having(step=None, input=None) from None
        await exchange.reply(*reply)


def _get(context: RequestContext, name: str, condition: Condition, wanted: str, index: str | None = None) -> Reply:
    entry = holdings.entry_of(context, name)
    etag = representation_etag(entry, repr((wanted, index)))
    headers = named.version_headers(etag)
    Condition(condition.match).require(name, entry)
    # No body is ever sent under the version's own ETag, so a caller who gives it asks only whether that has changed.
    if condition.is_cached(etag, entry.etag):
        context.keep_only(0)
        return Body.of([]), headers, 304
    steps, op = [], OPS["getitem"]
    if index is not None:
        steps.append(Step(op, op.convert(op.complete({"x": "whole", "key": read_index(index)}), str), ["part"]))
    program = Program({"whole": Ref(name)}, steps, [last := "part" if steps else "whole"])
    run = Run(context, program, is_text=wanted in (wire.JSON, wire.CSV))
    body = encode_tensor(name, run.outcome.outputs[last], wanted)
    context.keep_only(run.reply_bytes)
    return body, [*headers, content_type(wanted)], 200


def _put(
    given: str,
    context: RequestContext,
    name: str,
    condition: Condition,
    options: dict[str, str],
    once: Once | None,
    body: memoryview,
) -> Reply:
    inputs, report = Inputs(), None
    if given == wire.SAFETENSORS:
        if len(tensors := safetensors.decode(body)[0]) != 1:
            raise MalformedDataError(f"a name holds one tensor, and the body has {len(tensors)}; see `tensord push`")
        inputs.add("x", *tensors.values())
    elif given == wire.CSV:
        if (dtype := options.get("dtype")) not in (None, "float64"):
            raise InvalidArgumentError(f"dtype is {show(dtype)}; a table can only be asked for as float64")
        table = read_table(body, options)
        options.pop("dtype", None)
        inputs.add("x", table.data if dtype is None else table.data.astype(dtype))
        report = table.report(None, {})
    else:
        inputs.add("x", npy.decode(body) if given == wire.NPY else json_text.parse(body))
    named.only(options)
    run = Run(context, Program(inputs.sources, [], [], store={"x": name}), once)
    run.commit(condition)
    context.keep_only(0)
    entry = run.answer["stored"]["x"]
    headers = [named.JSON, (b"etag", entry["etag"].encode())]
    if report is not None:
        entry = {**entry, "table": report}
        headers += table_headers(report, with_left_out=False)
    return named.json_body(entry), headers, 201 if run.has_created else 200


def _delete(
    context: RequestContext, name: str, condition: Condition, options: dict[str, str], once: Once | None, _: object
) -> Reply:
    named.only(options)
    transaction.delete(context, name, condition, once)
    return Body.of([]), [], 204
