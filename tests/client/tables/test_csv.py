"""CSV tables over REST and on the command line: overflow, NaN, and what a reply says about the table."""

import csv
import io
import itertools
import json
import math
import operator
import random

import httpx
import numpy as np
import pandas as pd
import pytest

from tests.client.cli.conftest import command  # noqa: F401

BIG = 2**53 + 1
COMBINE = {"cumsum": operator.add, "cumprod": operator.mul}


def as_csv(**columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join("NA" if cell is None else str(cell) for cell in row) + "\n" for row in rows)


def post(http, op, text, accept="application/json", **query):
    headers = {"content-type": "text/csv", "accept": accept}
    return http.post(f"/v1/ops/{op}", params=query, content=text.encode(), headers=headers)


def scan(op, values, reverse=False, groups=None):
    """The scan in Python's own numbers, which do not overflow."""
    results, totals = [None] * len(values), {}
    for row in range(len(values))[:: -1 if reverse else 1]:
        if (value := values[row]) is not None:
            group = groups and groups[row]
            results[row] = totals[group] = COMBINE[op](totals[group], value) if group in totals else value
    return results


def assert_column(text, name, expected):
    """A column that fits int64 is written as exact integers, and any other as floats."""
    cells = [row[name] for row in csv.DictReader(io.StringIO(text))]
    if all(number is None or (type(number) is int and -(2**63) <= number < 2**63) for number in expected):
        assert cells == ["" if number is None else str(number) for number in expected]
    else:
        floats = [math.nan if number is None else float(number) for number in expected]
        assert [float(cell or "nan") for cell in cells] == pytest.approx(floats, rel=1e-13, nan_ok=True)
        assert "NaN" not in cells


def test_a_product_that_overflows_becomes_float64_with_a_note(http):
    reply = post(http, "cumprod", as_csv(n=[3_000_000_000, 4_000_000_000]), carry="true")
    outputs, table = reply.json()["outputs"], reply.json()["table"]
    assert (outputs["out"]["dtype"], outputs["out"]["data"]) == ("float64", [[3e9], [1.2e19]])
    assert (outputs["carry"]["dtype"], outputs["carry"]["data"][0]) == ("float64", [1.2e19])
    assert (table["notes"], table["warnings"]) == (["column 'n' became float64, since cumprod overflows int64"], [])
    assert reply.headers.get_list("tensord-note") == table["notes"]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("op", "columns"),
    [
        ("cumsum", {"a": [2**63 - 2, 1], "b": [-(2**63) + 1, -1]}),
        ("cumsum", {"a": [2**63 - 1, 1], "b": [BIG, 2]}),
        ("cumsum", {"a": [-(2**63), None, -1, 2**62], "b": [1, 2, None, BIG]}),
        ("cumsum", {"a": [2**53, 1, 2], "b": [1e30, 0.5, 0.25]}),
        ("cumprod", {"a": [2**32, None, 2**32, 0, 5], "b": [3**20, 3**19, -1, None, 1]}),
        ("cumprod", {"a": [-(2**32), 2**31], "b": [-(2**63), 1]}),
        ("cumprod", {"a": [3**20, 3**19, 1], "b": [0.5, 1e30, 2.5], "c": [3**20, 3**20, 7]}),
    ],
)
def test_each_column_of_a_csv_reply_is_exact_unless_it_overflows(http, op, columns, reverse):
    reply = post(http, op, as_csv(**columns), "text/csv", reverse=reverse)
    for name, values in columns.items():
        expected = scan(op, values, reverse)
        assert_column(reply.text, f"{name}_{op}", expected)
        overflows = any(type(number) is int and not -(2**63) <= number < 2**63 for number in expected)
        assert overflows == any(f"'{name}'" in n and "became" in n for n in reply.headers.get_list("tensord-note"))


def test_a_product_past_float64_is_infinite_with_a_note_and_zero_after_a_zero(http):
    reply = post(http, "cumprod", as_csv(n=[2**60] * 18 + [0, 3])).json()
    assert reply["outputs"]["out"]["data"][16:] == [[2.0**1020], ["Infinity"], [0], [0]]
    assert "also overflows float64" in reply["table"]["notes"][1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=pytest.mark.full)])
def test_a_long_column_overflows_wherever_the_scan_is_split(url, device):
    with httpx.Client(base_url=url, timeout=120) as http:
        assert_long_columns(http, device)


def assert_long_columns(http, device):
    columns = {"a": [2] * 100, "b": [0] + [2**40] * 99, "c": [3] * 39 + [None, 1] * 30 + [-1]}
    reply = post(http, "cumprod", as_csv(**columns), "text/csv", device=device)
    for name, values in columns.items():
        assert_column(reply.text, f"{name}_cumprod", scan("cumprod", values))


