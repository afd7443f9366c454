"""Whole calls over loopback, large and small, and the service's memory."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import numpy as np
import psutil

import tensord as td
from benchmarks import clients
from benchmarks.report import Report, in_turns, ratio, seconds
from tensord.spec.dtypes import Array

LARGE, SMALL = 1 << 24, 16


def _sample(size: int) -> Array:
    return np.random.default_rng(0).standard_normal(size, np.float32)


def _drive(name: str, pipe: Connection) -> None:
    """In a process of its own: time as many calls as each message asks for, and answer with their median."""
    samples = {size: _sample(size) for size in (LARGE, SMALL)}
    with clients.CONTENDERS[name]() as call:
        for x in samples.values():
            if (results := call(x)) is not None:
                np.testing.assert_array_equal(np.asarray(results[0]), np.minimum.accumulate(x))
        del results
        pipe.send(None)
        while order := pipe.recv():
            size, count = order
            pipe.send(median(seconds(partial(call, samples[size])) for _ in range(count)))


class _Contender:
    """Its processes are suspended between its turns, since some peers poll while idle and would slow the others."""

    def __init__(self, name: str) -> None:
        self._pipe, theirs = clients.SPAWN.Pipe()
        self._driver = clients.SPAWN.Process(target=_drive, args=(name, theirs))
        self._driver.start()
        theirs.close()
        self._pipe.recv()
        driver = psutil.Process(self._driver.pid)
        self._processes = [driver, *driver.children(recursive=True)]
        for process in self._processes:
            process.suspend()

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        for process in self._processes:
            process.resume()
        yield
        for process in self._processes:
            process.suspend()

    def time(self, size: int, count: int) -> float:
        with self._awake():
            self._pipe.send((SMALL, 5))  # let it catch up on its timers
            self._pipe.recv()
            self._pipe.send((size, count))
            return float(self._pipe.recv())

    def close(self) -> None:
        for process in self._processes:
            process.resume()
        self._pipe.send(None)
        self._driver.join()


def _speed(report: Report) -> None:
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(contextlib.closing(_Contender(name))) for name in clients.CONTENDERS}
        large = in_turns({name: partial(one.time, LARGE, 1) for name, one in running.items()}, 21)
        small = in_turns(
            {name: partial(one.time, SMALL, 20 if name == "Dask" else 300) for name, one in running.items()}, 11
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
        if name.startswith("torch RPC"):
            report.target(ratio(small[name], small["tensord"]) > 1, f"the small call: faster than {name}")
    to_raw = ratio(large["tensord"], large["raw socket"])
    print(f"\nThe large call takes {to_raw:.2f}x the raw socket's time.")
    report.target(to_raw <= 1.25, "the large call: at most 1.25x the raw socket")


def _kernel_figure(pid: int, name: str) -> int:
    [kibibytes] = re.findall(rf"{name}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) << 10


def _memory(report: Report) -> None:
    x = _sample(LARGE)
    with clients.tensord_service() as (url, pid), td.connect(url) as service:
        idle = _kernel_figure(pid, "VmRSS")
        for _ in range(20):
            service.call("cummin", x=x, dim=0)
        peak = _kernel_figure(pid, "VmHWM")
    growth = (peak - idle) / (4 * x.nbytes)
    report.table("The service's memory over 20 large calls.", "idle MiB", "peak MiB", "growth / (input + outputs)")
    report.row(f"{idle >> 20}", f"{peak >> 20}", f"{growth:.2f}x")
    report.target(growth <= 1.2, "peak memory: at most idle + 1.2x (input + outputs)")


def run(report: Report) -> None:
    _speed(report)
    _memory(report)
