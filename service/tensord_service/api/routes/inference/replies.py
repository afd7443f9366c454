"""Encode a program's outcome as an inference reply."""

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
from tensord.spec.wire.compression import ENCODINGS
from tensord.spec.wire.raw import ArrayChunks, Body
from tensord_service.api.codecs.responses import require_fit_for_text
from tensord_service.api.routes.inference import datatypes
from tensord_service.api.routes.inference.requests import InferenceRequest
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
    context: RequestContext, model: str, request: InferenceRequest, outcome: Outcome
) -> tuple[Body, list[tuple[bytes, bytes]]]:
    """Return the reply's body and headers. The body is JSON, followed by the data of any binary outputs."""
    outputs = _select_outputs(request, outcome.outputs)
    require_fit_for_text(text_outputs := [array for array, is_binary in outputs.values() if not is_binary])
    if (
        not request.accepts_only_text
        and (size := TEXT_BYTES * sum([array.size for array in text_outputs])) > UNCOUNTED_BYTES
    ):
        context.reserve_overhead(size)

    document: dict[str, Any] = {"model_name": model, "model_version": "1"}
    if request.id is not None:
        document["id"] = request.id
    if outcome.reports:
        document["parameters"] = {"reports": _compact(outcome.reports)}  # a parameter cannot be an object

    # Each object is written without its closing brace, so that its data can be appended in pieces.
    chunks, binary_outputs = [_compact(document)[:-1].encode() + b',"outputs":['], []
    for position, (name, (array, is_binary)) in enumerate(outputs.items()):
        entry: dict[str, Any] = {"name": name, "datatype": datatypes.name_of(array.dtype), "shape": array.shape}
        if is_binary:
            entry["parameters"] = {"binary_data_size": array.nbytes}
            binary_outputs.append(array)
        chunks.append((b"," if position else b"") + _compact(entry)[:-1].encode())
        chunks += [b"}"] if is_binary else [b',"data":[', *_json_items(array, request.is_strict_json), b"]}"]
    text = Body.from_chunks([*chunks, b"]}"])

    if not binary_outputs:
        return text, [(b"content-type", wire.JSON.encode())]
    head = b"".join(text.chunks)
    body = Body(len(head) + sum([array.nbytes for array in binary_outputs]), ArrayChunks(head, binary_outputs))
    return body, [
        (b"content-type", b"application/octet-stream"),
        (b"inference-header-content-length", b"%d" % len(head)),
    ]


def compress(context: RequestContext, body: Body, encoding: str) -> Body:
    if body.size > UNCOUNTED_BYTES:
        context.reserve_overhead(body.size, body.size * _DEFLATING_SECONDS)
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=ENCODINGS[encoding])
    return Body.from_chunks([piece for chunk in body.chunks if (piece := stream.compress(chunk))] + [stream.flush()])


def _select_outputs(request: InferenceRequest, results: Mapping[str, Array]) -> dict[str, tuple[Array, bool]]:
    """Return each requested output, with whether it is to be sent in binary.

    A mask is a separate output. It always comes with its tensor, so that a missing value cannot pass for a real one.
    """
    plain, masks = missing.split_all(results)
    for name, array in results.items():  # a model's description may have a mask that this call's inputs did not give
        if (mask_name := f"{name}.mask") in request.outputs and mask_name not in plain:
            plain[mask_name] = np.broadcast_to(False, array.shape)
    if unknown := request.outputs.keys() - plain.keys():
        raise InvalidArgumentError(f"there is no output {show(min(unknown))}; it has {', '.join(list(plain)[:32])}")

    requested = request.outputs or dict.fromkeys(plain, request.is_binary)
    their_masks = {mask: requested.get(mask, requested[name]) for name, mask in masks.items() if name in requested}
    outputs = {}
    for name, is_binary in (requested | their_masks).items():
        array = plain[name]
        if array.dtype in dtypes.COMPLEXES:
            if not request.accepts_pairs:
                raise NotAcceptableError(
                    f"the output {show(name)} is complex, which this protocol lacks; set the parameter complex_pairs "
                    "to true, and it comes with a last dim of 2"
                )
            array = datatypes.as_pairs(array)
        outputs[name] = array, is_binary
    return outputs


def _json_items(array: Array, is_strict: bool) -> Iterator[bytes]:
    """Yield an array's elements as the comma-separated items of a JSON list.

    NaN and Infinity are bare words, as Triton's clients expect, but in strict JSON they are strings.
    """
    for position, box in enumerate(boxes(array.shape, _BLOCK_ITEMS) if array.size else ()):
        items = _compact(np.ravel(array[box.slices]).tolist())[1:-1]
        if is_strict:
            items = _NOT_FINITE.sub(r'"\g<0>"', items)
        yield (b"," if position else b"") + items.encode()
