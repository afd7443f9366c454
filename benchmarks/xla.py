"""A chain of 20 elementwise ops on 2^24 float32 through the dispatcher: on xla, on cpu, and in `jax.jit` by hand."""

from functools import partial
from statistics import median
from typing import Any

import jax
import numpy as np

from benchmarks.report import Report, interleaved, ratio, seconds
from tensord.spec.buffers import BufferPool, aligned_empty
from tensord.spec.dtypes import Array, float32
from tensord.spec.ops import OPS
from tensord.spec.program import Program, Step
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.backends.xla.backend import XlaBackend
from tensord_service.engine.runner import Runner

SIZE = 1 << 24
# Each op takes the result before it, and then a scalar, the input, or nothing.
CHAINS: dict[str, list[tuple[str, Any]]] = {
    "arithmetic": [("multiply", 0.75), ("add", "x"), ("abs", None), ("subtract", 0.5), ("maximum", -0.25)] * 4,
    "with exp and tanh": [("multiply", 0.75), ("tanh", None), ("add", "x"), ("exp", None), ("divide", 3.0)] * 4,
}


def _program(chain: list[tuple[str, Any]], x: Array, device: str) -> Program:
    steps, last = [], "x"
    for number, (name, other) in enumerate(chain):
        arguments = {"x": last} if other is None else {"x1": last, "x2": other}
        steps.append(Step(OPS[name], arguments, [last := f"y{number}"]))
    return Program({"x": x}, steps, [last], device)


def _in(xp: Any, chain: list[tuple[str, Any]], x: Any) -> Any:
    y = x
    for name, other in chain:
        y = getattr(xp, name)(y, *([] if other is None else [x if other == "x" else other]))
    return y


def _through(runner: Runner, program: Program) -> Array:
    [result] = runner.run(program).outputs.values()
    return result


def _by_hand(compiled: Any, x: Array) -> Array:
    return np.asarray(compiled(x))


def run(report: Report) -> None:
    cpu = CpuBackend(BufferPool(1 << 30))
    runner, x = Runner([cpu, XlaBackend(cpu)]), aligned_empty(SIZE, float32)  # as a request's body is
    x[...] = np.random.default_rng(0).uniform(-1, 1, SIZE)
    header = ("chain", "xla ms", "cpu ms", "jax.jit ms", "cpu over xla", "xla over jax.jit")
    report.table("20 elementwise ops on 2^24 float32, from a NumPy array to a NumPy array, once compiled.", *header)
    for name, chain in CHAINS.items():
        contenders = {device: partial(_through, runner, _program(chain, x, device)) for device in ("xla", "cpu")}
        contenders["jit"] = partial(_by_hand, jax.jit(partial(_in, jax.numpy, chain)), x)
        expected = _in(np, chain, x)
        for contender in contenders.values():
            np.testing.assert_allclose(contender(), expected, rtol=1e-5, atol=1e-6)
        times = interleaved({who: partial(seconds, contender) for who, contender in contenders.items()}, 9)
        ahead, behind = ratio(times["cpu"], times["xla"]), ratio(times["xla"], times["jit"])
        report.row(
            name, *(f"{1000 * median(taken):.1f}" for taken in times.values()), f"{ahead:.1f}x", f"{behind:.2f}x"
        )
        if name == "arithmetic":  # fusion saves passes over memory, and nothing of what exp and tanh cost
            report.target(ahead >= 3, f"a chain on xla, {name}: at least 3x cpu")
        report.target(behind <= 1.2, f"a chain on xla, {name}: within 1.2x of jax.jit")
    runner.close()
