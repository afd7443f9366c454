"""`POST /v1/explain`."""

import json
from functools import partial

from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.errors import TensordError
from tensord.spec.symbolic.guards import Guards
from tensord.spec.wire.raw import Body
from tensord_service.api.bodies import EXCHANGE, Exchange
from tensord_service.api.programs import blame_step, decode_program
from tensord_service.api.symbols import Open
from tensord_service.dispatch import budget
from tensord_service.runtime.explaining import Explainer
from tensord_service.sharing import admitting, holdings
from tensord_service.sharing.jobs import Job
from tensord_service.sharing.metering import Bookkeeper

_VALUE_BYTES, _VALUE_SECONDS = 4096, 2e-4  # roughly, to describe one


class ExplainingRoute:
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        body = await exchange.receive()
        work = partial(_explain, exchange.job, scope["query_string"], exchange.format)
        reply = await exchange.perform(work, body, inline_bytes=-1)
        await exchange.reply(reply, [(b"content-type", wire.JSON.encode())])


def _explain(job: Job, query: bytes, given: str, body: memoryview) -> Body:
    guards = Guards()
    with guards.collecting():
        program = decode_program(partial(holdings.type_of, job), query, given, body, Open).program
        count = len(program.inputs) + sum([len(step.out or ()) for step in program.steps])
        job.reserve({job.commons.host: count * _VALUE_BYTES}, count * _VALUE_SECONDS)
        admitting.expect_reports(job, program)
        budget.meter.set(Bookkeeper(job))
        try:
            document = Explainer(job.commons.runner, program, holdings.find(job, program), guards).explain()
        except TensordError as error:
            raise blame_step(error, program) from None
    reply = Body.of([json.dumps(document, separators=(",", ":"), default=str).encode()])
    job.keep_only(reply.size)
    return reply
