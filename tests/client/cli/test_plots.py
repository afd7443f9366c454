"""`tensord run --plot`. The tests read the figure that was saved."""

import csv
import errno
import subprocess
import sys
from datetime import datetime
from xml.etree import ElementTree

import matplotlib
import matplotlib.image
import numpy as np
import pytest
from matplotlib import dates
from matplotlib.figure import Figure

from tensord._cli.timeline import read_times
from tests.support.services import SEATTLE

DAYS = list(csv.DictReader(SEATTLE.read_text().splitlines()))


@pytest.fixture
def plot(command, url, tmp_path, monkeypatch):
    """Takes a path, a table's text or an array."""
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *args, **more: (saved.append(self), save(self, *args, **more)))

    def call(op, data, *flags, name="p.svg"):
        if isinstance(data, str):
            (tmp_path / "t.csv").write_text(data, "utf-8")
            data = "t.csv"
        elif isinstance(data, np.ndarray):
            np.save(tmp_path / "x.npy", data)
            data = "x.npy"
        done = command("run", op, data, *flags, "--plot", name, "--url", url)
        saved[-1].said, saved[-1].printed = done.err, done.out
        return saved[-1]

    return call


def drawn(figure, key, panel=0):
    """The points in a panel that look like this entry of the legend."""

    def look(line):
        return line.get_color(), line.get_linestyle() == "None" and (line.get_marker(), line.get_markerfacecolor())

    [legend] = figure.legends
    sample = legend.legend_handles[[text.get_text() for text in legend.get_texts()].index(key)]
    [line] = [line for line in figure.axes[panel].lines if look(line) == look(sample)]
    return np.asarray(line.get_xdata()), np.asarray(line.get_ydata())


def titles(figure, side="left"):
    return [title for panel in figure.axes if (title := panel.get_title(side))]


def records(values, is_better):
    best = []
    for row, value in enumerate(values):
        if not best or is_better(value, values[best[-1]]):
            best.append(row)
    return best


def times(days):
    return dates.date2num([datetime.strptime(day["date"], "%Y/%m/%d") for day in days])


def test_a_png_has_the_series_its_scan_and_its_records_on_their_dates(plot, tmp_path):
    figure = plot("cummin", SEATTLE, "--columns", "temp_min", name="p.PNG")
    x, y = times(DAYS), np.array([float(day["temp_min"]) for day in DAYS])
    lows = records(y, lambda a, b: a < b)
    np.testing.assert_array_equal(drawn(figure, "temp_min"), [x, y])
    np.testing.assert_array_equal(drawn(figure, "cummin"), [x, np.minimum.accumulate(y)])
    np.testing.assert_array_equal(drawn(figure, "new low"), [x[lows], y[lows]])
    np.testing.assert_array_equal(drawn(figure, "lowest"), [[x[706]], [-7.1]])
    assert titles(figure, "right") == ["lowest -7.1 on 2013/12/07"]
    assert "2014" in [label.get_text() for label in figure.axes[0].get_xticklabels()]
    assert matplotlib.image.imread(tmp_path / "p.PNG").shape[:2] == (720, 1500)
    assert len(figure.printed.splitlines()) == 1 + len(DAYS)


def test_each_group_has_a_panel_and_reverse_starts_from_its_last_row(plot):
    figure = plot("cummax", SEATTLE, "--columns", "wind", "--by", "weather", "--reverse")
    kinds = list(dict.fromkeys(day["weather"] for day in DAYS))
    assert titles(figure) == [f"wind for {kind}" for kind in kinds]
    for panel, kind in enumerate(kinds):
        days = [day for day in reversed(DAYS) if day["weather"] == kind]
        x, y = times(days), np.array([float(day["wind"]) for day in days])
        highs = records(y, lambda a, b: a > b)
        np.testing.assert_array_equal(drawn(figure, "cummax", panel), [x, np.maximum.accumulate(y)])
        np.testing.assert_array_equal(drawn(figure, "new high", panel), [x[highs], y[highs]])


