"""`tensord explain`."""

import json
import re

import pytest

PROGRAM = {
    "inputs": {"x": {"dtype": "float32", "shape": ["B", "N"]}, "k": {"dtype": "int32", "shape": ["N"]}},
    "steps": [
        {"op": "multiply", "args": {"x1": "x", "x2": "k"}, "out": ["y"]},
        {"op": "cummin", "args": {"x": "y", "dim": 1}, "out": ["low", "at"]},
        {"op": "matrix_transpose", "args": {"x": "low"}, "out": ["turned"]},
        {"op": "max", "args": {"x": "turned", "axis": 0}, "out": ["top"]},
    ],
    "fetch": ["top"],
}


@pytest.fixture
def explain(command, url, tmp_path):
    def call(*flags, program=PROGRAM, status=0):
        (tmp_path / "p.json").write_bytes(program if isinstance(program, bytes) else json.dumps(program).encode())
        return command("explain", "p.json", *flags, "--url", url, status=status)

    return call


def lines(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines() if line]


def test_the_table_has_each_value_with_its_step_and_then_the_guards_and_the_peak(explain, http):
    assert lines(explain().out) == [
        ["step", "op", "name", "dtype", "shape", "layout", "dispatch", "casts"],
        ["input", "x", "float32", "[B, N]"],
        ["input", "k", "int32", "[N]"],
        ["0", "multiply", "y", "float32", "[B, N]", "CPU", "x2: int32 to float32"],
        ["1", "cummin", "low", "float32", "[B, N]", "CPU"],
        ["at", "int64", "[B, N]"],
        ["2", "matrix_transpose", "turned", "float32", "[N, B]", "strides [1, N]", "CPU"],
        ["3", "max", "top", "float32", "[B]", "CPU"],
        ["device", "cpu"],
        ["guards", "N >= 1"],
        ["peak memory", f"{http.post('/v1/explain', json=PROGRAM).json()['peak_bytes']} bytes"],
    ]


def test_json_is_the_reply_and_with_sizes_that_of_a_program_that_has_them(explain, http):
    assert json.loads(explain("--json").out) == http.post("/v1/explain", json=PROGRAM).json()
    sized = json.loads(json.dumps(PROGRAM).replace('"B"', "32").replace('"N"', "1000"))
    expected = http.post("/v1/explain", json=sized).json()
    assert json.loads(explain("--json", "--at", "B=32", "--at", "N=1_000").out) == expected
    kib, count = expected["peak_bytes"] / 1024, expected["peak_bytes"]
    assert lines(explain("--at", "B=32, N=1000").out)[-1] == ["peak memory", f"{kib:.1f} KiB ({count} bytes)"]


def test_a_size_that_depends_on_data_is_said_to_be_a_bound(explain):
    program = {"inputs": {"x": {"shape": ["N"]}}, "steps": [{"op": "nonzero", "args": {"x": "x"}, "out": ["i"]}]}
    assert ["u0", "at most N; it depends on the data of step 0"] in lines(explain(program=program).out)
    assert "u0 depends on the data of step 0, and is taken at its bound" in explain("--at", "N=9", program=program).err


def test_the_flag_beats_the_programs_device_which_beats_the_variable(explain, http, monkeypatch):
    graph = http.post("/v1/explain", json={**PROGRAM, "device": "xla"}).json()["ir"]
    assert graph.strip() in explain("--device", "xla", program={**PROGRAM, "device": "cpu"}).out
    monkeypatch.setenv("TENSORD_DEVICE", "xla")
    assert ["device", "xla"] in lines(explain().out)
    assert ["device", "cpu"] in lines(explain(program={**PROGRAM, "device": "cpu"}).out)


def test_a_file_as_windows_saves_it_and_standard_input_give_the_same(explain, command, url):
    saved = json.dumps(PROGRAM, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert explain().out == explain(program=saved).out == command("explain", "-", "--url", url, input=saved).out


def test_a_programs_text_cannot_steer_the_terminal(explain):
    assert "[/red][link=a]" in explain(program={"inputs": {"[/red][link=a]": [1]}}).out
    said = explain(program={**PROGRAM, "device": "\x1b[2J"}, status=2).err
    assert (r"\x1b[2J" in said, "\x1b" in said) == (True, False)


@pytest.mark.parametrize(
    ("flags", "program", "status", "message"),
    [
        ("--at B", PROGRAM, 2, "--at takes a symbol and a whole number, such as B=32, not 'B'"),
        ("--at B=-1", PROGRAM, 2, "a whole number"),
        ("--at B=1,B=2", PROGRAM, 2, "--at gives B two sizes"),
        ("--at Q=1", PROGRAM, 2, "--at: there is no symbol 'Q'; it has B, N"),
        ("--at N=0", PROGRAM, 2, "--at: the explanation holds only where N >= 1"),
        ("", b" \n", 1, "p.json: it is empty"),
        ("", b'{\n"steps": [],}', 1, "p.json: not valid JSON"),
        ("", json.dumps(PROGRAM).encode("utf-16"), 1, "is not UTF-8"),
        ("", [1], 1, "p.json: expected a JSON object"),
        ("", {"x": [1], "dim": 0}, 1, "so it is not a program"),
        ("", {**PROGRAM, "steps": PROGRAM["steps"][::2]}, 2, "p.json: step 1: matrix_transpose: 'low' is neither"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_message(explain, flags, program, status, message):
    done = explain(*flags.split(), program=program, status=status)
    assert (message in done.err, done.out) == (True, ""), done.err


def test_a_missing_file_is_named(command, url):
    assert "gone.json: cannot read it: No such file" in command("explain", "gone.json", "--url", url, status=2).err
