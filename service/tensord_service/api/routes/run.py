"""The routes that run a program. They are plain ASGI, since FastAPI's overhead exceeds a small call's work."""

import dataclasses
from collections.abc import Callable
from functools import partial

from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.errors import NotFoundError, TensordError, prefix_error
from tensord.spec.ops import OPS, find_op
from tensord.spec.program import Program
from tensord.spec.tables import overflow
from tensord_service.api.codecs import media, templates
from tensord_service.api.codecs.op_requests import OpCall, decode_call
from tensord_service.api.codecs.responses import check_format, encode_reply
from tensord_service.api.codecs.tables import table_budget
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.engine import pipeline, transaction
from tensord_service.engine.context import RequestContext
from tensord_service.engine.pipeline import DecodedRequest, Reply
from tensord_service.engine.runner import Outcome
from tensord_service.executors import cached_partial

ROUTE_PATH = "tensord.route"  # the ASGI scope's key for the pattern of the route that `RunRoute.match` found
_TABLE_COPIES = 3  # in an overflow check: the operand in another dtype, the first result, and the combined one
ReadProgram = Callable[[RequestContext, bytes, str, memoryview], Program]  # from the query, the format and the body


class RunRoute:
    """Serves `POST /v1/run`, and with an op in the path, `POST /v1/ops/{op}`."""

    def match(self, scope: Scope) -> bool:
        """Return whether this route serves a request. If it does, fill in the scope as the router would."""
        path = scope["path"]
        if scope["method"] != "POST":
            return False
        if path == "/v1/run":
            scope["path_params"], scope[ROUTE_PATH] = {}, path
        elif path.startswith("/v1/ops/") and (name := path[8:]) in OPS:
            scope["path_params"], scope[ROUTE_PATH] = {"op": name}, "/v1/ops/{op}"
        return ROUTE_PATH in scope

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        if not scope["path_params"]:
            return await serve_program(scope, exchange, templates.decode_program)
        name = find_op(scope["path_params"]["op"]).name
        try:
            reply_format, format = media.reply_format(exchange.headers.get(b"accept", "")), exchange.body_format()
            charset = exchange.table_charset() if format in wire.TABLES else None
            decode = cached_partial(_decode_op, name, scope["query_string"], format, charset, reply_format)
            reply = await exchange.run_task(cached_partial(pipeline.run, decode), format)
        except TensordError as error:
            raise prefix_error(error, name).with_fields(step=None) from None
        return await exchange.reply(reply)


async def serve_program(scope: Scope, exchange: Exchange, read: ReadProgram) -> None:
    """Run the program that `read` decodes from the request, and send the reply."""
    reply_format, format = media.reply_format(exchange.headers.get(b"accept", "")), exchange.body_format()
    decode = cached_partial(_decode_program, read, scope["query_string"], format, reply_format)
    await exchange.reply(await exchange.run_task(cached_partial(pipeline.run, decode), format, idempotent=True))


def _decode_program(
    read: ReadProgram, query: bytes, format: str, reply_format: str, context: RequestContext, body: memoryview
) -> DecodedRequest:
    try:
        program = read(context, query, format, body)
    except NotFoundError:  # if this request is a repeat, its first attempt may have released the ref
        if transaction.earlier_record(context) is None:
            raise
        program = transaction.RETRY_PLACEHOLDER
    return _with_encoder(context, OpCall(program, None), reply_format)


def _decode_op(
    name: str,
    query: bytes,
    format: str,
    charset: str | None,
    reply_format: str,
    context: RequestContext,
    body: memoryview,
) -> DecodedRequest:
    call = decode_call(OPS[name], query, format, charset, body, table_budget(context))
    decoded = _with_encoder(context, call, reply_format)
    return _with_overflow_check(context, call, decoded, reply_format) if call.table else decoded


def _with_encoder(context: RequestContext, call: OpCall, reply_format: str) -> DecodedRequest:
    check_format(call, reply_format)
    # The writer of a table reserves its own memory.
    return DecodedRequest(call.program, partial(encode_reply, context, call, reply_format), reply_format == wire.JSON)


def _with_overflow_check(
    context: RequestContext, call: OpCall, decoded: DecodedRequest, reply_format: str
) -> DecodedRequest:
    """Extend a call on a table so that, if its integers could overflow, it runs a second time in another dtype."""
    program, table, [step] = call.program, call.table, call.program.steps
    assert table is not None
    operand = overflow.second_run_input(table, step.op.name, step.args)  # now, since a kernel may write over the table
    if operand is not None:
        context.add_overhead(context.engine.host, _TABLE_COPIES * operand.nbytes)

    def encode(outcome: Outcome, effects: object) -> Reply:
        results = overflow.TableResults(outcome.outputs)
        if operand is not None:
            inputs = {**program.inputs, step.args[step.op.tensor_parameters[0]]: operand}
            second = pipeline.execute(context, dataclasses.replace(program, inputs=inputs, modes=()), decoded.is_text)
            results = overflow.reconcile(table, step.op.name, step.args, outcome.outputs, second.outputs)
        return encode_reply(context, call, reply_format, outcome, {}, results)

    return decoded._replace(encode=encode)
