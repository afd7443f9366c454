"""The routes that run a program, as plain ASGI: FastAPI's handling would cost a small call more than its work."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.buffers import BufferPool
from tensord.spec.errors import TensordError, name_subject
from tensord.spec.ops import find_op
from tensord.spec.wire.raw import Body
from tensord_service.api import bodies, media
from tensord_service.api.decoding import Call, decode_call
from tensord_service.api.encoding import check_format, encode_reply
from tensord_service.api.programs import blame_step, decode_program
from tensord_service.runtime.runner import Runner
from tensord_service.runtime.workers import Workers
from tensord_service.settings import Settings

_INLINE_BYTES = {wire.JSON: 4 << 10, wire.SAFETENSORS: 32 << 10, wire.NPY: 32 << 10, wire.CSV: -1}
_TIMING = b"decode;dur=%.3f, queue;dur=%.3f, compute;dur=%.3f, encode;dur=%.3f"


class RunningRoute:
    """Serves `POST /v1/run`, and with an op in the path, `POST /v1/ops/{op}`."""

    def __init__(self, settings: Settings, pool: BufferPool, runner: Runner, workers: Workers) -> None:
        self._pool, self._runner, self._workers = pool, runner, workers
        self._limits, self._decode_program = bodies.limits(settings), partial(decode_program, runner.leases.get)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        op = find_op(scope["path_params"]["op"]) if scope["path_params"] else None
        exchange = bodies.Exchange(scope, receive, send)
        headers = exchange.headers
        try:
            given = media.body_format(headers.get(b"content-type", ""), headers.get(b"content-encoding", ""))
            wanted = media.reply_format(headers.get(b"accept", ""))
            body = await exchange.receive(self._limits[given], self._pool)
            read = partial(decode_call, op) if op else self._decode_program
            decode = partial(read, scope["query_string"], given, body)
            work = partial(self._work, decode, wanted, perf_counter())
            reply, reply_headers = await self._workers.run(work, may_be_tiny=len(body) <= _INLINE_BYTES[given])
        except TensordError as error:
            # The frames of a failed program hold its tensors, and would until the garbage collector came by.
            error.__traceback__ = error.__context__ = None
            raise (name_subject(error, op.name).having(step=None) if op else error) from None
        del body, decode, work  # the input's buffer can serve another request while this reply goes out
        await exchange.reply(reply, reply_headers)

    def _work(self, decode: Callable[[], Call], wanted: str, received: float) -> tuple[Body, list[tuple[bytes, bytes]]]:
        started = perf_counter()
        call, leases = decode(), self._runner.leases
        check_format(call, wanted)
        decoded = perf_counter()
        try:
            outcome = self._runner.run(call.program)
        except TensordError as error:
            raise blame_step(error, call.program) from None
        computed = perf_counter()
        refs = {name: leases.new_ref() for name in outcome.kept}
        reply, headers = encode_reply(call, outcome, refs, leases.seconds, wanted)
        if refs or call.program.release:  # last, since all before it can still fail
            leases.commit({refs[name]: tensor for name, tensor in outcome.kept.items()}, call.program.release)
        spans = (decoded - started, started - received, computed - decoded, perf_counter() - computed)
        timing = _TIMING % tuple([1000 * span for span in spans])
        if call.program.device != "cpu":
            timing += b", copy;dur=%.3f" % (1000 * outcome.copy_seconds)
        headers.append((b"server-timing", timing))
        return reply, headers