@pytest.mark.parametrize(
    ("op", "query", "expected"),
    [
        ("sum", {}, 2**63 + 8),
        ("sum", {"axis": 0}, [2**63, 8]),
        ("prod", {"axis": 1}, [3 * 2**62, 5 * 2**62]),
        ("cumprod", {"dim": 1}, [[2**62, 3 * 2**62], [2**62, 5 * 2**62]]),
        ("cumulative_sum", {"axis": 0, "include_initial": True}, [[0, 0], [2**62, 3], [2**63, 8]]),
        ("square", {}, [[2**124, 9], [2**124, 25]]),
        ("multiply", {"x2": 4}, [[2**64, 12], [2**64, 20]]),
        ("pow", {"x2": 3}, [[2**186, 27], [2**186, 125]]),
    ],
)
def test_other_arithmetic_on_a_table_does_not_wrap_around(http, op, query, expected):
    reply = post(http, op, as_csv(a=[2**62, 2**62], b=[3, 5]), **query).json()
    assert reply["outputs"]["out"]["data"] == json.loads(json.dumps(expected), parse_int=float)
    assert "became float64" in reply["table"]["notes"][0]


@pytest.mark.parametrize(
    ("op", "query", "dtype", "expected"),
    [
        ("sum", {}, "int64", 2**63 - 1),
        ("add", {"x2": -1}, "int64", [[2**63 - 2], [0], [-2]]),
        ("multiply", {"x2": 2.0}, "float64", [[2.0**64], [2], [-2]]),
        ("cumsum", {"dtype": "uint8"}, "uint8", [[255], [0], [255]]),
    ],
)
def test_a_result_keeps_its_dtype_if_it_fits_or_the_caller_chose_it(http, op, query, dtype, expected):
    reply = post(http, op, as_csv(a=[2**63 - 1, 1, -1]), **query).json()
    assert (reply["outputs"]["out"]["dtype"], reply["outputs"]["out"]["data"]) == (dtype, expected)
    assert reply["table"]["notes"] == []


def test_a_mode_reports_one_step_although_the_op_ran_twice(http):
    reply = post(http, "cumsum", as_csv(a=[2**62, 2**62]), mode="trace").json()
    assert (reply["outputs"]["out"]["data"], len(reply["reports"]["trace"])) == ([[2**62], [2**63]], 1)


@pytest.mark.parametrize("other", [[2**62, 2**62], [0.5, 0.5]])
def test_a_format_with_one_dtype_does_not_round_an_integer_column(http, other):
    text = as_csv(a=other, b=[2**53, 1])
    refused = post(http, "cumsum", text)
    assert refused.status_code == 406
    assert f"the result {BIG} of column 'b' would be rounded" in refused.json()["detail"]
    assert post(http, "cumsum", text, dtype="float64").json()["outputs"]["out"]["data"][1][1] == float(BIG)


@pytest.mark.parametrize("columns", [{"a": [2**70 + 1]}, {"a": [BIG], "b": [0.5]}])
def test_an_integer_that_the_table_cannot_hold_is_rounded_only_if_asked(http, columns):
    assert "--dtype float64" in post(http, "cummin", as_csv(**columns)).json()["detail"]
    reply = post(http, "cummin", as_csv(**columns), dtype="float64").json()
    assert reply["outputs"]["values"]["data"] == [[float(column[0]) for column in columns.values()]]


@pytest.mark.parametrize(("op", "reverse"), list(itertools.product(COMBINE, [False, True])))
def test_the_command_judges_overflow_in_each_group_and_direction(command, url, tmp_path, op, reverse):  # noqa: F811
    chance = random.Random(7)
    groups = [chance.choice("xyz") for _ in range(12)]
    bits = {"cumsum": (50, 60, 63), "cumprod": (3, 10, 40)}[op]
    columns = {f"c{n}": [chance.choice([None, *[chance.getrandbits(n)] * 5]) for _ in groups] for n in bits}
    (tmp_path / "t.csv").write_text(as_csv(who=groups, **columns))

    done = command("run", op, "t.csv", "--by", "who", "--url", url, *["--reverse"] * reverse)
    for name, values in columns.items():
        assert_column(done.out, f"{name}_{op}", scan(op, values, reverse, groups))
    assert f"tensord: column 'c{bits[-1]}' became float64" in done.err


def test_the_command_writes_the_note_to_json_and_no_rounded_integer(command, url, tmp_path):  # noqa: F811
    (tmp_path / "t.csv").write_text(as_csv(a=[2**62, 2**62], b=[BIG, 0]))
    assert "column 'b' would be rounded" in command("run", "cumsum", "t.csv", "--url", url, "-o", "o.npz", status=1).err
    assert not (tmp_path / "o.npz").exists()

    command("run", "cumsum", "t.csv", "--url", url, "--columns", "a", "-o", "o.json")
    written = json.loads((tmp_path / "o.json").read_text())
    assert written["outputs"]["out"]["data"] == [[2**62], [2**63]]
    assert "became float64" in written["table"]["notes"][0]