def test_missing_values_and_infinities_are_marked_where_they_are(plot):
    figure = plot("cummin", "who,a,b\nA,NA,4\nB,5,-inf\nC,NA,1\nD,inf,NaN\nE,5,2\nF,3,2\n")
    marks = [("missing", 0), ("infinity", 0), ("new low", 0), ("-infinity", 1), ("missing", 1), ("new low", 1)]
    assert [drawn(figure, *mark)[0].tolist() for mark in marks] == [[0, 2], [3], [1, 5], [1], [3], [0]]
    np.testing.assert_array_equal(drawn(figure, "input")[1], [np.nan, 5, np.nan, np.nan, 5, 3])
    np.testing.assert_array_equal(drawn(figure, "cummin"), [[1, 3, 4, 5], [5, 5, 5, 3]])
    assert titles(figure, "right") == ["lowest 3 at row 5", "lowest -inf at row 1"]


def test_nan_in_a_tensor_is_marked_where_it_is(plot):
    assert drawn(plot("cummin", np.array([1, np.nan, 2])), "NaN")[0].tolist() == [1]


def test_names_stay_text_whatever_the_users_settings(plot, tmp_path):
    name = r"_cost $\bad$ <b>"
    with matplotlib.rc_context({"text.usetex": True}):
        plot("cummin", f"month,{name}\x1b\nJan 2024,2\nFeb 2024,1\n")
    texts = [node.text for node in ElementTree.parse(tmp_path / "p.svg").findall(".//{*}text")]
    assert texts.count(name + r"\x1b") == 2  # over the panel, and in the legend
    assert {"Jan 2024", "Feb 2024", "lowest 1 on Feb 2024"} <= set(texts)


def test_a_sum_has_its_own_scale_and_a_tensor_is_cut_along_the_dim(plot):
    x = np.arange(24, dtype=np.int8).reshape(2, 12)
    figure = plot("cumsum", x, "--dim", "-1")
    assert titles(figure) == ["x[0, :]", "x[1, :]"]
    np.testing.assert_array_equal(drawn(figure, "cumsum", 2)[1], x[1].cumsum())
    np.testing.assert_array_equal(drawn(figure, "input (right scale)", 3)[1], x[1])


def test_a_long_series_is_thinned_and_loses_no_spike(plot):
    x = np.random.default_rng(0).uniform(-1, 1, 2_000_000).astype(np.float32)
    x[[123_457, 1_500_001]], x[777_777] = (50, 70), -60
    figure = plot("cummax", x, "-o", "o.safetensors")
    positions, heights = drawn(figure, "x")
    assert len(positions) < 10_000
    for position in (123_457, 777_777, 1_500_001):
        assert np.abs(positions[heights == x[position]] - position).min() < len(x) / 1500
    assert drawn(figure, "new high")[0].tolist()[-2:] == [123_457, 1_500_001]


@pytest.mark.full
@pytest.mark.parametrize(
    ("op", "data", "flags", "left", "right"),
    [
        ("cumsum", np.array(2.5), "", ["x"], ["ends at 2.5"]),
        ("cummax", np.array([False, True, False]), "", ["x"], ["highest True at index 1"]),
        ("cummin", np.array([2**63 - 1, 2**63 - 2]), "", ["x"], [f"lowest {2**63 - 2} at index 1"]),
        ("cummin", np.array([1.7e308, -1.7e308]), "", ["x"], ["lowest -1.7e+308 at index 1"]),
        ("cummin", np.array([5e-324, 0]), "", ["x"], ["lowest 0 at index 1"]),
        ("cummin", np.array([np.nan, np.nan]), "", ["x"], ["lowest NaN at index 1"]),
        ("cumprod", np.array([1e200, 1e200]), "", ["x"], ["ends at inf"]),
        ("logcumsumexp", np.array([-np.inf, 0]), "", ["x"], ["ends at 0"]),
        ("cummax", np.array([1.0, 1.5]), "--dtype bfloat16", ["x"], ["highest 1.5 at index 1"]),
        ("cumsum", np.array([1 + 2j, 3j]), "", ["x, real part", "x, imaginary part"], ["ends at 1", "ends at 5"]),
        ("cummin", "day,a,b\n2024-01-01,2,1\n", "--dim 1", ["row 0, 2024-01-01"], ["lowest 1 in b"]),
        ("cummin", "day,a\n2024-01-01,2\n", "", ["a"], ["lowest 2 on 2024-01-01"]),
        ("cummin", "day,a\n2024-01-01,2\nNA,1\n2024-01-03,4\n", "", ["a"], ["lowest 1 at row 1"]),
        (
            "cummin",
            "g,a\nx,NA\ny,1\n",
            "--by g",
            ["a for x", "a for y"],
            ["every value is missing", "lowest 1 at row 1"],
        ),
    ],
)
def test_an_unusual_series_is_drawn(plot, op, data, flags, left, right):
    figure = plot(op, data, *flags.split(), name="p.png")
    assert (titles(figure), titles(figure, "right")) == (left, right)


