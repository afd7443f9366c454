"""`tensord run`: the formats that it reads and writes, its messages, and what it shows on a terminal."""

import contextlib
import csv
import io
import json
import os
import pty
import re
import subprocess

import numpy as np
import pytest
import safetensors.numpy

from tests.support.arrays import assert_right
from tests.support.services import SEATTLE, TENSORD

X = np.array([[3, 1.5], [1, 2], [2, -1]], np.float32)


@pytest.fixture
def on_terminal(url, tmp_path):
    def call(*words):
        ours, theirs = pty.openpty()
        env = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "NO_COLOR": "1"}
        command = [*TENSORD, "run", *map(str, words), "--url", url]
        with subprocess.Popen(command, cwd=tmp_path, stdout=theirs, stderr=theirs, env=env):
            os.close(theirs)
            shown = b""
            with contextlib.suppress(OSError):  # Linux ends a terminal with EIO
                while chunk := os.read(ours, 1 << 16):
                    shown += chunk
        os.close(ours)
        return shown.decode()

    return call


def from_json(text):
    return [np.array(tensor["data"], tensor["dtype"]) for tensor in json.loads(text)["outputs"].values()]


def test_a_table_keeps_its_dates_and_labels_and_says_what_it_left_out(run):
    done = run("cummin", SEATTLE)
    rows, source = (list(csv.DictReader(io.StringIO(text))) for text in (done.stdout, SEATTLE.read_text()))
    for name in ("precipitation", "temp_max", "temp_min", "wind"):
        results = [
            np.array([row[f"{name}_{part}"] for row in rows], kind)
            for part, kind in (("cummin", float), ("index", int))
        ]
        assert_right("cummin", results, np.array([row[name] for row in source], float), dim=0)
        assert [row[f"{name}_date"] for row in rows] == [source[index]["date"] for index in results[1]]
    assert [(row["date"], row["weather"]) for row in rows] == [(row["date"], row["weather"]) for row in source]
    assert "left out date (dates), weather (text)" in done.stderr


def test_newest_first_is_warned_of_and_reverse_fixes_it(run):
    header, *lines = SEATTLE.read_text().splitlines()
    text, words = "\n".join([header, *lines[::-1]]), ("cummin", "/dev/stdin", "--columns", "temp_min")
    assert "newest first" in run(*words, input=text).stderr
    said = run(*words, "--reverse", input=text).stderr
    assert "newest first" not in said
    assert "lowest -7.1 on 2013/12/07, at row 754" in said


