"""Work on resident tensors: a chain of small ops beside the peers, and loops and large ops beside local NumPy."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any, TypeAlias

import numpy as np

import tensord as td
from benchmarks import clients
from benchmarks.isolation import Isolated, Setup
from benchmarks.report import Report, interleaved, ratio
from tensord.spec.dtypes import Array

Workloads: TypeAlias = Iterator[Mapping[str, Callable[[], object]]]

CHAIN = [(operator.mul, 1.01), (operator.add, 0.5)] * 50
LARGE: dict[str, Callable[[Any, Any, Any], Any]] = {
    "a + b": lambda xp, a, b: a + b,
    "a * 2 + b": lambda xp, a, b: a * 2 + b,
    "a.T + b": lambda xp, a, b: a.T + b,
    "exp(a)": lambda xp, a, b: xp.exp(a),
    "a > b": lambda xp, a, b: a > b,
    "where(a > b, a, b)": lambda xp, a, b: xp.where(a > b, a, b),
    "sum(a)": lambda xp, a, b: xp.sum(a),
    "sum(a, axis=0)": lambda xp, a, b: xp.sum(a, axis=0),
    "max(a, axis=1)": lambda xp, a, b: xp.max(a, axis=1),
    "argmin(a)": lambda xp, a, b: xp.argmin(a),
    "var(a, axis=1)": lambda xp, a, b: xp.var(a, axis=1),
    "a[:2048] @ b[:, :2048]": lambda xp, a, b: a[:2048] @ b[:, :2048],
    "ten pointwise ops": lambda xp, a, b: xp.maximum(xp.sqrt(xp.abs(a * 2 + b - 1) + 1) * a - b, 0) * 0.5,
}
# The highest allowed ratio to NumPy's time, where that is not 1.1.
_LARGE_TARGETS = {"ten pointwise ops": 1 / 4}
_CHAIN_TARGETS = {"torch RPC, TCP": 8, "torch RPC, shared memory": 15}


def _small() -> Array:
    return np.random.default_rng(0).standard_normal(16, np.float32)


def _chained(x: Any, step: Callable[[Any, Any, float], Any], read: Callable[[Any], Any]) -> dict[str, Any]:
    def chain(x: Any, step: Callable[[Any, Any, float], Any]) -> Any:
        for op, number in CHAIN:
            x = step(op, x, number)
        return x

    np.testing.assert_allclose(read(chain(x, step)), chain(_small(), operator.call), rtol=1e-5)
    return {"chain": lambda: read(chain(x, step))}


@contextlib.contextmanager
def _tensord_chain() -> Workloads:
    with clients.tensord_service() as (url, _), td.connect(url):
        x = td.asarray(_small())
        td.sync(x)
        yield _chained(x, operator.call, lambda y: y.numpy())


def _on_reference(op: Any, reference: Any, number: float) -> Any:
    return op(reference.local_value(), number)


@contextlib.contextmanager
def _rpc_chain(*, tcp_only: bool) -> Workloads:
    """Submit the chain without waiting for any op, and fetch only the last result."""
    with clients.rpc_pair(tcp_only=tcp_only) as rpc:
        import torch

        x = rpc.remote("rank1", torch.clone, (torch.from_numpy(_small()),))
        yield _chained(x, lambda *args: rpc.remote("rank1", _on_reference, args), lambda y: y.to_here().numpy())


@contextlib.contextmanager
def _dask_chain() -> Workloads:
    with clients.dask_client() as client:
        yield _chained(client.scatter(_small()), partial(client.submit, pure=False), lambda y: y.result())


_CHAINS: dict[str, Setup] = {
    "tensord": _tensord_chain,
    "torch RPC, TCP": partial(_rpc_chain, tcp_only=True),
    "torch RPC, shared memory": partial(_rpc_chain, tcp_only=False),
    "Dask": _dask_chain,
}


def _stencil(xp: Any, start: Any) -> Any:
    u = start.copy()
    for _ in range(1000):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


def _conjugate_gradient(xp: Any, a: Any, b: Any, tolerance: float | None = None) -> Any:
    x = xp.zeros_like(b)
    r = b - a @ x
    p, squared = r.copy(), r @ r
    for _ in range(200):
        ap = a @ p
        alpha = squared / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        squared, previous = r @ r, squared
        if tolerance is not None and xp.sqrt(squared) < tolerance:
            break
        p = r + (squared / previous) * p
    return x


# A test of convergence reads a value, so each of its iterations waits for a round trip. It is shown, and has no target.
_STENCIL, _SOLVER = "heat stencil, 128 by 128, 1000 iterations", "conjugate gradient, 256 unknowns, 200 iterations"
_TESTING_SOLVER = "the same, testing for convergence in each iteration"


def _loops_on(xp: Any) -> dict[str, Callable[[], object]]:
    """Return the loops for an array namespace. They are timed from resident inputs until the result is in NumPy."""
    rng = np.random.default_rng(0)
    plate, root, right = rng.random((128, 128)), rng.standard_normal((256, 256)), rng.standard_normal(256)
    matrix = root @ root.T + np.eye(256)
    start, a, b = map(xp.asarray, (plate, matrix, right))
    workloads: dict[str, Callable[[], Any]] = {
        _STENCIL: lambda: np.asarray(_stencil(xp, start)),
        _SOLVER: lambda: np.asarray(_conjugate_gradient(xp, a, b)),
        _TESTING_SOLVER: lambda: np.asarray(_conjugate_gradient(xp, a, b, 1e-8)),
    }
    np.testing.assert_array_equal(workloads[_STENCIL](), _stencil(np, plate))
    for name in (_SOLVER, _TESTING_SOLVER):
        np.testing.assert_allclose(workloads[name](), np.linalg.solve(matrix, right), atol=1e-4)
    return {"wake": lambda: np.asarray(b + 1), **workloads}


@contextlib.contextmanager
def _numpy_loops() -> Workloads:
    yield _loops_on(np)


@contextlib.contextmanager
def _tensord_loops() -> Workloads:
    with clients.tensord_service() as (url, _), td.connect(url):
        yield _loops_on(td)


def _operands() -> Array:
    return np.random.default_rng(0).standard_normal((2, 4096, 4096), np.float32)


@contextlib.contextmanager
def _numpy_large() -> Workloads:
    a, b = (np.array(operand) for operand in _operands())
    yield {"wake": lambda: None, **{name: partial(work, np, a, b) for name, work in LARGE.items()}}


@contextlib.contextmanager
def _tensord_large() -> Workloads:
    """Yield the large ops. They are timed from recording until the result is resident, and the last is released."""
    with clients.tensord_service() as (url, _), td.connect(url):
        local = _operands()
        a, b = (td.asarray(operand) for operand in local)
        for work in LARGE.values():
            np.testing.assert_allclose(work(td, a, b), work(np, *local), rtol=1e-3, atol=1e-2)

        def resident(work: Callable[[Any, Any, Any], Any]) -> td.Tensor:
            result: td.Tensor = work(td, a, b)
            td.sync(result)
            return result

        yield {"wake": lambda: td.sync(td.ones(2)), **{name: partial(resident, work) for name, work in LARGE.items()}}


def _chain(report: Report) -> None:
    with contextlib.ExitStack() as stack:
        running = {
            name: stack.enter_context(contextlib.closing(Isolated(setup, ("chain", 1))))
            for name, setup in _CHAINS.items()
        }
        times = interleaved(
            {name: partial(contender.time, "chain", 1 if name == "Dask" else 9) for name, contender in running.items()},
            11,
        )
    report.table("A chain of 100 ops on a resident tensor of 16 float32, and its result.", "client", "ms", "ratio")
    for name in _CHAINS:
        figure = ratio(times[name], times["tensord"])
        report.row(name, f"{1e3 * median(times[name]):.1f}", f"{figure:.1f}x")
        if minimum := _CHAIN_TARGETS.get(name):
            report.target(figure >= minimum, f"the chain: at least {minimum}x {name}")


def _beside_numpy(report: Report, title: str, ours: Setup, local: Setup, targets: Mapping[str, float | None]) -> None:
    """Compare workloads with local NumPy. `targets` has the highest allowed ratio for each."""
    report.table(title, "work", "tensord ms", "local NumPy ms", "ratio")
    with (
        contextlib.closing(Isolated(ours, ("wake", 2))) as service,
        contextlib.closing(Isolated(local, ("wake", 1))) as numpy,
    ):
        for name, limit in targets.items():
            times = interleaved({"ours": partial(service.time, name, 3), "local": partial(numpy.time, name, 3)}, 7)
            figure = ratio(times["ours"], times["local"])
            report.row(f"`{name}`", *[f"{1e3 * median(samples):.1f}" for samples in times.values()], f"{figure:.2f}x")
            if limit is not None:
                report.target(figure <= limit, f"{name}: at most {limit}x local NumPy")


def run(report: Report) -> None:
    _chain(report)
    loops = {_STENCIL: 6, _SOLVER: 6, _TESTING_SOLVER: None}
    _beside_numpy(report, "Loops of small ops on float64, and their results.", _tensord_loops, _numpy_loops, loops)
    large = {name: _LARGE_TARGETS.get(name, 1.1) for name in LARGE}
    _beside_numpy(report, "Large ops on resident (4096, 4096) float32.", _tensord_large, _numpy_large, large)