@pytest.mark.full
def test_what_the_plot_leaves_out_is_said(plot, tmp_path):
    names = ["\u6771\u4eac", *"abcdefghijklm"]
    figure = plot("cummin", f"{','.join(names)}\n{','.join('1' * 14)}\n", name="p.pdf")
    assert titles(figure) == names[:12]
    assert "the first 12 of 14 series; --columns" in figure.said
    assert "the first 12 of 14 series" in figure.get_suptitle()
    assert "font lacks some characters" in figure.said
    assert (tmp_path / "p.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("2024-03-01|2024-3-9", "2024-03-01|2024-03-09"),
        ("2024/03/09|2024/03/01", "2024-03-09|2024-03-01"),
        ("01.03.2024|13.03.2024", "2024-03-01|2024-03-13"),
        ("3/1/2024|3/13/2024", "2024-03-01|2024-03-13"),
        ("2024-03-01T09:30:00.5Z|2024-03-01 9:45", "2024-03-01T09:30:00.5|2024-03-01T09:45"),
        ("01/03/2024|02/03/2024", None),
        ("01/03/24|13/03/24", None),
        ("2024-03-01|2024-03-09|2024-03-05", None),
        ("2024-03-01|2024-03-01", None),
        ("2024-02-28|2024-02-30", None),
        ("2024-03-01|9999-12-31", None),
        ("2024-03-01 9:00 AM|2024-03-02 9:00 PM", None),
    ],
)
def test_dates_become_times_only_if_they_can_mean_one_thing_and_run_one_way(cells, expected):
    found = read_times(cells.split("|"), [np.arange(cells.count("|") + 1)])
    wanted = expected and [datetime.fromisoformat(text) for text in expected.split("|")]
    assert (found if found is None else found.tolist()) == wanted


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("t.png --plot p.jpg", "the plot's name must end in one of .png, .svg, .pdf"),
        ("t.png --plot t.png", "this is the input"),
        ("t.png --plot link.png", "this is the input"),
        ("t.png --plot gone/p.png", "no folder gone"),
        ("t.png --plot folder.png -o o.csv", "it is a folder"),
        ("empty.npy --plot p.png -o o.npz", "nothing to plot"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(command, url, tmp_path, words, message):
    (tmp_path / "t.png").write_text("a\n1\n")
    (tmp_path / "link.png").symlink_to("t.png")
    (tmp_path / "folder.png").mkdir()
    np.save(tmp_path / "empty.npy", np.zeros((0, 2)))
    before = set(tmp_path.iterdir())
    assert message in command("run", "cummin", *words.split(), "--url", url, status=2).err
    assert (set(tmp_path.iterdir()), (tmp_path / "t.png").read_text()) == (before, "a\n1\n")


def test_a_plot_that_cannot_be_written_costs_neither_the_earlier_one_nor_the_result(
    command, url, tmp_path, monkeypatch
):
    def fill_the_disk(self, file, **options):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Figure, "savefig", fill_the_disk)
    (tmp_path / "t.csv").write_text("a\n1\n2\n")
    (tmp_path / "p.png").write_text("earlier")
    done = command("run", "cumsum", "t.csv", "--plot", "p.png", "--url", url, status=1)
    assert "p.png: cannot write it: No space left" in done.err
    assert done.out.split() == ["a_cumsum", "1", "3"]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"t.csv": "a\n1\n2\n", "p.png": "earlier"}


def test_without_matplotlib_the_command_loads_and_names_the_extra_before_it_reads(url, tmp_path):
    script = "import sys; sys.modules['matplotlib'] = None; from tensord._cli.commands import main; main()"
    words = ["run", "cummin", "gone.csv", "--plot", "p.png", "--url", url]
    done = subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("needs the package matplotlib; in tensord's checkout run: pip install '.[plot]'\n")
