"""The routes of named tensors, under `/v1/tensors`. Reading or replacing one runs a program like any other."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, MalformedDataError, TensordError
from tensord.spec.names import validate_name
from tensord.spec.ops import OPS
from tensord.spec.program import AbstractInput, Program, Ref, Step
from tensord.spec.tables.readers.signatures import naming_real_format
from tensord.spec.wire import json_text, npy, safetensors
from tensord.spec.wire.raw import Body
from tensord_service.api.codecs import media
from tensord_service.api.codecs.indexes import read_index
from tensord_service.api.codecs.inputs import Inputs
from tensord_service.api.codecs.preconditions import read_condition
from tensord_service.api.codecs.queries import pop_flag, read_query, require_known_options
from tensord_service.api.codecs.responses import JSON_CONTENT_TYPE, content_type, encode_tensor, json_body
from tensord_service.api.codecs.tables import (
    check_appended_columns,
    in_stored_order,
    read_column_names,
    read_table,
    table_budget,
    table_headers,
)
from tensord_service.api.routes import resources
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.engine import pipeline, tensor_registry, transaction
from tensord_service.engine.context import RequestContext
from tensord_service.engine.pipeline import DecodedRequest, Reply
from tensord_service.engine.runner import Outcome
from tensord_service.engine.transaction import earlier_record, new_record
from tensord_service.state.storage.conditions import Condition, representation_etag
from tensord_service.state.storage.rows import AppendedRows
from tensord_service.state.storage.store import Store


class _Upload(NamedTuple):
    """The tensor in the body of a PUT or a POST."""

    source: Array | Ref | AbstractInput
    has_dtype: bool  # False for numbers in text or in a spreadsheet, whose dtype is only inferred
    report: dict[str, Any] | None  # for a table
    columns: tuple[str, ...]  # their names, for a table with a header or a data frame


def routes() -> list[Route]:
    return [
        Route("/v1/tensors", resources.Listing("tensors", Store.page), methods=["GET"]),
        Route("/v1/tensors/{name:text}", _TensorRoute(), methods=["GET", "PUT", "POST", "DELETE"]),
    ]


class _TensorRoute:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        name, condition = validate_name(resources.name_after("/v1/tensors/", scope)), read_condition(exchange.headers)
        options = read_query(scope["query_string"])
        if scope["method"] in ("PUT", "POST") and (charset := exchange.table_charset()):
            options.setdefault("encoding", charset)
        try:
            if scope["method"] == "PUT":
                decode = partial(_decode_put, format := exchange.body_format(), name, condition, options)
                reply = await exchange.run_task(partial(pipeline.run, decode), format, idempotent=True)
            elif scope["method"] == "POST":
                task = partial(_append, format := exchange.body_format(), name, condition, options)
                reply = await exchange.run_task(task, format, idempotent=True)
            elif scope["method"] == "DELETE":
                require_known_options(options)
                reply = await exchange.run_task(partial(_delete, name, condition), idempotent=True)
            else:
                reply_format = media.reply_format(exchange.headers.get(b"accept", ""))
                require_known_options(options, "index")
                decode = partial(_decode_get, name, condition, reply_format, options.get("index"))
                reply = await exchange.run_task(partial(pipeline.run, decode))
        except TensordError as error:
            raise error.with_fields(step=None, input=None) from None
        await exchange.reply(reply)


def _decode_get(
    name: str, condition: Condition, reply_format: str, index: str | None, context: RequestContext, body: memoryview
) -> DecodedRequest:
    entry = tensor_registry.entry_of(context, name)
    etag = representation_etag(entry, repr((reply_format, index)))
    headers = resources.version_headers(etag)
    Condition(condition.match).require(name, entry)
    # No body is ever sent under the version's own ETag, so a caller who gives it asks only whether that has changed.
    if condition.is_cached(etag, entry.etag):
        return DecodedRequest(Program({}, [], []), lambda *_: Reply(Body.from_chunks([]), headers, 304), False)

    def encode(outcome: Outcome, effects: object) -> Reply:
        [array] = outcome.outputs.values()
        return Reply(encode_tensor(context, name, array, reply_format), [*headers, content_type(reply_format)])

    steps, op = [], OPS["getitem"]
    if index is not None:
        steps.append(Step(op, op.convert(op.complete({"x": "whole", "key": read_index(index)}), str), ["part"]))
    program = Program({"whole": Ref(name)}, steps, ["part" if steps else "whole"])
    return DecodedRequest(program, encode, reply_format == wire.JSON)


def _read_body(
    format: str,
    options: dict[str, str],
    context: RequestContext,
    body: memoryview,
    *,
    is_appended: bool = False,
    stored_columns: Sequence[str] = (),
) -> _Upload:
    inputs, report, options = Inputs(), None, dict(options)
    columns: tuple[str, ...] = ()
    has_dtype = format not in (*wire.TEXT_TABLES, wire.XLSX)
    if format == wire.SAFETENSORS:
        tensors, fields = safetensors.decode(body)
        if len(tensors) != 1:
            raise MalformedDataError(f"a name holds one tensor, and the body has {len(tensors)}; see `tensord push`")
        inputs.add("x", *tensors.values())
        columns = read_column_names(fields.get("columns", []), *tensors.values())
    elif format in wire.TABLES:
        if "by" in options:
            raise InvalidArgumentError("a stored tensor has no groups; leave out by")
        table = read_table(
            body, format, options, table_budget(context), is_appended=is_appended, stored_columns=stored_columns
        )
        inputs.add("x", table.data)
        report, columns = table.report(None, {}), tuple(table.scanned) if table.has_header else ()
    elif format == wire.NPY:
        inputs.add("x", npy.decode(body))
    else:
        with naming_real_format(body):
            value = json_text.parse(body)
        inputs.add("x", value)
        has_dtype = isinstance(value, dict) and ("ref" in value or value.get("dtype") is not None)
    require_known_options(options)
    return _Upload(inputs.sources["x"], has_dtype, report, columns)


def _entry_reply(entry: Mapping[str, Any], report: dict[str, Any] | None, status: int) -> Reply:
    headers = [JSON_CONTENT_TYPE, (b"etag", entry["etag"].encode())]
    if report is not None:
        entry = {**entry, "table": report}
        headers += table_headers(report, with_left_out=False)
    return Reply(json_body(entry), headers, status)


def _decode_put(
    format: str, name: str, condition: Condition, options: dict[str, str], context: RequestContext, body: memoryview
) -> DecodedRequest:
    source, _, report, columns = _read_body(format, options, context, body)

    def encode(outcome: Outcome, effects: Mapping[str, Any]) -> Reply:
        return _entry_reply(effects["stored"]["x"], report, 201)

    return DecodedRequest(Program({"x": source}, [], [], store={"x": name}), encode, False, condition, columns)


def _append(
    format: str, name: str, condition: Condition, options: dict[str, str], context: RequestContext, body: memoryview
) -> Reply:
    options = dict(options)
    rounding = pop_flag(options, "round")
    may_have_names = format in (*wire.TABLES, wire.SAFETENSORS)
    entry = context.engine.store.find(context.tenant, [name]).get(name) if may_have_names else None
    stored_columns = entry.columns if entry else ()
    read = partial(_read_body, format, options, context, body, is_appended=True, stored_columns=stored_columns)
    if record := earlier_record(context):
        report = None
        with contextlib.suppress(InvalidArgumentError, MalformedDataError):  # the tensor may have other columns by now
            report = read().report
        return _entry_reply(record["answer"], report, 200)

    if entry:
        condition.require(name, entry)
    rows, has_dtype, report, columns = read()
    if report and entry and len(entry.shape) == 2:
        check_appended_columns(report, entry.shape[1])
    if not isinstance(rows, np.ndarray):
        rows = pipeline.execute(context, Program({"x": rows}, [], ["x"])).outputs["x"]
    elif columns and stored_columns and format == wire.SAFETENSORS:
        rows = in_stored_order(rows, columns, stored_columns)
    may_round = not has_dtype if rounding is None else rounding
    is_by_name = columns and "columns" not in options
    appended = AppendedRows(rows, may_round, (stored_columns or columns) if is_by_name else ())
    return _entry_reply(transaction.append(context, name, appended, condition), report, 200)


def _delete(name: str, condition: Condition, context: RequestContext, body: memoryview) -> Reply:
    if not earlier_record(context):
        context.engine.unload(context.engine.store.delete(context.tenant, name, condition, new_record(context, {})))
    return Reply(Body.from_chunks([]), [], 204)
