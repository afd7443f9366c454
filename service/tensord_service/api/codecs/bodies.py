"""Open a request's body on the engine's side: join its parts, inflate it, and make room for parsing it."""

from typing import TypeVar

import numpy as np

from tensord.spec import wire
from tensord.spec.dtypes import Array
from tensord_service.api.codecs import parts
from tensord_service.api.codecs.compression import inflate
from tensord_service.api.transport import idempotency
from tensord_service.engine.context import RequestContext
from tensord_service.executors import Task
from tensord_service.scheduler.ticket import UNCOUNTED_BYTES

T = TypeVar("T")

HEADED = "JSON, and then bytes"  # a format that has no media type
_PIECE = 1 << 20
_PARSING_SECONDS = 3e-8  # for a byte


def _weights(marks: dict[bytes, int]) -> Array:
    weights = np.full(256, 6)
    for characters, size in marks.items():
        weights[list(characters)] = size
    return weights


# About the memory that parsing takes for each byte of text, by the objects that it opens or ends.
_WEIGHTS = {
    wire.JSON: _weights({b",:": 64, b"[": 128, b"{": 384, b'"': 48}),
    wire.CSV: _weights({b",;\t| ": 192, b"\r\n": 320}),
}


def with_open_body(
    task: Task[T],
    format: str,
    encoding: str,
    head: int,
    limit: int,
    role: str | None,
    context: RequestContext,
    body: memoryview,
) -> T:
    """Give a task the body as its caller meant it.

    `head` is the length of the JSON in a `HEADED` body, `limit` the most bytes that the body may have, and `role` its
    Tensord-Body-Parts.
    """

    def make_room(size: int, seconds: float = 0) -> None:
        context.check()
        context.reserve_overhead(size, seconds)

    context.is_part_upload = role == "upload"
    if role == "join":
        body = parts.join(context, body, limit, make_room)
    if context.ticket.idempotency:
        context.idempotency_key = idempotency.fingerprinted(*context.ticket.idempotency, body)
    if encoding:
        body = inflate(body, encoding, min(limit, context.engine.settings.max_inflated_size), make_room)
    if len(body) > UNCOUNTED_BYTES and len(text := _text_in(body, format, head)) > UNCOUNTED_BYTES:
        pieces = [np.frombuffer(text[start : start + _PIECE], np.uint8) for start in range(0, len(text), _PIECE)]
        counts = sum([np.bincount(piece, minlength=256) for piece in pieces])
        make_room(int(counts @ _WEIGHTS.get(format, _WEIGHTS[wire.JSON])), len(text) * _PARSING_SECONDS)
    return task(context, body)


def _text_in(body: memoryview, format: str, head: int) -> memoryview:
    if format == wire.SAFETENSORS:
        return body[8 : 8 + min(int.from_bytes(body[:8], "little"), len(body))]
    return body[:head] if format in (HEADED, wire.NPY) else body
