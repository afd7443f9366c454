"""From a program's outcome to a reply, in the format that was asked for."""

from typing import Any

from tensord.spec import wire
from tensord.spec.errors import NotAcceptableError
from tensord.spec.tables.results import csv_chunks, result_columns
from tensord.spec.wire import json_writing, npy, safetensors
from tensord.spec.wire.raw import Body
from tensord_service.api.decoding import Call
from tensord_service.dispatch.inline import leave_event_loop
from tensord_service.runtime.runner import INLINE_ELEMENTS, Outcome

MAX_TEXT_ITEMS = 1 << 26


def check_format(call: Call, media: str) -> None:
    """Refuse, before any work is done, a format that would lose part of the reply."""
    program = call.program
    if media == wire.NPY and len(program.fetch) > 1:
        raise NotAcceptableError(f"npy holds one tensor, not {' and '.join(program.fetch)}; accept {wire.SAFETENSORS}")
    if media in (wire.NPY, wire.CSV) and program.modes:
        raise NotAcceptableError(f"{media} has no place for a mode's report; accept {wire.JSON} or {wire.SAFETENSORS}")


def encode_reply(call: Call, outcome: Outcome, media: str) -> tuple[Body, list[tuple[bytes, bytes]]]:
    """The body, and the headers that go with it."""
    step, outputs = call.program.steps[0], outcome.outputs
    dim = step.args.get("dim", 0)
    headers = [(b"content-type", b"text/csv; charset=utf-8" if media == wire.CSV else media.encode())]
    rest: dict[str, Any] = {"reports": outcome.reports} if outcome.reports else {}
    if call.table is not None:
        rest["table"] = report = call.table.report(step.op.name, step.args)
        for header, texts in ((b"tensord-note", report["notes"]), (b"tensord-warning", report["warnings"])):
            headers += [(header, text.encode("ascii", "backslashreplace")) for text in texts]

    if media == wire.SAFETENSORS:
        return safetensors.encode(outputs, rest), headers
    if media == wire.NPY:
        return npy.encode(*outputs.values()), headers
    items = sum([json_writing.item_count(array.shape) for array in outputs.values()])
    if items > MAX_TEXT_ITEMS:
        raise NotAcceptableError(
            f"as text, a reply holds {MAX_TEXT_ITEMS} items, not {items}; accept {wire.SAFETENSORS}"
        )
    if items > INLINE_ELEMENTS:
        leave_event_loop()
    if media == wire.CSV:
        return Body.of(list(csv_chunks(result_columns(step.op.name, outputs, dim, call.table)))), headers
    return Body.of(list(json_writing.reply_chunks(outputs, rest))), headers
