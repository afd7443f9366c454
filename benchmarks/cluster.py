"""Workers that are pinned to a core each: whole programs on one and on two, and a sharded scan."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import median
from typing import Any, TypeAlias
from unittest import mock

import httpx
import numpy as np
import psutil

import tensord as td
from benchmarks import clients
from benchmarks.isolation import Isolated, Setup
from benchmarks.report import Report, interleaved, ratio
from tensord.spec.dtypes import Array

Workloads: TypeAlias = Iterator[Mapping[str, Callable[[], object]]]

SCANNED, ROUNDS = 1 << 26, 100
DASK_CHUNKS = (1 << 23, 1 << 24, 1 << 25)
_DASK = [
    f"{method}, chunks of 2^{size.bit_length() - 1}" for method in ("sequential", "blelloch") for size in DASK_CHUNKS
]


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))[:2]


@contextmanager
def _node(*words: str, core: int | None = None) -> Iterator[str]:
    """Start a node of the cluster, and yield the address that it prints."""
    pinned = [] if core is None else ["taskset", "--cpu-list", str(core)]
    command = [*pinned, sys.executable, "-m", "tensord", *words, "--log-level=error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().split()[-1]
        finally:
            process.kill()


@contextmanager
def _service(workers: int) -> Iterator[str]:
    """Start a service on two cores. With no workers, it has no scheduler either."""
    with ExitStack() as running:
        running.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, _cores())
        flags = []
        if workers:
            flags = [f"--scheduler={running.enter_context(_node('scheduler', '--port=0'))}"]
            spill = f"--spill-dir={running.enter_context(tempfile.TemporaryDirectory())}"
            for core in _cores()[:workers]:
                running.enter_context(_node("worker", *flags, spill, core=core))
        url = running.enter_context(clients.tensord_service(*flags))[0]
        key = {"authorization": f"Bearer {os.environ['TENSORD_API_KEY']}"}
        while len(httpx.get(f"{url}/v1/devices", headers=key, trust_env=False).json()["workers"]) < workers:
            time.sleep(0.2)
        yield url


def _repeated_sort(xp: Any, x: Any) -> Any:
    for _ in range(ROUNDS):
        x = xp.sort(xp.sin(x * 3.7 + 1), stable=True)
    return x.sum()


@contextmanager
def _programs(workers: int) -> Workloads:
    with _service(workers) as url, ThreadPoolExecutor(2) as both, ExitStack() as opened:
        service = opened.enter_context(td.connect(url))

        def program(count: int) -> float:
            with td.connect(url):
                return float(_repeated_sort(td, td.linspace(0, 1, count)))

        def small() -> object:
            return service.call("cummin", x=np.ones(1 << 16, np.float32), dim=0)

        np.testing.assert_allclose(program(1 << 17), _repeated_sort(np, np.linspace(0, 1, 1 << 17)))
        yield {"wake": small, "two": lambda: list(both.map(program, [1 << 20] * 2))}


def _walk() -> Array:
    return np.random.default_rng(0).standard_normal(SCANNED, np.float32).cumsum(dtype=np.float32)


@contextmanager
def _tensord_scan(workers: int) -> Workloads:
    with _service(workers) as url, td.connect(url, device="cluster" if workers else "cpu"):
        x = td.asarray(data := _walk())
        values, indices = (result.numpy() for result in td.cummin(x, 0))
        assert (values == np.minimum.accumulate(data)).all()
        assert (data[indices] == values).all()
        del values, indices, data

        def scan() -> None:
            td.sync(*td.cummin(x, 0))
            td.sync()  # which releases the results, as the peers do within their time

        yield {"wake": scan, "scan": scan}


@contextmanager
def _dask_scan() -> Workloads:
    import dask.array as da
    import distributed

    os.sched_setaffinity(0, cores := _cores())
    with clients.dask_client(workers=2, threads=1) as client:
        for address, core in zip(client.scheduler_info()["workers"], cores, strict=True):
            client.run(_pin, core, workers=[address])
        data, workloads = _walk(), {}

        def scan(x: Any, method: str) -> Any:
            result = da.reductions.cumreduction(
                np.minimum.accumulate, np.minimum, np.inf, x, 0, np.float32, method=method, preop=np.min
            ).persist()
            distributed.wait(result)
            return result

        for name, (method, size) in zip(
            _DASK, [(m, n) for m in ("sequential", "blelloch") for n in DASK_CHUNKS], strict=True
        ):
            parts = client.scatter(np.split(data, SCANNED // size), hash=False)
            x = da.concatenate([da.from_delayed(part, (size,), np.float32) for part in parts]).persist()
            assert (scan(x, method).compute() == np.minimum.accumulate(data)).all()
            workloads[name] = partial(_scan_and_release, partial(scan, x, method), x, client)
        yield {"wake": workloads[_DASK[0]], **workloads}


def _scan_and_release(scan: Callable[[], Any], x: Any, client: Any) -> None:
    """Scan, and wait until the result is freed. Dask names tasks by their work, and would otherwise reuse it."""
    keys = [future.key for future in client.futures_of(scan())]
    while any(client.who_has(keys).values()):
        time.sleep(0.001)


def _pin(core: int) -> None:
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [core])


def _isolated(stack: ExitStack, setup: Setup) -> Isolated:
    return stack.enter_context(closing(Isolated(setup, ("wake", 2))))


def _whole_programs(report: Report) -> None:
    with ExitStack() as stack:
        running = {str(count): _isolated(stack, partial(_programs, count)) for count in (1, 2)}
        times = interleaved({name: partial(contender.time, "two", 1) for name, contender in running.items()}, 5)
        smalls = [contender.time("wake", 200) for contender in running.values()]
    report.table("Two independent programs at once.", "workers", "seconds", "speed-up", "a small call on a worker, ms")
    for (name, samples), small in zip(times.items(), smalls, strict=True):
        report.row(name, f"{median(samples):.2f}", f"{ratio(times['1'], samples):.2f}x", f"{1e3 * small:.1f}")
    report.target(ratio(times["1"], times["2"]) >= 1.7, "two programs on two workers: at least 1.7x one worker")


def _sharded_scan(report: Report) -> None:
    with ExitStack() as stack:
        ours, alone = (_isolated(stack, partial(_tensord_scan, count)) for count in (2, 0))
        dask = _isolated(stack, _dask_scan)
        contenders = {
            "tensord, two workers": partial(ours.time, "scan", 5),
            "tensord, one process": partial(alone.time, "scan", 5),
        }
        times = interleaved(contenders | {f"dask.array, {name}": partial(dask.time, name, 1) for name in _DASK}, 7)
    sharded, single, *peers = times.values()
    report.table("cummin of a resident random walk of 2^26 float32.", "contender", "ms", "to two workers")
    for name, samples in times.items():
        report.row(name, f"{1e3 * median(samples):.0f}", f"{ratio(samples, sharded):.2f}x")
    report.target(all(ratio(samples, sharded) > 1 for samples in peers), "the sharded scan: ahead of dask.array")
    report.target(ratio(sharded, single) <= 2.5, "the sharded scan: within 2.5x of one process")


def _overheads(report: Report) -> None:
    report.table(
        "The processor time of work that computes next to nothing, in ms.", "work", "API server", "scheduler", "workers"
    )
    with mock.patch.dict(os.environ, TENSORD_CHUNK_SIZE="1"), _service(2) as url, td.connect(url) as service:
        nodes, x = psutil.Process().children(), np.ones(1 << 16, np.uint8)

        def spent() -> Array:
            roles = [[node for node in nodes if role in node.cmdline()] for role in ("serve", "scheduler", "worker")]
            return np.array([sum([sum(node.cpu_times()[:2]) for node in role]) for role in roles])

        workloads: list[tuple[str, Callable[[], object], int, int]] = [
            ("a program on a worker", partial(service.call, "max", x=x), 500, 1),
            ("a task on a chunk", lambda: td.sync(td.ones(2000, device="cluster")), 3, 2000),
        ]
        for name, work, calls, each in workloads:
            work()
            before = spent()
            for _ in range(calls):
                work()
            report.row(name, *[f"{1e3 * total / calls / each:.2f}" for total in spent() - before])


def run(report: Report) -> None:
    _sharded_scan(report)
    _whole_programs(report)
    _overheads(report)
