"""Run a program for a tenant, and count what it really takes."""

from tensord.spec.program import Program
from tensord_service.dispatch import budget
from tensord_service.engine import holdings
from tensord_service.engine.admission import admit
from tensord_service.engine.context import RequestContext
from tensord_service.engine.meter import Meter
from tensord_service.engine.plan import Held, Plan
from tensord_service.engine.runner import Outcome


def run(context: RequestContext, program: Program, *, is_text: bool = False) -> tuple[Outcome, int]:
    """Return the outcome, and the memory that its reply will hold."""
    held = holdings.find(context, program)
    return run_planned(context, context.engine.plans.get_or_build(context, program, held, is_text), program, held)


def run_planned(context: RequestContext, plan: Plan, program: Program, held: Held) -> tuple[Outcome, int]:
    admit(context, plan, program, held)
    outcome = interpret(plan, program, held, context)
    return outcome, outcome.reply_bytes


def interpret(plan: Plan, program: Program, held: Held, context: RequestContext) -> Outcome:
    """Run a plan that has been admitted. The meter reserves more only if the program outgrows its plan."""
    token = budget.meter.set(meter := Meter(context, context.demand, plan.is_text, plan.seconds))
    try:
        outcome = context.engine.runner.execute(plan, program, held, context.reply_pool)
    finally:
        budget.meter.reset(token)
    plan.seconds = max(plan.seconds, meter.seconds)
    context.fetched = meter.fetched  # so that they count, even if their refs go before the reply has
    return outcome._replace(reply_bytes=meter.reply_bytes)
