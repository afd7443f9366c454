"""cummin of 2^24 float32 through the dispatcher, beside PyTorch and a plain copy, which is the floor on its time."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import numba
import numpy as np
import torch

from benchmarks import scan_cases
from benchmarks.report import Report, interleaved, ratio, seconds
from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array
from tensord.spec.ops import OPS
from tensord.spec.program import Program, Step
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.container import usable_cores
from tensord_service.engine.runner import Runner

SIZE = 1 << 24
WORST_CASE = "falling walk"  # a new minimum at a random position in every SIMD vector; it has no target
LAYOUTS = [((SIZE,), 0), ((4096, 4096), 0), ((4096, 4096), 1), ((SIZE // 64, 64), 0), ((SIZE // 64, 64), 1)]
OPTION_LAYOUTS = [((SIZE,), 0), ((4096, 4096), 1), ((SIZE // 64, 64), 0)]


def _samples(shape: tuple[int, ...], dim: int) -> dict[str, Array]:
    noise = np.random.default_rng(0).standard_normal(shape)
    steps = {"random walk": noise, "falling": -np.ones(shape), WORST_CASE: noise - 0.3}
    kinds = {"random": noise, **{name: step.cumsum(dim) for name, step in steps.items()}}
    return {name: data.astype(np.float32) for name, data in kinds.items()}


def _copy(x: Array, values: Array, indices: Array) -> None:
    for i in range(x.size):
        values[i] = x[i]
        indices[i] = i


def _floor(threads: ThreadPoolExecutor) -> Callable[[Array], None]:
    """Return a loop on every core that reads the input, and writes as many bytes as the scan into reused buffers."""
    loop, cores = numba.njit(nogil=True)(_copy), usable_cores()
    results = [np.array_split(np.ones(SIZE, dtype), cores) for dtype in (np.float32, np.int64)]

    def run(x: Array) -> None:
        first, *others = zip(np.array_split(x.reshape(-1), cores), *results, strict=True)
        futures = [threads.submit(loop, *part) for part in others]
        loop(*first)
        for future in futures:
            future.result()

    return run


def _timed(**workloads: Callable[[], Any]) -> dict[str, Callable[[], float]]:
    return {name: partial(seconds, work) for name, work in workloads.items()}


def _segmented_and_resumed(report: Report, runner: Runner) -> None:
    def scan(name: str, x: Array, dim: int, **options: Array) -> Callable[[], Any]:
        inputs = {"x": x, **options}
        step = Step(OPS[name], OPS[name].complete({"dim": dim, **{f: f"given {f}" for f in inputs}}), None)
        return partial(runner.run, Program({f"given {f}": array for f, array in inputs.items()}, [step], None))

    header = ("op", "shape", "dim", "scan", "tensord ms", "to the plain scan")
    report.table("Segmented and resumed scans of a random walk of 2^24 float32.", *header)
    for name, (shape, dim) in itertools.product(("cummin", "cumsum"), OPTION_LAYOUTS):
        x = _samples(shape, dim)["random walk"]
        for kind, options in scan_cases.options(name, shape, dim).items():
            ours = scan(name, x, dim, **options)
            scan_cases.check(name, x, dim, list(ours().outputs.values()), **options)
            times = interleaved(_timed(ours=ours, plain=scan(name, x, dim)), 31)
            figures = f"{1000 * median(times['ours']):.1f}", f"{ratio(times['ours'], times['plain']):.2f}x"
            report.row(name, str(shape), str(dim), kind, *figures)


def run(report: Report) -> None:
    runner, op = Runner([CpuBackend(BufferPool(1 << 30))]), OPS["cummin"]
    header = ("shape", "dim", "data", "tensord ms", "floor ms", "to the floor", "`torch.cummin`", "with `out=`")
    report.table("cummin of 2^24 float32. PyTorch's columns are its time over tensord's.", *header)
    with ThreadPoolExecutor() as threads:
        floor = _floor(threads)
        for shape, dim in LAYOUTS:
            out = torch.zeros(shape), torch.zeros(shape, dtype=torch.int64)
            for kind, x in _samples(shape, dim).items():
                step = Step(op, op.complete({"x": "x", "dim": dim}), op.outputs)
                ours = partial(runner.run, Program({"x": x}, [step], op.outputs))
                theirs = partial(torch.cummin, torch.from_numpy(x), dim)
                for got, expected in zip(ours().outputs.values(), theirs(), strict=True):
                    np.testing.assert_array_equal(got, expected.numpy())

                near = interleaved(_timed(ours=ours, floor=partial(floor, x)), 31)
                far = interleaved(_timed(ours=ours, fresh=theirs, reused=partial(theirs, out=out)), 3)
                to_floor = ratio(near["ours"], near["floor"])
                fresh, reused = (ratio(far[name], far["ours"]) for name in ("fresh", "reused"))
                times = (f"{1000 * median(near[name]):.1f}" for name in ("ours", "floor"))
                report.row(str(shape), str(dim), kind, *times, f"{to_floor:.2f}x", f"{fresh:.0f}x", f"{reused:.1f}x")

                case, limit = f"{shape} dim {dim}, {kind}", 2.0 if min(shape) <= 64 else 1.3
                if kind != WORST_CASE:
                    report.target(to_floor <= limit, f"{case}: at most {limit}x the floor")
                report.target(fresh >= 5, f"{case}: at least 5x torch.cummin")
                report.target(reused > 1, f"{case}: ahead of torch.cummin with out=")
    _segmented_and_resumed(report, runner)
    runner.close()
