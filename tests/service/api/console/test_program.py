"""The program view."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

from tests.service.api.console.pages import MARKUP
from tests.support.callers import endless, step


def test_a_run_shows_each_steps_shapes_dispatch_and_time_and_the_outputs(console):
    steps = [step("cummin", "low at", x="x", dim=1), step("exp", "y", x="at"), step("sum", "total", x="low")]
    steps.append({**step("negative", "z", x="y"), "disable": "all"})
    console.run(json.dumps({"inputs": {"x": [[3, 1, 2], [6, 5, 4]]}, "steps": steps, "fetch": ["low", "total"]}))
    rows = console.rows("Steps")
    assert [row[:4] for row in rows[:3]] == [
        ["0", "cummin", "x int64[2, 3]", "low int64[2, 3]\nat int64[2, 3]"],
        ["1", "exp", "at int64[2, 3]", "y float64[2, 3]"],
        ["2", "sum", "low int64[2, 3]", "total int64[]"],
    ]
    assert rows[0][4] == "CPU\ndirect: cpu.scan · contiguous"
    assert "casts x: int64 → float64" in rows[1][4]
    assert all(re.fullmatch(r"[\d.]+ (µs|ms|s)", row[5].strip()) for row in rows[:3])
    assert rows[3][4] == "hidden from modes"
    assert console.rows("Outputs") == [["low", "int64[2, 3]", "[[3, 1, 1], [6, 5, 4]]"], ["total", "int64[]", "20"]]


def test_numbers_go_and_come_unchanged(console):
    given = {
        "whole": (f"[{2**63 - 1}]", "int64[1]", f"[{2**63 - 1}]"),
        "float": ("[1.0, -0.0, NaN, -Infinity]", "float64[4]", "[1, -0, NaN, -Infinity]"),
        "gaps": ("[true, null]", "masked bool[2]", "[true, missing]"),
        "single": ('{"dtype": "float32", "data": [0.1, 16777216]}', "float32[2]", "[0.1, 16777216]"),
        "pairs": ('{"dtype": "complex128", "data": [[1, -2]]}', "complex128[1]", "[1-2j]"),
        "none": ("[]", "float64[0]", "[]"),
        "long": (str(list(range(99))), "int64[99]", str(list(range(24)))[:-1] + ", …]"),
    }
    inputs = ", ".join(f'"{name}": {text}' for name, (text, *_) in given.items())
    console.run(f'{{"inputs": {{{inputs}}}, "fetch": {json.dumps(list(given))}}}')
    assert console.rows("Outputs") == [[name, *shown] for name, (_, *shown) in given.items()]

    for dtype in (np.float16, ml_dtypes.bfloat16):
        values = np.array([0.1, -1 / 3, 256, 65504, 6e-8, 2**-13, np.inf], dtype)
        tensor = {"dtype": values.dtype.name, "data": values.astype(float).tolist()}
        console.run(json.dumps({"inputs": {"x": tensor}, "fetch": ["x"]}))
        shown = json.loads(console.rows("Outputs")[0][2])
        assert (shown[0], np.array(shown, dtype).tolist()) == (0.1, values.tolist())


def test_a_programs_own_modes_still_run(console):
    rest = {"inputs": {"modes": [0.0], '"modes":[': [1.0]}, "steps": [step("log", "y", x="modes")], "keep": ["y"]}
    for modes in (None, []):
        console.run(json.dumps({"modes": modes, **rest}, indent=1))
        assert console.rows("Steps")[0][3] == "y float64[1]"
    console.run(json.dumps({**rest, "modes": [{"name": "check_finite", "allow_infinity": True}, "trace"]}, indent=1))
    assert sorted(console.page.locator("#program-output summary").all_inner_texts()) == ["check_finite", "trace"]
    assert console.rows("Outputs")[0][2].startswith("kept as ~")


def test_an_error_stands_beside_its_step_even_in_a_long_program(console):
    steps = [step("negative", f"x{n + 1}", x=f"x{n}") for n in range(450)]
    steps[300] = step("cummin", "x301 at", x="x300", dim=7)
    console.run(json.dumps({"inputs": {"x0": [1]}, "steps": steps}))
    failed, reason = console.page.locator("tr.failed").all_inner_texts()
    assert failed.split()[:2] == ["300", "cummin"]
    assert "dim 7 is out of range" in reason
    console.page.click("#program-output >> text=Next")
    assert [row[0] for row in console.rows("Steps")] == list(map(str, range(400, 450)))

    console.run('{"steps": [\n  oops]}')
    assert "line 2, column 3" in console.text("#program-messages")
    assert console.page.inner_text("#program-output") == ""
    console.run('{"steps": [7, null]}')
    assert "a step is" in console.text("tr.reason")


def test_a_program_without_data_is_explained(console):
    steps = [step("reshape", "flat", x="x", shape=[-1])]
    console.run(json.dumps({"inputs": {"x": {"dtype": "float32", "shape": ["B", 3]}}, "steps": steps}))
    assert console.rows("Steps") == [["0", "reshape", "x float32[B, 3]", "flat float32[3*B]", "CPU"]]
    assert "12*B bytes" in console.text(".terms")

    console.run(json.dumps({"steps": [step("ones", "x", shape=[1 << 20], dtype="uint8")], "fetch": ["x"]}), "Explain")
    assert "1.0 MiB" in console.text(".terms")
    assert not [url for url in console.requested if url.endswith("/v1/run")]


def test_both_examples_work(visit, url):
    console = visit(f"{url}/#program")
    for example, summary in (("symbols", "Explained 4 steps"), ("data", "Ran 4 steps")):
        console.page.click(f"text=Example with {example}")
        console.page.press("#program-text", "Control+Enter")
        console.settle("program-output")
        assert summary in console.text("#program-output")
    assert ["worst", "float64[]", "0.75"] in console.rows("Outputs")


@pytest.mark.full
def test_a_long_run_can_be_stopped(visit, url):
    console = visit(f"{url}/#program")
    console.page.fill("#program-text", json.dumps({"steps": endless(16 << 20)}))
    console.page.click("button:text-is('Run')")
    with console.page.expect_event("requestfailed"):
        console.page.click("#stop")
    assert "stopped" in console.text("#program-messages")


def test_markup_in_a_program_stays_text(console):
    console.run(json.dumps({"inputs": {MARKUP: [1]}, "steps": [step("abs", "y", x=MARKUP)], "fetch": [MARKUP]}))
    assert (console.rows("Steps")[0][2], console.rows("Outputs")[0][0]) == (f"{MARKUP} int64[1]", MARKUP)
    assert not console.has_markup()
    console.run(json.dumps({"steps": [step("<b>b</b>", "y")]}))
    assert "<b>b</b>" in console.text("tr.reason")
    assert not console.has_markup()
