"""`POST /v1/ops/{op}` on a real server."""

import asyncio
import csv
import io
import json
import re

import httpx
import numpy as np
import pytest
import safetensors.torch
import torch

from tensord.spec.ops import OPS
from tests.support.arrays import RECORDS, assert_right
from tests.support.devices import on_devices, supports
from tests.support.services import ROOT, SEATTLE

CASES = [json.loads(line) for line in (ROOT / "tests/data/scans.jsonl").read_text().splitlines()]
SAFETENSORS, NPY, CSV = "application/x-safetensors", "application/x-npy", "text/csv"


def npy(array, **options):
    file = io.BytesIO()
    np.save(file, array, **options)
    return file.getvalue()


def problem(response):
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    return f"{response.status_code} {response.json()['code']} {response.json()['detail']}"


@pytest.mark.sampled(xla=5, cluster=5)
@on_devices(without=["cuda"])
@pytest.mark.parametrize("case", [case for case in CASES if "outputs" in case], ids=lambda case: case["fault"])
def test_a_known_fault_gives_the_right_values(device, device_http, case):
    response = device_http.post(f"/v1/ops/{case['op']}", json=case["args"])
    if isinstance(x := case["args"]["x"], dict) and not supports(device, x["dtype"]):
        assert "422 unsupported_dtype" in problem(response)
        return

    outputs = response.json()["outputs"]
    if case["op"] == "logcumsumexp":
        got, expected = (np.array(given["out"]["data"], float) for given in (outputs, case["outputs"]))
        np.testing.assert_allclose(got, expected, rtol=2e-7)
        outputs["out"]["data"] = case["outputs"]["out"]["data"]
    assert json.dumps(outputs) == json.dumps(case["outputs"])  # as text, since -0.0 == 0.0


@on_devices(without=["cuda"])
@pytest.mark.parametrize("case", [case for case in CASES if "refused" in case], ids=lambda case: case["fault"])
def test_a_known_fault_is_refused_with_its_cause(device_http, case):
    cause = {
        "empty input skips the dim check": "dim 100 is out of range",
        "integer narrowed": "256, does not fit uint8",
        "shape and data disagree": "shape (2, 2) disagrees",
        "no order on complex": "no order",
    }[case["fault"]]
    found = problem(device_http.post(f"/v1/ops/{case['op']}", json=case["args"]))
    assert found.startswith("422")
    assert cause in found


@pytest.mark.sampled(1)
@pytest.mark.parametrize("op", RECORDS)
def test_an_ops_samples_and_its_rule_hold_over_the_wire(service, op):
    record, rng = RECORDS[op], np.random.default_rng(0)
    for dtype in record.dtypes:
        x = record.sample(rng, (3, 20), dtype, 1)
        results = service.request(op, {"x": x, "dim": 1}).outputs.values()
        assert_right(op, results, x, dim=1)
        types = OPS[op].infer(OPS[op].complete({"x": x, "dim": 1}))
        assert [(a.shape, a.dtype) for a in results] == [(a.shape, a.dtype) for a in types]


@pytest.mark.parametrize("op", RECORDS)
def test_an_ops_refusals_open_with_its_name(service, op):
    for arguments, error, message in RECORDS[op].refusals:
        with pytest.raises(error, match=f"^{op}: .*{message}"):
            service.call(op, **arguments)


@pytest.mark.parametrize("media", [None, "application/x-www-form-urlencoded", "Application/JSON; charset=utf-8"])
def test_the_protocols_example(http, media):
    headers = {"content-type": media} if media else {}
    response = http.post(
        "/v1/ops/cummin?device=cpu&mode=trace", content='{"x": [3, 1, 2, 1], "dim": 0}', headers=headers
    )
    assert response.json()["outputs"] == {
        "values": {"dtype": "int64", "shape": [4], "data": [3, 1, 1, 1]},
        "indices": {"dtype": "int64", "shape": [4], "data": [0, 1, 1, 3]},
    }
    [entry] = response.json()["reports"]["trace"]
    assert entry.items() >= {"op": "cummin", "dispatch": "DispatchKeySet(CPU)", "casts": []}.items()
    assert re.findall(r"(\w+);dur=\d", response.headers["server-timing"])[:3] == ["decode", "queue", "compute"]


