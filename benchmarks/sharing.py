"""A shared service: small calls beside heavy ones, many tenants, jobs of ten times the size, and refusals."""

import contextlib
import gzip
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from statistics import median, quantiles
from typing import Any

import httpx
import numpy as np

import tensord as td
from benchmarks import clients
from benchmarks.calls import peak_tree_memory, tree_memory
from benchmarks.isolation import SPAWN
from benchmarks.report import Report, seconds

SCANNERS, SCANNED, CALLS, TENANTS = 4, 1 << 25, 3000, 20


def _step(op: str, out: str, **arguments: Any) -> dict[str, Any]:
    return {"op": op, "args": arguments, "out": out.split()}


def _http(url: str, key: str) -> httpx.Client:
    return httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=600, trust_env=False)


def _saturate(url: str, key: str, pipe: Connection) -> None:
    times: list[float] = []
    with _http(url, key) as http:
        created = http.post(
            "/v1/run", json={"steps": [_step("random.normal", "x", shape=SCANNED, seed=0)], "keep": ["x"]}
        )
        program = {"steps": [_step("cummin", "low at", x={"ref": created.json()["kept"]["x"]["ref"]}, dim=0)]}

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
            alone, (pipe, child_pipe) = _small_calls(service, size), SPAWN.Pipe()
            other = SPAWN.Process(target=_saturate, args=(url, os.environ[clients.OTHER_KEY], child_pipe))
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
    """Give each run a new program. Otherwise only the shorter of the two would fit in the plan cache."""

    def body(addend: int) -> str:
        steps = [_step("add", f"x{n + 1}", x1=f"x{n}", x2=addend) for n in range(count)]
        return json.dumps({"inputs": {"x0": [0] * 16}, "steps": steps, "fetch": [f"x{count}"]})

    bodies = iter([body(addend) for addend in range(6)])
    return lambda: http.post("/v1/run", content=next(bodies)).raise_for_status()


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
                    http.post("/v1/run", json={})  # so that the tenant's worker is among the idle processes
                    idle, work = tree_memory(pid), prepare(service, http, count)
                    times.append(median(seconds(work) for _ in range(1 if name == "names" else 5)))
                    peak = tree_memory(pid) if name == "names" else peak_tree_memory(pid, work)
                grown.append((peak - idle) / 2**20)
        cells = [
            *[f"{1000 * elapsed:.0f}" for elapsed in times],
            f"{times[1] / times[0]:.1f}x",
            *[f"{n:.0f}" for n in grown],
        ]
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


def _heavy(url: str, key: str) -> Iterator[tuple[str, Callable[[], object]]]:
    with _http(url, key) as http, td.connect(url, api_key=key) as service:

        def post(path: str, body: bytes) -> Callable[[], object]:
            return lambda: http.post(path, content=body).raise_for_status()

        steps = [_step("random.normal", "a", shape=[7000, 7000], seed=0), _step("linalg.slogdet", "sign log", x="a")]
        yield "`slogdet` of 7,000 by 7,000", post("/v1/run", json.dumps({"steps": steps}).encode())
        yield "59 MB of JSON", post("/v1/ops/sum", b'{"x": [' + b"0.12345678," * 5_360_000 + b"0]}")
        yield "the large call", partial(service.call, "cummin", x=np.ones(1 << 24, np.float32), dim=0)
        yield "an upload of 1 GB", partial(service.call, "sum", x=np.ones(250_000_000, np.float32))
        yield "a download of 1 GB", partial(service.call, "ones", shape=125_000_000)
        chain = [_step("cummin", f"x{n + 1} i{n}", x=f"x{n}", dim=0) for n in range(20)]
        program = {"inputs": {"x0": [1.0] * 5000}, "steps": chain, "keep": ["x20"], "device": "xla"}
        yield "importing JAX, and a compile", post("/v1/run", json.dumps(program).encode())


def _send_heavy(url: str, key: str, pipe: Connection) -> None:
    for name, request in _heavy(url, key):
        pipe.send(name)
        pipe.send(seconds(request))
    pipe.send(None)


def _stalls(report: Report) -> None:
    title = "The longest small call of another tenant, and the longest `/healthz`, beside one heavy request."
    report.table(title, "request", "its seconds", "small call, ms", "`/healthz`, ms")
    with clients.tensord_service() as (url, _), td.connect(url) as service, _http(url, "none") as http:
        probes = partial(service.call, "cummin", x=np.ones(16, np.float32), dim=0), partial(http.get, "/healthz")
        (pipe, child_pipe), _ = SPAWN.Pipe(), [probe() for probe in probes]
        other = SPAWN.Process(target=_send_heavy, args=(url, os.environ[clients.OTHER_KEY], child_pipe))
        other.start()
        while name := pipe.recv():
            times = [[seconds(probe) for probe in probes]]
            while not pipe.poll(0.002):
                times.append([seconds(probe) for probe in probes])
            longest = np.max(times, axis=0)
            report.row(name, f"{pipe.recv():.2f}", *[f"{1000 * stall:.0f}" for stall in longest])
            report.target(longest.max() < 0.25, f"beside {name}: no stall of 0.25 s")
        other.join()


def _tenants(report: Report) -> None:
    title = f"{TENANTS} tenants, one after another, each make a first small call and keep a small tensor."
    report.table(title, "first call: median ms", "longest ms", "idle service, MiB", "MiB for each tenant")
    with clients.tensord_service(tenants=TENANTS) as (url, pid), contextlib.ExitStack() as connections:
        idle, times, x = tree_memory(pid), [], np.ones(16, np.float32)
        for key in os.environ[clients.ALL_KEYS].split():
            service = connections.enter_context(td.connect(url, api_key=key))
            times.append(seconds(partial(service.call, "cummin", x=x, dim=0)))
            steps = [_step("exp", "y", x=x.tolist())]
            connections.enter_context(_http(url, key)).post("/v1/run", json={"steps": steps, "keep": ["y"]})
        each = (tree_memory(pid) - idle) / TENANTS
    report.row(f"{1000 * median(times):.0f}", f"{1000 * max(times):.0f}", f"{idle >> 20}", f"{each / 2**20:.0f}")


def run(report: Report) -> None:
    _stalls(report)
    _tenants(report)
    _neighbours(report)
    _growth(report)
    _refusals(report)
