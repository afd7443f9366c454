"""`tensord run` and CSV requests on tables with missing values, against pandas."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from tests.support.services import SEATTLE

NAMES = ["temp_min", "wind"]


@pytest.fixture
def days(tmp_path):
    frame = pd.read_csv(SEATTLE)[["date", "weather", *NAMES]]
    is_missing = np.random.default_rng(0).random((len(frame), 2)) < 0.3
    is_missing[[0, -1]] = True
    frame[NAMES] = frame[NAMES].mask(is_missing)
    frame.to_csv(tmp_path / "t.csv", index=False, na_rep="#N/A")
    return frame


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("by", [False, True])
def test_a_scan_skips_the_missing_values_and_the_summary_has_the_last_value(run, days, by, reverse):
    done = run("cummin", "t.csv", *["--by", "weather"] * by, *["--reverse"] * reverse)
    got = pd.read_csv(io.StringIO(done.stdout), keep_default_na=False, na_values=[""])
    ordered = days[::-1] if reverse else days
    groups = ordered["weather"] if by else pd.Series("", ordered.index)
    for name in NAMES:
        lows = ordered[name].groupby(groups).cummin()
        rows = ordered.index.to_series().where(ordered[name] == lows).groupby(groups).ffill().where(lows.notna())
        expected = pd.DataFrame({"cummin": lows, "index": rows, "date": rows.map(days["date"])}).add_prefix(f"{name}_")
        pd.testing.assert_frame_equal(got[expected.columns], expected.sort_index())
        for group, (low, row, date) in expected.groupby(groups).last().iterrows():
            assert f"{name}{f' for {group}' * by}: lowest {low} on {date}, at row {row:.0f}\n" in done.stderr


def from_json(path):
    out = json.loads(path.read_text())["outputs"]["out"]
    return {"out": out["data"], "out.mask": out["mask"]}


READERS = {
    "o.json": from_json,
    "o.npz": lambda path: np.load(io.BytesIO(path.read_bytes())),
    "o.safetensors": safetensors.numpy.load_file,
}


@pytest.mark.parametrize("name", READERS)
def test_each_format_keeps_the_missing_values_and_is_read_with_them(run, tmp_path, name):
    (tmp_path / "t.csv").write_text(f"a,b\nNA,1\n{2**53 + 1},\n2,3\n")
    run("cumsum", "t.csv", "-o", name)
    saved = READERS[name](tmp_path / name)
    assert np.ma.array(saved["out"], mask=saved["out.mask"]).tolist() == [[None, 1], [2**53 + 1, None], [2**53 + 3, 4]]
    run("cumsum", name, "-o", "again.csv")
    assert (tmp_path / "again.csv").read_text().split() == ["out_0,out_1", ",1", f"{2**53 + 1},", f"{2**54 + 4},5"]


def test_a_group_without_a_value_and_a_row_without_a_date_are_summarized_as_such(run):
    text = "date,region,n\n2024-01-01,NA,1\nNULL,NA,2\n2024-01-03,EU,NA\n2024-01-04,NA,\n"
    said = run("cummax", "/dev/stdin", "--by", "region", input=text).stderr
    assert "n for NA: highest 2 at row 1\n" in said
    assert "n for EU: every value is missing\n" in said


def test_a_null_or_an_absent_field_of_a_record_is_a_missing_value(run, tmp_path):
    (tmp_path / "r.json").write_text('[{"a": null, "b": 2}, {"a": 1}, {"a": 3, "b": 1}]')
    done = run("cummin", "r.json", "--dim", "1")
    assert done.stdout.split()[1:] == [",,,2,1,b", "1,0,a,,,", "3,0,a,1,1,b"]


def test_a_csv_request_has_the_same_missing_values(http, days, tmp_path):
    def post(target):
        headers = {"content-type": "text/csv", "accept": "text/csv"}
        reply = http.post(f"/v1/ops/{target}", content=(tmp_path / "t.csv").read_bytes(), headers=headers)
        assert f"read {days.isna().sum().sum()} of {2 * len(days)} cells as missing" in reply.headers["tensord-note"]
        return pd.read_csv(io.StringIO(reply.text), keep_default_na=False, na_values=[""])

    np.testing.assert_allclose(post("cumsum")["wind_cumsum"], days["wind"].cumsum())
    np.testing.assert_allclose(post("mean?axis=0")["out"], days[NAMES].mean())
    assert post("filled?fill_value=0")[["date", "wind_filled"]].equals(
        days[["date"]].assign(wind_filled=days["wind"].fillna(0))
    )
