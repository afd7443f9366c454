"""Slices of named tensors, which are read from disk in part, and handles, which hold a version there."""

import shutil
import socket

import numpy as np
import pytest

import tensord as td
from tests.support.callers import MiB, path, refusal, shared, step
from tests.support.services import running_service, wait_for, worker_of
from tests.support.stored import assert_same, bytes_moved

LONG = np.arange(2 * MiB, dtype=np.float64).reshape(-1, 4)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with shared(tmp_path_factory.mktemp("parts"), "--memory-limit=64MiB", "--disk-quota=128MiB") as service:
        yield service


@pytest.fixture
def stored(served):
    """In the end, nothing is left on disk or in memory."""
    with td.connect(served.url) as service:
        yield service.tensors
        service.tensors.clear()
    wait_for(lambda: not any((served.data / "tensors").iterdir()) and not served.anyone.memory()["used"], 10)


def test_every_way_of_slicing_reads_only_that_part(served, stored):
    caller, stored["long"], stored["wide"] = served.anyone, LONG[:400_000], LONG.reshape(2, -1)
    stored.append("long", LONG[400_000:])
    slices = step("getitem", "a", x="x", key=[{"slice": [5, 8, None]}]), step("getitem", "b", x="x", key=[-1])

    def program():
        reply = caller.run(*slices, step("add", "y", x1="a", x2="b"), inputs={"x": {"ref": "long"}}, fetch=["y"])
        return np.reshape(reply.json()["outputs"]["y"]["data"], (3, 4))

    def op():
        return caller.post("/v1/ops/getitem", json={"x": {"ref": "long"}, "key": [7]}).json()["outputs"]["out"]["data"]

    cases = [
        (lambda: stored["long"][399_990:400_010].numpy(), LONG[399_990:400_010]),
        (lambda: stored["long"][:, 1][-252:].sum().item(), LONG[-252:, 1].sum()),
        (lambda: stored["long"][12345, 2].item(), LONG[12345, 2]),
        (lambda: stored["wide"][:, -3:].numpy(), LONG.reshape(2, -1)[:, -3:]),
        (lambda: stored.read("long", np.s_[::-200_000]), LONG[::-200_000]),
        (lambda: caller.load("long", index="-5:,3"), LONG[-5:, 3]),
        (program, LONG[5:8] + LONG[-1]),
        (op, LONG[7]),
    ]
    for read, expected in cases:
        with bytes_moved(worker_of(served).pid) as moved:
            np.testing.assert_array_equal(read(), expected)
        assert moved.read < LONG.nbytes / 8


def test_a_tensor_that_is_used_whole_is_read_once(served, stored):
    stored["long"] = LONG
    x = stored["long"]
    assert (x[:2] + x.max()).tolist() == (LONG[:2] + LONG.max()).tolist()
    stored.append("long", LONG[:1])
    with bytes_moved(worker_of(served).pid) as moved:
        assert (x.sum().item(), x[-1].tolist()) == (LONG.sum(), LONG[-1].tolist())
    assert moved.read < LONG.nbytes / 8


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", range(12))
def test_a_chain_of_slices_equals_numpys(stored, seed):
    chance = np.random.default_rng(seed)
    shape = [(MiB,), (40_000, 30), (6, 200_000), (50, 100, 200)][seed % 4]
    x = chance.integers(0, 1000, shape).astype([np.float64, np.int32, np.complex64][seed % 3])
    half = len(x) // 2
    stored["x"] = x[:half]
    if seed % 5 < 2:
        x = np.ma.array(x, mask=chance.random(shape) < 0.5)
        x.mask[:half] = False
    stored.append("x", x[half:])

    def entry(size):
        start, stride = int(chance.integers(-size, max(size, 1))), int(chance.choice([1, 1, 2, 999, 70_000]))
        stop = start + stride * int(chance.choice([0, 1, 5, 3000]))
        return [slice(start, stop, stride), slice(stop, start, -stride), start if size else slice(None), slice(None)][
            chance.choice(4, p=[0.4, 0.3, 0.2, 0.1])
        ]

    handle = stored["x"]
    for _ in range(25):
        found, expected = handle, x
        for _ in range(chance.integers(1, 4)):
            key = (*[None] * chance.integers(2), *map(entry, expected.shape[: chance.integers(1, 4)]), ...)
            found, expected = found[key], expected[key]
        if handle is not found and 0 < expected.size < x.size // 8:  # a larger part would leave the tensor cached
            assert_same(found.copy().numpy(), expected)


