"""Plug-in devices as a caller sees them."""

import math
import subprocess
import sys

import httpx
import numpy as np
import pytest

import tensord as td
from tests.service.modes.test_modes import run, step
from tests.support.devices import PLUG_INS, on_devices
from tests.support.services import ROOT, memory, running_service, wait_for
from tests.support.sites import on_path


def traced(http, op, device, **arguments):
    reply = http.post(f"/v1/ops/{op}", params={"device": device, "mode": "trace"}, json=arguments).json()
    assert "reports" in reply, reply
    return reply["reports"]["trace"][0], [tensor["data"] for tensor in reply["outputs"].values()]


def problem(http, op, device, **arguments):
    reply = http.post(f"/v1/ops/{op}", params={"device": device}, json=arguments)
    return reply.status_code, reply.json().get("code"), reply.json().get("detail")


def test_the_devices_are_listed_with_their_packages_keys_and_dtypes(http):
    listed = {entry["name"]: entry for entry in http.get("/v1/devices").json()["devices"]}
    assert [(listed[name]["package"], listed[name]["key"]) for name in ("torch", "strict", "few")] == [
        ("tensord-torch", "PrivateUse1"),
        ("tensord-small", "PrivateUse2"),
        ("tensord-small", "PrivateUse3"),
    ]
    assert listed["few"]["dtypes"] == ["int64", "float32", "float64"]
    assert set(listed["torch"]["dtypes"]) - set(listed["strict"]["dtypes"]) == {"float16", "bfloat16"}


@pytest.mark.full
def test_pip_installs_the_example_as_a_device(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*pip, ROOT / "examples/torch-device"], check=True, capture_output=True)
    with running_service(tmp_path, env=on_path(tmp_path / "site")) as served, td.connect(served.url, device="torch"):
        assert td.cummin(td.asarray([3, 1, 2]), 0).values.tolist() == [3, 1, 1]


@on_devices(*PLUG_INS)
def test_a_connections_default_device_may_be_a_plug_in(device_service, device):
    reply = device_service.request("add", {"x1": [1], "x2": 1}, modes=["trace"])
    assert "PrivateUse" in reply.reports["trace"][0]["dispatch"]
    assert td.asarray(np.ma.array([1], mask=[True])).device == device


@pytest.mark.full
def test_a_library_is_imported_when_its_device_is_first_used(site, tmp_path):
    with (
        running_service(tmp_path, env={**on_path(site), "PYTHONPROFILEIMPORTTIME": "1"}) as served,
        httpx.Client(base_url=served.url, timeout=120) as http,
    ):
        assert http.get("/v1/ops/add").json()["dispatch_table"]["PrivateUse2"]
        assert traced(http, "add", "cpu", x1=[1], x2=1)[1] == [[2]]
        assert " torch\n" not in served.log.read_text()
        assert "array_api_strict" not in served.log.read_text()
        assert traced(http, "add", "strict", x1=[1], x2=1)[1] == [[2]]
        assert "array_api_strict" in served.log.read_text()
        assert " torch\n" not in served.log.read_text()


@pytest.mark.parametrize(
    ("op", "torch", "strict", "few"),
    [
        ("cummin", "direct: kernel of tensord-torch", "direct: namespace tensord_frozen:xp", None),
        ("add", "direct: namespace tensord_torch.namespace", "direct: namespace tensord_frozen:xp",
         "direct: kernel of tensord-small"),
        ("mean", *["composite: its definition"] * 3),
        ("random.normal", *["direct: made on the host"] * 3),
        ("grad", *["default: autograd.grad"] * 3),
    ],
)  # fmt: skip
def test_the_table_says_where_a_kernel_comes_from(http, op, torch, strict, few):
    table = http.get(f"/v1/ops/{op}").json()["dispatch_table"]
    assert [table.get(f"PrivateUse{number}") for number in (1, 2, 3)] == [torch, strict, few]


def test_the_trace_says_who_took_a_call_that_a_kernel_passed_on(http):
    entry, results = traced(http, "cummin", "torch", x=[3, 1, 2], dim=0)
    assert (entry["dispatch"], entry["kernel"]) == ("DispatchKeySet(PrivateUse1)", "direct: kernel of tensord-torch")
    assert ("passed_to" in entry, results) == (False, [[3, 1, 1], [0, 1, 1]])
    entry, results = traced(http, "cummin", "torch", x=[3, 1, 2], dim=0, reverse=True)
    assert (entry["passed_to"], results) == ("namespace tensord_torch.namespace", [[1, 1, 2], [1, 1, 2]])
    entry, results = traced(http, "cummin", "torch", x={"dtype": "uint64", "data": [2**63, 1]}, dim=0)
    assert (entry["passed_to"], results) == ("cpu", [[2**63, 1], [0, 1]])


def test_an_elementwise_kernel_gets_its_operands_promoted(http):
    entry, [out] = traced(http, "erf", "torch", x={"dtype": "int8", "data": [1]})
    assert entry["casts"] == [{"operand": "x", "from": "int8", "to": "float64"}]
    assert out == [pytest.approx(math.erf(1), rel=1e-15)]


