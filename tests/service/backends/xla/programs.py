"""Short programs for a runner."""

from tensord.spec.ops import OPS
from tensord.spec.program import ModeSpec, Program, Step


def step(op, out, **arguments):
    return Step(OPS[op], OPS[op].complete(arguments), out.split())


def run(runner, inputs, *steps, device="xla", fetch=None, modes=(), **fields):
    """Run steps on xla. By default, fetch the last step's results."""
    return runner.run(Program(inputs, steps, fetch, device, [ModeSpec(name) for name in modes], **fields))


def counts(runner):
    """Return the hits and misses of the runner's cache of executables."""
    figures = runner.device("xla").describe()["executables"]
    return figures["hits"], figures["misses"]
