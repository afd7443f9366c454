"""What a notebook shows, through IPython's own formatter."""

import inspect
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter

import tensord as td
from tensord._http.connections import Connection

ACROSS, DOWN = "\N{MIDLINE HORIZONTAL ELLIPSIS}", "\N{VERTICAL ELLIPSIS}"
HOSTILE = '<script>alert("&")</script>'


@pytest.fixture(autouse=True)
def connection(url):
    with td.connect(url) as service:
        yield service


@pytest.fixture
def downloads(monkeypatch):
    """The size of each reply."""
    sizes, send = [], Connection.send

    def counting(*arguments):
        sizes.append(len((response := send(*arguments)).body))
        return response

    monkeypatch.setattr(Connection, "send", counting)
    return sizes


class Shown:
    def __init__(self, thing):
        formats, _ = DisplayFormatter().format(thing)
        assert formats.keys() == {"text/plain", "text/html"}  # IPython leaves out one that raises
        self.plain, self.html = formats["text/plain"], formats["text/html"]
        self.root = ElementTree.fromstring(self.html.replace("<details open>", "<details>"))
        self.text = "".join(self.root.itertext())
        self.tables = [
            [[(cell.text or "").strip() for cell in row] for row in table.iter("tr")]
            for table in self.root.iter("table")
        ]

    def column(self, name, table=0):
        names, *rows = self.tables[table]
        return [row[names.index(name)] for row in rows]


def test_a_small_matrix_is_shown_whole_after_one_request(programs):
    shown = Shown(td.asarray([[1.5, -2], [np.nan, 4000]], dtype=td.float32) * 1)
    assert shown.tables == [[["", "0", "1"], ["0", "1.5", "-2.0"], ["1", "nan", "4000.0"]]]
    assert all(fact in shown.text for fact in ("float32", "shape (2, 2)", "16 B", "cpu"))
    assert len(programs) == 1


