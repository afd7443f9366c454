"""`/v1/tensors`, and a program's `store`."""

import io
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from tests.support.callers import NPY, MiB, npy, path, refusal, shared, step
from tests.support.services import wait_for

SAFETENSORS = "application/x-safetensors"
GRID = np.arange(60.0).reshape(12, 5)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with shared(tmp_path_factory.mktemp("names"), "--memory-limit", "64MiB", "--disk-quota", "128MiB") as service:
        yield service


@pytest.fixture
def caller(served):
    """In the end, nothing is left on disk or in memory."""
    yield served.anyone
    for name in served.anyone.names():
        assert served.anyone.delete(path(name)).status_code == 204
    wait_for(lambda: not any((served.data / "tensors").iterdir()) and not served.anyone.memory()["used"], 10)
    assert served.anyone.get("/v1/tensors").json()["bytes"] == 0


def test_a_tensor_goes_in_and_out_in_every_format(caller):
    csv = "\n".join(",".join(map(str, row)) for row in GRID)
    bodies = {
        NPY: npy(np.asfortranarray(GRID).astype(">f8")),
        SAFETENSORS: safetensors.numpy.save({"any": GRID}),
        "application/json": str(GRID.tolist()),
        "text/csv": csv,
    }
    readers = {
        NPY: lambda reply: np.load(io.BytesIO(reply.content)),
        SAFETENSORS: lambda reply: safetensors.numpy.load(reply.content)["a/b"],
        "application/json": lambda reply: np.array(reply.json()["data"], reply.json()["dtype"]),
        "text/csv": lambda reply: np.loadtxt(io.StringIO(reply.text), delimiter=",", skiprows=1),
    }
    for position, (given, body) in enumerate(bodies.items()):
        written = caller.put("/v1/tensors/a/b", content=body, headers={"content-type": given})
        assert written.status_code == (200 if position else 201)
        assert written.json().items() >= {"name": "a/b", "dtype": "float64", "shape": [12, 5], "bytes": 480}.items()
        assert written.headers["etag"] == written.json()["etag"]
        for wanted, read in readers.items():
            reply = caller.get("/v1/tensors/a%2Fb", headers={"accept": wanted})
            np.testing.assert_array_equal(read(reply), GRID, strict=True)


@pytest.mark.parametrize(
    "tensor",
    [
        {"dtype": "bfloat16", "shape": [2], "data": [1.5, "NaN"]},
        {"dtype": "complex128", "shape": [1], "data": [[1.0, -0.0]]},
        {"dtype": "uint64", "shape": [], "data": 2**64 - 1},
        {"dtype": "bool", "shape": [0, 3], "data": []},
        {"dtype": "int8", "shape": [2], "data": [1, 2], "mask": [False, True]},
    ],
    ids=lambda tensor: tensor["dtype"],
)
def test_every_kind_of_tensor_survives(caller, tensor):
    assert caller.put(path("x"), json=tensor).json().get("masked", False) == ("mask" in tensor)
    assert caller.get(path("x")).json() == tensor
    assert caller.run(inputs={"x": {"ref": "x"}}, fetch=["x"]).json()["outputs"]["x"] == tensor


def test_a_name_is_any_text_and_never_a_path(served, caller):
    names = [
        "..",
        ".",
        "../../x",
        "/etc/passwd",
        "a//b/",
        "a\nb\n",
        "nul\0",
        "%2F?#",
        "\xe9",
        "e\u0301",
        "W",
        "w",
        "🙂" * 256,
    ]
    names += ["'; DROP TABLE tensors;--", "__metadata__", " ", "a~"]
    for number, name in enumerate(names):
        assert caller.save(name, np.array(number)).json()["name"] == name
    assert [caller.load(name) for name in names] == list(range(len(names)))
    assert caller.names() == sorted(names, key=str.encode)
    assert caller.get(path("__metadata__"), headers={"accept": SAFETENSORS}).status_code == 200
    assert {file.parent for file in served.data.parent.rglob("*.safetensors")} == {served.data / "tensors"}
    badly_encoded = ["~b64-", "~b64-Y", "~b64-Y!Q", "~b64-_w", "~b64-fng", "~b64-\xe9"]  # _w is FF, and fng is ~x
    for target in (path("~x"), path("x" * 1025), path(""), path("") + "%FF", *map(path, badly_encoded)):
        assert refusal(caller.put(target, json=[1])) == (422, "invalid_argument")


