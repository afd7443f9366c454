"""Encode replies: a program's outcome in the format that the request accepts, or a JSON document."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tensord.spec import wire
from tensord.spec.dtypes import Array
from tensord.spec.errors import NotAcceptableError
from tensord.spec.ops.definition import Tag
from tensord.spec.tables.options import runs_along_rows
from tensord.spec.tables.overflow import TableResults
from tensord.spec.wire import json_encoder, npy, safetensors
from tensord.spec.wire.raw import Body
from tensord_service.api.codecs.op_requests import OpCall
from tensord_service.api.codecs.tables import table_headers, write_table
from tensord_service.engine.context import RequestContext
from tensord_service.engine.pipeline import Reply
from tensord_service.engine.runner import Outcome

JSON_CONTENT_TYPE = b"content-type", wire.JSON.encode()
_ECHOED_DATE_BYTES = 192  # a Python string, and its copies in the JSON
_WITHOUT_METADATA = (wire.NPY, *wire.WRITTEN_TABLES)


def check_format(call: OpCall, media: str) -> None:
    """Refuse, before any work is done, a format that would lose part of the reply."""
    program = call.program
    if media not in _WITHOUT_METADATA:
        return
    if program.fetch is not None:
        raise NotAcceptableError(f"a program's reply is {wire.JSON} or {wire.SAFETENSORS}, not {media}")
    if program.modes:
        raise NotAcceptableError(f"{media} cannot hold a mode's report; accept {wire.JSON} or {wire.SAFETENSORS}")
    if call.echo is not None:
        raise NotAcceptableError(f"{media} cannot hold an echo; accept {wire.JSON} or {wire.SAFETENSORS}")


def content_type(media: str) -> tuple[bytes, bytes]:
    return b"content-type", b"text/csv; charset=utf-8" if media == wire.CSV else media.encode()


def json_body(document: Any) -> Body:
    return Body.from_chunks([json.dumps(document, separators=(",", ":"), default=str).encode()])


def json_reply(context: RequestContext, document: Any, *headers: tuple[bytes, bytes], status: int = 200) -> Reply:
    """Encode a JSON document as a reply, and reserve the memory that it takes until it has been sent."""
    body = json_body(document)
    context.reserve({context.engine.host: body.size})
    return Reply(body, [JSON_CONTENT_TYPE, *headers], status)


def encode_tensor(context: RequestContext, name: str, array: Array, media: str) -> Body:
    """Encode one stored tensor, for `GET /v1/tensors/{name}`."""
    if media == wire.SAFETENSORS:
        return safetensors.encode({"tensor" if name == "__metadata__" else name: array}, {})
    if media == wire.NPY:
        return npy.encode(array)
    if media in wire.WRITTEN_TABLES:
        return write_table(context, media, "value", {"out": array})
    require_fit_for_text([array])
    return Body.from_chunks(list(json_encoder.tensor_chunks(array)))


def encode_reply(
    context: RequestContext,
    call: OpCall,
    media: str,
    outcome: Outcome,
    effects: Mapping[str, Any],
    results: TableResults | None = None,
) -> Reply:
    """Encode a program's outputs, reports and effects. For a table, `results` replace the outcome's outputs."""
    outputs, headers = outcome.outputs, [content_type(media)]
    metadata: dict[str, Any] = {"reports": outcome.reports, **effects} if outcome.reports else {**effects}
    if call.table is not None and results is not None:
        outputs, step = results.outputs, call.program.steps[0]
        if not (media in wire.WRITTEN_TABLES and _keeps_rows(call, outputs)):
            results.require_one_dtype(call.table)
        metadata["table"] = report = call.table.report(step.op.name, step.args, results.notes)
        if call.echo is not None:
            context.reserve_overhead(call.echo.nbytes + _ECHOED_DATE_BYTES * len(call.echo) * bool(call.table.date))
            outputs, report["dates"] = {**outputs, "input": call.echo}, call.table.describe_dates()
            if (groups := call.table.groups) is not None:
                outputs["group"], report["groups"] = groups.keys(), list(map(groups.label, range(len(groups))))
        headers += table_headers(report, with_left_out=media in _WITHOUT_METADATA)

    if media == wire.SAFETENSORS:
        return Reply(safetensors.encode(outputs, metadata), headers)
    if media == wire.NPY:
        if len(outputs) != 1:
            raise NotAcceptableError(f"npy holds one tensor, not {_join_names(outputs)}; accept {wire.SAFETENSORS}")
        return Reply(npy.encode(*outputs.values()), headers)
    if media in wire.WRITTEN_TABLES:
        return Reply(_as_table(context, call, media, outputs, results.integers if results else {}), headers)
    require_fit_for_text(outputs.values())
    return Reply(Body.from_chunks(list(json_encoder.reply_chunks(outputs, metadata))), headers)


def require_fit_for_text(arrays: Iterable[Array]) -> None:
    """Raise an error if these tensors have too many elements to be written as JSON."""
    json_encoder.count_reply_items([array.shape for array in arrays])


def _join_names(outputs: Mapping[str, Array]) -> str:
    return " and ".join(list(outputs)[:8]) or "none"


def _keeps_rows(call: OpCall, outputs: Mapping[str, Array]) -> bool:
    """Return whether the result's rows are the table's rows, so that the table's other columns can go beside it."""
    op = call.program.steps[0].op
    if call.table is None or not (runs_along_rows(op) or op.tags & {Tag.POINTWISE, Tag.SCAN, Tag.KEEPS_POSITIONS}):
        return False
    return all(array.shape == call.table.data.shape for array in outputs.values())


def _as_table(
    context: RequestContext, call: OpCall, media: str, outputs: Mapping[str, Array], integers: Mapping[int, Array]
) -> Body:
    step, shapes = call.program.steps[0], {array.shape for array in outputs.values()}
    if len(shapes) != 1 or "carry" in outputs:
        raise NotAcceptableError(
            f"{_join_names(outputs)} do not make one table; accept {wire.JSON} or {wire.SAFETENSORS}"
        )
    table = call.table if _keeps_rows(call, outputs) else None
    return write_table(context, media, step.op.name, outputs, step.args.get("dim", 0), table, integers)