@pytest.mark.parametrize(
    ("shape", "cells"),
    [((10**6,), 10), ((30, 30), 100), ((2000, 1000), 100), ((10**5, 3), 30), ((3, 50, 900), 300), ((9, 8, 70, 60), 200),
     ((2,) * 20, 8), ((8,) * 7, 128), ((1,) * 60 + (3, 2), 6)],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_each_cell_has_the_element_that_its_labels_name_and_little_else_comes(downloads, shape, cells):
    shown = Shown(td.arange(np.prod(shape)).reshape(shape))
    [[columns, *rows]] = shown.tables
    found = {
        (*map(int, row[0].split(", ") if shape[1:] else ()), int(column)): int(cell)
        for row in rows
        for column, cell in zip(columns, row, strict=True)
        if column not in ("", ACROSS) and cell != DOWN
    }
    assert found == {at: np.ravel_multi_index(at, shape) for at in found}
    assert (len(found), min(found.values()), max(found.values())) == (cells, 0, np.prod(shape) - 1)
    assert (ACROSS in shown.text or DOWN in shown.text) == (cells < np.prod(shape))
    assert sum(downloads) < 40_000


@pytest.mark.parametrize(
    ("array", "tables"),
    [
        (np.array(2.5), [[["2.5"]]]),
        (np.array([True, False]), [[["0", "1"], ["True", "False"]]]),
        (np.array([2**64 - 1], np.uint64), [[["0"], [str(2**64 - 1)]]]),
        (np.array([1.5], ml_dtypes.bfloat16), [[["0"], ["1.5"]]]),
        (np.array([1 + 2j]), [[["0"], ["1.+2.j"]]]),
        (np.array([1e-9, 1]), [[["0", "1"], ["1.e-09", "1.e+00"]]]),
        (np.ma.array([1.5, 1e300], mask=[False, True]), [[["0", "1"], ["1.5", "--"]]]),
        (np.ma.array(1.5, mask=True), [[["--"]]]),
        (np.zeros((0, 10**9, 3, 3)), []),
    ],
    ids=lambda value: f"{value.dtype}{value.shape}" if isinstance(value, np.ndarray) else "",
)
def test_every_kind_of_tensor_is_shown(array, tables):
    shown = Shown(td.asarray(array))
    assert (shown.tables, f"shape {array.shape}" in shown.text) == (tables, True)
    assert ("masked" in shown.text) == np.ma.isMaskedArray(array)


def test_a_large_masked_view_shows_its_missing_values():
    x = td.arange(100_000)
    [[_, cells]] = Shown(td.with_mask(x, x % 2 == 1)[::-1]).tables
    assert cells == ["--", "99998", "--", "99996", "--", ACROSS, "4", "--", "2", "--", "0"]


def test_a_placeholder_shows_its_symbols_without_a_request(downloads):
    shown = Shown(td.placeholder("x", ("B", 3)).reshape(-1))
    assert ("shape (3*B,)" in shown.text, "no data" in shown.text, shown.tables, downloads) == (True, True, [], [])


@pytest.mark.parametrize("shape", [(2, 2), (500, 500), (2,) * 20], ids=len)
def test_a_failed_tensor_shows_why_and_still_raises_when_it_is_read(shape):
    x = td.linalg.inv(td.zeros((2, 2)))[0, 0] + td.zeros(shape)  # <script>
    shown = Shown(x)
    assert all(text in shown.text for text in ("LinAlgError", "singular", "# <script>"))
    assert "singular" in shown.plain
    with pytest.raises(td.LinAlgError):
        x.numpy()


def test_a_tensor_of_a_closed_connection_says_so(url):
    with td.connect(url):
        x = td.ones((500, 500))
    assert "closed" in Shown(x).text


def test_a_trace_has_a_row_for_each_tensor_and_does_not_see_a_display():
    x = td.ones((300, 200), dtype=td.float32)
    k = td.ones(300, dtype=td.int32)
    with td.mode("trace") as trace:
        assert "nothing to report" in Shown(trace).text
        low, line = td.cummin(x.T * k, dim=0).values, inspect.currentframe().f_lineno
        Shown(low)
        shown = Shown(trace)
    assert shown.column("op") == ["permute_dims", "multiply", "", "cummin", ""]
    assert shown.column("inputs")[1:3] == ["x1: float32[200, 300] strides [1, 200]", "x2: int32[300]"]
    assert shown.column("casts")[1] == "x2: int32 to float32"
    assert shown.column("source")[3] == f"test_notebook.py:{line}"


def test_a_long_trace_shows_its_ends_and_counts_the_rest():
    x = td.ones(1)
    with td.mode("trace") as trace:
        for _ in range(300):
            x = -x
    [[_, *rows]] = Shown(trace).tables
    assert [row[0] for row in rows] == [*map(str, range(50)), "200 more rows", *map(str, range(250, 300))]


def test_a_profile_lists_the_slowest_op_first_and_other_modes_their_fields():
    x = td.asarray(np.linspace(0, 1, 512, dtype=np.float32))
    with td.mode("profile") as profile, td.mode("check_finite") as finite:
        td.cumsum(td.sin(td.sin(x)), dim=0)
    with td.mode("crosscheck") as crosscheck:
        td.exp(x)
    shown, ops = Shown(profile), profile.report["ops"]
    assert shown.column("op") == sorted(ops, key=lambda op: ops[op]["seconds"], reverse=True)
    sines = shown.column("op").index("sin")
    assert (shown.column("count")[sines], shown.column("read")[sines]) == ("2", "4.0 KiB")
    assert Shown(finite).tables == [[["checked", "3"]]]
    assert Shown(crosscheck).column("op", table=1) == ["exp"]


def test_an_explanation_has_the_callers_names_and_follows_its_sizes():
    x = td.placeholder("x", ("B", "N"), td.float32)
    plan = td.explain(**{HOSTILE: x.max(axis=1)}, same=x)
    shown = Shown(plan)
    assert [shown.column(name) for name in ("op", "name")] == [["input", "max"], ["x, same", HOSTILE]]
    assert shown.column("shape") == ["[B, N]", "[B]"]
    assert ["guards", "N >= 1"] in shown.tables[1]
    assert ["peak memory", "4.0 KiB (4096 bytes)"] in Shown(plan.at(B=4, N=255)).tables[1]


def test_a_reply_shows_its_outputs_and_a_trace_under_any_id(connection):
    shown = Shown(connection.request("cummax", {"x": [1, 3, 2], "dim": 0}, modes=[{"name": "trace", "id": "mine"}]))
    assert [table[1] for table in shown.tables[:2]] == [["1", "3", "3"], ["0", "1", "1"]]
    assert shown.column("outputs", table=2) == ["values: int64[3]", "indices: int64[3]"]
    assert all(word in shown.text for word in ("mine", "compute"))


@pytest.mark.parametrize(
    "report",
    [HOSTILE, {HOSTILE: 1}, [{HOSTILE: HOSTILE}], [{"op": HOSTILE, "inputs": 1, "outputs": 2}],
     {"ops": {"a": 1}, "traceEvents": HOSTILE}],
)  # fmt: skip
def test_a_plug_ins_report_of_any_form_is_shown_as_text_in_the_themes_colours(report):
    shown = Shown(td.Reply({}, {"mode": report}, ""))
    assert HOSTILE in shown.text
    assert shown.root.find(".//script") is None
    assert "color" not in shown.html.replace("color:inherit", "")
    assert "background" not in shown.html