def test_the_trace_shows_each_cast(service):
    [entry] = service.request("cumsum", {"x": [1.5], "dim": 0, "dtype": "int8"}, modes=["trace"]).reports["trace"]
    assert [list(cast.values()) for cast in entry["casts"]] == [
        ["x", "float64", "int8"],
        ["x", "int8", "int64"],
        ["out", "int64", "int8"],
    ]


@pytest.mark.parametrize(("query", "body"), [("axis=-1&reverse=true", {}), ("arg.dim=1", {"reverse": True})])
def test_arguments_may_stand_in_the_query_and_axis_means_dim(http, query, body):
    response = http.post(f"/v1/ops/cumsum?{query}", json={"x": [[1, 2], [3, 4]], **body})
    assert response.json()["outputs"]["out"]["data"] == [[3, 2], [7, 4]]


def test_safetensors_from_and_to_the_library(http):
    x = torch.randn(5, 7, generator=torch.Generator().manual_seed(0)).bfloat16()
    body, headers = safetensors.torch.save({"x": x}), {"content-type": SAFETENSORS, "accept": SAFETENSORS}
    outputs = safetensors.torch.load(http.post("/v1/ops/cummax?dim=1", content=body, headers=headers).content)
    torch.testing.assert_close((outputs["values"], outputs["indices"]), tuple(x.cummax(1)), rtol=0, atol=0)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f8", ">i8"])
@pytest.mark.parametrize("chunked", [False, True])
def test_npy_from_and_to_numpy(http, order, dtype, chunked):
    x = np.arange(500 * 300).reshape(500, 300).astype(dtype, order=order) % 7
    body = npy(x.astype(dtype))
    content = (body[i : i + 50_001] for i in range(0, len(body), 50_001)) if chunked else body
    response = http.post("/v1/ops/cumsum?dim=1", content=content, headers={"content-type": NPY, "accept": NPY})
    np.testing.assert_array_equal(np.load(io.BytesIO(response.content)), x.cumsum(1))


def test_a_csv_reply_keeps_the_other_columns(http):
    headers = {"content-type": CSV, "accept": CSV}
    response = http.post("/v1/ops/cummin?columns=temp_min", content=SEATTLE.read_bytes(), headers=headers)
    rows, original = (
        list(csv.DictReader(io.StringIO(response.text))),
        list(csv.DictReader(SEATTLE.read_text().splitlines())),
    )
    assert [(row["date"], row["weather"]) for row in rows] == [(row["date"], row["weather"]) for row in original]
    assert [rows[-1][f"temp_min_{part}"] for part in ("cummin", "index", "date")] == ["-7.1", "706", "2013/12/07"]


@pytest.mark.parametrize(
    ("target", "keeps_rows"), [("sqrt", True), ("softmax", True), ("astype?dtype=int32", True), ("flip", False)]
)
def test_a_csv_reply_has_the_other_columns_only_if_the_op_keeps_its_rows(http, target, keeps_rows):
    body = "city,a,b\nOslo,1,4\nRome,9,16\n"
    response = http.post(f"/v1/ops/{target}", content=body, headers={"content-type": CSV, "accept": CSV})
    assert response.status_code == 200
    assert ("Oslo" in response.text) == keeps_rows


