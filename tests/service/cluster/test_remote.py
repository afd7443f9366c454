"""Whole programs on workers."""

import numpy as np
import pytest
import torch

import tensord as td
from tests.support.callers import Caller, MiB, answer, endless, refusal, shared, step
from tests.support.services import Cluster, running_service, wait_for, wait_until_ready


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """These tests count what is left on it, and others leave tensors on theirs."""
    with Cluster(tmp_path_factory.mktemp("programs"), "--local-elements", "0", "--chunk-size", "5") as running:
        yield running
        assert running.failures() == []


@pytest.fixture
def url(cluster):
    return cluster.url


@pytest.fixture
def caller(url):
    with Caller(url) as client:
        yield client


@pytest.fixture
def service(url):
    with td.connect(url) as connection:
        yield connection


def worker_of(reply):
    assert reply.status_code == 200, reply.text
    [name] = {entry.get("worker") for entry in reply.json()["reports"]["trace"]}
    return name


def figure(cluster, name, key=None):
    return {worker: entry["devices"][0]["memory"][name] for worker, entry in cluster.listed_workers(key).items()}


def keep_on_each(cluster, caller, sizes):
    """While one worker is busy, the next program goes to the other."""
    first = caller.run(step("ones", "x", shape=sizes[0]), keep=["x"], modes=["trace"])
    ref = {"ref": first.json()["kept"]["x"]["ref"]}
    with caller.start(*endless(), inputs={"anchor": ref}):
        wait_for(lambda: cluster.listed_workers()[worker_of(first)]["running"])
        second = caller.run(step("ones", "x", shape=sizes[1]), keep=["x"], modes=["trace"])
    return {worker_of(reply): {"ref": reply.json()["kept"]["x"]["ref"]} for reply in (first, second)}


def test_a_program_runs_on_a_worker_with_its_modes_its_gradient_and_its_refs(cluster, service):
    data = np.random.default_rng(0).normal(size=(6, 9))
    x = td.asarray(data) * 2
    td.sync(x)
    with td.mode("trace") as trace, td.mode("check_finite"):
        slope = td.grad(lambda x: (td.cummin(x, 1).values ** 2).sum())(x).numpy()
    reference = torch.tensor(2 * data, requires_grad=True)
    (reference.cummin(1).values ** 2).sum().backward()
    np.testing.assert_allclose(slope, reference.grad.numpy())
    assert len(found := {entry["worker"] for entry in trace.report}) == 1
    assert found < set(cluster.workers)
    with pytest.raises(td.NotFiniteError, match="log: "), td.mode("check_finite"):
        td.log(x).numpy()


def test_an_error_on_a_worker_keeps_its_code_and_its_step(caller):
    reply = caller.run(step("abs", "a", x=[1]), step("take", "b", x="a", indices=[7]), fetch=["b"])
    assert (*refusal(reply), reply.json()["step"]) == (422, "out_of_range", 1)
    assert "the workers have cpu" in caller.run(step("ones", "a", shape=1), device="abacus").json()["detail"]


def test_a_program_goes_where_most_of_its_bytes_are_and_the_rest_follows(cluster, caller):
    refs = keep_on_each(cluster, caller, [10, 1000])
    (_, small), (home, large) = refs.items()
    steps = step("sum", "a", x="small"), step("sum", "b", x="large"), step("add", "c", x1="a", x2="b")
    reply = caller.run(*steps, inputs={"small": small, "large": large}, fetch=["c"], modes=["trace"])
    assert (worker_of(reply), reply.json()["outputs"]["c"]["data"]) == (home, 1010)
    caller.run(release=[small["ref"], large["ref"]])
    wait_for(lambda: set(figure(cluster, "used").values()) == {0})


@pytest.mark.full
def test_a_caller_that_leaves_stops_its_program_on_the_worker(cluster, caller):
    with caller.start(*endless()):
        wait_for(lambda: max(figure(cluster, "used").values()) > MiB)
    wait_for(lambda: set(figure(cluster, "used").values()) == {0}, 30)
    assert refusal(caller.run(*endless(), headers={"tensord-deadline": "0.5"})) == (408, "deadline_exceeded")
    wait_for(lambda: set(figure(cluster, "used").values()) == {0}, 30)


@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu", "cluster"])
def test_a_long_loop_does_not_grow_the_scheduler(url, caller, device):
    wait_for(lambda: caller.metric("tensord_scheduler_tasks") == 0)
    with td.connect(url, device=device, eager=True):
        x = td.zeros(4)
        for _ in range(30):
            x = x + 1
        assert x.tolist() == [30] * 4
        wait_for(lambda: caller.metric("tensord_scheduler_tasks") == 1, 20)
    wait_for(lambda: caller.metric("tensord_scheduler_tasks") == 0, 20)