@pytest.mark.parametrize("marker", ["NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#QNAN"])
def test_nan_in_a_csv_cell_is_missing_as_in_pandas(http, marker):
    text = as_csv(a=[1.5, marker, 2], b=[marker, 1, 2])
    reply = pd.read_csv(io.StringIO(post(http, "cumsum", text, "text/csv").text), keep_default_na=False, na_values="")
    pd.testing.assert_frame_equal(reply, pd.read_csv(io.StringIO(text)).cumsum().add_suffix("_cumsum"))


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
@pytest.mark.parametrize("header", ["", "{names}", "written by our lab today\n{names}"])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_what_numpy_saves_as_text_is_read_back(http, delimiter, header, width):
    matrix, names = np.array([[np.nan, 1.5, np.nan], [2, 3, np.nan], [4, -5, np.nan]])[:, :width], list("abc"[:width])
    file = io.StringIO()
    np.savetxt(file, matrix, delimiter=delimiter, header=header.format(names=delimiter.join(names)), footer="the end")

    reply = post(http, "positive", file.getvalue()).json()
    read = reply["outputs"]["out"]
    assert np.ma.array(read["data"], float, mask=read["mask"]).tolist() == np.ma.masked_invalid(matrix).tolist()
    assert reply["table"]["columns"] == (names if header else [f"column_{n + 1}" for n in range(width)])


@pytest.mark.parametrize("accept", ["text/csv", "application/x-npy"])
def test_a_reply_without_a_report_names_the_columns_that_were_left_out(http, accept):
    text = "Prices\n\n" + as_csv(day=["2024-03-02", "2024-03-01"], who=["a", "b"], n=[1, 2], m=[3, 4])
    reply = post(http, "cumsum", text, accept, columns="n")
    left_out, skipped = reply.headers.get_list("tensord-note")
    assert left_out == "left out 'day' (dates), 'who' (text), 'm' (not asked for)"
    assert "skipped what is above line 3" in skipped
    assert "newest first" in reply.headers["tensord-warning"]


def test_a_stored_table_reports_the_columns_that_were_left_out(http):
    reply = http.put("/v1/tensors/csv/t", content=as_csv(who=["a"], n=[1]), headers={"content-type": "text/csv"})
    http.delete("/v1/tensors/csv/t")
    assert (reply.json()["table"]["columns"], reply.json()["table"]["left_out"]) == (["n"], {"who": "text"})


def test_the_headers_stay_short_and_printable_whatever_the_columns_are_called(http):
    names = ['"a\r\nX-Extra: 1"', "b\x7f\x1b", *[f"\N{GRINNING FACE}名前{'é' * 40}{n}" for n in range(200)]]
    reply = post(http, "cumsum", as_csv(**{name: ["x", "y"] for name in names}, n=["1%", "2%"]), "text/csv")
    assert "x-extra" not in reply.headers
    assert all(value.decode("ascii").isprintable() for _, value in reply.headers.raw)
    assert sum(len(name) + len(value) + 4 for name, value in reply.headers.raw) < 4000

    left_out, percent = reply.headers.get_list("tensord-note")
    assert left_out.startswith(r"left out 'a X-Extra: 1' (text), 'b\x7f\x1b' (text), '\U0001f600")
    assert "more columns" in left_out
    assert "percent" in percent


def test_many_comments_do_not_crowd_out_a_note_about_the_numbers(http):
    text = "who,n\n" + "".join(f"a,{n}%\n# checked\n" for n in range(30))
    notes = post(http, "cumsum", text).json()["table"]["notes"]
    assert len(notes) < 10
    assert "percent" in notes[-1]


def test_json_without_a_dtype_does_not_round_an_integer_beside_decimals(http):
    assert "would be rounded" in http.post("/v1/ops/abs", json={"x": [BIG, 0.5]}).json()["detail"]

    from_javascript = 12345678901234567000  # This is how JSON.stringify writes 1.2345678901234567e19.
    for x in ({"dtype": "float64", "data": [BIG, 0.5]}, {"data": [from_javascript, math.pi]}):
        reply = http.post("/v1/ops/abs", json={"x": x}).json()
        assert reply["outputs"]["out"]["data"] == list(map(float, x["data"]))


def test_a_stored_table_can_accept_the_rounding_that_its_error_suggests(http):
    request = {"content": f"a,b\n{BIG},1.5\n,2\n", "headers": {"content-type": "text/csv"}}
    refused = http.put("/v1/tensors/csv/rounded", **request)
    assert (refused.status_code, "dtype=float64" in refused.text) == (400, True)
    assert http.put("/v1/tensors/csv/rounded?dtype=int8", **request).status_code == 422
    assert http.put("/v1/tensors/csv/rounded?dtype=float64", **request).status_code == 201
    stored = http.get("/v1/tensors/csv/rounded", headers={"accept": "application/json"}).text
    assert f"[{float(BIG)},1.5]" in stored