def test_a_json_reply_to_a_table_names_its_columns_and_warns(http):
    body = "Titel\n\nwann \N{SNOWMAN};a;b\n03.01.2024;1,5;x\n02.01.2024;1;y\n01.01.2024;2;z\n"
    response = http.post("/v1/ops/cummin?dim=0", content=body.encode(), headers={"content-type": CSV})
    reply = response.json()
    assert reply["outputs"]["values"] == {"dtype": "float64", "shape": [3, 1], "data": [[1.5], [1.0], [1.0]]}
    assert (reply["table"]["columns"], list(reply["table"]["left_out"].values())) == (["a"], ["dates", "text"])
    assert "newest first" in response.headers["tensord-warning"]
    assert "'Titel'" in response.headers["tensord-note"]


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", "application/json"),
        ("text/html, */*;q=0.8", "application/json"),
        ("text/*", CSV),
        (f"application/json;q=0.5, {SAFETENSORS}", SAFETENSORS),
        (f"*/*, {NPY}", NPY),
        ("application/json;q=0, application/*", SAFETENSORS),
    ],
)
def test_accept_picks_the_format(http, accept, expected):
    response = http.post("/v1/ops/cumsum", json={"x": [1], "dim": 0}, headers={"accept": accept})
    assert response.headers["content-type"].split(";")[0] == expected


GOOD = '{"x": [1, 2], "dim": 0}'


