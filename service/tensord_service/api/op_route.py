"""`POST /v1/ops/{op}`, as plain ASGI: FastAPI's own request handling would cost a small call more than its work."""

from functools import partial
from time import perf_counter

from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.buffers import BufferPool
from tensord.spec.errors import naming
from tensord.spec.ops import find_op
from tensord.spec.ops.definition import Op
from tensord.spec.wire.raw import Body
from tensord_service.api import bodies, media
from tensord_service.api.decoding import decode_call
from tensord_service.api.encoding import check_format, encode_reply
from tensord_service.runtime.runner import Runner
from tensord_service.runtime.workers import Workers
from tensord_service.settings import Settings

_INLINE_BYTES = {wire.JSON: 4 << 10, wire.SAFETENSORS: 32 << 10, wire.NPY: 32 << 10, wire.CSV: -1}
_TIMING = b"decode;dur=%.3f, queue;dur=%.3f, compute;dur=%.3f, encode;dur=%.3f"


class OpRoute:
    def __init__(self, settings: Settings, pool: BufferPool, runner: Runner, workers: Workers) -> None:
        self._pool, self._runner, self._workers = pool, runner, workers
        self._limits = dict.fromkeys(media.FORMATS, int(settings.max_body_size))
        self._limits[wire.JSON] = int(min(settings.max_json_size, settings.max_body_size))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        op = find_op(scope["path_params"]["op"])
        exchange = bodies.Exchange(scope, receive, send)
        headers = exchange.headers
        with naming(op.name):
            given = media.body_format(headers.get(b"content-type", ""), headers.get(b"content-encoding", ""))
            wanted = media.reply_format(headers.get(b"accept", ""))
            body = await exchange.receive(self._limits[given], self._pool)
            work = partial(self._work, op, scope["query_string"], given, body, wanted, perf_counter())
            reply, reply_headers = await self._workers.run(work, may_be_tiny=len(body) <= _INLINE_BYTES[given])
        del body, work  # the input's buffer can serve another request while this reply goes out
        await exchange.reply(reply, reply_headers)

    def _work(
        self, op: Op, query: bytes, given: str, body: memoryview, wanted: str, received: float
    ) -> tuple[Body, list[tuple[bytes, bytes]]]:
        started = perf_counter()
        call = decode_call(op, query, given, body)
        check_format(call, wanted)
        decoded = perf_counter()
        outcome = self._runner.run(call.program)
        computed = perf_counter()
        reply, headers = encode_reply(call, outcome, wanted)
        spans = (decoded - started, started - received, computed - decoded, perf_counter() - computed)
        timing = _TIMING % tuple([1000 * span for span in spans])
        if call.program.device != "cpu":
            timing += b", copy;dur=%.3f" % (1000 * outcome.copy_seconds)
        headers.append((b"server-timing", timing))
        return reply, headers
