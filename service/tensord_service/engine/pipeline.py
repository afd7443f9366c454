"""The path of a request. Every route that runs a program comes through `run`, whichever executor it is on."""

from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from tensord.spec.errors import TensordError
from tensord.spec.program import Program, blame_step
from tensord.spec.wire.raw import ArrayChunks, Body
from tensord_service.dispatch import hooks
from tensord_service.engine import partial_reads, tensor_registry
from tensord_service.engine.admission import admit
from tensord_service.engine.context import RequestContext
from tensord_service.engine.meter import Meter
from tensord_service.engine.planning.plan import Plan, ResolvedRefs
from tensord_service.engine.runner import Outcome
from tensord_service.engine.transaction import Transaction
from tensord_service.state.storage.conditions import Condition
from tensord_service.state.storage.holds import Hold

_TIMING = b"decode;dur=%.3f, queue;dur=%.3f, compute;dur=%.3f, encode;dur=%.3f"


class Reply(NamedTuple):
    """An HTTP response, as a task returns it."""

    body: Body
    headers: list[tuple[bytes, bytes]]
    status: int = 200


class DecodedRequest(NamedTuple):
    """A request's program, and a function that encodes the reply from the outcome and the transaction's effects."""

    program: Program
    encode: Callable[[Outcome, Mapping[str, Any]], Reply]
    is_text: bool  # whether the reply's numbers are written as text, which takes more memory
    condition: Condition = Condition()  # the HTTP preconditions on the names that the program stores
    columns: tuple[str, ...] = ()  # the column names of the table that the program stores


Decode = Callable[[RequestContext, memoryview], DecodedRequest]


def run(decode: Decode, context: RequestContext, body: memoryview) -> Reply:
    """Decode a request, execute its program, encode the reply, and only then commit the effects."""
    started, waited_before = monotonic(), context.ticket.waited
    program, encode, is_text, condition, columns = decode(context, body)
    decoded = monotonic()

    transaction = Transaction(context, program)
    if transaction.is_retry:
        outcome = transaction.replay(partial(execute, context, is_text=is_text))
    else:
        outcome = execute(context, program, is_text)
        transaction.prepare(outcome, columns)
    computed = monotonic()

    reply = encode(outcome, transaction.effects)
    if transaction.commit(condition) and reply.status == 201:  # nothing was created after all
        reply = reply._replace(status=200)

    waited = context.ticket.waited - waited_before
    durations = decoded - started, context.ticket.waited, computed - decoded - waited, monotonic() - computed
    timing = _TIMING % tuple([1000 * span for span in durations])
    if program.device != "cpu":
        timing += b", copy;dur=%.3f" % (1000 * outcome.copy_seconds)
    reply.headers.append((b"server-timing", timing))
    return reply


def execute(context: RequestContext, program: Program, is_text: bool = False) -> Outcome:
    """Plan a program, wait until it is admitted, and interpret it. This changes nothing on the service."""
    engine = context.engine
    try:
        program, refs = tensor_registry.resolve_refs(context, program)
        holds: dict[str, Hold] = {}
        if context.entries and context.has_store:
            program, holds = partial_reads.narrow(context, program, refs)
        plan = engine.plans.get_or_build(context, program, refs, is_text)
        if not engine.router or (outcome := engine.router.run(context, plan, program, refs)) is None:
            admit(context, plan, program, refs)
            outcome = interpret(context, plan, program, refs)
        outcome.kept.update(holds)
        return outcome
    except TensordError as error:
        raise blame_step(error, program) from None


def interpret(context: RequestContext, plan: Plan, program: Program, refs: ResolvedRefs) -> Outcome:
    """Run a plan that has been admitted. The meter reserves more only if the program outgrows its plan."""
    token = hooks.meter.set(meter := Meter(context, context.reserve_ahead, plan.is_text, plan.seconds))
    try:
        outcome = context.engine.runner.execute(plan, program, refs, context.reply_pool)
    finally:
        hooks.meter.reset(token)
    plan.seconds = max(plan.seconds, meter.seconds)
    context.fetched, context.reply_bytes = meter.fetched, meter.reply_bytes
    return outcome


def finish(context: RequestContext, reply: Reply) -> None:
    """Release the request's slot and memory, except for the memory that its reply needs until it has been sent."""
    size, chunks = reply.body
    context.shrink_to(context.reply_bytes + len(chunks.head) if isinstance(chunks, ArrayChunks) else size)
