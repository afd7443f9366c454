"""Which numbers are dates, and whether dates are in order."""

import pandas as pd
import pytest

from tensord.spec import wire
from tests.support.tables import read

DAYS = pd.date_range("2023-01-01", periods=365)


@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_unix_times_in_a_column_named_time_are_dates(per_second):
    text = "".join(f'{{"time": {(1_704_067_200 + n) * per_second}, "a": 1}}\n' for n in range(3))
    table = read(text, format=wire.JSON_LINES)
    assert (table.date, table.scanned) == ("time", ["a"])


def test_durations_in_a_column_named_time_are_scanned():
    assert read("time,a\n12.5,1\n250000000,2\n").scanned == ["time", "a"]


def order_notes(rows, op="rolling_sum", **options):
    table = read("site,date,a\n" + "".join(f"{site},{date},1\n" for site, date in rows), **options)
    return [note for note in table.report(op, {})["notes"] if "not in order" in note]


@pytest.mark.parametrize(("sites", "days"), [(2, 2), (3, 365), (100, 365)])
@pytest.mark.parametrize("notation", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%Y%m%d"])
def test_dates_that_restart_get_a_note_unless_the_rows_are_grouped(sites, days, notation):
    dates = list(DAYS[:days].strftime(notation))
    rows = [(f"s{site}", date) for site in range(sites) for date in dates]
    [note] = order_notes(rows)
    assert "--by" in note
    assert order_notes(rows[: 2 * days], by=["site"]) == order_notes(rows[:days]) == order_notes(rows, "sum") == []


def test_shuffled_dates_get_a_note_that_names_their_group():
    rows = [("x", f"2024-01-0{day}") for day in (2, 3, 1, 4)]
    assert order_notes(rows, by=["site"]) == ["the dates in 'date' are not in order for 'x'; sort the rows by date"]


@pytest.mark.parametrize(
    "times",
    [("23:58", "23:59", "00:00"), ("2024-10-27T02:00+02:00", "2024-10-27T02:30+02:00", "2024-10-27T02:00+01:00")],
)
def test_a_clock_that_goes_back_is_in_order(times):
    assert order_notes([("x", time) for time in times]) == []