def test_a_listing_comes_in_pages(caller):
    names = sorted(f"{group}/{n}" for group in ("a", "a%", "b_") for n in range(7))
    caller.run(inputs={name: [1] for name in names}, store={name: name for name in names})
    for prefix in ("", "a", "a%", "b_/", "_", "c"):
        seen, after = [], ""
        while after is not None:
            page = caller.get("/v1/tensors", params={"prefix": prefix, "limit": 7, "after": after}).json()
            seen, after = seen + [entry["name"] for entry in page["tensors"]], page["next"]
            assert len(page["tensors"]) == 7 or not seen
        assert seen == [name for name in names if name.startswith(prefix)]
    for query in ("limit=0", "limit=10001", "limit=%C2%B2", "limit=1&limit=2", "page=2"):
        assert refusal(caller.get(f"/v1/tensors?{query}")) == (422, "invalid_argument")


@pytest.mark.parametrize("index", ["-5:,3", "2", "::-1, 1:4:2", "..., None, -1", "[3,]", "100:", "+1,:", "None:2"])
def test_an_index_reads_what_numpy_would(caller, index):
    caller.save("grid", GRID)
    expected = eval(f"x[{index.strip('[]')}]", {"x": GRID})  # noqa: S307
    np.testing.assert_array_equal(caller.load("grid", index=index), expected, strict=True)


@pytest.mark.parametrize("index", ["12", "0,0,0", "::0", "1:2:3:4", "x", "1.5", "__import__('os')", ",", "9" * 30])
def test_a_bad_index_is_the_callers_mistake(caller, index):
    caller.save("grid", GRID)
    assert caller.get(path("grid"), params={"index": index}).status_code == 422


def test_etags_guard_writes_reads_and_deletions(caller):
    x = np.ones(1)
    assert caller.save("w", x, **{"if-match": "*"}).status_code == 412
    old = caller.save("w", x, **{"if-none-match": "*"}).headers["etag"]
    assert refusal(caller.save("w", x, **{"if-none-match": "*"})) == (412, "precondition_failed")
    assert caller.save("w", x, **{"if-match": f"W/{old}"}).status_code == 412
    new = caller.save("w", 2 * x, **{"if-match": f'"other", {old}'}).headers["etag"]
    for method, header, etag, status in [
        ("PUT", "if-match", old, 412), ("GET", "if-match", old, 412), ("DELETE", "if-match", old, 412),
        ("GET", "if-none-match", old, 200), ("GET", "if-none-match", f"W/{new}", 304), ("HEAD", "if-match", new, 200),
        ("DELETE", "if-match", new.strip('"'), 204), ("DELETE", "if-match", new, 404),
    ]:  # fmt: skip
        body = [3] if method == "PUT" else None
        assert caller.request(method, path("w"), json=body, headers={header: etag}).status_code == status


def test_with_if_match_no_increment_is_lost(caller):
    def increment(_):
        while True:
            read = caller.get(path("n"))
            if caller.put(
                path("n"), json=read.json()["data"] + 1, headers={"if-match": read.headers["etag"]}
            ).is_success:
                return

    caller.put(path("n"), json=0)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(increment, range(24)))
    assert caller.load("n") == 24