@on_devices(*PLUG_INS)
def test_live_bytes_count_a_tensor_once_with_its_views(url, http, device):
    before = memory(url, device)["live"]
    steps = [step("zeros", "x", shape=[500, 2000]), step("broadcast_to", "view", x="x", shape=[9, 500, 2000])]
    kept = run(http, *steps, step("exp", "y", x="x"), device=device, keep=["x", "view"], fetch=[])["kept"]
    assert memory(url, device)["live"] == before + 8_000_000
    assert memory(url, device)["peak"] >= before + 16_000_000
    run(http, release=[entry["ref"] for entry in kept.values()])
    wait_for(lambda: memory(url, device)["live"] <= before)


@on_devices(*PLUG_INS)
def test_a_tensor_and_its_gradient_travel_between_devices(device_service, device):
    def energy(x):
        there = x.to_device("strict" if device == "torch" else "torch")
        return td.sum(td.square(there).to_device("cpu"))

    slope = td.grad(energy)(td.asarray([1.0, -3.0]))
    assert (slope.device, slope.tolist()) == (device, [2.0, -6.0])


def test_operands_on_two_devices_are_refused(http):
    inputs = {"a": {"data": [1], "device": "torch"}, "b": {"data": [1], "device": "strict"}}
    refusal = run(http, step("add", "c", x1="a", x2="b"), inputs=inputs, status=422)
    assert refusal["detail"] == "add: its operands are on torch and strict; use one"


@on_devices(*PLUG_INS)
def test_every_mode_works(http, device):
    x = {"dtype": "float32", "data": [[0.1, 2.0], [3.0, 4.0]], "requires_grad": True}
    steps = [step("matmul", "y", x1="x", x2="x"), step("log", "z", x="y")]

    def under(mode, *steps, **fields):
        return run(http, *steps, inputs={"x": x}, device=device, modes=[mode], **{"fetch": ["z"], **fields})

    assert ["AutogradPrivateUse" in entry["dispatch"] for entry in under("trace", *steps)["reports"]["trace"]] == [
        True
    ] * 2
    assert under("profile", *steps)["reports"]["profile"]["ops"]["log"]["allocated_bytes"] == 16
    failing = [step("negative", "y", x="x"), step("log", "z", x="y")]
    assert under("check_finite", *failing, status=422)["detail"] == "log: out[0, 0] is nan"
    for other in ({}, {"device": "cpu"}):
        report = under({"name": "crosscheck", **other}, *steps)["reports"]["crosscheck"]
        assert (report["checked"], [d for d in report["differences"] if d["relative"] > 1e-6]) == (2, [])
    quiet = run(http, *steps, inputs={"x": x}, device=device, modes=["trace", "no_grad"])["reports"]["trace"]
    assert ["Autograd" in entry["dispatch"] for entry in quiet] == [False] * 2
    if device == "torch":
        assert under("autocast", *steps)["outputs"]["z"]["dtype"] == "bfloat16"
    else:
        assert "the device strict has no bfloat16" in under("autocast", *steps, status=422)["detail"]


def test_a_dtype_that_a_device_lacks_is_refused(http):
    status, code, detail = problem(http, "abs", "strict", x={"dtype": "float16", "data": [1]})
    assert (status, code) == (422, "unsupported_dtype")
    assert "the device strict has no float16; it has bool, int8" in detail
    assert problem(http, "astype", "strict", x=[1], dtype="bfloat16")[:2] == (422, "unsupported_dtype")
    assert problem(http, "random.normal", "few", shape=[1], seed=0, dtype="float16")[:2] == (422, "unsupported_dtype")


@on_devices(*PLUG_INS)
def test_a_tensor_too_large_for_memory_is_refused_as_on_the_cpu(http, device):
    reply = http.post("/v1/run", json={"steps": [step("zeros", "x", shape=[2**37])], "device": device})
    assert (reply.status_code, reply.json()["needed"] >> 20) == (413, 2**20)


def test_a_few_kernels_bring_composites_and_gradients(http):
    steps = [step("multiply", "y", x1="x", x2="x"), step("mean", "m", x="y"), step("grad", "g", y="m", wrt=["x"])]
    inputs = {"x": {"data": [1.0, 2.0, 3.0, 6.0], "requires_grad": True}}
    outputs = run(http, *steps, inputs=inputs, device="few", fetch=["m", "g"])["outputs"]
    assert (outputs["m"]["data"], outputs["g"]["data"]) == (12.5, [0.5, 1.0, 1.5, 3.0])
    drawn = [traced(http, "random.uniform", device, shape=[3], seed=1)[1] for device in ("few", "cpu")]
    assert drawn == [[np.random.default_rng(1).random(3).tolist()]] * 2


def test_what_a_few_kernels_lack_is_refused(http):
    status, code, detail = problem(http, "cummin", "few", x=[1], dim=0)
    assert (status, code) == (422, "missing_kernel")
    assert detail.startswith("cummin: there is no kernel for PrivateUse3")
    assert problem(http, "softmax", "few", x=[1.0], dim=0)[:2] == (422, "missing_kernel")
    assert "the device few cannot cast int64 to float64" in problem(http, "add", "few", x1=[1], x2=0.5)[2]
