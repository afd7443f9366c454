"""The route `POST /v1/explain`, which describes what a program would do without running it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from starlette.types import Receive, Scope, Send

from tensord.spec.dtypes import Array
from tensord.spec.errors import TensordError
from tensord.spec.program import Program, blame_step
from tensord.spec.symbolic.guards import Guards
from tensord_service.api.codecs.programs import parse_program, read_program, require_no_query
from tensord_service.api.codecs.responses import json_reply
from tensord_service.api.codecs.symbols import FreeSymbols
from tensord_service.api.transport.exchange import EXCHANGE, Exchange
from tensord_service.dispatch import hooks
from tensord_service.engine import admission, tensor_registry
from tensord_service.engine.context import RequestContext
from tensord_service.engine.explain import Explainer
from tensord_service.engine.meter import OpRecordMeter
from tensord_service.engine.pipeline import Reply

_VALUE_BYTES, _VALUE_SECONDS = 4096, 2e-4  # the approximate cost of describing one value


class ExplainRoute:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        format = exchange.body_format()
        await exchange.reply(await exchange.run_task(partial(_reply, scope["query_string"], format), format))


def _reply(query: bytes, media: str, context: RequestContext, body: memoryview) -> Reply:
    require_no_query(query)
    _, explanation = explain(
        context, *parse_program(media, body), FreeSymbols(partial(tensor_registry.type_of, context))
    )
    return json_reply(context, explanation)


def explain(
    context: RequestContext, arrays: Mapping[str, Array], document: dict[str, Any], symbols: FreeSymbols
) -> tuple[Program, dict[str, Any]]:
    """Decode a program, and return it with its explanation. The sizes in both may be symbolic."""
    guards = Guards()
    with guards.collecting():
        program = read_program(arrays, document, symbols)
        count = len(program.inputs) + sum([len(step.out or ()) for step in program.steps])
        admission.count_reports(context, program)
        context.reserve({context.engine.host: count * _VALUE_BYTES}, count * _VALUE_SECONDS)
        hooks.meter.set(OpRecordMeter(context))
        try:
            explainer = Explainer(context.engine.runner, *tensor_registry.resolve_refs(context, program), guards)
            return program, explainer.explain()
        except TensordError as error:
            raise blame_step(error, program) from None