def test_a_named_tensor_is_sent_once_and_leaves_the_worker_when_it_is_replaced(cluster, caller):
    def total():
        return caller.run(step("sum", "s", x={"ref": "w"}), fetch=["s"]).json()["outputs"]["s"]["data"]

    for value in (1, 2):
        caller.save("w", np.full(1000, value))
        wait_for(lambda: sum(figure(cluster, "used").values()) == 0)
        assert [total(), total()] == [1000 * value] * 2
        wait_for(lambda: sum(figure(cluster, "used").values()) == 8000)
    caller.run(step("negative", "y", x={"ref": "w"}), store={"y": "w"})
    assert caller.load("w").tolist() == [-2] * 1000
    caller.delete("/v1/tensors/w")


@pytest.mark.parametrize("name", ["__Pickled__", "__Serialized__", "op", "('x', 0)"])
@pytest.mark.parametrize("device", ["cpu", "cluster"])
def test_a_name_that_means_something_to_dask_is_only_a_name(caller, name, device):
    steps = [{"op": "negative", "args": {"x": f"{name} "}, "out": [name]}]
    modes = [{"name": "trace", "id": name}]
    reply = caller.run(*steps, inputs={f"{name} ": [1]}, fetch=[name], keep=[name], modes=modes, device=device).json()
    assert (reply["outputs"][name]["data"], [*reply["reports"]]) == ([-1], [name])
    caller.run(release=[reply["kept"][name]["ref"]])


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "bool"])
def test_views_missing_values_and_large_replies_travel_whole(service, dtype):
    data = np.ma.masked_array(np.arange(90_000).reshape(300, 300) % 7, np.eye(300, dtype=bool)).astype(dtype)
    found = (td.asarray(data).T[::-1] * td.ones((), dtype=dtype)).numpy()
    assert (found.mask == data.T[::-1].mask).all()
    assert (found == data.T[::-1]).all()
    assert td.broadcast_to(td.ones(1, dtype=dtype), (3, 70_000)).numpy().all()


def test_a_tensor_moves_between_a_worker_and_the_cluster(service):
    x = td.arange(12) * 2
    td.sync(x)
    y = td.cumsum(x.to_device("cluster"), 0)
    td.sync(y)
    back = y.to_device("cpu")
    td.sync(back)
    assert (back - x).tolist() == (np.cumsum(np.arange(12) * 2) - np.arange(12) * 2).tolist()


@pytest.mark.full
def test_tenants_quotas_and_leases_hold_on_the_workers_and_tiny_work_stays_here(cluster, tmp_path):
    flags = "--scheduler", cluster.address, "--memory-quota", "8MiB", "--lease-seconds", "3"
    with shared(tmp_path, *flags, tenants=["ann", "bob"]) as served:
        wait_until_ready(served.url)
        ann, bob = served.ann, served.bob
        assert worker_of(ann.run(step("cummin", "v i", x=[3, 1], dim=0), modes=["trace"])) is None
        assert worker_of(ann.run(step("ones", "x", shape=100_000), modes=["trace"])) in cluster.workers

        too_large = ann.run(step("ones", "x", shape=9 * MiB, dtype="uint8"))
        assert (*refusal(too_large), too_large.json()["allowed"]) == (413, "too_large", 8 * MiB)
        kept = {"x": {"ref": ann.keep(5 * MiB)}}
        assert refusal(ann.run(step("add", "y", x1="x", x2=1), inputs=kept, keep=["y"])) == (413, "quota_exceeded")
        assert refusal(bob.run(inputs=kept, fetch=["x"])) == (404, "not_found")

        def held(caller):
            return sum(
                worker["devices"][0]["memory"]["yours"] for worker in caller.get("/v1/devices").json()["workers"]
            )

        wait_for(lambda: (held(ann), held(bob)) == (5 * MiB, 0))
        wait_for(lambda: held(ann) == 0)
        assert refusal(ann.run(inputs=kept, fetch=["x"])) == (410, "ref_expired")


@pytest.mark.full
def test_without_a_scheduler_there_is_no_cluster(tmp_path):
    with running_service(tmp_path) as served, Caller(served.url) as caller:
        reply = caller.run(step("ones", "x", shape=1), device="cluster")
        assert refusal(reply) == (422, "device_unavailable")
        assert "--scheduler" in reply.json()["detail"]
        assert caller.get("/v1/devices").json()["workers"] == []


@pytest.mark.full
def test_two_programs_run_on_two_workers_at_once(cluster, caller):
    with caller.start(*endless()), caller.start(*endless()):
        wait_for(lambda: min(figure(cluster, "used").values()) > MiB)
        with caller.start(step("ones", "x", shape=2), fetch=["x"]) as third:
            assert answer(third)[0] == 200
