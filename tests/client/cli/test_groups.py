"""`tensord run --by`, against a plain loop over the rows of the file."""

import csv
import io
import json

import numpy as np
import pytest
import safetensors.numpy

from tests.support.services import SEATTLE
from tests.support.tables import read

DAYS = list(csv.DictReader(io.StringIO(SEATTLE.read_text())))


def lows(name, reverse=False):
    """For each day, the row of the lowest value so far among the days with its weather."""
    best, found = {}, {}
    for row in range(len(DAYS))[:: -1 if reverse else 1]:
        held = best.setdefault(DAYS[row]["weather"], row)
        if float(DAYS[row][name]) <= float(DAYS[held][name]):
            best[DAYS[row]["weather"]] = row
        found[row] = best[DAYS[row]["weather"]]
    return [found[row] for row in range(len(DAYS))], best


def warnings(text, op="cummin", by="who", **arguments):
    return read(text, by=[by]).report(op, arguments)["warnings"]


@pytest.mark.parametrize("reverse", [False, True])
def test_mixed_groups_are_scanned_apart_and_point_at_the_rows_of_the_file(run, reverse):
    done = run("cummin", SEATTLE, "--by", "weather", "--columns", "wind,temp_min", *["--reverse"] * reverse)
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [(row["date"], row["weather"]) for row in rows] == [(day["date"], day["weather"]) for day in DAYS]
    for name in ("wind", "temp_min"):
        expected, last = lows(name, reverse)
        got = [(int(row[f"{name}_index"]), row[f"{name}_cummin"], row[f"{name}_date"]) for row in rows]
        assert got == [(at, DAYS[at][name], DAYS[at]["date"]) for at in expected]
        for weather, at in last.items():
            assert f"{name} for {weather}: lowest {DAYS[at][name]} on {DAYS[at]['date']}, at row {at}\n" in done.stderr
    assert "warning" not in done.stderr


READERS = {
    "o.json": lambda path: {name: np.array(t["data"]) for name, t in json.loads(path.read_text())["outputs"].items()},
    "o.npz": lambda path: np.load(io.BytesIO(path.read_bytes())),
    "o.safetensors": safetensors.numpy.load_file,
}


@pytest.mark.parametrize("name", READERS)
def test_each_format_has_the_rows_in_their_own_order(run, tmp_path, name):
    run("cummin", SEATTLE, "--by", "Weather", "--columns", "wind", "-o", name)
    outputs, (expected, _) = READERS[name](tmp_path / name), lows("wind")
    assert outputs["indices"][:, 0].tolist() == expected
    assert outputs["values"][:, 0].tolist() == [float(DAYS[at]["wind"]) for at in expected]


def test_numbers_that_name_groups_stay_text_and_show_no_decimal_mark(run):
    text = "version;price\n1.10;1,5\n07;1.000\n1.10;2\n1.1;4\n07;1\n"
    done = run("cumsum", "/dev/stdin", "--by", "version", input=text)
    assert done.stdout.split() == ["version,price_cumsum", "1.10,1.5", "07,1000.0", "1.10,3.5", "1.1,4.0", "07,1001.0"]
    assert "'1.10' and '1.1' are scanned as two groups" in done.stderr


def test_several_columns_group_together_and_unseen_differences_do_not_count(run):
    text = "city,shop,n\nSão Paulo,a,1\n Sa\u0303o \xa0Paulo ,a,2\nSão Paulo,NA,4\nRio,a,8\nSão Paulo,a,16\n"
    done = run("cumsum", "/dev/stdin", "--by", "city", "--by", "shop", input=text)
    assert [line.split(",")[-1] for line in done.stdout.splitlines()[1:]] == ["1", "3", "4", "8", "19"]


def test_within_a_day_the_time_dates_a_row_and_many_groups_are_counted(run):
    text = "day,time,n\n" + "".join(f"2024-01-{day},{hour}:00,{hour}\n" for day in range(10, 30) for hour in (8, 9))
    said = run("cummax", "/dev/stdin", "--by", "day", input=text).stderr
    assert "n for 2024-01-11: highest 9 on 9:00, at row 3" in said
    assert "12 of 20 groups" in said


def dated(**days):
    return "who,date,n\n" + "".join(f"{who},2024-03-{day},1\n" for who, numbers in days.items() for day in numbers)


def test_the_order_of_dates_is_judged_within_each_group():
    assert warnings(dated(**{f"g{day}": [day] for day in range(28, 14, -1)})) == []
    falling = dated(a=[15, 14], b=[17, 16], c=[19, 18], d=[20])
    [warning] = warnings(falling)
    assert "use --reverse" in warning
    assert warnings(falling, reverse=True) == []
    for reverse in (False, True):
        [warning] = warnings(dated(a=[14, 15], b=[17, 16]), reverse=reverse)
        assert "newest first for 'b', but oldest first for 'a'" in warning


def test_groups_that_look_alike_are_warned_of_and_long_numbers_are_not():
    assert "'Ann' and 'ann' are scanned as two groups" in warnings("who,n\nAnn,1\nann,2\n")[0]
    assert "two groups" in warnings("who,n\nAnn,1\nAnn\u200b,2\n")[0]
    assert warnings("who,n\n12345678901234567890,1\n12345678901234567891,2\n") == []
