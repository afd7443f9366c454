"""Workers and the scheduler come and go."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import tensord as td
from tests.support.callers import Caller, MiB, refusal, step
from tests.support.services import ROOT, Cluster, peak, wait_for, wait_until_ready
from tests.support.sites import on_path

pytestmark = pytest.mark.full  # they start a cluster, and stop parts of it

LIMIT = 64 * MiB  # of each worker
N = 1 << 25  # float32, so twice that


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    flags = "--local-elements", "0", "--chunk-size", str(1 << 19), "--memory-limit", "160MiB"
    small = "--memory-limit", str(LIMIT), "--threads", "1"
    with Cluster(tmp_path_factory.mktemp("cluster"), *flags, worker_flags=small) as started:
        yield started


@pytest.fixture
def cluster(running):
    for name in {"worker-0", "worker-1"} - running.workers.keys():
        running.start_worker(name, wait=False)
    wait_for(lambda: running.listed_workers().keys() == running.workers.keys())
    return running


@pytest.fixture
def caller(cluster):
    with Caller(cluster.url) as client:
        yield client


def sawtooth(xp, n, **where):
    """It falls with ties, so that its minima and their indices are in every chunk."""
    positions = xp.arange(n, dtype="int32", **where)
    return (positions % 1021 // 3 - positions // 70_001).astype("float32")


def assert_is_cummin(x, values, indices):
    """By its definition, in NumPy."""
    np.testing.assert_array_equal(values, expected := np.minimum.accumulate(x))
    np.testing.assert_array_equal(indices, np.maximum.accumulate(np.where(x == expected, np.arange(x.size), 0)))


def busy(cluster):
    return wait_for(
        lambda: [name for name, worker in cluster.listed_workers().items() if worker["devices"][0]["memory"]["used"]]
    )[0]


def slow_sum(x):
    """A few seconds' work in little memory, which leaves the sum as it is."""
    for _ in range(150):
        x = td.sort(x[::-1] * 1, stable=True)
    return int(x.sum())


