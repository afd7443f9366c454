"""Programs for a `Runner`, written as lists of steps."""

from tensord.spec.ops import OPS
from tensord.spec.program import Program, Step
from tensord_service.dispatch.hooks import RequestHooks


def step(name, out, **arguments):
    return Step(OPS[name], OPS[name].complete(arguments), out.split())


def program(inputs, *steps, **fields):
    return Program(inputs, steps, **{"fetch": steps[-1].out, **fields})


def plan_of(runner, program, held=None, caller=None):
    return runner.plans.get_or_build(caller or RequestHooks(), program, held or {}, False)