WRITERS = {
    "x.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "x.npz": lambda path: np.savez_compressed(path, anything=X),
    "x.SAFETENSORS": lambda path: safetensors.numpy.save_file({"anything": X}, path),
    "x.json": lambda path: path.write_text(json.dumps({"dtype": "float32", "data": X.tolist()})),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_of_tensor_is_read(run, tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_right("cummax", from_json(run("cummax", name, "--dim", "-1").stdout), X, dim=1)


def test_json_records_are_a_table(run, tmp_path):
    (tmp_path / "r.json").write_text('[{"day": "2024-01-01", "n": 2}, {"n": 3, "day": "2024-01-02"}]')
    assert run("cumsum", "r.json").stdout.split() == ["day,n_cumsum", "2024-01-01,2", "2024-01-02,5"]


def test_a_json_number_has_a_decimal_point_whatever_the_text_beside_it(run, tmp_path):
    (tmp_path / "r.json").write_text('[{"a": 1.234, "b": "1,5"}]')
    assert run("cumsum", "r.json", "--columns", "b", "--columns", "a").stdout.split()[1] == "1.5,1.234"


READERS = {
    "o.json": lambda path: from_json(path.read_text()),
    "o.npz": lambda path: [np.load(io.BytesIO(path.read_bytes()))[name] for name in ("values", "indices")],
    "o.safetensors": lambda path: [safetensors.numpy.load_file(path)[name] for name in ("values", "indices")],
    "o.csv": lambda path: [
        np.loadtxt(path, kind, delimiter=",", skiprows=1, usecols=(j, j + 2)) for j, kind in enumerate(("f4", "i8"))
    ],
}


@pytest.mark.parametrize("name", READERS)
def test_each_format_is_written(run, tmp_path, name):
    np.save(tmp_path / "x.npy", X)
    run("cummin", "x.npy", "-o", name)
    assert_right("cummin", READERS[name](tmp_path / name), X, dim=0)


def test_a_json_file_is_the_same_document_as_a_reply(run, tmp_path, http):
    run("cummin", SEATTLE, "-o", "o.json")
    reply = http.post("/v1/ops/cummin", content=SEATTLE.read_bytes(), headers={"content-type": "text/csv"})
    assert (tmp_path / "o.json").read_bytes() == reply.content


def test_a_file_of_several_tensors_needs_a_choice(run, tmp_path):
    np.savez(tmp_path / "x.npz", a=[1, 2], b=[3, 4])
    assert "--tensor from 'a', 'b'" in run("cumsum", "x.npz", status=2).stderr
    assert from_json(run("cumsum", "x.npz", "--tensor", "b").stdout)[0].tolist() == [3, 7]


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("cumin t.csv", 1, "did you mean cummin"),
        ("cummin gone.csv", 2, "gone.csv: cannot read it: No such file"),
        ("cummin t.xls", 2, "save it as CSV"),
        ("cummin t.csv --columns b", 1, "t.csv: line 3, column 'b': 'x' is not a number"),
        ("cummin t.csv --columns a --dim 2", 2, "dim 2 is out of range"),
        ("cummin t.csv --by c", 2, "t.csv: the table has no column 'c'"),
        ("cummin t.csv --by b --columns a,b", 2, "'b' names the groups, so it cannot be scanned"),
        ("cummin t.csv --by b --dim 1", 2, "leave out --dim"),
        ("cummin t.csv --by a,b", 1, "no numeric column; it has 'a' (names the groups)"),
        ("cummin cube.npy --by a", 2, "--by is for a table"),
        ("add t.csv", 2, "add is not a scan; this command runs cummin, cummax"),
        ("cummin t.csv -o t.csv", 2, "this is the input"),
        ("cummin t.csv -o o.txt", 2, "must end in"),
        ("cummin t.csv -o gone/o.csv", 2, "no folder gone"),
        ("cummin objects.npz", 2, "'object' is not a tensor"),
        ("cummin misfit.npz", 1, "'x.mask' is the mask of 'x', and must be bool of its shape"),
        ("cummin cut.npz", 1, "not a valid npz"),
        ("cummin cube.npy --columns a", 2, "--columns is for a table"),
        ("cummin cube.npy -o t.csv", 1, "does not make a table"),
        ("cummin cube.npy --dtype bfloat16 -o cut.npz", 1, "no bfloat16"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_no_file(run, tmp_path, words, status, message):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n3,x\n")
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    np.savez(tmp_path / "misfit.npz", **{"x": [1, 2], "x.mask": [True]})
    np.save(tmp_path / "cube.npy", np.zeros((2, 2, 2)))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "objects.npz").read_bytes()[:99])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in run(*words.split(), status=status).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_reader_that_stops_early_is_no_failure_to_report(url):
    command = [*TENSORD, "run", "cummin", str(SEATTLE), "--url", url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("date,")
        process.stdout.close()
        assert "Error" not in process.stderr.read()


def test_a_terminal_gets_the_ends_of_a_table_with_no_number_cut_short(on_terminal):
    shown = on_terminal("cummin", SEATTLE)
    assert all(text in shown for text in ("2012/01/01", "2015/12/31", "temp_min_cummin", "wind_date", "-o FILE.csv"))
    assert re.search(r"-7\.1 +706 +2013/12/07", shown)
    assert "2013/06/01" not in shown
    assert "\N{HORIZONTAL ELLIPSIS}" not in shown
    assert "upload" not in shown


def test_a_terminal_does_not_show_what_lies_in_a_missing_value(on_terminal, tmp_path):
    (tmp_path / "t.csv").write_text("who,a\nAnn,5\nBob,NA\n")
    assert re.search(r"Ann +5 +0\s+1 +Bob\s+tensord: a: lowest 5 at row 0", on_terminal("cummin", "t.csv"))
    (tmp_path / "x.json").write_text("[[[5]], [[null]]]")
    assert on_terminal("cumsum", "x.json").split()[-2:] == ["[[[5]]", "[[--]]]"]


def test_a_files_text_cannot_steer_the_terminal(on_terminal, tmp_path):
    (tmp_path / "t.csv").write_text("who\x1b[2J,a\n[/red]\x1b]0;x,1\n")
    shown = on_terminal("cummin", "t.csv")
    assert "[/red]\\x1b]0;x" in shown
    assert "\x1b[2J" not in shown


def test_a_long_transfer_shows_progress(on_terminal, tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(1 << 22))
    shown = on_terminal("cummin", "x.npy", "-o", "o.safetensors")
    assert all(text in shown for text in ("upload", "download", "/67.1 MB"))
