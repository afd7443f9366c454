"""cummin forward and backward on (4096, 4096) float32 through the dispatcher, beside PyTorch."""

from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.report import Report, interleaved, ratio, seconds
from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array
from tensord.spec.ops import OPS
from tensord.spec.program import Program, Step
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.engine.runner import Runner

SHAPE = (4096, 4096)


def _program(x: Array, dim: int) -> Program:
    def step(name: str, *out: str, **arguments: Any) -> Step:
        return Step(OPS[name], OPS[name].complete(arguments), out)

    steps = [
        step("cummin", "values", "indices", x="x", dim=dim),
        step("sum", "total", x="values"),
        step("grad", "slope", y="total", wrt=("x",)),
    ]
    return Program({"x": x}, steps, ["slope"], requires_grad=["x"])


def _pytorch(x: Array, dim: int) -> Any:
    leaf = torch.from_numpy(x).requires_grad_()
    return torch.autograd.grad(torch.cummin(leaf, dim).values.sum(), leaf)[0]


def run(report: Report) -> None:
    runner, noise = Runner([CpuBackend(BufferPool(1 << 30))]), np.random.default_rng(0).standard_normal(SHAPE)
    header = ("dim", "data", "tensord ms", "PyTorch ms", "PyTorch over tensord")
    report.table(f"cummin of {SHAPE} float32, and the gradient of the sum of its values.", *header)
    for dim in (0, 1):
        for kind, data in {"random": noise, "random walk": noise.cumsum(dim)}.items():
            x = data.astype(np.float32)
            ours, theirs = partial(runner.run, _program(x, dim)), partial(_pytorch, x, dim)
            np.testing.assert_array_equal(ours().outputs["slope"], theirs().numpy())
            times = interleaved({"ours": partial(seconds, ours), "theirs": partial(seconds, theirs)}, 9)
            ahead = ratio(times["theirs"], times["ours"])
            report.row(str(dim), kind, *(f"{1000 * median(taken):.1f}" for taken in times.values()), f"{ahead:.1f}x")
            report.target(ahead >= 3, f"cummin forward and backward, dim {dim}, {kind}: at least 3x PyTorch")
    runner.close()
