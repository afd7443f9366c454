"""cummin and cumsum of 2^26 float32 on a card, beside a copy, PyTorch, JAX and CuPy. It imports no web package."""

import os
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from benchmarks.report import Report, in_turns, ratio
from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array
from tensord.spec.errors import DeviceError
from tensord.spec.ops import OPS
from tensord_service.backends.cuda.backend import CudaBackend
from tensord_service.backends.cuda.card import Card
from tensord_service.backends.cuda.scans import Scan

SIZE = 1 << 26
SHAPES = [(SIZE,), (8192, 8192), (SIZE // 64, 64), (64, SIZE // 64), (SIZE // 4, 4)]
LAYOUTS = [(shape, dim) for shape in SHAPES for dim in range(len(shape))]
LIMITS = {"cummin": (1.2, 1.5), "cumsum": (1.5, 1.9)}  # times the copy, in one pass and in two


def first_card() -> Card | None:
    try:
        return CudaBackend(BufferPool(0)).find("cuda")
    except DeviceError as error:
        print(f"\nSkipped: {error}")
        return None


def _batch(start: Callable[[], Any], wait: Callable[[Any], object], count: int) -> float:
    """Seconds for each of `count` calls in a row. The card works while the host queues the next."""
    began = time.perf_counter()
    for _ in range(count - 1):
        start()
    wait(start())
    return (time.perf_counter() - began) / count


def _timer(start: Callable[[], Any], wait: Callable[[Any], object]) -> Callable[[], float]:
    _batch(start, wait, 1)
    return partial(_batch, start, wait, 20 if _batch(start, wait, 1) < 0.005 else 1)


def _peers(op: str, x: Array, dim: int) -> dict[str, Callable[[], float]]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import cupy
    import jax
    import torch

    jax.config.update("jax_enable_x64", True)

    def pairs(values: Any) -> Any:
        """`lax.cummin` gives no indices, so this is the scan that a JAX user would write."""

        def combine(old: Any, new: Any) -> Any:
            wins = (new[0] <= old[0]) | (new[0] != new[0])
            return jax.numpy.where(wins, new[0], old[0]), jax.numpy.where(wins, new[1], old[1])

        return jax.lax.associative_scan(combine, (values, jax.lax.broadcasted_iota("int64", x.shape, dim)), axis=dim)

    def idle(_: object) -> None:
        torch.cuda.synchronize()

    source = torch.zeros(2 * SIZE if op == "cummin" else SIZE, device="cuda")  # a copy moves the scan's bytes
    timers = {
        "copy": _timer(partial(torch.empty_like(source).copy_, source), idle),
        "PyTorch": _timer(partial(getattr(torch, op), torch.from_numpy(x).cuda(), dim), idle),
    }
    if op == "cumsum":
        return timers | {"CuPy": _timer(partial(cupy.cumsum, cupy.asarray(x), dim), idle)}
    return timers | {
        "JAX": _timer(partial(jax.jit(pairs), jax.device_put(x, jax.devices("gpu")[0])), jax.block_until_ready)
    }


def run(report: Report) -> None:
    if (card := first_card()) is None:
        return
    walk = np.random.default_rng(0).standard_normal(SIZE).cumsum().astype(np.float32)
    for op, limits in LIMITS.items():
        header = ("shape", "dim", "passes", "tensord ms", "to a copy", "PyTorch", "JAX" if op == "cummin" else "CuPy")
        report.table(
            f"{op} of 2^26 float32 on {card.driver.model}. A peer's column is its time over tensord's.", *header
        )
        for shape, dim in LAYOUTS:
            x = walk.reshape(shape)
            scan = Scan(OPS[op], OPS[op].complete({"x": card.upload(x), "dim": dim}))
            got = card.download(card.run(scan.launch)[0])
            expected = np.minimum.accumulate(x, dim) if op == "cummin" else x.cumsum(dim, np.float64)
            np.testing.assert_allclose(got, expected, rtol=1e-6 * (op == "cumsum"), atol=1e-2 * (op == "cumsum"))

            ours = card.run(partial(_timer, scan.launch, lambda _: card.driver.mark()()))
            times = in_turns({"ours": partial(card.run, ours), **_peers(op, x, dim)}, 7)
            to_copy, passes = ratio(times["ours"], times["copy"]), 1 + (scan.plan.pieces > 1)
            peers = [ratio(times[name], times["ours"]) for name in header[-2:]]
            figures = (f"{1000 * median(times['ours']):.3f}", *[f"{figure:.2f}x" for figure in (to_copy, *peers)])
            report.row(str(shape), str(dim), str(passes), *figures)

            case, limit = f"{op} {shape} dim {dim}", limits[passes - 1]
            report.target(to_copy <= limit, f"{case}: at most {limit}x a copy")
            report.target(op == "cumsum" or min(peers) >= 1 / 1.05, f"{case}: behind no peer by more than 5%")