def test_a_program_stores_all_or_none(caller):
    steps = [step("cummin", "low at", x=[3, 1, 2], dim=0)]
    reply = caller.run(*steps, store={"low": "r/low", "at": "r/at"}).json()
    assert (reply["outputs"], reply["stored"]["at"]["name"]) == ({}, "r/at")
    other = {"x": [9]}
    for more, store, status in [
        ([step("take", "y", x="x", indices=[5])], {"x": "r/low"}, 422),
        ([], {"x": "r/low", "y": "r/new"}, 422),
        ([step("abs", "y", x="x")], {"x": "r/low", "y": "r/low"}, 422),
        ([step("abs", "y", x="x")], {"x": "r/low", "y": "~"}, 422),
        ([step("broadcast_to", "y", x="x", shape=[2**30])], {"x": "r/low", "y": "r/new"}, 413),
    ]:
        assert caller.run(*more, inputs=other, store=store, keep=["x"]).status_code == status
    assert {name: caller.load(name).tolist() for name in caller.names()} == {"r/low": [3, 1, 1], "r/at": [0, 1, 1]}


def test_a_program_sees_all_its_names_at_one_moment_and_each_whole(caller):
    is_done = threading.Event()

    def write():
        for n in itertools.takewhile(lambda _: not is_done.is_set(), itertools.count()):
            assert caller.run(
                step("full", "a", shape=100_000, fill_value=n), step("abs", "b", x="a"), store={"a": "a", "b": "b"}
            ).is_success

    with ThreadPoolExecutor(1) as threads:
        writer, seen = threads.submit(write), set()
        try:
            wait_for(caller.names)
            while len(seen) < 15 and not writer.done():
                steps = step("concat", "c", arrays=[{"ref": "a"}, {"ref": "b"}]), step("unique_values", "u", x="c")
                [value] = caller.run(*steps, fetch=["u"]).json()["outputs"]["u"]["data"]
                seen.add(value)
        finally:
            is_done.set()
        writer.result()


def test_stored_tensors_load_when_used_and_leave_under_pressure(caller):
    for n in range(6):
        caller.run(step("full", "x", shape=2 * MiB, fill_value=n), store={"x": f"t{n}"})
    assert caller.memory()["used"] == 0
    for n in (*range(6), 0):
        assert caller.post("/v1/ops/sum", json={"x": {"ref": f"t{n}"}}).json()["outputs"]["out"]["data"] == n * 2 * MiB
        assert 16 * MiB <= caller.memory()["used"] <= 64 * MiB
    ref = caller.keep(60 * MiB)
    assert caller.memory()["used"] < 61 * MiB
    caller.run(release=[ref])
    assert refusal(caller.run(inputs={f"x{n}": {"ref": f"t{n}"} for n in range(6)})) == (413, "too_large")


def test_a_stored_tensor_goes_to_the_programs_device_and_can_be_explained(caller):
    weights = torch.arange(4, dtype=torch.bfloat16)
    caller.put(path("w"), content=safetensors.torch.save({"w": weights}), headers={"content-type": SAFETENSORS})
    program = {
        "inputs": {"w": {"ref": "w", "shape": ["N"]}},
        "steps": [step("cumsum", "y", x="w", dim=0)],
        "device": "xla",
    }
    for _ in range(2):
        assert caller.post("/v1/run", json={**program, "store": {"y": "sums"}}).is_success
        assert caller.get(path("sums")).json()["data"] == weights.cumsum(0).tolist()
    described = caller.post("/v1/explain", json=program).json()["values"]["y"]
    assert (described["shape"], described["device"]) == (["N"], "xla")
    assert caller.run(inputs={"x": {"ref": "none"}}).json().items() >= {"status": 404, "input": "x"}.items()


def test_the_disk_quota_counts_what_a_write_adds(caller):
    def store(name, size):
        return caller.run(step("broadcast_to", "x", x=[1.0], shape=[size * MiB // 8]), store={"x": name})

    assert [store(*case).status_code for case in (("a", 100), ("a", 110), ("b", 30))] == [200, 200, 413]
    problem = store("b", 30).json()
    assert (problem["code"], problem["needed"] // MiB, problem["allowed"]) == ("quota_exceeded", 140, 128 * MiB)
    caller.delete(path("a"))
    assert store("b", 30).is_success
