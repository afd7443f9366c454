"""`tensord run` with windows, recurrences and each format of table, against pandas."""

import gzip
import inspect
import io

import numpy as np
import pandas as pd
import pytest

from tensord._cli.completion import SERIES_OPS
from tensord._cli.run import run as run_command
from tests.support.tables import as_xlsx

_rng = np.random.default_rng(0)
PRICES = pd.DataFrame(
    {
        "day": pd.date_range("2024-03-20", periods=40, tz="Europe/Berlin"),
        "ticker": _rng.choice(["A", "B", None], 40, p=[0.5, 0.4, 0.1]),
        "close": np.where(_rng.random(40) < 0.2, np.nan, _rng.normal(100, 5, 40)),
    }
)
REFERENCES = {
    "cummax": lambda x: x.cummax(),
    "rolling_min --window 4 --min-periods 2": lambda x: x.rolling(4, 2).min(),
    "rolling_sum --window 2": lambda x: x.rolling(2).sum(),
    "rolling_std --window 3 --correction 0": lambda x: x.rolling(3).std(ddof=0),
    "ewm_mean --span 5 --no-adjust": lambda x: x.ewm(span=5, adjust=False).mean(),
    "ewm_std --half-life 2": lambda x: x.ewm(halflife=2).std(),
    "forward_fill --limit 1": lambda x: x.ffill(limit=1),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("words", REFERENCES)
def test_each_kind_of_op_equals_pandas(run, tmp_path, words, is_grouped):
    PRICES.to_parquet(tmp_path / "in.parquet")
    op, *flags = words.split()
    run(op, "in.parquet", *flags, *["--by", "ticker"] * is_grouped, "-o", "out.parquet")

    found = pd.read_parquet(tmp_path / "out.parquet")
    expected = (PRICES.groupby("ticker") if is_grouped else PRICES)["close"].transform(REFERENCES[words])
    np.testing.assert_allclose(found[f"close_{op}"], expected, rtol=1e-9)
    pd.testing.assert_frame_equal(found[["day", "ticker"]], PRICES[["day", "ticker"]])
    if "close_date" in found:
        has_result = expected.notna()
        assert found["close_date"].notna().equals(has_result)
        assert PRICES.set_index("day")["close"][found["close_date"][has_result]].tolist() == expected.dropna().tolist()


def test_every_setting_of_every_op_has_a_flag():
    settings = {name for op in SERIES_OPS.values() for name in op.parameters if name not in op.tensor_parameters}
    assert settings <= inspect.signature(run_command).parameters.keys()
    assert {"cummin", "rolling_var", "ewm_var", "forward_fill"} <= SERIES_OPS.keys()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rolling_min t.csv", "rolling_min needs --window"),
        ("rolling_min t.csv --window 2 --reverse", "does not take --reverse; it takes --dim, --window, --min-periods"),
        ("cummin t.csv --window 2", "cummin does not take --window"),
        ("ewm_mean t.csv", "exactly one of alpha, span and half_life"),
        ("ewm_mean t.csv --alpha 0.5 --dtype int8", "only be asked for as float64"),
        ("cummin t.npy.gz", ".npy.gz files are not read"),
    ],
)
def test_flags_that_do_not_fit_the_op_are_refused(run, tmp_path, words, message):
    (tmp_path / "t.csv").write_text("a\n1\n")
    assert message in run(*words.split(), status=2).stderr


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("t.TSV.gz", gzip.compress("é\n2\n1\n".encode("utf-16")), ["--encoding", "utf-16"]),
        ("t.jsonl.gz", gzip.compress('{"é": 2}\n{"é": 1}'.encode()), []),
        ("t.xlsx", as_xlsx(A=[["x"], [0]], B=[["é"], [2], [1]]), ["--sheet", "B"]),
    ],
    ids=["gzip", "JSON Lines", "xlsx"],
)
def test_the_suffix_gives_the_format(run, tmp_path, name, content, flags):
    (tmp_path / name).write_bytes(content)
    run("cumsum", name, *flags, "-o", "out.arrow")
    assert pd.read_feather(tmp_path / "out.arrow").to_dict("list") == {"é_cumsum": [2, 3]}


def test_a_compressed_file_is_refused_past_the_limit(run, tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"1\n" * 600_000))
    assert "--max-inflated-mib raises it" in run("cummin", "t.csv.gz", "--max-inflated-mib", 1, status=1).stderr


def test_a_moving_sum_of_integers_does_not_wrap_around(run, tmp_path):
    (tmp_path / "t.csv").write_text(f"a,b\n{2**62},{2**53}\n{2**62},1\n")
    done = run("rolling_sum", "t.csv", "--window", 2)
    found = pd.read_csv(io.StringIO(done.stdout), dtype=str).iloc[1].tolist()
    assert (float(found[0]), found[1]) == (2.0**63, str(2**53 + 1))


def test_a_float32_column_is_written_with_its_own_digits(run, tmp_path):
    pd.DataFrame({"x": np.array([52.4, 60], np.float32), "n": [2, 1]}).to_parquet(tmp_path / "t.parquet")
    done = run("cummin", "t.parquet")
    assert done.stdout.split()[-1] == "52.4,0,1.0,1"
    assert "x: lowest 52.4 at row 0" in done.stderr


def test_a_row_that_names_no_group_is_noted(run, tmp_path):
    (tmp_path / "t.csv").write_text("who,n\na,1\n,2\na,4\n")
    done = run("cumsum", "t.csv", "--by", "who")
    assert done.stdout.split() == ["who,n_cumsum", "a,1", ",", "a,5"]
    assert "1 row names no group, on line 3; its results are missing" in done.stderr


@pytest.mark.sampled(1)
@pytest.mark.parametrize("words", ["rolling_max --window 5", "rolling_std --window 99", "forward_fill"])
def test_a_window_is_plotted(run, tmp_path, words):
    PRICES.to_parquet(tmp_path / "in.parquet")
    op, *flags = words.split()
    run(op, "in.parquet", *flags, "--by", "ticker", "--plot", "p.svg")
    assert f"{op} of in.parquet, by ticker" in (tmp_path / "p.svg").read_text()