@pytest.mark.parametrize(
    ("target", "body", "headers", "expected"),
    [
        ("cummin", '{"x": [1,', {}, "400 malformed_data cummin: not valid JSON: .* line 1, column 10"),
        ("cummin", "", {}, "400 malformed_data cummin: not valid JSON"),
        ("cummin", "[1, 2]", {}, "400 malformed_data .*JSON object"),
        ("cummin", '{"x": [[1], [2, 3]], "dim": 0}', {}, "422 invalid_argument cummin: x: the data is ragged"),
        ("cummin", '{"x": [1], "dim": 0, "dims": 1}', {}, "422 invalid_argument .*no argument 'dims'; it takes x, dim"),
        ("cummin", '{"x": [1], "dim": 0, "\\ud800": 1}', {}, "422 invalid_argument .*no argument"),
        ("cummin", '{"x": [1]}', {}, "422 invalid_argument .*dim is missing"),
        ("cummin", '{"dim": 0}', {}, "422 invalid_argument .*x is missing"),
        ("cummin", '{"x": [1], "dim": 0, "axis": 0}', {}, "422 invalid_argument .*mean the same"),
        ("cummin", '{"x": [1], "dim": true}', {}, "422 invalid_argument .*dim is True"),
        ("cummin", '{"x": [1], "dim": "0"}', {}, "422 invalid_argument .*dim is '0'"),
        ("cummin", '{"x": [1], "dim": 0.5}', {}, "422 invalid_argument .*dim is 0.5"),
        ("cummin", f'{{"x": [1], "dim": {10**30}}}', {}, "422 out_of_range"),
        ("cummin", '{"x": [1], "dim": 0, "reverse": 1}', {}, "422 invalid_argument .*reverse is 1"),
        ("cummin", '{"x": [1], "dim": 0, "dtype": "f8"}', {}, "422 unsupported_dtype .*dtype is 'f8'.*float64"),
        ("cummin", '{"x": [1], "dim": 0, "dtype": "\\ud800"}', {}, "422 unsupported_dtype"),
        ("cummin", "[" * 100_000, {}, "413 too_large .*nested"),
        ("cummin", '{"x": {"shape": [99999999999, 0], "data": []}, "dim": 0}', {}, "406 not_acceptable .*text reply"),
        ("cummin", json.dumps({"x": {"shape": [2**21, *[1] * 62, 0], "data": []}, "dim": 0}), {}, "406 .*text reply"),
        (
            "cumsum?dim=0",
            npy(np.zeros((1, 70_000), bool)),
            {"content-type": NPY, "accept": CSV},
            "406 .*not make a table",
        ),
        ("cumsum", "1," * 70_000 + "1\n", {"content-type": CSV}, "413 .*at most 65536 columns"),
        ("cummin?dim=0", GOOD, {}, "422 invalid_argument .*'dim' is given twice"),
        ("cummin?dim=0&dim=1", '{"x": [1]}', {}, "422 invalid_argument .*twice in the query"),
        ("cummin?dim=one", '{"x": [1]}', {}, "422 invalid_argument .*dim is 'one'"),
        ("cummin?x=1", '{"dim": 0}', {}, "422 invalid_argument .*belongs in the body"),
        ("cummin?device=tpu", GOOD, {}, "422 device_unavailable .*no device 'tpu' here; use cpu"),
        ("cummin?mode=os.system", GOOD, {}, "422 invalid_argument .*no mode 'os.system'; use trace"),
        ("cummin?" + "mode=trace&" * 17, GOOD, {}, "413 too_large .*16 modes"),
        ("cumin", GOOD, {}, "404 not_found .*did you mean cummin"),
        ("cummin/more", GOOD, {}, "404 not_found"),
        ("cummin", GOOD, {"content-type": "application/xml"}, "415 unsupported_media_type"),
        ("cummin", GOOD, {"content-encoding": "br"}, "415 unsupported_media_type"),
        ("cummin", GOOD, {"content-encoding": "gzip"}, "400 malformed_data .*not valid gzip"),
        ("cummin", GOOD, {"accept": "image/png"}, "406 not_acceptable"),
        ("cummin", GOOD, {"accept": NPY}, "406 not_acceptable .*values and indices"),
        ("cumsum?mode=trace", GOOD, {"accept": CSV}, "406 not_acceptable .*report"),
        ("cumsum?dtype=bfloat16", GOOD, {"accept": NPY}, "406 not_acceptable .*bfloat16"),
        ("cumsum", '{"x": [[[1]]], "dim": 0}', {"accept": CSV}, "406 not_acceptable .*does not make a table"),
        (
            "cummin?dim=0",
            npy(np.array([{}]), allow_pickle=True),
            {"content-type": NPY},
            "422 unsupported_dtype .*object",
        ),
        ("cummin?dim=0", npy(np.zeros(4))[:-1], {"content-type": NPY}, "400 malformed_data .*needs 32 bytes"),
        ("cummin?dim=0", b"\xff" * 20, {"content-type": SAFETENSORS}, "400 malformed_data .*claims a header"),
        (
            "cummin",
            safetensors.torch.save({"x": torch.ones(1), "dim": torch.ones(1)}),
            {"content-type": SAFETENSORS},
            "422 invalid_argument .*dim is not a tensor",
        ),
        ("cummin", "a,b\n1,2\n3,x\n", {"content-type": CSV}, "400 malformed_data .*line 3, column 'b': 'x' is not"),
        ("cumsum", "a,b\n1,2\n3,\n", {"content-type": CSV, "accept": NPY}, "406 not_acceptable .*no mask"),
        ("cummin?header=maybe", "a\n1\n", {"content-type": CSV}, "422 invalid_argument .*true or false"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_a_problem_document(http, target, body, headers, expected):
    assert re.match(expected, problem(http.post(f"/v1/ops/{target}", content=body, headers=headers)))


def test_the_wrong_method_gets_a_problem_document(http):
    assert problem(http.delete("/v1/ops")).startswith("405 method_not_allowed")


def test_concurrent_requests_on_shared_connections_see_only_their_own_modes(url):
    async def one(client, number):
        modes, size, fails = number % 3, (5, 3000, 20_000)[number // 3 % 3] + number, number % 7 == 0
        body = {"x": list(range(size)), "dim": 9 if fails else 0}
        response = await client.post("/v1/ops/cumsum", params={"mode": ["trace"] * modes}, json=body)
        assert response.status_code == (422 if fails else 200)
        if not fails:
            reply = response.json()
            assert reply["outputs"]["out"]["data"][-1] == size * (size - 1) // 2
            traced = [entry["inputs"]["x"]["shape"] for entry in reply.get("reports", {}).get("trace", [])]
            assert traced == ([[size]] if modes else [])

    async def main():
        async with httpx.AsyncClient(base_url=url, limits=httpx.Limits(max_connections=6), timeout=120) as client:
            await asyncio.gather(*[one(client, number) for number in range(200)])

    asyncio.run(main())
