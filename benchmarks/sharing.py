"""A shared service: small calls beside a tenant who saturates it, jobs of ten times the size, and refusals."""

import gzip
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import httpx
import numpy as np

import tensord as td
from benchmarks import clients
from benchmarks.calls import kernel_figure
from benchmarks.isolation import SPAWN
from benchmarks.report import Report, seconds

SCANNERS, SCANNED, CALLS = 4, 1 << 25, 3000


def _step(op: str, out: str, **arguments: Any) -> dict[str, Any]:
    return {"op": op, "args": arguments, "out": out.split()}


def _http(url: str, key: str) -> httpx.Client:
    return httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=600, trust_env=False)


def _saturate(url: str, key: str, pipe: Connection) -> None:
    times: list[float] = []
    with _http(url, key) as http:
        made = http.post("/v1/run", json={"steps": [_step("random.normal", "x", shape=SCANNED, seed=0)], "keep": ["x"]})
        program = {"steps": [_step("cummin", "low at", x={"ref": made.json()["kept"]["x"]["ref"]}, dim=0)]}

        def scan() -> None:
            while not pipe.poll():
                times.append(seconds(lambda: http.post("/v1/run", json=program).raise_for_status()))

        threads = [threading.Thread(target=scan) for _ in range(SCANNERS)]
        for thread in threads:
            thread.start()
        time.sleep(2)
        pipe.send(None)
        for thread in threads:
            thread.join()
    pipe.send(median(times))


def _small_calls(service: td.Service, size: int) -> list[float]:
    x, times = np.ones(size, np.float32), []
    for _ in range(CALLS):
        times.append(seconds(partial(service.call, "cummin", x=x, dim=0)))
        time.sleep(0.001)
    return times


def _neighbours(report: Report) -> None:
    title = f"Small calls while another tenant keeps {SCANNERS} scans of 2^25 resident float64 going."
    report.table(title, "elements", "alone: median ms", "p99", "beside: median ms", "p99", "one scan, ms")
    with clients.tensord_service() as (url, _), td.connect(url) as service:
        for size in (16, 50_000):
            alone, (pipe, theirs) = _small_calls(service, size), SPAWN.Pipe()
            other = SPAWN.Process(target=_saturate, args=(url, os.environ[clients.OTHER_KEY], theirs))
            other.start()
            pipe.recv()
            beside = _small_calls(service, size)
            pipe.send(None)
            scan = pipe.recv()
            other.join()
            figures = [figure for times in (alone, beside) for figure in (median(times), quantiles(times, n=100)[98])]
            report.row(f"{size:,}", *[f"{1000 * figure:.2f}" for figure in figures], f"{1000 * scan:.0f}")
            report.target(figures[-1] < max(scan / 10, 0.025), f"{size} elements beside scans: p99 under 25 ms")


def _elements(service: td.Service, http: httpx.Client, count: int) -> Callable[[], object]:
    return partial(service.call, "cummin", x=np.ones(count, np.float32), dim=0)


def _steps(service: td.Service, http: httpx.Client, count: int) -> Callable[[], object]:
    steps = [_step("add", f"x{n + 1}", x1=f"x{n}", x2=1) for n in range(count)]
    body = json.dumps({"inputs": {"x0": [0] * 16}, "steps": steps, "fetch": [f"x{count}"]})
    return lambda: http.post("/v1/run", content=body).raise_for_status()


def _names(service: td.Service, http: httpx.Client, count: int) -> Callable[[], object]:
    def work() -> None:
        for begin in range(0, count, 100):
            service.tensors.update({f"t/{n}": np.full(16, n) for n in range(begin, begin + 100)})
        assert sum(int(service.tensors.read(name)[0]) for name in service.tensors) == sum(range(count))

    return work


def _growth(report: Report) -> None:
    report.table("Ten times the size, on a fresh service.", "job", "size", "ms", "10x: ms", "ratio", "MiB", "10x: MiB")
    for name, prepare, usual in (("elements", _elements, 1 << 22), ("steps", _steps, 10_000), ("names", _names, 1000)):
        times, grown = [], []
        for count in (usual, 10 * usual):
            with clients.tensord_service() as (url, pid), td.connect(url) as service:
                with _http(url, os.environ["TENSORD_API_KEY"]) as http:
                    idle, work = kernel_figure(pid, "VmRSS"), prepare(service, http, count)
                    Path(f"/proc/{pid}/clear_refs").write_text("5")  # the peak starts again
                    times.append(median(seconds(work) for _ in range(1 if name == "names" else 5)))
                grown.append((kernel_figure(pid, "VmHWM") - idle) / 2**20)
        cells = [*[f"{1000 * own:.0f}" for own in times], f"{times[1] / times[0]:.1f}x", *[f"{n:.0f}" for n in grown]]
        report.row(name, f"{usual:,}", *cells)
        report.target(times[1] <= 12 * times[0], f"ten times the {name}: at most twelve times the time")
        report.target(grown[1] <= 12 * max(grown[0], 1), f"ten times the {name}: at most twelve times the memory")


def _refused() -> Iterator[tuple[str, dict[str, Any]]]:
    def program(*steps: dict[str, Any], **fields: Any) -> dict[str, Any]:
        return {"content": json.dumps({"steps": steps, **fields})}

    yield "a JSON body", {"content": bytes(65 << 20)}
    yield "a chunked one", {"content": (bytes(1 << 20) for _ in range(65))}
    headers = {"content-encoding": "gzip", "content-type": "application/x-safetensors"}
    yield "a compressed body of 10 GiB", {"content": gzip.compress(bytes(1 << 26)) * 160, "headers": headers}
    yield "JSON depth, at the end of 60 MiB", {"content": b"[" + b"0.12345678," * 5_700_000 + b"[" * 200}
    yield "rank", program(_step("ones", "x", shape=[1] * 65))
    yield "elements", program(_step("ones", "x", shape=[0, 2**62, 2**62]))
    yield "steps", program(*[_step("abs", f"y{n}", x="x") for n in range(131_073)], inputs={"x": [1]})
    yield "work", program(_step("ones", "x", shape=[9000, 9000]), _step("linalg.svd", "u s v", x="x"))
    yield "memory", program(_step("ones", "x", shape=2**36))
    yield "modes", program(modes=["trace"] * 100_000)
    yield "an expression", program(_step("ones", "x", shape=["1+" * 10**6 + "1"]))


def _refusals(report: Report) -> None:
    report.table("Refusals at the default limits, with the upload.", "limit", "ms")
    with clients.tensord_service() as (url, _), _http(url, os.environ["TENSORD_API_KEY"]) as http:
        for name, request in _refused():
            started = time.perf_counter()
            assert http.post("/v1/run", **request).status_code == 413, name
            report.row(name, f"{1000 * (taken := time.perf_counter() - started):.0f}")
            report.target(taken < 1, f"refusing {name}: within a second")


def run(report: Report) -> None:
    _neighbours(report)
    _growth(report)
    _refusals(report)