def test_a_tensor_that_has_outgrown_memory_can_still_be_sliced(stored):
    stored["long"] = LONG
    for _ in range(4):
        stored.append("long", LONG)
    x = stored["long"]
    assert x[:, 1].max().item() == LONG[-1, 1]
    with pytest.raises(td.TooLargeError):
        x.max().item()


def test_only_the_current_version_stays_loaded(served, stored):
    stored["long"] = LONG
    for _ in range(3):
        stored.append("long", LONG[:1])
        assert served.anyone.post("/v1/ops/max", json={"x": {"ref": "long"}}).is_success
        assert served.anyone.memory()["used"] < 1.5 * LONG.nbytes


def test_a_bad_slice_is_blamed_on_its_step(served, stored):
    stored["long"] = LONG
    steps = step("getitem", "a", x="x", key=[0]), step("getitem", "b", x="a", key=[4])
    reply = served.anyone.run(*steps, inputs={"x": {"ref": "long"}}, fetch=["b"])
    assert (refusal(reply), reply.json()["step"]) == ((422, "out_of_range"), 1)


def test_a_mode_and_a_gradient_see_the_slice_of_the_whole_tensor(stored):
    stored.update(one=LONG[:100_000], other=LONG)
    assert td.grad(lambda x: x[-1].sum())(stored["one"]).sum(axis=1)[-2:].tolist() == [0, 4]
    with td.mode("trace") as trace:
        stored["other"][:2].sum().item()
    assert str(LONG.shape[0]) in str(trace.report)


def test_a_handle_keeps_its_version_on_disk_and_in_the_quota_until_it_is_released(served, stored):
    caller, stored["x"] = served.anyone, LONG
    ref = caller.run(inputs={"x": {"ref": "x"}}, keep=["x"]).json()["kept"]["x"]["ref"]
    assert caller.memory()["used"] < MiB
    stored.append("x", LONG[:1])
    assert caller.delete(path("x")).is_success
    assert caller.get("/v1/tensors").json()["bytes"] >= LONG.nbytes
    assert caller.post("/v1/ops/sum", json={"x": {"ref": ref}}).json()["outputs"]["out"]["data"] == LONG.sum()
    caller.run(release=[ref])
    assert caller.get("/v1/tensors").json()["bytes"] == 0
    assert refusal(caller.run(inputs={"x": {"ref": ref}})) == (404, "not_found")


@pytest.mark.sampled(cluster=0, xla=0, strict=0)
def test_appends_slices_and_handles_work_on_every_device(device_service, device):
    stored, name, x = device_service.tensors, f"series on {device}", LONG[:100_000]
    stored[name] = x
    before = stored[name]
    stored.append(name, before[-2:] * 2)
    after = stored[name]
    del stored[name]
    assert (before.device, before.shape, after.shape) == (device, x.shape, (100_002, 4))
    assert (after[-3:] + before[1]).tolist() == (np.r_[x[-1:], 2 * x[-2:]] + x[1]).tolist()


def test_a_dask_worker_computes_on_slices_and_on_versions_of_one_name(cluster_url):
    with td.connect(cluster_url) as service:
        service.tensors["series"] = LONG
        before = service.tensors["series"]
        service.tensors.append("series", before[:2] + 1)
        after = service.tensors["series"]
        assert (after[-2:] - before[:2]).sum().item() == 8
        for _ in range(2):
            assert (after.sum() - before.sum()).item() == LONG[:2].sum() + 8
        del service.tensors["series"]


