"""cummin and cumsum of 2^26 float32 on a card, beside a copy, PyTorch, JAX and CuPy. It imports no web package."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, TypeAlias

import numpy as np

from benchmarks import scan_cases
from benchmarks.report import Report, interleaved, ratio
from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array
from tensord.spec.errors import DeviceError
from tensord.spec.ops import OPS
from tensord_service.backends.cuda.backend import CudaBackend
from tensord_service.backends.cuda.device import CudaDevice
from tensord_service.backends.cuda.scans import Scan

Timer: TypeAlias = Callable[[], float]

SIZE = 1 << 26
SHAPES = [(SIZE,), (8192, 8192), (SIZE // 64, 64), (64, SIZE // 64), (SIZE // 4, 4)]
LAYOUTS = [(shape, dim) for shape in SHAPES for dim in range(len(shape))]
OPTION_LAYOUTS = [((SIZE,), 0), ((8192, 8192), 1), ((SIZE // 64, 64), 0)]
LIMITS = {"cummin": (1.2, 1.5), "cumsum": (1.5, 1.9)}  # times the copy, in one pass and in two


def first_gpu() -> CudaDevice | None:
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


def _timer(start: Callable[[], Any], wait: Callable[[Any], object]) -> Timer:
    _batch(start, wait, 1)
    return partial(_batch, start, wait, 20 if _batch(start, wait, 1) < 0.005 else 1)


def _copy(op: str) -> Timer:
    """A copy of this many floats moves the bytes that the scan must."""
    import cupy

    source = cupy.zeros(2 * SIZE if op == "cummin" else SIZE, np.float32)
    start = partial(cupy.empty_like(source).data.copy_from_device_async, source.data, source.nbytes)
    return _timer(start, lambda _: cupy.cuda.Device().synchronize())


def _cupy(op: str, x: Array, dim: int) -> Timer:
    import cupy

    return _timer(partial(cupy.cumsum, cupy.asarray(x), dim), lambda _: cupy.cuda.Device().synchronize())


def _pytorch(op: str, x: Array, dim: int) -> Timer | None:
    import torch

    if not torch.cuda.is_available():
        return None
    return _timer(partial(getattr(torch, op), torch.from_numpy(x).cuda(), dim), lambda _: torch.cuda.synchronize())


def _jax(op: str, x: Array, dim: int) -> Timer | None:
    """`lax.cummin` gives no indices, so this is the scan that a JAX user would write."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    jax.config.update("jax_enable_x64", True)
    if jax.default_backend() != "gpu":
        return None

    def combine(old: Any, new: Any) -> Any:
        wins = (new[0] <= old[0]) | (new[0] != new[0])
        return jax.numpy.where(wins, new[0], old[0]), jax.numpy.where(wins, new[1], old[1])

    def scan(values: Any) -> Any:
        return jax.lax.associative_scan(combine, (values, jax.lax.broadcasted_iota("int64", x.shape, dim)), axis=dim)

    return _timer(partial(jax.jit(scan), jax.device_put(x)), jax.block_until_ready)


PEERS = {"cummin": {"PyTorch": _pytorch, "JAX": _jax}, "cumsum": {"PyTorch": _pytorch, "CuPy": _cupy}}


def _ours(card: CudaDevice, op: str, x: Array, dim: int, **options: Array) -> tuple[Timer, int]:
    """With its number of passes. A carry is checked as the scan is made, and that is not timed."""
    tensors = {name: card.upload(array) for name, array in {"x": x, **options}.items()}
    scan = Scan(OPS[op], OPS[op].complete({**tensors, "dim": dim}))
    scan_cases.check(op, x, dim, [card.download(result) for result in card.run(scan.launch)], **options)
    timer = card.run(partial(_timer, scan.launch, lambda _: card.driver.mark()()))
    return partial(card.run, timer), 1 + (scan.plan.pieces > 1)


def _segmented_and_resumed(report: Report, card: CudaDevice, walk: Array) -> None:
    title = f"Segmented and resumed scans of 2^26 float32 on {card.driver.model}."
    report.table(title, "op", "shape", "dim", "scan", "tensord ms", "to a copy")
    for op, (shape, dim) in itertools.product(LIMITS, OPTION_LAYOUTS):
        for kind, options in scan_cases.options(op, shape, dim).items():
            times = interleaved({"ours": _ours(card, op, walk.reshape(shape), dim, **options)[0], "copy": _copy(op)}, 7)
            figures = f"{1000 * median(times['ours']):.3f}", f"{ratio(times['ours'], times['copy']):.2f}x"
            report.row(op, str(shape), str(dim), kind, *figures)


def run(report: Report) -> None:
    if (card := first_gpu()) is None:
        return
    walk = np.random.default_rng(0).standard_normal(SIZE).cumsum().astype(np.float32)
    for op, limits in LIMITS.items():
        title = f"{op} of 2^26 float32 on {card.driver.model}. A peer's column is its time over tensord's."
        report.table(title, "shape", "dim", "passes", "tensord ms", "to a copy", *PEERS[op])
        for shape, dim in LAYOUTS:
            x = walk.reshape(shape)
            ours, passes = _ours(card, op, x, dim)
            timers: dict[str, Timer] = {"ours": ours, "copy": _copy(op)}
            for name, peer in PEERS[op].items():
                with contextlib.suppress(ImportError):
                    if timer := peer(op, x, dim):
                        timers[name] = timer
            times = interleaved(timers, 7)
            to_copy = ratio(times["ours"], times["copy"])
            peers = {name: ratio(times[name], times["ours"]) for name in PEERS[op] if name in times}
            shown = [f"{peers[name]:.2f}x" if name in peers else "not measured" for name in PEERS[op]]
            report.row(
                str(shape), str(dim), str(passes), f"{1000 * median(times['ours']):.3f}", f"{to_copy:.2f}x", *shown
            )

            case, limit = f"{op} {shape} dim {dim}", limits[passes - 1]
            report.target(to_copy <= limit, f"{case}: at most {limit}x a copy")
            for name, figure in peers.items() if op == "cummin" else ():
                report.target(figure >= 1 / 1.05, f"{case}: behind {name} by at most 5%")
    _segmented_and_resumed(report, card, walk)
