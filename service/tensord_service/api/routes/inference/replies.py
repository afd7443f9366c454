"""From a program's outcome to an inference reply."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensord.spec import dtypes, missing, wire
from tensord.spec.boxes import boxes
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, NotAcceptableError, show
from tensord.spec.wire.raw import ArrayChunks, Body
from tensord_service.api.codecs.compression import ENCODINGS
from tensord_service.api.codecs.responses import require_fit_for_text
from tensord_service.api.routes.inference import datatypes
from tensord_service.api.routes.inference.requests import Inference
from tensord_service.engine.context import RequestContext
from tensord_service.engine.planning.costs import TEXT_BYTES
from tensord_service.engine.runner import Outcome
from tensord_service.scheduler.ticket import UNCOUNTED_BYTES

MAX_COMPRESSED = 32 << 20  # tritonclient refuses a reply that expands to more, and always takes a plain one
_BLOCK_ITEMS = 1 << 14
_NOT_FINITE = re.compile("NaN|-?Infinity")
_DEFLATING_SECONDS = 3e-8  # for a byte
_compact = json.JSONEncoder(separators=(",", ":")).encode


def encode_reply(
    context: RequestContext, model: str, request: Inference, outcome: Outcome
) -> tuple[Body, list[tuple[bytes, bytes]]]:
    outputs = _asked_for(request, outcome.outputs)
    require_fit_for_text(texts := [array for array, is_binary in outputs.values() if not is_binary])
    if not request.wants_only_text and (size := TEXT_BYTES * sum([array.size for array in texts])) > UNCOUNTED_BYTES:
        context.reserve_overhead(size)
    document: dict[str, Any] = {"model_name": model, "model_version": "1"}
    document |= {} if request.id is None else {"id": request.id}
    document |= {"parameters": {"reports": _compact(outcome.reports)}} if outcome.reports else {}  # a value is text
    chunks, following = [_compact(document)[:-1].encode() + b',"outputs":['], []
    for position, (name, (array, is_binary)) in enumerate(outputs.items()):
        entry: dict[str, Any] = {"name": name, "datatype": datatypes.name_of(array.dtype), "shape": array.shape}
        entry |= {"parameters": {"binary_data_size": array.nbytes}} if is_binary else {}
        chunks.append(b"," * bool(position) + _compact(entry)[:-1].encode())
        chunks += [b"}"] if is_binary else [b',"data":[', *_flat(array, request.is_strict_json), b"]}"]
        following += [array] * is_binary
    text = Body.from_chunks([*chunks, b"]}"])
    if not following:
        return text, [(b"content-type", wire.JSON.encode())]
    head = b"".join(text.chunks)
    body = Body(len(head) + sum([array.nbytes for array in following]), ArrayChunks(head, following))
    return body, [
        (b"content-type", b"application/octet-stream"),
        (b"inference-header-content-length", b"%d" % len(head)),
    ]


def compressed(context: RequestContext, body: Body, encoding: str) -> Body:
    if body.size > UNCOUNTED_BYTES:
        context.reserve_overhead(body.size, body.size * _DEFLATING_SECONDS)
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=ENCODINGS[encoding])
    return Body.from_chunks([piece for chunk in body.chunks if (piece := stream.compress(chunk))] + [stream.flush()])


def _asked_for(request: Inference, results: Mapping[str, Array]) -> dict[str, tuple[Array, bool]]:
    """A mask is an output of its own, which comes with its tensor, so that no gap passes for a value."""
    plain, masks = missing.split_all(results)
    for name, array in results.items():  # a model's description may have a mask that this call's inputs did not give
        if (own := f"{name}.mask") in request.outputs and own not in plain:
            plain[own] = np.broadcast_to(False, array.shape)
    if unknown := request.outputs.keys() - plain.keys():
        raise InvalidArgumentError(f"there is no output {show(min(unknown))}; it has {', '.join(list(plain)[:32])}")
    asked = request.outputs or dict.fromkeys(plain, request.is_binary)
    found = {}
    for name, is_binary in {
        **asked,
        **{masks[own]: asked.get(masks[own], asked[own]) for own in masks if own in asked},
    }.items():
        array = plain[name]
        if array.dtype in dtypes.COMPLEXES:
            if not request.takes_pairs:
                raise NotAcceptableError(
                    f"the output {show(name)} is complex, which this protocol lacks; set the parameter complex_pairs "
                    "to true, and it comes with a last dim of 2"
                )
            array = datatypes.as_pairs(array)
        found[name] = array, is_binary
    return found


def _flat(array: Array, is_strict: bool) -> Iterator[bytes]:
    """NaN and Infinity are bare words, as Triton's clients read them. In strict JSON they are strings."""
    for position, box in enumerate(boxes(array.shape, _BLOCK_ITEMS) if array.size else ()):
        items = _compact(np.ravel(array[box.slices]).tolist())[1:-1]
        if is_strict:
            items = _NOT_FINITE.sub(r'"\g<0>"', items)
        yield b"," * bool(position) + items.encode()