@pytest.mark.full
def test_a_handle_outlives_a_restart_if_its_version_is_still_stored(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    x = LONG[:50_000]
    with td.connect(f"http://127.0.0.1:{port}") as service:
        stored, names = service.tensors, ("same", "grown", "grown again", "replaced", "deleted", "diverged", "later")
        with running_service(tmp_path, f"--port={port}"):
            stored.update(dict.fromkeys(names, x))
            stored.append("grown again", x)
            shutil.copytree(tmp_path / "data", tmp_path / "restored")
            stored.append("diverged", x[:1])
            handles = {name: stored[name] for name in names}
        with running_service(tmp_path, f"--port={port}", "--data-dir", tmp_path / "restored"):
            for name in ("grown", "grown again", "diverged", "diverged"):
                stored.append(name, np.ma.masked_equal(-x[:1], -1))
            stored["replaced"] = x
            del stored["deleted"]
            for name in ("replaced", "deleted", "diverged"):
                with pytest.raises(td.RefLostError, match=r"lost in a restart.* has been overwritten or deleted"):
                    handles[name].sum().item()
            for name, expected in {"same": x, "grown": x, "grown again": np.r_[x, x], "later": x}.items():
                assert_same(handles[name].numpy(), expected)
            del stored["later"]  # a handle that has been restored is a snapshot again
            assert handles["later"].sum().item() == x.sum()


@pytest.mark.full
def test_a_handle_outlives_its_worker_process_but_gives_another_tenant_nothing(tmp_path):
    with shared(tmp_path, tenants=("ann", "bob")) as served:
        served.ann.save("x", LONG[:2])
        program = {"inputs": {"x": {"ref": "x"}}, "keep": ["x"]}
        inputs = {"x": {"ref": served.ann.run(**program).json()["kept"]["x"]["ref"]}}
        (worker := worker_of(served, "ann")).kill()
        wait_for(lambda: not worker.is_running())
        wait_for(lambda: served.ann.run().is_success)
        assert served.ann.run(inputs=inputs, fetch=["x"]).json()["outputs"]["x"]["data"] == LONG[:2].tolist()
        assert served.bob.run(inputs=inputs, fetch=["x"]).status_code in (404, 410)


@pytest.mark.full
def test_a_handle_that_cannot_be_restored_does_not_fail_the_renewal_of_others(tmp_path):
    def keep(caller, source):
        return caller.run(inputs={"x": source}, keep=["x"]).json()["kept"]["x"]["ref"]

    refs = {}
    with shared(tmp_path) as served:
        for name in ("missing", "altered", "sound", "surplus"):
            served.anyone.save(name, LONG[:2])
            served.anyone.post(path(name), json=LONG[:1].tolist())
            refs[name] = keep(served.anyone, {"ref": name})
            served.anyone.post(path(name), json=LONG[:1].tolist())
    rows = {name: served.data / "tensors" / f"{ref.split(':')[1][:32]}.rows" for name, ref in refs.items()}
    rows["missing"].unlink()
    rows["altered"].write_bytes(bytes(64))
    refs["misplaced"] = refs["sound"].replace(":cpu", ":absent")

    with shared(tmp_path, "--max-refs=2") as served:
        refs["new"] = keep(served.anyone, [1, 2])
        order = ["missing", "altered", "misplaced", "sound", "surplus", "new"]
        gone = served.anyone.post("/v1/leases", json={"refs": [refs[name] for name in order]}).json()["gone"]
        codes = [gone.get(refs[name], {}).get("code") for name in order]
        assert codes == ["tensor_damaged", "tensor_damaged", td.DeviceError.code, None, "quota_exceeded", None]
        assert refusal(served.anyone.run(inputs={"x": {"ref": refs["missing"]}})) == (500, "tensor_damaged")
