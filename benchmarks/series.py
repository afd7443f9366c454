"""Windows, recurrences and groups on 2^23 resident float64, through a service, beside Polars, bottleneck and pandas."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import bottleneck
import numpy as np
import pandas as pd
import polars as pl

import tensord as td
from benchmarks import clients
from benchmarks.report import Report, interleaved, ratio, seconds
from tensord.spec.dtypes import Array

SIZE = 1 << 23
PEERS = ("Polars", "bottleneck", "pandas")


class Case(NamedTuple):
    name: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    limits: dict[str, float]  # by peer, the most that tensord's time may be over the peer's


def _cases(walk: Array, keys: Array) -> Iterator[Case]:
    x, by, column, series = td.asarray(walk), td.asarray(keys), pl.Series(walk), pd.Series(walk)
    for statistic, windows, limits in (
        ("min", (20, 252, 10_000), {"Polars": 1.0}),
        ("mean", (252,), {"Polars": 1.0, "bottleneck": 1.5}),
        ("std", (252,), {"Polars": 1.0, "bottleneck": 1.5}),
    ):
        for window in windows:
            options = {"ddof": 1} if statistic == "std" else {}
            peers = {
                "Polars": partial(getattr(column, f"rolling_{statistic}"), window),
                "bottleneck": partial(getattr(bottleneck, f"move_{statistic}"), walk, window, **options),
                "pandas": getattr(series.rolling(window), statistic),
            }
            ours = partial(getattr(td, f"rolling_{statistic}"), x, window, 0)
            yield Case(f"rolling_{statistic}, window {window}", ours, peers, limits)

    for statistic, limits in (("mean", {"Polars": 0.5}), ("std", {})):
        peers = {
            "Polars": partial(getattr(column, f"ewm_{statistic}"), span=20),
            "pandas": getattr(series.ewm(span=20), statistic),
        }
        yield Case(f"ewm_{statistic}", partial(getattr(td, f"ewm_{statistic}"), x, 0, span=20), peers, limits)

    frame = pl.DataFrame({"x": walk, "key": keys})
    peers = {
        "Polars": lambda: frame.select(pl.col("x").cum_min().over("key")).to_series(),
        "pandas": lambda: series.groupby(keys).cummin(),
    }
    yield Case("cummin by 1,000 mixed groups", partial(td.cummin, x, 0, by=by), peers, {"Polars": 1.0})
    peers = {"Polars": lambda: frame.select(pl.col("x").rolling_mean(252).over("key")).to_series()}
    yield Case("rolling_mean by 1,000 mixed groups", partial(td.rolling_mean, x, 252, 0, by=by), peers, {})

    with_missing = np.ma.array(walk, mask=keys < 100)
    holes, nulls = td.asarray(with_missing), pl.Series(with_missing.filled(np.nan)).fill_nan(None)
    peers = {"Polars": nulls.forward_fill, "bottleneck": partial(bottleneck.push, with_missing.filled(np.nan))}
    yield Case("forward_fill, a tenth missing", partial(td.forward_fill, holes, 0), peers, {})
    peers = {"Polars": partial(nulls.rolling_mean, 252, min_samples=1)}
    yield Case("rolling_mean, a tenth missing", partial(td.rolling_mean, holes, 252, 0, min_periods=1), peers, {})


def _computed(work: Callable[[], Any]) -> Any:
    """Return an op's results, once the service has computed and kept them."""
    results = work()
    td.sync()
    return results


def run(report: Report) -> None:
    rng = np.random.default_rng(0)
    walk, keys = rng.standard_normal(SIZE).cumsum(), rng.integers(0, 1000, SIZE)
    title = "A random walk of 2^23 resident float64. A peer's column is its time over tensord's."
    report.table(title, "op", "tensord ms", *PEERS)
    with clients.tensord_service() as (url, _), td.connect(url):
        for case in _cases(walk, keys):
            results = _computed(case.ours)
            values = (results[0] if isinstance(results, tuple) else results).numpy()
            np.testing.assert_allclose(np.ma.filled(values, np.nan), case.peers["Polars"](), rtol=1e-6, atol=1e-6)
            del results

            workloads: dict[str, Callable[[], Any]] = {"ours": partial(_computed, case.ours), **case.peers}
            times = interleaved({name: partial(seconds, work) for name, work in workloads.items()}, 7)
            shown = [f"{ratio(times[peer], times['ours']):.2f}x" if peer in times else "" for peer in PEERS]
            report.row(case.name, f"{1000 * median(times['ours']):.1f}", *shown)
            for peer, limit in case.limits.items():
                report.target(ratio(times["ours"], times[peer]) <= limit, f"{case.name}: at most {limit}x {peer}")
