"""Prepare a request's body on the engine's side: join its parts, decompress it, and reserve memory for parsing it."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tensord.spec import wire
from tensord.spec.dtypes import Array
from tensord.spec.errors import TooLargeError
from tensord.spec.wire.compression import inflate
from tensord_service.api.codecs import parts
from tensord_service.engine.context import RequestContext
from tensord_service.executors import Task
from tensord_service.scheduler.ticket import UNCOUNTED_BYTES
from tensord_service.state.idempotency import IdempotencyKey

T = TypeVar("T")

JSON_THEN_BINARY = "JSON, and then bytes"  # the format of a binary inference request, which has no media type
_PIECE_BYTES = 1 << 20
_PARSING_SECONDS = 3e-8  # for a byte


def _weights(punctuation: dict[bytes, int]) -> Array:
    weights = np.full(256, 6)
    for characters, size in punctuation.items():
        weights[list(characters)] = size
    return weights


# The approximate memory that parsing takes for each byte of text. Punctuation costs more, since it creates objects.
_JSON_WEIGHTS = _weights({b",:": 64, b"[": 128, b"{": 384, b'"': 48})


def run_with_body(
    task: Task[T],
    format: str,
    encoding: str,
    json_size: int,
    limit: int,
    parts_role: str | None,
    context: RequestContext,
    body: memoryview,
) -> T:
    """Run a task on the joined and decompressed body.

    `json_size` is the length of the JSON in a `JSON_THEN_BINARY` body, `limit` is the most bytes that the body may
    have, and `parts_role` is the request's Tensord-Body-Parts header.
    """

    def reserve(size: int, seconds: float = 0) -> None:
        context.check()
        context.reserve_overhead(size, seconds)

    context.is_part_upload = parts_role == "upload"
    if parts_role == "join":
        body = parts.join(context, body, limit, reserve)
    if context.ticket.idempotency:
        context.idempotency_key = IdempotencyKey.for_request(*context.ticket.idempotency, body)
    if encoding:
        body = inflate_body(body, encoding, min(limit, context.engine.settings.max_inflated_size), reserve)
    if len(body) > UNCOUNTED_BYTES and len(text := _json_in(body, format, json_size)) > UNCOUNTED_BYTES:
        pieces = [
            np.frombuffer(text[start : start + _PIECE_BYTES], np.uint8) for start in range(0, len(text), _PIECE_BYTES)
        ]
        counts = sum([np.bincount(piece, minlength=256) for piece in pieces])
        reserve(int(counts @ _JSON_WEIGHTS), len(text) * _PARSING_SECONDS)
    return task(context, body)


def inflate_body(body: memoryview, encoding: str, limit: int, reserve: Callable[[int], None]) -> memoryview:
    """Decompress in steps, checking the limit and reserving memory for each, since a small body can expand hugely."""
    output = bytearray()
    for piece in inflate(body, encoding):
        if len(output) + len(piece) > limit:
            raise TooLargeError(f"the body inflates to more than the limit of {limit} bytes").with_fields(limit=limit)
        reserve(len(piece))
        output += piece
    return memoryview(output)


def _json_in(body: memoryview, format: str, json_size: int) -> memoryview:
    """Return the part of a body that will be parsed as JSON. The reader of a table reserves its own memory."""
    if format in wire.TABLES:
        return body[:0]
    if format == wire.SAFETENSORS:
        return body[8 : 8 + min(int.from_bytes(body[:8], "little"), len(body))]
    return body[:json_size] if format in (JSON_THEN_BINARY, wire.NPY) else body
