"""The routes that run a program, as plain ASGI: FastAPI's handling would cost a small call more than its work."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.errors import NotFoundError, TensordError, name_subject
from tensord.spec.ops import OPS, find_op
from tensord.spec.wire.raw import Body
from tensord_service.api import idempotency, media, templates
from tensord_service.api.bodies import EXCHANGE, Exchange
from tensord_service.api.decoding import Call, decode_call
from tensord_service.api.encoding import check_format, encode_reply
from tensord_service.api.programs import blame_step
from tensord_service.api.table_ops import run_on_table
from tensord_service.engine.context import RequestContext
from tensord_service.engine.transaction import NOTHING, Once, Run

LABEL = "tensord.route"  # in an ASGI scope
_TIMING = b"decode;dur=%.3f, queue;dur=%.3f, compute;dur=%.3f, encode;dur=%.3f"
Reply = tuple[Body, list[tuple[bytes, bytes]]]
Decode = Callable[[bytes, str, memoryview], Call]  # takes the query, the body's format, and the body


class RunningRoute:
    """Serves `POST /v1/run`, and with an op in the path, `POST /v1/ops/{op}`."""

    def takes(self, scope: Scope) -> bool:
        """If so, it fills in the scope as the router would."""
        path = scope["path"]
        if scope["method"] != "POST":
            return False
        if path == "/v1/run":
            scope["path_params"], scope[LABEL] = {}, path
        elif path.startswith("/v1/ops/") and (name := path[8:]) in OPS:
            scope["path_params"], scope[LABEL] = {"op": name}, "/v1/ops/{op}"
        return LABEL in scope

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        if scope["path_params"]:
            op = find_op(scope["path_params"]["op"])
            try:
                reply = await _answer(scope, exchange, partial(decode_call, op), None)
            except TensordError as error:
                raise name_subject(error, op.name).having(step=None) from None
            await exchange.reply(*reply)  # the input's buffer can serve another request meanwhile
        else:
            await serve_program(scope, exchange, partial(_decode_run, exchange.context))


async def serve_program(scope: Scope, exchange: Exchange, decode: Decode) -> None:
    async with idempotency.turn(exchange.context, key := exchange.headers.get(idempotency.HEADER)):
        reply = await _answer(scope, exchange, decode, key)
    await exchange.reply(*reply)


def _decode_run(context: RequestContext, query: bytes, media: str, body: memoryview) -> Call:
    return Call(templates.decode_program(context, query, media, body), None)


async def _answer(scope: Scope, exchange: Exchange, decode: Decode, key: str | None) -> Reply:
    wanted = media.reply_format(exchange.headers.get(b"accept", ""))
    body = await exchange.receive()
    read, once = partial(decode, scope["query_string"], exchange.format), idempotency.once(key, scope, body)
    return await exchange.perform(partial(_work, exchange.context, read, wanted, once, perf_counter()), body)


def _work(
    context: RequestContext,
    decode: Callable[[memoryview], Call],
    wanted: str,
    once: Once | None,
    received: float,
    body: memoryview,
) -> Reply:
    started, waited = perf_counter(), context.waited
    is_text, record = wanted in (wire.JSON, wire.CSV), None
    try:
        call = decode(body)
    except NotFoundError:  # of a ref that the first try may have released
        if (record := once.earlier(context, may_be_stored=True) if once else None) is None:
            raise
        call = Call(NOTHING, None)
    check_format(call, wanted)
    decoded = perf_counter()
    try:
        if call.table is None:
            run, results = Run(context, call.program, once, is_text=is_text), None
        else:
            run, results = run_on_table(context, call.program, call.table, is_text=is_text)
        if record:
            run.repeat(record, None, is_text)
    except TensordError as error:
        raise blame_step(error, call.program) from None
    computed, waited = perf_counter(), context.waited - waited
    reply, headers = encode_reply(call, run.outcome, run.answer, wanted, results)
    run.commit()  # last, since all before it can still fail
    context.keep_only(run.reply_bytes)
    spans = (decoded - started, started - received + waited, computed - decoded - waited, perf_counter() - computed)
    timing = _TIMING % tuple([1000 * span for span in spans])
    if call.program.device != "cpu":
        timing += b", copy;dur=%.3f" % (1000 * run.outcome.copy_seconds)
    headers.append((b"server-timing", timing))
    return reply, headers
