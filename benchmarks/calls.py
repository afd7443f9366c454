"""Whole calls over loopback, large and small, and the service's memory."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from statistics import median

import numpy as np
import psutil

import tensord as td
from benchmarks import clients
from benchmarks.isolation import Isolated
from benchmarks.report import Report, interleaved, ratio
from tensord.spec.dtypes import Array

LARGE, SMALL = 1 << 24, 16


def sample(size: int) -> Array:
    return np.random.default_rng(0).standard_normal(size, np.float32)


@contextlib.contextmanager
def _calls(name: str) -> Iterator[Mapping[str, Callable[[], object]]]:
    samples = {"large": sample(LARGE), "small": sample(SMALL)}
    with clients.CONTENDERS[name]() as call:
        for x in samples.values():
            if (results := call(x)) is not None:
                np.testing.assert_array_equal(np.asarray(results[0]), np.minimum.accumulate(x))
        del results
        yield {size: partial(call, x) for size, x in samples.items()}


def _speed(report: Report) -> None:
    with contextlib.ExitStack() as stack:
        running = {
            name: stack.enter_context(contextlib.closing(Isolated(partial(_calls, name), ("small", 5))))
            for name in clients.CONTENDERS
        }
        large = interleaved({name: partial(contender.time, "large", 1) for name, contender in running.items()}, 21)
        small = interleaved(
            {
                name: partial(contender.time, "small", 20 if name == "Dask" else 300)
                for name, contender in running.items()
            },
            11,
        )

    title = "One cummin call: large is 64 MiB up and 192 MiB down, small is 16 elements. Ratios are to tensord's time."
    report.table(title, "client", "large ms", "ratio", "small µs", "ratio")
    for name in clients.CONTENDERS:
        report.row(
            name,
            f"{1e3 * median(large[name]):.0f}",
            f"{ratio(large[name], large['tensord']):.2f}x",
            f"{1e6 * median(small[name]):.0f}",
            f"{ratio(small[name], small['tensord']):.2f}x",
        )

    print()
    for call, times, name, peer, limit in (
        ("the small call", small, "tensord", "torch RPC, shared memory", 0.9),
        ("the small call", small, "tensord", "torch RPC, TCP", 1),
        ("the large call", large, "tensord", "raw socket", 1.25),
        ("the large call over TLS", large, "tensord, TLS", "raw TLS socket", 1.25),
    ):
        measured = ratio(times[name], times[peer])
        print(f"Against {peer}, {call} takes {measured:.2f}x the time.")
        report.target(measured <= limit, f"{call}: at most {limit}x the time of {peer}")


def tree_memory(pid: int) -> int:
    """Return the proportional set size of a process and its descendants, in which a shared page counts once."""
    root, total = psutil.Process(pid), 0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def peak_tree_memory(pid: int, work: Callable[[], object]) -> int:
    """Return the peak of `tree_memory` while the work runs. It is sampled, because Linux keeps no such peak."""
    with ThreadPoolExecutor(1) as thread:
        running, peak = thread.submit(work), 0
        while wait([running], timeout=0.005).not_done:
            peak = max(peak, tree_memory(pid))
        running.result()
    return max(peak, tree_memory(pid))


def _memory(report: Report) -> None:
    x = sample(LARGE)
    with clients.tensord_service() as (url, pid), td.connect(url) as service:
        service.call("cummin", x=sample(SMALL), dim=0)  # so that the tenant's worker is among the idle processes
        idle = tree_memory(pid)
        peak = max(peak_tree_memory(pid, partial(service.call, "cummin", x=x, dim=0)) for _ in range(20))
    growth = (peak - idle) / (4 * x.nbytes)
    title = "The proportional set size of all the service's processes, over 20 large calls."
    report.table(title, "idle MiB", "peak MiB", "growth / (input + outputs)")
    report.row(f"{idle >> 20}", f"{peak >> 20}", f"{growth:.2f}x")
    report.target(growth <= 1.2, "peak memory: at most idle + 1.2x (input + outputs)")


def run(report: Report) -> None:
    _speed(report)
    _memory(report)
