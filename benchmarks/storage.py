"""Appending to a stored series, reading a slice of one, and reading one that many small appends have built."""

from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np

import tensord as td
from benchmarks import clients
from benchmarks.report import Report, interleaved, ratio, seconds
from tensord.spec.dtypes import Array

SHORT, LONG, COLUMNS = 100, 2_000_000, 5
APPENDS, ROWS_PER_APPEND = 5000, 100


def _compare(report: Report, work: str, ours: Callable[[], float], peer: Callable[[], float], rounds: int) -> float:
    times = interleaved({"ours": ours, "peer": peer}, rounds)
    slowdown = ratio(times["ours"], times["peer"])
    report.row(work, *(f"{1000 * median(taken):.2f}" for taken in times.values()), f"{slowdown:.2f}x")
    return slowdown


def _appends(report: Report, stored: td.StoredTensors, series: Array) -> None:
    def append(name: str, *, is_loaded: bool) -> float:
        if is_loaded:
            stored.read(name)
        return seconds(partial(stored.append, name, series[:3]))

    stored.update(short=series[:SHORT], long=series)
    header = ("work", f"to {LONG:,} rows, ms", f"to {SHORT} rows, ms", "ratio")
    report.table(f"Appending 3 rows of {COLUMNS} float64, through the SDK.", *header)
    for state, is_loaded in {"on disk": False, "loaded in memory": True}.items():
        long, short = (partial(append, name, is_loaded=is_loaded) for name in ("long", "short"))
        slowdown = _compare(report, state, long, short, 51)
        report.target(slowdown <= 2, f"appending 3 rows to {LONG:,}, {state}: at most 2x appending to {SHORT}")


def _reads(report: Report, stored: td.StoredTensors, series: Array) -> None:
    def read_from_disk(name: str) -> float:
        stored.append(name, series[:1])  # a new version, which is not in memory
        return seconds(partial(stored.read, name))

    def read_slice(name: str) -> float:
        return seconds(lambda: stored[name][-252:].numpy())

    rows = series[: APPENDS * ROWS_PER_APPEND]
    stored.update({"long": series, "tenth": series[: LONG // 10], "at once": rows, "appended": rows[:0]})
    for part in np.split(rows, APPENDS):
        stored.append("appended", part)
    np.testing.assert_array_equal(stored.read("appended"), rows)
    np.testing.assert_array_equal(stored["long"][-252:].numpy(), series[-252:])

    report.table(
        "Reading a tensor that is not in the service's memory.", "work, and its peer", "ms", "peer ms", "ratio"
    )
    work = f"the last 252 of {LONG:,} rows, and of {LONG // 10:,}"
    slowdown = _compare(report, work, partial(read_slice, "long"), partial(read_slice, "tenth"), 51)
    report.target(slowdown <= 2, "a slice of a long tensor: at most 2x that of one a tenth as long")
    work = f"{len(rows):,} rows from {APPENDS:,} appends, and written at once"
    slowdown = _compare(report, work, partial(read_from_disk, "appended"), partial(read_from_disk, "at once"), 15)
    report.target(slowdown <= 1.5, f"a read after {APPENDS:,} appends: at most 1.5x that of a tensor written at once")


def run(report: Report) -> None:
    series = np.random.default_rng(0).standard_normal((LONG, COLUMNS))
    with clients.tensord_service() as (url, _), td.connect(url) as service:
        _appends(report, service.tensors, series)
        _reads(report, service.tensors, series)
