"""Parsing a CSV file, and `tensord run` from one CSV file to another as a whole process, beside Polars."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl

from benchmarks import clients
from benchmarks.report import Report, interleaved, ratio, seconds
from tensord.spec import wire
from tensord.spec.tables.options import Budget, TableOptions
from tensord.spec.tables.reading import read_table

PARSED_ROWS, RUN_ROWS, ROUNDS = 2_000_000, 1_000_000, 5
# This writes the same file as `tensord run cummin`: each running minimum, its row and its date.
POLARS_SCRIPT = """
import sys
import polars as pl

columns = [pl.col("date")]
for name in ("price", "volume"):
    lowest = pl.col(name).cum_min()
    row = pl.when(pl.col(name) == lowest).then(pl.int_range(pl.len())).forward_fill()
    date = pl.col("date").gather(row)
    columns += [lowest.cast(pl.Float64).alias(f"{name}_cummin"), row.alias(f"{name}_index"), date.alias(f"{name}_date")]
pl.read_csv(sys.argv[1]).select(columns).write_csv(sys.argv[2])
"""


def _prices(rows: int) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    minutes = np.datetime64("2000-01-01", "ms") + np.arange(rows) * np.timedelta64(1, "m")
    return pl.DataFrame(
        {
            "date": pl.Series(minutes).dt.to_string("%Y-%m-%d %H:%M"),
            "price": (5000 + rng.normal(size=rows).cumsum()).round(2),
            "volume": rng.integers(0, 10**6, rows),
        }
    )


def _compare(report: Report, what: str, ours: Callable[[], object], peer: Callable[[], object]) -> float:
    times = interleaved({"ours": partial(seconds, ours), "peer": partial(seconds, peer)}, ROUNDS)
    factor = ratio(times["ours"], times["peer"])
    report.row(what, *[f"{median(times[name]):.2f}" for name in times], f"{factor:.1f}")
    return factor


def _parsing(report: Report) -> None:
    frame, budget = _prices(PARSED_ROWS), Budget(1 << 30, "")
    for what, separator in {"decimal points": ",", "decimal commas": ";"}.items():
        data = frame.write_csv(separator=separator, decimal_comma=separator == ";").encode()
        ours = partial(read_table, data, wire.CSV, TableOptions(), budget)
        peer = partial(pl.read_csv, data, separator=separator, decimal_comma=separator == ";")
        assert np.array_equal(ours().data, peer().drop("date").to_numpy())
        _compare(report, f"parsing {PARSED_ROWS:,} rows with {what}", ours, peer)


def _whole_processes(report: Report, folder: Path, url: str) -> None:
    _prices(RUN_ROWS).write_csv(folder / "in.csv")
    environment = {name: value for name, value in os.environ.items() if name != "TENSORD_URL"}

    def python(*words: str) -> None:
        subprocess.run([sys.executable, *words], cwd=folder, env=environment, check=True, capture_output=True)

    peer = partial(python, "-c", POLARS_SCRIPT, "in.csv", "peer.csv")
    for what, flags in {"its own service": [], "a running service": ["--url", url]}.items():
        ours = partial(python, "-m", "tensord", "run", "cummin", "in.csv", "-o", "ours.csv", *flags)
        factor = _compare(report, f"`tensord run` on {RUN_ROWS:,} rows, with {what}", ours, peer)
        assert pl.read_csv(folder / "ours.csv").equals(pl.read_csv(folder / "peer.csv"))
        report.target(factor <= 4, f"tensord run with {what}: at most 4 times a Polars script")


def run(report: Report) -> None:
    report.table("CSV with a date, a price and a volume.", "work", "tensord, s", "Polars, s", "ratio")
    _parsing(report)
    with tempfile.TemporaryDirectory() as folder, clients.tensord_service() as (url, _):
        _whole_processes(report, Path(folder), url)
