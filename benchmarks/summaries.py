"""Quantiles, histograms and correlations of 2^23 elements through the dispatcher, beside NumPy, pandas and Polars."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import polars as pl

from benchmarks.report import Report, interleaved, ratio, seconds
from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array
from tensord.spec.ops import OPS
from tensord.spec.program import Program, Step
from tensord_service.backends.cpu.backend import CpuBackend
from tensord_service.engine.runner import Runner

SIZE = 1 << 23
PEERS = ("NumPy", "pandas", "Polars")
DECILES = np.linspace(0.1, 0.9, 9)
LEVEL = 1.1  # a ratio of times up to this counts as level

Peers: TypeAlias = dict[str, Callable[[], Any]]


class Case(NamedTuple):
    """One call of an op. The first of its peers gives the expected result, and sets the target."""

    title: str
    op: str
    arguments: dict[str, Any]
    peers: Peers
    limit: float = 1.0


def _quantile_cases(x: Array, with_nans: Array) -> Iterator[Case]:
    series, column = pd.Series(x), pl.Series(x)
    peers: Peers = {"NumPy": partial(np.median, x), "pandas": series.median, "Polars": column.median}
    yield Case("a vector", "median", {"x": x}, peers)

    for title, q in (("q of 0.99", 0.99), ("nine deciles", DECILES)):
        peers = {
            "NumPy": partial(np.quantile, x, q),
            "pandas": partial(series.quantile, q),
            "Polars": partial(column.quantile, np.asarray(q).tolist(), "linear"),
        }
        yield Case(title, "quantile", {"x": x, "q": q}, peers)

    for shape, axis in (((SIZE // 64, 64), 0), ((SIZE // 64, 64), 1), ((2048, 4096), 0)):
        matrix = x.reshape(shape)
        peers = {"NumPy": partial(np.median, matrix, axis), "pandas": partial(pd.DataFrame(matrix).median, axis=axis)}
        yield Case(f"{shape}, axis {axis}", "median", {"x": matrix, "axis": axis}, peers)

    peers = {
        "NumPy": partial(np.nanmedian, with_nans),
        "pandas": pd.Series(with_nans).median,
        "Polars": pl.Series(with_nans, nan_to_null=True).median,
    }
    yield Case("a tenth missing", "median", {"x": np.ma.masked_invalid(with_nans)}, peers)


def _histogram_cases(x: Array, codes: Array) -> Iterator[Case]:
    column, edges = pl.Series(x), np.linspace(-2, 2, 101) ** 3
    peers: Peers = {"NumPy": lambda: np.histogram(x, 100)[0], "Polars": partial(column.hist, bin_count=100)}
    yield Case("100 equal bins", "histogram", {"a": x, "bins": 100}, peers, LEVEL)

    peers = {"NumPy": lambda: np.histogram(x, edges)[0], "Polars": partial(column.hist, edges.tolist())}
    yield Case("100 unequal bins", "histogram", {"a": x, "bins": edges}, peers, LEVEL)

    peers = {
        "NumPy": partial(np.bincount, codes),
        "pandas": pd.Series(codes).value_counts,
        "Polars": pl.Series(codes).value_counts,
    }
    yield Case("1,000 bins", "bincount", {"x": codes}, peers, LEVEL)
    yield Case("weighted", "bincount", {"x": codes, "weights": x}, {"NumPy": partial(np.bincount, codes, x)}, LEVEL)


def _correlation_cases(x: Array, with_nans: Array) -> Iterator[Case]:
    for columns in (8, 64, 1024):
        table = x.reshape(-1, columns)
        peers: Peers = {
            "NumPy": partial(np.corrcoef, table, rowvar=False),
            **({"pandas": pd.DataFrame(table).corr} if columns <= 64 else {}),  # its time grows with the pairs
            "Polars": pl.DataFrame(table).corr,
        }
        yield Case(f"{columns} columns", "corrcoef", {"x": table, "rowvar": False}, peers, LEVEL)

    table = with_nans.reshape(-1, 64)
    arguments = {"x": np.ma.masked_invalid(table), "rowvar": False}
    yield Case("64 columns, a tenth missing", "corrcoef", arguments, {"pandas": pd.DataFrame(table).corr})


def _measure(report: Report, runner: Runner, case: Case) -> None:
    op = OPS[case.op]
    inputs = {name: value for name, value in case.arguments.items() if isinstance(value, np.ndarray)}
    step = Step(op, op.complete(case.arguments | {name: name for name in inputs}), op.outputs)
    ours, reference = partial(runner.run, Program(inputs, [step], op.outputs)), next(iter(case.peers))
    np.testing.assert_allclose(ours().outputs[op.outputs[0]], case.peers[reference](), rtol=1e-9, atol=1e-9)

    contenders: Peers = {"ours": ours, **case.peers}
    times = interleaved({name: partial(seconds, work) for name, work in contenders.items()}, 5)
    figures = [f"{1000 * median(times[name]):.0f}" if name in times else "" for name in ("ours", *PEERS)]
    report.row(f"`{case.op}`", case.title, *figures)
    holds = ratio(times["ours"], times[reference]) <= case.limit
    report.target(holds, f"{case.op}, {case.title}: at most {case.limit}x the time of {reference}")


def run(report: Report) -> None:
    rng, runner = np.random.default_rng(0), Runner([CpuBackend(BufferPool(1 << 30))])
    x, codes = rng.standard_normal(SIZE), rng.integers(0, 1000, SIZE)
    with_nans = np.where(rng.random(SIZE) < 0.1, np.nan, x)

    report.table("Statistics of 2^23 float64 or int64, in milliseconds.", "op", "case", "tensord", *PEERS)
    for case in (*_quantile_cases(x, with_nans), *_histogram_cases(x, codes), *_correlation_cases(x, with_nans)):
        _measure(report, runner, case)
    runner.close()