def test_a_scan_larger_than_any_workers_memory_and_the_api_servers(cluster):
    with td.connect(cluster.url, device="cluster"):
        values, indices = td.cummin(td.asarray(data := sawtooth(np, N)), 0)
        td.sync(values, indices)
        held = [worker["chunks"] for worker in cluster.listed_workers().values()]
        assert all(chunks["memory"] <= LIMIT // 2 and chunks["disk"] > LIMIT for chunks in held)
        assert_is_cummin(data, values.numpy(), indices.numpy())
        assert repr(indices).startswith("Tensor([")
        with pytest.raises(td.TooLargeError, match=r"sort: it cannot work chunk by chunk.* has room for 67108864"):
            td.sync(td.sort(values))
    assert peak(cluster.api.process) < data.nbytes + indices.nbytes


@pytest.mark.parametrize("origin", ["uploaded", "computed"])
def test_a_scan_whose_worker_is_killed_halfway(cluster, origin):
    data = sawtooth(np, N // 2)
    with td.connect(cluster.url, device="cluster"), ThreadPoolExecutor() as aside:
        values, indices = td.cummin(td.asarray(data) if origin == "uploaded" else sawtooth(td, N // 2), 0)
        scanning = aside.submit(td.sync, values, indices)
        wait_for(lambda: sum(cluster.listed_workers()["worker-0"]["chunks"].values()) > data.nbytes * 0.7)
        cluster.kill("worker-0")
        assert not scanning.done()
        scanning.result()
        assert_is_cummin(data, values.numpy(), indices.numpy())


def test_a_program_whose_worker_is_killed_runs_again_and_what_cannot_be_rebuilt_says_so(cluster):
    data = np.random.default_rng(0).integers(0, 1000, 200_000)
    with td.connect(cluster.url), ThreadPoolExecutor() as aside:
        td.sync(uploaded := td.asarray(data))
        td.sync(computed := uploaded + 1)
        td.sync(sharded := td.arange(1 << 22, device="cluster"))
        home, summing = busy(cluster), aside.submit(slow_sum, uploaded)
        wait_for(lambda: cluster.listed_workers()[home]["running"])
        cluster.kill(home)
        assert summing.result() == data.sum()
        for lost in (computed, sharded):
            with pytest.raises(td.RefLostError, match="lost with the worker"):
                int(lost.sum())


def test_a_worker_that_is_told_to_stop_ends_its_program_and_hands_on_its_tensors(cluster):
    with td.connect(cluster.url), ThreadPoolExecutor() as aside:
        td.sync(computed := td.arange(200_000), large := td.ones(LIMIT * 2 // 3, dtype="uint8"))
        td.sync(sharded := td.arange(1 << 21, device="cluster"))
        home, summing = busy(cluster), aside.submit(slow_sum, computed)
        wait_for(lambda: cluster.listed_workers()[home]["running"])
        (leaving := cluster.workers.pop(home).process).send_signal(signal.SIGTERM)
        assert (summing.result(), leaving.wait(60)) == (sum(range(200_000)), 0)
        wait_for(lambda: len(cluster.listed_workers()) == 1)
        assert int(large[-1]) == 1
        assert (int(computed.max()), int(sharded.sum())) == (199_999, sum(range(1 << 21)))


def test_named_tensors_outlast_every_worker_and_the_service_outlasts_its_scheduler(cluster, caller):
    def total(device):
        return caller.run(step("sum", "s", x={"ref": "w"}), fetch=["s"], device=device)

    def readiness():
        return (reply := caller.get("/readyz")).status_code, reply.json()["status"]

    caller.save("w", np.arange(1000))
    assert [total(device).status_code for device in ("cpu", "cluster")] == [200, 200]
    kept = {"x": {"ref": caller.keep(100)}}
    cluster.scheduler.process.kill()
    wait_for(lambda: readiness() == (503, "no scheduler"))
    assert caller.load("w", index="-1").tolist() == 999
    cluster.start_scheduler()
    wait_for(lambda: readiness() == (200, "ready") and len(cluster.listed_workers()) == 2)
    assert [refusal(caller.run(inputs=kept, fetch=["x"])) for _ in range(2)] == [(410, "ref_lost")] * 2

    for name in [*cluster.workers]:
        cluster.kill(name)
    wait_for(lambda: readiness() == (503, "no worker"))
    assert refusal(reply := total("cpu")) == (503, "no_worker")
    assert reply.headers["retry-after"] == "1"
    cluster.start_worker("worker-0", wait=False)
    wait_until_ready(cluster.url)
    assert [total(device).json()["outputs"]["s"]["data"] for device in ("cpu", "cluster")] == [499_500] * 2


def test_a_device_that_only_a_worker_has_is_served(running, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path]
    subprocess.run([*pip, ROOT / "examples/torch-device"], check=True, capture_output=True)
    running.start_worker("with torch", env=on_path(tmp_path))
    with td.connect(running.url, device="torch"), Caller(running.url) as caller:
        listed = {entry["name"]: entry for entry in caller.get("/v1/devices").json()["devices"]}
        assert listed["torch"]["workers"] == ["with torch"]
        td.sync(x := td.asarray([3.0, 1.0, 2.0]) + td.ones(3, device="cpu").to_device("torch"))
        with td.mode("trace") as trace:
            assert td.cummin(x, 0).indices.tolist() == [0, 1, 1]
        assert (trace.report[0]["worker"], trace.report[0]["dispatch"]) == ("with torch", "DispatchKeySet(PrivateUse1)")
        with pytest.raises(td.DeviceError, match="pass the tensors through cpu"):
            x.to_device("cluster").tolist()
    running.kill("with torch")


def test_the_nodes_listen_on_one_port_each_and_on_loopback(running):
    for node in (running.scheduler, *running.workers.values()):
        sockets = psutil.Process(node.process.pid).net_connections()
        assert [entry.laddr.ip for entry in sockets if entry.status == "LISTEN"] == ["127.0.0.1"]
