"""Conversions between data frames and tensors, beside each library's own. Nothing is sent to the service."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

import tensord as td
from benchmarks.report import Report, interleaved, ratio, seconds
from tensord._arrays.conversion import snapshot_of
from tensord._tables.keys import group_keys

SHAPES = ((2_000_000, 4), (8_000, 1_000))
ROUNDS = 7


def _masked_copy(frame: Any) -> Any:
    """Return what a tensor needs, by the library's own conversion: the values in row-major order, and their mask."""
    data = frame.to_numpy(order="c") if isinstance(frame, pl.DataFrame) else np.array(frame.to_numpy(), order="C")
    return data, np.isnan(data)


def _polars_frame(masked: Any) -> pl.DataFrame:
    return pl.DataFrame(masked.filled(np.nan), nan_to_null=True)


def _compare(report: Report, what: str, ours: Callable[[], object], peer: Callable[[], object]) -> None:
    times = interleaved({"ours": partial(seconds, ours), "peer": partial(seconds, peer)}, ROUNDS)
    factor = ratio(times["ours"], times["peer"])
    report.row(what, *[f"{1000 * median(times[name]):.0f}" for name in times], f"{factor:.2f}")
    report.target(factor <= 3, f"{what}: at most 3 times the library's own conversion")


def run(report: Report) -> None:
    rng = np.random.default_rng(0)
    report.table("Data frames of float64, with 5% missing.", "conversion", "tensord, ms", "the library, ms", "ratio")
    for shape in SHAPES:
        data = np.where(rng.random(shape) < 0.05, np.nan, rng.normal(size=shape))
        masked = np.ma.masked_invalid(data)
        builders = {"pandas": partial(pd.DataFrame, masked), "Polars": partial(_polars_frame, masked)}
        for library, build in builders.items():
            frame = build()
            _compare(
                report, f"from {library}, {shape}", partial(snapshot_of, frame, None), partial(_masked_copy, frame)
            )
            _compare(report, f"to {library}, {shape}", partial(td.to_frame, masked, like=frame), build)

    tickers = np.array([f"T{number}" for number in range(1000)])[rng.integers(0, 1000, 2_000_000)]
    factorize = pd.Series(tickers).factorize
    for library, column in {"pandas": pd.Series(tickers), "Polars": pl.Series(tickers)}.items():
        _compare(report, f"keys of 2,000,000 strings in {library}", partial(group_keys, column), factorize)
